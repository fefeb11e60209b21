"""Sums, extremes and other reductions, and the running ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.operators.shapes import may_be_zero, product, with_dim
from opserve.tracing.dispatch import UFUNC_METHODS, Tensor, implements
from opserve.tracing.functions.creation import full
from opserve.tracing.functions.rounding import inexact
from opserve.tracing.functions.views import as_sizes, axes_of, broadcast_to, with_axis
from opserve.tracing.stand_in import FUNCTIONS, apply, as_stand_in, detached


def reduce(name: str, a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return apply(f"np::{name}", a, axis=None if axis is None else as_sizes(axis), keepdims=bool(keepdims))


def _in_dtype(a: Tensor, dtype: Any) -> Tensor:
    return as_stand_in(a) if dtype is None else as_stand_in(a).astype(dtype)


def _masked(a: Tensor, where: Any, neutral: Any) -> Tensor:
    return a if where is True else np.where(where, a, _in_dtype(neutral, a.dtype))


def count_of(a: Tensor, axis: Any, keepdims: bool, where: Any = True) -> Any:
    """How many elements a reduction takes for each result."""
    if where is True:
        return product(a.shape[place] for place in axes_of(a, axis))
    return reduce("sum", broadcast_to(where, a.shape), axis, keepdims)


def _accumulating(name: str, ufunc: np.ufunc) -> None:
    @implements(getattr(np, name), method=name, keeps_order=True)
    def reduction(
        a: Tensor,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        result = _in_dtype(
            reduce(name, _masked(_in_dtype(a, dtype), where, ufunc.identity), axis, keepdims), dtype
        )
        return result if initial is None else ufunc(result, _in_dtype(initial, result.dtype))


def _extreme(name: str, ufunc: np.ufunc, *functions: Any) -> None:
    @implements(*functions, method=name, keeps_order=True)
    def reduction(
        a: Tensor,
        axis: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Tensor:
        if initial is None:
            if where is not True:
                raise ValueError(f"np.{name} needs `initial` to go with `where`")
            return reduce(name, a, axis, keepdims)
        a = _masked(as_stand_in(a), where, initial)
        axes = axes_of(a, axis)
        for place in axes:
            if may_be_zero(a.shape[place]):
                a = np.concatenate([a, full(with_dim(a.shape, place, 1), initial, a.dtype)], place)
        return ufunc(reduce(name, a, axes, keepdims), _in_dtype(initial, a.dtype))


def _logical(name: str, neutral: bool) -> None:
    @implements(getattr(np, name), method=name, keeps_order=True)
    def reduction(
        a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Tensor:
        return reduce(name, _masked(as_stand_in(a), where, neutral), axis, keepdims)


_accumulating("sum", np.add)
_accumulating("prod", np.multiply)
_extreme("max", np.maximum, np.max, np.amax)
_extreme("min", np.minimum, np.min, np.amin)
_logical("any", False)
_logical("all", True)


def _divided(total: Tensor, count: Any) -> Tensor:
    return (total / count).astype(total.dtype)


def _for_averaging(a: Tensor, dtype: Any) -> tuple[Tensor, Any]:
    """The data in a dtype whose sums are safe, and the dtype of its mean."""
    a = as_stand_in(a)
    dtype = np.result_type(a.dtype, 1.0) if dtype is None else np.dtype(dtype)
    return a.astype("float32" if dtype == "float16" else dtype), dtype


@implements(np.mean, method="mean", keeps_order=True)
def mean(
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Tensor:
    if where is True:
        return _in_dtype(reduce("mean", _in_dtype(a, dtype), axis, keepdims), dtype)
    a, dtype = _for_averaging(a, dtype)
    return _divided(a.sum(axis, keepdims=keepdims, where=where), count_of(a, axis, keepdims, where)).astype(
        dtype
    )


def _spread(name: str, finish: Callable[[Tensor], Tensor]) -> None:
    @implements(getattr(np, name), method=name, keeps_order=True)
    def spread(
        a: Tensor,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Tensor:
        a, dtype = _for_averaging(a, dtype)
        gaps = _masked(a - (a.mean(axis, keepdims=True, where=where) if mean is None else mean), where, 0)
        squares = np.square(gaps.real) + np.square(gaps.imag) if dtype.kind == "c" else np.square(gaps)
        ddof = ddof if correction is None else correction
        if where is True and ddof == 0:
            variance = squares.mean(axis, keepdims=keepdims)
        else:
            freedom = np.maximum(as_stand_in(count_of(a, axis, keepdims, where)) - ddof, 0)
            variance = squares.sum(axis, keepdims=keepdims) / freedom.astype(squares.dtype)
        return finish(variance).astype(np.zeros(0, dtype).real.dtype)


_spread("var", lambda variance: variance)
# Equal values are a kink, where the gradient is taken to be 0, as that of a norm is.
_spread("std", lambda variance: np.where(variance == 0, 0, np.sqrt(variance)))


@implements(np.ptp, keeps_order=True)
def ptp(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Tensor:
    return reduce("max", a, axis, keepdims) - reduce("min", a, axis, keepdims)


@implements(np.count_nonzero, keeps_order=True)
def count_nonzero(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return reduce("sum", a != 0, axis, keepdims)


def _running(name: str, ufunc: np.ufunc, newer: Any) -> None:
    @implements(getattr(np, name), method=name, keeps_order=True)
    def running(a: Tensor, axis: int | None = None, dtype: Any = None, out: Any = None) -> Tensor:
        a, axis = with_axis(_in_dtype(a, dtype), axis)
        return _in_dtype(apply(f"np::{name}", a, axis=axis), dtype)

    @implements(newer, keeps_order=True)
    def cumulative(
        x: Tensor,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Tensor:
        if axis is None and x.ndim > 1:
            raise ValueError("an array of several dimensions needs `axis`")
        result, axis = with_axis(running(x, axis, dtype), axis)
        first = full(with_dim(result.shape, axis, 1), ufunc.identity, result.dtype)
        return np.concatenate([first, result], axis) if include_initial else result

    UFUNC_METHODS[ufunc, "accumulate"] = lambda array, axis=0, dtype=None: running(array, axis, dtype)


_running("cumsum", np.add, np.cumulative_sum)
_running("cumprod", np.multiply, np.cumulative_prod)


def _accumulate(combine: str, prepare: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def accumulate(array: Tensor, axis: int = 0, dtype: Any = None) -> Tensor:
        return apply("np::accumulate", prepare(_in_dtype(array, dtype)), axis=axis, combine=combine)

    return accumulate


def log_sum_exp(a: Tensor, axis: Any = None, keepdims: bool = False, weights: Any = 1) -> Tensor:
    a = inexact(a)
    peak = a.max(axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log((np.exp(a - peak) * weights).sum(axis, keepdims=True)) + peak
    return total if keepdims else detached(total.squeeze(axes_of(a, axis)))


def _as_ufunc_method(function: Any) -> Any:
    return lambda array, axis=0, **options: FUNCTIONS.get(function, function)(array, axis, **options)


_REDUCERS = {
    np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min, np.fmax: np.nanmax,
    np.fmin: np.nanmin, np.logical_or: np.any, np.logical_and: np.all, np.logaddexp: log_sum_exp,
}  # fmt: skip
UFUNC_METHODS.update({(ufunc, "reduce"): _as_ufunc_method(function) for ufunc, function in _REDUCERS.items()})
UFUNC_METHODS.update(
    {
        (np.maximum, "accumulate"): _accumulate("maximum", as_stand_in),
        (np.minimum, "accumulate"): _accumulate("minimum", as_stand_in),
        (np.logical_or, "accumulate"): _accumulate("maximum", lambda a: a != 0),
        (np.logical_and, "accumulate"): _accumulate("minimum", lambda a: a != 0),
        (np.logaddexp, "accumulate"): _accumulate("logaddexp", inexact),
    }
)
