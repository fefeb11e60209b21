"""An ONNX model as a graph. Nodes keep their types, and values their names."""

import copy
import functools
import graphlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opserve.base.arrays import BYTES, STRING, Array, shown
from opserve.base.errors import InvalidGraph, InvalidInput, MissingOp, excerpt
from opserve.dialects.onnx.files.attributes import (
    attribute_value,
    built_in,
    kwargs_for,
    plain_value,
    structure_of,
    trimmed,
)
from opserve.dialects.onnx.files.functions import domain_of, imports_of, inline_functions, take_version
from opserve.dialects.onnx.files.parsing import parsed, require_utf8
from opserve.dialects.onnx.files.scopes import all_nodes, reads, subgraphs_of
from opserve.dialects.onnx.files.tensors import (
    BYTES_DENOTATION,
    ExternalData,
    as_text,
    dims_of,
    embed,
    holds_strings,
    packed_bytes,
    read_sparse,
    read_tensor,
    take_bytes,
    tensors_in,
    type_name,
)
from opserve.dialects.onnx.files.versions import is_same_between
from opserve.dialects.onnx.operators.operator import (
    ELEMENT_TYPES,
    NEWEST_OPSET,
    OLDEST_OPSET,
    PREFIX,
    OnnxOperator,
)
from opserve.dialects.onnx.operators.packing import PACKED_CONSTANT, PACKED_TYPES
from opserve.graph.containers import CONTAINER
from opserve.graph.graph import Graph
from opserve.graph.nodes import DIMS, DTYPE, ONNX_INPUT, VARIABLE, WAS_CONSTANT, Node, Value, name_key
from opserve.graph.parameters import attach_parameters
from opserve.operators.kwargs import to_text
from opserve.operators.registry import registry

PLUGIN_DOMAIN = "opserve"  # of a plugin whose name has none
FOREIGN_INPUT = "an input of "  # how the missing operator starts that stands for one of a type that we lack
ORIGINAL = "__onnx_node__"  # a hidden attribute: the node as its file had it, if we can't make it again
OPSETS = "__onnx_opsets__"  # beside it, the version of each domain that it uses, as JSON
OUTPUT_TYPES = "__onnx_types__"  # what the file declares of a node's outputs, as those of a graph
WIDENING = ("Cast", "DequantizeLinear", "GatherBlockQuantized")  # to which 4 bits and 8 are the same

_CONSTANT_DTYPES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


def read_onnx(data: bytes, external: ExternalData) -> Graph:
    return graph_of(parsed(data), external)


def graph_of(model: Any, external: ExternalData) -> Graph:
    """The message is used up."""
    require_utf8(model)
    inline_functions(model)
    imports = imports_of(model) or {"": 1}  # the first files named none
    external, proto = functools.cache(external), model.graph
    if model.ir_version < 4:  # until then, a constant had to be listed as an input
        _drop_initialized_inputs(proto)
    graph = _Scope(imports, external, None).read(proto)
    kept = onnx.GraphProto(name=proto.name, doc_string=proto.doc_string, metadata_props=proto.metadata_props)
    nodes = graph.nodes
    # Callers may give an input with a default even if nothing reads it. The graph has no place for that.
    read = {node.outputs[0].name for node in nodes if ONNX_INPUT in node.attrs}
    unread = {x.name: x for x in proto.input if x.name not in read}
    for tensor in (x for x in proto.initializer if x.name in unread):
        embed(tensor, external)
        kept.initializer.append(tensor)
        graph.metadata["inputs"].append((tensor.name, as_text(unread[tensor.name])))
    model.graph.CopyFrom(kept)
    model.ClearField("training_info")
    graph.metadata["model"] = as_text(model)
    used = {node.name for node in nodes if node.is_variable}
    attach_parameters(graph, {name: array for name, array in graph.args.items() if name in used})
    return graph


def _drop_initialized_inputs(graph: Any) -> None:
    constants = {x.name for x in graph.initializer}
    for place in reversed([place for place, x in enumerate(graph.input) if x.name in constants]):
        del graph.input[place]


