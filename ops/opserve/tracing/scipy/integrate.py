"""The rules of `scipy.integrate` for samples."""

from typing import Any

import numpy as np
from scipy import integrate

from opserve.operators.shapes import require, same
from opserve.primitives.slopes import nonzero
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions import calculus
from opserve.tracing.stand_in import as_stand_in


@implements(integrate.trapezoid)
def trapezoid(y: Tensor, x: Tensor = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """Unlike NumPy's, it has the dtype of y."""
    return calculus.trapezoid(y, x, dx, axis).astype(np.result_type(as_stand_in(y).dtype, 1.0))


def _samples(y: Tensor, x: Tensor, dx: Any, axis: int) -> tuple[Tensor, Tensor]:
    """The samples along the last axis, and the steps between them."""
    y = np.moveaxis(as_stand_in(y), axis, -1)
    require(y.shape[-1] > 0, "at least one point is required")
    if x is None:
        return y, dx
    x = as_stand_in(x)
    require(x.ndim in (1, y.ndim), "x must be a vector, or have the shape of y")
    x = x if x.ndim == 1 else np.moveaxis(x, axis, -1)
    same(x.shape[-1], y.shape[-1], "the lengths of x and y along the axis")
    return y, np.diff(x)


@implements(integrate.cumulative_trapezoid)
def cumulative_trapezoid(
    y: Tensor, x: Tensor = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    y, steps = _samples(y, x, dx, axis)
    areas = (steps * (y[..., 1:] + y[..., :-1]) / 2.0).cumsum(-1)
    if initial is not None:
        require(bool(initial == 0), "`initial` must be None or 0")
        areas = np.pad(areas, [(0, 0)] * (areas.ndim - 1) + [(1, 0)])
    return np.moveaxis(areas, -1, axis)


def _over(top: Tensor, bottom: Tensor) -> Tensor:
    """A point that is given twice adds nothing."""
    return np.where(bottom == 0, 0, top / nonzero(bottom))


@implements(integrate.simpson)
def simpson(y: Tensor, x: Tensor = None, *, dx: Any = 1.0, axis: int = -1) -> Tensor:
    y, steps = _samples(y, x, dx, axis)
    count = y.shape[-1]
    is_odd = bool(count % 2)
    if count == 2:
        return (0.5 * steps * (y[..., :1] + y[..., 1:])).sum(-1)
    end = count - 1 if is_odd else count - 2
    left, middle, right = y[..., 0:end:2], y[..., 1:end:2], y[..., 2 : end + 1 : 2]
    if x is None:
        area = (left + 4.0 * middle + right).sum(-1) * (dx / 3.0)
        first = last = as_stand_in(dx).astype(float)
    else:
        first, last = steps[..., 0:end:2].astype(float), steps[..., 1:end:2].astype(float)
        width, ratio = first + last, _over(first, last)
        sums = (
            left * (2 - _over(1.0, ratio)) + middle * width * _over(width, first * last) + right * (2 - ratio)
        )
        area = (width / 6 * sums).sum(-1)
    if is_odd:
        return area
    if x is not None:
        first, last = steps[..., -2].astype(float), steps[..., -1].astype(float)
    # The step that is left over lies under the parabola through the last three points.
    rest = (
        _over(2 * last**2 + 3 * first * last, 6 * (first + last)) * y[..., -1]
        + _over(last**2 + 3 * first * last, 6 * first) * y[..., -2]
        - _over(last**3, 6 * first * (first + last)) * y[..., -3]
    )
    return (area + rest).astype(area.dtype) if area.ndim else area + rest
