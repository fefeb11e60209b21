"""The primitives that reduce, accumulate and order. NaN goes where NumPy puts it."""

import math
from typing import Any

from opserve.base.arrays import widened
from opserve.base.specs import Spec
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.dtypes import held
from opserve.operators.call import Call
from opserve.operators.shapes import normalize_axes, product, with_dim
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_LONGEST_AXIS = 2**32


def _reduced(op_type: str, data: Tensor, axis: Any, keepdims: bool) -> Tensor:
    axes = normalize_axes(axis, data.ndim)
    return emit(op_type, held(op_type, data), np.array(axes), keepdims=int(keepdims)) if axes else data


@exports("np::sum", "np::prod")
def total(data: Tensor, *, axis: Any, keepdims: bool, call: Call, outputs: Any) -> Tensor:
    is_sum, axes = call.operator.name == "np::sum", normalize_axes(axis, data.ndim)
    terms = widened(data.astype(outputs[0].dtype, copy=False))
    if data.dtype.kind == "f" or not axes or (data.itemsize <= 2 if is_sum else data.dtype == bool):
        return _reduced("ReduceSum" if is_sum else "ReduceProd", terms, axis, keepdims)
    # ONNX Runtime reduces integers in float64, which rounds large ones.
    rows = np.moveaxis(terms, axes, range(-len(axes), 0))
    rows = rows.reshape(*rows.shape[: -len(axes)], product(rows.shape[-len(axes) :]))
    rows = np.concatenate([np.full_like(rows, not is_sum, shape=(*rows.shape[:-1], 1)), rows], -1)
    return (rows.cumsum(-1) if is_sum else rows.cumprod(-1))[..., -1:].reshape(outputs[0].shape)


@exports("np::mean")
def mean(data: Tensor, *, axis: Any, keepdims: bool, outputs: Any) -> Tensor:
    data = widened(data.astype(outputs[0].dtype, copy=False))
    if product(data.shape[each] for each in normalize_axes(axis, data.ndim)) == 0:
        return np.full_like(data, math.nan, shape=outputs[0].shape)
    return _reduced("ReduceMean", data, axis, keepdims)


@exports("np::max", "np::min")
def extreme(data: Tensor, *, axis: Any, keepdims: bool, call: Call) -> Tensor:
    found = _reduced("ReduceMax" if call.operator.name == "np::max" else "ReduceMin", data, axis, keepdims)
    if data.dtype.kind != "f":
        return found
    return np.where(np.isnan(data).any(axis, keepdims=keepdims), math.nan, found)


@exports("np::any")
def any_of(data: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    return _reduced("ReduceSum", data.astype(bool, copy=False).astype("float32"), axis, keepdims)


@exports("np::all")
def all_of(data: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    return ~np.logical_not(data).any(axis, keepdims=keepdims)


@exports("np::argmax", "np::argmin")
def position_of_extreme(data: Tensor, *, axis: int, keepdims: bool, call: Call) -> Tensor:
    op_type = "ArgMax" if call.operator.name == "np::argmax" else "ArgMin"
    if data.dtype.kind == "f":  # the first NaN wins
        has_nan = np.isnan(data).any(axis, keepdims=True)
        flags = (np.isnan(data) if op_type == "ArgMax" else ~np.isnan(data)).astype(data.dtype)
        data = np.where(has_nan, flags, data)
    return emit(op_type, held(op_type, data), axis=axis % data.ndim, keepdims=int(keepdims))


def _top(data: Tensor, count: Any, axis: int, largest: bool) -> Tensor:
    options = {"axis": axis, "largest": int(largest), "output_count": 2}
    _, places = emit("TopK", held("TopK", data), as_stand_in([count]), **options)
    return shaped_like(places, Spec(with_dim(data.shape, axis, count), np.dtype("int64")))


def along(data: Tensor, places: Tensor, axis: int) -> Tensor:
    """`np.take_along_axis`, where nothing is broadcast."""
    return emit("GatherElements", data, places, axis=axis)


def ranked(data: Tensor, count: Any, axis: int, largest: bool = False) -> Tensor:
    """The places of the first so many in sorted order. Ties keep their order, and NaN comes last."""
    if data.dtype.kind != "f":
        return _top(data, count, axis, largest)
    # With the NaNs moved to the end, they lose their ties with the infinity that stands for them.
    missing = np.isnan(data)
    skipped = missing.cumsum(axis)
    steps = np.expand_dims(np.arange(data.shape[axis]), [x for x in range(data.ndim) if x != axis])
    moved_to = np.where(missing, (~missing).sum(axis, keepdims=True) + skipped - 1, steps - skipped)
    order = emit("ScatterElements", moved_to, moved_to, np.broadcast_to(steps, data.shape), axis=axis)
    keys = along(np.where(missing, -math.inf if largest else math.inf, data), order, axis)
    return along(order, _top(keys, count, axis, largest), axis)


@exports("np::argsort")
def argsort(data: Tensor, *, axis: int) -> Tensor:
    return ranked(data, data.shape[axis], axis % data.ndim)


@exports("np::sort")
def sort(data: Tensor, *, axis: int) -> Tensor:
    return np.take_along_axis(data, data.argsort(axis), axis)


@exports("np::searchsorted")
def searchsorted(data: Tensor, values: Tensor, *, side: str) -> Tensor:
    """Both are sorted together, and each value counts the data that come before it."""
    is_left = side == "left"
    order = np.concatenate([values.ravel(), data] if is_left else [data, values.ravel()]).argsort()
    counts = (order >= values.size if is_left else order < data.size).cumsum()
    found = emit("ScatterElements", counts, order, counts)
    return (found[: values.size] if is_left else found[data.size :]).reshape(values.shape)


@exports("np::isin")
def isin(data: Tensor, tests: Tensor) -> Tensor:
    ordered = np.sort(tests, None)
    return (np.searchsorted(ordered, data, "right") > np.searchsorted(ordered, data)) & ~np.isnan(data)


@exports("np::cumsum")
def cumsum(data: Tensor, *, axis: int, outputs: Any) -> Tensor:
    return emit("CumSum", held("CumSum", widened(data.astype(outputs[0].dtype, copy=False))), np.array(axis))


@exports("np::cumprod", "np::accumulate")
def accumulate(data: Tensor, *, axis: int, call: Call, outputs: Any) -> Tensor:
    """In steps that double. Those that are longer than a named size change nothing."""
    combine = getattr(np, call.kwargs.get("combine", "multiply"))
    rows, step = np.moveaxis(data.astype(outputs[0].dtype, copy=False), axis, 0), 1
    while step < (rows.shape[0] if isinstance(rows.shape[0], int) else _LONGEST_AXIS):
        joined = emit("Concat", rows[:step], combine(rows[:-step], rows[step:]), axis=0)
        rows, step = shaped_like(joined, rows.symbol), 2 * step
    return np.moveaxis(rows, 0, axis)
