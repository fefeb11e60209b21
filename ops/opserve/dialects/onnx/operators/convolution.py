"""Convolutions. `conv` is also a plain function of float tensors, for the quantized ones to call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opserve.base.errors import ShapeMismatch
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.windows import (
    LAYER_RANKS,
    Sliding,
    axes_of_window,
    fits_even_padding,
    fold,
    padded,
    per_axis,
    per_channel,
    reframed,
    share_before,
    slides_over,
    unfold,
)
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, exact_quotient, product, require, same
from opserve.operators.solver import plain
from opserve.primitives.layers.windows import Margins, Slide, Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import sizes_of, values_of
from opserve.tracing.stand_in import apply


@dataclass(kw_only=True)
class Convolving(Sliding):
    group: Positive = 1
    kernel_shape: Steps = ()


def kernel_of(weight: Tensor, kernel_shape: Steps) -> Steps:
    kernel = kernel_shape or tuple(map(int, weight.shape[2:]))
    if len(kernel) != weight.ndim - 2:
        raise ShapeMismatch(f"kernel_shape {kernel} doesn't fit a weight of {weight.ndim} dimensions")
    for given, size in zip(kernel, weight.shape[2:], strict=True):
        same(given, size, "kernel_shape and the weight's sizes")
    return kernel


def _layer(name: str, x: Tensor, w: Tensor, b: Tensor, slides: Sequence[Slide], **kwargs: Any) -> Tensor:
    kernel, stride, dilate = zip(*((s.kernel, s.stride, s.dilation) for s in slides), strict=True)
    inputs = (x, w) if b is None else (x, w, b)
    return apply(name, *inputs, kernel=kernel, stride=stride, dilate=dilate, no_bias=b is None, **kwargs)


def _biased(y: Tensor, b: Tensor) -> Tensor:
    return y if b is None else y + per_channel(b, y)


def filtered(patches: Tensor, w: Tensor, b: Tensor, group: int) -> Tensor:
    """A convolution's result, from patches as `unfold` gives them."""
    batch, channels, _, *positions = patches.shape
    same(channels, w.shape[1] * group, "the channels of the data and of the weight's groups")
    depth, filters = product(w.shape[1:]), exact_quotient(w.shape[0], group, "the filters")
    y = w.reshape(group, filters, depth) @ patches.reshape(batch, group, depth, product(positions))
    return _biased(y.reshape(batch, w.shape[0], *positions), b)


def spread_out(x: Tensor, w: Tensor, b: Tensor, slides: Sequence[Slide], group: int) -> Tensor:
    """A transposed convolution's result, from one product and `fold`."""
    batch, filters = x.shape[0], int(w.shape[1]) * group
    depth = exact_quotient(same(x.shape[1], w.shape[0], "the channels"), group, "the channels")
    patches = w.reshape(group, depth, -1).mT @ x.reshape(batch, group, depth, product(x.shape[2:]))
    return _biased(fold(patches.reshape(batch, filters, product(w.shape[2:]), *x.shape[2:]), slides), b)


@onnx_op("Conv")
def conv(x: Tensor, w: Tensor, b: Tensor = None, *, window: Convolving) -> Tensor:
    slides, group = window.over(x.shape[2:], kernel_of(w, window.kernel_shape)), window.group
    if len(slides) not in LAYER_RANKS or not isinstance(w.shape[0], int):
        return filtered(unfold(x, slides), w, b, group)
    is_even = all(map(fits_even_padding, slides))
    x, pad = (x, [slide.before for slide in slides]) if is_even else (padded(x, slides), [])
    return _layer("Convolution", x, w, b, slides, pad=pad, num_filter=w.shape[0], num_group=group)


@onnx_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor = None,
    *,
    window: Convolving,
    output_padding: Margins = (),
    output_shape: Steps = (),
) -> Tensor:
    auto_pad, pads = window.auto_pad, () if window.auto_pad == "VALID" else window.pads
    axes = axes_of_window(
        x.shape[2:], kernel_of(w, window.kernel_shape), window.strides, window.dilations, pads
    )
    extras = per_axis("output_padding", output_padding, len(axes), 0)
    targets = per_axis(
        "output_shape", output_shape[2:] if len(output_shape) == x.ndim else output_shape, len(axes), 0
    )
    slides = []
    before: Dim
    for axis, extra, target in zip(axes, extras, targets, strict=True):
        whole = (axis.size - 1) * axis.stride + axis.span + extra
        if target or auto_pad.startswith("SAME"):
            size = target or axis.size * axis.stride
            before = share_before(whole - size, auto_pad)
        else:
            size, before = whole - axis.before - axis.after, axis.before
            require(size >= 1, f"the pads leave nothing of a size of {whole}")
        slides.append(axis.slide(size, axis.size, before))
    return _transposed(x, w, b, slides, window.group)


def _transposed(x: Tensor, w: Tensor, b: Tensor, slides: Sequence[Slide], group: int) -> Tensor:
    """The slides are those of the convolution that this transposes."""
    if len(slides) not in LAYER_RANKS:
        return spread_out(x, w, b, slides, group)
    options = {"num_filter": int(w.shape[1]) * group, "num_group": group}
    pad = [slide.before for slide in slides]
    adj = [plain(slide.before - slide.after) for slide in slides]
    if all(
        isinstance(s.before, int) and extra in range(s.stride) for s, extra in zip(slides, adj, strict=True)
    ):
        return _layer("Deconvolution", x, w, b, slides, pad=pad, adj=adj, **options)
    whole = _layer("Deconvolution", x, w, None, slides, **options)
    return _biased(reframed(whole, pad, [slide.size for slide in slides]), b)


@onnx_op("Col2Im")
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Steps = (),
    pads: Margins = (),
    strides: Steps = (),
) -> Tensor:
    kernel = tuple(values_of(block_shape).tolist())
    slides = slides_over(tuple(sizes_of(image_shape)), kernel, strides, dilations, pads)
    batch, rows, blocks = columns.shape
    channels = exact_quotient(rows, product(kernel), "the input's rows")
    return fold(columns.reshape(batch, channels, product(kernel), blocks), slides)
