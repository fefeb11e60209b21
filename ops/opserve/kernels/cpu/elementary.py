"""Elementary functions of float32 vectors, as polynomials that are right to a few units in the last place."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from opserve.kernels.cpu.control import when
from opserve.kernels.cpu.staging import (
    INTS,
    Cell,
    Condition,
    Doubles,
    Integers,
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
_PI_HIGH = float(np.float32(math.pi))
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)  # the sine is what float64 lacks of pi
_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in a float's low bits
_MANTISSA_BITS, _BIAS = 23, 127
_ERF_END = 3.84  # from where it rounds to 1

exact_fma = partial(intrinsic, "fma")  # also where the processor has none


def exact_product(x: Staged, y: Staged) -> tuple[Staged, Staged]:
    """As a pair: the rounded value, and what that lacks."""
    return x * y, exact_fma(x, y, -(x * y))


def exact_sum(larger: Staged, smaller: Staged) -> tuple[Staged, Staged]:
    total = larger + smaller
    return total, (larger - total) + smaller


def ratio_near_one(x: Staged) -> tuple[Staged, Staged]:
    """(x - 1) / (x + 1) as a pair."""
    below, below_lack = x + 1, x - ((x + 1) - 1)
    ratio = (x - 1) * (inverse := 1 / below)
    return ratio, fma(-ratio, below_lack, exact_fma(-ratio, below, x - 1)) * inverse


def polynomial(x: Vector, coefficients: Sequence[float]) -> Staged:
    """Coefficients go from the constant upwards."""
    return reduce(
        lambda total, next_lower: fma(total, x, next_lower), coefficients[-2::-1], x.of(coefficients[-1])
    )


def on_bits(x: Vector, instruction: str, operand: int) -> Vector:
    builder, words = building.get(), Integers.TYPE if type(x) is Doubles else INTS
    bits = getattr(builder, instruction)(builder.bitcast(x.ir, words), words([operand] * LANES))
    return type(x)(builder.bitcast(bits, x.TYPE))


def _power_of_two(exponent: Staged) -> Vector:
    return on_bits(exponent + (_ROUNDER + _BIAS), "shl", _MANTISSA_BITS)


def _reduced_exp(x: Vector) -> tuple[Staged, Staged]:
    """`(n, p)` such that exp(x) == 2**n * (1 + p)."""
    n = fma(x, 1 / math.log(2), _ROUNDER) - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return n, _expm1_near_zero(r)


def _expm1_coefficients() -> list[float]:
    """Of expm1(x) / x, for x within half of log(2)."""
    grid = math.log(2) / 2 * np.cos(np.linspace(0, math.pi, 100))
    return [1, *np.polynomial.polynomial.polyfit(grid, (np.expm1(grid) / grid - 1) / grid, 4)]


def _expm1_near_zero(x: Vector) -> Staged:
    return x * polynomial(x, _expm1_coefficients())


def _scaled(p: Staged, n: Staged) -> Staged:
    """2**n * (1 + p)."""
    half = fma(n, 0.5, _ROUNDER) - _ROUNDER  # in two factors, to reach infinity and the subnormals
    scale = _power_of_two(half)
    return fma(p, scale, scale) * _power_of_two(n - half)


def exp(x: Vector) -> Staged:
    n, p = _reduced_exp(at_most(at_least(x, -105.0), 89.0))
    return _scaled(p, n)


def _normal_exp(x: Vector) -> Staged:
    """A quicker exp(x), for x from -88 to 89. It is 0 below -87.7, and infinite above 88.4."""
    biased = fma(x, 1 / math.log(2), _ROUNDER + _BIAS)
    n = biased - (_ROUNDER + _BIAS)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return polynomial(r, [1, *_expm1_coefficients()]) * on_bits(biased, "shl", _MANTISSA_BITS)


def weight_of(logit: Vector) -> Staged:
    """exp(x) for x up to 0, as softmax needs it."""
    return _normal_exp(at_least(logit, -88.0))


def exact_weight_of(logit: Vector) -> Staged:
    """The same down to the subnormals, as NumPy has it. What is masked doesn't underflow, which is slow."""
    is_nothing = logit < -104.0
    return where(is_nothing, 0, exp(where(is_nothing, 0, logit)))


def sigmoid(x: Vector) -> Staged:
    return 1 / (1 + _normal_exp(at_most(at_least(-x, -80.0), 89.0)))


