"""Layers that have a kernel, recognised where an exporter or a NumPy function has spelled them out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opserve.expr.nodes import Apply, FloatImm, Var
from opserve.kernels.cpu import rows
from opserve.kernels.cpu.target import LANES
from opserve.operators.shapes import normalize_axes
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules.sequences import over_rows


def _axis_of(plan: Lowering, step: Step) -> int | None:
    """The one axis that a reduction takes, if it keeps it."""
    axes = normalize_axes(step.call.kwargs["axis"], len(plan.shape(step.reads[0])))
    return axes[0] if len(axes) == 1 and step.call.kwargs["keepdims"] and plan.suits_kernels(step) else None


def _only(plan: Lowering, step: Step | None, op: str, reads: list[Symbol] | None = None) -> Step | None:
    """The one step that reads this one's output, if it is that operator, and on those values."""
    following = plan.only_consumer(step.outputs[0]) if step else None
    return following if following and following.op == op and reads in (None, following.reads) else None


def softmax_steps(plan: Lowering, largest: Step) -> tuple[int, list[Any]] | None:
    """The axis and the steps of `e = exp(x - x.max(axis)); e / e.sum(axis)`, from its first."""
    axis = _axis_of(plan, largest) if largest.op == "np::max" else None
    shifted = _only(plan, largest, "np::subtract", largest.reads + largest.outputs)
    weights = _only(plan, shifted, "np::exp")
    readers = plan.all_readers(weights.outputs[0]) if weights else []
    if axis is None or not weights or [step.op for step in readers] != ["np::sum", "np::divide"]:
        return None
    total, divided = readers
    is_divided = _only(plan, total, "np::divide", weights.outputs + total.outputs) is divided
    return (
        (axis, [largest, shifted, weights, *readers])
        if is_divided and _axis_of(plan, total) == axis
        else None
    )


def softmax(plan: Lowering, largest: Step) -> bool:
    if not (found := softmax_steps(plan, largest)):
        return False
    (axis, steps), x = found, largest.reads[0]
    if plan.shape(x)[axis] < 2 * LANES or not plan.view(x).has_adjacent(axis):
        return False
    plan.absorbed.update(steps)
    plan.views[steps[-1].outputs[0]] = over_rows(plan, rows.softmax, plan.view(x), axis)
    return True


def _is_square(plan: Lowering, step: Step) -> bool:
    formula = plan.formula(step) if plan.suits_kernels(step) else None
    match formula and formula.tree:
        case (
            Apply(function="**", operands=(Var(), FloatImm(value=2)))
            | Apply(function="*", operands=(Var(), Var()))
        ):
            return formula is not None and len(set(formula.operands.values())) == 1
    return False


def _added_number(plan: Lowering, step: Step | None) -> float | None:
    formula = step and plan.formula(step)
    match formula and formula.tree:
        case Apply(operands=(Var(), FloatImm(value=number)) | (FloatImm(value=number), Var())):
            return number
    return None


def _with_vector(plan: Lowering, step: Step, op: str, trailing: Sequence[int]) -> tuple[Step, Symbol] | None:
    """The step that alone takes this one's output, and the vector along the normalized axis that it has."""
    following, output = _only(plan, step, op), step.outputs[0]
    others = [x for x in following.reads if x is not output] if following else []
    if not following or len(others) != 1 or not plan.is_ready(others[0]):
        return None
    shape = plan.shape(others[0])
    is_vector = shape[-len(trailing) :] == trailing and set(shape[: -len(trailing)]) <= {1}
    return (following, others[0]) if is_vector and len(shape) <= len(plan.shape(output)) else None


def layer_norm(plan: Lowering, mean: Step) -> bool:
    """`c = x - x.mean(axis); c / sqrt((c ** 2).mean(axis) + eps) * gain + shift`."""
    x, axis = mean.reads[0], _axis_of(plan, mean)
    centred = _only(plan, mean, "np::subtract", [x, *mean.outputs])
    readers = list(dict.fromkeys(plan.all_readers(centred.outputs[0]))) if centred else []
    if axis is None or not centred or len(readers) != 2 or not _is_square(plan, readers[0]):
        return False
    variance = _only(plan, readers[0], "np::mean")
    steadied = _only(plan, variance, "np::add")
    spread, eps = _only(plan, steadied, "np::sqrt"), _added_number(plan, steadied)
    divided = spread and _only(plan, spread, "np::divide", centred.outputs + spread.outputs)
    if not (variance and divided) or eps is None or _axis_of(plan, variance) != axis:
        return False
    if plan.shape(divided.outputs[0]) != plan.shape(x):  # a constant of one element may add axes
        return False
    trailing = (plan.shape(x)[axis], *[1] * (len(plan.shape(x)) - 1 - axis))
    scaled = _with_vector(plan, divided, "np::multiply", trailing)
    shifted = scaled and _with_vector(plan, scaled[0], "np::add", trailing)
    if not (scaled and shifted) or trailing[0] < LANES or not plan.view(x).has_adjacent(axis):
        return False
    steps: list[Any] = [centred, *readers, variance, steadied, spread, scaled[0], shifted[0]]
    plan.absorbed.update(steps)
    gamma, beta = (plan.dense(plan.view(vector)) for _, vector in (scaled, shifted))
    kernel = partial(rows.layer_norm, gamma=gamma, beta=beta, eps=eps)
    plan.views[shifted[0].outputs[0]] = over_rows(plan, kernel, plan.view(x), axis)
    return True
