"""Discrete Fourier transforms, their real relatives, and convolution by way of them.

A transform is of `n` points along one axis. The data is cut, or padded with zeros, to fit.
"""

import importlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, sum_to_shape, widened
from opserve.base.errors import InvalidInput
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.kwargs import Extent
from opserve.operators.shapes import Shape, broadcast, normalize_axis, require, require_rank, with_dim
from opserve.primitives.hosted import on_host
from opserve.primitives.matrices import own_dtype

Norm: TypeAlias = Literal["backward", "ortho", "forward"]

# The adjoint of a transform is the one in the other direction, with the same factor.
OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _resized(data: Array, size: int, axis: int, xp: Namespace) -> Array:
    if data.shape[axis] == size:
        return data
    kept = data[(*[slice(None)] * axis, slice(size))]
    return xp.pad(kept, [(0, size - kept.shape[axis] if place == axis else 0) for place in range(data.ndim)])


def _multiplicities(spectrum: Array, n: int, axis: int, xp: Namespace) -> Array:
    """All frequencies but the lowest and the highest stand for their mirror images too."""
    doubled = 2 * xp.arange(n // 2 + 1).reshape(-1, *[1] * (spectrum.ndim - axis - 1))
    return xp.asarray(1 + ((doubled > 0) & (doubled < n)), np.finfo(spectrum.dtype).dtype)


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

# Result k is twice the sum of x[j] * cos or sin of 2 pi (j + a) (k + b) / (2 n + c). Then come the elements
# of the data, and of the result, that are their own mirror images, and so count once.
TRIGONOMETRIC: dict[tuple[str, int], tuple[float, float, int, tuple[int, ...], tuple[int, ...]]] = {
    ("dct", 1): (0, 0, -2, (0, -1), (0, -1)),
    ("dct", 2): (0.5, 0, 0, (), (0,)),
    ("dct", 3): (0, 0.5, 0, (0,), ()),
    ("dct", 4): (0.5, 0.5, 0, (), ()),
    ("dst", 1): (1, 1, 2, (), ()),
    ("dst", 2): (0.5, 1, 0, (), (-1,)),
    ("dst", 3): (1, 0.5, 0, (-1,), ()),
    ("dst", 4): (0.5, 0.5, 0, (), ()),
}
TRANSPOSED_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}


def at_ends(places: Array, ends: tuple[int, ...], factor: float) -> Array:
    """A factor for each place, which is 1 but at these ends."""
    is_end = sum(places == (places.size - 1 if end else 0) for end in ends) > 0
    return np.where(is_end, factor, 1.0)


@on_host("trigonometric", accepts="floats", shape="(..., n)->(..., n)")
def trigonometric(
    data: Array, *, family: Literal["dct", "dst"], type: Literal[1, 2, 3, 4], norm: Norm, orthogonalize: bool
) -> Array:
    """SciPy's cosine or sine transform along the last axis."""
    transform = getattr(importlib.import_module("scipy.fft"), family)
    return transform(data, type, norm=norm, orthogonalize=orthogonalize)


@trigonometric.register_backward
def _(grad: Array, *, family: str, type: int, norm: str, orthogonalize: bool, xp: Namespace) -> Array:
    places, (inputs, outputs) = xp.arange(grad.shape[-1]), TRIGONOMETRIC[family, type][3:]
    options = {"family": family, "type": TRANSPOSED_TYPE[type], "norm": norm, "orthogonalize": orthogonalize}
    if orthogonalize:
        return applied(trigonometric, grad, **options)
    before, after = (at_ends(places, *x).astype(grad.dtype) for x in ((outputs, 2), (inputs, 0.5)))
    return applied(trigonometric, grad * before, **options) * after


@on_host("fftconvolve", maps=along("axes"), dtypes=lambda lhs: own_dtype(lhs))
def fftconvolve(lhs: Array, rhs: Array, *, axes: tuple[int, ...], in_blocks: bool = False) -> Array:
    """The full convolution along some axes, counted from the front. The others broadcast."""
    signal = importlib.import_module("scipy.signal")
    return (signal.oaconvolve if in_blocks else signal.fftconvolve)(lhs, rhs, axes=axes)


@fftconvolve.register_shape
def _(lhs: Shape, rhs: Shape, *, axes: tuple[int, ...]) -> Shape:
    require_rank(rhs, "rhs", len(lhs))
    require(all(0 <= axis < len(lhs) for axis in axes), f"the axes {axes} aren't all among {len(lhs)}")
    pairs = enumerate(zip(lhs, rhs, strict=True))
    return tuple(n + m - 1 if axis in axes else broadcast((n,), (m,))[0] for axis, (n, m) in pairs)


def _correlated(grad: Array, other: Array, shape: Any, axes: tuple[int, ...], in_blocks: bool) -> Array:
    full = applied(fftconvolve, grad, np.flip(other, axes).conj(), axes=axes, in_blocks=in_blocks)
    covered = (
        slice(m - 1, grad.shape[at]) if at in axes else slice(None) for at, m in enumerate(other.shape)
    )
    return sum_to_shape(full[tuple(covered)], shape)


fftconvolve.gradient("lhs")(
    lambda grad, rhs, lhs_shape, *, axes, in_blocks: _correlated(grad, rhs, lhs_shape, axes, in_blocks)
)
fftconvolve.gradient("rhs")(
    lambda grad, lhs, rhs_shape, *, axes, in_blocks: _correlated(grad, lhs, rhs_shape, axes, in_blocks)
)
