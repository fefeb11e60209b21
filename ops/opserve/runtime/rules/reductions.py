"""NumPy's reductions, which compute the elementwise chain before them on their way."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64
from opserve.expr.nodes import FLOAT, Apply, FloatImm
from opserve.expr.sizes import usual
from opserve.kernels.cpu import sums
from opserve.kernels.cpu.elementwise import apply_formula
from opserve.kernels.cpu.reduction import reduce
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import View
from opserve.operators.shapes import normalize_axes
from opserve.program.form import Step
from opserve.runtime.loops import PRECISIONS, REDUCTIONS, is_real
from opserve.runtime.lowering import Lowering
from opserve.runtime.planner import BOOL, parse
from opserve.runtime.rules.spellings import layer_norm, softmax

_ROWS_AT_ONCE, _MOST_ROUNDS = 8, 512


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
    if axes == (len(shape) - 1,):
        operands = _across_pairs(plan, operands, shape)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    target = plan.output(output, plan.order_for(output, ())).reshaped(kept)
    assert target is not None  # axes of size 1 never need a copy
    kind: Any = REDUCTIONS[step.op]
    count = math.prod(shape[axis] for axis in axes) if step.op == "np::mean" else 1
    plan.emit(reduce(kind, formula, operands, shape, target, plan.threads, precision, count))
    return True


def _across_pairs(plan: Lowering, operands: dict[str, View], shape: Sequence[int]) -> dict[str, View]:
    """Short rows that each meet many others, as for distances, are transposed, so that a lane has a pair."""
    others, rows, length = (1, 1, *usual(shape))[-3:]
    moving = {name: x for name, x in operands.items() if x.shape[-2:] == tuple(shape[-2:])}
    is_shared = all(x.shape[-3:-2] in ((), (1,)) for x in moving.values())
    if length > 4 * LANES or min(others, rows) < 2 * LANES or not is_shared:
        return operands
    return operands | {name: plan.dense(x, _turned(len(x.shape))) for name, x in moving.items()}


def _turned(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def running_sum(plan: Lowering, step: Step) -> bool:
    if plan.dtype(step.reads[0]) not in PRECISIONS:
        return False
    source, output = plan.view(step.reads[0]), step.outputs[0]
    target, axis = plan.output(output, in_place=False), step.call.kwargs["axis"] % len(source.shape)
    length = source.shape[axis]
    if usual(source.strides[axis]) < 0:  # as in its own gradient, where the result is turned back again
        target = plan.views[output] = target.sliced(axis, length - 1, length, -1)
    box = (math.prod(source.shape[:axis]), length, -1)
    rows = source.reshaped(box)
    rows = rows if rows and rows.has_adjacent(2) else plan.dense(source).reshaped(box)
    plan.emit(sums.running_sums(rows, target.reshaped(box), plan.threads))  # type: ignore[arg-type]
    return True


def overlap_add(plan: Lowering, step: Step) -> bool:
    """A few rows at a time are computed, each shifted by one place, and summed. No more is ever stored."""
    data, output = step.reads[0], step.outputs[0]
    shape, dtype = plan.shape(data), plan.dtype(data)
    if dtype not in PRECISIONS:
        return False
    axis = step.call.kwargs["axis"] % (len(shape) - 1)
    short, long = sorted((axis, axis + 1), key=usual(shape).__getitem__)
    if type(shape[short]) is not int:
        return False
    order = [short, *range(axis), long, *range(axis + 2, len(shape))]
    formula, operands = plan.loop_of(data, dtype)
    sources = {name: view.broadcast(shape).transposed(*order) for name, view in operands.items()}
    at_once = min(shape[short], max(_ROWS_AT_ONCE, shape[short] // _MOST_ROUNDS))
    span = shape[long] + at_once - 1
    rows = View.empty((at_once, *shape[:axis], span, *shape[axis + 2 :]), None, dtype)
    part, total = View.empty((1, *rows.shape[1:]), None, dtype), plan.output(output, in_place=False)
    for view in rows, total:
        plan.copy(View.of(np.zeros((), dtype)), view)
    shifted = replace(rows, strides=(rows.strides[0] + rows.strides[axis + 1], *rows.strides[1:]))
    for first in range(0, shape[short], at_once):
        count = min(at_once, shape[short] - first)
        some = {name: view.sliced(0, first, count) for name, view in sources.items()}
        room = shifted.sliced(0, 0, count).sliced(axis + 1, 0, shape[long])
        plan.emit(apply_formula(formula, some, room, plan.threads, dtype))
        filled = rows.sliced(0, 0, count)
        plan.emit(reduce("sum", parse("x", ("x",)), {"x": filled}, filled.shape, part, plan.threads, dtype))
        target = total.sliced(axis, first, length := shape[long] + count - 1)
        term = View(part.address, part.shape[1:], part.strides[1:]).sliced(axis, 0, length)
        plan.emit(
            apply_formula(parse("x + y", ("x", "y")), {"x": target, "y": term}, target, plan.threads, dtype)
        )
    return True
