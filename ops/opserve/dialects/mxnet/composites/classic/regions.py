"""Boxes: their targets for training, their matching, and pooling over rotated or deformed ones."""

from typing import Any

from opserve.base.arrays import Array, Namespace
from opserve.composites.base import composite
from opserve.composites.interpolation import at_points, counting, sample_count, samples_in_bins, taps_within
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


def _sampled(data: Tensor, images: Tensor, y: Tensor, x: Tensor, margin: float) -> tuple[Tensor, Tensor]:
    """The channels at points, and which of those are within `margin` of the image. Others read zero."""
    axes = [
        (at, size, (at >= -margin) & (at - margin <= size - 1))
        for at, size in zip((y, x), data.shape[2:], strict=True)
    ]
    return at_points(data, images, [taps_within(*axis) for axis in axes]), axes[0][2] & axes[1][2]


def _images(data: Tensor, numbers: Tensor) -> Tensor:
    return arange(data.shape[0])[whole(numbers)]  # which checks them


def _on_axis(values: Tensor, axis: int) -> Tensor:
    """Of (region, channel, bin's row, bin's column, sample's row, sample's column)."""
    return np.expand_dims(values, tuple(other for other in range(6) if other != axis))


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
    image, *box, degrees = (
        apply("BlockGrad", rois)[:, column, None, None, None, None] for column in range(6)
    )
    center_x, center_y, width, height = (x * spatial_scale for x in box)

    def from_center(extent: Tensor, bins: int) -> Any:
        extent = np.maximum(extent[..., 0, 0], 1)
        count = sample_count(extent / bins, sampling_ratio)
        return np.broadcast_arrays(*samples_in_bins(-extent / 2, extent / bins, bins, count))

    # The axes are (region, bin's row, sample's row, bin's column, sample's column).
    down, row_shares = (x[..., None, None] for x in from_center(height, pooled_size[0]))
    right, column_shares = (x[:, None, None] for x in from_center(width, pooled_size[1]))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    y, x = center_y + down * cos - right * sin, center_x + right * cos + down * sin
    values, _ = _sampled(data, _images(data, image), y, x, margin=1)
    return np.moveaxis((values * (row_shares * column_shares)[..., None]).sum((2, 4)), -1, 1)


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
        corner = (
            _on_axis(counting(size, pooled_size), 2 + axis) * size + start + moves[axis] * trans_std * extent
        )
        return corner + _on_axis(counting(size, sample_per_part), 4 + axis) * (size / sample_per_part)

    y, x, groups = places(top, bottom, 0), places(left, right, 1), bins * group_size // pooled_size
    channel = (_on_axis(channels, 1) * group_size + _on_axis(groups, 2)) * group_size + _on_axis(groups, 3)
    planes = data.reshape(data.shape[0] * data.shape[1], 1, *data.shape[2:])  # each point has its own channel
    values, counted = _sampled(planes, _images(data, image) * data.shape[1] + channel, y, x, margin=0.5)
    return values[..., 0].sum((4, 5)) / np.maximum(counted.astype(data.dtype).sum((4, 5)), 1)
