"""Convolution, deconvolution and dense layers, whose weights are constants."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, Array
from opserve.expr.nodes import FLOAT, Apply
from opserve.kernels.cpu import formats, sliding, winograd
from opserve.kernels.cpu.convolution import MAX_TAPS, Filters, Taps, convolve
from opserve.kernels.cpu.elementwise import apply_formula
from opserve.kernels.cpu.epilogue import Epilogue
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import Address, View
from opserve.primitives.layers.windows import Slide, Window
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import CHANNELS_LAST, Lowering, channels_last
from opserve.runtime.planner import plane_of
from opserve.runtime.rules.fusion import Fused
from opserve.runtime.rules.layout import pad_into

_FEW_CHANNELS = 8  # below this, a row of a window is read as one run of channels


def planar(view: View) -> View:
    """One-dimensional data as images of one row."""
    if len(view.shape) == 4:
        return view
    return View(view.address, (*view.shape[:2], 1, view.shape[2]), (*view.strides[:2], 0, view.strides[2]))


def planar_slides(window: Window) -> tuple[Slide, Slide] | None:
    return plane_of(window) if math.prod(window.kernel) <= MAX_TAPS else None


def taps_of(slides: Sequence[Slide]) -> tuple[Taps, Taps]:
    down, across = (Taps(slide.kernel, slide.stride, slide.dilation, slide.before) for slide in slides)
    return down, across


def image_output(plan: Lowering, value: Any) -> View:
    return planar(plan.output(value, channels_last(len(plan.shape(value)))))


def _images(plan: Lowering, fused: Fused) -> tuple[View, Epilogue]:
    return image_output(plan, fused.output), fused.epilogue.narrowed(lambda view: plan.image(planar(view)))


def joined_groups(weight: Array) -> Array:
    """Of (groups, filters, taps, channels). Groups too small to fill a vector are joined, with zeros."""
    groups, filters, taps, channels = weight.shape
    if (joined := math.gcd(groups, max(LANES // filters, 1))) == 1:
        return weight
    blocks = weight.reshape(groups // joined, joined, filters, taps, 1, channels)
    diagonal = np.where(np.eye(joined, dtype=bool)[:, None, None, :, None], blocks, 0)
    return diagonal.reshape(groups // joined, joined * filters, taps, joined * channels)


def _pack(weight: Array, scale: Array, bias: Array) -> Filters:
    joined, (_, filters, _, channels) = joined_groups(weight), weight.shape
    packed = Filters.pack(joined, scale.reshape(joined.shape[:2]), bias.reshape(joined.shape[:2]))
    if joined is weight:
        return packed
    readers = np.equal.outer(np.arange(joined.shape[3]) // channels, np.arange(LANES) // filters)
    return replace(packed, readers=Address(readers.astype("float32")))


def _gains_by_rounding(plan: Lowering, channels: int, filters: int) -> bool:
    """Channels go in pairs, and an odd one would take the next row's NaN in."""
    return plan.may_round and channels % 2 == 0 and min(channels, filters) >= LANES


def _pack_rounded(weight: Array, scale: Array, bias: Array) -> Filters:
    words = formats.as_words(formats.bfloat16_of(weight * scale[:, None, None]))
    return replace(Filters.pack(words, bias=bias), format="bfloat16")


def _rounded(plan: Lowering, value: Symbol, order: Sequence[int] | None) -> View:
    """In bfloat16. An activation before it is computed on the way."""
    if value not in plan.rounded:
        formula, operands = plan.loop_of(value, FLOAT32)
        target = plan.rounded[value] = View.empty(plan.shape(value), order, np.dtype("uint16"))
        plan.emit(apply_formula(Apply("bfloat16_bits", (formula,), FLOAT), operands, target, plan.threads))
    return plan.rounded[value]


def reads_runs(groups: int, channels: int, window: tuple[Taps, Taps]) -> bool:
    """Whether a row of the window had better be one run of channels, in a padded copy of the data."""
    is_modest = all(taps.pad <= taps.count for taps in window)
    return (
        groups == 1 and channels < _FEW_CHANNELS and window[1].count > window[1].dilation == 1 and is_modest
    )


def convolution(plan: Lowering, step: Step) -> bool:
    slides = planar_slides(Window.of_convolution(plan.shape(step.inputs[0]), **step.call.kwargs))
    fused = slides and Fused.of(plan, step, axis=1)
    if slides and fused:
        source = planar(plan.view(step.inputs[0]))
        convolve_with(
            plan, fused, step.call.kwargs["num_group"], taps_of(slides), source, *_images(plan, fused)
        )
    return bool(fused)


