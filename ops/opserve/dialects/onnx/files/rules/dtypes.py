"""Nodes in dtypes that ONNX allows and that runtimes have kernels for."""

from typing import Any

import numpy as np

from opserve.base.arrays import DType
from opserve.dialects.onnx.files.lowering import emit, no_form
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in

_WIDE = ("int32", "int64")
_ORDERING = ["ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"]
# The integers that a node takes, narrowest first, if it doesn't take them all.
_INTEGERS = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Clip"], (*_WIDE, "uint64")),
    **dict.fromkeys(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"], (*_WIDE, "uint64")),
    **dict.fromkeys(["Equal", "Neg", "Where", "Pad", "MatMul", "ReduceSum", "ReduceProd", "CumSum"], _WIDE),
    **dict.fromkeys([*_ORDERING, "ScatterElements"], _WIDE),
}


def held_as(op_type: str, dtype: DType) -> DType:
    """The dtype for a node to compute in. Results that wrap around are the same once they are cast back."""
    if dtype.kind == "f" or op_type not in _INTEGERS:
        return dtype
    wider = [np.dtype(name) for name in _INTEGERS[op_type] if np.can_cast(dtype, name)]
    if not wider and op_type in _ORDERING:
        no_form(f"runtimes can't order {dtype}; cast it to int64")
    return wider[0] if wider else np.dtype("int64")


def held(op_type: str, tensor: Tensor) -> Tensor:
    tensor = as_stand_in(tensor)
    return tensor.astype(held_as(op_type, tensor.dtype), copy=False)


def computed(op_type: str, *operands: Tensor, **attributes: Any) -> Tensor:
    """A node whose inputs have one dtype. So has the result, unless it is a truth value or a position."""
    inputs = [held(op_type, x) for x in operands]
    result = emit(op_type, *inputs, **attributes)
    return result.astype(operands[0].dtype, copy=False) if result.dtype == inputs[0].dtype else result
