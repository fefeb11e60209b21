"""Functions of floats that ONNX lacks, spelled so that they keep their digits near zero and in the tails."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev
from scipy import special

from opserve.tracing.dispatch import Tensor

_LOG_2, _ROOT_HALF = math.log(2), math.sqrt(0.5)
_HUGE = 1e9  # beside its square, 1 is lost in float64
_STIRLING = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_MIDDLE = 4  # the argument of erfcx that is mapped to 0


def _log1p(x: Tensor) -> Tensor:
    """The factor undoes the rounding of the sum."""
    total = 1 + x
    return np.where((total == 1) | (total == math.inf), x, np.log(total) * (x / (total - 1)))


def _logarithm(base: int, x: Tensor) -> Tensor:
    """Exact at the powers of the base."""
    rough = np.log(x) / math.log(base)
    return np.where(base ** np.rint(rough) == x, np.rint(rough), rough)


def _cbrt(x: Tensor) -> Tensor:
    rough = np.sign(x) * abs(x) ** (1 / 3)
    correction = (x / (rough * rough) - rough) / 3
    return np.where(np.isnan(correction), rough, rough + correction)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    length = np.where(large == 0, 0, large * np.sqrt(1 + (small / large) ** 2))
    return np.where(np.isinf(a) | np.isinf(b), math.inf, length)


def _arctan2(y: Tensor, x: Tensor) -> Tensor:
    slope = np.where(y == 0, abs(x) * 0, abs(y / x))
    slope = np.where(abs(y) == abs(x), y != 0, np.where((y == 0) & np.isinf(x), 0, slope))
    angle = np.arctan(slope)
    return np.copysign(np.where(np.signbit(x), math.pi - angle, angle), y)


def _arctan(x: Tensor) -> Tensor:
    """What float32 leaves over is so small an angle that it equals its tangent."""
    x = x.clip(-1e30, 1e30)
    rough = np.arctan(x.astype("float32")).astype(x.dtype)
    sine, cosine = np.sin(rough), np.cos(rough)
    return rough + (x * cosine - sine) / (cosine + x * sine)


def _log_of_sum(unit: float, a: Tensor, b: Tensor) -> Tensor:
    gap = np.where(a == b, 0, abs(a - b))
    return np.maximum(a, b) + np.log1p(np.exp(gap * -unit)) / unit


def _sinc(x: Tensor) -> Tensor:
    return np.where(x == 0, 1, np.sin(math.pi * x) / (math.pi * x))


def _cosh(x: Tensor) -> Tensor:
    root = np.exp(abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


def _arcsinh(x: Tensor) -> Tensor:
    size = abs(x)
    moderate = np.log1p(size + size * size / (1 + np.sqrt(1 + size * size)))
    return np.sign(x) * np.where(size > _HUGE, np.log(size) + _LOG_2, moderate)


def _arccosh(x: Tensor) -> Tensor:
    return np.where(x > _HUGE, np.log(x) + _LOG_2, np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


@functools.cache
def _coefficients(function: Callable[[Any], Any], degree: int) -> list[Any]:
    points = chebyshev.chebpts1(20 * degree)
    return list(chebyshev.cheb2poly(chebyshev.chebfit(points, function(points), degree)).tolist())


def _fitted(function: Callable[[Any], Any], degree: int, x: Tensor) -> Tensor:
    """A smooth function on the range from -1 to 1, as a polynomial."""
    return functools.reduce(lambda total, term: total * x + term, _coefficients(function, degree)[::-1])


def _flattened_erfcx(mapped: Any) -> Any:
    x = _MIDDLE * (1 + mapped) / (1 - mapped)
    return special.erfcx(x) * (1 + 2 * x)


def _erfcx_of_size(x: Tensor) -> Tensor:
    """erfcx(|x|)."""
    mapped = 1 - 2 * _MIDDLE / (abs(x) + _MIDDLE)
    return _fitted(_flattened_erfcx, 22 if x.itemsize == 8 else 10, mapped) / (1 + 2 * abs(x))


def _erfcx(x: Tensor) -> Tensor:
    return np.where(x < 0, 2 * np.exp(x * x) - _erfcx_of_size(x), _erfcx_of_size(x))


def _erfc(x: Tensor) -> Tensor:
    tail = _erfcx_of_size(x) * np.exp(-x * x)
    return np.where(x < 0, 2 - tail, tail)


def _flattened_erf(mapped: Any) -> Any:
    x = np.sqrt((mapped + 1) / 2)
    return special.erf(x) / x


def _erf(x: Tensor) -> Tensor:
    near_zero = x * _fitted(_flattened_erf, 11, 2 * x * x - 1)
    return np.where(abs(x) < 1, near_zero, 1 - _erfc(x))


def _log_ndtr(x: Tensor) -> Tensor:
    scaled, exponent = _erfcx_of_size(x * _ROOT_HALF) / 2, x * x / -2
    return np.where(x < 0, np.log(scaled) + exponent, np.log1p(-scaled * np.exp(exponent)))


def _logit(x: Tensor) -> Tensor:
    return np.where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * x - 1) / (1 - x)))


def _weighted(logarithm: Callable[[Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    return np.where((a == 0) & ~np.isnan(b), 0, a * logarithm(b))


def _rel_entr(a: Tensor, b: Tensor) -> Tensor:
    logarithm = np.where(abs(a - b) < b / 2, np.log1p((a - b) / b), np.log(a / abs(b)))
    inside = np.where((a == 0) & (b >= 0), 0, a * logarithm)
    return np.where(((a < 0) | (b < 0)) & ~np.isnan(a) & ~np.isnan(b), math.inf, inside)


def _kl_div(a: Tensor, b: Tensor) -> Tensor:
    on_edge = np.where((a == 0) & (b >= 0), b, math.inf)
    inside = (a > 0) & (b > 0) | np.isnan(a) | np.isnan(b)
    return np.where(inside, a * np.log(a / b) - a + b, on_edge)


def _huber(limit: Tensor, x: Tensor) -> Tensor:
    return np.where(limit < 0, math.inf, np.where(abs(x) <= limit, x * x / 2, limit * (abs(x) - limit / 2)))


def _stirling(size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A point far enough up for Stirling's series, the series there, and the factors of the steps up."""
    is_near, near = size < 12, np.minimum(size, 12)
    far = np.where(is_near, size + 12, size)
    series = functools.reduce(lambda total, term: total / (far * far) + term, _STIRLING) / far
    return far, series, np.where(is_near, math.prod(near + step for step in range(12)), 1)


