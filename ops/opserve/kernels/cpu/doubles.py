"""Elementary functions of float64 vectors, right to two or three units in the last place, and erfc to five.

Where 53 bits are too few on the way, a number is a pair: its rounded value, and what that lacks.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import cache, partial

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from opserve.kernels.cpu.elementary import (
    exact_fma,
    exact_product,
    exact_sum,
    on_bits,
    or_libm,
    polynomial,
    ratio_near_one,
    with_edges_of_log,
)
from opserve.kernels.cpu.staging import Doubles, Staged, at_least, at_most, fma, intrinsic, where

_ROUNDER = 1.5 * 2**52  # adding this leaves the nearest integer in the low bits
_MANTISSA_BITS, _BIAS = 52, 1023
_LN2_HIGH = round(math.log(2) * 2**32) / 2**32  # few enough bits that its product with an exponent is exact
_LN2_LOW = float(Decimal(2).ln() - Decimal(_LN2_HIGH))
_HALF_PI = math.pi / 2, math.cos(math.pi / 2), -1.4973849048591698e-33  # each is what those before it lack


def _pair(number: Decimal) -> tuple[float, float]:
    return float(number), float(number - Decimal(float(number)))


def _series(x: Staged, term: Callable[[int], float], low: float, high: float, count: int) -> Staged:
    """A power series between two bounds, with as few terms as Chebyshev's polynomials make of it."""
    whole = Polynomial([term(power) for power in range(30)]).convert([low, high], Chebyshev)
    first, *others = np.array(whole.truncate(count).convert(kind=Polynomial).coef, float)
    even, odd = (polynomial(x * x, others[start::2]) for start in (0, 1))  # neither waits for the other
    return fma(fma(odd, x, even), x, first)


def _power_of_two(exponent: Staged) -> Staged:
    return on_bits(exponent + (_ROUNDER + _BIAS), "shl", _MANTISSA_BITS)


def _nearest_whole(x: Staged, factor: float) -> Staged:
    return fma(x, factor, _ROUNDER) - _ROUNDER


def _expm1_near_zero(x: Staged) -> Staged:
    return fma(x * x, _series(x, lambda k: 1 / math.factorial(k + 2), -0.35, 0.35, 11), x)


def _reduced_exp(x: Staged, lack: Staged = None) -> tuple[Staged, Staged]:
    """`(n, p)` such that exp(x + lack) == 2**n * (1 + p)."""
    n = _nearest_whole(x, 1 / math.log(2))
    rest = fma(n, -_LN2_HIGH, x)
    return n, _expm1_near_zero(fma(n, -_LN2_LOW, rest) if lack is None else rest + fma(n, -_LN2_LOW, lack))


def _scaled(n: Staged, p: Staged) -> Staged:
    half = _nearest_whole(n, 0.5)  # in two factors, to reach infinity and the subnormals
    return fma(p, _power_of_two(half), _power_of_two(half)) * _power_of_two(n - half)


def exp(x: Doubles) -> Staged:
    return _scaled(*_reduced_exp(at_most(at_least(x, -746.0), 710.0)))


def exp2(x: Doubles) -> Staged:
    x = at_most(at_least(x, -1076.0), 1025.0)
    n = intrinsic("rint", x)
    return _scaled(n, _expm1_near_zero((x - n) * math.log(2)))


def _bounded_expm1(x: Staged) -> Staged:
    n, p = _reduced_exp(x)
    return fma(p, _power_of_two(n), _power_of_two(n) - 1)


def expm1(x: Doubles) -> Staged:
    return or_libm(x > 700, intrinsic("copysign", _bounded_expm1(at_least(x, -40.0)), x), "expm1", x)


def tanh(x: Doubles) -> Staged:
    grown = _bounded_expm1(2 * at_most(abs(x), 20.0))
    return intrinsic("copysign", grown / (grown + 2), x)


