"""Images at another size: pooling, its gradient, and resizing."""

import numpy as np

from opserve.dialects.mxnet.operators.sampling.resize import neighbours
from opserve.expr.sizes import has_names
from opserve.kernels.cpu import resampling, sliding
from opserve.program.form import Step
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


def bilinear_resize(plan: Lowering, step: Step) -> bool:
    sizes = list(zip(plan.shape(step.inputs[0])[2:], plan.shape(step.outputs[0])[2:], strict=True))
    if has_names(tuple(sizes)) or any(old == new for old, new in sizes):
        return False  # such an axis is left as it is, with its infinities
    like = np.zeros(0, "float32")
    rows, columns = (neighbours(like, *size, step.call.kwargs["align_corners"]) for size in sizes)
    source, target = plan.image(plan.view(step.inputs[0])), image_output(plan, step.outputs[0])
    plan.emit(resampling.interpolate(source, target, plan.threads, rows, columns))
    return True
