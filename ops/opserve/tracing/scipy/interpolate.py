"""`scipy.interpolate`: lines and cubic splines through points."""

import itertools
import math
from typing import Any

import numpy as np
from scipy import interpolate

from opserve.operators.shapes import minimum, normalize_axis, require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.scipy.checks import demanded
from opserve.tracing.scipy.sliding import total
from opserve.tracing.stand_in import FUNCTIONS, apply, as_stand_in, detached
from opserve.tracing.trace import refuse

_NAMED_ENDS = {"natural": (2, 0.0), "clamped": (1, 0.0)}


def _wide(value: Tensor) -> Tensor:
    tensor = detached(value)
    return tensor.astype(np.result_type(tensor.dtype, float))


def _beside(x: Tensor, rank: int) -> Tensor:
    """With more axes at its end, up to this rank."""
    return x[(..., *[None] * (rank - x.ndim))]


def _interval(knots: Tensor, x: Tensor, side: Any = "right") -> Tensor:
    return (np.searchsorted(knots, x, side) - 1).clip(0, knots.size - 2)


def _in_place_of(axis: int, values: Tensor, x: Tensor) -> Tensor:
    """With the axes of the points, which come first, where the data had its own."""
    return np.moveaxis(values, [*range(x.ndim)], [*range(axis, axis + x.ndim)])


