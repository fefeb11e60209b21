"""MXNet's symbol JSON: read in every version since 0.7, written as 1.9."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec

from opserve.base.errors import InvalidGraph, InvalidInput, excerpt
from opserve.base.limits import limits
from opserve.dialects.mxnet.files import legacy, numpy_shapes
from opserve.dialects.mxnet.files.foreign import FOREIGN_FIELDS, keep_fields, kept_fields
from opserve.graph.graph import Graph
from opserve.graph.nodes import VARIABLE, Node, Value
from opserve.operators.kwargs import to_text
from opserve.operators.registry import registry

MXNET_VERSION = 10901

_METADATA = "opserve_metadata"
_Entry = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=2, max_length=3)]


class _Metadata(TypedDict, total=False):
    """What is kept of an ONNX file. Each string is one of its protobuf messages in base64."""

    inputs: list[tuple[str, str]]
    outputs: list[tuple[str, str]]
    model: str


class _Node(msgspec.Struct):
    op: str
    name: str
    inputs: list[_Entry] = []
    param: dict[str, Any] | None = None
    attr: dict[str, Any] | None = None
    attrs: dict[str, Any] | None = None
    subgraphs: Any = None


class _Symbol(msgspec.Struct):
    nodes: list[_Node]
    heads: Annotated[list[_Entry], msgspec.Meta(min_length=1)]
    attrs: Any = None


def read_symbol(source: str | bytes | Mapping[str, Any], depth: int = 0, is_numpy: bool = False) -> Graph:
    """A graph without parameters, from JSON text or from its decoded form."""
    limits.check_nesting(depth)
    try:
        document = source if isinstance(source, Mapping) else json.loads(_without_mark(source))
        symbol = msgspec.convert(document, _Symbol)
    except (ValueError, RecursionError) as error:
        raise InvalidGraph(f"the symbol is not MXNet's symbol JSON: {error}") from None
    limits.check_count(len(symbol.nodes), "nodes")
    is_numpy = is_numpy if depth else numpy_shapes.are_stated(symbol.attrs)
    reader = _Reader(MXNET_VERSION if depth else legacy.stated_version(symbol.attrs), depth, is_numpy)
    for entry, fields in zip(symbol.nodes, document["nodes"], strict=True):
        reader.add(entry, fields)
    reader.graph.outputs = [reader.value(head, "a head") for head in symbol.heads]
    reader.graph.metadata = _metadata(symbol.attrs)
    reader.graph.has_numpy_shapes = is_numpy
    return reader.graph


def _metadata(attrs: Any) -> dict[str, Any]:
    if not isinstance(attrs, Mapping) or _METADATA not in attrs:
        return {}
    try:
        return dict(
            msgspec.json.decode(msgspec.convert(attrs[_METADATA], tuple[str, str])[1], type=_Metadata)
        )
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise InvalidGraph(f"the symbol's {_METADATA} is damaged: {error}") from None


def _graph_kwargs(op: str) -> list[str]:
    schema = registry.builtins[op].list_kwargs() if _is_builtin(op) else None
    return [kwarg.name for kwarg in schema or () if kwarg.type == "graph"]


def _without_mark(text: str | bytes) -> str | bytes:
    return text.removeprefix("\ufeff") if isinstance(text, str) else text


class _Reader:
    def __init__(self, version: int, depth: int, is_numpy: bool) -> None:
        self.version, self.depth, self.is_numpy = version, depth, is_numpy
        self.graph = Graph()
        self.nodes: list[Node] = []
        self.variables: dict[str, Node] = {}
        self.value_count = 0

    def variable(self, name: str) -> Node:
        """Variables are bound by name, so two of one name are one."""
        if name not in self.variables:
            self.variables[name] = self.graph.append_node(name, VARIABLE, {}, ())
        return self.variables[name]

    def add(self, entry: _Node, fields: Mapping[str, Any]) -> None:
        kwargs, hidden = _split_attributes(entry, self.version)
        if entry.op == VARIABLE:
            node = self.variable(entry.name)  # any kwargs are copies of its operator's
            node.attrs |= hidden
        else:
            inputs = [self.value(source, f"node {excerpt(entry.name)}") for source in entry.inputs]
            op = entry.op
            if registry.is_taken_over(op) and "::" not in op:  # an ONNX node keeps what it was read as
                op, kwargs = "Custom", {"op_type": op, **kwargs}
            elif self.is_numpy:
                op, kwargs = numpy_shapes.respelled(op, kwargs)
            try:
                kwargs |= self.subgraphs(entry)
                node = self.graph.append_node(entry.name, op, kwargs, inputs)
            except InvalidInput as error:
                raise InvalidGraph(str(error)) from None
            node.attrs |= hidden
            for role in self.graph.absent_inputs(node):
                if role not in node.bind().aux:  # old files leave out only the auxiliary states
                    raise InvalidGraph(f"{node.place}: {node.op} lacks its input {role!r}")
                state = self.variable(f"{node.name}_{role}" if node.name else role)
                state.attrs |= legacy.inherited_hints(node)
                node.inputs = [*node.inputs, state.outputs[0]]
            if node.missing_op is None:
                legacy.upgrade(node, node.bind().inputs, self.version)
            if node.missing_op is not None or node.op == "Custom":
                keep_fields(node, fields, self.nodes)
            self.count_values(len(node.outputs) - 1)
        self.nodes.append(node)

    def subgraphs(self, entry: _Node) -> dict[str, Graph]:
        """They are the operator's graph-valued kwargs, in order."""
        names = _graph_kwargs(entry.op)
        if names and not (isinstance(entry.subgraphs, list) and len(entry.subgraphs) == len(names)):
            raise InvalidGraph(f"node {excerpt(entry.name)}: {entry.op} needs {len(names)} subgraph(s)")
        documents = [x if isinstance(x, Mapping) else {} for x in entry.subgraphs] if names else []
        return {
            name: read_symbol(x, self.depth + 1, self.is_numpy)
            for name, x in zip(names, documents, strict=True)
        }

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
                f"{user} refers to output {index} of {node.place}, which has {len(node.outputs)}"
            )
        return node.outputs[index]


