"""Derivatives whose textbook formulas overflow or cancel.

Each is one expression for all values, with no write in place, so that it can be differentiated again.
"""

import math
from typing import Any

import numpy as np

from opserve.base.arrays import Array, is_recorded, namespace, special
from opserve.operators.registry import registry

ROOT_PI = math.sqrt(math.pi)


def where(condition: Any, lhs: Any, rhs: Any) -> Array:
    return namespace(condition).where(condition, lhs, rhs)


def nonzero(x: Array) -> Array:
    return x + (x == 0)


def finite(x: Array) -> Array:
    """With the dtype's extremes for infinities, which then give 0 beside a factor that vanishes faster."""
    largest = float(np.finfo(x.dtype).max)
    return x if x.dtype.kind == "c" else np.minimum(np.maximum(x, -largest), largest)


def precise(x: Array) -> Array:
    return x.astype(np.promote_types(x.dtype, "float64"), copy=False)


def gap(lhs: Array, rhs: Array) -> Array:
    """The difference, which is 0 for equal infinities too."""
    return where(np.isinf(lhs) & (lhs == rhs), 0, lhs - rhs)


def ratio(lhs: Array, rhs: Array) -> Array:
    """The quotient, which is 0 for 0 / 0."""
    return lhs / (rhs + ((lhs == 0) & (rhs == 0)))


def log_ratio(lhs: Array, rhs: Array) -> Array:
    excess = (lhs - rhs) / rhs
    return where(abs(excess) < 0.5, np.log1p(excess), np.log(lhs) - np.log(rhs))


def shortfall(lhs: Array, rhs: Array) -> Array:
    """`1 - ratio(lhs, rhs)`."""
    return where((lhs == 0) & (rhs == 0), 1, (finite(rhs) - lhs) / finite(rhs))


def _series(x: Array, *coefficients: float) -> Array:
    """A polynomial, from its constant term up."""
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def bell(x: Array) -> Array:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def logistic(x: Array) -> Array:
    """Not from the output, which rounds to 1 long before the slope is 0."""
    small = np.exp(x * np.copysign(1, -x.real))  # abs would put a kink in it
    return small / np.square(1 + small)


def angle(x: Array, y: Array) -> Array:
    """`x / (x * x + y * y)`, and 0 at the origin."""
    length = nonzero(np.hypot(x, y))
    return finite(x) / length / length


def sinc(x: Array) -> Array:
    turn, within_period = math.pi * x, math.pi * (x - 2 * np.rint(x.real / 2))
    terms = ((-1) ** k * 2 * k / math.factorial(2 * k + 1) for k in range(1, 8))
    far = (np.cos(within_period) - np.sin(within_period) / turn) / x
    return where(abs(turn) < 0.5, math.pi * turn * _series(turn * turn, *terms), far)


def erfcx(x: Array) -> Array:
    x = precise(x)
    small = 0.5 / x / x
    far = -small * _series(small, 1, -3, 15, -105)
    return where(x.real > 100, far, ROOT_PI * x * special(x).erfcx(x) - 1) * (2 / ROOT_PI)


def i0e(x: Array) -> Array:
    size = abs(precise(x))
    far = -_series(1 / size, 1 / 2, 3 / 16, 45 / 256) / size / np.sqrt(2 * math.pi * size)
    return np.sign(x) * where(size > 1e4, far, special(x).i1e(size) - special(x).i0e(size))


def zeta(order: Any, x: Array) -> Array:
    """Hurwitz's. SciPy's own is no ufunc, so a trace wouldn't see it."""
    if not (is_recorded(order) or is_recorded(x)):
        return special(x).zeta(order, x)
    primitive: Any = registry.builtins["np::zeta"]
    return primitive(x, lhs=order) if type(order) is int else primitive(order, x)


def digamma(x: Array) -> Array:
    """By reflection below 0, where SciPy would take a step for each whole number on the way."""
    above = zeta(2, where(x < 0, 1 - x, x))
    return where(x < 0, np.square(math.pi / np.sin(math.pi * (x - np.rint(x)))) - above, above)


def betaln(mine: Array, other: Array) -> Array:
    """`digamma(mine) - digamma(mine + other)`, which for a short step is the slope at its middle."""
    mine, other, psi = precise(mine), precise(other), special(mine).digamma
    middle, to_pole = mine + other / 2, where(mine > 0, mine, abs(mine - np.rint(mine)))
    short = -other / middle / middle - other * digamma(middle + 1)
    return where(abs(other) < 1e-4 * to_pole, short, psi(mine) - psi(mine + other))


def gamma_density(a: Array, x: Array) -> Array:
    a, x, functions = precise(a), precise(x), special(x)
    return np.exp(functions.xlogy(a - 1, x) - x - functions.gammaln(a))


def beta_density(a: Array, b: Array, x: Array) -> Array:
    a, b, x, functions = precise(a), precise(b), precise(x), special(x)
    return np.exp(functions.xlogy(a - 1, x) + functions.xlog1py(b - 1, -x) - functions.betaln(a, b))


def student_density(df: Array, x: Array) -> Array:
    df, x = np.minimum(precise(df), 1e100), precise(x)
    return np.exp(-(df + 1) / 2 * np.log1p(x * x / df) - special(x).betaln(df / 2, 0.5)) / np.sqrt(df)


def bessel(name: str, order: Array, x: Array, sign: int) -> Array:
    """Half the sum or the difference of the neighbouring orders."""
    function = getattr(special(x), name)
    return (function(order - 1, x) + sign * function(order + 1, x)) / 2


def over_argument(first: Array, x: Array) -> Array:
    """A Bessel function of order 1 divided by x, which tends to a half at 0."""
    return where(x == 0, 0.5, first / nonzero(x))


def product_of_others(data: Array, axes: tuple[int, ...]) -> Array:
    """For each element, the product of those before it times that of those after it.

    Powers of two are set aside, so that every running product stays near 1.
    """
    xp, last = namespace(data), tuple(range(-len(axes), 0))
    moved = xp.moveaxis(precise(data), axes, last)
    kept = moved.shape[: data.ndim - len(axes)]
    rows = moved.reshape(*kept, math.prod(moved.shape[len(kept) :]))
    logs = np.log2(abs(rows))
    running = np.rint(where(np.isfinite(logs), logs, 0).cumsum(-1))
    powers = running - _delayed(running, 0)
    factors = _times_two_to(rows, -powers)
    others = _delayed(factors.cumprod(-1), 1) * _delayed(factors[..., ::-1].cumprod(-1), 1)[..., ::-1]
    return xp.moveaxis(_times_two_to(others, running[..., -1:] - powers).reshape(moved.shape), last, axes)


def _delayed(rows: Array, first: int) -> Array:
    xp = namespace(rows)
    return xp.concatenate([xp.full_like(rows[..., :1], first), rows[..., :-1]], -1)


def _times_two_to(x: Array, power: Array) -> Array:
    """In two steps, each of which float64 can hold."""
    power = power.clip(-2044, 2044)
    half = np.floor(power / 2)
    return x * np.exp2(half) * np.exp2(power - half)
