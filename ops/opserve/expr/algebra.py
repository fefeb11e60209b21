"""Building expressions: operands are checked and the result is simplified as it is made."""

import numbers
import operator
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput
from opserve.expr import integer
from opserve.expr.functions import FUNCTIONS
from opserve.expr.nodes import BOOL, FLOAT, Apply, FloatImm, IntImm, Operand, PrimExpr, Var, fold, variables

_INTEGER_FUNCTIONS = frozenset({"+", "-", "*", "//", "%", "neg", "min", "max"})
_HUGE = 2**62  # as the bounds that stand for "to the end" are, with which a difference may not fit
_COMPARE = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


_literal = lru_cache(maxsize=4096)(IntImm)


def as_expr(value: Operand) -> PrimExpr:
    if isinstance(value, PrimExpr):
        return value
    if type(value) is int or isinstance(value, numbers.Integral):
        return _literal(int(value))
    if isinstance(value, numbers.Real):
        return FloatImm(float(value))
    raise TypeError(f"an expression can't be combined with a {type(value).__name__}")


def is_integer(expr: PrimExpr) -> bool:
    return "int" in expr.dtype


def apply(function: str, *values: Operand) -> PrimExpr:
    """`function` of the values. Integers stay integers where the function allows; the rest is floating."""
    operands = tuple(map(as_expr, values))
    if all(map(is_integer, operands)):
        if function in _INTEGER_FUNCTIONS:
            return integer.simplify(function, *operands)
        if function in _COMPARE:
            if sum(isinstance(x, IntImm) and abs(x.value) >= _HUGE for x in operands) == 1 and any(
                map(variables, operands)
            ):
                return Apply(function, operands, BOOL)
            difference = operands[0] - operands[1]
            if isinstance(difference, IntImm):
                return IntImm(_COMPARE[function](difference.value, 0))
            return Apply(function, operands, BOOL)
    if function not in FUNCTIONS:
        raise InvalidInput(f"{function} takes integers only")
    return _floating(function, tuple(FloatImm(x.value) if isinstance(x, IntImm) else x for x in operands))


def _floating(function: str, operands: tuple[PrimExpr, ...]) -> PrimExpr:
    """Only rewrites that keep NaN and infinity as they are: `x * 0` stays."""
    constants = [np.float64(operand.value) for operand in operands if isinstance(operand, FloatImm)]
    if len(constants) == len(operands):
        with np.errstate(all="ignore"):
            return FloatImm(float(FUNCTIONS[function](*constants)))
    pattern: Any = (function, *operands)
    match pattern:
        case ("*" | "/" | "**", kept, FloatImm(value=1)) | ("*", FloatImm(value=1), kept):
            return as_expr(kept)
        case ("+" | "-", kept, FloatImm(value=0)) | ("+", FloatImm(value=0), kept):
            return as_expr(kept)
        case "*", FloatImm(value=-1), negated:
            return _floating("neg", (negated,))
        case "neg", Apply(function="neg", operands=(kept,)):
            return as_expr(kept)
        case "where", FloatImm(value=condition), yes, no:
            return as_expr(yes if condition else no)
        case "**", _, FloatImm(value=0):
            return FloatImm(1)
    return Apply(function, operands, FLOAT)


def substitute(expr: PrimExpr, values: Mapping[str, Operand]) -> PrimExpr:
    """The expression with names replaced, and simplified again."""

    def leaf(part: PrimExpr) -> PrimExpr:
        return as_expr(values.get(part.name, part)) if isinstance(part, Var) else part

    return fold(expr, leaf, apply)
