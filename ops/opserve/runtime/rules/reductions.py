"""NumPy's reductions, which compute the elementwise chain before them on their way."""

import math
from typing import Any

from opserve.base.arrays import FLOAT32, FLOAT64
from opserve.expr.nodes import FLOAT, Apply, FloatImm
from opserve.kernels.cpu import sums
from opserve.kernels.cpu.reduction import reduce
from opserve.operators.shapes import normalize_axes
from opserve.program.form import Step
from opserve.runtime.loops import PRECISIONS, REDUCTIONS, is_real
from opserve.runtime.lowering import Lowering
from opserve.runtime.planner import BOOL
from opserve.runtime.rules.spellings import layer_norm, softmax


def reduction(plan: Lowering, step: Step) -> bool:
    data, output = step.reads[0], step.outputs[0]
    shape, dtype, result = plan.shape(data), plan.dtype(data), plan.dtype(output)
    if not is_real(dtype) or not (result in (*PRECISIONS, BOOL) or dtype == BOOL):
        return False
    if (step.op == "np::max" and softmax(plan, step)) or (step.op == "np::mean" and layer_norm(plan, step)):
        return True
    precision = (
        FLOAT32 if dtype == FLOAT32 or (dtype == BOOL and plan.precision(data) != FLOAT64) else FLOAT64
    )
    formula, operands = plan.loop_of(data, precision)
    if result == BOOL != dtype:
        formula = Apply("!=", (formula, FloatImm(0)), FLOAT)
    axes = normalize_axes(step.call.kwargs["axis"], len(shape))
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    target = plan.output(output, plan.order_for(output, ())).reshaped(kept)
    assert target is not None  # axes of size 1 never need a copy
    kind: Any = REDUCTIONS[step.op]
    count = math.prod(shape[axis] for axis in axes) if step.op == "np::mean" else 1
    plan.emit(reduce(kind, formula, operands, shape, target, plan.threads, precision, count))
    return True


def running_sum(plan: Lowering, step: Step) -> bool:
    if plan.dtype(step.reads[0]) not in PRECISIONS:
        return False
    source, output = plan.view(step.reads[0]), step.outputs[0]
    target, axis = plan.output(output, in_place=False), step.call.kwargs["axis"] % len(source.shape)
    length = source.shape[axis]
    if source.strides[axis] < 0:  # as in its own gradient, where the result is turned back again
        target = plan.views[output] = target.sliced(axis, length - 1, length, -1)
    box = (math.prod(source.shape[:axis]), length, -1)
    rows = source.reshaped(box)
    rows = rows if rows and rows.has_adjacent(2) else plan.dense(source).reshaped(box)
    plan.emit(sums.running_sums(rows, target.reshaped(box), plan.threads))  # type: ignore[arg-type]
    return True
