"""Finding small trees of operators in a graph, and replacing them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from opserve.base.errors import InvalidInput, unknown_name
from opserve.graph.graph import Graph
from opserve.graph.nodes import VARIABLE, Node, Value, name_key
from opserve.operators.base import Operator
from opserve.operators.registry import registry
from opserve.passes.attributes import as_written, has_attribute, read_for
from opserve.program.matching import Fit, Matcher, Tree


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
        self.graph.skipped.append((self.node.name, reason))


def replace_node(graph: Graph, node: Node, values: Sequence[Value]) -> None:
    """Replace a node's outputs, and unhook what that leaves unused, so that `consumers` stays true."""
    heir = values[0].node
    is_new = heir in graph.unplaced and _is_unused(graph, heir)
    for old, new in zip(node.outputs, values, strict=False):
        graph.replace(old, new)
    if is_new and _is_unused(graph, node):
        heir.name = node.name
        if name_key(0) in node.attrs and not heir.is_variable:
            heir.attrs[name_key(values[0].index)] = node.attrs[name_key(0)]
    candidates = [node]
    while candidates:
        if _is_unused(graph, candidate := candidates.pop()):
            candidates += [value.node for value in candidate.inputs]
            candidate.inputs = ()


def _is_unused(graph: Graph, node: Node) -> bool:
    return not any(map(graph.is_used, node.outputs))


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
        self._parts = [x for x in inputs if isinstance(x, Pattern)]
        trees = [x._tree if isinstance(x, Pattern) else x for x in inputs]
        self._tree: Tree = Tree(self._accepts, trees, name, shared)
        self._kwargs = {key: as_written(value) for key, value in kwargs.items()}

    def find(self, graph: Graph) -> Iterator[Match]:
        """Each match in topological order. The graph may be edited between them.

        Matches inside the body of a branch or a loop go into the pass's report, and aren't given.
        """
        graph.skipped += [("a pattern", problem) for problem in self._check(graph.missing_ops)]
        for node in graph.nodes:
            graph.skipped += [
                (inner.name, f"it matches, but is inside {node.name}") for inner in self._inside(node)
            ]
            found = self._fits(graph, node)
            if not found or _is_unused(graph, node):
                continue
            leaks = [*map(_matcher(graph).leak, found)]
            if None in leaks:
                yield Match(graph, node, found[leaks.index(None)].named)
            else:
                graph.skipped.append((node.name, f"{leaks[-1].name} is used elsewhere too"))

    def _fits(self, graph: Graph, node: Node) -> list[Fit]:
        return [*_matcher(graph).fits(self._tree, node.outputs[0])]

    def _inside(self, node: Node) -> Iterator[Node]:
        for body in node.subgraphs.values():
            for inner in body.nodes:
                if self._fits(body, inner):
                    yield inner
                yield from self._inside(inner)

    def _check(self, missing_ops: Sequence[str]) -> Iterator[str]:
        """Refuse kwargs that can't match. An unknown operator is only reported: another model may have it."""
        known = {**registry.builtins, **registry.plugins}
        operators = [known.get(op) or registry.custom(op) for op in self._ops]
        present = {
            VARIABLE,
            *missing_ops,
            *map(_without_domain, missing_ops),
            *map(_without_domain, registry.plugins),
        }
        for op, operator in zip(self._ops, operators, strict=True):
            if operator is None and op not in present:
                yield unknown_name("operator", op, known)
        for name, wanted in self._kwargs.items() if "Custom" not in self._ops else ():
            refusals = [operator and _refusal(operator, name, wanted) for operator in operators]
            if refusals and all(refusals):
                raise InvalidInput(f"a pattern can never match: {refusals[0]}")
        for part in self._parts:
            yield from part._check(missing_ops)

    def _accepts(self, graph: Graph, node: Node) -> bool:
        names = {node.op}
        if node.op == "Custom":
            names |= {node.shown_op, _without_domain(node.shown_op)}
        canonical = (registry.builtins[op].name for op in self._ops if op in registry.builtins)
        is_named = node.op in canonical or not names.isdisjoint(self._ops)
        return is_named and all(has_attribute(graph, node, *pair) for pair in self._kwargs.items())


def _matcher(graph: Graph) -> Matcher:
    return Matcher(graph, lambda value: None if value.index else value.node)


def _without_domain(op: str) -> str:
    return op.rpartition("::")[2]


def _refusal(operator: Operator, name: str, wanted: Any) -> str | None:
    try:
        read_for(operator, name, wanted)
    except InvalidInput as error:
        return str(error)
    return None
