"""The least of a quadratic form, among vectors that add up to 1."""

import numpy as np

from opserve.base.arrays import Array, Namespace
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin

_MOST_SWEEPS = 100


@builtin("np::simplex_minimum", shape="(...,n,n)->(...,n)", maps=leading)
def simplex_minimum(data: Array, *, tolerance: float, xp: Namespace) -> Array:
    """The `p` that makes `p @ data @ p` least, for symmetric matrices, by descent along each axis in turn.

    It stops once every slope is within `tolerance` of that value. LIBSVM's probabilities stop there too, so
    a closer answer would be another model's.
    """
    size = data.shape[-1]
    point = xp.full(data.shape[:-1], 1 / size, data.dtype)
    for _ in range(_MOST_SWEEPS):
        slopes = (data * point[..., None, :]).sum(-1)
        value = (point * slopes).sum(-1, keepdims=True)
        goes_on = abs(slopes - value).max(-1, keepdims=True) >= tolerance
        if not goes_on.any():
            break
        for axis in range(size):
            own = (..., slice(axis, axis + 1))
            column = data[..., axis]
            step = xp.where(goes_on, (value - slopes[own]) / column[own], 0)
            value = (value + step * (step * column[own] + 2 * slopes[own])) / (1 + step) ** 2
            point[own] += step
            point, slopes = point / (1 + step), (slopes + step * column) / (1 + step)
    return point


@simplex_minimum.register_backward
def _(grad: Array, data: Array, output: Array) -> Array:
    """That of the exact minimum, which is `solve(data + 1, ones)` scaled to a sum of 1."""
    centered = grad - (grad * output).sum(-1, keepdims=True)
    return -np.linalg.solve(data + 1, centered[..., None]) * output[..., None, :]