def _in_order(nodes: Sequence[Any]) -> Iterable[Any]:
    """ONNX asks for a topological order, but graph editors leave files without."""
    makers = {name: place for place, node in enumerate(nodes) for name in node.output if name}
    sources = {place: [makers[x] for x in reads(node) if x in makers] for place, node in enumerate(nodes)}
    if all(source < place for place, own in sources.items() for source in own):
        return nodes
    try:
        return [nodes[place] for place in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as error:
        raise InvalidGraph(
            f"node {excerpt(nodes[error.args[1][0]].name)} depends on its own output"
        ) from None


class _Scope:
    """Reads one graph. A subgraph's constants become the outermost graph's parameters, which it captures."""

    def __init__(self, imports: Mapping[str, int], external: ExternalData, outer: "_Scope | None") -> None:
        self.imports, self.external, self.outer = imports, external, outer
        self.graph = Graph()
        self.values: dict[str, Value] = {}
        self.captured: dict[Value, Value] = {}  # the outer scope's values, and our variables for them
        self.spellings: dict[str, str] = {}
        self.types: dict[str, Any] = {}
        self.numbers: set[str] = set()  # the values that an operator reads which takes no text
        self.narrow: set[str] = set()  # those that can't become int8, if they have fewer bits

    def read(self, proto: Any) -> Graph:
        self.types = {info.name: info for info in (*proto.value_info, *proto.output)}
        self.narrow = {x.name for x in (*proto.input, *proto.output)} | _read_by_type(proto.node)
        self.numbers = {name for node in proto.node if _refuses_text(node) for name in reads(node)}
        tensors = [(x, None) for x in proto.initializer] + [(x.values, x) for x in proto.sparse_initializer]
        named = *proto.input, *(tensor for tensor, _ in tensors)
        for name in *(x.name for x in named), *(x for node in proto.node for x in node.output):
            self.graph.reserve(name)
        for tensor, sparse in tensors:
            self.add_tensor(tensor.name, tensor, sparse)
        inputs = [info for info in proto.input if info.name not in self.values]
        for info in proto.input if self.outer is None else ():
            if info.name in self.values:
                self.make_default(self.values[info.name].node, info)
        for info in inputs:
            self.add_input(info)
        for node in _in_order(proto.node):
            self.add_node(node)
        self.graph.outputs = [self.value(info.name) for info in proto.output]
        for node in {x.node for x in self.graph.outputs if not x.node.is_variable and self.outer is None}:
            self.keep_types(node)  # for when it is added to another graph
        for side, infos in ("inputs", inputs), ("outputs", proto.output):
            self.graph.metadata[side] = [(info.name, as_text(info)) for info in infos]
        return self.graph

    def define(self, name: str, value: Value) -> None:
        if self.values.setdefault(name, value) is not value:
            raise InvalidGraph(f"the value {excerpt(name)} is defined twice")

    def value(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if self.outer is None:
            raise InvalidGraph(f"the value {excerpt(name)} is used, and nothing defines it")
        return self.capture(self.outer.value(name))

    def capture(self, outer: Value) -> Value:
        if outer not in self.captured:
            self.captured[outer] = self.variable(self.graph.unique_name(outer.name))
        return self.captured[outer]

    def variable(self, name: str) -> Value:
        return self.graph.append_node(name, VARIABLE, {}, ()).outputs[0]

    def parameter(self, name: str, array: Array, attrs: dict[str, str], is_own: bool = True) -> Value:
        if self.outer is not None:
            return self.capture(self.outer.parameter(name, array, {}, is_own=False))
        value = self.variable(name if is_own else self.graph.unique_name(name))
        self.graph.args[value.name] = array
        value.node.attrs |= attrs
        return value

    def foreign_tensor(self, name: str, tensor: Any, sparse: Any, is_own: bool = True) -> Value:
        """One of a type that we lack is a missing operator. Its input is a parameter with the raw data."""
        if self.outer is not None:
            return self.capture(self.outer.foreign_tensor(name, tensor, sparse, is_own=False))
        name = name if is_own else self.graph.unique_name(name)
        self.graph.reserve(name)
        tensor = copy.deepcopy(tensor)
        data = take_bytes(tensor, self.external) if sparse is None else np.zeros(0, "uint8")
        inputs = [self.parameter(f"{name}_bytes", data, {}, is_own=False)] if data.size else []
        content = {"value": tensor} if sparse is None else {"sparse_value": sparse}
        original = onnx.helper.make_node("Constant", [], [name], **content)
        node = self.place(original, f"{PREFIX}Constant of {type_name(tensor.data_type)}", {}, inputs)
        self.keep(node, original, self.imports.get(""))
        return node.outputs[0]

    def packed_tensor(self, name: str, tensor: Any, is_own: bool = True) -> Value:
        """One of 4 or 2 bits. Its input is a parameter with the raw data."""
        if self.outer is not None:
            return self.capture(self.outer.packed_tensor(name, tensor, is_own=False))
        name = name if is_own else self.graph.unique_name(name)
        self.graph.reserve(name)
        data = packed_bytes(tensor, self.external)
        inputs = [self.parameter(f"{name}_bytes", data, {}, is_own=False)]
        proto = onnx.NodeProto(op_type="Constant", output=[name])
        return self.place(proto, PACKED_CONSTANT, packed_kwargs(tensor, self.imports), inputs).outputs[0]

    def add_tensor(self, name: str, tensor: Any, sparse: Any = None, **attrs: str) -> None:
        is_text = name not in self.numbers and sparse is None and holds_strings(tensor)
        if tensor.data_type not in ELEMENT_TYPES and not is_text:
            is_packed = tensor.data_type in PACKED_TYPES and name not in self.narrow and sparse is None
            value = (
                self.packed_tensor(name, tensor) if is_packed else self.foreign_tensor(name, tensor, sparse)
            )
            self.define(name, value)
            value.node.attrs |= attrs if self.outer is None else {}
            return
        array = read_tensor(tensor, self.external) if sparse is None else read_sparse(sparse, self.external)
        self.define(name, self.parameter(name, array, attrs))

    def make_default(self, node: Node, info: Any) -> None:
        """A parameter that the file also lists as an input."""
        node.attrs[ONNX_INPUT] = as_text(info)
        if node.is_variable:
            declare(node, self.graph.args[node.name].dtype, info.type.tensor_type, self.spellings)

    def add_input(self, info: Any) -> None:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        if kind == "optional_type":  # callers always supply it
            tensor = info.type.optional_type.elem_type.tensor_type
        dtype = ELEMENT_TYPES.get(tensor.elem_type)
        if info.name not in self.numbers and tensor.elem_type == onnx.TensorProto.STRING:
            dtype = BYTES if info.type.denotation == BYTES_DENOTATION else STRING
        if self.outer is None and dtype is None:
            described = (
                type_name(tensor.elem_type) if kind == "tensor_type" else str(kind).removesuffix("_type")
            )
            node = self.add_foreign(onnx.NodeProto(output=[info.name]), FOREIGN_INPUT + described, None)
            node.attrs[ONNX_INPUT] = as_text(info)
            return
        self.define(info.name, value := self.variable(info.name))
        if self.outer is None:  # a subgraph's types are its node's business
            declare(value.node, dtype, tensor, self.spellings)
            if kind == "optional_type":
                value.node.attrs[CONTAINER] = "optional"

    def add_node(self, proto: Any) -> None:
        opset, op = take_version(proto, self.imports), PREFIX + proto.op_type
        if any(x.ref_attr_name for x in proto.attribute):
            raise InvalidGraph(f"node {excerpt(proto.name)} refers to a function's attribute, and is in none")
        if domain_of(proto) and (operator := built_in(proto)):
            self.add_of_domain(proto, operator, opset)
        elif domain_of(proto):
            self.add_custom(proto, opset)
        elif opset is None:
            raise InvalidGraph(
                f"the model uses {excerpt(proto.op_type)}, and imports no standard operator set"
            )
        elif not is_readable(proto.op_type, opset):
            self.add_foreign(proto, f"{op} of operator set {opset}", opset)
        elif proto.op_type == "Constant":
            self.add_constant(proto, opset)
        elif built_in(proto):
            self.add_standard(proto, op, opset)
        else:
            self.add_custom(proto, opset)

    def add_constant(self, proto: Any, opset: int) -> None:
        if len(proto.attribute) != 1 or len(proto.output) != 1:
            raise InvalidGraph(f"node {excerpt(proto.name)}: a Constant has one attribute and one output")
        (attribute,), (name,), attrs = proto.attribute, proto.output, {WAS_CONSTANT: proto.name}
        if attribute.HasField("t"):
            self.add_tensor(name, attribute.t, **attrs)
        elif attribute.HasField("sparse_tensor"):
            self.add_tensor(name, attribute.sparse_tensor.values, attribute.sparse_tensor, **attrs)
        elif attribute.name in _CONSTANT_DTYPES and _is_numeric(value := plain_value(attribute)):
            self.define(name, self.parameter(name, np.array(value, _CONSTANT_DTYPES[attribute.name]), attrs))
        elif attribute.name in ("value_string", "value_strings") and name not in self.numbers:
            self.define(name, self.parameter(name, np.array(plain_value(attribute), STRING), attrs))
        else:
            self.add_foreign(proto, f"{PREFIX}Constant of string", opset)

    def add_standard(self, proto: Any, op: str, opset: int) -> None:
        kwargs: dict[str, Any] = {}
        captured: dict[Value, str] = {}
        scopes = []
        for attribute in proto.attribute:
            if attribute.HasField("g"):
                scopes.append(scope := _Scope(self.imports, self.external, self))
                kwargs[attribute.name] = scope.read(attribute.g)
            elif not attribute.HasField("t"):
                kwargs[attribute.name] = plain_value(attribute)
            elif attribute.t.data_type not in ELEMENT_TYPES:
                self.add_foreign(proto, f"{op} of {type_name(attribute.t.data_type)}", opset)
                return
            elif (array := read_tensor(attribute.t, self.external)).size == 1:
                kwargs |= {attribute.name: array.item(), "dtype": array.dtype}
            else:
                raise InvalidGraph(
                    f"node {excerpt(proto.name)}: its {excerpt(attribute.name)} must have one element"
                )
        for scope in scopes:  # a value has one name in all of a node's subgraphs
            for outer, variable in scope.captured.items():
                if outer not in captured:
                    captured[outer] = _free_in_all(outer.name, scopes, captured.values())
                variable.node.name = captured[outer]
        kwargs |= structure_of(proto, opset) | {"captures": tuple(captured.values())}
        self.place(proto, op, kwargs, [*map(self.value, filter(None, proto.input)), *captured])

    def add_of_domain(self, proto: Any, operator: OnnxOperator, opset: int | None) -> None:
        """Other domains gain attributes within a version, so one that we lack is no fault of the file's."""
        try:
            kwargs = kwargs_for(operator, proto, opset or 1, self.external)
        except MissingOp as form:
            if registry.for_node(operator.domain, operator.op_type):
                self.add_custom(proto, opset)
            else:
                self.add_foreign(proto, str(form), opset)
        else:
            self.keep_types(self.place(proto, operator.name, kwargs, [*map(self.value, reads(proto))]))

    def add_custom(self, proto: Any, opset: int | None) -> None:
        """A node that a plugin may run, now or wherever the graph is stored."""
        domain = domain_of(proto) or PREFIX.removesuffix("::")
        plugin = registry.for_node(domain, proto.op_type)
        name = proto.op_type if domain == PLUGIN_DOMAIN else f"{domain}::{proto.op_type}"
        if "" not in trimmed(proto.input):
            kwargs = {x.name: attribute_value(x, self.external) for x in proto.attribute}
            self.add_foreign(proto, "Custom", opset, kwargs | {"op_type": plugin.name if plugin else name})
        elif plugin:
            raise InvalidGraph(
                f"node {excerpt(proto.name)}: a plugin's node can leave out only its last inputs"
            )
        else:
            self.add_foreign(proto, f"{name} with an input left out", opset)

    def add_foreign(
        self, proto: Any, op: str, opset: int | None, kwargs: dict[str, Any] | None = None
    ) -> Node:
        if kwargs is None:
            kwargs = {x.name: value for x in proto.attribute if (value := plain_value(x)) is not None}
        node = self.place(proto, op, kwargs, [*map(self.value, reads(proto))])
        self.keep(node, proto, opset)
        return node

    def keep(self, node: Node, proto: Any, opset: int | None) -> None:
        """Note all that it takes to write the node again, into any file."""
        versions = {domain_of(x): take_version(x, self.imports) for x in all_nodes([proto])}
        for tensor in tensors_in(proto):
            embed(tensor, self.external)
        node.attrs[ORIGINAL] = as_text(proto)
        self.keep_types(node)
        versions[domain_of(proto)] = opset
        node.attrs[OPSETS] = json.dumps({domain: x for domain, x in versions.items() if x is not None})

    def keep_types(self, node: Node) -> None:
        types = [self.types.get(value.name, onnx.ValueInfoProto()) for value in node.outputs]
        node.attrs[OUTPUT_TYPES] = as_text(onnx.GraphProto(output=types))

    def place(self, proto: Any, op: str, kwargs: dict[str, Any], inputs: list[Value]) -> Node:
        name, outputs = (
            proto.name or self.graph.unique_name(proto.op_type or "input", True),
            trimmed(proto.output),
        )
        try:
            node = self.graph.append_node(name, op, kwargs, inputs)
        except InvalidInput as error:
            raise InvalidGraph(str(error)) from None
        if node.missing_op is not None:
            node.outputs += [Value(node, index) for index in range(1, len(outputs))]
        if len(outputs) > len(node.outputs) or self.graph.absent_inputs(node):
            takes = f"{len(node.bind().inputs)} input(s) and {len(node.outputs)} output(s)"
            raise InvalidGraph(f"{node.place}: {proto.op_type} has {takes}, and the node doesn't")
        for output, value in zip(outputs, node.outputs, strict=False):
            if output:
                node.attrs[name_key(value.index)] = output
                self.define(output, value)
        return node


def declare(variable: Node, dtype: Any, tensor_type: Any, spellings: dict[str, str]) -> None:
    variable.attrs[DTYPE] = shown(dtype)
    if (dims := dims_of(tensor_type, spellings)) is not None:
        variable.attrs[DIMS] = to_text(dims)


def _free_in_all(name: str, scopes: Sequence[_Scope], taken: Iterable[str]) -> str:
    formal = (name for scope in scopes for name in scope.graph.declared_inputs)
    own = {*taken, *formal}
    while name in own:
        name += "_"
    return name


def _read_by_type(nodes: Iterable[Any]) -> set[str]:
    """The values whose element type shows in a result. A zero point's decides where quantizing saturates."""
    others = (x for x in all_nodes(nodes) if x.op_type not in WIDENING or not built_in(x))
    return {name for x in others for name in (*x.input, *(y.name for g in subgraphs_of(x) for y in g.output))}


def packed_kwargs(tensor: Any, imports: Mapping[str, int]) -> dict[str, Any]:
    return {"data_type": tensor.data_type, "dims": tuple(tensor.dims), "opset": imports.get("", OLDEST_OPSET)}


def _refuses_text(proto: Any) -> bool:
    operator = built_in(proto)
    return operator is not None and not operator.takes_text and operator.op_type not in ("Shape", "Size")


def is_readable(op_type: str, opset: int) -> bool:
    """Whether the operator is, in that operator set, one of the versions that we read."""
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    return is_same_between(op_type, max(opset, nearest), min(opset, nearest))


def _is_numeric(value: Any) -> bool:
    return all(isinstance(x, int | float) for x in (value if isinstance(value, tuple) else [value]))
