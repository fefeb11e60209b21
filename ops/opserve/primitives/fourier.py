"""Discrete Fourier transforms of `n` points along one axis. The data is cut, or padded with zeros, to fit."""

import importlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Extent
from opserve.operators.shapes import Shape, normalize_axis, require, with_dim

Norm: TypeAlias = Literal["backward", "ortho", "forward"]

# The adjoint of a transform is the one in the other direction, with the same factor.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(data: Array, size: int, axis: int, xp: Namespace) -> Array:
    kept = data[(*[slice(None)] * axis, slice(size))]
    return xp.pad(kept, [(0, size - kept.shape[axis] if place == axis else 0) for place in range(data.ndim)])


def _multiplicities(spectrum: Array, n: int, axis: int, xp: Namespace) -> Array:
    """All frequencies but the lowest and the highest stand for their mirror images too."""
    counts = 1 + (np.arange(n // 2 + 1) * 2 % n > 0)
    return xp.asarray(counts.reshape(-1, *[1] * (spectrum.ndim - axis - 1)), np.finfo(spectrum.dtype).dtype)


def _irfft_adjoint(grad: Array, n: int, axis: int, norm: str, xp: Namespace) -> Array:
    spectrum = xp.fft.rfft(grad, n, axis, norm)
    return spectrum * _multiplicities(spectrum, n, axis, xp)


def _rfft_adjoint(grad: Array, n: int, axis: int, norm: str, xp: Namespace) -> Array:
    return xp.fft.irfft(grad * (1 / _multiplicities(grad, n, axis, xp)), n, axis, norm)


def _transform(name: str, doc: str, adjoint: Callable[..., Array]) -> None:
    def forward(data: Array, *, n: Extent, axis: int = -1, norm: Norm = "backward", xp: Namespace) -> Array:
        module = importlib.import_module("scipy.fft") if xp is np else xp.fft  # it takes several rows at once
        return getattr(module, name)(widened(data), n, axis, norm)

    def dtype(data: DType | None) -> Any:
        if data is not None and data.kind != ("f" if name == "rfft" else "c"):
            raise InvalidInput(f"data must be {'real floats' if name == 'rfft' else 'complex'}, got {data}")
        return None if data is None else getattr(np.fft, name)(np.ones(2, data)).dtype

    def shape(data: Shape, *, n: Extent, axis: int) -> Shape:
        require(n >= 1, f"a transform needs at least 1 point, got {n}")
        return with_dim(data, normalize_axis(axis, len(data)), n // 2 + 1 if name == "rfft" else n)

    def backward(grad: Array, data_shape: Any, *, n: int, axis: int, norm: str, xp: Namespace) -> Array:
        axis %= grad.ndim
        whole = adjoint(widened(grad), n, axis, OPPOSITE_NORM[norm], xp)
        return _resized(whole, data_shape[axis], axis, xp)

    forward.__doc__ = doc
    operator = builtin(f"np::{name}", accepts="anything", dtypes=dtype, maps=along("axis"))(forward)
    operator.register_shape(shape)
    operator.register_backward(backward)


def _by(name: str) -> Callable[..., Array]:
    return lambda grad, n, axis, norm, xp: getattr(xp.fft, name)(grad, n, axis, norm)


_transform("fft", "The transform.", _by("ifft"))
_transform("ifft", "The inverse transform.", _by("fft"))
_transform("rfft", "The transform of real data, without the negative frequencies.", _rfft_adjoint)
_transform("irfft", "The `n` real points whose transform starts with the data.", _irfft_adjoint)
