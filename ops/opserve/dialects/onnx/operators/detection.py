"""Regions of interest, and choosing among boxes."""

import functools
from typing import Literal

from opserve.composites.interpolation import Tap, sample_count, samples_in_bins, taps_within, weighted_corners
from opserve.dialects.onnx.operators.normalization import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


@onnx_op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: tuple[Positive, Positive], spatial_scale: float = 1.0
) -> Tensor:
    return apply("ROIPooling", x, rois, pooled_size=pooled_shape, spatial_scale=spatial_scale)


@onnx_op("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: Positive = 1,
    output_width: Positive = 1,
    sampling_ratio: Count = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    aligned, bins = (
        opset >= 16 and coordinate_transformation_mode == "half_pixel",
        (output_height, output_width),
    )
    images = apply("np::arange", count=x.shape[0])[batch_indices]  # which checks them
    rois = widened(rois)
    corners = rois * spatial_scale - (0.5 if aligned else 0)
    starts, extents = corners[:, 1::-1], corners[:, :1:-1] - corners[:, 1::-1]  # along y, then x
    extents = extents if aligned else np.maximum(extents, 1)
    if mode == "avg":
        rows = np.concatenate([images[:, None].astype(rois.dtype), rois], 1)
        options = {"spatial_scale": spatial_scale, "sample_ratio": sampling_ratio, "aligned": aligned}
        y = apply("_contrib_ROIAlign", x, rows, pooled_size=bins, rois_gradient=True, **options)
    else:
        rows, columns = (
            _samples(starts[:, axis], extents[:, axis], axis, bins[axis], x.shape[2 + axis], sampling_ratio)
            for axis in (0, 1)
        )
        # ONNX takes the largest of the four weighted corners, and not of their sums.
        terms = weighted_corners(x, images[:, None, None, None, None], [rows, columns])
        y = np.moveaxis(functools.reduce(np.maximum, terms).max((2, 4)), -1, 1)
    return y if sampling_ratio else np.where((extents > 0).all(1)[:, None, None, None], y, 0)


def _samples(start: Tensor, extent: Tensor, axis: int, bins: int, size: Dim, ratio: int) -> list[Tap]:
    """Along one axis of (regions, bins along y, their samples, bins along x, their samples)."""
    step = (extent / bins)[:, None, None]
    places, _ = samples_in_bins(start[:, None, None], step, bins, sample_count(step, ratio))
    places = np.expand_dims(places, (1, 2) if axis else (3, 4))
    return taps_within(np.clip(places, 0, size - 1), size, (places >= -1) & (places <= size))


@onnx_op("NonMaxSuppression", own_dtype=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Tensor = None,
    iou_threshold: Tensor = None,
    score_threshold: Tensor = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        corners = [first - second / 2, first + second / 2]
    else:
        corners = [np.minimum(first, second), np.maximum(first, second)]
    thresholds = (
        _scalar(x, default, scores.dtype) for x, default in ((iou_threshold, 0), (score_threshold, -np.inf))
    )
    most = _scalar(max_output_boxes_per_class, 0, "int64")
    return apply("np::best_boxes", np.concatenate(corners, -1), scores, *thresholds, most)


def _scalar(tensor: Tensor, default: float, dtype: object) -> Tensor:
    return as_stand_in(default if tensor is None or tensor.size == 0 else tensor).reshape(()).astype(dtype)
