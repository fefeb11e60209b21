"""A model's own functions, which are inlined as it loads."""

import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx

from opserve.base.errors import InvalidGraph, excerpt
from opserve.base.limits import MAX_NESTING, limits
from opserve.dialects.onnx.files.scopes import all_nodes, defined_names, renamed, subgraphs_of

_OWN_VERSION = "opserve.opset"  # in an inlined node's metadata: its function's version of its domain


def domain_of(message: Any) -> str:
    """The standard domain has two spellings."""
    return "" if message.domain == "ai.onnx" else str(message.domain)


def imports_of(message: Any) -> dict[str, int]:
    return {domain_of(x): x.version for x in sorted(message.opset_import, key=lambda x: x.version)}


def take_version(node: Any, imports: Mapping[str, int]) -> int | None:
    """The version of a node's domain: the model's, unless a note on the node says otherwise. That goes."""
    notes = node.metadata_props
    if notes and notes[-1].key == _OWN_VERSION and notes[-1].value.isdecimal():
        return int(notes.pop().value[:20])
    return imports.get(domain_of(node))


def inline_functions(model: Any) -> None:
    functions = {(domain_of(x), x.name, x.overload): x for x in model.functions}
    _check_size(model.graph, functions)
    if not functions:
        return
    _Inliner(model.graph, functions).expand(model.graph)
    _check_size(model.graph, {})  # subgraphs nest more deeply now
    imports = dict(sorted(pair for x in functions.values() for pair in imports_of(x).items()))
    for domain in sorted(imports.keys() - imports_of(model).keys()):
        model.opset_import.add(domain=domain, version=imports[domain])
    model.ClearField("functions")


def _key(node: Any) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def _check_size(graph: Any, functions: Mapping[Any, Any]) -> None:
    """Judge how large the graph will be, before anything is copied. A call counts as a node."""
    calls = {key: [*map(_key, all_nodes(x.node))] for key, x in functions.items()}
    sizes: dict[Any, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = 1 + sum(sizes[called] for called in calls.get(key, ()))
    except graphlib.CycleError as error:
        raise InvalidGraph(f"the model's function {excerpt(error.args[1][0][1])} calls itself") from None
    limits.check_count(sum(sizes.get(_key(node), 1) for node in all_nodes(graph.node)), "nodes")


class _Inliner:
    """onnx.inliner won't do: it drops an attribute's default, and a function's own operator sets."""

    def __init__(self, graph: Any, functions: Mapping[Any, Any]) -> None:
        self._functions, self._calls, self._nodes = functions, itertools.count(1), itertools.count(1)
        self._copied_bytes = 0
        inner = (x for node in all_nodes(graph.node) for x in subgraphs_of(node))
        self._taken = {name for x in (graph, *inner) for name in defined_names(x)}

    def expand(self, graph: Any, depth: int = 0) -> None:
        nodes = list(self._expanded(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[Any], depth: int) -> Iterator[Any]:
        if depth > 4 * MAX_NESTING:
            raise InvalidGraph(
                f"functions and subgraphs nest over {4 * MAX_NESTING} deep, which is the limit"
            )
        for node in nodes:
            limits.check_count(next(self._nodes), "nodes")  # a graph that is an attribute may multiply too
            if _key(node) in self._functions:
                yield from self._expanded(self._body(node), depth + 1)
                continue
            for graph in subgraphs_of(node):
                self.expand(graph, depth + 1)
            yield node

    def _body(self, call: Any) -> list[Any]:
        """The function's nodes, with the call's values and attributes."""
        function, number = self._functions[_key(call)], next(self._calls)
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise InvalidGraph(f"node {excerpt(call.name)} has more inputs or outputs than its function")

        def fresh(name: str) -> str:
            name = f"{name}__{number}"
            while name in self._taken:
                name += "_"
            self._taken.add(name)
            return name

        names = dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
        copies = []  # for an output that is an input, or another output, as well
        for own, wanted in zip(function.output, call.output, strict=False):
            if wanted and names.setdefault(own, wanted) != wanted:
                copies.append(onnx.helper.make_node("Identity", [names[own]], [wanted]))
        made = (name for node in function.node for name in node.output)
        names |= {name: fresh(name) for name in made if name and name not in names}
        nodes = [renamed(node, names, fresh) for node in function.node]

        given, imports = (
            {x.name: x for x in (*function.attribute_proto, *call.attribute)},
            imports_of(function),
        )
        for node in list(all_nodes(nodes)):  # and not the nodes of the call's own graphs, which are done
            node.name = node.name and f"{node.name}__{number}"
            _resolve_references(node, given)
            if domain_of(node) in imports:
                node.metadata_props.add(key=_OWN_VERSION, value=str(imports[domain_of(node)]))
        self._copied_bytes += sum(node.ByteSize() for node in nodes)
        limits.check_memory(self._copied_bytes, "to inline its functions")
        return nodes + copies


def _resolve_references(node: Any, given: Mapping[str, Any]) -> None:
    for place, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference and reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[place]
