"""Diagonals and sliding windows. As in NumPy, they are views that can't be written to."""

from typing import Any

import numpy as np
from numpy.lib import stride_tricks

from opserve.operators.shapes import Dim, maximum, minimum, require_rank, same
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange, full
from opserve.tracing.functions.taking import take
from opserve.tracing.functions.views import as_size, as_sizes, ravel, with_axis
from opserve.tracing.stand_in import View, apply, as_stand_in


def _diagonal_of(rows: Dim, columns: Dim, offset: Any) -> tuple[Tensor, Tensor]:
    down, across = maximum(-as_size(offset), 0), maximum(as_size(offset), 0)
    steps = arange(maximum(minimum(rows - down, columns - across), 0))
    return steps + down, steps + across


@implements(np.diagonal, method="diagonal", view=True)
def diagonal(a: Tensor, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    matrices = np.moveaxis(as_stand_in(a), (axis1, axis2), (-2, -1))
    return matrices.viewed(View(lambda x: x[(..., *_diagonal_of(x.shape[-2], x.shape[-1], offset))]))


@implements(np.trace, method="trace")
def trace(
    a: Tensor, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


implements(np.linalg.diagonal, view=True)(lambda x, *, offset=0: diagonal(x, offset, -2, -1))
implements(np.linalg.trace)(lambda x, *, offset=0, dtype=None: trace(x, offset, -2, -1, dtype))


@implements(np.diag, view=True)
def diag(v: Tensor, k: Any = 0) -> Tensor:
    v = as_stand_in(v)
    require_rank(v.shape, "v", 1, 2)
    if v.ndim == 2:
        return diagonal(v, k)
    size = v.size + maximum(as_size(k), -as_size(k))
    matrix = full((size, size), 0, v.dtype)
    matrix[_diagonal_of(size, size, k)] = v
    return matrix


implements(np.diagflat, keeps_order=True)(lambda v, k=0: diag(ravel(v), k))


@implements(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: Any) -> None:
    require_rank(a.shape, "a", at_least=2)
    for size in a.shape[1:] if a.ndim > 2 else ():
        same(a.shape[0], size, "the sizes of an array of more than two dimensions")
    steps = arange(minimum(*a.shape[:2]))
    a[(steps,) * a.ndim] = take(val, steps, mode="wrap")


@implements(stride_tricks.sliding_window_view, view=True)
def sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    x = as_stand_in(x)
    axes = range(x.ndim) if axis is None else [with_axis(x, place)[1] for place in as_sizes(axis)]

    def windows(data: Tensor) -> Tensor:
        for place, width in zip(axes, as_sizes(window_shape), strict=True):
            data = np.moveaxis(apply("np::windows", data, width=width, axis=place), place + 1, -1)
        return data

    return x.viewed(View(windows))
