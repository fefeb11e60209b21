"""Layers that standardize images by their own mean and variance: InstanceNorm, and BatchNorm in training."""

import math
from typing import cast

from opserve.kernels.cpu.sums import sum_rows
from opserve.kernels.cpu.views import View
from opserve.passes.fuse_elementwise import Chain
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import CHANNELS_LAST, Lowering
from opserve.runtime.planner import parse
from opserve.runtime.rules.pointwise import compute
from opserve.transforms.opaque import Pullback


def channel_sums(plan: Lowering, text: str, per_image: bool = False, **operands: View) -> View:
    """A formula summed over each image or over all, as (images or 1, channels, 1, 1)."""
    batch, channels, height, _ = next(iter(operands.values())).shape
    rows = View.empty((batch, channels, height, 1), CHANNELS_LAST)
    plan.emit(sum_rows(parse(text, tuple(operands)), operands, rows, plan.threads))
    groups, length = (batch, height) if per_image else (1, batch * height)
    lines = View(rows.address, (groups, channels, 1, length), (length * channels, 1, 0, channels))
    sums = View.empty((groups, channels, 1, 1))
    plan.emit(sum_rows(parse("x", ("x",)), {"x": lines}, sums, plan.threads))
    return sums


def as_vector(sums: View) -> View:
    return View(sums.address, sums.shape[1:2], sums.strides[1:2])


def _per_channel(plan: Lowering, value: Symbol | None) -> View:
    vector = plan.view(value)
    return View(vector.address, (1, *vector.shape, 1, 1), (0, *vector.strides, 0, 0))


def _derived(plan: Lowering, text: str, **operands: View | float) -> View:
    """A formula of statistics, in the shape of the first."""
    result = View.empty(next(x for x in operands.values() if isinstance(x, View)).shape)
    compute(plan, text, result, **operands)
    return result


def _moments(plan: Lowering, x: View, per_image: bool) -> tuple[View, View]:
    count = math.prod(x.shape[2:]) * (1 if per_image else x.shape[0])
    mean = _derived(plan, "sums / count", sums=channel_sums(plan, "x", per_image, x=x), count=count)
    squares = channel_sums(plan, "(x - mean) ** 2", per_image, x=x, mean=mean)
    return mean, _derived(plan, "sums / count", sums=squares, count=count)


def _scaled(plan: Lowering, factor: View | float, variance: View, step: Step) -> View:
    eps = step.call.kwargs["eps"]
    return _derived(plan, "factor / sqrt(variance + eps)", variance=variance, factor=factor, eps=eps)


def _gain(plan: Lowering, step: Step, gamma: Symbol | None) -> View | float:
    return 1 if step.call.kwargs.get("fix_gamma") else _per_channel(plan, gamma)


def _standardize(plan: Lowering, step: Step, per_image: bool) -> tuple[View, View]:
    x = plan.image(plan.view(step.inputs[0]))
    mean, variance = _moments(plan, x, per_image)
    scale = _scaled(plan, _gain(plan, step, step.inputs[1]), variance, step)
    views = {"x": x, "mean": mean, "scale": scale, "beta": _per_channel(plan, step.inputs[2])}
    formula = parse("(x - mean) * scale + beta", tuple(views))
    plan.defer(step.outputs[0], Chain.link(formula, {name: plan.value_in(v) for name, v in views.items()}))
    return mean, variance


def instance_norm(plan: Lowering, step: Step) -> bool:
    if len(plan.shape(step.inputs[0])) != 4:
        return False
    _standardize(plan, step, per_image=True)
    return True


def _is_plain_training(step: Step) -> bool:
    kwargs = step.call.kwargs
    return (
        step.call.is_train
        and kwargs["axis"] == 1
        and not (kwargs["use_global_stats"] or kwargs["output_mean_var"])
    )


def batch_norm(plan: Lowering, step: Step) -> bool:
    kwargs = step.call.kwargs
    if not _is_plain_training(step) or len(plan.shape(step.inputs[0])) != 4:
        return False
    plan.for_backward[step.inputs[0]] = moments = _standardize(plan, step, per_image=False)
    shares = {"kept": kwargs["momentum"], "taken": 1 - kwargs["momentum"]}
    for before, moment, after in zip(step.inputs[3:], moments, step.outputs[1:], strict=True):
        old = _per_channel(plan, before)
        plan.views[after] = as_vector(
            _derived(plan, "kept * old + taken * new", old=old, new=moment, **shares)
        )
    return True


def batch_norm_gradients(plan: Lowering, step: Step) -> bool:
    if step.inputs[1] not in plan.for_backward or step.inputs[0] is None or not _is_plain_training(step):
        return False
    mean, variance = plan.for_backward[step.inputs[1]]
    grad, x = (plan.image(plan.view(value)) for value in step.inputs[:2])
    total = channel_sums(plan, "x", x=grad)
    product = channel_sums(plan, "grad * (x - mean)", grad=grad, x=x, mean=mean)
    for name, result in zip(cast(Pullback, step.call).wrt, step.outputs, strict=True):
        if name == "beta":
            plan.views[result] = as_vector(total)
        elif name == "gamma" and step.call.kwargs["fix_gamma"]:
            plan.views[result] = as_vector(_derived(plan, "zero", like=total, zero=0))
        elif name == "gamma":
            plan.views[result] = as_vector(_scaled(plan, product, variance, step))
        else:
            count, eps = x.size // x.shape[1], step.call.kwargs["eps"]
            terms = {
                "shift": _derived(plan, "sums / count", sums=total, count=count),
                "tilt": _derived(
                    plan, "sums / count / (var + eps)", sums=product, count=count, var=variance, eps=eps
                ),
                "scale": _scaled(plan, _gain(plan, step, step.inputs[2]), variance, step),
            }
            formula = "(grad - shift - (x - mean) * tilt) * scale"
            compute(plan, formula, plan.output(result, CHANNELS_LAST), grad=grad, x=x, mean=mean, **terms)
    return True
