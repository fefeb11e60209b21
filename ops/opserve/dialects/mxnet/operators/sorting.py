"""Sorting and ranking. Ties keep their order, whichever way the sort runs."""

from typing import Literal, TypeAlias

import numpy as np

from opserve.base.arrays import Array, Namespace, is_recorded, namespace
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.dialects.mxnet.operators.reductions import reduced_shape
from opserve.operators.batch import Batch, along
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.function import as_list
from opserve.operators.shapes import Dim, Shape, normalize_axis, product, require, require_rank, with_dim
from opserve.primitives.axes import require_elements

IndexType: TypeAlias = Literal["float16", "float32", "float64", "uint8", "int32", "int64"]
TopkResult: TypeAlias = Literal["indices", "value", "both", "mask"]

_STABLE = "Ties always keep their order; in MXNet they do so only along short axes."
_LARGEST_EXACT_INDEX = {"uint8": 2**8 - 1, "float16": 2**11, "float32": 2**24, "int32": 2**31 - 1}
_NO_ROUNDING = "An index that the data's dtype can't hold is an error; MXNet rounds it."


def _along_axis(batch: Batch) -> list[Array]:
    """The rule for many rows. Without an axis, each row is flattened."""
    data, axis = batch.inputs[0], batch.call.kwargs["axis"]
    flat = data.reshape(batch.count, product(data.shape[1:]))
    results = as_list(batch.apply(flat, axis=1) if axis is None else along("axis")(batch))
    return [x.reshape(batch.count, *spec.shape) for x, spec in zip(results, batch.specs, strict=True)]


def _as_data(indices: Array, data: Array) -> Array:
    """Indices in the data's dtype."""
    held = indices.astype(data.dtype)
    is_exempt = is_recorded(data) or data.size <= _LARGEST_EXACT_INDEX.get(data.dtype.name, 1)
    if not is_exempt and (lost := held != indices).any():
        raise InvalidInput(f"{data.dtype} can't hold the index {int(indices[lost][0])}; cast the data first")
    return held


@builtin("argmax", accepts="numbers", maps=_along_axis, differs=_NO_ROUNDING)
def argmax(data: Array, *, axis: int | None = None, keepdims: bool = False, output_shape: Shape) -> Array:
    """The index of the first largest element along `axis`, or in the flattened data, in the data's dtype."""
    return _as_data(data.argmax(axis).reshape(output_shape), data)


@builtin("argmin", accepts="numbers", maps=_along_axis, differs=_NO_ROUNDING)
def argmin(data: Array, *, axis: int | None = None, keepdims: bool = False, output_shape: Shape) -> Array:
    """The index of the first smallest element along `axis`, or in the flattened data, in the data's dtype."""
    return _as_data(data.argmin(axis).reshape(output_shape), data)


@builtin("argmax_channel", accepts="numbers", keeps_rows=lambda: True, differs=_NO_ROUNDING)
def argmax_channel(data: Array) -> Array:
    """`argmax` along axis 1."""
    return _as_data(data.argmax(1), data)


@argmax.register_shape
@argmin.register_shape
def _extreme_shape(data: Shape, *, axis: int | None, keepdims: bool) -> Shape:
    axes = tuple(range(len(data))) if axis is None else (normalize_axis(axis, len(data)),)
    require_elements(data, axes)
    return reduced_shape(data, axes, keepdims)


@argmax_channel.register_shape
def _(data: Shape) -> Shape:
    require_rank(data, "data", at_least=2)
    return _extreme_shape(data, axis=1, keepdims=False)


def _rows(data: Array, axis: int | None) -> Array:
    """The data with the axis to sort last; flattened, for no axis."""
    return data.reshape(-1) if axis is None else data.swapaxes(axis, -1)


def _from_rows(rows: Array, axis: int | None) -> Array:
    return rows if axis is None else rows.swapaxes(axis, -1)


def _keys(rows: Array, is_ascend: bool) -> Array:
    """What to sort in ascending order. Negating an integer could overflow; inverting it can't."""
    if is_ascend:
        return rows
    return -rows if rows.dtype.kind == "f" else ~rows


def _smallest(keys: Array, k: int) -> Array:
    """A mask of the first `k` of each row in sorted order, found without sorting. No key may be NaN."""
    bound = namespace(keys).partition(keys, k - 1, axis=-1)[..., k - 1 : k]
    below, tied = keys < bound, keys == bound
    return below | (tied & (tied.cumsum(-1) <= k - below.sum(-1, keepdims=True)))


def _order(rows: Array, is_ascend: bool, k: int = 0) -> Array:
    """The indices that sort each row: the first `k`, or all if that isn't positive."""
    xp, keys = namespace(rows), _keys(rows, is_ascend)
    if not 0 < k < rows.shape[-1]:
        return xp.argsort(keys, axis=-1, kind="stable")
    if keys.dtype.kind == "f" and np.isnan(keys).any():
        return _order(rows, is_ascend)[..., :k]
    chosen = (xp.flatnonzero(_smallest(keys, k)) % rows.shape[-1]).reshape(*rows.shape[:-1], k)
    return xp.take_along_axis(chosen, _order(xp.take_along_axis(keys, chosen, -1), is_ascend=True), -1)