class Piecewise:
    """What stands for a `PPoly`: `c` has an axis of falling powers, and then one of the intervals of `x`."""

    def __init__(self, c: Tensor, x: Tensor, extrapolate: Any = None, axis: int = 0) -> None:
        self.c, self.x, self.axis = _wide(c), _wide(x), axis
        self.extrapolate = True if extrapolate is None else extrapolate

    def __call__(self, x: Tensor, nu: int = 0, extrapolate: Any = None) -> Tensor:
        require(nu >= 0, "the order of a derivative must not be negative")
        x, knots, (first, *rest) = _wide(x), self.x, self.derivative(nu).c
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        if extrapolate == "periodic":
            x = knots[0] + (x - knots[0]) % (knots[-1] - knots[0])
        place = _interval(knots, x)
        value = first[place]
        for coefficients in rest:
            value = value * _beside(x - knots[place], value.ndim) + coefficients[place]
        is_defined = ~np.isnan(x) if extrapolate else (x >= knots[0]) & (x <= knots[-1])
        return _in_place_of(self.axis, np.where(_beside(is_defined, value.ndim), value, np.nan), x)

    def derivative(self, nu: int = 1) -> "Piecewise":
        if nu < 0:
            return self.antiderivative(-nu)
        terms = [c * math.perm(power, nu) for power, c in enumerate(self.c[::-1]) if power >= nu]
        return Piecewise(
            np.stack(terms[::-1] or [np.zeros_like(self.c[0])]), self.x, self.extrapolate, self.axis
        )

    def antiderivative(self, nu: int = 1) -> "Piecewise":
        if nu <= 0:
            return self.derivative(-nu)
        terms = [c / (power + 1) for power, c in enumerate(self.c[::-1])]
        widths = _beside(np.diff(self.x), terms[0].ndim)
        areas = total(c * widths ** (power + 1) for power, c in enumerate(terms))
        starts = np.concatenate([np.zeros_like(areas[:1]), areas[:-1].cumsum(0)])
        extrapolate = self.extrapolate != "periodic" and self.extrapolate
        return Piecewise(np.stack([*terms[::-1], starts]), self.x, extrapolate, self.axis).antiderivative(
            nu - 1
        )

    def integrate(self, a: Tensor, b: Tensor, extrapolate: Any = None) -> Tensor:
        extrapolate = self.extrapolate if extrapolate is None else extrapolate
        area, period = self.antiderivative(), self.x[-1] - self.x[0]
        result = area(b, 0, extrapolate) - area(a, 0, extrapolate)
        if extrapolate != "periodic":
            return result
        return result + area(self.x[-1]) * ((b - self.x[0]) // period - (a - self.x[0]) // period)


def _points(x: Tensor, y: Tensor, axis: int) -> tuple[Tensor, Tensor, int]:
    x, y = _wide(x), _wide(y)
    require_rank(x.shape, "x", 1)
    axis = normalize_axis(axis, y.ndim)
    require(same(x.size, y.shape[axis], "the lengths of x and y") >= 2, "at least two points are needed")
    return x, np.moveaxis(y, axis, 0), axis


def _knots(x: Tensor, y: Tensor, axis: int, check_finite: bool = True) -> tuple[Tensor, Tensor, int]:
    x, y, axis = _points(x, y, axis)
    x = demanded(x, np.isfinite(x).all() & (np.diff(x) > 0).all(), "x must be finite and strictly increasing")
    return x, demanded(y, np.isfinite(y), "y must be finite") if check_finite else y, axis


def _solved(*rows: Tensor) -> Tensor:
    """From the three diagonals and the right side, along their first axis."""
    alike = (np.moveaxis(x.astype(rows[-1].dtype), 0, -1) for x in np.broadcast_arrays(*rows))
    return np.moveaxis(apply("np::tridiagonal", *alike), -1, 0)


def _end_row(end: Any, widths: Tensor, secants: Tensor, sign: int, are_both_free: bool) -> tuple[Any, ...]:
    """An end's equation: the factors of its slope and its neighbour's, and the sum. `widths` go inwards."""
    if not isinstance(end, str) or end in _NAMED_ENDS:
        order, value = _NAMED_ENDS[end] if isinstance(end, str) else end
        require(order in (1, 2), "the order of a derivative at an end must be 1 or 2")
        return (1, 0, value) if order == 1 else (2, 1, 3 * secants[0] - sign * widths[0] * value / 2)
    require(end == "not-a-knot", f"the boundary condition {end!r} isn't allowed here")
    count, second = widths.shape[0], minimum(1, widths.shape[0] - 1)
    near, far = widths[0], widths[second]
    cubic = (
        far,
        near + far,
        ((3 * near + 2 * far) * far * secants[0] + near**2 * secants[second]) / (near + far),
    )
    # Too few points give a line, or with both ends free a parabola. Their number may be a name.
    is_short = as_stand_in(count) <= 1 + are_both_free
    short: Any = 1, second, count * secants[0]
    return tuple(np.where(is_short, few, many) for few, many in zip(short, cubic, strict=True))


def _hermite(x: Tensor, y: Tensor, slopes: Tensor) -> Tensor:
    widths = _beside(np.diff(x), y.ndim)
    secants = np.diff(y, axis=0) / widths
    bend = (slopes[:-1] + slopes[1:] - 2 * secants) / widths
    return np.stack([bend / widths, (secants - slopes[:-1]) / widths - bend, slopes[:-1], y[:-1]])


def cubic_spline(
    x: Tensor, y: Tensor, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None
) -> Any:
    return _cubic(*_knots(x, y, axis), bc_type, extrapolate)


def _cubic(x: Tensor, y: Tensor, axis: int, bc_type: Any, extrapolate: Any = None) -> Piecewise:
    widths = _beside(np.diff(x), y.ndim)
    secants, before = np.diff(y, axis=0) / widths, np.roll(widths, 1, 0)
    rows = [widths, 2 * (before + widths), before, 3 * (widths * np.roll(secants, 1, 0) + before * secants)]
    if isinstance(bc_type, str) and bc_type == "periodic":
        is_closed = abs(y[0] - y[-1]) <= 1e-15 * (1 + abs(y[-1]))
        slopes = demanded(_solved(*rows), is_closed, "a periodic spline's first and last y must be the same")
        slopes, extrapolate = (
            np.concatenate([slopes, slopes[:1]]),
            bc_type if extrapolate is None else extrapolate,
        )
        return Piecewise(_hermite(x, y, slopes), x, extrapolate, axis)
    start, end = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    are_both_free = all(isinstance(own, str) and own == "not-a-knot" for own in (start, end))
    first = (0, *_end_row(start, widths, secants, 1, are_both_free))
    own, neighbour, value = _end_row(end, widths[::-1], secants[::-1], -1, are_both_free)
    rows = [
        np.concatenate([np.zeros_like(row[:1]) + top, row[1:], np.zeros_like(row[:1]) + bottom])
        for row, top, bottom in zip(rows, first, (neighbour, own, 0, value), strict=True)
    ]
    return Piecewise(_hermite(x, y, _solved(*rows)), x, extrapolate, axis)


def hermite_spline(x: Tensor, y: Tensor, dydx: Tensor, axis: int = 0, extrapolate: Any = None) -> Piecewise:
    slopes = _knots(x, dydx, axis)[1]
    x, y, axis = _knots(x, y, axis)
    return Piecewise(_hermite(x, y, slopes), x, extrapolate, axis)


class Spline:
    """What stands for a `BSpline`, whose coefficients and antiderivatives aren't those of a `PPoly`."""

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        k: int = 3,
        *,
        bc_type: Any = None,
        axis: int = 0,
        check_finite: bool = True,
    ) -> None:
        x, y, axis = _knots(x, y, axis, check_finite)
        if k == 1 and bc_type is None:
            secants = np.diff(y, axis=0) / _beside(np.diff(x), y.ndim)
            self._pieces = Piecewise(np.stack([secants, y[:-1]]), x, True, axis)
        elif k == 3 and (bc_type is None or isinstance(bc_type, str)):
            require(bc_type not in (None, "not-a-knot") or x.size > 3, "a cubic needs at least four points")
            self._pieces = _cubic(x, y, axis, bc_type or "not-a-knot")
        else:
            refuse("that spline", "k may be 1 or 3, and bc_type a name")
        self.derivative = self._pieces.derivative

    def __call__(self, x: Tensor, nu: int = 0, extrapolate: Any = None) -> Tensor:
        return self._pieces(x, nu, extrapolate)


