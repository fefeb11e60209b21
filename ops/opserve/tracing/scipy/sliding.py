"""The convolution that `signal` and `ndimage` share."""

import functools
import operator
from typing import Any

import numpy as np

from opserve.expr.sizes import is_given
from opserve.tracing.dispatch import Tensor


def total(terms: Any) -> Tensor:
    return functools.reduce(operator.add, terms)


def along_rows(data: Tensor, taps: Tensor) -> Tensor:
    """Each row convolved with a vector, where it covers that. The rows are laid end to end for it."""
    if data.ndim == 1 and is_given(data.size) and is_given(taps.size) and data.size >= taps.size:
        return np.convolve(data, taps, "valid")
    return np.convolve(data.ravel(), taps)[: data.size].reshape(data.shape)[..., taps.size - 1 :]


def window(data: Tensor, kernel_shape: Any, place: tuple[int, ...]) -> Tensor:
    """What the kernel's element at this place meets, as the kernel slides over the data."""
    sizes = zip(place, data.shape, kernel_shape, strict=False)
    return data[tuple(slice(width - 1 - at, size - at) for at, size, width in sizes)]


def convolved(data: Tensor, kernel: Tensor) -> Tensor:
    """Where the data covers a kernel of the same rank."""
    rows = np.ndindex(*map(int, kernel.shape[:-1]))
    return total(along_rows(window(data, kernel.shape, row), kernel[row]) for row in rows)
