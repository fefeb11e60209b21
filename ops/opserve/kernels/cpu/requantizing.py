"""Shorter formulas for rounding to codes, which would otherwise take as long as a shallow layer's products.

What is about to be rounded may change in its last bits, as it does with the order of a sum. NaN, for which
there is no code, gets the lowest.
"""

import numpy as np

from opserve.expr.nodes import FLOAT, Apply, FloatImm, PrimExpr, fold

_RANGES = {"as_uint8": (0, 255), "as_int8": (-128, 127)}


def shortened_rounding(formula: PrimExpr) -> PrimExpr:
    return fold(formula, lambda leaf: leaf, _shortened)


def _applied(function: str, *operands: PrimExpr) -> PrimExpr:
    return Apply(function, operands, FLOAT)


def _shortened(function: str, *operands: PrimExpr) -> PrimExpr:
    match function, operands:
        case "rint", (
            Apply(
                function="min",
                operands=(Apply(function="max", operands=(x, FloatImm(value=low))), FloatImm(value=high)),
            ),
        ) if low <= high:
            return _applied("nearest", _fused(x, 1), FloatImm(np.rint(low)), FloatImm(np.rint(high)))
        case "+" | "-", (Apply(function="nearest") as code, FloatImm(value=0)):
            return code
        case "-", (Apply(function="+", operands=(code, FloatImm(value=added))), FloatImm(value=taken)):
            if added == taken and _bounds(operands[0]):
                return code
        case _, (x,) if function in _RANGES and (bounds := _bounds(x)):
            if _RANGES[function][0] <= bounds[0] and bounds[1] <= _RANGES[function][1]:
                return x
    return _applied(function, *operands)


def _bounds(x: PrimExpr) -> tuple[float, float] | None:
    """Of what is surely a small whole number."""
    match x:
        case Apply(function="nearest", operands=(_, FloatImm(value=low), FloatImm(value=high))):
            return (low, high) if max(-low, high) < 2**16 else None
        case Apply(function="+", operands=(code, FloatImm(value=zero))) if zero in range(-128, 256):
            return (bounds := _bounds(code)) and (bounds[0] + zero, bounds[1] + zero)
    return None


def _fused(x: PrimExpr, factor: float) -> PrimExpr:
    """`x * factor` in multiply-adds. The factor joins a scale or a bias, which is the same for all rows."""
    match x:
        case Apply(function="/", operands=(inner, FloatImm(value=divisor))) if (
            1e-30 < divisor < 1e30 and factor == 1
        ):
            return _fused(inner, 1 / divisor)
        case Apply(function="max", operands=(inner, FloatImm(value=0) as zero)):
            return _applied("max", _fused(inner, factor), zero)
        case Apply(function="*", operands=(left, right)):
            return _applied("*", left, _fused(right, factor))
        case Apply(function="+", operands=(left, right)):
            match _fused(left, factor), _fused(right, factor):
                case (Apply(function="*", operands=pair), other) | (
                    other,
                    Apply(function="*", operands=pair),
                ):
                    return _applied("fma", *pair, other)
                case terms:
                    return _applied("+", *terms)
        case FloatImm(value=number):
            return FloatImm(number * factor)
    return x if factor == 1 else _applied("*", x, FloatImm(factor))
