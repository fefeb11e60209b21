"""A model as its two files, and what to say when they aren't what they should be."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opserve.api.archives import is_archive, unpacked
from opserve.api.kept_models import kept, stamp
from opserve.base.arrays import Array, read_only
from opserve.base.errors import InvalidGraph
from opserve.base.files import replacing
from opserve.base.optional import full_install
from opserve.base.system import collector_paused
from opserve.dialects.mxnet.files.checkpoint import find_checkpoint, is_onnx
from opserve.dialects.mxnet.files.params import FILE_MAGIC, read_params, write_params
from opserve.dialects.mxnet.files.symbol import read_symbol, write_symbol
from opserve.graph.graph import Graph
from opserve.graph.parameters import attach_parameters
from opserve.wire.footprint import check_json

FilePath: TypeAlias = str | os.PathLike[str]

_PARAMS_START = FILE_MAGIC.to_bytes(8, "little")
_ONNX_START = b"\x08"  # its IR version comes first
_START_SIZE = 200  # enough to tell what kind of file it is


def load(symbol: FilePath, params: FilePath | None = None) -> Graph:
    """Read an ONNX file; or MXNet's symbol JSON and, if it has parameters, its `.params` file.

    A checkpoint's prefix, its `.params` file, or a folder or archive with one model stands for its files.
    """
    path = Path(symbol)
    if params is None and is_archive(path):
        with unpacked(path) as model:
            return load(*find_checkpoint(model))
    if params is None and (not path.exists() or path.is_dir() or path.suffix.lower() == ".params"):
        path, params = find_checkpoint(path)
    paths = [path] if params is None else [path, Path(params)]
    with collector_paused():
        # The light install has no cache, and a pipe can be read only once.
        if not find_spec("platformdirs") or not all(x.is_file() for x in paths):
            return _read(paths, lambda path: None)
        return kept(paths, lambda stamps: _read(paths, lambda path: stamps.append(stamp(path))))


def _read(paths: list[Path], before_reading: Callable[[Path], None]) -> Graph:
    """`before_reading` hears of each further file."""
    data, (path, *params) = paths[0].read_bytes(), paths
    is_mxnets = (
        path.suffix.lower() == ".json" or data.startswith(_PARAMS_START) or _text(data).startswith(b"{")
    )
    # The reader of ONNX is also the one that names other formats.
    if not params and (is_onnx(path) or data[:1] == _ONNX_START or not is_mxnets):
        with full_install(f"{path} isn't MXNet's symbol JSON, and reading it as ONNX"):
            from opserve.dialects.onnx.files.parsing import parsed
            from opserve.dialects.onnx.files.reading import graph_of
            from opserve.dialects.onnx.files.tensors import beside

        message = parsed(data)
        del data  # or the weights would be in memory three times
        return graph_of(message, beside(path, before_reading))
    return read_model(data, params[0].read_bytes() if params else None)


def save(
    graph: Graph,
    symbol: FilePath,
    params: FilePath | None = None,
    *,
    shapes: Mapping[str, Any] | None = None,
    dtypes: Mapping[str, Any] | None = None,
) -> None:
    """Write an ONNX file, if its name ends in .onnx; or else the files that MXNet 1.x loads.

    For ONNX, `shapes` and `dtypes` describe the inputs where the graph doesn't. A size may be a name.
    """
    if is_onnx(Path(symbol)) and params is None:
        with full_install("writing ONNX"):
            from opserve.dialects.onnx.files.writing import save_onnx

        with replacing(symbol) as (draft,):
            save_onnx(graph, draft, shapes or {}, dtypes or {})
        return
    contents = [(symbol, [symbol_file(graph)])]
    if params is not None:
        contents.append((params, params_file(graph)))
    with replacing(*(path for path, _ in contents)) as drafts:
        for draft, (_, pieces) in zip(drafts, contents, strict=True):
            with draft.open("wb") as file:
                file.writelines(pieces)


def symbol_file(graph: Graph) -> bytes:
    return json.dumps(write_symbol(graph), indent=2).encode() + b"\n"


def params_file(graph: Graph) -> list[bytes]:
    """The bytes of MXNet's .params file, in pieces."""
    named = {f"arg:{name}": array for name, array in graph.args.items()}
    named |= {f"aux:{name}": array for name, array in graph.aux.items()}
    return list(write_params(named, graph.has_numpy_shapes))


def read_model(
    symbol: str | bytes | Mapping[str, Any],
    params: Any = None,
    args: Mapping[str, Array] | None = None,
    aux: Mapping[str, Array] | None = None,
) -> Graph:
    """A graph from its symbol, with parameters from the bytes of a `.params` file or by name."""
    if not isinstance(symbol, Mapping):
        start = symbol[:_START_SIZE]
        _check_start("symbol", start.encode(errors="replace") if isinstance(start, str) else start)
        check_json(symbol)
    named = {} if params is None else _named_arrays(params)
    graph = read_symbol(symbol)
    states = [name.removeprefix("aux:") for name in named if name.startswith("aux:")]
    found = {name[4:] if name[:4] in ("arg:", "aux:") else name: array for name, array in named.items()}
    attach_parameters(graph, {**found, **(args or {}), **(aux or {})}, [*states, *(aux or ())])
    if "model" in graph.metadata and graph.missing_ops:
        with suppress(ImportError):  # the light install has no ONNX
            from opserve.dialects.onnx.files.reviving import revive

            revive(graph)
    return graph


def _named_arrays(params: Any) -> dict[str, Array]:
    _check_start("params", bytes(params[:_START_SIZE]))
    arrays, names = read_params(params)
    if arrays and not names:
        raise InvalidGraph(
            f"the params file holds {len(arrays)} arrays without names, so they can't be matched"
        )
    aligned = (None if array is None else read_only(np.require(array, requirements="A")) for array in arrays)
    return {name: array for name, array in zip(names, aligned, strict=True) if array is not None}


def _text(data: bytes) -> bytes:
    return data[:_START_SIZE].removeprefix(b"\xef\xbb\xbf").lstrip()


def _check_start(role: str, start: bytes) -> None:
    text = _text(start)
    if not text:
        raise InvalidGraph(f"the {role} file is empty")
    if text.startswith(b"version https://git-lfs"):
        raise InvalidGraph(f"the {role} file is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if role == "symbol" and start.startswith(_ONNX_START):
        raise InvalidGraph("the symbol file looks like ONNX; send that as `onnx`, and with no params")
    if start.startswith(_PARAMS_START) if role == "symbol" else text.startswith(b"{"):
        other = "a .params file" if role == "symbol" else "JSON"
        raise InvalidGraph(f"the {role} file is {other}; are the two files swapped?")
