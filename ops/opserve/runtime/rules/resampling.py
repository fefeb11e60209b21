"""Images at another size: pooling, its gradient, and resizing."""

from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import FLOAT32, Array
from opserve.base.specs import Spec
from opserve.dialects.mxnet.operators.sampling.resize import neighbours
from opserve.expr.sizes import are_equal, filled, has_names
from opserve.kernels.cpu import resampling, sliding
from opserve.kernels.cpu.views import View
from opserve.operators.call import Context
from opserve.program.form import Step, Symbol
from opserve.program.routines import Routine
from opserve.runtime.lowering import Lowering
from opserve.runtime.planner import pooling_plane
from opserve.runtime.rules.layers import image_output, planar, taps_of


def pooling(plan: Lowering, step: Step) -> bool:
    kwargs = step.call.kwargs
    slides = pooling_plane(plan.shape(step.inputs[0]), kwargs)
    if slides is None:
        return False
    source, target = plan.image(planar(plan.view(step.inputs[0]))), image_output(plan, step.outputs[0])
    taps = None if kwargs["global_pool"] else taps_of(slides)
    count_padding = kwargs["count_include_pad"] is not False
    plan.emit(sliding.pool(kwargs["pool_type"], source, target, plan.threads, taps, count_padding))
    return True


def adaptive_pooling(plan: Lowering, step: Step) -> bool:
    if plan.shape(step.outputs[0])[2:] != (1, 1):
        return False
    source = plan.image(plan.view(step.inputs[0]))
    plan.emit(sliding.pool("avg", source, image_output(plan, step.outputs[0]), plan.threads))
    return True


def pooling_gradient(plan: Lowering, step: Step) -> bool:
    grad, data = step.inputs[:2]
    if grad is None or step.call.kwargs["pool_type"] != "max":
        return False
    slides = pooling_plane(plan.shape(data), step.call.kwargs)
    if slides is None:
        return False
    grads, source = (plan.image(planar(plan.view(value))) for value in (grad, data))
    target = image_output(plan, step.outputs[0])
    plan.emit(resampling.route_to_maxima(grads, source, target, taps_of(slides)))
    return True


class _Neighbours(Routine):
    """The kernel's table for an axis whose sizes have names."""

    def __init__(self, old: int, new: int, align_corners: bool) -> None:
        super().__init__("neighbours", 0, [Spec((new, 3), FLOAT32)], [])
        self.sizes, self.align_corners = (old, new), align_corners

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        return [_table(*filled(self.sizes, context.sizes), self.align_corners)]  # type: ignore[call-arg]


def _table(old: int, new: int, align_corners: bool) -> Array:
    return resampling.table(*neighbours(np.zeros(0, FLOAT32), old, new, align_corners))


def _table_for(plan: Lowering, step: Step, old: int, new: int) -> View:
    align_corners = step.call.kwargs["align_corners"]
    if not has_names((old, new)):
        return View.of(_table(old, new, align_corners))
    call = _Neighbours(old, new, align_corners)
    plan.leave_to_reference(Step(call, [], [table := Symbol(*call.specs[0])], step.origin))
    return plan.view(table)


def bilinear_resize(plan: Lowering, step: Step) -> bool:
    sizes = list(zip(plan.shape(step.inputs[0])[2:], plan.shape(step.outputs[0])[2:], strict=True))
    if any(are_equal(old, new) for old, new in sizes):
        return False  # such an axis is left as it is, with its infinities
    rows, columns = (_table_for(plan, step, *size) for size in sizes)
    source, target = plan.image(plan.view(step.inputs[0])), image_output(plan, step.outputs[0])
    plan.emit(resampling.interpolate(source, target, plan.threads, rows, columns))
    return True
