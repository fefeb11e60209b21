"""Preparing a formula for a compiler."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeGuard

from opserve.base.arrays import FLOAT32, Array
from opserve.expr.nodes import FLOAT, Apply, FloatImm, PrimExpr, Var, fold, size
from opserve.operators.call import Call
from opserve.operators.formula import FormulaOperator, as_formula

MAX_PARTS = 400  # a longer formula would take too long to compile
_MAX_UNROLLED_POWER = 8


def compilable_formula(call: Call, inputs: Sequence[Array]) -> PrimExpr | None:
    """The formula of a formula operator's call, if it is one that kernels take."""
    if not isinstance(call.operator, FormulaOperator) or call.expect(inputs)[0].dtype != FLOAT32:
        return None
    formula = as_formula(call)
    return formula if formula is not None and size(formula) <= MAX_PARTS else None


def is_unrolled(power: PrimExpr) -> TypeGuard[FloatImm]:
    """Whether raising to this power is a few products."""
    return (
        isinstance(power, FloatImm)
        and power.value.is_integer()
        and 0 < abs(power.value) <= _MAX_UNROLLED_POWER
    )


@lru_cache(maxsize=1024)
def generalized(formula: PrimExpr, names: tuple[str, ...]) -> tuple[PrimExpr, tuple[float, ...]]:
    """The formula over v0, v1 and so on: its names, then its constants, which come with it.

    So formulas that differ only in numbers share their code, and no name of a user's reaches a compiler.
    Only small whole exponents stay as they are.
    """
    constants: list[float] = []

    def named(part: PrimExpr) -> PrimExpr:
        if isinstance(part, FloatImm):
            constants.append(part.value)
            return Var(f"v{len(names) + len(constants) - 1}", FLOAT)
        return part

    def combine(function: str, *operands: PrimExpr) -> PrimExpr:
        if function == "**" and is_unrolled(operands[1]):
            return Apply(function, (named(operands[0]), operands[1]), FLOAT)
        return Apply(function, tuple(map(named, operands)), FLOAT)

    def leaf(part: PrimExpr) -> PrimExpr:
        return Var(f"v{names.index(part.name)}", FLOAT) if isinstance(part, Var) else part

    return named(fold(formula, leaf, combine)), tuple(constants)
