"""Operators that read sizes, or take them from a tensor."""

from numbers import Number
from typing import Any

from opserve.base.arrays import FLOAT32, DType
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.shapes import Dim, broadcast, is_negative, maximum, normalize_axis, product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_number, sizes_of, values_of
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

INTS = tuple[int, ...]
_FAR = 2**31 - 1  # exporters write this or more for "to the end"
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # as in ONNX Runtime, these mean so for a backward step too


def axes_of(axes: Any) -> tuple[int, ...]:
    """Axes that were an attribute, or are an input."""
    return tuple(values_of(axes).ravel().tolist())


def size_of(tensor: Any) -> Dim:
    """The one size that an input or an attribute holds."""
    (only,) = sizes_of(tensor)
    return only


@onnx_op("Shape", own_dtype=True)
def shape(data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return apply("np::sizes", values=data.shape[start:end])


@onnx_op("Size", own_dtype=True)
def size(data: Tensor) -> Tensor:
    return apply("np::sizes", values=(data.size,))[0]


@onnx_op("Reshape", moves_text=True)
def reshape(data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = enumerate(sizes_of(shape))
    return data.reshape([data.shape[axis] if size == 0 and not allowzero else size for axis, size in sizes])


@onnx_op("Flatten", moves_text=True)
def flatten(data: Tensor, *, axis: int = 1) -> Tensor:
    return data.reshape(product(data.shape[:axis]), product(data.shape[axis:]))


@onnx_op("Squeeze", was_attribute={"axes": INTS}, moves_text=True)
def squeeze(data: Tensor, axes: Any = None) -> Tensor:
    if axes is not None:
        return data.squeeze(axes_of(axes))
    return data.squeeze(
        [axis for axis, size in enumerate(data.shape) if int(size) == 1]
    )  # the rank needs numbers


@onnx_op("Unsqueeze", was_attribute={"axes": INTS}, moves_text=True)
def unsqueeze(data: Tensor, axes: Any) -> Tensor:
    return np.expand_dims(data, axes_of(axes))


@onnx_op("Transpose", moves_text=True)
def transpose(data: Tensor, *, perm: INTS | None = None) -> Tensor:
    return data.transpose(perm)


@onnx_op("Concat", moves_text=True)
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    parts = [first, *others]
    return np.concatenate([x for x in parts if x.shape != (0,)] or parts, axis) if others else first


@onnx_op("Expand", moves_text=True)
def expand(data: Tensor, shape: Tensor) -> Tensor:
    return np.broadcast_to(data, broadcast(data.shape, tuple(sizes_of(shape))))


@onnx_op("ConstantOfShape", own_dtype=True)
def constant_of_shape(shape: Tensor, *, value: Number = 0.0, dtype: DType = FLOAT32) -> Tensor:  # type: ignore[assignment]
    """ONNX's `value` is a tensor of one element. Here it is that number, and its dtype."""
    return np.broadcast_to(as_stand_in(np.array(value, dtype)), sizes_of(shape))


@onnx_op("Slice", was_attribute={"starts": INTS, "ends": INTS, "axes": INTS}, moves_text=True)
def strided_slice(data: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Tensor = None) -> Tensor:
    begins, key = sizes_of(starts), [slice(None)] * data.ndim
    places = range(len(begins)) if axes is None else axes_of(axes)
    strides = [1] * len(begins) if steps is None else axes_of(steps)
    for axis, begin, end, step in zip(places, begins, sizes_of(ends), strides, strict=True):
        start = _bound(begin, -step)
        if step < 0 and start is not None and is_negative(start) and start != -1:
            # ONNX clamps it to the first element, and Python to before that.
            start = maximum(data.shape[axis] + start, 0)
        if end in _OPEN_ENDS:
            end = _FAR * step
        key[axis] = slice(start, _bound(end, step), step)
    return data[tuple(key)]


def _bound(index: Dim, direction: int) -> Dim | None:
    """None for one that is as far as it can be in that direction."""
    if not isinstance(index, int):
        return index
    return None if abs(index) >= _FAR and (index > 0) == (direction > 0) else max(-(2**62), min(index, 2**62))


@onnx_op("Gather", moves_text=True)
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis, index = normalize_axis(axis, data.ndim), known_number(indices) if not indices.ndim else None
    return data[(*[slice(None)] * axis, indices if index is None else index, ...)]
