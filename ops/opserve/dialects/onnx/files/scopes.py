"""The names that ONNX's nodes and nested graphs define and read."""

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from opserve.base.limits import limits


def subgraphs_of(node: Any) -> list[Any]:
    return [graph for x in node.attribute for graph in ([x.g] if x.HasField("g") else x.graphs)]


def all_nodes(nodes: Iterable[Any], depth: int = 0) -> Iterator[Any]:
    limits.check_nesting(depth)
    for node in nodes:
        yield node
        for graph in subgraphs_of(node):
            yield from all_nodes(graph.node, depth + 1)


def _definitions(graph: Any) -> list[Any]:
    return [*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer)]


def defined_names(graph: Any) -> list[str]:
    return [*(x.name for x in _definitions(graph)), *(x for node in graph.node for x in node.output if x)]


def reads(node: Any) -> list[str]:
    """Its inputs, and then what its subgraphs read from the scopes around them."""
    return [*filter(None, node.input), *(name for graph in subgraphs_of(node) for name in _free_names(graph))]


def _free_names(graph: Any) -> list[str]:
    own = set(defined_names(graph))
    read = [*(name for node in graph.node for name in reads(node)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(read) if name not in own]


def renamed(node: Any, names: Mapping[str, str], fresh: Callable[[str], str]) -> Any:
    """A copy, with other names for these values. `fresh` gives one for each that its subgraphs define."""
    node = copy.deepcopy(node)
    _rename(node, ChainMap(names), fresh)  # type: ignore[arg-type]
    return node


def _rename(node: Any, names: ChainMap[str, str], fresh: Callable[[str], str]) -> None:
    for side in node.input, node.output:
        side[:] = [names.get(name, name) for name in side]
    for graph in subgraphs_of(node):
        inner = names.new_child({name: fresh(name) for name in dict.fromkeys(defined_names(graph))})
        for message in *_definitions(graph), *graph.output, *graph.value_info:
            message.name = inner.get(message.name, message.name)
        for part in graph.node:
            _rename(part, inner, fresh)