def _of_bspline(spline: Any) -> Piecewise:
    """A plain one, by its derivatives at its knots."""
    knots = np.unique(spline.t[spline.k : len(spline.t) - spline.k])
    terms = [
        np.moveaxis(spline(knots[:-1], n), spline.axis, 0) / math.factorial(n) for n in range(spline.k + 1)
    ]
    return Piecewise(np.stack(terms[::-1]), knots, spline.extrapolate, spline.axis)


class Interpolant:
    """What stands for an `interp1d`."""

    def __init__(
        self, x: Tensor, y: Tensor, kind: Any = "linear", axis: int = -1, copy: bool = True,
        bounds_error: Any = None, fill_value: Any = np.nan, assume_sorted: bool = False,
    ) -> None:  # fmt: skip
        if kind not in ("linear", "slinear", 1, "cubic", 3):
            refuse(f"interp1d of the kind {kind!r}", "it may be linear or cubic")
        self._extends, self._fill = isinstance(fill_value, str) and fill_value == "extrapolate", fill_value
        require(not (self._extends and bounds_error), "it can't both extrapolate and raise")
        self.bounds_error = not self._extends if bounds_error is None else bounds_error
        x, y, self.axis = detached(x), detached(y), _points(x, y, axis)[2]
        order = slice(None) if assume_sorted else np.argsort(x, kind="stable")
        self.x, self._values = x[order], np.moveaxis(y if y.dtype.kind in "fc" else _wide(y), axis, 0)[order]
        self.y = np.moveaxis(self._values, 0, axis)
        degree = 3 if kind in ("cubic", 3) else 1
        # One NaN spoils all of SciPy's cubics.
        values = np.where(np.isnan(y).any(), np.nan, self._values) if degree == 3 else self._values
        self._spline = kind != "linear" and Spline(self.x, values, degree, check_finite=False)

    def __call__(self, x: Tensor) -> Tensor:
        x, knots, y = as_stand_in(x), self.x, self._values
        rank = x.ndim + y.ndim - 1
        if self._spline:
            values = self._spline(x)
        else:
            low = _interval(knots, x, "left")
            slopes = (y[low + 1] - y[low]) / _beside(knots[low + 1] - knots[low], rank)
            values = slopes * _beside(x - knots[low], rank) + y[low]
        is_below, is_above = _beside(x < knots[0], rank), _beside(x > knots[-1], rank)
        if self.bounds_error:
            values = demanded(
                values, ~(is_below | is_above), "a value of x is outside the interpolation range"
            )
        elif not self._extends:
            fills = self._fill if isinstance(self._fill, tuple) and len(self._fill) == 2 else [self._fill] * 2
            below, above = (as_stand_in(fill).astype(values.dtype) for fill in fills)
            values = np.where(is_below, below, np.where(is_above, above, values))
        return _in_place_of(self.axis, values, x)


