"""Reading images between their pixels, at places that are data."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from opserve.dialects.onnx.operators.convolution import filtered, kernel_of
from opserve.dialects.onnx.operators.normalization import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.windows import slides_over, tap_places
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, exact_quotient, maximum, product, same
from opserve.primitives.layers.windows import Margins, Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import sizes_of
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Mode: TypeAlias = Literal["nearest", "linear", "cubic", "bilinear", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]
Tap: TypeAlias = tuple[Tensor, Tensor]  # pixels along one axis, and their weights

_FAR = 2.0**40  # outside any image, and safe to cast


def cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def taps_around(
    places: Tensor, size: Dim, mode: Mode, padding: Padding, align_corners: bool = False
) -> list[Tap]:
    """The neighbours of places along one axis, brought inside the image."""
    start = np.rint(places) if mode == "nearest" else np.floor(places)
    share, first = places - start, np.fmin(np.fmax(start, -_FAR), _FAR).astype("int64")
    if mode == "nearest":
        weights = {0: np.ones_like(share)}
    elif mode.endswith("linear"):
        weights = {0: 1 - share, 1: share}
    else:
        weights = {step: cubic_weight(share - step if step <= 0 else step - share) for step in (-1, 0, 1, 2)}
    taps = []
    for step, weight in weights.items():
        pixels = first + step
        if padding == "zeros":
            weight = np.where((pixels >= 0) & (pixels < size), weight, 0)
        elif padding == "reflection":  # about the centers of the end pixels, or about their outer edges
            period = maximum(2 * size - 2, 1) if align_corners else 2 * size
            pixels = np.minimum(pixels % period, period - (not align_corners) - pixels % period)
        taps.append((np.clip(pixels, 0, size - 1), weight))
    return taps


def weighted_corners(x: Tensor, images: Tensor, taps: Sequence[Sequence[Tap]]) -> Iterator[Tensor]:
    """The terms of an interpolation, with the channels last. `images` broadcasts with each axis's taps."""
    table = np.moveaxis(x, 1, -1)
    for corner in itertools.product(*taps):
        pixels, weights = zip(*corner, strict=True)
        weight = functools.reduce(operator.mul, weights)[..., None]
        yield table[images, *pixels] * weight


def _sampled(x: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """Each image at its own places, as (batch, channels, *places)."""
    images = apply("np::arange", count=x.shape[0])[(..., *[None] * (taps[0][0][0].ndim - 1))]
    return np.moveaxis(functools.reduce(operator.add, weighted_corners(x, images, taps)), -1, 1)


@onnx_op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Tensor:
    same(grid.shape[0], x.shape[0], "the batch sizes of the data and the grid")
    same(grid.shape[-1], x.ndim - 2, "the grid's last size and the number of spatial axes")
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = widened(grid[..., -1 - axis]) + 1
        places = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        taps.append(taps_around(places, size, mode, padding_mode, bool(align_corners)))
    return _sampled(x, taps)


@onnx_op("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *sizes = sizes_of(size)
    rank, theta = len(sizes), widened(theta)
    same(batch, theta.shape[0], "the batch sizes of theta and size")
    columns = np.expand_dims(theta, tuple(range(1, 1 + rank)))
    grid = columns[..., same(theta.shape[2] - 1, rank, "the dimensions of theta and size")]
    for axis, length in enumerate(sizes):
        doubled = 2 * apply("np::arange", count=length).astype(theta.dtype)
        line = doubled / maximum(length - 1, 1) - 1 if align_corners else (doubled + 1) / length - 1
        grid = grid + line[(..., *[None] * (rank - axis))] * columns[..., rank - 1 - axis]
    return grid


@onnx_op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor = None,
    mask: Tensor = None,
    *,
    dilations: Steps = (),
    group: Positive = 1,
    kernel_shape: Steps = (),
    offset_group: Positive = 1,
    pads: Margins = (),
    strides: Steps = (),
) -> Tensor:
    """Each group of channels that shares offsets is read as an image of its own."""
    (batch, channels, *sizes), kernel = x.shape, kernel_of(w, kernel_shape)
    slides = slides_over(tuple(sizes), kernel, strides, dilations, pads)
    images, rank, positions = batch * offset_group, len(sizes), [slide.positions for slide in slides]
    shifts = widened(offset).reshape(images, *kernel, rank, *positions)
    taps = [
        taps_around(np.take(shifts, axis, 1 + rank) + place.astype(shifts.dtype), size, "linear", "zeros")
        for axis, (place, size) in enumerate(zip(tap_places(slides), sizes, strict=True))
    ]
    patches = _sampled(
        x.reshape(images, exact_quotient(channels, offset_group, "the channels"), *sizes), taps
    )
    if mask is not None:
        patches = patches * mask.reshape(images, 1, *kernel, *positions)
    return filtered(patches.reshape(batch, channels, product(kernel), *positions), w, b, group)