def _split(x: Staged) -> tuple[Staged, Staged]:
    """`(n, m)` such that x == 2**n * m, with m as near to 1 as can be."""
    is_tiny = x < 2.0**-1022
    normal = where(is_tiny, x * 2.0**60, x)
    offset = round((2 - math.sqrt(2)) * 2**_MANTISSA_BITS)  # carries into the exponent from the root of 2 on
    carried = on_bits(normal, "add", offset)
    biased = on_bits(on_bits(carried, "lshr", _MANTISSA_BITS), "or_", 0x433 << _MANTISSA_BITS) - 2.0**52
    fraction = on_bits(carried, "and_", 2**_MANTISSA_BITS - 1)
    mantissa = on_bits(fraction, "add", (_BIAS << _MANTISSA_BITS) - offset)
    return biased - where(is_tiny, x.of(_BIAS + 60), _BIAS), mantissa


def _log_near_one(x: Staged) -> tuple[Staged, Staged]:
    """As x - 1 and a correction. It is 2 * atanh(s), and 2 * s is (x - 1) * (1 - s)."""
    s = (x - 1) / (x + 1)
    return x - 1, s * fma(s * s, _series(s * s, lambda k: 2 / (2 * k + 3), 0, 0.0295, 8), 1 - x)


def _log(x: Staged, lack: Staged = 0) -> Staged:
    exponent, mantissa = _split(x)
    first, correction = _log_near_one(mantissa)
    return fma(exponent, _LN2_HIGH, first + (correction + fma(exponent, _LN2_LOW, lack)))


def log(x: Doubles) -> Staged:
    return with_edges_of_log(x, _log(x))


def log1p(x: Doubles) -> Staged:
    rounded = 1 + x
    return where(
        rounded.equals(1), x, with_edges_of_log(rounded, _log(rounded, (x - (rounded - 1)) / rounded))
    )


def log_to_base(base: int, x: Doubles) -> Staged:
    """It is rounded once, so that the base's powers give whole numbers."""
    exponent, mantissa = _split(x)
    first, correction = _log_near_one(mantissa)
    (high, low), factor = exact_sum(exponent * _LN2_HIGH, first), _pair(1 / Decimal(base).ln())
    low = fma(low + fma(exponent, _LN2_LOW, correction), factor[0], high * factor[1])
    return with_edges_of_log(x, exact_fma(high, factor[0], low))


def _precise_log(x: Staged) -> tuple[Staged, Staged]:
    """To 64 bits: the first two terms of 2 * atanh(s) are pairs."""
    exponent, mantissa = _split(x)
    s, s_lack = ratio_near_one(mantissa)
    square, square_lack = exact_product(s, s)
    cube, cube_lack = exact_product(s, square)
    two_thirds = _pair(Decimal(2) / 3)
    second, lack = exact_product(cube, two_thirds[0])
    lack = fma(fma(s, square_lack, cube_lack), two_thirds[0], fma(cube, two_thirds[1], lack))
    lack = fma(s_lack, polynomial(square, [2, 2, 2]), fma(exponent, _LN2_LOW, lack))
    lack = fma(cube * square, _series(square, lambda k: 2 / (2 * k + 5), 0, 0.0295, 8), lack)
    near_one, first_lack = exact_sum(s + s, second)
    total, second_lack = exact_sum(exponent * _LN2_HIGH, near_one)
    return exact_sum(total, first_lack + second_lack + lack)


def power(x: Doubles, y: Doubles) -> Staged:
    logarithm, lack = _precise_log(x)
    exponent, exponent_lack = exact_product(y, logarithm)
    n, p = _reduced_exp(exponent, fma(y, lack, exponent_lack))
    is_usual = (x > 0) & (x < math.inf) & (abs(exponent) < 700)
    return or_libm(~is_usual, fma(p, _power_of_two(n), _power_of_two(n)), "pow", x, y)


