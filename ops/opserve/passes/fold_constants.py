"""What depends only on parameters can be computed once, and become a parameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count, is_fixed
from opserve.graph.containers import containers
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.operators.kwargs import Count
from opserve.passes.custom import builtin_pass
from opserve.passes.known import Known
from opserve.passes.pattern import replace_node
from opserve.program.folding import is_plain
from opserve.program.form import blame


def is_pure(node: Node) -> bool:
    """Whether a node is a known function of its inputs alone, in training too."""
    if node.is_variable or node.missing_op is not None:
        return False
    if not all(
        map(is_pure, (x for graph in node.subgraphs.values() for x in graph.nodes if not x.is_variable))
    ):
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
            with blame(node):
                if known.expansion(node):
                    folder.fold_composite(node, known)
                else:
                    folder.fold(node)


class _Folder:
    def __init__(self, graph: Graph, max_growth: int) -> None:
        self._graph, self._max_growth = graph, max_growth
        self._made: dict[str, int] = {}  # the sizes of the new parameters that are in use
        self._total = 0

    def fold(self, node: Node) -> None:
        arrays: list[Any] = [self._graph.constant(value) for value in node.inputs]
        if any(array is None for array in arrays):
            return
        call = node.bind()
        inferred = call.infer([x.shape for x in arrays], [x.dtype for x in arrays])
        if not all(map(is_fixed, inferred.outputs)):
            self._graph.skipped.append((node.name, "its shape doesn't follow from its inputs' shapes"))
        elif self._is_worth_it(node, [*map(Spec, inferred.outputs, inferred.output_dtypes)]):
            self._replace(node, call.forward(arrays).outputs)

    def fold_composite(self, node: Node, known: Known) -> None:
        """Arithmetic on sizes is folded too, as far as those are numbers."""
        specs = [Spec(known.shape(value), value.dtype) for value in node.outputs]
        if not all(is_fixed(spec.shape) for spec in specs) or not all(map(known.is_constant, node.outputs)):
            return
        if self._is_worth_it(node, specs):
            results = [*map(known.contents, node.outputs)]
            if all(map(is_plain, results)):
                self._replace(node, results)

    def _is_worth_it(self, node: Node, outputs: list[Spec]) -> bool:
        arrays = [array for value in node.inputs if (array := self._graph.constant(value)) is not None]
        growth = byte_count(outputs) - byte_count(arrays)
        if growth > self._max_growth:
            self._graph.skipped.append((node.name, f"it would add {growth:,} bytes of parameters"))
        elif node.op == "onnx::DequantizeLinear":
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
            if value.name in self._made and not value.consumers and value not in graph.output_places():
                self._total -= self._made.pop(value.name)
                del graph.args[value.name]
