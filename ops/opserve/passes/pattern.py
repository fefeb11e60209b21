"""Finding small trees of operators in a graph, and replacing them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value
from opserve.operators.registry import registry

_COMMUTATIVE = frozenset(
    {"elemwise_add", "elemwise_mul", "_maximum", "_minimum"}
    | {"broadcast_add", "broadcast_mul", "broadcast_maximum", "broadcast_minimum"}
)


@dataclass
class Match:
    """One place where a pattern fits. `match[name]` is the value that the pattern called so."""

    graph: Graph
    node: Node  # the pattern's outermost
    _values: dict[str, Value]

    def __getitem__(self, name: str) -> Value:
        return self._values[name]

    def replace(self, new: Value) -> None:
        """Put `new` in place of the matched node's output. A new node takes over its name."""
        replace_node(self.graph, self.node, [new])

    def skip(self, reason: str) -> None:
        """Leave the match as it is, and say why in the pass's report."""
        self.graph._skipped.append((self.node.name, reason))


def replace_node(graph: Graph, node: Node, values: Sequence[Value]) -> None:
    """Replace a node's outputs, and unhook what that leaves unused, so that `consumers` stays true."""
    heir = values[0].node if values[0].node in graph._unplaced else None
    for old, new in zip(node.outputs, values, strict=False):
        graph.replace(old, new)
    if heir is not None and _is_unused(graph, node):
        heir.name = node.name
    candidates = [node]
    while candidates:
        if _is_unused(graph, candidate := candidates.pop()):
            candidates += [value.node for value in candidate.inputs]
            candidate.inputs = ()


def _is_unused(graph: Graph, node: Node) -> bool:
    return not any(value._uses or value in graph.outputs for value in node.outputs)


class Pattern:
    """An operator (or one of several), its leading inputs, and kwargs that it must have.

    An input is another pattern, or a name for whatever is there; a name used twice must be one value.
    `name` names this node's own output. An inner node matches only where nothing else uses its output,
    unless it is `shared`.
    """

    def __init__(
        self,
        op: str | Sequence[str],
        /,
        *inputs: "Pattern | str",
        name: str | None = None,
        shared: bool = False,
        **kwargs: Any,
    ) -> None:
        self._ops = [op] if isinstance(op, str) else list(op)
        self._inputs, self._name, self._shared, self._kwargs = inputs, name, shared, kwargs

    def find(self, graph: Graph) -> Iterator[Match]:
        """Each match in topological order. The graph may be edited between them."""
        for node in graph.nodes:
            found = next(self._fit(node.outputs[0], {}, []), None)
            if found is None or _is_unused(graph, node):
                continue
            match, (_, *inner) = Match(graph, node, found[0]), found[1]
            matched = {value.node for value, _ in found[1]}
            for value, shared in inner:
                if not shared and (value in graph.outputs or not matched.issuperset(value._uses)):
                    match.skip(f"{value.name} is used elsewhere too")
                    break
            else:
                yield match

    def _fit(self, value: Value, names: dict[str, Value], seen: list[tuple[Value, bool]]) -> Iterator[Any]:
        """Each way to extend the named values and the values seen, so that this pattern gives `value`."""
        node = value.node
        ops = (registry.builtins[op].name if op in registry.builtins else op for op in self._ops)
        if node.op not in ops and not (node.op == "Custom" and node.kwargs["op_type"] in self._ops):
            return
        if value.index or len(node.inputs) < len(self._inputs):
            return
        if any(node.kwargs.get(key) != wanted for key, wanted in self._kwargs.items()):
            return
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in _COMMUTATIVE)]:
            ways = [(names, [*seen, (value, self._shared)])]
            parts = [*zip(self._inputs, inputs, strict=False), *([(self._name, value)] if self._name else [])]
            for part, source in parts:
                ways = [way for earlier in ways for way in _extend(part, source, *earlier)]
            yield from ways


def _extend(part: Pattern | str, value: Value, names: dict[str, Value], seen: list[Any]) -> Iterator[Any]:
    if isinstance(part, Pattern):
        yield from part._fit(value, names, seen)
    elif names.get(part, value) is value:
        yield names | {part: value}, seen