def _put_back(values: Array, order: Array, data: Array, axis: int | None) -> Array:
    """Zeros like the data, with values at the places that `order` took them from."""
    xp = namespace(data)
    rows = xp.zeros(_rows(data, axis).shape, data.dtype)
    xp.put_along_axis(rows, order, values, -1)
    return _from_rows(rows, axis).reshape(data.shape)


def _sorted_shape(data: Shape, axis: int | None) -> tuple[Shape, int]:
    """The shape that is sorted, and the axis along which."""
    return ((product(data),), 0) if axis is None else (data, normalize_axis(axis, len(data)))


def _require_exact_indices(length: Dim, dtype: str) -> None:
    if largest := _LARGEST_EXACT_INDEX.get(dtype):
        require(length <= largest + 1, f"{dtype} can index at most {largest + 1} elements, got {length}")


@derived("sort", accepts="numbers", outputs=["output0"], reads=["data"])
def sort(data: Array, *, axis: int | None = -1, is_ascend: bool = True, xp: Namespace) -> Array:
    """Sort along `axis`, or with `axis=None` the flattened data."""
    ordered = xp.sort(_keys(_rows(data, axis), is_ascend), axis=-1)
    return _from_rows(_keys(ordered, is_ascend), axis)


@sort.register_shape
def _(data: Shape, *, axis: int | None) -> Shape:
    return _sorted_shape(data, axis)[0]


@builtin("argsort", accepts="numbers", maps=_along_axis, dtypes=lambda dtype: dtype, differs=_STABLE)
def argsort(
    data: Array, *, axis: int | None = -1, is_ascend: bool = True, dtype: IndexType = "float32"
) -> Array:
    """The indices that sort the data along `axis`, or with `axis=None` the flattened data."""
    return _from_rows(_order(_rows(data, axis), is_ascend), axis)


@argsort.register_shape
def _(data: Shape, *, axis: int | None, dtype: str) -> Shape:
    shape, axis = _sorted_shape(data, axis)
    _require_exact_indices(shape[axis], dtype)
    return shape


_TOPK_OUTPUTS = {
    "indices": ["output"],
    "mask": ["output"],
    "value": ["output0"],
    "both": ["output0", "output1"],
}


@builtin(
    "topk",
    maps=_along_axis,
    accepts="numbers",
    outputs=["output", "output0", "output1"],
    active_outputs=lambda ret_typ: _TOPK_OUTPUTS[ret_typ],
    dtypes=lambda data, ret_typ, dtype: {"indices": [dtype], "both": [data, dtype]}.get(ret_typ, [data]),
    differs=_STABLE,
)
def topk(
    data: Array,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: TopkResult = "indices",
    is_ascend: bool = False,
    dtype: IndexType = "float32",
    xp: Namespace,
) -> list[Array]:
    """The `k` largest along `axis` in order, or with `is_ascend` the smallest. A `k` below 1 means all.

    `ret_typ` asks for their indices, their values, both (values first), or a mask in the data's shape.
    """
    rows = _rows(data, axis)
    order = _order(rows, is_ascend, k)
    if ret_typ == "mask":
        return [_put_back(xp.ones(order.shape, data.dtype), order, data, axis)]
    values, indices = _from_rows(xp.take_along_axis(rows, order, -1), axis), _from_rows(order, axis)
    return {"value": [values], "indices": [indices], "both": [values, indices]}[ret_typ]


@topk.register_shape
def _(data: Shape, *, axis: int | None, k: int, ret_typ: TopkResult, dtype: str) -> list[Shape]:
    shape, axis = _sorted_shape(data, axis)
    require(shape[axis] >= k, f"k must be at most the axis's length, {shape[axis]}, got {k}")
    if ret_typ == "mask":
        return [data]
    if ret_typ != "value":
        _require_exact_indices(shape[axis], dtype)
    return [with_dim(shape, axis, k) if k > 0 else shape] * len(_TOPK_OUTPUTS[ret_typ])


@topk.gradient(when=lambda ret_typ: ret_typ in ("value", "both"))
def _(output0_grad: Array, data: Array, *, axis: int | None, k: int, is_ascend: bool) -> Array:
    order = applied(topk, _rows(data, axis), k=k, is_ascend=is_ascend, dtype="int64")
    return _put_back(_rows(output0_grad, axis), order, data, axis)


topk.gradient(when=lambda ret_typ: ret_typ in ("indices", "mask"))(lambda: ())
for _ranking in argmax, argmin, argmax_channel, argsort:
    _ranking.flat()
