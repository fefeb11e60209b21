"""The public names that need the built-in operators, which take most of a second to import.

They all load through this module, so threads that come at once wait on one lock and can't deadlock.
"""

from typing import TYPE_CHECKING

from opserve.api import builtins  # noqa: F401  (it registers them)
from opserve.api.authoring import constant, get_op, op
from opserve.api.models import load, read_model, save
from opserve.base.optional import full_install
from opserve.base.progress import Progress
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.graph import Graph
from opserve.operators.base import EnvArguments, Operator
from opserve.operators.registry import register
from opserve.operators.resources import Random, TempSpace
from opserve.operators.schema import Aux, Text
from opserve.passes.custom import CustomPass, graph_pass
from opserve.passes.driver import apply_pass
from opserve.passes.pattern import Pattern

if TYPE_CHECKING:
    from opserve.api.compiled import CompiledGraph

__all__ = [
    "Aux",
    "CustomPass",
    "EnvArguments",
    "Graph",
    "Operator",
    "Pattern",
    "Progress",
    "Random",
    "TempSpace",
    "Text",
    "apply_pass",
    "compile",
    "constant",
    "get_op",
    "graph_pass",
    "load",
    "op",
    "read_model",
    "register",
    "save",
    "write_symbol",
]


def compile(graph: Graph, device: str = "cpu", threads: int | None = None) -> "CompiledGraph":
    """Prepare a graph to run in this process, on "cpu", "cuda" or "cuda:N".

    Later edits to the graph have no effect, but its arrays are shared and must not change.
    """
    with full_install("opserve.compile"):
        from opserve.api.compiled import CompiledGraph

    return CompiledGraph(graph, device, threads)
