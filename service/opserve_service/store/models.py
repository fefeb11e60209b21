"""Storing a model that was read from files."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from opserve.api.archives import is_archive, unpacked
from opserve.base.errors import Conflict, NotFound, StoreFailed
from opserve.dialects.mxnet.files.checkpoint import find_checkpoint
from opserve.graph.graph import Graph
from opserve.graph.interface import listed, required_inputs
from opserve.graph.parameters import weight_names
from opserve_service.log import log
from opserve_service.store.graphs import Graphs


def store_files(
    graphs: Graphs, name: str, path: str | os.PathLike[str], read: Callable[[Any], Graph]
) -> None:
    """What --model does. Files that it has had before aren't stored again, which would undo a roll-out."""
    checksum, current = _checksum(Path(path)), graphs.intact(name)
    if current and current.model_files == checksum:
        log("model kept, since its files haven't changed", name=name, digest=current.digest)
        return
    graph = read(path)
    require_weights_kept(name, graph, lambda: graphs.load(name)[1])
    if graphs.put_from_files(name, graph, checksum):
        log("model stored", name=name, path=path)
    elif current and current.model_files is None:
        event = "model kept, since it may be newer than its files; `opserve push` replaces it"
        log(event, logging.WARNING, name=name, digest=current.digest, path=path)


def _checksum(path: Path) -> str:
    """Of the model's files' contents. A graph's digest won't do: a later release may read them otherwise."""
    whole = hashlib.sha256()
    with unpacked(path) if is_archive(path) else nullcontext(path) as model:
        found = find_checkpoint(model)
        for file in *filter(None, found), *_external_data(found.symbol):
            with file.open("rb") as opened:
                whole.update(hashlib.file_digest(opened, "sha256").digest())
    return whole.hexdigest()


def _external_data(model: Path) -> list[Path]:
    """The files that an ONNX model keeps its weights in. One that has any has the key "location"."""
    if model.suffix.lower() == ".json" or b"\n\x08location" not in (content := model.read_bytes()):
        return []
    from opserve.dialects.onnx.files.reading import read_onnx
    from opserve.dialects.onnx.files.tensors import beside

    locations, read = set(), beside(model)

    def noted(location: str) -> Any:
        locations.add(location)
        return read(location)

    read_onnx(content, noted)
    return [model.parent / location for location in sorted(locations)]


def require_weights_kept(name: str, graph: Graph, stored: Callable[[], Graph]) -> None:
    """A model whose weights weren't found must not take the place of one that has them."""

    if graph.args or graph.aux:
        return
    with suppress(NotFound, StoreFailed):
        old = stored()
        weights = {*old.args, *old.aux, *weight_names(graph.nodes)} if old.args or old.aux else set()
        if lacking := [variable for variable in required_inputs(graph) if variable in weights]:
            raise Conflict(
                f"no weights were found for {listed(lacking)}, so the stored graph {name!r} stays as it is; "
                "name the .params file, or delete that graph first"
            )
