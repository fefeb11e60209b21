"""All that a loop can compute. Functions are polynomials, which leave unusual arguments to libm."""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from opserve.expr.nodes import COMPARISONS, Apply, PrimExpr, parts
from opserve.kernels.cpu import doubles, elementary
from opserve.kernels.cpu.conversion import WRAPPED, wrapped
from opserve.kernels.cpu.elementary import maximum, minimum, or_libm, per_lane
from opserve.kernels.cpu.formats import bfloat16_bits
from opserve.kernels.cpu.staging import Doubles, Staged, Vector, at_least, at_most, fma, intrinsic, where
from opserve.kernels.formulas import is_unrolled


def _logaddexp(x: Vector, y: Vector) -> Staged:
    exponential, logarithm = (vector_function(name, type(x)) for name in ("exp", "log1p"))
    return where(x.equals(y), x + math.log(2), maximum(x, y) + logarithm(exponential(-abs(x - y))))


def _hypot(x: Vector, y: Vector) -> Staged:
    wide_x, wide_y = x.to(Doubles), y.to(Doubles)
    length = intrinsic("sqrt", wide_x * wide_x + wide_y * wide_y).to(Vector)
    return where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, length)


def _other_side(x: Vector) -> Staged:
    """Of a right triangle whose hypotenuse is 1."""
    return intrinsic("sqrt", (1 - x) * (1 + x))


def _flag(comparison: Callable[[Staged, Staged], Staged]) -> Callable[..., Vector]:
    return lambda x, y: where(comparison(x, y), x.of(1), 0)


def _angle(y: Vector, x: Vector) -> Staged:
    return vector_function("arctan2", type(x))(y, x)


def _sinh(x: Vector) -> Staged:
    grown = vector_function("expm1", type(x))(abs(x))
    result = intrinsic("copysign", 0.5 * (grown + grown / (grown + 1)), x)
    return or_libm(grown.equals(math.inf), result, "sinh", x)


def _cosh(x: Vector) -> Staged:
    grown = vector_function("exp", type(x))(abs(x))
    return or_libm(grown.equals(math.inf), 0.5 * (grown + 1 / grown), "cosh", x)


_POLYNOMIALS = ("exp", "exp2", "expm1", "log", "log1p", "erf", "erfc", "sin", "cos", "tanh", "arctan2")
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
# Those that formulas lack have the names of NumPy's ufuncs.
VECTOR_FUNCTIONS: dict[str, Callable[..., Staged]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": doubles.power,
    "neg": operator.neg,
    "==": _flag(lambda x, y: x.equals(y)),
    "!=": _flag(lambda x, y: x.differs(y)),
    "<": _flag(operator.lt),
    "<=": _flag(operator.le),
    ">": _flag(operator.gt),
    ">=": _flag(operator.ge),
    "where": lambda condition, yes, no: where(condition.differs(0), yes, no),
    "min": minimum,
    "max": maximum,
    "abs": abs,
    "sigmoid": lambda x: 1 / (1 + vector_function("exp", type(x))(-x)),
    "ndtr": lambda x: 0.5 * doubles.erfc(x * -math.sqrt(0.5)),
    "fmax": lambda x, y: where(x.differs(x), y, at_least(x, y)),
    "fmin": lambda x, y: where(x.differs(x), y, at_most(x, y)),
    "isinf": lambda x: where(abs(x).equals(math.inf), x.of(1), 0),
    "isfinite": lambda x: where(abs(x) < math.inf, x.of(1), 0),
    "logaddexp": _logaddexp,
    "times": lambda x, y: where(x.equals(0) | y.equals(0), x.of(0), x * y),
    "atan": lambda x: _angle(x, x.of(1)),
    "asin": lambda x: _angle(x, _other_side(x)),
    "acos": lambda x: _angle(_other_side(x), x),
    "sinh": _sinh,
    "cosh": _cosh,
    "log2": partial(doubles.log_to_base, 2),
    "log10": partial(doubles.log_to_base, 10),
    **{name: getattr(doubles, name) for name in (*_POLYNOMIALS, "tan")},
    **{name: partial(intrinsic, name) for name in ("sqrt", "copysign", *_ROUNDINGS)},
    "hypot": per_lane("hypot"),
}
_IN_SINGLE_PRECISION: dict[str, Callable[..., Staged]] = {
    **{name: getattr(elementary, name) for name in _POLYNOMIALS},
    "**": elementary.power,
    "sigmoid": elementary.sigmoid,
    **{f"as_{name}": partial(wrapped, np.dtype(name)) for name in WRAPPED},
    "log2": partial(elementary.log_to_base, 2),
    "log10": partial(elementary.log_to_base, 10),
    "ndtr": lambda x: 0.5 * elementary.erfc(-x, 0.5),
    "tan": lambda x: elementary.sin(x) / elementary.cos(x),
    "hypot": _hypot,
    "bfloat16_bits": bfloat16_bits,
    "fma": fma,
    "nearest": lambda x, low, high: intrinsic("rint", at_most(where(x > low, x, low), high)),
}
# Many instructions, each of which waits for the last, and no branch.
LONG_CHAINS = frozenset({"sigmoid", "exp", "exp2", "expm1", "log", "log1p", "erf", "tanh"})


def vector_function(name: str, kind: type[Vector]) -> Callable[..., Staged]:
    return (_IN_SINGLE_PRECISION if kind is Vector else {}).get(name) or VECTOR_FUNCTIONS[name]


_COSTS = {
    **dict.fromkeys(("+", "-", "*", "neg", "abs", "copysign", *COMPARISONS, *_ROUNDINGS), 1),
    **dict.fromkeys(("where", "min", "max", "times", "fmin", "fmax", "isinf", "isfinite"), 2),
    **dict.fromkeys(("/", "sqrt"), 5),
}


@lru_cache(maxsize=4096)
def cost_of(formula: PrimExpr, is_single: bool) -> int:
    """About how many instructions a vector takes. Equal parts are computed once."""

    def own(part: Apply) -> int:
        if part.function == "**" and is_unrolled(part.operands[1]):
            return 2 if float(part.operands[1]) > 0 else 7
        return _COSTS.get(part.function, 20 if is_single and part.function in LONG_CHAINS else 100)

    return sum(own(part) for part in parts(formula) if isinstance(part, Apply))
