"""Whether a node has an attribute that a pattern asks for, however the two are written."""

from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput, unknown_name
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.operators.base import Operator
from opserve.operators.kwargs import to_native, to_text

# Attributes of windows that have one default for every spatial axis, with that default.
_FILLS = {
    "strides": 1, "dilations": 1, "pads": 0, "output_padding": 0,
    "stride": 1, "dilate": 1, "pad": 0, "adj": 0,
}  # fmt: skip
_PER_AXIS = {*_FILLS, "kernel", "kernel_shape"}
_SOFTMAXES = ("onnx::Softmax", "onnx::LogSoftmax", "onnx::Hardmax")


def as_written(value: Any) -> Any:
    """An attribute in Python's own types: text for bytes, and tuples for lists and arrays."""
    value = to_native(value)
    if isinstance(value, tuple | list):
        return tuple(map(as_written, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def read_for(operator: Operator, name: str, wanted: Any) -> Any:
    """The value as the operator would read it. Raises InvalidInput if it has no such attribute or value."""
    if (schema := operator.list_kwargs()) is None:
        return wanted
    kwargs = {kwarg.name: kwarg for kwarg in schema}
    if name not in kwargs:
        raise InvalidInput(unknown_name(f"kwarg of {operator.name}", name, kwargs))
    is_flag = isinstance(wanted, bool) and kwargs[name].type.startswith("int")  # as ONNX's are
    return None if wanted is None else as_written(kwargs[name].parse(int(wanted) if is_flag else wanted))


def has_attribute(graph: Graph, node: Node, name: str, wanted: Any) -> bool:
    if node.call is not None and name != "op_type":
        try:
            wanted = read_for(node.call.operator, name, wanted)
        except InvalidInput:  # it is meant for another of the pattern's operators
            return False
    own = as_written(node.kwargs.get(name))
    if own in (None, ()) and own != wanted:
        own = _implied(graph, node, name)
    if name in _PER_AXIS and isinstance(own, tuple) and isinstance(wanted, tuple) and len(wanted) == 1:
        wanted *= len(own) or 1
    if isinstance(own, str) and not isinstance(wanted, str):  # a missing operator's, as MXNet wrote it
        return own.replace(" ", "") == to_text(wanted).replace(" ", "")
    return _is_same(own, wanted)


def _is_same(own: Any, wanted: Any) -> bool:
    """Files hold float32, so either side may be the other, rounded."""
    if isinstance(own, tuple) and isinstance(wanted, tuple):
        return len(own) == len(wanted) and all(map(_is_same, own, wanted))
    if isinstance(own, float) and isinstance(wanted, float):
        with np.errstate(over="ignore"):
            rounded = np.float32(wanted)
        shortest = float(str(rounded)) if float(rounded) == wanted else wanted
        return own in (wanted, float(rounded), shortest)
    return bool(own == wanted)


def _implied(graph: Graph, node: Node, name: str) -> Any:
    """What an attribute that a node leaves out comes to. None if that isn't known."""
    inputs = dict(node.roles())
    if name in inputs:  # later operator sets have an input in its place
        array = graph.constant(inputs[name])
        return None if array is None else as_written(array)
    if name == "axis" and node.op in _SOFTMAXES:
        return 1 if node.kwargs["opset"] < 13 else -1
    if name == "perm" and (shape := node.inputs[0].shape) is not None:
        return tuple(range(len(shape)))[::-1]
    kernel = node.kwargs.get("kernel") or node.kwargs.get("kernel_shape") or _weights_kernel(graph, node)
    is_padded_for_it = name == "pads" and node.kwargs.get("auto_pad", "").startswith("SAME")
    if kernel and name in _FILLS and not is_padded_for_it:
        return (_FILLS[name],) * len(kernel) * (2 if name == "pads" else 1)
    return kernel if name == "kernel_shape" else None


def _weights_kernel(graph: Graph, node: Node) -> tuple[int, ...] | None:
    weights = next((graph.constant(value) for role, value in node.roles() if role == "w"), None)
    return None if weights is None else weights.shape[2:]
