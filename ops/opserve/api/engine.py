"""The public names that need the built-in operators, which take most of a second to import.

They all load through this module, so threads that come at once wait on one lock and can't deadlock.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from opserve.api import builtins  # noqa: F401  (it registers them)
from opserve.api.authoring import constant, get_op, op
from opserve.api.models import load, read_model, save
from opserve.base.arrays import Precision
from opserve.base.errors import excerpt
from opserve.base.optional import full_install
from opserve.base.progress import Progress
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.graph import Graph
from opserve.operators.base import EnvArguments, Operator
from opserve.operators.call import call_operator
from opserve.operators.registry import register
from opserve.operators.resources import Random, TempSpace
from opserve.operators.schema import Aux, Text
from opserve.passes.custom import CustomPass, graph_pass
from opserve.passes.driver import apply_pass
from opserve.passes.pattern import Pattern

if TYPE_CHECKING:
    from opserve.api.compiled import CompiledGraph, CompiledOperator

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


@overload
def compile(
    graph: Graph, device: str = "cpu", threads: int | None = None, *, precision: Precision = "float32"
) -> "CompiledGraph": ...
@overload
def compile(
    graph: Callable[..., Any],
    device: str = "cpu",
    threads: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: Precision = "float32",
) -> "CompiledOperator": ...
def compile(
    graph: Any,
    device: str = "cpu",
    threads: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: Precision = "float32",
) -> Any:
    """Prepare a graph, or an operator with its `kwargs`, to run here, on "cpu", "cuda" or "cuda:N".

    With the `precision` "bfloat16", products may round their operands to that, where the processor has it.
    Later edits to a graph have no effect, but its arrays are shared and must not change.
    """
    with full_install("opserve.compile"):
        from opserve.api.compiled import CompiledGraph, CompiledOperator

    if isinstance(graph, partial) and graph.func is call_operator:
        graph, kwargs = graph.args[0], {**graph.keywords, **(kwargs or {})}
    if isinstance(graph, Operator):
        return CompiledOperator(graph, kwargs or {}, device, threads, precision)
    if not isinstance(graph, Graph) or kwargs:
        raise TypeError(
            f"compile takes a graph, or what @op or get_op returns with its kwargs; got {excerpt(graph)}"
        )
    return CompiledGraph(graph, device, threads, precision)
