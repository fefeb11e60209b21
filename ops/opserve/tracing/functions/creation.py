"""New arrays. NumPy dispatches only the `_like` functions; `symbolic.numpy` brings the others here."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.expr.algebra import is_integer
from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import maximum
from opserve.tracing.decisions import is_exactly
from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.functions.elements import promoted, result_type
from opserve.tracing.functions.refusals import unless
from opserve.tracing.functions.views import as_size, as_sizes, broadcast_arrays, broadcast_to
from opserve.tracing.stand_in import FUNCTIONS, StandIn, apply, as_stand_in, detached, is_number, is_traced


@implements(np.full, view=True)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    value = as_stand_in(fill_value if is_traced(fill_value) else np.asarray(fill_value, dtype))
    result = detached(broadcast_to(value if dtype is None else value.astype(dtype), shape), order == "C")
    result.is_scalar = False
    return result


@implements(np.full_like, view=True)
def full_like(
    a: Tensor, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tensor:
    a = as_stand_in(a)
    order = "C" if order == "K" and a.is_ordered else order
    return full(
        a.shape if shape is None else as_sizes(shape), fill_value, a.dtype if dtype is None else dtype, order
    )


def _filled_with(value: int, *pairs: tuple[Any, Any]) -> None:
    def new(shape: Any, dtype: Any = float, order: str = "C") -> Tensor:
        return full(shape, value, float if dtype is None else dtype, order)

    def like(a: Tensor, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Tensor:
        return full_like(a, value, dtype, order, shape=shape)

    implements(*(pair[0] for pair in pairs), view=True)(new)
    implements(*(pair[1] for pair in pairs), view=True)(like)


_filled_with(0, (np.zeros, np.zeros_like), (np.empty, np.empty_like))
_filled_with(1, (np.ones, np.ones_like))


@implements(np.arange, keeps_order=True)
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if all(
        is_integer(x) if isinstance(x, PrimExpr) else isinstance(x, int | np.integer)
        for x in (start, stop, step)
    ):
        count = maximum(-((start - stop) // step), 0)
    else:
        count = max(math.ceil((stop - start) / step), 0)
    values = apply("np::arange", count=count)
    values = values if step == 1 and type(step) is int else values * step
    values = values if start == 0 and type(start) is int else values + start
    is_floating = isinstance(stop, float | np.floating)
    return values.astype(float if is_floating else values.dtype) if dtype is None else values.astype(dtype)


def positions(size: Any, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on along one axis of several."""
    return np.expand_dims(arange(size), [place for place in range(rank) if place != axis])


@implements(np.eye, keeps_order=True)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    return (arange(N)[:, None] + k == arange(N if M is None else M)).astype(dtype)


implements(np.identity, keeps_order=True)(lambda n, dtype=None: eye(n, dtype=dtype))


@implements(np.tri, keeps_order=True)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tensor:
    return (arange(N)[:, None] + k >= arange(N if M is None else M)).astype(dtype)


@implements(np.indices, keeps_order=True)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    shape = as_sizes(dimensions)
    grids = [positions(size, axis, len(shape)).astype(dtype) for axis, size in enumerate(shape)]
    return tuple(grids) if sparse else np.stack([broadcast_to(grid, shape) for grid in grids])


@implements(np.linspace)
def linspace(
    start: Tensor,
    stop: Tensor,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    num, working = as_size(num), result_type(start, stop, 1.0)
    start, stop = (as_stand_in(x).astype(working) for x in (start, stop))
    intervals = num - 1 if endpoint else num
    step = (stop - start) / maximum(intervals, 1)
    places = positions(num, 0, step.ndim + 1)
    values = np.where(places == maximum(intervals, 1), stop, places.astype(working) * step + start)
    if dtype is not None:
        values = (np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)
    values = np.moveaxis(values, 0, axis)
    if not retstep:
        return values
    return values, math.nan if is_exactly(num, 0) or is_exactly(intervals, 0) else step


@implements(np.logspace)
def logspace(
    start: Tensor,
    stop: Tensor,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    if not is_number(base):
        start, stop, _ = broadcast_arrays(*promoted(start, stop), base)
    values = np.moveaxis(elementwise("power", base, linspace(start, stop, num, endpoint)), 0, axis)
    return values if dtype is None else values.astype(dtype)


@implements(np.geomspace)
def geomspace(
    start: Tensor, stop: Tensor, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    start, stop = as_stand_in(start), as_stand_in(stop)
    working = result_type(start, stop, dtype or float)
    start, stop = start.astype(working), stop.astype(working)
    start = unless((start == 0) | (stop == 0), start, "a geometric sequence cannot include zero")
    fractions = linspace(np.zeros_like(start + stop).real, 1.0, num, endpoint)
    values = np.where(fractions == 1, stop, start * (stop / start) ** fractions)
    return np.moveaxis(values, 0, axis).astype(dtype or working)


def _cosine_window(*weights: float) -> Callable[[Any], Tensor]:
    def window(M: Any) -> Tensor:
        phases = (2 * arange(M) + 1 - M) * math.pi / maximum(M - 1, 1)
        return sum(weight * np.cos(order * phases) for order, weight in enumerate(weights))

    return window


implements(np.hanning)(_cosine_window(0.5, 0.5))
implements(np.hamming)(_cosine_window(0.54, 0.46))
implements(np.blackman)(_cosine_window(0.42, 0.5, 0.08))


class _Namespace:
    """NumPy, but its new arrays are stand-ins, so that traced values can be assigned into them."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
        return full(as_sizes(shape), fill_value, dtype)

    def zeros(self, shape: Any, dtype: Any = float) -> Tensor:
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> Tensor:
        return self.full(shape, 1, dtype)

    empty = zeros

    def arange(self, *bounds: Any, **options: Any) -> Tensor:
        return (FUNCTIONS[np.arange] if is_traced(bounds) else np.arange)(*bounds, **options)

    def asarray(self, value: Any, dtype: Any = None) -> Tensor:
        if not is_traced(value):
            return np.asarray(value, dtype)
        return as_stand_in(value) if dtype is None else as_stand_in(value).astype(dtype, copy=False)


StandIn.namespace = _Namespace()