def _is_builtin(op: str) -> bool:
    return op in registry.builtins and not registry.is_taken_over(op)


def _is_bare_hint(key: str, op: str, version: int) -> bool:
    hint = legacy.BARE_HINT.fullmatch(key)
    if hint is None or op == VARIABLE or (op != "Custom" and _is_builtin(op)):
        return hint is not None
    # Another's operator may have a kwarg of such a name, unless an earlier MXNet wrote the file.
    return not hint[1] and legacy.UNSTATED_VERSION < version < MXNET_VERSION


def _split_attributes(entry: _Node, version: int) -> tuple[dict[str, Any], dict[str, str]]:
    """A node's kwargs, and its hidden attributes under their modern names."""
    kwargs, hidden = {}, {}
    # Beside `param`, `attr` has no kwargs.
    annotations = {} if entry.param is None else entry.attr or {}
    for key, value in {**(entry.attr or {}), **(entry.param or {}), **(entry.attrs or {})}.items():
        if key.startswith("__") and key.endswith("__"):
            hidden[key] = to_text(value)
        elif key in annotations or _is_bare_hint(key, entry.op, version):
            hidden[f"__{key}__"] = to_text(value)
        else:
            kwargs[key] = value
    return kwargs, hidden


def write_symbol(graph: Graph) -> dict[str, Any]:
    nodes = graph.nodes
    positions = {node: position for position, node in enumerate(nodes)}

    def entry(value: Value) -> list[int]:
        return [positions[value.node], value.index, 0]

    earlier: dict[str, int] = {}

    def written(node: Node) -> dict[str, Any]:
        attrs = _written_kwargs(node) | node.attrs
        attrs.pop(FOREIGN_FIELDS, None)
        fields = {"inputs": list(map(entry, node.inputs)), **kept_fields(node, earlier)}
        if node.subgraphs:
            fields["subgraphs"] = [_written_subgraph(node, name) for name in _graph_kwargs(node.op)]
        earlier[node.name] = positions[node]
        return {"op": node.op, "name": node.name, **({"attrs": attrs} if attrs else {}), **fields}

    return {
        "nodes": list(map(written, nodes)),
        "arg_nodes": [positions[node] for node in nodes if node.is_variable],
        "heads": list(map(entry, graph.outputs)),
        "attrs": {"mxnet_version": ["int", MXNET_VERSION]}
        | ({numpy_shapes.ATTRIBUTE: ["int", 1]} if graph.has_numpy_shapes else {})
        | ({_METADATA: ["str", json.dumps(graph.metadata)]} if graph.metadata else {}),
    }


def _written_subgraph(node: Node, name: str) -> dict[str, Any]:
    if node.kwargs[name].parameters():
        raise InvalidGraph(
            f"{node.place}: its {name} has parameters of its own; pass them as the node's inputs"
        )
    return write_symbol(node.kwargs[name])


def _written_kwargs(node: Node) -> dict[str, str]:
    """The kwargs that were stated or that differ from their defaults, as text."""
    kwargs = node.kwargs
    if not node.is_variable and node.missing_op is None:
        call = node.bind()
        defaults = {kwarg.name: kwarg.default for kwarg in call.operator.list_kwargs() or ()}
        parsed = {key: value for key, value in kwargs.items() if key == "op_type"} | call.kwargs
        kwargs = {
            key: value
            for key, value in parsed.items()
            if key not in defaults
            or to_text(value) != to_text(defaults[key])
            or (key in node.stated and value not in (None, ()))
        }
    return {key: to_text(value) for key, value in kwargs.items() if key not in node.subgraphs}
