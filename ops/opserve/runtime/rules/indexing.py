"""`np::gather`, whose indices are checked before its kernel runs."""

import math
from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec
from opserve.kernels.cpu.gather import gather as gather_rows
from opserve.operators.call import Context
from opserve.primitives.positions import checked
from opserve.program.form import Step
from opserve.program.routines import Routine
from opserve.runtime.lowering import Lowering


class _CheckIndices(Routine):
    """Has no outputs. It is a step of its own, since a kernel can't raise."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__("check indices", len(sizes), [], [])
        self.sizes = sizes

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        for index, size in zip(inputs, self.sizes, strict=True):
            # Unsigned, a negative index is a large one, so one pass clears the usual case.
            if index.view(f"u{index.itemsize}").max() >= min(size, 2 ** (8 * index.itemsize - 1)):
                checked(np.array([index.min(), index.max()]), -size, size - 1, "indices")
        return []


def gather(plan: Lowering, step: Step) -> bool:
    (data, *indices), output, first = step.reads, step.outputs[0], step.call.kwargs["axis"]
    shape, end = plan.shape(data), first + len(indices)
    if any(plan.dtype(index).kind not in "iu" for index in indices):
        return False
    if plan.is_from_reference(data) and data not in plan.constants:
        return False
    check = Step(_CheckIndices(shape[first:end]), indices, [], step.origin)
    if all(index in plan.constants for index in indices):
        try:
            check.run([plan.constants[index] for index in indices], Context(None, np))
        except InvalidInput:
            return False  # the reference says so, when its turn comes
    else:
        plan.leave_to_reference(check)
    common = np.broadcast_shapes(*map(plan.shape, indices))
    places = [plan.dense(plan.view(index).broadcast(common)) for index in indices]
    source, target = plan.view(data).as_words(), plan.output(output, in_place=False).as_words()
    outer, length = math.prod(shape[:first]), math.prod(source.shape[end:])
    box = (outer, *shape[first:end], length)
    rows, taken = (
        source.reshaped(box) or plan.dense(source).reshaped(box),
        target.reshaped((outer, -1, length)),
    )
    assert rows is not None and taken is not None
    plan.emit(gather_rows(rows, places, taken, plan.threads))
    return True
