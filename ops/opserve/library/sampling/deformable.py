"""Convolution whose taps are moved by learned offsets.

Samples have shape (batch, height, width, kernel height, kernel width, deformable groups, channels in each).
"""

import math
from typing import Any, Literal

from opserve.arrays import Array, namespace
from opserve.library.precision import widened
from opserve.library.sampling.points import Between, Points, channels_first, channels_last
from opserve.library.windows import Margins, Steps, Window
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, exact_quotient


def _points(offset: Array, window: Window) -> Points:
    """Where each tap lands, in a stack with an image for each sample and deformable group."""
    xp, batch, groups = namespace(offset), len(offset), offset.shape[1] // (2 * math.prod(window.kernel))
    moves = widened(offset).reshape(batch, groups, *window.kernel, 2, *window.positions)
    y, x = moves.transpose(4, 0, 5, 6, 2, 3, 1)
    rows, columns = (
        (xp.arange(s.positions)[:, None] * s.stride + xp.arange(s.kernel) * s.dilation - s.before).astype(
            y.dtype
        )
        for s in window.slides
    )
    y, x = y + rows[:, None, :, None, None], x + columns[:, None, :, None]
    height, width = window.sizes
    return Points(
        xp.arange(batch * groups).reshape(batch, 1, 1, 1, 1, groups),
        Between.clamped(y, height, (y >= 0) & (y < height)),
        Between.clamped(x, width, (x >= 0) & (x < width)),
    )


def _stack(data: Array, groups: int) -> Array:
    batch, channels, height, width = data.shape
    return channels_last(widened(data).reshape(batch * groups, channels // groups, height, width))


def _matrices(array: Array, rows: int, taps: int, channels: int, groups: int) -> Array:
    """From (rows, taps, channels), in any number of axes, a matrix for each group of channels."""
    split = widened(array).reshape(rows, taps, groups, channels // groups)
    return split.transpose(2, 0, 1, 3).reshape(groups, rows, taps * channels // groups)


def _patches(data: Array, offset: Array, window: Window, groups: int, deformable_groups: int) -> Array:
    """(groups, batch × positions, taps × channels in a group)."""
    samples = _points(offset, window).read(_stack(data, deformable_groups))
    return _matrices(samples, math.prod(samples.shape[:3]), math.prod(window.kernel), data.shape[1], groups)


def _filters(weight: Array, groups: int) -> Array:
    """(groups, filters in a group, taps × channels in a group)."""
    return channels_last(widened(weight)).reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def _grad_rows(grad: Array, groups: int) -> Array:
    """(groups, batch × positions, filters in a group)."""
    batch, filters, height, width = grad.shape
    return _matrices(channels_last(grad), batch * height * width, 1, filters, groups)


def _samples_grad(grad: Array, weight: Array, groups: int, deformable_groups: int) -> Array:
    patches, (_, channels, *kernel) = _grad_rows(grad, groups) @ _filters(weight, groups), weight.shape
    samples = patches.reshape(*patches.shape[:2], math.prod(kernel), channels).transpose(1, 2, 0, 3)
    per_group = groups * channels // deformable_groups
    return samples.reshape(len(grad), *grad.shape[2:], *kernel, deformable_groups, per_group)


@builtin(
    "_contrib_DeformableConvolution",
    arguments=lambda no_bias: ["data", "offset", "weight"] + ["bias"] * (not no_bias),
    scratch=lambda data, offset, *, num_deformable_group: (
        (data[1] // num_deformable_group + 8) * math.prod(offset)
    ),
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
    window = Window.of_convolution(data.shape, kernel=kernel, stride=stride, dilate=dilate, pad=pad)
    patches = _patches(data, offset, window, num_group, num_deformable_group)
    rows = (patches @ _filters(weight, num_group).swapaxes(1, 2)).swapaxes(0, 1)
    output = rows.reshape(len(data), *window.positions, num_filter)
    return channels_first(output if no_bias else output + bias)


@deformable_convolution.register_shape
def _(
    data: Shape, *, num_filter: int, num_group: int, num_deformable_group: int, **kwargs: Any
) -> dict[str, Shape]:
    window = Window.of_convolution(data, **kwargs)
    exact_quotient(num_filter, num_group, "num_filter")
    exact_quotient(data[1], num_deformable_group, "data's number of channels")
    return {
        "offset": (data[0], num_deformable_group * 2 * math.prod(window.kernel), *window.positions),
        "weight": (
            num_filter,
            exact_quotient(data[1], num_group, "data's number of channels"),
            *window.kernel,
        ),
        "bias": (num_filter,),
        "output": (data[0], num_filter, *window.positions),
    }


@deformable_convolution.gradient("data")
def _(
    grad: Array,
    offset: Array,
    weight: Array,
    data_shape: Shape,
    *,
    num_group: int,
    num_deformable_group: int,
    **kwargs: Any,
) -> Array:
    points = _points(offset, Window.of_convolution(data_shape, **kwargs))
    samples = _samples_grad(grad, weight, num_group, num_deformable_group)
    return channels_first(points.images_grad(samples, len(grad) * num_deformable_group)).reshape(data_shape)


@deformable_convolution.gradient("offset")
def _(
    grad: Array,
    data: Array,
    offset: Array,
    weight: Array,
    *,
    num_group: int,
    num_deformable_group: int,
    **kwargs: Any,
) -> Array:
    points = _points(offset, Window.of_convolution(data.shape, **kwargs))
    samples = _samples_grad(grad, weight, num_group, num_deformable_group)
    moves = namespace(grad).stack(points.places_grad(samples, _stack(data, num_deformable_group)))
    return moves.transpose(1, 6, 4, 5, 0, 2, 3).reshape(offset.shape)


@deformable_convolution.gradient("weight")
def _(
    grad: Array, data: Array, offset: Array, *, num_group: int, num_deformable_group: int, **kwargs: Any
) -> Array:
    window = Window.of_convolution(data.shape, **kwargs)
    patches = _patches(data, offset, window, num_group, num_deformable_group)
    filters = _grad_rows(grad, num_group).swapaxes(1, 2) @ patches
    return channels_first(filters.reshape(grad.shape[1], *window.kernel, data.shape[1] // num_group))


@deformable_convolution.gradient("bias")
def _(grad: Array) -> Array:
    return widened(grad).sum(axis=(0, 2, 3))