def _bounded_expm1(x: Vector) -> Vector:
    """exp(x) - 1 for x from -80 to 80, accurate near 0 too."""
    n, p = _reduced_exp(x)
    scale = _power_of_two(n)
    return fma(p, scale, scale - 1)


def tanh(x: Vector) -> Staged:
    grown = _bounded_expm1(2 * at_most(abs(x), 10.0))
    return intrinsic("copysign", grown / (grown + 2), x)


def erf(x: Vector) -> Staged:
    """A quotient of polynomials, found by least squares that are weighted again for each denominator."""
    grid = _ERF_END * np.sin(np.linspace(1e-3, math.pi / 2, 600))
    wanted = np.array([math.erf(point) / point for point in grid])
    powers, below = np.vander(grid**2, 6, increasing=True), np.eye(6)[0]
    for _ in range(8):
        weights = 1 / (wanted * (powers @ below))
        terms = np.hstack([powers, -wanted[:, None] * powers[:, 1:]]) * weights[:, None]
        fit = np.linalg.lstsq(terms / abs(terms).max(0), wanted * weights)[0] / abs(terms).max(0)
        above, below = fit[:6], np.array([1, *fit[6:]])
    quotient = x * polynomial(x * x, list(above)) / polynomial(x * x, list(below))
    return where(abs(x) > _ERF_END, intrinsic("copysign", 1, x), at_most(at_least(quotient, -1.0), 1.0))


def _split(x: Vector) -> tuple[Staged, Staged]:
    """`(n, m)` such that x == 2**n * m, with m as near to 1 as can be."""
    tiny = x < 2.0**-126
    normal = where(tiny, x * 2.0**30, x)
    biased = on_bits(on_bits(normal, "lshr", _MANTISSA_BITS), "or_", 0x4B000000) - 2.0**23
    mantissa = on_bits(on_bits(normal, "and_", 2**_MANTISSA_BITS - 1), "or_", _BIAS << _MANTISSA_BITS)
    high = mantissa > math.sqrt(2)
    exponent = where(high, biased + 1, biased) - where(tiny, Vector.of(_BIAS + 30), _BIAS)
    return exponent, where(high, mantissa * 0.5, mantissa)


def _log_near_one(x: Vector) -> Staged:
    s = (x - 1) / (x + 1)  # log(x) == 2 * atanh(s)
    return s * polynomial(s * s, [2 / odd for odd in range(1, 10, 2)])


def with_edges_of_log(x: Vector, result: Vector) -> Staged:
    return where(x < 0, math.nan, where(x.equals(0), -math.inf, where(x < math.inf, result, x)))


def log(x: Vector) -> Staged:
    exponent, mantissa = _split(x)
    return with_edges_of_log(x, fma(exponent, _LN2_HIGH, fma(exponent, _LN2_LOW, _log_near_one(mantissa))))


def _precise_log2(x: Vector) -> tuple[Staged, Staged]:
    """As two terms, of which the second is at most a hundredth of the first."""
    (exponent, mantissa), factor = _split(x), 2 / math.log(2)
    s, s_lack = ratio_near_one(mantissa)
    first, lack = exact_product(s, x.of(factor))
    series = [factor - float(np.float32(factor)), *(factor / odd for odd in range(3, 12, 2))]
    total, total_lack = exact_sum(exponent, first)
    lack = fma(s_lack, fma(s * s, factor, factor), lack + total_lack)
    return total, fma(s, polynomial(s * s, series), lack)


def log_to_base(base: float, x: Vector) -> Staged:
    """The exponent's share is exact, so that the base's powers give whole numbers."""
    (exponent, mantissa), share = _split(x), math.log(2, base)
    high = round(share * 2**16) / 2**16
    rest = fma(_log_near_one(mantissa), 1 / math.log(base), exponent * (share - high))
    return with_edges_of_log(x, fma(exponent, high, rest))


def exp2(x: Vector) -> Staged:
    x = at_most(at_least(x, -152.0), 129.0)
    n = intrinsic("rint", x)
    return _scaled(_expm1_near_zero((x - n) * math.log(2)), n)


def power(x: Vector, y: Vector) -> Staged:
    logarithm, lack = exact_sum(*_precise_log2(x))
    exponent, exponent_lack = exact_product(y, logarithm)
    n = intrinsic("rint", exponent)
    p = _expm1_near_zero(((exponent - n) + fma(y, lack, exponent_lack)) * math.log(2))
    is_usual = (x > 0) & (x < math.inf) & (abs(exponent) < 125)
    return or_libm(~is_usual, fma(p, _power_of_two(n), _power_of_two(n)), "pow", x, y)


