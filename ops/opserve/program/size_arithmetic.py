"""The arithmetic that exporters spell sizes with, on numbers and expressions. What raises is unknown.

A comparison that depends on the names is an expression too, whose value is 0 or 1.
"""

import functools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from opserve.base.arrays import DType
from opserve.expr.algebra import is_integer
from opserve.expr.nodes import FloatImm, PrimExpr, fold
from opserve.expr.sizes import is_given
from opserve.operators.shapes import Hole, least, maximum, minimum
from opserve.operators.solver import has_holes, plain

_LARGEST_EXACT_DENOMINATOR = 1 << 12
_LARGEST_EXPONENT = 8


def _has_names(*numbers: Any) -> bool:
    return any(isinstance(number, PrimExpr) for number in numbers)


def _require_sizes(*numbers: Any) -> None:
    """A hole may stand for an element of the data, which can be negative or NaN."""
    if any(isinstance(number, PrimExpr) and has_holes(number) for number in numbers):
        raise ArithmeticError("it depends on the data")


def _ratio(number: Any) -> tuple[Any, Any]:
    """A floating expression as the quotient of two integer ones."""

    def leaf(part: Any) -> tuple[Any, Any]:
        if isinstance(part, FloatImm):
            return Fraction(part.value).as_integer_ratio()
        return plain(part), 1

    def combine(function: str, left: Any, right: Any = (0, 1)) -> tuple[Any, Any]:
        (a, b), (c, d) = left, right
        on_whole = {"//": operator.floordiv, "%": operator.mod, "min": minimum, "max": maximum}
        if b == d == 1 and function in on_whole:
            return on_whole[function](a, c), 1
        return {
            "+": (a * d + c * b, b * d),
            "-": (a * d - c * b, b * d),
            "*": (a * c, b * d),
            "/": (a * d, b * c),
            "neg": (-a, b),
        }.get(function) or (Hole(fillable=False), 1)

    numerator, denominator = (number, 1) if is_integer(number) else fold(number, leaf, combine)
    if isinstance(denominator, int) and abs(denominator) > _LARGEST_EXACT_DENOMINATOR:
        raise ArithmeticError("with such a factor, rounding in floating point decides")
    return numerator, denominator


def _is_rounded(number: Any) -> bool:
    """Whether it has a quotient in it that floating point can't hold exactly."""
    denominator = _ratio(number)[1] if _has_names(number) else 1
    return not isinstance(denominator, int) or denominator.bit_count() > 1


def _unless_rounded(function: Callable[..., Any], allowed: int = 0) -> Callable[..., Any]:
    """One quotient has the same floor, rounded or not. But `31 / n * n` may be just under 31."""

    def checked(*numbers: Any) -> Any:
        if sum(map(_is_rounded, numbers)) > allowed:
            raise ArithmeticError("rounding in floating point decides")
        return function(*numbers)

    return checked


def _floor(number: Any) -> Any:
    return operator.floordiv(*_ratio(number)) if _has_names(number) else math.floor(number)


def _ceil(number: Any) -> Any:
    return -_floor(-number)


def _at_least(left: Any, right: Any) -> Any:
    if not _has_names(left, right):
        return int(left >= right)
    excess = _floor(left - right)
    _require_sizes(left, right, excess)
    if is_given(excess):
        return int(bool(excess >= 0))
    if least(excess) >= 0 or least(-excess) >= 1:
        return int(least(excess) >= 0)
    return minimum(maximum(excess + 1, 0), 1)


def _equal(left: Any, right: Any) -> Any:
    if is_given(left) and is_given(right):
        return int(left == right)
    return plain(_at_least(left, right) * _at_least(right, left))


def _truth(number: Any) -> Any:
    is_truth = _has_names(number) and is_integer(number) and min(least(number), least(1 - number)) >= 0
    return number if is_truth else 1 - _equal(number, 0)


def _where(condition: Any, left: Any, right: Any) -> Any:
    if not is_given(condition) and left == right:
        return left
    chosen = plain(_truth(condition))
    return right + chosen * (left - right) if _has_names(chosen) else left if chosen else right


def _truncated(number: Any) -> Any:
    return _where(_at_least(number, 0), _floor(number), _ceil(number))


def _magnitude(number: Any) -> Any:
    return _where(_at_least(number, 0), number, -number)


def _fmod(left: Any, right: Any) -> Any:
    return _where(_at_least(left, 0), left % _magnitude(right), left % -_magnitude(right))


def _both(left: Any, right: Any) -> Any:
    return 0 if 0 in (left, right) else _truth(left) * _truth(right)


def _either(left: Any, right: Any) -> Any:
    return 1 if 1 in (left, right) else 1 - _both(1 - _truth(left), 1 - _truth(right))


def _extreme(on_sizes: Callable[..., Any], on_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*pair: Any) -> Any:
        _require_sizes(*pair)
        return (on_sizes if _has_names(*pair) else on_numbers)(*pair)

    return extreme


def _power(base: Any, exponent: Any) -> Any:
    if exponent not in range(_LARGEST_EXPONENT + 1):
        raise ArithmeticError("it isn't a short product")
    return functools.reduce(operator.mul, [base] * int(exponent), 1)


def cast_size(number: Any, dtype: DType) -> Any:
    if not _has_names(number):
        return dtype.type(number).item()
    if dtype.kind == "b":
        return _truth(number)
    if dtype.itemsize < 4 and not (is_integer(number) and min(least(number), least(127 - number)) >= 0):
        raise ArithmeticError("it may be rounded, or wrap around")
    return number if dtype.kind == "f" or is_integer(number) else _truncated(number)


ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": _unless_rounded(operator.add, allowed=1),
    "subtract": _unless_rounded(operator.sub, allowed=1),
    "multiply": _unless_rounded(operator.mul),
    "divide": _unless_rounded(operator.truediv),
    "reciprocal": _unless_rounded(lambda number: 1 / number),
    "floor_divide": _unless_rounded(operator.floordiv),
    "remainder": _unless_rounded(operator.mod),
    "fmod": _unless_rounded(_fmod),
    "power": _unless_rounded(_power),
    "square": _unless_rounded(lambda number: number * number),
    "negative": operator.neg,
    "positive": lambda number: number,
    "absolute": _magnitude,
    "sign": lambda number: _at_least(number, 0) - _at_least(0, number),
    "maximum": _extreme(maximum, max),
    "minimum": _extreme(minimum, min),
    "floor": _floor,
    "ceil": _ceil,
    "equal": _equal,
    "not_equal": lambda left, right: 1 - _equal(left, right),
    "greater_equal": _at_least,
    "less_equal": lambda left, right: _at_least(right, left),
    "less": lambda left, right: 1 - _at_least(left, right),
    "greater": lambda left, right: 1 - _at_least(right, left),
    "logical_not": lambda number: 1 - _truth(number),
    "logical_and": _both,
    "logical_or": _either,
    "logical_xor": lambda left, right: 1 - _equal(_truth(left), _truth(right)),
    "where": _where,
}
