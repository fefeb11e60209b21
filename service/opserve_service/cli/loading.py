"""Loading the plugins and the model that a command names."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opserve_service.cli.output import printable

if TYPE_CHECKING:
    from opserve.graph.graph import Graph

_SAME_COPY_SECONDS = 60  # files that were copied together have their times in any order


def load_plugins(sources: list[str] | None) -> None:
    from opserve.base.errors import PluginFailed
    from opserve.operators import plugins

    try:
        plugins.load_plugins(sources or ())
    except Exception as error:
        raise PluginFailed(f"a plugin can't be loaded: {type(error).__name__}: {error}") from error


def load_graph(model: str, plugins: list[str] | None = None, url: str | None = None) -> "Graph":
    from opserve_client import Client

    load_plugins(plugins)
    return Client(url).graph(model).download() if url else read_files(model)


def read_files(model: str) -> "Graph":
    """The model that a prefix or a file stands for. Which files those are is told on standard error."""
    from opserve.api.archives import is_archive, unpacked
    from opserve.api.models import load
    from opserve.dialects.mxnet.files.checkpoint import epochs_of, find_checkpoint

    if is_archive(Path(model)):
        with unpacked(Path(model)) as file:
            found = find_checkpoint(file)
            names = " and ".join(part.name for part in found if part)
            print(printable(f"reading {names} from {model}"), file=sys.stderr)
            return load(*found)
    found = find_checkpoint(Path(model))
    note = f"reading {found}"
    if found.params and found.params != Path(model):
        newest = max([found.params, *epochs_of(found.symbol)], key=lambda file: file.stat().st_mtime)
        if newest.stat().st_mtime > found.params.stat().st_mtime + _SAME_COPY_SECONDS:
            note += f"; that is the last epoch, but {newest} is newer"
    print(printable(note), file=sys.stderr)
    return load(*found)


def require_prefix_free(prefix: str) -> None:
    """What is saved as epoch 0 must be what its prefix then stands for."""
    from opserve.base.errors import Conflict
    from opserve.dialects.mxnet.files.checkpoint import epochs_of

    if others := [
        file for file in epochs_of(Path(f"{prefix}-symbol.json")) if file != Path(f"{prefix}-0000.params")
    ]:
        raise Conflict(
            f"{others[-1]} would be taken for the new model's weights; remove it, or choose another --out"
        )