def _of_interp1d(plain: Any) -> Interpolant:
    """It tells its kind nowhere in public."""
    kind = vars(plain)["_spline"].k if "_spline" in vars(plain) else vars(plain)["_kind"]
    return Interpolant(plain.x, plain.y, kind, plain.axis, True, plain.bounds_error, plain.fill_value, True)


class Grid:
    """What stands for a `RegularGridInterpolator`."""

    def __init__(
        self, points: Any, values: Tensor, method: str = "linear", bounds_error: bool = True,
        fill_value: Any = np.nan,
    ) -> None:  # fmt: skip
        self.grid, self.values = tuple(map(_wide, points)), _wide(values)
        self.bounds_error, self.fill_value = bounds_error, fill_value
        if method != "linear":
            refuse(f"the method {method!r} on a grid", "it may be linear")
        for axis, knots in enumerate(self.grid):
            require(
                same(knots.size, self.values.shape[axis], "the grid's and the values' sizes") > 1, "too few"
            )
            steps = np.diff(knots)
            self.values = demanded(self.values, steps * steps[0] > 0, "a grid must strictly rise or fall")

    def __call__(self, xi: Any) -> Tensor:
        rank, is_listed = len(self.grid), isinstance(xi, tuple) and len(xi) > 1
        xi = xi[0] if isinstance(xi, tuple) and not is_listed else xi
        xi = np.stack(np.broadcast_arrays(*map(_wide, xi)), -1) if is_listed else _wide(xi)
        xi = xi.reshape(-1, rank) if xi.ndim == 1 and not is_listed else xi
        same(xi.shape[-1], rank, "the dimensions of the points and of the grid")
        result_rank, sides, is_inside = xi.ndim - 1 + self.values.ndim - rank, [], True
        for axis, knots in enumerate(self.grid):
            x, way = xi[..., axis], np.sign(knots[1] - knots[0])
            low = _interval(knots * way, x * way)
            share = _beside((x - knots[low]) / (knots[low + 1] - knots[low]), result_rank)
            sides.append([(low, 1 - share), (low + 1, share)])
            is_inside = is_inside & ~((share < 0) | (share > 1))
        corners = (zip(*corner, strict=True) for corner in itertools.product(*sides))
        values = total(self.values[places] * math.prod(shares) for places, shares in corners)
        if self.bounds_error:
            return demanded(values, is_inside & ~np.isnan(xi).any(), "a point is outside the grid")
        return values if self.fill_value is None else np.where(is_inside, values, self.fill_value)


_FROM_PLAIN: dict[type, Any] = {
    interpolate.PPoly: lambda plain: Piecewise(plain.c, plain.x, plain.extrapolate, plain.axis),
    interpolate.BSpline: _of_bspline,
    interpolate.interp1d: _of_interp1d,
    interpolate.RegularGridInterpolator: lambda plain: Grid(
        plain.grid, plain.values, plain.method, plain.bounds_error, plain.fill_value
    ),
}
for _kind, _convert in _FROM_PLAIN.items():
    FUNCTIONS[_kind, "__call__"] = lambda plain, *x, _convert=_convert, **y: _convert(plain)(*x, **y)
FUNCTIONS |= {
    (interpolate.PPoly, "integrate"): lambda plain, *x, **y: _FROM_PLAIN[interpolate.PPoly](plain).integrate(
        *x, **y
    ),
    interpolate.CubicSpline: cubic_spline,
    interpolate.CubicHermiteSpline: hermite_spline,
    interpolate.make_interp_spline: Spline,
    interpolate.interp1d: Interpolant,
    interpolate.RegularGridInterpolator: Grid,
}