def _gammaln_near_roots(x: Tensor) -> Tensor:
    """From 0.5 to 2.5, where Stirling's terms cancel: Taylor's series about 2, and one step down."""
    from scipy.special import zetac

    z = np.where(x < 1.5, x - 1, x - 2)
    terms = [1 - np.euler_gamma, *((-1) ** k * float(zetac(k)) / k for k in range(2, 28))]
    series = z * functools.reduce(lambda total, term: total * z + term, reversed(terms))
    return np.where(x < 1.5, series - np.log1p(z), series)


def _gammaln(x: Tensor) -> Tensor:
    x = x.astype(float)
    far, series, steps = _stirling(size := abs(x))
    logarithm = (far - 0.5) * (np.log(far) - 1) + (math.log(2 * math.pi) - 1) / 2 + series - np.log(steps)
    logarithm = np.where(abs(size - 1.5) <= 1, _gammaln_near_roots(size), logarithm)
    below = np.log(math.pi) - np.log(size) - np.log(abs(np.sin(math.pi * (x - np.rint(x))))) - logarithm
    below = np.where(x == np.rint(x), math.inf, below)
    return np.where(np.isinf(x), x, np.where(x < 0, below, logarithm))


def _gamma(x: Tensor) -> Tensor:
    """Not `exp(gammaln(x))`, which loses digits. The power is taken in halves, lest it overflow early."""
    x = x.astype(float)
    far, series, steps = _stirling(np.minimum(abs(x), 200))
    root = far ** (far / 2 - 0.25)
    above = root * np.exp(-far) * np.exp(series) * math.sqrt(2 * math.pi) / steps * root
    whole = np.rint(x)
    below = -math.pi / (x * above) / np.sin(math.pi * (x - whole)) * (1 - 2 * (whole % 2))
    return np.where(x == 0, 1 / x, np.where(x < 0, np.where(x == whole, math.nan, below), above))


SPELLED: dict[str, Callable[..., Tensor]] = {
    "log1p": _log1p,
    "expm1": lambda x: np.tanh(x / 2) * (np.exp(x) + 1),
    "log2": functools.partial(_logarithm, 2),
    "log10": functools.partial(_logarithm, 10),
    "logaddexp": functools.partial(_log_of_sum, 1),
    "logaddexp2": functools.partial(_log_of_sum, _LOG_2),
    "cbrt": _cbrt,
    "hypot": _hypot,
    "arctan2": _arctan2,
    "sinc": _sinc,
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(x * -_ROOT_HALF) / 2,
    "log_ndtr": _log_ndtr,
    "log_expit": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
    "logit": _logit,
    "xlogy": functools.partial(_weighted, np.log),
    "xlog1py": functools.partial(_weighted, np.log1p),
    "entr": lambda x: np.where(x < 0, -math.inf, -_weighted(np.log, x, x)),
    "rel_entr": _rel_entr,
    "kl_div": _kl_div,
    "huber": _huber,
    "gammaln": _gammaln,
    "gamma": _gamma,
}
# ONNX has these, but ONNX Runtime computes them only in float32.
IN_FLOAT64: dict[str, Callable[..., Tensor]] = {
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arctan": _arctan,
    "arcsin": lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "sinh": lambda x: np.tanh(x) * _cosh(x),
    "cosh": _cosh,
    "arcsinh": _arcsinh,
    "arccosh": _arccosh,
    "arctanh": lambda x: np.sign(x) * np.log1p(2 * abs(x) / (1 - abs(x))) / 2,
    "erf": _erf,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
}
