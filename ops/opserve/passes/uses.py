"""What a graph does with an input, which tells the values that suit it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from opserve.base.arrays import Array
from opserve.base.specs import Spec, is_fixed
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value

# Besides the operators that only move elements, these leave an index about what it was.
_CARRIERS = {
    "Cast", "CastLike", "cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose",
    "Slice", "Split", "Concat", "Expand", "Tile", "Pad", "Gather", "Where", "Clip", "clip", "Min", "Max",
    "Add", "Sub",
}  # fmt: skip
_COMPARISONS = ("equal", "greater", "less")  # parts of operators' names, in ONNX, MXNet and NumPy alike
_EMBEDDINGS = ("Embedding", "_contrib_SparseEmbedding")


@dataclass
class Use:
    ranges: list[range] = field(default_factory=list)  # it is an index or a length, and must be in each
    tables: list[Array] = field(default_factory=list)  # the parameters that it indexes, with their rows first
    thresholds: list[float] = field(default_factory=list)  # the constants that it is compared with

    @property
    def valid(self) -> range | None:
        starts, stops = [x.start for x in self.ranges], [x.stop for x in self.ranges]
        return range(max(starts), min(stops)) or None if self.ranges else None


def uses(graph: Graph, specs: Mapping[Value, Spec]) -> dict[str, Use]:
    """The use of each variable. `specs` has the shapes of the graph's values, for inputs of known sizes."""
    found = {node.name: Use() for node in graph.nodes if node.is_variable}
    _Survey(graph, specs, found).visit(graph)
    return found


class _Survey:
    """One walk through a graph, and the bodies of its ONNX branches and loops."""

    def __init__(self, graph: Graph, specs: Mapping[Value, Spec], found: dict[str, Use]) -> None:
        self._graph, self._specs, self._found = graph, specs, found
        self._outer: dict[Value, Value] = {}  # for a body's variable, the outermost value that it stands for
        self._sources: dict[Value, set[str]] = {  # the variables whose elements a value holds
            node.outputs[0]: {node.name}
            for node in graph.nodes
            if node.is_variable and graph.constant(node.outputs[0]) is None
        }

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for role, value in node.roles() if node.call else ():
                if sources := self._sources.get(value):
                    self._note(node, role, sources)
            for body in node.subgraphs.values():
                self._enter(node, body)

    def _enter(self, node: Node, body: Graph) -> None:
        names = [*body.declared_inputs, *node.kwargs.get("captures", ())]
        bound = dict(zip(reversed(names), reversed(node.inputs), strict=False))
        for variable in body.nodes:
            if variable.is_variable and (outer := bound.get(variable.name)):
                self._outer[variable.outputs[0]] = self._outer.get(outer, outer)
                self._sources[variable.outputs[0]] = self._sources.get(outer, set())
        self.visit(body)

    def _note(self, node: Node, role: str, sources: set[str]) -> None:
        told = [self._found[name] for name in sources]
        if (indexed := self._indexed(node, role)) is not None:
            for use in told:
                use.ranges.append(indexed[0])
                use.tables += [] if indexed[1] is None else [indexed[1]]
        elif any(word in node.op.lower() for word in _COMPARISONS):
            for use in told:
                use.thresholds += self._numbers(node)
        elif (node.traits.moves or node.op.split("::")[-1] in _CARRIERS) and role != "indices":
            for output in node.outputs:
                self._sources[output] = self._sources.get(output, set()) | sources

    def _indexed(self, node: Node, role: str) -> tuple[range, Array | None] | None:
        """The valid values of an input that is an index or a length, and any table that it reads."""
        if node.op in _EMBEDDINGS and role == "data":
            return range(node.kwargs["input_dim"]), self._constant(node.inputs[1])
        if node.op in ("one_hot", "onnx::OneHot") and role == "indices":
            depth = node.kwargs.get("depth") or next(self._numbers(node), None)
            return None if depth is None else (range(int(depth)), None)
        is_length = role in ("sequence_lens", "sequence_length")
        if not (is_length or role in ("indices", "index")):
            return None
        data, array = self._outer.get(node.inputs[0], node.inputs[0]), self._constant(node.inputs[0])
        shape = self._specs[data].shape if data in self._specs else None
        axis = node.kwargs.get("axis", node.kwargs.get("time_axis", int(node.op == "batch_take")))
        if axis is None or not shape or not is_fixed(shape):
            return None
        if is_length:
            return range(1, shape[axis] + 1), None
        return range(shape[axis]), None if array is None else array.swapaxes(0, axis)

    def _constant(self, value: Value) -> Array | None:
        value = self._outer.get(value, value)
        return self._graph.constant(value) if value in self._specs else None

    def _numbers(self, node: Node) -> Iterator[Any]:
        arrays = map(self._constant, node.inputs)
        yield from (x.item() for x in arrays if x is not None and x.size == 1 and x.dtype.kind in "iuf")
        if "scalar" in node.kwargs:
            yield node.kwargs["scalar"]
