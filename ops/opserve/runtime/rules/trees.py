"""`np::trees`, whose nodes are packed once for all plans."""

import math

from opserve.kernels.cpu import trees as kernels
from opserve.kernels.cpu.views import View
from opserve.primitives.trees import forest_of
from opserve.program.form import Step
from opserve.runtime.loops import PRECISIONS
from opserve.runtime.lowering import Lowering


def trees(plan: Lowering, step: Step) -> bool:
    data, kwargs, forest = step.reads[0], step.call.kwargs, forest_of(**step.call.kwargs)
    (*leading, features), dtype = plan.shape(data), plan.dtype(data)
    if dtype not in PRECISIONS or len(forest.features) + len(forest.starts) > kernels.MOST_NODES:
        return False
    packed = plan.constants.derive((step.call.key, dtype), (), lambda: kernels.pack(forest, dtype))
    rows, size = plan.matrix(plan.view(data), features), kwargs["size"]
    target = View(plan.output(step.outputs[0], in_place=False).address, (math.prod(leading), size), (size, 1))
    plan.emit(kernels.walk(packed, forest.combine, rows, target, plan.threads))
    return True
