"""Regions of interest, each pooled to a fixed number of bins. A row of `rois` is (image, x1, y1, x2, y2)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, DType, namespace, widened
from opserve.base.errors import InvalidInput, TooLarge
from opserve.base.limits import limits
from opserve.composites.interpolation import counting, sample_count, samples_in_bins, taps_within
from opserve.dialects.mxnet.operators.sampling.bins import Bins
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim, Shape, exact_quotient, require_rank

_Size: TypeAlias = tuple[int, ...]
_Scale: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]

_DIFFERS = "A region whose image index is outside the batch gives zeros, where MXNet's result is undefined."
_SPARE_SAMPLES = 1 << 20  # allowed in any call; more must be in proportion to the pixels
_SAMPLES_PER_PIXEL = 4


def _images(rois: Array, batch: int) -> list[int]:
    """The image that each region lies in; negative where there is no such image."""
    if not namespace(rois).isfinite(rois).all():
        raise InvalidInput("rois must be finite")
    return [int(image) if image < batch else -1 for image in rois[:, 0].tolist()]


def _spans(rois: Array, data: DType) -> tuple[Array, Array]:
    """Where the regions start and end, as two columns: along y, and along x."""
    rois = rois.astype("float64" if "float64" in (rois.dtype, data) else "float32")
    return rois[:, 2::2], rois[:, 1::2]


def _round(x: Array) -> Array:
    """With halves away from zero."""
    xp = namespace(x)
    return xp.trunc(x + xp.copysign(0.5, x))


def _edges(extent: Array, bins: int) -> Array:
    """The bins' edges, from the start of each region. Their rounding decides which pixels a bin takes."""
    return counting(extent, bins + 1) * (extent / bins)[:, None]


def _pooled_shapes(data: Shape, rois: Shape, size: _Size, planes: int = 1) -> dict[str, Shape]:
    require_rank(data, "data", 4)
    require_rank(rois, "rois", 2)
    channels: Dim = exact_quotient(data[1], planes, "data's number of channels")
    return {"rois": (rois[0], 5), "output": (rois[0], channels, *size)}


def _scratch(data: _Size, *, output_shape: _Size) -> int:
    """Each bin's weights or pixels, along both axes."""
    regions, _, rows, columns = output_shape
    return 2 * (regions + data[1]) * (rows * data[2] + columns * data[3])


def _bin_bounds(span: Array, bins: int, size: int) -> list[tuple[slice, Array, Array, int]]:
    """Along one axis, for each region: its bins that are on the image, their starts and stops, and the
    length of the longest."""
    xp = namespace(span)
    start, end = _round(span).T
    edges = _edges(xp.maximum(end - start + 1, 1), bins)
    first = (xp.floor(edges[:, :-1]) + start[:, None]).clip(0, size).astype("int64")
    stop = (xp.ceil(edges[:, 1:]) + start[:, None]).clip(0, size).astype("int64")
    on_image = map(slice, (stop == 0).sum(axis=1).tolist(), (first < size).sum(axis=1).tolist())
    regions = zip(on_image, first, stop, (stop - first).max(axis=1).tolist(), strict=True)
    return [(part, firsts[part], stops[part], longest) for part, firsts, stops, longest in regions]


def _bin_pixels(first: Array, stop: Array, longest: int) -> Array:
    """Each bin's pixels along one axis. A bin shorter than the longest repeats its last."""
    xp = namespace(first)
    return xp.minimum(first[:, None] + xp.arange(longest), stop[:, None] - 1).clip(0)


def _max_windows(data: Array, rois: Array, size: _Size, scale: float) -> Iterator[tuple[Any, Array, Array]]:
    """For each region: the index of its bins on the image, their pixels (rows, columns, taps), and which
    of them have any.

    Pixels are numbered through the batch.
    """
    batch, _, height, width = data.shape
    images, (y_span, x_span) = _images(rois, batch), _spans(rois, data.dtype)
    rows, columns = _bin_bounds(y_span * scale, size[0], height), _bin_bounds(x_span * scale, size[1], width)
    for region, image in enumerate(images):
        (down, top, bottom, tallest), (across, left, right, widest) = rows[region], columns[region]
        if image >= 0 and tallest and widest:
            y, x = _bin_pixels(top, bottom, tallest), _bin_pixels(left, right, widest)
            pixels = (image * height + y[:, None, :, None]) * width + x[:, None, :]
            filled = (bottom > top)[:, None] & (right > left)
            yield (region, down, across), pixels.reshape(len(y), len(x), tallest * widest), filled[..., None]


def _pixel_rows(data: Array) -> Array:
    batch, channels, height, width = data.shape
    return (
        namespace(data).ascontiguousarray(np.moveaxis(data, 1, -1)).reshape(batch * height * width, channels)
    )


