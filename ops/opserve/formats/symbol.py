"""MXNet's symbol JSON: read in every version since 0.7, written as 1.9."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from opserve.errors import InvalidGraph, InvalidInput, excerpt
from opserve.graph.graph import Graph
from opserve.graph.nodes import VARIABLE, Node, Value
from opserve.limits import limits
from opserve.operators.kwargs import to_text

MXNET_VERSION = 10901
UNSUPPORTED = {
    "int8 (quantized) and oneDNN-fused graphs": r"_contrib_((de|re)?quantize|intgemm|calibrate)|_sg_",
    "sparse arrays": r"cast_storage$|_?sparse_|_contrib_SparseEmbedding$|_square_sum$",
    "control flow and subgraphs": r"_(foreach|while_loop|cond|CachedOp\w*)$",
    "the NumPy-style operators (_np*)": r"_np[ix]?_",
}

_BARE_HIDDEN = re.compile(r"(\w+_)?(lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage)")
_Entry = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=2, max_length=3)]


class _Node(msgspec.Struct):
    op: str
    name: str
    inputs: list[_Entry] = []
    param: dict[str, Any] | None = None
    attr: dict[str, Any] | None = None
    attrs: dict[str, Any] | None = None


class _Symbol(msgspec.Struct):
    nodes: list[_Node]
    heads: Annotated[list[_Entry], msgspec.Meta(min_length=1)]


def read_symbol(source: str | bytes | Mapping[str, Any]) -> Graph:
    """A graph without parameters, from JSON text or from its decoded form."""
    try:
        document = source if isinstance(source, Mapping) else json.loads(_without_mark(source))
        symbol = msgspec.convert(document, _Symbol)
    except (ValueError, RecursionError) as error:
        raise InvalidGraph(f"the symbol is not MXNet's symbol JSON: {error}") from None
    limits.check_count(len(symbol.nodes), "nodes")
    for feature, pattern in UNSUPPORTED.items():
        if found := next((node for node in symbol.nodes if re.match(pattern, node.op)), None):
            raise InvalidGraph(
                f"{feature} are not supported: node {excerpt(found.name)} is {excerpt(found.op)}"
            )
    reader = _Reader()
    for entry in symbol.nodes:
        reader.add(entry)
    reader.graph.outputs = [reader.value(head, "a head") for head in symbol.heads]
    return reader.graph


def _without_mark(text: str | bytes) -> str | bytes:
    return text.removeprefix("\ufeff") if isinstance(text, str) else text


class _Reader:
    def __init__(self) -> None:
        self.graph = Graph()
        self.nodes: list[Node] = []
        self.variables: dict[str, Node] = {}
        self.value_count = 0

    def variable(self, name: str) -> Node:
        """Variables are bound by name, so two of one name are one."""
        if name not in self.variables:
            self.variables[name] = self.graph._append(name, VARIABLE, {}, ())
        return self.variables[name]

    def add(self, entry: _Node) -> None:
        kwargs, hidden = _split_attributes(entry)
        if entry.op == VARIABLE:
            node = self.variable(entry.name)  # any kwargs are copies of its operator's
        else:
            inputs = [self.value(source, f"node {excerpt(entry.name)}") for source in entry.inputs]
            try:
                node = self.graph._append(entry.name, entry.op, kwargs, inputs)
            except InvalidInput as error:
                raise InvalidGraph(str(error)) from None
            for role in self.graph._absent_inputs(node):
                if role not in node._bind().aux:  # old files leave out only the auxiliary states
                    raise InvalidGraph(f"{node._place}: {node.op} lacks its input {role!r}")
                node.inputs = [*node.inputs, self.variable(f"{node.name}_{role}").outputs[0]]
            self.count_values(len(node.outputs) - 1)
        node.attrs |= hidden
        self.nodes.append(node)

    def count_values(self, more: int) -> None:
        self.value_count += more
        limits.check_count(self.value_count, "extra outputs of nodes")

    def value(self, entry: list[int], user: str) -> Value:
        position, index = entry[:2]
        if position >= len(self.nodes):
            raise InvalidGraph(f"{user} refers to node {position}, which doesn't come before it")
        node = self.nodes[position]
        if node.missing_op is not None and index >= len(node.outputs):
            self.count_values(index + 1 - len(node.outputs))
            node.outputs += [Value(node, more) for more in range(len(node.outputs), index + 1)]
        if index >= len(node.outputs):
            raise InvalidGraph(
                f"{user} refers to output {index} of {node._place}, which has {len(node.outputs)}"
            )
        return node.outputs[index]


def _split_attributes(entry: _Node) -> tuple[dict[str, Any], dict[str, str]]:
    """A node's kwargs, and its hidden attributes under their modern names."""
    kwargs, hidden = {}, {}
    # Beside `param`, `attr` has no kwargs.
    annotations = {} if entry.param is None else entry.attr or {}
    for key, value in {**(entry.attr or {}), **(entry.param or {}), **(entry.attrs or {})}.items():
        if key.startswith("__") and key.endswith("__"):
            hidden[key] = to_text(value)
        elif key in annotations or (_BARE_HIDDEN.fullmatch(key) and entry.op != "Custom"):
            hidden[f"__{key}__"] = to_text(value)
        else:
            kwargs[key] = value
    return kwargs, hidden


def write_symbol(graph: Graph) -> dict[str, Any]:
    nodes = graph.nodes
    positions = {node: position for position, node in enumerate(nodes)}

    def entry(value: Value) -> list[int]:
        return [positions[value.node], value.index, 0]

    def written(node: Node) -> dict[str, Any]:
        attrs = _written_kwargs(node) | node.attrs
        inputs = list(map(entry, node.inputs))
        return {"op": node.op, "name": node.name, **({"attrs": attrs} if attrs else {}), "inputs": inputs}

    return {
        "nodes": list(map(written, nodes)),
        "arg_nodes": [positions[node] for node in nodes if node.is_variable],
        "heads": list(map(entry, graph.outputs)),
        "attrs": {"mxnet_version": ["int", MXNET_VERSION]},
    }


def _written_kwargs(node: Node) -> dict[str, str]:
    """Those that were stated or that differ from their defaults, as text."""
    kwargs = node.kwargs
    if not node.is_variable and node.missing_op is None:
        call = node._bind()
        defaults = {kwarg.name: kwarg.default for kwarg in call.operator.list_kwargs() or ()}
        parsed = {key: value for key, value in kwargs.items() if key == "op_type"} | call.kwargs
        kwargs = {
            key: value
            for key, value in parsed.items()
            if key not in defaults
            or to_text(value) != to_text(defaults[key])
            or (key in node._stated and value not in (None, ()))
        }
    return {key: to_text(value) for key, value in kwargs.items()}
