"""Operators that only move data. Most become views, and cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.expr.sizes import usual
from opserve.kernels.cpu.views import View
from opserve.primitives.slices import span_of, window_of, window_shape
from opserve.primitives.sliding import window_strides
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import CHANNELS_LAST, Lowering

_LARGE = 1 << 16  # elements


def reshape(plan: Lowering, step: Step) -> bool:
    if plan.is_from_reference(step.inputs[0]):
        return False
    if plan.reshape_deferred(step.reads[0], step.outputs[0]):
        return True
    source, shape = plan.view(step.inputs[0]), plan.shape(step.outputs[0])
    result = source.reshaped(shape) or plan.dense(source).reshaped(shape)
    assert result is not None
    plan.views[step.outputs[0]] = result
    return True


def view_of_input(plan: Lowering, step: Step) -> bool:
    """Run the reference on the input's view."""
    if plan.is_from_reference(step.inputs[0]):
        return False
    env = step.call.make_env([x.shape for x in step.outputs])
    results = step.call.operator.forward(env, [plan.view(step.inputs[0]), *step.inputs[1:]], [])
    for value, view in zip(step.outputs, results, strict=True):
        plan.views[value] = replace(view, shape=value.shape)  # as its readers spell it
    return True


def checked(plan: Lowering, step: Step) -> bool:
    """The reference gets the flags in place of the data, of which its result would be a copy."""
    (data, is_right), output = step.reads, step.outputs[0]
    if plan.is_from_reference(data) or math.prod(usual(plan.shape(data))) < _LARGE:
        return False
    plan.leave_to_reference(Step(step.call, [is_right, is_right], [Symbol(*is_right.spec)], step.origin))
    plan.views[output] = plan.view(data)
    return True


def windows(plan: Lowering, step: Step) -> bool:
    source, output = plan.view(step.inputs[0]), step.outputs[0]
    strides = window_strides(source.strides, step.call.kwargs["axis"])
    plan.views[output] = View(source.address, output.shape, strides)
    return True


def broadcast(plan: Lowering, step: Step) -> bool:
    """A kernel would need all of the reference's result copied, so what grows much is taken in first."""
    before, after = (math.prod(usual(plan.shape(x))) for x in (step.reads[0], step.outputs[0]))
    if plan.is_from_reference(step.inputs[0]) and after < max(8 * before, _LARGE):
        return False
    plan.views[step.outputs[0]] = plan.view(step.inputs[0]).broadcast(plan.shape(step.outputs[0]))
    return True


def update_slice(plan: Lowering, step: Step) -> bool:
    """In place if the data is dead. The update is computed straight into its window where that is safe."""
    (data, update), output, index = step.reads, step.outputs[0], window_of(**step.call.kwargs)
    if plan.dtype(update) != plan.dtype(data) or not all(window_shape(data.shape, **step.call.kwargs)):
        return False
    source = plan.view(data)
    window = source[index]
    overlaps = any(
        view.address.owner is source.address.owner and view != window for view in plan.sources_of(update)
    )
    if plan.can_overwrite(source) and not (overlaps and 2 * window.usual.size > source.usual.size):
        if overlaps:  # as in NumPy, all of the update is read before any of it is written
            plan.write(update, aside := View.empty(plan.shape(update), None, source.dtype))
            plan.copy(aside, window)
        else:
            plan.write(update, window)
        plan.views[output] = source
        return True
    target = plan.output(output, plan.order_for(output, [source]))
    plan.write(update, _copy_around(plan, source, target, index[:-1]))
    return True


def _copy_around(plan: Lowering, source: View, target: View, window: Sequence[Any]) -> View:
    """Copy at least what lies outside a window, and give the target's window."""
    spans = [*map(span_of, source.shape, window)]
    has_gaps = any(abs(step) > 1 for *_, step in spans)
    if has_gaps:
        plan.copy(source, target)
    for axis, (first, count, step) in enumerate(spans):
        low, high = (first, first + (count - 1) * step)[:: 1 if step > 0 else -1]
        for start, length in (0, low), (high + 1, source.shape[axis] - high - 1):
            if length != 0 and not has_gaps:
                plan.copy(source.sliced(axis, start, length), target.sliced(axis, start, length))
        source, target = (view.sliced(axis, first, count, step) for view in (source, target))
    return target


def concat(plan: Lowering, step: Step) -> bool:
    if all(map(plan.is_from_reference, step.inputs)):
        return False
    output, sources = step.outputs[0], [view for part in step.reads for view in plan.sources_of(part)]
    whole = plan.output(output, plan.order_for(output, sources, is_part=True))
    axis, start = step.call.kwargs["dim"] % len(whole.shape), 0
    for part in step.reads:
        plan.write(part, whole.sliced(axis, start, plan.shape(part)[axis]))
        start += plan.shape(part)[axis]
    return True


def pad_into(
    plan: Lowering,
    source: View,
    target: View,
    before: Sequence[int],
    mode: str = "constant",
    value: float = 0,
) -> None:
    """Copy the source into the middle of the target, then fill the margins one axis after another."""

    def middle(first_axis: int) -> View:
        view = target
        for axis in range(first_axis, len(before)):
            view = view.sliced(axis, before[axis], source.shape[axis])
        return view

    plan.copy(source, middle(0))
    for axis, (start, size) in enumerate(zip(before, source.shape, strict=True)):
        slab, end = middle(axis + 1), start + size
        for margin, length, edge in (0, start, start), (end, slab.shape[axis] - end, end - 1):
            if length == 0:
                continue
            mirrored = slab.sliced(axis, 2 * edge - margin, length, -1)
            fills = {"edge": slab.sliced(axis, edge, 1), "reflect": mirrored}
            plan.copy(
                fills.get(mode) or View.of(np.array(value, "float32")), slab.sliced(axis, margin, length)
            )


def pad(plan: Lowering, step: Step) -> bool:
    kwargs, shape = step.call.kwargs, plan.shape(step.inputs[0])
    widths = kwargs["pad_width"]
    if len(shape) != 4 or any(width >= shape[place // 2] for place, width in enumerate(widths)):
        return False
    source, target = plan.view(step.inputs[0]), plan.output(step.outputs[0], CHANNELS_LAST)
    pad_into(plan, source, target, widths[::2], kwargs["mode"], kwargs["constant_value"])
    return True


def upsampling(plan: Lowering, step: Step) -> bool:
    if step.call.kwargs["sample_type"] != "nearest" or len(step.inputs) > 1:
        return False
    source, target = plan.view(step.inputs[0]), plan.output(step.outputs[0], CHANNELS_LAST)
    (batch, channels, height, width), scale = source.shape, step.call.kwargs["scale"]
    spaced = source.reshaped((batch, channels, height, 1, width, 1))
    blocks = target.reshaped((batch, channels, height, scale, width, scale))
    assert spaced is not None and blocks is not None  # splitting an axis never needs a copy
    plan.copy(spaced, blocks)
    return True
