"""`np.fft`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.operators.shapes import normalize_axis
from opserve.primitives.fourier import OPPOSITE_NORM
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange
from opserve.tracing.functions.views import as_size, as_sizes
from opserve.tracing.stand_in import apply, as_stand_in


def _one_axis(name: str) -> Callable[..., Tensor]:
    @implements(getattr(np.fft, name), keeps_order=True)
    def transform(a: Tensor, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Tensor:
        a = as_stand_in(a)
        size = a.shape[normalize_axis(axis, a.ndim)]
        n = as_size(n) if n is not None else 2 * (size - 1) if name == "irfft" else size
        data = a if a.dtype.kind in "fc" else a.astype(float)
        data = data if name == "rfft" else data.astype(np.result_type(data.dtype, 1j))
        result = apply(f"np::{name}", data, n=n, axis=int(axis), norm=norm or "backward")
        return result.astype(a.dtype) if name == "irfft" and a.dtype.kind == "f" else result

    return transform


fft, ifft, rfft, irfft = map(_one_axis, ["fft", "ifft", "rfft", "irfft"])


@implements(np.fft.hfft, keeps_order=True)
def hfft(a: Tensor, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Tensor:
    return irfft(np.conjugate(a), n, axis, OPPOSITE_NORM[norm or "backward"])


@implements(np.fft.ihfft, keeps_order=True)
def ihfft(a: Tensor, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Tensor:
    return np.conjugate(rfft(a, n, axis, OPPOSITE_NORM[norm or "backward"]))


def _several_axes(function: Any, usual_axes: Any, along_last: Any, along_others: Any) -> None:
    @implements(function)
    def transform(a: Tensor, s: Any = None, axes: Any = usual_axes, norm: Any = None, out: Any = None) -> Any:
        axes = as_sizes(range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes)
        sizes = [None] * len(axes) if s is None else list(s)
        if len(sizes) != len(axes):
            raise ValueError("s and axes must have the same length")
        steps = [
            (along_last if place == len(axes) - 1 else along_others, a.shape[axis] if n == -1 else n, axis)
            for place, (n, axis) in enumerate(zip(sizes, axes, strict=True))
        ]
        for step, n, axis in steps if along_last is irfft else reversed(steps):
            a = step(a, n, axis, norm)
        return a


for _name, _steps in {
    "fft": (fft, fft), "ifft": (ifft, ifft), "rfft": (rfft, fft), "irfft": (irfft, ifft)
}.items():  # fmt: skip
    _several_axes(getattr(np.fft, f"{_name}2"), (-2, -1), *_steps)
    _several_axes(getattr(np.fft, f"{_name}n"), None, *_steps)


def _shifted(x: Tensor, axes: Any, rounding: int) -> Tensor:
    for axis in range(x.ndim) if axes is None else as_sizes(axes):
        before = [slice(None)] * normalize_axis(axis, x.ndim)
        middle = (x.shape[axis] + rounding) // 2
        x = np.concatenate([x[(*before, slice(middle, None))], x[(*before, slice(middle))]], axis)
    return x


implements(np.fft.fftshift, keeps_order=True)(lambda x, axes=None: _shifted(x, axes, 1))
implements(np.fft.ifftshift, keeps_order=True)(lambda x, axes=None: _shifted(x, axes, 0))


@implements(np.fft.fftfreq)
def fftfreq(n: Any, d: Any = 1.0) -> Tensor:
    places = arange(n)
    return np.where(places < (n + 1) // 2, places, places - n) * (1.0 / (n * as_stand_in(d)))


@implements(np.fft.rfftfreq)
def rfftfreq(n: Any, d: Any = 1.0) -> Tensor:
    return arange(n // 2 + 1) * (1.0 / (n * as_stand_in(d)))