@builtin("ROIPooling", indices=["rois"], scratch=_scratch)
def roi_pooling(
    data: Array, rois: Array, *, pooled_size: tuple[Positive, Positive], spatial_scale: _Scale
) -> Array:
    """The maximum in each bin of each region, whose corners are scaled and then rounded to pixels.

    A row of `rois` is (image, x1, y1, x2, y2). What lies outside the images gives zeros.
    """
    xp, table = namespace(data), _pixel_rows(data)
    output = xp.zeros((len(rois), *pooled_size, data.shape[1]), data.dtype)
    for bins, pixels, filled in _max_windows(data, rois, pooled_size, spatial_scale):
        output[bins] = xp.where(filled, table.take(pixels, axis=0).max(axis=2), 0)
    return np.moveaxis(output, -1, 1)


@roi_pooling.register_shape
def _(data: Shape, rois: Shape, *, pooled_size: _Size) -> dict[str, Shape]:
    return _pooled_shapes(data, rois, pooled_size)


@roi_pooling.gradient("data")
def _(grad: Array, data: Array, rois: Array, *, pooled_size: _Size, spatial_scale: float) -> Array:
    xp, table, grad = namespace(data), _pixel_rows(data), np.moveaxis(widened(grad), 1, -1)
    total, channels = xp.zeros(table.size, grad.dtype), data.shape[1]
    for bins, pixels, filled in _max_windows(data, rois, pooled_size, spatial_scale):
        winners = xp.take_along_axis(pixels, table.take(pixels, axis=0).argmax(axis=2), axis=2)
        places = winners * channels + xp.arange(channels)
        xp.add.at(total, places.ravel(), xp.where(filled, grad[bins], 0).ravel())
    return np.moveaxis(total.reshape(len(data), *data.shape[2:], channels), -1, 1)


def _align_weights(
    span: Array, bins: int, size: int, sample_ratio: int, aligned: bool, moved: int | None
) -> Array:
    """Along one axis: each pixel's weight in the mean of each bin's evenly spaced samples.

    With `moved`, the weights' slopes as the regions' starts (0) or ends (1) move.
    """
    xp = namespace(span)
    start, end = (span - 0.5 if aligned else span).T[..., None, None]
    step = (end - start if aligned else xp.maximum(end - start, 1)) / bins
    count = sample_count(step, sample_ratio)
    most = count if isinstance(count, int) else int(count.max())
    if most > _SAMPLES_PER_PIXEL * size and len(span) * bins * most > _SPARE_SAMPLES:
        raise TooLarge(f"a bin takes {most:,} samples along an axis of only {size:,} pixels")
    limits.check_memory(64 * len(span) * bins * most)  # the data decides this, so `scratch` can't
    places, shares = samples_in_bins(start, step, bins, count)
    taps = taps_within(places, size, (places >= -1) & (places <= size))
    if moved is not None:
        stretch, _ = samples_in_bins(0, xp.full_like(step, 1 / bins), bins, count)  # of the way to the end
        stretch = stretch if aligned else stretch * (end - start > 1)
        pace = stretch if moved else 1 - stretch
        taps = [(taps[0][0], -pace), (taps[1][0], pace)]
    weights = xp.zeros((len(span), bins, size + 1), span.dtype)
    rows = xp.arange(len(span) * bins).reshape(len(span), bins, 1) * (size + 1)
    for pixels, weight in taps:
        xp.add.at(weights.ravel(), (rows + pixels).ravel(), (weight * shares).ravel())
    return weights[..., :size]


@dataclass
class _Alignment:
    """ROIAlign's kwargs."""

    pooled_size: _Size
    spatial_scale: float
    sample_ratio: int
    position_sensitive: bool
    aligned: bool
    rois_gradient: bool = False

    def bins(self, rois: Array, data_shape: _Size, dtype: DType, moved: Any = (None, None)) -> Bins:
        """`moved` is that of `_align_weights`, along y and along x."""
        images, axes = (
            _images(rois, data_shape[0]),
            (_spans(rois, dtype), self.pooled_size, data_shape[2:], moved),
        )
        rows, columns = (
            _align_weights(span * self.spatial_scale, bins, size, self.sample_ratio, self.aligned, end)
            for span, bins, size, end in zip(*axes, strict=True)
        )
        return Bins(images, rows, columns, self.pooled_size if self.position_sensitive else (1, 1))


def _fixed_rois(rois_gradient: bool) -> list[str]:
    return [] if rois_gradient else ["rois"]


