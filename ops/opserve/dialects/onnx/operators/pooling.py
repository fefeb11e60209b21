"""Pooling over windows and over whole images, and its inverse."""

import math
from collections.abc import Sequence
from typing import Any

from opserve.dialects.onnx.operators.normalization import root, widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.windows import (
    LAYER_RANKS,
    Sliding,
    are_inside,
    axes_of_window,
    fits_even_padding,
    padded,
    tap_places,
    unfold,
)
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import product
from opserve.primitives.layers.windows import Margins, Slide, Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import sizes_of
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


def _suits_layer(x: Tensor, slides: Sequence[Slide]) -> bool:
    return x.dtype.kind == "f" and len(slides) in LAYER_RANKS and all(s.dilation == 1 for s in slides)


def _layer(x: Tensor, slides: Sequence[Slide], kind: str, **kwargs: Any) -> Tensor:
    kernel, stride = [s.kernel for s in slides], [s.stride for s in slides]
    return apply("Pooling", x, kernel=kernel, stride=stride, pool_type=kind, **kwargs)


def _even_padding(slides: Sequence[Slide]) -> dict[str, Any] | None:
    """The kwargs with which the built-in layer has these windows, if there are any."""
    for convention in "valid", "full":
        if all(fits_even_padding(s, s.stride - 1 if convention == "full" else 0) for s in slides):
            return {"pad": [s.before for s in slides], "pooling_convention": convention}
    return None


def _pooled(x: Tensor, slides: Sequence[Slide], kind: str) -> Tensor:
    """The "sum" or the "max" of each window, in which padding takes no part."""
    fill = 0 if kind == "sum" else _lowest(x)
    if not _suits_layer(x, slides):
        return getattr(unfold(x, slides, fill), kind)(2)
    padding = _even_padding(slides)
    return _layer(x, slides, kind, **padding) if padding else _layer(padded(x, slides, fill), slides, kind)


def _lowest(x: Tensor) -> float:
    return -math.inf if x.dtype.kind == "f" else int(np.iinfo(x.dtype).min)


def _places_of_maxima(x: Tensor, maxima: Tensor, slides: Sequence[Slide], is_column_major: bool) -> Tensor:
    """Where in the flattened data each window's first maximum is."""
    sizes = x.shape[2:]
    steps = [product(sizes[:axis] if is_column_major else sizes[axis + 1 :]) for axis in range(len(sizes))]
    places, patches = tap_places(slides), unfold(x, slides)
    flat: Tensor = sum(place * step for place, step in zip(places, steps, strict=True))
    flat = flat.reshape(patches.shape[2:])
    inside = are_inside(places, sizes).reshape(flat.shape)
    first = np.argmax(inside & ~(patches < maxima[:, :, None]), 2, keepdims=True)
    images = np.arange(product(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(sizes))
    return np.take_along_axis(flat[None, None], first, 2)[:, :, 0] + images * product(sizes)


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    window: Sliding,
    kernel_shape: Steps,
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int = 1,
) -> Tensor:
    slides = window.over(x.shape[2:], kernel_shape, ceil_mode)
    maxima = _pooled(x, slides, "max")
    return (
        maxima if output_count == 1 else (maxima, _places_of_maxima(x, maxima, slides, bool(storage_order)))
    )


@onnx_op("AveragePool")
def average_pool(
    x: Tensor, *, window: Sliding, kernel_shape: Steps, ceil_mode: int = 0, count_include_pad: int = 0
) -> Tensor:
    slides = window.over(x.shape[2:], kernel_shape, ceil_mode)
    # What overhangs the padding in ceil_mode isn't counted, as in PyTorch. PyTorch has no dilated form, and
    # ONNX's reference counts whole windows there.
    rank, pads = len(slides), window.pads
    counts_all = window.auto_pad.startswith("SAME") or max(window.dilations, default=1) > 1
    ends = [s.after if counts_all else pads[rank + axis] if pads else 0 for axis, s in enumerate(slides)]
    counts_evenly = not count_include_pad or ends == [s.before for s in slides]
    if _suits_layer(x, slides) and counts_evenly and (padding := _even_padding(slides)):
        return _layer(x, slides, "avg", count_include_pad=bool(count_include_pad), **padding)
    counted = slides
    if count_include_pad:
        counted = [
            s._replace(size=s.before + s.size + end, before=0) for s, end in zip(slides, ends, strict=True)
        ]
    counts = math.prod(
        are_inside([place], (slide.size,)).sum(tuple(range(rank)))
        for place, slide in zip(tap_places(counted), counted, strict=True)
    )
    x = widened(x)
    return _pooled(x, slides, "sum") / np.maximum(counts, 1).astype(x.dtype)


@onnx_op("LpPool")
def lp_pool(
    x: Tensor, *, window: Sliding, kernel_shape: Steps, ceil_mode: int = 0, p: Positive = 2
) -> Tensor:
    slides = window.over(x.shape[2:], kernel_shape, ceil_mode)
    return root(_pooled(abs(widened(x)) ** p, slides, "sum"), p)


def _over_images(x: Tensor, kind: str) -> Tensor:
    if x.ndim - 2 in LAYER_RANKS:
        return apply("Pooling", x, pool_type=kind, global_pool=True)
    return getattr(x, "mean" if kind == "avg" else kind)(tuple(range(2, x.ndim)), keepdims=True)


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _over_images(x, "avg")


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _over_images(x, "max")


@onnx_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: Positive = 2) -> Tensor:
    return root(_over_images(abs(widened(x)) ** p, "sum"), p)


@onnx_op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor = None,
    *,
    kernel_shape: Steps,
    pads: Margins = (),
    strides: Steps = (),
) -> Tensor:
    """The indices are into the flattened output."""
    axes = axes_of_window(x.shape[2:], kernel_shape, strides, (), pads)
    sizes = [(axis.size - 1) * axis.stride + axis.taps - axis.before - axis.after for axis in axes]
    shape = (*x.shape[:2], *sizes) if output_shape is None else sizes_of(output_shape)
    return apply("np::scatter", np.zeros_like(x, shape=product(shape)), x, indices).reshape(shape)
