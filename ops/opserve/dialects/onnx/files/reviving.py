"""A graph may have been stored before we had one of its operators. Such a node is read again."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import onnx

from opserve.base.arrays import STRING
from opserve.base.errors import OpserveError
from opserve.dialects.onnx.files.attributes import built_in, kwargs_for
from opserve.dialects.onnx.files.functions import imports_of
from opserve.dialects.onnx.files.originals import versions_of
from opserve.dialects.onnx.files.reading import (
    FOREIGN_INPUT,
    OPSETS,
    ORIGINAL,
    WIDENING,
    declare,
    is_readable,
    packed_kwargs,
)
from opserve.dialects.onnx.files.tensors import from_text, packed_bytes, uploaded
from opserve.dialects.onnx.operators.operator import PREFIX
from opserve.dialects.onnx.operators.packing import PACKED_CONSTANT, PACKED_TYPES
from opserve.graph.graph import Graph
from opserve.graph.nodes import ONNX_INPUT, VARIABLE, Node, Value, with_inner


def revive(graph: Graph) -> None:
    imports = imports_of(from_text(onnx.ModelProto, graph.metadata["model"]))
    for node in reversed([*with_inner(graph.nodes)]):  # what a tensor may become depends on its readers
        if node.missing_op is not None and ORIGINAL in node.attrs:
            with suppress(OpserveError):  # it stays missing
                proto = from_text(onnx.NodeProto, node.attrs[ORIGINAL])
                if node.op == f"{FOREIGN_INPUT}string":
                    _revive_text_input(graph, node)
                elif node.op.startswith(f"{PREFIX}Constant of "):
                    _revive_packed(graph, node, proto, imports)
                else:
                    _revive_operator(node, proto, imports)


def _revive_operator(node: Node, proto: Any, imports: Mapping[str, int]) -> None:
    if (operator := built_in(proto)) is not None:
        opset = versions_of(node, imports).get(operator.domain, 1)
        if operator.domain or is_readable(proto.op_type, opset):
            _become(node, operator.name, kwargs_for(operator, proto, opset, uploaded({})))


def _revive_packed(graph: Graph, node: Node, proto: Any, imports: Mapping[str, int]) -> None:
    tensor, readers = proto.attribute[0].t, graph.all_readers(node.outputs[0])
    is_widened = readers and all(x.call and x.op.rpartition("::")[2] in WIDENING for x in readers)
    if tensor.data_type in PACKED_TYPES and is_widened and ONNX_INPUT not in node.attrs:
        if not node.inputs:  # the message has the data
            node.inputs = [
                graph.alloc_arg(f"{node.outputs[0].name}_bytes", packed_bytes(tensor, uploaded({})))
            ]
        _become(node, PACKED_CONSTANT, packed_kwargs(tensor, imports))


def _revive_text_input(graph: Graph, node: Node) -> None:
    (value,), declared = node.outputs, dict(graph.metadata.get("inputs", ()))
    if value.name in declared and not any(
        x.call and x.call.trusted and not x.call.own.takes_text for x in value.consumers
    ):
        tensor_type = from_text(onnx.ValueInfoProto, declared[value.name]).type.tensor_type
        node.name, node.op, node.missing_op, node.attrs = value.name, VARIABLE, None, {}
        declare(node, STRING, tensor_type, {})


def _become(node: Node, op: str, kwargs: Mapping[str, Any]) -> None:
    fresh = Node(node.name, op, kwargs, node.inputs)
    fresh.inputs = ()
    if len(fresh.outputs) >= len(node.outputs):
        node.op, node.kwargs, node.stated, node.missing_op = fresh.op, fresh.kwargs, fresh.stated, None
        node.outputs += [Value(node, index) for index in range(len(node.outputs), len(fresh.outputs))]
        node.attrs = {key: x for key, x in node.attrs.items() if key not in (ORIGINAL, OPSETS)}
