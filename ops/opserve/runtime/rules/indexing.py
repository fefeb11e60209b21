"""`np::gather` and `np::scatter`, whose indices are checked before their kernels run. And searching."""

import math
from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, Array
from opserve.base.specs import Spec
from opserve.expr.nodes import FLOAT, Var
from opserve.expr.sizes import filled, has_names, usual
from opserve.kernels.cpu import gather as kernels
from opserve.kernels.cpu import searching
from opserve.kernels.cpu.elementwise import apply_formula
from opserve.kernels.cpu.views import View
from opserve.operators.call import Context
from opserve.primitives.positions import checked
from opserve.program.form import Step, Symbol
from opserve.program.routines import Routine
from opserve.runtime.loops import PRECISIONS
from opserve.runtime.lowering import Lowering, common_shape

_MOST_TERMS = 1024  # that are added up in float32; more might all go to one element, and drift
_WORTH_A_COPY = 4096  # elements taken, for which the kernel gains more than bringing it the data costs
_X = Var("x", FLOAT)


class _CheckIndices(Routine):
    """Has no outputs. It is a step of its own, since a kernel can't raise."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__("check indices", len(sizes), [], [])
        self.sizes = tuple(sizes)

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        for index, size in zip(inputs, filled(self.sizes, context.sizes), strict=True):
            # Unsigned, a negative index is a large one, so one pass clears the usual case.
            if index.view(f"u{index.itemsize}").max() >= min(size, 2 ** (8 * index.itemsize - 1)):
                checked(np.array([index.min(), index.max()]), -size, size - 1, "indices")
        return []


def _checked(plan: Lowering, step: Step, indices: Sequence[Symbol]) -> list[View] | None:
    """The indices, as one shape and without gaps. None leaves the step, and its error, to the reference."""
    if any(plan.dtype(index).kind not in "iu" for index in indices):
        return None
    sizes = plan.shape(step.reads[0])[step.call.kwargs["axis"] :][: len(indices)]
    check = Step(_CheckIndices(sizes), indices, [], step.origin)
    if not all(index in plan.constants for index in indices):
        if (key := (*indices, *sizes)) not in plan.checked:
            plan.checked.add(key)
            plan.leave_to_reference(check)
    elif not all(map(_are_within, (plan.constants[index] for index in indices), sizes)):
        return None
    common = common_shape(*map(plan.shape, indices))
    return [plan.dense(plan.view(index).broadcast(common)) for index in indices]


def _are_within(index: Array, size: int) -> bool:
    return bool(-size <= int(index.min()) and int(index.max()) < size)


def _boxed(plan: Lowering, view: View, first: int, *middle: int) -> View:
    """With one axis for those before `first`, and one for those after the middle ones."""
    box = (math.prod(view.shape[:first]), *middle, -1)
    return view.reshaped(box) or plan.dense(view).reshaped(box)  # type: ignore[return-value]


def gather(plan: Lowering, step: Step) -> bool:
    (data, *indices), output, first = step.reads, step.outputs[0], step.call.kwargs["axis"]
    taken, whole = (math.prod(usual(plan.shape(x))) for x in (output, data))
    if plan.is_from_reference(data) and taken < max(whole // 8, _WORTH_A_COPY):
        return False
    if not (places := _checked(plan, step, indices)):
        return False
    source, target = plan.view(data).as_words(), plan.output(output, in_place=False).as_words()
    table = _boxed(plan, source, first, *source.shape[first : first + len(indices)])
    plan.emit(kernels.gather(table, places, _boxed(plan, target, first, places[0].size), plan.threads))
    return True


def scatter(plan: Lowering, step: Step) -> bool:
    """In place if the data is dead."""
    (data, updates, *indices), output, first = step.reads, step.outputs[0], step.call.kwargs["axis"]
    adds, dtype, end = step.call.kwargs["combine"] == "add", plan.dtype(data), first + len(indices)
    if not (dtype in (*PRECISIONS, "int64") if adds else step.call.kwargs["combine"] == "set"):
        return False
    if not (places := _checked(plan, step, indices)):
        return False
    shape = plan.shape(data)
    rows = plan.view(updates).broadcast((*shape[:first], *places[0].shape, *shape[end:]))
    is_one_number = plan.shape(updates) == () == shape[end:]  # as in counting
    rows = rows if is_one_number else plan.dense(rows)
    source, terms = plan.view(data), places[0].size
    is_widened = adds and dtype == FLOAT32 and (has_names(terms) or terms > _MOST_TERMS)
    target = View.empty(shape, None, FLOAT64 if is_widened else dtype)
    is_apart = all(x.address.owner is not source.address.owner for x in (rows, *places))
    if not is_widened and source.strides == target.strides and is_apart and plan.can_overwrite(source):
        target = source
    elif is_widened:
        plan.emit(apply_formula(_X, {"x": source}, target, plan.threads))
    else:
        plan.copy(source, target)
    table, rows = (target, rows) if adds else (target.as_words(), rows.as_words())
    table, rows = _boxed(plan, table, first, *shape[first:end]), _boxed(plan, rows, first, places[0].size)
    plan.emit(kernels.scatter(table, places, rows, adds, is_one_number))
    if is_widened:
        plan.emit(apply_formula(_X, {"x": target}, plan.output(output), plan.threads))
    else:
        plan.views[output] = target
    return True


def search(plan: Lowering, step: Step) -> bool:
    if plan.dtype(step.reads[0]) not in (*PRECISIONS, "int32", "int64"):
        return False
    table, values = (plan.dense(plan.view(x)) for x in step.reads)
    target, is_right = plan.output(step.outputs[0], in_place=False), step.call.kwargs["side"] == "right"
    plan.emit(searching.search(table, values, target, is_right, plan.threads))
    return True
