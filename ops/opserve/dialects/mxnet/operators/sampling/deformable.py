"""Convolution whose taps are moved by learned offsets."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from opserve.base.arrays import Array, widened
from opserve.composites.derived import derived
from opserve.composites.interpolation import (
    Tap,
    at_points,
    counting,
    points_scratch,
    taps_around,
    taps_within,
)
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim, Shape, exact_quotient, product
from opserve.primitives.layers.windows import Margins, Slide, Steps, Window

_fading = partial(taps_around, padding="zeros")


def _clamped(places: Array, size: Dim) -> list[Tap]:
    return taps_within(places, size, (places >= 0) & (places < size))


def convolve_deformed(
    data: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    bias: Array | None,
    slides: Sequence[Slide],
    groups: int,
    offset_groups: int,
    taps_of: Callable[[Array, Dim], list[Tap]] = _fading,
) -> Array:
    """For any number of spatial axes. Each group of channels that shares offsets is an image of its own."""
    (batch, channels, *sizes), rank = data.shape, len(slides)
    kernel, positions = [slide.kernel for slide in slides], [slide.positions for slide in slides]
    area, spots = product(kernel), product(positions)

    def by_position(values: Array) -> Array:
        """In the order of a patch's rows, so that the samples need no rearranging."""
        return values.reshape(batch, offset_groups, area, spots).transpose(0, 3, 2, 1)

    moves, taps = widened(offset).reshape(batch * offset_groups, *kernel, rank, *positions), []
    for axis, (slide, move) in enumerate(zip(slides, np.moveaxis(moves, 1 + rank, 0), strict=True)):
        starts = counting(move, slide.positions) * slide.stride - slide.before
        unmoved = counting(move, slide.kernel)[:, None] * slide.dilation + starts
        others = tuple(other for other in range(2 * rank) if other % rank != axis)
        taps.append(taps_of(by_position(move + np.expand_dims(unmoved, others)), sizes[axis]))
    if mask is not None:
        taps[0] = [(pixels, weights * by_position(mask)) for pixels, weights in taps[0]]
    stack = data.reshape(
        batch * offset_groups, exact_quotient(channels, offset_groups, "the channels"), *sizes
    )
    images = counting(data, batch * offset_groups, "int64").reshape(batch, 1, 1, offset_groups)

    count, depth = exact_quotient(weight.shape[0], groups, "the filters"), weight.shape[1]
    patches = at_points(stack, images, taps).reshape(batch, spots, area, groups, depth)
    patches = patches.transpose(0, 3, 1, 2, 4).reshape(batch, groups, spots, area * depth)
    filters = np.moveaxis(widened(weight), 1, -1).reshape(groups, count, area * depth)
    output = (filters @ patches.swapaxes(2, 3)).reshape(batch, weight.shape[0], *positions)
    return output if bias is None else output + bias.reshape(weight.shape[0], *[1] * rank)


def _reads(wrt: Sequence[str]) -> set[str]:
    """The result is linear in each factor, whose gradient so reads the others, and the offsets."""
    factors = {"data", "mask", "weight"}
    return {read for name in wrt if name != "bias" for read in factors - {name} | {"offset"}}


def _scratch(data: tuple[int, ...], offset: tuple[int, ...], *, num_deformable_group: int) -> int:
    return (data[1] // num_deformable_group + 8) * math.prod(offset) + points_scratch(data)


def _shapes(
    data: Shape, *, num_filter: int, num_group: int, num_deformable_group: int, **kwargs: Any
) -> dict[str, Shape]:
    window = Window.of_convolution(data, **kwargs)
    exact_quotient(num_filter, num_group, "num_filter")
    exact_quotient(data[1], num_deformable_group, "data's number of channels")
    channels = exact_quotient(data[1], num_group, "data's number of channels")
    taps = num_deformable_group * math.prod(window.kernel)
    return {
        "offset": (data[0], 2 * taps, *window.positions),
        "mask": (data[0], taps, *window.positions),
        "weight": (num_filter, channels, *window.kernel),
        "bias": (num_filter,),
        "output": (data[0], num_filter, *window.positions),
    }


@derived(
    "_contrib_DeformableConvolution",
    arguments=lambda no_bias: ["data", "offset", "weight"] + ["bias"] * (not no_bias),
    reads=_reads,
    scratch=_scratch,
)
def deformable_convolution(
    data: Array,
    offset: Array,
    weight: Array,
    bias: Array,
    *,
    kernel: tuple[Positive, Positive],
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_filter: Positive,
    num_group: Positive = 1,
    num_deformable_group: Positive = 1,
    no_bias: bool = False,
    layout: Literal["NCHW"] | None = None,
) -> Array:
    """A 2-D convolution that reads each tap, by bilinear interpolation, where `offset` moves it.

    `offset` has a (dy, dx) for each deformable group of channels and each tap, at each output position.
    """
    slides = Window.of_convolution(data.shape, kernel, stride, dilate, pad).slides
    return convolve_deformed(
        data, offset, None, weight, bias, slides, num_group, num_deformable_group, _clamped
    )


@derived(
    "_contrib_ModulatedDeformableConvolution",
    arguments=lambda no_bias: ["data", "offset", "mask", "weight"] + ["bias"] * (not no_bias),
    reads=_reads,
    scratch=_scratch,
)
def modulated_convolution(
    data: Array,
    offset: Array,
    mask: Array,
    weight: Array,
    bias: Array,
    *,
    kernel: tuple[Positive, Positive],
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_filter: Positive,
    num_group: Positive = 1,
    num_deformable_group: Positive = 1,
    no_bias: bool = False,
    layout: Literal["NCHW"] | None = None,
    im2col_step: Count = 64,
) -> Array:
    """`_contrib_DeformableConvolution` with each tap also multiplied by its entry in `mask` (DCNv2).

    The image fades to zero over the pixel beyond its edge. `im2col_step` has no effect.
    """
    slides = Window.of_convolution(data.shape, kernel, stride, dilate, pad).slides
    return convolve_deformed(data, offset, mask, weight, bias, slides, num_group, num_deformable_group)


deformable_convolution.register_shape(_shapes)
modulated_convolution.register_shape(_shapes)
