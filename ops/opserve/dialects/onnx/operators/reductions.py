"""Reductions, running ones, and what sorts."""

from collections.abc import Callable
from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.shapes import INTS, axes_of, size_of
from opserve.operators.shapes import may_be_zero, normalize_axis, require
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import arange
from opserve.tracing.functions.reductions import log_sum_exp
from opserve.tracing.functions.views import along
from opserve.tracing.symbolic import numpy as np


def _limits(dtype: Any) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _extreme(function: Callable[..., Tensor], side: int) -> Callable[..., Tensor]:
    """Of no elements, it is the dtype's limit on the other side."""

    def extreme(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
        may_be_empty = any(map(may_be_zero, x.shape))
        return function(x, axis, keepdims=keepdims, initial=_limits(x.dtype)[side] if may_be_empty else None)

    return extreme


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Prod": np.prod,
    "Max": _extreme(np.max, 0),
    "Min": _extreme(np.min, 1),
    "L1": lambda x, **where: abs(x).sum(**where),
    "L2": lambda x, **where: np.linalg.vector_norm(widened(x), **where),
    "SumSquare": lambda x, **where: np.square(widened(x)).sum(**where),
    "LogSum": lambda x, **where: np.log(widened(x).sum(**where)),
    "LogSumExp": lambda x, **where: log_sum_exp(widened(x), **where),
}


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(data: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        given = () if axes is None else axes_of(axes)
        return function(data, axis=given if given or noop_with_empty_axes else None, keepdims=bool(keepdims))

    return reduce


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        found = function(np.flip(data, axis) if select_last_index else data, axis, keepdims=bool(keepdims))
        return data.shape[axis] - 1 - found if select_last_index else found

    return position


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        (place,) = axes_of(axis)
        totals = function(widened(np.flip(x, place) if reverse else x), axis=place, include_initial=exclusive)
        totals = along(totals, place, slice(-1)) if exclusive else totals
        return np.flip(totals, place) if reverse else totals

    return running


for _type, _function in _REDUCTIONS.items():
    onnx_op(f"Reduce{_type}", was_attribute={"axes": INTS})(_reduction(_function))
onnx_op("ArgMax", own_dtype=True)(_position(np.argmax))
onnx_op("ArgMin", own_dtype=True)(_position(np.argmin))
onnx_op("CumSum")(_running(np.cumulative_sum))
onnx_op("CumProd")(_running(np.cumulative_prod))


@onnx_op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return np.logaddexp.accumulate(widened(x), axis)


@onnx_op("TopK", was_attribute={"k": int})
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """Always sorted. Of equal elements, the earlier comes first."""
    count, size = size_of(k), x.shape[normalize_axis(axis, x.ndim)]
    for room in count, size - count:
        require(room >= 0, f"k must be from 0 to the axis's size {size}, got {count}")
    if largest:
        last_first = np.flip(np.argsort(np.flip(x, axis), axis), axis)
        indices = size - 1 - last_first.take(arange(count), axis)
    else:
        indices = np.argsort(x, axis).take(arange(count), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@onnx_op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    if sorted:
        return [values, firsts, inverse.ravel(), counts]
    order = np.argsort(firsts)
    return [values.take(order, axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]]