@cache
def _scaled_erfc_coefficients() -> list[float]:
    """Of erfc(x) * exp(x * x) * (1 + x / 4), which is smooth in (4 - x) / (4 + x)."""
    places = 0.1335 + 0.8665 * np.cos(np.linspace(0, math.pi, 600))
    grid = [Decimal(x) for x in (4 * (1 - places) / (1 + places)).tolist()]
    places = np.array([(4 - x) / (4 + x) for x in grid], float)
    wanted = np.array([Decimal(math.erfc(x)) * (x * x).exp() * (1 + x / 4) for x in grid], float)
    fit = Polynomial([0.0])
    for _ in range(3):  # each fits what the last has missed
        fit += Chebyshev.fit(places, wanted - fit(places), 23).convert(kind=Polynomial)
    return list(fit.coef)


def erfc(x: Doubles) -> Staged:
    size = at_most(abs(x), 27.3)
    square, lack = exact_product(size, size)
    scaled = polynomial((4 - size) / (4 + size), _scaled_erfc_coefficients()) / fma(size, 0.25, 1)
    tail = _scaled(*_reduced_exp(-square, -lack)) * scaled
    return where(x < 0, 2 - tail, tail)


def erf(x: Doubles) -> Staged:
    excess = _series(
        x * x, lambda k: (-1) ** k / math.factorial(k) / (k + 0.5) / math.sqrt(math.pi) - (k == 0), 0, 1, 13
    )
    return where(abs(x) < 1, fma(x, excess, x), intrinsic("copysign", 1 - erfc(at_most(abs(x), 6.0)), x))


def _is_odd(whole: Staged) -> Staged:
    return intrinsic("rint", whole * 0.5).differs(whole * 0.5)


def _wave(name: str, x: Doubles) -> Staged:
    """The sine, cosine or tangent. Quarter turns are taken off, by libm if they are many."""
    turns = _nearest_whole(x, 2 / math.pi)
    fine, fine_lack = exact_product(turns, -_HALF_PI[1])
    rest, lack = exact_sum(exact_fma(turns, -_HALF_PI[0], x), fine)
    lack = lack + fma(turns, -_HALF_PI[2], fine_lack)
    square = rest * rest
    odd = _series(square, lambda k: (-1) ** k / math.factorial(2 * k + 3), 0, 0.62, 7)
    even = _series(square, lambda k: (-1) ** k / math.factorial(2 * k + 4), 0, 0.62, 6)
    sine = rest + fma(-rest * square, odd, lack)
    cosine = 1 + fma(square, fma(square, even, -0.5), -rest * lack)
    turns = turns + 1 if name == "cos" else turns
    result = where(_is_odd(turns), cosine, sine)
    if name == "tan":
        result = result / where(_is_odd(turns), -sine, cosine)
    else:
        result = where(_is_odd(intrinsic("floor", turns * 0.5)), -result, result)
    return or_libm(abs(x) > 1e6, result if name == "cos" else where(x.equals(0), x, result), name, x)


sin, cos, tan = (partial(_wave, name) for name in ("sin", "cos", "tan"))


def arctan2(y: Doubles, x: Doubles) -> Staged:
    """The nearest multiple of an eighth of a turn, and the small angle that is left."""
    rise, run = abs(y), abs(x)
    short, long = at_most(rise, run), at_least(rise, run)
    is_diagonal = short > long * 0.5
    slope = where(is_diagonal, short - long, short) / where(is_diagonal, short + long, long)
    eighths = where(is_diagonal, x.of(1), 0)
    for is_mirrored, mirror in (rise > run, 2), (x < 0, 4):
        eighths, slope = where(is_mirrored, mirror - eighths, eighths), where(is_mirrored, -slope, slope)
    bend = _series(slope * slope, lambda k: (-1) ** (k + 1) / (2 * k + 3), 0, 0.25, 13)
    rest = slope + fma(slope * slope * slope, bend, eighths * (_HALF_PI[1] / 2))
    angle = intrinsic("copysign", fma(eighths, _HALF_PI[0] / 2, rest), y)
    return or_libm(~((rise + run < 1e300) & (long > 1e-300)), angle, "atan2", y, x)
