"""Convolution whose weights are known only at run time, and its gradients."""

import itertools
from dataclasses import replace
from typing import cast

import numpy as np

from opserve.kernels.cpu import winograd
from opserve.kernels.cpu.convolution import PANEL, Filters, Taps, convolve
from opserve.kernels.cpu.epilogue import Epilogue
from opserve.kernels.cpu.outliers import LEAST_IMPORTANCE, PlainFilters
from opserve.kernels.cpu.reduction import reduce
from opserve.kernels.cpu.views import Address, View, round_up
from opserve.primitives.layers.windows import Slide, Window
from opserve.program.form import Step
from opserve.runtime.lowering import CHANNELS_LAST, Lowering
from opserve.runtime.planner import parse
from opserve.runtime.rules.layers import as_pixels, phase_of, phases, planar_slides, taps_of
from opserve.runtime.rules.layout import pad_into
from opserve.runtime.rules.packing import pack_at_run_time
from opserve.runtime.rules.pointwise import compute
from opserve.runtime.rules.statistics import as_vector, channel_sums
from opserve.transforms.opaque import Pullback


def _slides(plan: Lowering, step: Step) -> tuple[Slide, Slide] | None:
    """The window of a two-dimensional convolution without groups, whose padding is no wider than it is."""
    shape = plan.shape((step.call.primal if isinstance(step.call, Pullback) else step).inputs[0])
    slides = planar_slides(Window.of_convolution(shape, **step.call.kwargs))
    if not slides or len(shape) != 4 or step.call.kwargs["num_group"] > 1:
        return None
    return slides if all(max(s.before, s.stride) <= s.kernel * s.dilation + 1 <= 64 for s in slides) else None


def _depth_first(weight: View) -> View:
    """From (filters, channels, height, width) to one group of (height, width, channels, filters)."""
    return View(weight.address, (1, *weight.shape), (0, *weight.strides)).transposed(0, 3, 4, 2, 1)


def convolution(plan: Lowering, step: Step) -> bool:
    slides = _slides(plan, step)
    if slides is None:
        return False
    data, weight, *bias = map(plan.view, step.inputs)
    biases = _no_bias(weight.shape[0])
    if bias:
        biases = View.empty(biases.shape)
        plan.copy(bias[0], biases.sliced(0, 0, weight.shape[0]))
    source, target = plan.image(data), plan.output(step.outputs[0], CHANNELS_LAST)
    _convolve(plan, source, weight, biases, target, taps_of(slides), any(slide.before for slide in slides))
    return True


def _no_bias(filters: int) -> View:
    return View.of(np.zeros(round_up(filters, PANEL), "float32"))


def _convolve(
    plan: Lowering,
    source: View,
    weight: View,
    bias: View,
    target: View,
    window: tuple[Taps, Taps],
    padded: bool,
) -> None:
    count, channels = weight.shape[:2]
    if winograd.suits(window, channels, count) and (tile := winograd.best_tile(channels, target.shape, True)):
        points, pad = _winograd_filters(plan, tile, plan.dense(weight), bias), (window[0].pad, window[1].pad)
        plan.emit(winograd.convolve_3x3(source, points, target, plan.threads, pad, Epilogue()))
    else:
        filters = replace(pack_at_run_time(plan, _depth_first(weight)), bias=bias.address)
        plan.emit(convolve(source, filters, target, plan.threads, window, padded=padded))


def _winograd_filters(plan: Lowering, tile: int, weight: View, bias: View) -> winograd.WinogradFilters:
    """Transforming them is a matrix product too, whose columns are the rows of all the panels."""
    count, channels = weight.shape[:2]
    transform, columns = winograd.weight_transform(tile), round_up(count, PANEL) * channels
    taps = pack_at_run_time(plan, weight.broadcast((1, *weight.shape)).transposed(0, 2, 3, 4, 1))
    rows, points = Filters.around(taps.weights, 1, 9, columns), View.empty((len(transform), columns))
    plan.emit(convolve(as_pixels(View.of(transform)), rows, as_pixels(points), plan.threads))

    squares, largest = View.empty((1, channels, 1, 1)), View.empty((1, 1, 1, 1))
    plan.emit(reduce("sum", parse("x * x", ("x",)), {"x": weight}, weight.shape, squares, plan.threads))
    plan.emit(reduce("max", parse("x", ("x",)), {"x": squares}, squares.shape, largest, plan.threads))
    importance = "max(x / where(largest == 0, 1, largest), least)"
    compute(plan, importance, squares, x=squares, largest=largest, least=LEAST_IMPORTANCE)
    plain = PlainFilters(weight.address, Address(np.ones(count, "float32")), squares.address, channels)
    filters = Filters.around(points.address, len(transform), channels, count)
    return winograd.WinogradFilters(tile, filters, bias.address, plain)


def convolution_gradients(plan: Lowering, step: Step) -> bool:
    slides = _slides(plan, step)
    if slides is None or step.inputs[0] is None:
        return False
    grad = plan.image(plan.view(step.inputs[0]))
    for name, result in zip(cast(Pullback, step.call).wrt, step.outputs, strict=True):
        if name == "data":
            _data_gradient(plan, slides, grad, plan.view(step.inputs[2]), plan.output(result, CHANNELS_LAST))
        elif name == "weight":
            plan.views[result] = _weight_gradient(plan, slides, grad, plan.view(step.inputs[1]))
        else:
            plan.views[result] = as_vector(channel_sums(plan, "x", x=grad))
    return True


def _data_gradient(
    plan: Lowering, slides: tuple[Slide, Slide], grad: View, weight: View, target: View
) -> None:
    """A deconvolution of the gradient."""
    for (y, rows, down), (x, columns, across) in itertools.product(*map(phases, slides)):
        met = weight.transposed(1, 0, 2, 3)
        for axis, taps in (2, rows), (3, columns):
            met = met.sliced(axis, taps[0] if taps else 0, len(taps), taps[1] - taps[0] if taps[1:] else 1)
        part = phase_of(target, slides, (y, x))
        _convolve(plan, grad, met, _no_bias(met.shape[0]), part, (down, across), padded=True)


def _weight_gradient(plan: Lowering, slides: tuple[Slide, Slide], grad: View, data: View) -> View:
    """The data convolved with the gradient, batch and channels having changed places."""
    batch, channels = data.shape[:2]
    sizes = [slide.before + slide.size + max(slide.after, 0) for slide in slides]
    source = View.empty((channels, batch, *sizes), CHANNELS_LAST)
    pad_into(plan, data.transposed(1, 0, 2, 3), source, (0, 0, *(slide.before for slide in slides)))
    filters = pack_at_run_time(plan, _depth_first(grad.transposed(1, 0, 2, 3)))
    down, across = (Taps(slide.positions, slide.dilation, slide.stride) for slide in slides)
    if across.dilation == 1:  # a row of the window is then one run of floats
        filters, across = replace(filters, channels=batch * across.count), across._replace(count=1)
    target = View.empty((channels, grad.shape[1], *(slide.kernel for slide in slides)), CHANNELS_LAST)
    plan.emit(convolve(source, filters, target, plan.threads, (down, across)))
    return target.transposed(1, 0, 2, 3)
