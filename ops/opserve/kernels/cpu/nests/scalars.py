"""Elementwise functions that take one element at a time: SciPy's special ones, and powers of integers."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from opserve.base.arrays import FLOAT64
from opserve.kernels.cpu.control import repeat_while
from opserve.kernels.cpu.nests.arrays import Array
from opserve.kernels.cpu.nests.elements import Variable, elementwise
from opserve.kernels.cpu.nests.numbers import INT64, Number, constant, where
from opserve.kernels.cpu.nests.routines import SPECIAL_PREFIX, special_capsule
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.nests.steps import rule_for
from opserve.kernels.cpu.staging import F64, I32, Cell, building
from opserve.primitives.ufuncs import SPECIAL
from opserve.program.form import Step


def special(scope: Scope, step: Step, *inputs: Array) -> Array:
    def function(*operands: Number) -> Number:
        values, builder = [*(x.ir for x in operands), I32(0)], building.get()
        kind = ir.FunctionType(F64, [x.type for x in values])
        address = scope.frame.routine(SPECIAL_PREFIX + step.op.removeprefix("np::"))
        return Number(builder.call(builder.inttoptr(address.ir, kind.as_pointer()), values), FLOAT64)

    return elementwise(scope, step, *inputs, computing=(function, [FLOAT64] * _operand_count(step)))


def whole_power(scope: Scope, step: Step, *inputs: Array) -> Array:
    """By squaring."""

    def function(base: Number, exponent: Number) -> Any:
        scope.frame.check((exponent >= 0).as_condition(), "integers can't have negative powers")
        result, square, bits = Variable(INT64, 1), Variable(INT64, 1), Cell(exponent.as_int())
        result.set(constant(1, INT64))
        square.set(base)
        for _ in repeat_while(lambda: bits.value > 0):
            result.set(result.get() * where(Number((bits.value % 2).ir, INT64).differs(0), square.get(), 1))
            square.set(square.get() * square.get())
            bits.value //= 2
        return result.get()

    return elementwise(scope, step, *inputs, computing=(function, [INT64] * 2))


def _operand_count(step: Step) -> int:
    return len(step.call.own.row.operands)  # type: ignore[attr-defined]


def scalar_rule(step: Step) -> Callable[..., Array] | None:
    name = step.op.removeprefix("np::")
    if name == "power" and not rule_for(step) and step.specs[0].dtype == INT64:
        return whole_power
    if name in SPECIAL and not rule_for(step) and step.specs[0].dtype.kind == "f":
        return special if special_capsule(name, _operand_count(step)) else None
    return None