@builtin(
    "_contrib_ROIAlign",
    indices=_fixed_rois,
    withheld=_fixed_rois,
    mixed=["rois"],
    scratch=_scratch,
    differs=f"{_DIFFERS} With `rois_gradient`, which MXNet lacks, the regions' corners have a gradient.",
)
def roi_align(
    data: Array,
    rois: Array,
    *,
    pooled_size: tuple[Positive, Positive],
    spatial_scale: _Scale,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
    rois_gradient: bool = False,
) -> Array:
    """The mean of bilinear samples in each bin of each region.

    A bin has `sample_ratio` samples along each axis or, by default, about one per pixel. `aligned` puts
    pixels' centers at half-integers. With `position_sensitive`, each bin reads channels of its own.
    """
    alignment = _Alignment(pooled_size, spatial_scale, sample_ratio, position_sensitive, aligned)
    return alignment.bins(rois, data.shape, data.dtype).pool(data)


@roi_align.register_shape
def _(data: Shape, rois: Shape, *, pooled_size: _Size, position_sensitive: bool) -> dict[str, Shape]:
    return _pooled_shapes(data, rois, pooled_size, math.prod(pooled_size) if position_sensitive else 1)


@roi_align.gradient("data")
def _(grad: Array, rois: Array, data_shape: _Size, **kwargs: Any) -> Array:
    return _Alignment(**kwargs).bins(rois, data_shape, grad.dtype).spread(grad, data_shape)


@roi_align.gradient("rois", when=lambda rois_gradient: rois_gradient)
def _(grad: Array, data: Array, rois: Array, **kwargs: Any) -> Array:
    alignment, corners = _Alignment(**kwargs), [(None, 0), (0, None), (None, 1), (1, None)]  # x1, y1, x2, y2
    changes = (alignment.bins(rois, data.shape, data.dtype, moved).pool(data) for moved in corners)
    pulls = [(grad * change).sum(axis=(1, 2, 3)) * alignment.spatial_scale for change in changes]
    return np.stack([np.zeros_like(pulls[0]), *pulls], 1)


def whole_pixel_weights(
    rois: Array, data_shape: Shape, dtype: DType, bins: int, scale: float
) -> Iterator[Array]:
    """Along y and then x, as (regions, bins, pixels): each pixel's weight in the mean of a bin's."""
    for span, size in zip(_spans(rois, dtype), data_shape[2:], strict=True):
        start, end = _round(span[:, 0]) * scale, (_round(span[:, 1]) + 1) * scale
        edges = (_edges(np.maximum(end - start, 0.1), bins) + start[:, None])[..., None]
        pixels = counting(span, size)
        inside = ((pixels >= np.floor(edges[:, :-1])) & (pixels < np.ceil(edges[:, 1:]))).astype(span.dtype)
        yield inside / inside.sum(axis=2, keepdims=True).clip(1)


def _whole_pixel_bins(
    rois: Array, data_shape: _Size, dtype: DType, bins: int, scale: float, groups: int
) -> Bins:
    images, (rows, columns) = (
        _images(rois, data_shape[0]),
        whole_pixel_weights(rois, data_shape, dtype, bins, scale),
    )
    return Bins(images, rows, columns, (groups or bins,) * 2)


def _position_scratch(data: _Size, *, output_shape: _Size) -> int:
    planes = data[0] * math.prod(output_shape[1:])
    return _scratch(data, output_shape=output_shape) + planes * data[2] * data[3]


@builtin("_contrib_PSROIPooling", indices=["rois"], scratch=_position_scratch, differs=_DIFFERS)
def ps_roi_pooling(
    data: Array,
    rois: Array,
    *,
    spatial_scale: _Scale,
    output_dim: Positive,
    pooled_size: Positive,
    group_size: Count = 0,
) -> Array:
    """R-FCN's pooling: the mean in each bin of each region, from the channels for that bin's position.

    There are `group_size` positions along each axis; by default, one for each bin.
    """
    return _whole_pixel_bins(rois, data.shape, data.dtype, pooled_size, spatial_scale, group_size).pool(data)


@ps_roi_pooling.register_shape
def _(data: Shape, rois: Shape, *, output_dim: int, pooled_size: int, group_size: int) -> dict[str, Shape]:
    require_rank(data, "data", 4)
    planes = (group_size or pooled_size) ** 2
    wanted = (data[0], output_dim * planes, *data[2:])
    return {"data": wanted} | _pooled_shapes(wanted, rois, (pooled_size, pooled_size), planes)


@ps_roi_pooling.gradient("data")
def _(
    grad: Array, rois: Array, data_shape: _Size, *, spatial_scale: float, pooled_size: int, group_size: int
) -> Array:
    bins = _whole_pixel_bins(rois, data_shape, grad.dtype, pooled_size, spatial_scale, group_size)
    return bins.spread(grad, data_shape)
