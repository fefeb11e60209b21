"""Loading the plugins and the model that a command names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opserve.graph.graph import Graph


def load_plugins(sources: list[str] | None) -> None:
    from opserve.errors import PluginFailed
    from opserve.operators import plugins

    try:
        plugins.load_plugins(sources or ())
    except Exception as error:
        raise PluginFailed(f"a plugin can't be loaded: {type(error).__name__}: {error}") from error


def load_graph(model: str, plugins: list[str] | None = None, url: str | None = None) -> "Graph":
    from opserve.formats.model import load_checkpoint
    from opserve_client import Client

    load_plugins(plugins)
    return Client(url).graph(model).download() if url else load_checkpoint(model)
