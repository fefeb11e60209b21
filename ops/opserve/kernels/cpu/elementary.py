"""The functions of formulas, on vectors. The common ones are polynomials; the rest call libm per lane."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from opserve.kernels.cpu.staging import (
    F32,
    FLOATS,
    INTS,
    Staged,
    Vector,
    at_least,
    at_most,
    building,
    call,
    fma,
    intrinsic,
    where,
)
from opserve.kernels.cpu.target import LANES

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits
_MANTISSA_BITS, _BIAS = 23, 127


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Staged:
    """Coefficients go from the constant upwards."""
    return reduce(
        lambda total, next_lower: fma(total, x, next_lower), coefficients[-2::-1], Vector.of(coefficients[-1])
    )


def _on_bits(x: Vector, instruction: str, operand: int) -> Vector:
    builder = building.get()
    bits = getattr(builder, instruction)(builder.bitcast(x.ir, INTS), INTS([operand] * LANES))
    return Vector(builder.bitcast(bits, FLOATS))


def _power_of_two(exponent: Staged) -> Vector:
    return _on_bits(exponent + (_ROUNDER + _BIAS), "shl", _MANTISSA_BITS)


def _reduced_exp(x: Vector) -> tuple[Staged, Staged]:
    """`(n, p)` such that exp(x) == 2**n * (1 + p)."""
    n = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return n, r * _polynomial(r, [1 / math.factorial(power) for power in range(1, 8)])


def exp(x: Vector) -> Staged:
    n, p = _reduced_exp(at_most(at_least(x, -105.0), 89.0))
    half = fma(n, 0.5, _ROUNDER) - _ROUNDER  # in two factors, to reach infinity and the subnormals
    scale = _power_of_two(half)
    return fma(p, scale, scale) * _power_of_two(n - half)


def _bounded_expm1(x: Vector) -> Vector:
    """exp(x) - 1 for x from -80 to 80, accurate near 0 too."""
    n, p = _reduced_exp(x)
    scale = _power_of_two(n)
    return fma(p, scale, scale - 1)


def tanh(x: Vector) -> Staged:
    grown = _bounded_expm1(2 * at_most(abs(x), 10.0))
    return intrinsic("copysign", grown / (grown + 2), x)


def sigmoid(x: Vector) -> Staged:
    return 1 / (1 + exp(-x))


def erf(x: Vector) -> Staged:
    """1 - exp(-x * p(x)), where the smooth p is fitted most closely where erf is most sensitive to it."""
    grid = np.linspace(1e-4, 4, 400)
    tails = np.array([math.erfc(point) for point in grid])
    fit = np.polynomial.polynomial.polyfit(
        grid, -np.log(tails) / grid, 8, w=tails * grid / (1 - tails) + 1e-6
    )
    size = at_most(abs(x), 4.0)
    return intrinsic("copysign", _bounded_expm1(-size * _polynomial(size, list(fit))), x)


def log(x: Vector) -> Staged:
    tiny = x < 2.0**-126
    normal = where(tiny, x * 2.0**30, x)
    biased = _on_bits(_on_bits(normal, "lshr", _MANTISSA_BITS), "or_", 0x4B000000) - 2.0**23
    mantissa = _on_bits(_on_bits(normal, "and_", 2**_MANTISSA_BITS - 1), "or_", _BIAS << _MANTISSA_BITS)
    high = mantissa > math.sqrt(2)
    mantissa = where(high, mantissa * 0.5, mantissa)
    exponent = where(high, biased + 1, biased) - where(tiny, Vector.of(_BIAS + 30), _BIAS)
    s = (mantissa - 1) / (mantissa + 1)  # log(m) == 2 * atanh(s)
    series = s * _polynomial(s * s, [2 / odd for odd in range(1, 11, 2)])
    result = fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, series))
    result = where(x < math.inf, result, x)
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, result))


def maximum(x: Vector, y: Vector) -> Staged:
    """As NumPy's: a NaN on either side wins."""
    return where(y.differs(y), y, at_least(x, y))


def minimum(x: Vector, y: Vector) -> Staged:
    return where(y.differs(y), y, at_most(x, y))


def integer_power(x: Vector, exponent: int) -> Staged:
    result = reduce(operator.mul, [x] * abs(exponent))
    return result if exponent > 0 else 1 / result


def _per_lane(name: str) -> Callable[..., Vector]:
    def function(*operands: Vector) -> Vector:
        lanes = zip(*(operand.lanes() for operand in operands), strict=True)
        return Vector.from_lanes(call(f"{name}f", F32, *scalars) for scalars in lanes)

    return function


def _flag(comparison: Callable[[Staged, Staged], Staged]) -> Callable[..., Vector]:
    return lambda x, y: where(comparison(x, y), Vector.of(1), 0)


_FROM_LIBM = ("expm1", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh")
VECTOR_FUNCTIONS: dict[str, Callable[..., Staged]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": _per_lane("pow"),
    "neg": operator.neg,
    "==": _flag(Vector.equals),
    "!=": _flag(Vector.differs),
    "<": _flag(operator.lt),
    "<=": _flag(operator.le),
    ">": _flag(operator.gt),
    ">=": _flag(operator.ge),
    "where": lambda condition, yes, no: where(condition.differs(0), yes, no),
    "min": minimum,
    "max": maximum,
    "abs": abs,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "exp": exp,
    "log": log,
    "sigmoid": sigmoid,
    "erf": erf,
    "tanh": tanh,
    **{name: _per_lane(name) for name in _FROM_LIBM},
}
