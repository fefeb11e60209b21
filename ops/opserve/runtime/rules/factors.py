"""Factorizations whose vectors nothing reads. LAPACK is twice as quick without them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.operators.call import Context
from opserve.program.form import Step
from opserve.program.routines import Routine
from opserve.runtime.lowering import Lowering

# The place of the one output, and how to get that alone.
WITHOUT_VECTORS: dict[str, tuple[int, Callable[..., Any]]] = {
    "np::svd": (1, lambda data, full_matrices: np.linalg.svdvals(data)),
    "np::eigh": (0, lambda data, upper: np.linalg.eigvalsh(data, "U" if upper else "L")),
    "np::eig": (0, lambda data: np.linalg.eigvals(data).astype(np.result_type(data.dtype, 1j))),
    "np::qr": (1, lambda data, complete: np.linalg.qr(data, "r")),
}


class _Values(Routine):
    def __init__(self, whole: Step, place: int) -> None:
        super().__init__(f"{whole.op} without vectors", 1, [whole.specs[place]], [whole.call])
        self.whole = whole.call

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        return [self.whole.guard(lambda: WITHOUT_VECTORS[self.whole.op][1](*inputs, **self.whole.kwargs))]


def without_vectors(plan: Lowering, step: Step) -> bool:
    place = WITHOUT_VECTORS[step.op][0]
    if [*filter(plan.is_used, step.outputs)] != [step.outputs[place]] or step.call.kwargs.get("complete"):
        return False
    plan.leave_to_reference(Step(_Values(step, place), step.inputs, [step.outputs[place]], step.origin))
    return True
