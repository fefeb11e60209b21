"""Primitives whose every element combines those up to it along an axis."""

from typing import Any, Literal

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, namespace, widened
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.primitives.ordering import shape_along_axis
from opserve.primitives.slopes import gap, precise


def _summed_dtype(data: DType | None) -> Any:
    return None if data is None else np.ones(1, data).cumsum().dtype


@builtin("np::cumsum", accepts="anything", dtypes=_summed_dtype)
def cumsum(data: Array, *, axis: int) -> Array:
    """The running sum."""
    return data.cumsum(axis=axis)


cumsum.register_backward(lambda grad, axis, xp: xp.flip(xp.flip(widened(grad), axis).cumsum(axis), axis))


@builtin("np::cumprod", accepts="anything", dtypes=_summed_dtype)
def cumprod(data: Array, *, axis: int) -> Array:
    """The running product."""
    return data.cumprod(axis=axis)


@cumprod.register_backward
def _(grad: Array, data: Array, *, axis: int, xp: Namespace) -> Array:
    factors = xp.moveaxis(np.conjugate(precise(data)), axis, 0)
    before = xp.concatenate([xp.ones_like(factors[:1]), factors[:-1].cumprod(0)])
    return xp.moveaxis(_carried_back(xp.moveaxis(precise(grad), axis, 0), factors[1:]) * before, 0, axis)


def _carried_back(grad: Array, slopes: Array) -> Array:
    """Solves `total[i] = grad[i] + slopes[i] * total[i + 1]`, in steps that double and without dividing."""
    total, step = grad, 1
    while step < total.shape[0]:
        total = np.concatenate([total[:-step] + slopes * total[step:], total[-step:]])
        slopes, step = slopes[:-step] * slopes[step:], 2 * step
    return total


def _accumulated(ufunc: np.ufunc, data: Array) -> Array:
    if namespace(data) is np:
        return ufunc.accumulate(data)
    result, step = data.copy(), 1  # CuPy accumulates only sums and products
    while step < result.shape[0]:
        result[step:], step = ufunc(result[:-step], result[step:]), 2 * step
    return result


@builtin("np::accumulate", accepts="numbers")
def accumulate(
    data: Array, *, axis: int, combine: Literal["maximum", "minimum", "logaddexp"], xp: Namespace
) -> Array:
    """The running extreme, or the logarithm of the running sum of exponentials."""
    return xp.moveaxis(_accumulated(getattr(np, combine), xp.moveaxis(data, axis, 0)), 0, axis)


@accumulate.gradient(when=lambda combine: combine != "logaddexp")
def _(grad: Array, output: Array, *, axis: int, xp: Namespace) -> Array:
    grad, output = (xp.moveaxis(widened(x), axis, 0) for x in (grad, output))
    kept = output[:-1] == output[1:]  # of tied extremes, the first has the gradient
    taken = xp.concatenate([xp.ones_like(output[:1], bool), ~kept])
    return xp.moveaxis(_carried_back(grad, kept) * taken, 0, axis)


@accumulate.gradient(when=lambda combine: combine == "logaddexp")
def _(grad: Array, data: Array, *, axis: int, xp: Namespace) -> Array:
    """Terms are measured against the running peak. Against the output, a large one would lose its digits."""
    grad, data = (xp.moveaxis(widened(x), axis, 0) for x in (grad, data))
    peaks = _accumulated(np.maximum, data)
    terms, decays = np.exp(gap(data, peaks)), np.exp(gap(peaks[:-1], peaks[1:]))
    sums = _carried_back(terms[::-1], decays[::-1])[::-1]
    return xp.moveaxis(_carried_back(grad / sums, decays) * terms, 0, axis)


for _operator in cumsum, cumprod, accumulate:
    _operator.register_shape(shape_along_axis)
    _operator.register_map(along("axis"))