def or_libm(is_unusual: Condition, usual: Vector, name: str, *operands: Vector) -> Staged:
    result = Cell(usual)
    with when(is_unusual.in_any_lane()):
        result.value = where(is_unusual, per_lane(name)(*operands), usual)
    return result.value


def log1p(x: Vector) -> Staged:
    """The factor makes up for what rounding 1 + x has lost."""
    rounded = 1 + x
    corrected = log(rounded) * (x / (rounded - 1))
    return where(rounded.equals(1) | x.equals(math.inf), x, corrected)


def expm1(x: Vector) -> Staged:
    return where(x > 80, exp(x), intrinsic("copysign", _bounded_expm1(at_least(x, -80.0)), x))


def _wave(name: str, quarter_turns: int, x: Vector) -> Staged:
    """sin(x + quarter_turns * pi / 2). Half turns are taken off in float64, or by libm if they are many."""
    turns = intrinsic("rint", fma(x, 1 / math.pi, quarter_turns / 2))
    taken = (turns - quarter_turns / 2).to(Doubles)
    rest = fma(taken, -_PI_LOW, fma(taken, -_PI_HIGH, x.to(Doubles))).to(Vector)
    series = polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]) * rest
    is_odd = intrinsic("rint", turns * 0.5).differs(turns * 0.5)
    result = where(x.equals(0), x if quarter_turns == 0 else x.of(1), where(is_odd, -series, series))
    return or_libm(abs(x) > 1e5, result, name, x)


sin, cos = partial(_wave, "sin", 0), partial(_wave, "cos", 1)


def arctan2(y: Vector, x: Vector) -> Staged:
    grid = np.linspace(1e-3, 1, 500)
    fit = np.polynomial.polynomial.polyfit(grid**2, (np.arctan(grid) / grid - 1) / grid**2, 7, w=grid**2)
    rise, run = abs(y), abs(x)
    slope = where(rise.equals(run), where(run > 0, x.of(1), 0), minimum(rise, run) / maximum(rise, run))
    angle = slope * polynomial(slope * slope, [1, *fit])
    angle = where(rise > run, math.pi / 2 - angle, angle)
    return intrinsic("copysign", where(intrinsic("copysign", 1, x) < 0, math.pi - angle, angle), y)


def _scaled_erfc(x: Vector) -> Staged:
    """erfc(x) * exp(x * x) for x from 0 to 11, which is smooth in 1 / (1 + x / 2)."""
    grid = np.linspace(0, 11, 2000)
    places = 1 / (1 + grid / 2)
    wanted = np.array([math.erfc(point) * math.exp(point * point) for point in grid]) / places
    fit = np.polynomial.polynomial.polyfit(places - 0.5, wanted, 10, w=1 / wanted)
    place = 1 / fma(x, 0.5, 1)
    return place * polynomial(place - 0.5, list(fit))


def erfc(x: Vector, scale: float = 1) -> Staged:
    """erfc(x * sqrt(scale)), accurate far out too. `scale` is a power of two."""
    size = at_most(abs(x), 11 / math.sqrt(scale))
    high = on_bits(size, "and_", 0x7FFFF000)  # whose square is exact
    excess = (high - size) * (high + size) * scale
    bell = exp(high * high * -scale) * polynomial(excess, [1, 1, 1 / 2, 1 / 6, 1 / 24])
    tail = bell * _scaled_erfc(size * math.sqrt(scale))
    return where(x < 0, 2 - tail, tail)


def maximum(x: Vector, y: Vector) -> Staged:
    """As NumPy's: a NaN on either side wins."""
    return where(y.differs(y), y, at_least(x, y))


def minimum(x: Vector, y: Vector) -> Staged:
    return where(y.differs(y), y, at_most(x, y))


def integer_power(x: Vector, exponent: int) -> Staged:
    result = reduce(operator.mul, [x] * abs(exponent))
    return result if exponent > 0 else 1 / result


def per_lane(name: str) -> Callable[..., Vector]:
    def function(*operands: Vector) -> Staged:
        lanes = zip(*(operand.lanes() for operand in operands), strict=True)
        suffix, element = "f" * (type(operands[0]) is Vector), operands[0].TYPE.element
        return Vector.from_lanes(call(name + suffix, element, *scalars) for scalars in lanes)

    return function
