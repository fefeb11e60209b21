"""`scipy.fft`."""

import inspect
import math
from typing import Any

import numpy as np
from scipy import fft

from opserve.operators.shapes import normalize_axis, require
from opserve.primitives.fourier import OPPOSITE_NORM
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange
from opserve.tracing.functions.views import as_size, as_sizes
from opserve.tracing.stand_in import FUNCTIONS, as_stand_in
from opserve.tracing.trace import refuse

_HINTS = ("overwrite_x", "workers")
_FOURIER = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"


def _floating(x: Tensor) -> Tensor:
    x = as_stand_in(x)
    return x.astype(np.result_type(x.dtype, "float32") if x.dtype.kind in "fc" else float)


def _as_numpys(name: str) -> None:
    signature = inspect.signature(getattr(fft, name))

    @implements(getattr(fft, name), view=True)  # NumPy's gives memory of its own
    def transform(*arguments: Any, **options: Any) -> Tensor:
        given = signature.bind(*arguments, **options).arguments
        if given.pop("plan", None) is not None:
            refuse("a plan for a transform", "leave it out")
        x = _floating(given.pop("x"))
        return FUNCTIONS[getattr(np.fft, name)](x, **{k: v for k, v in given.items() if k not in _HINTS})


for _name in _FOURIER.split():
    _as_numpys(_name)
for _name in "fftshift", "ifftshift", "fftfreq", "rfftfreq":
    FUNCTIONS[getattr(fft, _name)] = FUNCTIONS[getattr(np.fft, _name)]

# Result k is twice the sum of x[j] * cos or sin of 2 pi (j + a) (k + b) / (2 n + c). Then come the elements
# of the data, and of the result, that are their own mirror images, and so count once.
_KINDS: dict[tuple[str, int], tuple[float, float, int, tuple[int, ...], tuple[int, ...]]] = {
    ("dct", 1): (0, 0, -2, (0, -1), (0, -1)),
    ("dct", 2): (0.5, 0, 0, (), (0,)),
    ("dct", 3): (0, 0.5, 0, (0,), ()),
    ("dct", 4): (0.5, 0.5, 0, (), ()),
    ("dst", 1): (1, 1, 2, (), ()),
    ("dst", 2): (0.5, 1, 0, (), (-1,)),
    ("dst", 3): (1, 0.5, 0, (-1,), ()),
    ("dst", 4): (0.5, 0.5, 0, (), ()),
}


def _along_last(x: Tensor, family: str, type: int, n: Any, norm: Any, orthogonalize: bool) -> Tensor:
    """A Fourier transform of the whole period, between two turns of phase."""
    if x.dtype.kind == "c":
        real, imag = (_along_last(part, family, type, n, norm, orthogonalize) for part in (x.real, x.imag))
        return real + 1j * imag
    a, b, c, single_inputs, single_outputs = _KINDS[family, type]
    period, places = 2 * n + c, arange(n)
    require(period >= 1, f"{n} points are too few for this transform")

    def at(ends: tuple[int, ...], factor: float) -> Tensor:
        return np.where(sum(places == (n - 1 if end else 0) for end in ends) > 0, factor, 1) if ends else 1

    angle, dtype = -2j * math.pi / as_stand_in(period), np.result_type(x.dtype, 1j)
    before = at(single_inputs, 0.5**0.5 if orthogonalize else 0.5) * np.exp(angle * b * places)
    after = at(single_outputs, 0.5**0.5 if orthogonalize else 1) * np.exp(angle * a * (places + b))
    if n is not x.shape[-1]:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n)])[..., :n]
    sums = np.fft.fft(x * before.astype(dtype), period, -1, norm)[..., :n] * (2 * after).astype(dtype)
    return sums.real if family == "dct" else -sums.imag


def _trigonometric(family: str, is_inverse: bool) -> None:
    name = "i" * is_inverse + family

    @implements(getattr(fft, name))
    def transform(
        x: Tensor,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Tensor:
        if (family, type) not in _KINDS or (norm := norm or "backward") not in OPPOSITE_NORM:
            raise ValueError(f"there is no {name} of type {type} with the norm {norm!r}")
        if is_inverse:
            type, norm = {2: 3, 3: 2}.get(type, type), OPPOSITE_NORM[norm]
        x = _floating(x).swapaxes(axis, -1)
        n = x.shape[-1] if n is None else as_size(n)
        if x.dtype.kind == "c" and orthogonalize is not None:
            refuse("orthogonalize= with complex data", "SciPy ignores it there, so leave it out")
        orthogonalize = norm == "ortho" if orthogonalize is None else orthogonalize
        return _along_last(x, family, type, n, norm, orthogonalize).swapaxes(axis, -1)

    @implements(getattr(fft, f"{name}n"))
    def over_axes(
        x: Tensor,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Tensor:
        x, sizes = as_stand_in(x), None if s is None else as_sizes(s)
        axes = range(-(x.ndim if sizes is None else len(sizes)), 0) if axes is None else as_sizes(axes)
        if len({normalize_axis(axis, x.ndim) for axis in axes}) < len(axes):
            raise ValueError("all axes must be unique")
        for n, axis in zip(sizes or [-1] * len(axes), axes, strict=True):
            x = transform(x, type, None if n == -1 else n, axis, norm, orthogonalize=orthogonalize)
        return x


for _name in "dct", "dst":
    _trigonometric(_name, False)
    _trigonometric(_name, True)
