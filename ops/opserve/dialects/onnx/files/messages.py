"""Nodes, attributes and types as ONNX's messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opserve.base.arrays import BYTES, STRING, is_text
from opserve.base.errors import InvalidGraph
from opserve.base.specs import Spec
from opserve.base.tables import Table
from opserve.dialects.onnx.files.tensors import BYTES_DENOTATION, from_text
from opserve.dialects.onnx.files.versions import Draft
from opserve.dialects.onnx.operators.operator import ELEMENT_NUMBERS, RESERVED, OnnxOperator
from opserve.operators.call import Call
from opserve.operators.kwargs import to_native, to_text

_LIST_KINDS = {"f": onnx.AttributeProto.FLOATS, "T": onnx.AttributeProto.STRINGS}


def attributes_of(call: Call, stated: Sequence[str] = ()) -> dict[str, Any]:
    """The kwargs that were stated or that differ from their defaults, as ONNX attributes."""
    defaults = {kwarg.name: kwarg.default for kwarg in call.operator.list_kwargs() or ()}
    kwargs = {
        name: value
        for name, value in call.kwargs.items()
        if value is not None
        and (name in stated or name not in defaults or repr(value) != repr(defaults[name]))
    }
    if not isinstance(call.own, OnnxOperator):
        return kwargs
    if call.own.op_type == "ConstantOfShape":
        return {"value": onnx.numpy_helper.from_array(np.array([call.kwargs["value"]], call.kwargs["dtype"]))}
    for kwarg in call.own.list_kwargs() if call.own.domain else ():  # no schema may give a list its type
        if kwargs.get(kwarg.name) == ():
            dtype = STRING if "[str" in kwarg.type else "float32" if "[float" in kwarg.type else "int64"
            kwargs[kwarg.name] = Table(np.zeros(0, dtype), is_list=True)
    return {name.removesuffix("_"): value for name, value in kwargs.items() if name not in RESERVED}


def draft_of(call: Call, stated: Sequence[str], inputs: Sequence[str]) -> Draft:
    """An ONNX operator's node in its own operator set. `inputs` end with what its subgraphs capture."""
    assert isinstance(call.own, OnnxOperator)
    own = list(inputs[: len(inputs) - len(call.kwargs["captures"])])
    for place in sorted(call.kwargs["absent"]):
        own.insert(place, "")
    attributes = attributes_of(call, stated)
    return Draft(call.own.op_type, own, attributes, call.kwargs["output_count"], domain=call.own.domain)


def attribute_message(name: str, value: Any, kind: Any = None) -> Any:
    """`kind` is the type that ONNX's schema gives it. A plugin's kwarg has that of its value."""
    if isinstance(value, Table) and value.is_list:
        kind = (
            _LIST_KINDS.get(value.array.dtype.kind, onnx.AttributeProto.INTS) if kind is None else int(kind)
        )
        return onnx.helper.make_attribute(name, value.array.tolist(), attr_type=kind)
    if isinstance(value, Table):
        value = tensor_message("", value.array)
    if kind is not None and int(kind) == onnx.AttributeProto.TYPE_PROTO:
        value = from_text(onnx.TypeProto, value)
    value = value if hasattr(value, "SerializeToString") else to_native(value)
    if isinstance(value, tuple) and (kind is not None or not value):
        kind = onnx.AttributeProto.INTS if kind is None else int(kind)
        return onnx.helper.make_attribute(name, list(value), attr_type=kind)
    if isinstance(value, tuple) and any(isinstance(item, tuple) or item is None for item in value):
        value = to_text(value)
    return onnx.helper.make_attribute(name, int(value) if isinstance(value, bool) else value)


def tensor_message(name: str, content: Any) -> Any:
    """Of an array, or of a tensor of a type that we lack."""
    if isinstance(content, onnx.TensorProto):
        content.name = name
        return content
    if is_text(content.dtype):
        items = [x.encode() if content.dtype == STRING else x for x in content.ravel().tolist()]
        return onnx.TensorProto(
            name=name, data_type=onnx.TensorProto.STRING, dims=content.shape, string_data=items
        )
    return onnx.numpy_helper.from_array(np.asarray(content), name)


def packed_message(call: Call, data: Any) -> Any:
    """The tensor that a PackedConstant stands for."""
    if data is None:
        raise InvalidGraph("its data must be a parameter")
    return onnx.TensorProto(
        data_type=call.kwargs["data_type"], dims=call.kwargs["dims"], raw_data=data.tobytes()
    )


def is_declared(info: Any) -> bool:
    """Whether it says as much as ONNX asks of a model's inputs and outputs."""
    return info.type.WhichOneof("value") not in (None, "tensor_type") or info.type.tensor_type.HasField(
        "shape"
    )


def value_info(name: str, spec: Spec, declared: Any = None) -> Any:
    """What is inferred of a value. Its file's declaration stays, as far as it still holds."""
    info = onnx.ValueInfoProto()
    if declared is not None:
        info.CopyFrom(declared)
    info.name = name
    if info.type.WhichOneof("value") not in (None, "tensor_type"):
        return info
    if is_text(spec.dtype):
        info.type.tensor_type.elem_type = onnx.TensorProto.STRING
        if spec.dtype == BYTES:
            info.type.denotation = BYTES_DENOTATION
    elif spec.dtype is not None:
        info.type.tensor_type.elem_type = ELEMENT_NUMBERS[spec.dtype]
    if spec.shape is not None:
        shape = info.type.tensor_type.shape
        if len(shape.dim) != len(spec.shape) or not info.type.tensor_type.HasField("shape"):
            shape.CopyFrom(onnx.TensorShapeProto(dim=[{} for _ in spec.shape]))
        for dim, size in zip(shape.dim, spec.shape, strict=True):
            if isinstance(size, int):
                dim.dim_value = size
            elif size is not None and not dim.dim_param:
                dim.dim_param = str(size)
    return info
