"""Sizes, casts, and the primitives that rearrange elements."""

import operator
from typing import Any

from opserve.dialects.onnx.files.lowering import emit, exports, no_form, target
from opserve.dialects.onnx.operators.operator import ELEMENT_NUMBERS
from opserve.expr.functions import FUNCTIONS
from opserve.expr.nodes import Apply, FloatImm, IntImm, PrimExpr
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.symbolic import numpy as np

_ON_SIZES = FUNCTIONS | {"//": operator.floordiv, "%": operator.mod}
_END = 2**63 - 1


def measured(size: Any) -> Tensor:
    """A size as a tensor of one element, from the shapes of tensors that are written."""
    if not isinstance(size, PrimExpr) or isinstance(size, IntImm | FloatImm):
        return as_stand_in(np.array([getattr(size, "value", size)]))
    if size in target.get().sizes:
        symbol, axis = target.get().sizes[size]
        return emit("Shape", StandIn(symbol), start=axis, end=axis + 1)
    if not isinstance(size, Apply):
        no_form(f"the size {size} can't be read off any tensor; give `shapes` as numbers")
    result = _ON_SIZES[size.function](*map(measured, size.operands))
    return result.astype("int64") if result.dtype == bool else result


def shaped_like(result: Tensor, like: Any) -> Tensor:
    """For a node that is given computed sizes, and so can't infer the shape that its rule knows."""
    result.symbol.shape, result.symbol.dtype = like.shape, like.dtype
    return result


@exports("np::sizes")
def sizes(*, values: tuple[Any, ...]) -> Tensor:
    if all(isinstance(value, int) for value in values):
        return np.array(values, "int64")
    return np.concatenate([*map(measured, values)]) if len(values) > 1 else measured(values[0])


@exports("np::cast")
def cast(data: Tensor, *, dtype: Any) -> Tensor:
    return emit("Cast", data, to=ELEMENT_NUMBERS[dtype])


@exports("np::reshape")
def reshape(data: Tensor, *, outputs: Any) -> Tensor:
    """With a constant for the shape, if each name is copied (0), or one is what is left over (-1)."""
    shape = outputs[0].shape
    named = [axis for axis, size in enumerate(shape) if isinstance(size, PrimExpr)]
    is_copied = all(data.shape[axis : axis + 1] == (shape[axis],) for axis in named)
    if 0 in shape or not (is_copied or len(named) == 1):
        return shaped_like(emit("Reshape", data, sizes(values=shape), allowzero=1), outputs[0])
    codes = [(0 if is_copied else -1) if axis in named else size for axis, size in enumerate(shape)]
    return shaped_like(emit("Reshape", data, np.array(codes, "int64")), outputs[0])


@exports("np::expand_dims")
def expand_dims(data: Tensor, *, axis: tuple[int, ...]) -> Tensor:
    return emit("Unsqueeze", data, np.array(axis))


@exports("np::squeeze")
def squeeze(data: Tensor, *, axis: tuple[int, ...]) -> Tensor:
    return emit("Squeeze", data, np.array(axis))


@exports("transpose")
def transpose(data: Tensor, *, axes: tuple[int, ...]) -> Tensor:
    return emit("Transpose", data, perm=[axis % data.ndim for axis in axes] or None)


@exports("Concat", "_rnn_param_concat")
def concat(*parts: Tensor, dim: int) -> Tensor:
    return emit("Concat", *parts, axis=dim) if len(parts) > 1 else parts[0]


@exports("np::broadcast_to")
def broadcast_to(data: Tensor, *, shape: tuple[Any, ...], outputs: Any) -> Tensor:
    return shaped_like(emit("Expand", data, sizes(values=shape)), outputs[0])


@exports("np::slice")
def strided_slice(data: Tensor, *, begin: Any, end: Any, step: Any, outputs: Any) -> Tensor:
    rows = [
        (
            axis,
            (0 if stride > 0 else _END) if start is None else start,
            (_END if stride > 0 else -_END) if stop is None else stop,
            stride,
        )
        for axis, (start, stop, stride) in enumerate(zip(begin, end, step, strict=True))
        if stride != 1 or outputs[0].shape[axis] != data.shape[axis]
    ]
    if not rows:
        return data
    if 0 in outputs[0].shape:  # ONNX clamps a backward slice's start in another way
        return np.zeros(outputs[0].shape, data.dtype)
    axes, starts, stops, strides = (sizes(values=column) for column in zip(*rows, strict=True))
    return shaped_like(emit("Slice", data, starts, stops, axes, strides), outputs[0])
