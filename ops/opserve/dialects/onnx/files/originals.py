"""Nodes that are written as their file had them: those of missing operators, and of plugins."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import onnx

from opserve.base.arrays import Array
from opserve.base.errors import InvalidGraph, excerpt
from opserve.dialects.onnx.files.attributes import attribute_value
from opserve.dialects.onnx.files.functions import domain_of
from opserve.dialects.onnx.files.messages import attribute_message, attributes_of
from opserve.dialects.onnx.files.reading import OPSETS, ORIGINAL
from opserve.dialects.onnx.files.scopes import all_nodes, reads, renamed
from opserve.dialects.onnx.files.tensors import from_text, is_external, tensors_in, uploaded
from opserve.graph.nodes import Node
from opserve.operators.call import Call
from opserve.operators.kwargs import to_native
from opserve.tracing.expansion import Expanding


def is_plugin(call: Call) -> bool:
    return not call.trusted and not isinstance(call.own, Expanding)


def is_original(node: Node) -> bool:
    """Whether it is written as its file had it, unless a pass has given it another plugin."""
    if ORIGINAL not in node.attrs or node.call is None:
        return ORIGINAL in node.attrs
    op_type = from_text(onnx.NodeProto, node.attrs[ORIGINAL]).op_type
    return is_plugin(node.call) and node.call.operator.name.rpartition("::")[2] == op_type


def original_of(node: Node) -> Any:
    """With any kwarg of a plugin's that has been edited since."""
    if ORIGINAL not in node.attrs:
        raise InvalidGraph("its operator is missing")
    original = from_text(onnx.NodeProto, node.attrs[ORIGINAL])
    if any(map(is_external, tensors_in(original))):
        raise InvalidGraph("it was stored without its external data; load its ONNX file again")
    attributes = {x.name: x for x in original.attribute}
    for name, value in attributes_of(node.call, [*attributes]).items() if node.call else ():
        if name not in attributes:
            original.attribute.append(attribute_message(name, value))
        elif to_native(value) != attribute_value(attributes[name], uploaded({})):
            attributes[name].CopyFrom(attribute_message(name, value))
    return original


def tensor_of(original: Any, data: Sequence[Array | None]) -> Any:
    """The value of a Constant of a type that we lack, else None. `data` is of its node's inputs."""
    if (
        domain_of(original)
        or original.op_type != "Constant"
        or [x.name for x in original.attribute] != ["value"]
    ):
        return None
    for array in data:
        if array is None:
            raise InvalidGraph("the parameter that holds its data is missing")
        original.attribute[0].t.raw_data = array.tobytes()
    return original.attribute[0].t


def rewired(original: Any, inputs: Sequence[str], outputs: Sequence[str], fresh: Callable[[str], str]) -> Any:
    """With these names for all that it reads, and for its outputs. `fresh` names its subgraphs' values."""
    count, given = len([*filter(None, original.input)]), iter(inputs)
    node = renamed(original, dict(zip(reads(original)[count:], inputs[count:], strict=False)), fresh)
    node.input[:] = [name and next(given, "") for name in original.input]
    node.output[: len(outputs)] = [old and new for old, new in zip(original.output, outputs, strict=False)]
    if node.domain != domain_of(node):
        node.ClearField("domain")
    return node


def versions_of(node: Node, imports: Mapping[str, int]) -> dict[str, int]:
    try:
        return {**imports, **msgspec.json.decode(node.attrs.get(OPSETS, "{}"), type=dict[str, int])}
    except msgspec.MsgspecError:
        raise InvalidGraph(f"{node.place}: its {OPSETS} is damaged: {excerpt(node.attrs[OPSETS])}") from None


def operators_in(node: Node, imports: Mapping[str, int]) -> Iterator[tuple[str, str, int]]:
    """The domain, type and version of its own and its subgraphs' nodes. `imports` are the model's."""
    versions = versions_of(node, imports)
    for part in all_nodes([from_text(onnx.NodeProto, node.attrs[ORIGINAL])]):
        if part.op_type and domain_of(part) in versions:
            yield domain_of(part), part.op_type, versions[domain_of(part)]