def convolve_with(
    plan: Lowering,
    fused: Fused,
    groups: int,
    window: tuple[Taps, Taps],
    source: View,
    target: View,
    epilogue: Epilogue,
) -> None:
    (down, across), channels, filters = window, source.shape[1], target.shape[1]
    weight = fused.weight.reshape(filters, -1, down.count, across.count)

    def packed(method: Any, *arguments: Any) -> Any:
        key = (*fused.key, method, *(x for x in arguments if isinstance(x, int)))
        return plan.constants.derive(key, fused.sources, partial(method, *arguments, fused.scale, fused.bias))

    if groups == channels == filters:
        weights = packed(sliding.pack_depthwise, weight)
        plan.emit(sliding.depthwise(plan.image(source), weights, target, plan.threads, window, epilogue))
        return
    padded = bool(down.pad > 0 or across.pad > 0)
    if groups == 1 and winograd.suits(window, channels, filters):
        winograd.compile_all(padded)
        if tile := winograd.best_tile(channels, target.shape):
            weights, pad = packed(winograd.WinogradFilters.pack, tile, weight), (down.pad, across.pad)
            plan.emit(winograd.convolve_3x3(plan.image(source), weights, target, plan.threads, pad, epilogue))
            return
    by_tap = weight.reshape(groups, filters // groups, -1, down.count * across.count).swapaxes(2, 3)
    if groups == 1 and _gains_by_rounding(plan, channels, filters):
        source, weights = _rounded(plan, plan.value_in(source), CHANNELS_LAST), packed(_pack_rounded, by_tap)
    else:
        weights = packed(_pack, by_tap)
    if reads_runs(groups, channels, window):
        sizes = (source.shape[2] + 2 * down.pad, source.shape[3] + 2 * across.pad)
        whole = View.empty((*source.shape[:2], *sizes), CHANNELS_LAST)
        pad_into(plan, source, whole, (0, 0, down.pad, across.pad))
        runs = replace(weights, channels=channels * across.count)
        window = (down._replace(pad=0), Taps(1, across.stride))
        plan.emit(convolve(whole, runs, target, plan.threads, window, epilogue))
    else:
        plan.emit(
            convolve(plan.image(source), weights, target, plan.threads, window, epilogue, padded=padded)
        )


def deconvolution(plan: Lowering, step: Step) -> bool:
    slides = planar_slides(Window.of_deconvolution(plan.shape(step.inputs[0]), **step.call.kwargs))
    fused = slides and slides[0].stride * slides[1].stride <= MAX_TAPS and Fused.of(plan, step, axis=1)
    if slides and fused:
        source = plan.image(planar(plan.view(step.inputs[0])))
        deconvolve_with(plan, fused, step.call.kwargs["num_group"], slides, source, *_images(plan, fused))
    return bool(fused)


def deconvolve_with(
    plan: Lowering,
    fused: Fused,
    groups: int,
    slides: Sequence[Slide],
    source: View,
    target: View,
    epilogue: Epilogue,
) -> None:
    """The outputs at one remainder of the stride all meet the same taps, so they are one convolution."""
    weight = fused.weight.reshape(groups, source.shape[1] // groups, -1, slides[0].kernel, slides[1].kernel)
    for (y, rows, down), (x, columns, across) in itertools.product(*map(phases, slides)):
        phase = partial(phase_of, slides=slides, starts=(y, x))

        def pack(rows: list[int] = rows, columns: list[int] = columns) -> Filters:
            met = weight[:, :, :, rows][..., columns].reshape(*weight.shape[:3], len(rows) * len(columns))
            return _pack(met.transpose(0, 2, 3, 1), fused.scale, fused.bias)

        weights = plan.constants.derive(
            (*fused.key, "transposed", *rows, None, *columns), fused.sources, pack
        )
        window, narrowed = (down, across), epilogue.narrowed(phase)
        plan.emit(convolve(source, weights, phase(target), plan.threads, window, narrowed, padded=True))


def phase_of(view: View, slides: Sequence[Slide], starts: Sequence[int]) -> View:
    """The pixels at one remainder of each stride."""
    for axis, (start, slide) in enumerate(zip(starts, slides, strict=True), 2):
        view = view.sliced(axis, start, -(-(slide.size - start) // slide.stride), slide.stride)
    return view


def phases(slide: Slide) -> list[tuple[int, list[int], Taps]]:
    """For each remainder: the kernel's taps that it meets, and the window that they make on the input."""
    phases = []
    for start in range(min(slide.stride, slide.size)):
        shifts = {tap: start + slide.before - tap * slide.dilation for tap in reversed(range(slide.kernel))}
        met = [tap for tap, shift in shifts.items() if shift % slide.stride == 0]
        dilation = slide.dilation // math.gcd(slide.dilation, slide.stride)
        phases.append(
            (start, met, Taps(len(met), 1, dilation, -shifts[met[0]] // slide.stride if met else 0))
        )
    return phases


def as_pixels(matrix: View) -> View:
    """A matrix as one row of pixels, so that a 1×1 convolution multiplies it."""
    (rows, columns), (row_stride, _) = matrix.shape, matrix.strides
    return View(matrix.address, (1, columns, 1, rows), (0, 1, 0, row_stride))


def fully_connected(plan: Lowering, step: Step) -> bool:
    fused = Fused.of(plan, step, axis=-1)
    if fused is not None:
        dense_layer(plan, fused, fused.weight, step.reads[0])
    return fused is not None


def dense_layer(plan: Lowering, fused: Fused, weight: Array, data: Symbol) -> None:
    """`weight` is (units, features)."""
    units, features = weight.shape
    rounds = _gains_by_rounding(plan, features, units)
    pack = partial(_pack_rounded if rounds else _pack, weight[None, :, None], fused.scale, fused.bias)
    weights = plan.constants.derive((*fused.key, rounds), fused.sources, pack)
    source = _rounded(plan, data, None) if rounds else plan.view(data)
    target = plan.output(fused.output, in_place=len(plan.shape(fused.output)) == 2)
    source, target = (as_pixels(plan.matrix(*pair)) for pair in ((source, features), (target, units)))
    epilogue = fused.epilogue.narrowed(lambda view: as_pixels(plan.matrix(view, units)))
    plan.emit(convolve(source, weights, target, plan.threads, epilogue=epilogue))
