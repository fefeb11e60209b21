"""Differences, integrals, interpolation and polynomials."""

from typing import Any

import numpy as np

from opserve.operators.shapes import maximum, require, require_rank, same, with_dim
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import full
from opserve.tracing.functions.elements import concatenate, result_type
from opserve.tracing.functions.ordering import searchsorted
from opserve.tracing.functions.refusals import unless
from opserve.tracing.functions.views import along, axes_of, broadcast_to, ravel, with_axis
from opserve.tracing.stand_in import as_stand_in, is_number


def _neighbours(a: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return along(a, axis, slice(-1)), along(a, axis, slice(1, None))


@implements(np.diff, view=True)
def diff(a: Tensor, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    a = as_stand_in(a)
    require_rank(a.shape, "a", at_least=min(n, 1))
    require(n >= 0, f"the order of a difference must not be negative, got {n}")
    if n and (prepend is not None or append is not None):
        edge = with_dim(a.shape, with_axis(a, axis)[1], 1)
        parts = [as_stand_in(x) for x in (prepend, a, append) if x is not None]
        a = concatenate([x if x.ndim else broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        before, after = _neighbours(a, axis)
        a = after != before if a.dtype == bool else after - before
    return a


@implements(np.ediff1d)
def ediff1d(ary: Tensor, to_end: Any = None, to_begin: Any = None) -> Tensor:
    before, after = _neighbours(ravel(ary), 0)
    steps = after - before
    if not all(
        np.can_cast(ravel(x).dtype, steps.dtype, "same_kind") for x in (to_begin, to_end) if x is not None
    ):
        raise TypeError("the dtypes of to_begin and to_end must be compatible with that of ary")
    return concatenate([ravel(x).astype(steps.dtype) for x in (to_begin, steps, to_end) if x is not None])


def _slopes(f: Tensor, spacing: Any, axis: int, edge_order: int) -> Tensor:
    """Inside, that of the parabola through an element and its neighbours."""
    require(f.shape[axis] > edge_order, f"np.gradient needs at least {edge_order + 1} elements along an axis")
    spacing = spacing if is_number(spacing) else as_stand_in(spacing)
    first, last = slice(1), slice(-1, None)
    if is_number(spacing) or not spacing.ndim:
        inside = (along(f, axis, slice(2, None)) - along(f, axis, slice(-2))) / (2.0 * spacing)
        ends = [diff(along(f, axis, pair), axis=axis) / spacing for pair in (slice(2), slice(-2, None))]
    else:
        require_rank(spacing.shape, "the coordinates", 1)
        same(spacing.size, f.shape[axis], "the number of coordinates and the size of their axis")
        steps = diff(spacing * 1.0)[(..., *[None] * (f.ndim - 1 - axis))]
        secants = diff(f, axis=axis) / steps
        (left, right), (before, after) = _neighbours(steps, 0), _neighbours(secants, axis)
        inside = (before * right + after * left) / (left + right)
        ends = [along(secants, axis, end) for end in (first, last)]
    if edge_order == 2:  # a parabola's secant is the mean of its slopes at the two ends
        ends = [2 * x - along(inside, axis, end) for x, end in zip(ends, (first, last), strict=True)]
    return concatenate([x.astype(f.dtype) for x in (ends[0], inside, ends[1])], axis)


@implements(np.gradient)
def gradient(f: Tensor, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, spacings = as_stand_in(f), varargs or (1.0,)
    if f.dtype == bool:
        raise TypeError("np.gradient can't subtract booleans")
    f, axes = f.astype(result_type(f, 1.0)), axes_of(f, axis)
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, got {edge_order}")
    if len(spacings) == 1 and not as_stand_in(spacings[0]).ndim:
        spacings *= len(axes)
    results = tuple(
        _slopes(f, spacing, place, edge_order) for place, spacing in zip(axes, spacings, strict=True)
    )
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def trapezoid(y: Tensor, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y = as_stand_in(y)
    if x is not None and as_stand_in(x).ndim == 1:
        dx = np.expand_dims(diff(x), [place for place in range(y.ndim) if place != axis % y.ndim])
    elif x is not None:
        dx = diff(x, axis=axis)
    before, after = _neighbours(y, axis)
    return ((after + before) * dx / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(p: Tensor, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Tensor:
    steps, result = diff(p, axis=axis), p.astype(result_type(p, period))
    half = period // 2 if result.dtype.kind in "iu" else period / 2
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    corrections = np.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    along(result, axis, slice(1, None))[...] += corrections.cumsum(axis)
    return result


@implements(np.interp, keeps_order=True)
def interp(
    x: Tensor, xp: Tensor, fp: Tensor, left: Any = None, right: Any = None, period: Any = None
) -> Tensor:
    x, xp, fp = as_stand_in(x).astype(float), as_stand_in(xp).astype(float), as_stand_in(fp)
    fp = fp.astype(result_type(fp, float))
    require_rank(fp.shape, "fp", 1)
    require(same(xp.size, fp.size, "the sizes of xp and fp") > 0, "xp must not be empty")
    if period is not None:
        x = unless(period == 0, x, "period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, xp, order = x % period, xp % period, np.argsort(xp % period)
        xp, fp = xp[order], fp[order]
        xp, fp = concatenate([xp[-1:] - period, xp, xp[:1] + period]), concatenate([fp[-1:], fp, fp[:1]])
    low = (searchsorted(xp, x, "right") - 1).clip(0, maximum(xp.size - 2, 0))
    high = (low + 1).clip(max=xp.size - 1)
    width = xp[high] - xp[low]
    slope = (fp[high] - fp[low]) / np.where(width == 0, 1, width)
    is_flat = (fp[low] == fp[high]) | (x == xp[low])
    inside = np.where(is_flat & ~np.isfinite(slope), fp[low], slope * (x - xp[low]) + fp[low])
    inside = np.where(x == xp[-1], fp[-1], inside)
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


@implements(np.polyval, keeps_order=True)
def polyval(p: Tensor, x: Tensor) -> Tensor:
    x = as_stand_in(x)
    result = np.zeros_like(x)
    for coefficient in as_stand_in(p):
        result = result * x + coefficient
    return result


@implements(np.vander, keeps_order=True)
def vander(x: Tensor, N: Any = None, increasing: bool = False) -> Tensor:
    require_rank(x.shape, "x", 1)
    powers = full((x.size, x.size if N is None else N), 1, result_type(x, int))
    powers[:, 1:] = x[:, None]
    return powers.cumprod(1)[:, :: 1 if increasing else -1]
