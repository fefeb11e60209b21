"""Functions that round, limit or take apart each element."""

from typing import Any

import numpy as np

from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.stand_in import apply, as_stand_in, is_number


@implements(method="clip", keeps_order=True)
def clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    a, low, high = as_stand_in(a), min if a_min is None else a_min, max if a_max is None else a_max
    if (dtype := a.symbol.dtype) is not None and dtype.kind in "iu":  # a bound may lie beyond the dtype
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    a = a if low is None else elementwise("maximum", a, low)
    return a if high is None else elementwise("minimum", a, high)


@implements(np.clip, keeps_order=True)
def _clip_function(a: Tensor, a_min: Any = ..., a_max: Any = ..., out: Any = None, **bounds: Any) -> Tensor:
    if a_min is ... and a_max is ...:
        return clip(a, **bounds)
    if a_min is ... or a_max is ... or bounds:
        raise TypeError("np.clip takes both a_min and a_max, or else min and max")
    return clip(a, a_min, a_max)


@implements(np.round, np.around, method="round", keeps_order=True)
def rounded(a: Tensor, decimals: int = 0, out: Any = None) -> Tensor:
    a, scale = as_stand_in(a), 10.0 ** abs(int(decimals))
    if decimals < 0:
        return (np.rint(a / scale) * scale).astype(a.dtype)
    if a.dtype.kind in "iu":
        return a
    return np.rint(a * scale) / scale if decimals else np.rint(a)


def nearest_code(x: Tensor, low: Any, high: Any) -> Tensor:
    """The nearest whole number within whole bounds, with a gradient of 1 unless it saturates."""
    return apply("np::rint", clip(x, low - 0.49, high + 0.49), straight_through=True)


def inexact(a: Tensor) -> Tensor:
    """In the dtype that a ufunc of floating-point numbers would compute in."""
    a = as_stand_in(a)
    return a.astype(np.promote_types(a.dtype, "float16"), copy=False)


@implements(np.nan_to_num, view=True)
def nan_to_num(
    x: Tensor, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    result: Tensor = np.copy(x) if copy else x
    for part in {"f": [result], "c": [result.real, result.imag]}.get(x.dtype.kind, []):
        largest = np.finfo(part.dtype).max
        bounded = np.where(part == np.inf, largest if posinf is None else posinf, part)
        bounded = np.where(part == -np.inf, -largest if neginf is None else neginf, bounded)
        part.assign(np.where(np.isnan(part), nan, bounded).astype(part.dtype))
    return result


@implements(np.angle, keeps_order=True)
def angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if deg else radians


@implements(np.modf, keeps_order=True)
def modf(x: Tensor) -> tuple[Tensor, Tensor]:
    x = inexact(x)
    return np.copysign(np.where(np.isinf(x), 0, x - np.trunc(x)), x), np.trunc(x)


@implements(np.frexp, keeps_order=True)
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(apply("np::frexp", inexact(x)))


@implements(np.isclose, keeps_order=True)
def isclose(a: Tensor, b: Tensor, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    a, b = (x if is_number(x) else as_stand_in(x) for x in (a, b))
    b = b * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & elementwise("isfinite", b)) | (a == b)
    return close | (elementwise("isnan", a) & elementwise("isnan", b)) if equal_nan else close


@implements(np.allclose)
def allclose(a: Tensor, b: Tensor, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Tensor:
    return isclose(a, b, rtol, atol, equal_nan).all()


@implements(np.array_equal)
def array_equal(a1: Tensor, a2: Tensor, equal_nan: bool = False) -> Tensor:
    a1, a2 = as_stand_in(a1), as_stand_in(a2)
    if a1.ndim != a2.ndim or not all(
        x == y or (x <= y and y <= x) for x, y in zip(a1.shape, a2.shape, strict=True)
    ):
        return as_stand_in(False)
    return ((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all()


@implements(np.divmod, keeps_order=True)
def quotient_and_remainder(x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    return elementwise("floor_divide", x1, x2), elementwise("remainder", x1, x2)


def _real(x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        raise TypeError("a complex infinity has no sign")
    return x


implements(np.fix, keeps_order=True)(lambda x, out=None: np.trunc(x))
implements(np.isposinf, keeps_order=True)(lambda x, out=None: _real(x) == np.inf)
implements(np.isneginf, keeps_order=True)(lambda x, out=None: _real(x) == -np.inf)
implements(np.isreal, keeps_order=True)(lambda x: x.imag == 0)
implements(np.iscomplex, keeps_order=True)(lambda x: x.imag != 0)
implements(np.i0, keeps_order=True)(lambda x: elementwise("i0", x * 1.0).astype((x * 1.0).dtype))
for _name in "conj", "conjugate":
    implements(method=_name, view=True)(lambda a: np.conjugate(a) if a.dtype.kind == "c" else a)
