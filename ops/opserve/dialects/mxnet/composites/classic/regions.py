"""Boxes: their targets for training, their matching, and pooling over rotated or deformed ones."""

from typing import Any

from opserve.base.arrays import Array, Namespace
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import (
    TWO_OUTPUTS,
    arange,
    require_floats,
    require_shape,
    whole,
)
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import exact_quotient, require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


@composite("_contrib_box_encode", outputs=TWO_OUTPUTS)
def box_encode(
    samples: Tensor, matches: Tensor, anchors: Tensor, refs: Tensor, means: Tensor, stds: Tensor
) -> Any:
    """The offsets from each positive sample's anchor to its matched box, and a mask of those samples."""
    require_floats(samples=samples, matches=matches, anchors=anchors, refs=refs, means=means, stds=stds)
    require_rank(samples.shape, "samples", 2)
    require_rank(refs.shape, "refs", 3)
    require_shape(matches, "matches", samples.shape)
    require_shape(anchors, "anchors", (*samples.shape, 4))
    require_shape(refs, "refs", (samples.shape[0], refs.shape[1], 4))
    require_shape(means, "means", (4,))
    require_shape(stds, "stds", (4,))
    is_positive = samples[..., None] > 0.5
    matched = np.take_along_axis(refs, whole(np.where(is_positive, matches[..., None], 0)), 1)
    anchor_size, size = (x[..., 2:] - x[..., :2] for x in (anchors, matched))
    moves = (matched[..., :2] + size / 2 - anchors[..., :2] - anchor_size / 2) / anchor_size
    offsets = (np.concatenate([moves, np.log(size / anchor_size)], 2) - means) / stds
    mask = np.broadcast_to(is_positive, anchors.shape)
    return apply("BlockGrad", np.where(mask, offsets, 0)), mask.astype(anchors.dtype)


@builtin("_contrib_bipartite_matching", shape="(...,n,m)->(...,n),(...,m)", outputs=TWO_OUTPUTS)
def bipartite_matching(
    data: Array, *, is_ascend: bool = False, threshold: float, topk: int = -1, xp: Namespace
) -> Any:
    """Pair rows and columns greedily by score. Gives each row's column and each column's row, or -1."""
    *batch, height, width = data.shape
    scores, least = (-data, -threshold) if is_ascend else (data, threshold)
    scores = xp.where(scores > least, scores, -xp.inf)
    by_row, by_column = xp.full((*batch, height), -1), xp.full((*batch, width), -1)
    for _ in range(min(height, width, topk + 1 if topk > 0 else height)):  # MXNet stops one late
        flat = scores.reshape(*batch, height * width)
        best, is_left = flat.argmax(-1)[..., None], flat.max(-1)[..., None] > -xp.inf
        row, column = best // width, best % width
        in_row, in_column = is_left & (xp.arange(height) == row), is_left & (xp.arange(width) == column)
        by_row, by_column = xp.where(in_row, column, by_row), xp.where(in_column, row, by_column)
        scores = xp.where(in_row[..., None] | in_column[..., None, :], -xp.inf, scores)
    return by_row, by_column


bipartite_matching.flat()


def _require_regions(data: Tensor, rois: Tensor, columns: int) -> None:
    require_rank(data.shape, "data", 4)
    require_rank(rois.shape, "rois", 2)
    same(rois.shape[1], columns, "the number of columns in rois and in a region")
    for size in data.shape[2:]:
        require(size >= 1, "the images can't be empty")


def _neighbours(place: Tensor, size: Any) -> list[tuple[Tensor, Tensor]]:
    last = np.asarray(size - 1, place.dtype)
    place = np.clip(place, 0, last)
    before = np.floor(place)
    return [(whole(before), 1 - (place - before)), (whole(np.minimum(before + 1, last)), place - before)]


