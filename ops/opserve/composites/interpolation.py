"""Reading images between their pixels: at points, or along one axis at a time.

All of it runs on the arrays of any device, and on stand-ins, whose sizes may be names. So an operator that is
made of these needs no gradient, map rule or ONNX form of its own.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

from opserve.base.arrays import is_recorded, namespace, widened
from opserve.operators.shapes import Dim, maximum, product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Mode: TypeAlias = Literal["nearest", "linear", "cubic", "bilinear", "bicubic"]
Padding: TypeAlias = Literal["zeros", "border", "reflection"]
# Pixels along one axis, and their weights. The pixel past the last reads as zero, which a weight of zero
# would not make of an infinity.
Tap: TypeAlias = tuple[Tensor, Tensor]

_FAR = 2.0**40  # outside any image, and safe to cast


def counting(like: Tensor, count: Dim | Tensor, dtype: object = None) -> Tensor:
    """`np.arange`, on the device or in the trace that `like` is, and by default in its dtype."""
    dtype = dtype or like.dtype
    if not is_recorded(like):
        return namespace(like).arange(int(count), dtype=dtype)
    numbers = apply("np::count_to", count) if is_recorded(count) else apply("np::arange", count=count)
    return numbers.astype(dtype, copy=False)


def cubic_weight(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def taps_around(
    places: Tensor, size: Dim, mode: Mode = "linear", padding: Padding = "border", align_corners: bool = False
) -> list[Tap]:
    """The neighbours of places along one axis. On a pixel, the slope is that towards the next."""
    start = np.rint(places) if mode == "nearest" else np.floor(places)
    share, first = places - start, np.fmin(np.fmax(start, -_FAR), _FAR).astype("int64")
    if mode == "nearest":
        weights = {0: np.ones_like(share)}
    elif mode.endswith("linear"):
        weights = {0: 1 - share, 1: share}
    else:
        weights = {step: cubic_weight(share - step if step <= 0 else step - share) for step in (-1, 0, 1, 2)}

    def padded(pixels: Tensor) -> Tensor:
        if padding == "zeros":
            return np.where((pixels >= 0) & (pixels < size), pixels, size)
        if padding == "reflection":  # about the centers of the end pixels, or about their outer edges
            period = maximum(2 * size - 2, 1) if align_corners else 2 * size
            pixels = np.minimum(pixels % period, period - (not align_corners) - pixels % period)
        return np.maximum(np.minimum(pixels, size - 1), 0)

    return [(padded(first + step), weight) for step, weight in weights.items()]


def taps_within(places: Tensor, size: Dim, inside: Tensor) -> list[Tap]:
    """Linear taps whose edge pixels extend outwards as far as `inside` holds. Beyond is zero."""
    taps = taps_around(np.where(inside, places, 0), size)
    return [(np.where(inside, pixels, size), weights) for pixels, weights in taps]


def _total(terms: Iterable[Tensor]) -> Tensor:
    """Added up in the terms' own memory, so that no more than two exist at a time."""
    total = None
    for term in terms:
        if total is not None:
            term += total
        total = term
    return total


def along_axis(x: Tensor, axis: int, taps: Iterable[Tap], dtype: object = None) -> Tensor:
    """Resize one axis. The taps are vectors with an entry for each new pixel, and all lie on the image.

    The sums are in `dtype`, by default that of `x`. Only the pixels that are read are cast.
    """

    def term(pixels: Tensor, weights: Tensor) -> Tensor:
        values = x.take(pixels, axis).astype(dtype or x.dtype, copy=False)
        values *= weights.astype(values.dtype, copy=False)[(..., *[None] * (x.ndim - 1 - axis % x.ndim))]
        return values

    return _total(itertools.starmap(term, taps))


def weighted_corners(x: Tensor, images: Tensor, taps: Sequence[Sequence[Tap]]) -> Iterator[Tensor]:
    """The terms of `at_points`, one for each corner around the points."""
    padded = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(0, 1)] * len(taps), (0, 0)])
    table = padded.reshape(product(padded.shape[:-1]), x.shape[1])
    table = table.astype(np.promote_types(x.dtype, taps[0][0][1].dtype), copy=False)
    for corner in itertools.product(*taps):
        rows = images
        for (pixels, _), size in zip(corner, padded.shape[1:], strict=False):
            rows = rows * size + pixels
        values = table.take(rows, 0)
        values *= functools.reduce(operator.mul, (weights for _, weights in corner))[..., None]
        yield values


def at_points(x: Tensor, images: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """The channels at each point, on a last axis.

    `x` is (images, channels, *sizes). `images` says which one a point is in, and broadcasts with the taps of
    each spatial axis.
    """
    return _total(weighted_corners(x, images, taps))


def points_scratch(data: tuple[int, ...]) -> int:
    """The padded images of `at_points`. An empty image has them too, and they may be large."""
    return data[0] * data[1] * math.prod(size + 1 for size in data[2:])


def on_grid(x: Tensor, grid: Tensor, mode: Mode, padding: Padding, align_corners: bool) -> Tensor:
    """Each image at its own points. A grid is (batch, axes, *points), last axis first, from -1 to 1."""
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        shifted = widened(grid[:, -1 - axis]) + 1
        places = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
        taps.append(taps_around(places, size, mode, padding, align_corners))
    images = counting(x, x.shape[0], "int64")[(..., *[None] * (grid.ndim - 2))]
    return np.moveaxis(at_points(x, images, taps), -1, 1)


def affine_grid(matrices: Tensor, sizes: Sequence[Dim], align_corners: bool) -> Tensor:
    """The grid of each pixel's own place, as (batch, axes, axes + 1) matrices move it."""
    matrices, lines = widened(matrices), []
    for axis, size in enumerate(reversed(sizes)):
        doubled = 2 * counting(matrices, size)[(..., *[None] * axis)]
        lines.append(doubled / maximum(size - 1, 1) - 1 if align_corners else (doubled + 1) / size - 1)
    homogeneous = np.stack(np.broadcast_arrays(*lines, np.ones_like(lines[0])))
    return (matrices @ homogeneous.reshape(len(sizes) + 1, product(sizes))).reshape(
        *matrices.shape[:2], *sizes
    )


def samples_in_bins(start: Tensor, step: Tensor, bins: int, count: int | Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis of each region, `count` evenly spaced places in each bin, and their shares of its mean.

    The arguments are (regions, 1, 1), and the places (regions, bins, samples). A region with fewer samples
    than another repeats its last, with no share.
    """
    most = count
    if not isinstance(count, int):
        most = (count.max(initial=1) if is_recorded(count) else count.max()).astype("int64")
    samples = counting(step, most)
    within = (np.minimum(samples, count - 1) + 0.5) * step / count
    return start + counting(step, bins)[:, None] * step + within, (samples < count).astype(step.dtype) / count


def sample_count(step: Tensor, ratio: int) -> int | Tensor:
    """For bins this long: `ratio` if it is positive, and otherwise about one sample for each pixel."""
    return ratio if ratio > 0 else np.maximum(np.ceil(step), 1)
