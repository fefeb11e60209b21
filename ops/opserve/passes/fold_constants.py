"""What depends only on parameters can be computed once, and become a parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.limits import limits
from opserve.base.specs import byte_count
from opserve.graph.containers import containers
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.operators.kwargs import Count
from opserve.operators.solver import Solver
from opserve.passes.custom import builtin_pass
from opserve.passes.known import Known
from opserve.passes.pattern import replace_node
from opserve.program.folding import contents_of, is_plain
from opserve.program.form import Symbol, blame
from opserve.tracing.trace import Trace

_WIDENING = ("onnx::DequantizeLinear", "com.microsoft::DequantizeLinear", "onnx::PackedConstant")


def is_pure(node: Node) -> bool:
    """Whether a node is a known function of its inputs alone, in training too."""
    inner = (x for graph in node.subgraphs.values() for x in graph.nodes if not x.is_variable)
    if node.call is None or not all(map(is_pure, inner)):
        return False
    call = node.bind(is_train=True)
    return call.trusted and not call.is_random and not call.aux and not call.labels


@builtin_pass
def fold_constants(graph: Graph, *, max_growth: Count = 1 << 20) -> None:
    """Replace nodes that depend only on parameters, or on sizes that are fixed, by their values.

    Args:
        max_growth: A node stays if its outputs take more than this many bytes beyond its inputs.
    """
    folder, known = _Folder(graph, max_growth), Known(graph)
    not_tensors = {value.node for value in containers(graph.nodes)}
    for node in graph.nodes:
        if is_pure(node) and node not in not_tensors:
            with blame(node), Solver(is_cautious=True):
                folder.fold(node, known.symbols(node) if known.expansion(node) else _as_step(graph, node))


def _as_step(graph: Graph, node: Node) -> list[Symbol]:
    """The results of a node that reads parameters alone, which may be new ones. Any other has none."""
    arrays: list[Any] = [*map(graph.constant, node.inputs)]
    if any(array is None for array in arrays):
        return []
    results = Trace().record(node.bind(), [Symbol(x.shape, x.dtype, None, x, is_known=True) for x in arrays])
    if not all(x.is_static for x in results):
        graph.skipped.append((node.name, "its shape doesn't follow from its inputs' shapes"))
    return results


class _Folder:
    def __init__(self, graph: Graph, max_growth: int) -> None:
        self._graph, self._max_growth = graph, max_growth
        self._made: dict[str, int] = {}  # the sizes of the new parameters that are in use
        self._total = 0

    def fold(self, node: Node, outputs: list[Symbol]) -> None:
        """Arithmetic on sizes is folded too, as far as those are numbers."""
        if outputs and all(x.is_known and x.is_static for x in outputs) and self._is_worth_it(node, outputs):
            results = [*map(contents_of, outputs)]
            if all(map(is_plain, results)):
                self._replace(node, results)

    def _is_worth_it(self, node: Node, outputs: list[Symbol]) -> bool:
        arrays = [array for value in node.inputs if (array := self._graph.constant(value)) is not None]
        growth = byte_count(outputs) - byte_count(arrays)
        if growth > self._max_growth:
            self._graph.skipped.append((node.name, f"it would add {growth:,} bytes of parameters"))
        elif node.op in _WIDENING:
            self._graph.skipped.append((node.name, "it would undo the quantization of a weight"))
        else:
            limits.check_memory(self._total + byte_count(outputs), "for its constants")
            return True
        return False

    def _replace(self, node: Node, results: Sequence[Array]) -> None:
        graph, sources = self._graph, node.inputs
        pairs = zip(node.outputs, results, strict=True)
        values = [graph.alloc_arg(f"{value.name}_value", np.array(array)) for value, array in pairs]
        replace_node(graph, node, values)
        self._made |= {value.name: byte_count([value]) for value in values}
        self._total += byte_count(values)
        for value in sources:
            if value.name in self._made and not graph.is_used(value):
                self._total -= self._made.pop(value.name)
                del graph.args[value.name]