def _bilinear(data: Tensor, image: Tensor, channel: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """Outside, the nearest point of the image counts."""
    return sum(
        data[image, channel, row, column] * (row_share * column_share)
        for row, row_share in _neighbours(y, data.shape[2])
        for column, column_share in _neighbours(x, data.shape[3])
    )


def _is_within(data: Tensor, y: Tensor, x: Tensor, margin: float) -> Tensor:
    last_y, last_x = (np.asarray(size - 1, y.dtype) for size in data.shape[2:])
    return (y >= -margin) & (y <= last_y + margin) & (x >= -margin) & (x <= last_x + margin)


def _on_axis(values: Tensor, axis: int) -> Tensor:
    """Of (region, channel, bin's row, bin's column, sample's row, sample's column)."""
    return np.expand_dims(values, tuple(other for other in range(6) if other != axis))


def _steps(count: Any, axis: int, like: Tensor) -> Tensor:
    return _on_axis(arange(count).astype(like.dtype), axis)


@composite("_contrib_RROIAlign", indices=["rois"], withheld=["rois"], differs="Has a gradient.")
def rotated_align(
    data: Tensor,
    rois: Tensor,
    *,
    pooled_size: tuple[Positive, Positive],
    spatial_scale: float,
    sampling_ratio: int = -1,
) -> Tensor:
    """`_contrib_ROIAlign` for rotated regions, each (image, center x, center y, width, height, degrees)."""
    require_floats(data=data, rois=rois)
    _require_regions(data, rois, 6)
    image, *box, degrees = (_on_axis(apply("BlockGrad", rois)[:, column], 0) for column in range(6))
    center_x, center_y, width, height = (x * spatial_scale for x in box)

    def from_center(extent: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """The samples' places along one side, and their weights. Smaller regions leave some unused."""
        extent = np.maximum(extent, 1)
        size = extent / pooled_size[axis]
        if sampling_ratio > 0:
            count, samples = sampling_ratio, _steps(sampling_ratio, 4 + axis, size)
        else:
            count = np.ceil(size)
            samples = _on_axis(
                apply("np::count_to", whole(count.max(initial=1))).astype(size.dtype), 4 + axis
            )
        places = (_steps(pooled_size[axis], 2 + axis, size) + (samples + 0.5) / count) * size - extent / 2
        return places, (samples < count).astype(size.dtype) / count

    (down, row_weights), (right, column_weights) = from_center(height, 0), from_center(width, 1)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    y, x = center_y + down * cos - right * sin, center_x + right * cos + down * sin
    values = _bilinear(data, whole(image), _on_axis(arange(data.shape[1]), 1), y, x)
    return (values * (_is_within(data, y, x, 1) * row_weights * column_weights)).sum((4, 5))


@composite(
    "_contrib_DeformablePSROIPooling",
    arguments=lambda no_trans: ["data", "rois", "trans"][: 3 - no_trans],
    indices=["rois"],
)
def deformable_pooling(
    data: Tensor,
    rois: Tensor,
    trans: Tensor,
    *,
    spatial_scale: float,
    output_dim: Positive,
    group_size: Positive,
    pooled_size: Positive,
    part_size: Count = 0,
    sample_per_part: Positive = 1,
    trans_std: float = 0.0,
    no_trans: bool = False,
) -> Tensor:
    """Position-sensitive average pooling, whose bins `trans` moves by shares of their region's size."""
    require_floats(data=data, rois=rois, trans=trans)
    _require_regions(data, rois, 5)
    require(data.shape[1] >= output_dim * group_size**2, "data needs output_dim × group_size² channels")
    image, *corners = (_on_axis(apply("BlockGrad", rois)[:, column], 0) for column in range(5))
    left, top, right, bottom = (apply("round", x) for x in corners)
    bins, channels, moves = arange(pooled_size), arange(output_dim), [0, 0]
    if not no_trans:
        require_rank(trans.shape, "trans", 4)
        side, classes = part_size or pooled_size, exact_quotient(trans.shape[1], 2, "trans's channels")
        require_shape(trans, "trans", (rois.shape[0], 2 * classes, side, side))
        owners, parts = (
            channels // exact_quotient(output_dim, classes, "output_dim"),
            bins * side // pooled_size,
        )
        moves = [trans[:, 2 * owners + axis][:, :, parts[:, None], parts, None, None] for axis in (1, 0)]

    def places(first: Tensor, last: Tensor, axis: int) -> Tensor:
        start = first * spatial_scale - 0.5
        extent = np.maximum((last + 1) * spatial_scale - 0.5 - start, 0.1)
        size = extent / pooled_size
        corner = _steps(pooled_size, 2 + axis, size) * size + start + moves[axis] * trans_std * extent
        return corner + _steps(sample_per_part, 4 + axis, size) * (size / sample_per_part)

    y, x, groups = places(top, bottom, 0), places(left, right, 1), bins * group_size // pooled_size
    channel = (_on_axis(channels, 1) * group_size + _on_axis(groups, 2)) * group_size + _on_axis(groups, 3)
    counted = _is_within(data, y, x, 0.5).astype(data.dtype)
    total = (_bilinear(data, whole(image), channel, y, x) * counted).sum((4, 5))
    return total / np.maximum(counted.sum((4, 5)), 1)
