"""Evaluating a formula on arrays, and deriving its gradients."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from opserve.base.arrays import Array, DType, Namespace
from opserve.expr.algebra import substitute
from opserve.expr.functions import FUNCTIONS
from opserve.expr.nodes import Apply, FloatImm, PrimExpr, Var, fold, variables
from opserve.expr.parser import parse_formula

_OPERANDS = ("x", "y", "z")


def evaluate(
    formulas: Sequence[PrimExpr], values: Mapping[str, Array], xp: Namespace, dtype: DType
) -> list[Array]:
    """Each formula's value. Parts that the formulas share are computed once."""

    def cast(value: Any) -> Array:  # a stand-in, as in forward mode, can't be converted
        return value.astype(dtype, copy=False) if isinstance(value, xp.ndarray) else xp.asarray(value, dtype)

    def leaf(part: PrimExpr) -> Array:
        return cast(values[part.name] if isinstance(part, Var) else float(part))

    def combine(function: str, *operands: Array) -> Array:
        return cast(FUNCTIONS[function].compute(*operands))

    shared: dict[PrimExpr, Array] = {}
    return [fold(formula, leaf, combine, shared) for formula in formulas]


@cache
def _rule(text: str) -> PrimExpr:
    return parse_formula(text, (*_OPERANDS, "out", "grad"))


def gradients(formula: PrimExpr, wrt: Sequence[Var], grad: PrimExpr, output: PrimExpr) -> list[PrimExpr]:
    """For each of `wrt`, its share of `grad`. `output` stands for the formula's own value."""
    leaves_first: dict[PrimExpr, None] = {}
    fold(formula, lambda _: None, lambda *_: None, leaves_first)
    shares = {formula: grad}
    for part in reversed(leaves_first):
        if not isinstance(part, Apply) or part not in shares:
            continue
        names = dict(zip(_OPERANDS, part.operands, strict=False))
        names |= {"grad": shares[part], "out": output if part == formula else part}
        for operand, rule in zip(part.operands, FUNCTIONS[part.function].gradients, strict=True):
            if rule and not variables(operand).isdisjoint(wrt):
                share = _keeping_masks(_rule(rule), names)
                shares[operand] = shares[operand] + share if operand in shares else share
    return [shares.get(variable, FloatImm(0)) for variable in wrt]


def _is_masked(share: PrimExpr) -> bool:
    if not isinstance(share, Apply):
        return False
    return any(map(_is_masked, share.operands)) if share.function == "+" else share.function == "where"


def _keeping_masks(rule: PrimExpr, names: dict[str, PrimExpr]) -> PrimExpr:
    """Apply a rule inside any `where` that masks its gradient.

    In `where(x > 0, log(x), 0)`, the branch not taken must add 0 to the gradient, not 0 / 0.
    """

    def applied_to(grad: PrimExpr) -> PrimExpr:
        return _keeping_masks(rule, names | {"grad": grad})

    operands: tuple[PrimExpr, ...]
    match names["grad"]:
        case Apply(function="+", operands=(left, right)) if _is_masked(left) or _is_masked(right):
            return applied_to(left) + applied_to(right)
        case Apply(function="where", operands=(mask, FloatImm(value=0) as zero, taken)):
            operands = (mask, zero, applied_to(taken))
        case Apply(function="where", operands=(mask, taken, FloatImm(value=0) as zero)):
            operands = (mask, applied_to(taken), zero)
        case _:
            return substitute(rule, names)
    return Apply("where", operands, zero.dtype)
