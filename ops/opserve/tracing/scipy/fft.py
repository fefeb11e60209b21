"""`scipy.fft`."""

import inspect
from typing import Any

import numpy as np
from scipy import fft

from opserve.operators.shapes import normalize_axis, require
from opserve.primitives.fourier import OPPOSITE_NORM, TRANSPOSED_TYPE, TRIGONOMETRIC
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.views import as_size, as_sizes
from opserve.tracing.stand_in import FUNCTIONS, apply, as_stand_in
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


def _along_last(x: Tensor, family: str, type: int, n: Any, norm: Any, orthogonalize: bool) -> Tensor:
    if x.dtype.kind == "c":
        real, imag = (_along_last(part, family, type, n, norm, orthogonalize) for part in (x.real, x.imag))
        return real + 1j * imag
    require(2 * n + TRIGONOMETRIC[family, type][2] >= 1, f"{n} points are too few for this transform")
    if n is not x.shape[-1]:
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, n)])[..., :n]
    return apply(
        "np::trigonometric", x, family=family, type=int(type), norm=norm, orthogonalize=bool(orthogonalize)
    )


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
        if (family, type) not in TRIGONOMETRIC or (norm := norm or "backward") not in OPPOSITE_NORM:
            raise ValueError(f"there is no {name} of type {type} with the norm {norm!r}")
        if is_inverse:
            type, norm = TRANSPOSED_TYPE[type], OPPOSITE_NORM[norm]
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
