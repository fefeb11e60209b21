"""A graph may have been stored before we had one of its operators. Such a node is read again."""

from collections.abc import Mapping
from contextlib import suppress

import onnx

from opserve.base.errors import OpserveError
from opserve.dialects.onnx.files.attributes import built_in, kwargs_for
from opserve.dialects.onnx.files.functions import imports_of
from opserve.dialects.onnx.files.originals import versions_of
from opserve.dialects.onnx.files.reading import OPSETS, ORIGINAL, is_readable
from opserve.dialects.onnx.files.tensors import from_text, uploaded
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value, with_inner


def revive(graph: Graph) -> None:
    imports = imports_of(from_text(onnx.ModelProto, graph.metadata["model"]))
    for node in with_inner(graph.nodes):
        if node.missing_op is not None and ORIGINAL in node.attrs:
            with suppress(OpserveError):  # it stays missing
                _revive_node(node, imports)


def _revive_node(node: Node, imports: Mapping[str, int]) -> None:
    proto = from_text(onnx.NodeProto, node.attrs[ORIGINAL])
    if (operator := built_in(proto)) is None:
        return
    opset = versions_of(node, imports).get(operator.domain, 1)
    if not operator.domain and not is_readable(proto.op_type, opset):
        return
    fresh = Node(node.name, operator.name, kwargs_for(operator, proto, opset, uploaded({})), node.inputs)
    fresh.inputs = ()
    if len(fresh.outputs) < len(node.outputs):
        return
    node.op, node.kwargs, node.stated, node.missing_op = fresh.op, fresh.kwargs, fresh.stated, None
    node.outputs += [Value(node, index) for index in range(len(node.outputs), len(fresh.outputs))]
    node.attrs = {key: x for key, x in node.attrs.items() if key not in (ORIGINAL, OPSETS)}
