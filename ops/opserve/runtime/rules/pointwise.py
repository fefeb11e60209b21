"""Elementwise operators, fused into chains that each run as one loop."""

from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr, variables
from opserve.kernels.cpu.elementwise import apply_formula, count_from
from opserve.kernels.cpu.views import View
from opserve.program.form import Step
from opserve.runtime.lowering import Lowering
from opserve.runtime.planner import parse

_MOST_TERMS = 8


def compute(plan: Lowering, text: str, target: View, **operands: View | float) -> None:
    formula = parse(text, tuple(operands))
    used = {variable.name for variable in variables(formula)}

    def as_view(operand: Any) -> View:
        if isinstance(operand, PrimExpr):
            return plan.number(operand)
        return operand if isinstance(operand, View) else View.of(np.array(operand, "float32"))

    views = {name: as_view(operand) for name, operand in operands.items() if name in used}
    plan.emit(apply_formula(formula, views, target, plan.threads))


def elementwise(plan: Lowering, step: Step) -> bool:
    chain, output = plan.chain(step), step.outputs[0]
    if chain is None:
        return False
    plan.defer(output, chain)
    return True


def sizes(plan: Lowering, step: Step) -> bool:
    values, target = step.call.kwargs["values"], plan.output(step.outputs[0], in_place=False)
    plan.emit(count_from(size, target.sliced(0, at, 1)) for at, size in enumerate(values))
    return True


def arange(plan: Lowering, step: Step) -> bool:
    plan.emit(count_from(0, plan.output(step.outputs[0], in_place=False)))
    return True


def short_sum(plan: Lowering, step: Step) -> bool:
    """A sum over one short axis, as a formula of its slices."""
    axes, shape = step.call.kwargs["axis"], plan.shape(step.inputs[0])
    if (
        not axes
        or len(axes) > 1
        or step.call.kwargs["exclude"]
        or len(shape) < 2
        or shape[axes[0]] not in range(_MOST_TERMS + 1)
    ):
        return False
    source, axis = plan.view(step.inputs[0]), axes[0] % len(shape)
    terms = {f"x{index}": source.sliced(axis, index, 1) for index in range(shape[axis])}
    total = View.empty(terms["x0"].shape, source.order)
    compute(plan, " + ".join(terms), total, **terms)
    result = total.reshaped(plan.shape(step.outputs[0]))
    assert result is not None
    plan.views[step.outputs[0]] = result
    return True
