"""Convolution whose taps are moved by learned offsets.

Samples have shape (batch, height, width, kernel height, kernel width, deformable groups, channels in each).
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from opserve.base.arrays import Array, Namespace, namespace, widened
from opserve.dialects.mxnet.operators.sampling.points import Between, Points, channels_first, channels_last
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Shape, exact_quotient
from opserve.primitives.layers.windows import Margins, Slide, Steps, Window
from opserve.primitives.sums import sum_except

Kwargs: TypeAlias = Mapping[str, Any]


def _unmoved(slide: Slide, xp: Namespace) -> Array:
    """Along one axis, where each position's taps are before their offsets."""
    starts = xp.arange(slide.positions) * slide.stride - slide.before
    return starts[:, None] + xp.arange(slide.kernel) * slide.dilation


def _points(offset: Array, window: Window, modulated: bool) -> Points:
    """Where each tap lands, in a stack with an image for each sample and deformable group."""
    xp, batch, groups = namespace(offset), len(offset), offset.shape[1] // (2 * math.prod(window.kernel))
    moves = widened(offset).reshape(batch, groups, *window.kernel, 2, *window.positions)
    y, x = moves.transpose(4, 0, 5, 6, 2, 3, 1)
    rows, columns = (_unmoved(slide, xp).astype(y.dtype) for slide in window.slides)
    y, x = y + rows[:, None, :, None, None], x + columns[:, None, :, None]
    height, width = window.sizes
    image = xp.arange(batch * groups).reshape(batch, 1, 1, 1, 1, groups)
    if modulated:
        return Points(image, Between.fading(y, height), Between.fading(x, width))
    return Points(
        image,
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


def _modulate(samples: Array, mask: Array | None) -> Array:
    if mask is None:
        return samples
    batch, height, width, *kernel, groups, _ = samples.shape
    factors = mask.reshape(batch, groups, *kernel, height, width).transpose(0, 4, 5, 2, 3, 1)
    return samples * factors[..., None]


def _samples(data: Array, offset: Array, modulated: bool, kwargs: Kwargs) -> Array:
    points = _points(offset, Window.of_convolution(data.shape, **kwargs), modulated)
    return points.read(_stack(data, kwargs["num_deformable_group"]))


def _patches(data: Array, offset: Array, mask: Array | None, kwargs: Kwargs) -> Array:
    """(groups, batch × positions, taps × channels in a group)."""
    samples = _modulate(_samples(data, offset, mask is not None, kwargs), mask)
    rows, taps = math.prod(samples.shape[:3]), math.prod(kwargs["kernel"])
    return _matrices(samples, rows, taps, data.shape[1], kwargs["num_group"])


def _filters(weight: Array, groups: int) -> Array:
    """(groups, filters in a group, taps × channels in a group)."""
    return channels_last(widened(weight)).reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def _grad_rows(grad: Array, groups: int) -> Array:
    """(groups, batch × positions, filters in a group)."""
    batch, filters, height, width = grad.shape
    return _matrices(channels_last(grad), batch * height * width, 1, filters, groups)


def _samples_grad(grad: Array, weight: Array, kwargs: Kwargs) -> Array:
    groups, deformable_groups = kwargs["num_group"], kwargs["num_deformable_group"]
    patches, (_, channels, *kernel) = _grad_rows(grad, groups) @ _filters(weight, groups), weight.shape
    samples = patches.reshape(*patches.shape[:2], math.prod(kernel), channels).transpose(1, 2, 0, 3)
    per_group = groups * channels // deformable_groups
    return samples.reshape(len(grad), *grad.shape[2:], *kernel, deformable_groups, per_group)


def _convolve(
    data: Array, offset: Array, mask: Array | None, weight: Array, bias: Array | None, **kwargs: Any
) -> Array:
    rows = _patches(data, offset, mask, kwargs) @ _filters(weight, kwargs["num_group"]).swapaxes(1, 2)
    output = rows.swapaxes(0, 1).reshape(len(data), *offset.shape[2:], len(weight))
    return channels_first(output if bias is None else output + bias)


def _data_grad(
    grad: Array, offset: Array, mask: Array | None, weight: Array, shape: Shape, kwargs: Kwargs
) -> Array:
    points = _points(offset, Window.of_convolution(shape, **kwargs), mask is not None)
    samples = _modulate(_samples_grad(grad, weight, kwargs), mask)
    images = points.images_grad(samples, len(grad) * kwargs["num_deformable_group"])
    return channels_first(images).reshape(shape)


def _offset_grad(
    grad: Array, data: Array, offset: Array, mask: Array | None, weight: Array, kwargs: Kwargs
) -> Array:
    points = _points(offset, Window.of_convolution(data.shape, **kwargs), mask is not None)
    samples = _modulate(_samples_grad(grad, weight, kwargs), mask)
    moves = namespace(grad).stack(points.places_grad(samples, _stack(data, kwargs["num_deformable_group"])))
    return moves.transpose(1, 6, 4, 5, 0, 2, 3).reshape(offset.shape)


def _weight_grad(grad: Array, data: Array, offset: Array, mask: Array | None, kwargs: Kwargs) -> Array:
    groups = kwargs["num_group"]
    filters = _grad_rows(grad, groups).swapaxes(1, 2) @ _patches(data, offset, mask, kwargs)
    return channels_first(filters.reshape(grad.shape[1], *kwargs["kernel"], data.shape[1] // groups))


def _scratch(data: tuple[int, ...], offset: tuple[int, ...], *, num_deformable_group: int) -> int:
    return (data[1] // num_deformable_group + 8) * math.prod(offset)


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


@builtin(
    "_contrib_DeformableConvolution",
    arguments=lambda no_bias: ["data", "offset", "weight"] + ["bias"] * (not no_bias),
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
    window = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad}
    groups = {"num_group": num_group, "num_deformable_group": num_deformable_group}
    return _convolve(data, offset, None, weight, bias, **window, **groups)


@deformable_convolution.gradient("data")
def _(grad: Array, offset: Array, weight: Array, data_shape: Shape, **kwargs: Any) -> Array:
    return _data_grad(grad, offset, None, weight, data_shape, kwargs)


@deformable_convolution.gradient("offset")
def _(grad: Array, data: Array, offset: Array, weight: Array, **kwargs: Any) -> Array:
    return _offset_grad(grad, data, offset, None, weight, kwargs)


@deformable_convolution.gradient("weight")
def _(grad: Array, data: Array, offset: Array, **kwargs: Any) -> Array:
    return _weight_grad(grad, data, offset, None, kwargs)


@builtin(
    "_contrib_ModulatedDeformableConvolution",
    arguments=lambda no_bias: ["data", "offset", "mask", "weight"] + ["bias"] * (not no_bias),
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
    window = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad}
    groups = {"num_group": num_group, "num_deformable_group": num_deformable_group}
    return _convolve(data, offset, mask, weight, bias, **window, **groups)


@modulated_convolution.gradient("data")
def _(grad: Array, offset: Array, mask: Array, weight: Array, data_shape: Shape, **kwargs: Any) -> Array:
    return _data_grad(grad, offset, mask, weight, data_shape, kwargs)


@modulated_convolution.gradient("offset")
def _(grad: Array, data: Array, offset: Array, mask: Array, weight: Array, **kwargs: Any) -> Array:
    return _offset_grad(grad, data, offset, mask, weight, kwargs)


@modulated_convolution.gradient("mask")
def _(grad: Array, data: Array, offset: Array, weight: Array, mask_shape: Shape, **kwargs: Any) -> Array:
    products = _samples_grad(grad, weight, kwargs) * _samples(data, offset, True, kwargs)
    return products.sum(axis=-1).transpose(0, 5, 3, 4, 1, 2).reshape(mask_shape)


@modulated_convolution.gradient("weight")
def _(grad: Array, data: Array, offset: Array, mask: Array, **kwargs: Any) -> Array:
    return _weight_grad(grad, data, offset, mask, kwargs)


for _operator in deformable_convolution, modulated_convolution:
    _operator.register_shape(_shapes)
    _operator.gradient("bias")(lambda grad: sum_except(grad, 1))
