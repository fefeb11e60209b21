"""Nodes that are written as their file had them: those of missing operators, and of plugins."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import onnx

from opserve.errors import InvalidGraph, excerpt
from opserve.formats.onnx.functions import domain_of
from opserve.formats.onnx.messages import attribute_message, attributes_of
from opserve.formats.onnx.reading import OPSETS, ORIGINAL, attribute_value
from opserve.formats.onnx.scopes import all_nodes
from opserve.formats.onnx.tensors import from_text, is_external, tensors_in, uploaded
from opserve.graph.nodes import Node
from opserve.operators.kwargs import to_native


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


def operators_in(node: Node, imports: Mapping[str, int]) -> Iterator[tuple[str, str, int]]:
    """The domain, type and version of its own and its subgraphs' nodes. `imports` are the model's."""
    try:
        versions = {**imports, **msgspec.json.decode(node.attrs.get(OPSETS, "{}"), type=dict[str, int])}
    except msgspec.MsgspecError:
        raise InvalidGraph(f"{node.place}: its {OPSETS} is damaged: {excerpt(node.attrs[OPSETS])}") from None
    for part in all_nodes([from_text(onnx.NodeProto, node.attrs[ORIGINAL])]):
        if part.op_type and domain_of(part) in versions:
            yield domain_of(part), part.op_type, versions[domain_of(part)]
