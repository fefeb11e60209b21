"""Faster R-CNN's region proposals. Its corners name whole pixels, so a box is x2 - x1 + 1 wide."""

from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, DType, Namespace, is_recorded, widened
from opserve.base.errors import InvalidInput
from opserve.composites.interpolation import counting
from opserve.dialects.mxnet.operators.detection.boxes import (
    cells,
    convert,
    decode,
    marked_first,
    rows_at,
    surviving,
)
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.boxes import best_places

_Factors: TypeAlias = tuple[Annotated[float, msgspec.Meta(gt=0)], ...]


def _cell_anchors(stride: int, scales: _Factors, ratios: _Factors, dtype: DType) -> Array:
    """The corners around the first cell of a map: each ratio at each scale."""
    aspects = np.array(ratios, "float32")
    widths = np.floor(np.sqrt(np.floor(stride**2 / aspects)) + 0.5)
    sizes = np.stack([widths, np.floor(widths * aspects + 0.5)], axis=-1)
    halves = (sizes[:, None] * np.array(scales, dtype)[:, None] - 1).reshape(-1, 2) / 2
    return (np.concatenate([-halves, halves], axis=1) + (stride - 1) / 2).astype(dtype)


def propose(
    cls_prob: Array,
    bbox_pred: Array,
    im_info: Array,
    *,
    rpn_pre_nms_top_n: int = 6000,
    rpn_post_nms_top_n: Positive = 300,
    threshold: float = 0.7,
    rpn_min_size: int = 16,
    scales: _Factors = (4, 8, 16, 32),
    ratios: _Factors = (0.5, 1, 2),
    feature_stride: Positive = 16,
    output_score: bool = False,
    iou_loss: bool = False,
    xp: Namespace,
) -> list[Array]:
    """The best regions of each image, as rows of (image, x1, y1, x2, y2). It passes no gradient.

    `im_info` gives an image's height, width and scale. Boxes below `rpn_min_size` times that scale, and
    those from cells beyond the image, rank last. If too few survive, they repeat to fill the result.
    With `iou_loss`, `bbox_pred` moves the anchors' corners, and not their centers and sizes.
    """
    if not is_recorded(im_info) and not (xp.isfinite(im_info) & (im_info >= 0)).all():
        raise InvalidInput("im_info must be finite and not negative")
    bbox_pred, (batch, _, height, width) = widened(bbox_pred), cls_prob.shape
    dtype, wanted = bbox_pred.dtype, rpn_post_nms_top_n
    corners, grid = (
        _cell_anchors(feature_stride, scales, ratios, dtype),
        cells(bbox_pred, height, width, dtype),
    )
    count, last_pixel = height * width * len(corners), xp.asarray([0, 0, 1, 1], dtype)
    anchors = (grid * feature_stride + xp.asarray(corners)).reshape(count, 4)
    offsets = bbox_pred.transpose(0, 2, 3, 1).reshape(batch, count, 4)
    if iou_loss:
        boxes = anchors + offsets
    else:
        boxes = decode(offsets, convert(anchors + last_pixel, "corner", "center"), (1, 1, 1, 1)) - last_pixel

    im_info = im_info.astype(dtype, copy=False)[:, None]
    extents, least = im_info[..., [1, 0, 1, 0]], rpn_min_size * im_info[..., 2:]
    boxes = xp.maximum(xp.minimum(boxes, extents - 1), 0)
    on_image = (grid < xp.floor(extents / feature_stride)[:, None, None]).all(-1)
    scores = xp.where(on_image, widened(cls_prob)[:, len(corners) :].transpose(0, 2, 3, 1), -1)
    is_small = xp.minimum(boxes[..., 2] - boxes[..., 0], boxes[..., 3] - boxes[..., 1]) + 1 < least[..., 0]
    boxes = xp.where(is_small[..., None], boxes + least * (last_pixel - 0.5), boxes)
    scores = xp.where(is_small, -1, scores.reshape(batch, count))

    order = applied(best_places, scores, xp.ones_like(is_small), most=rpn_pre_nms_top_n)
    candidates = rows_at(boxes, order) + last_pixel
    stays = surviving(candidates, xp.ones_like(order, bool), None, overlap=threshold, enough=wanted)
    turns = counting(order, wanted) % stays.sum(1, keepdims=True)  # too few repeat
    kept = rows_at(order, rows_at(marked_first(stays), turns))
    images = xp.broadcast_to(counting(boxes, batch)[:, None, None], (batch, wanted, 1))
    rois = xp.concatenate([images, rows_at(boxes, kept)], -1).reshape(batch * wanted, 5)
    return [rois, rows_at(scores, kept).reshape(batch * wanted, 1)] if output_score else [rois]


def _shapes(
    cls_prob: Shape, *, scales: _Factors, ratios: _Factors, rpn_post_nms_top_n: int
) -> dict[str, Shape]:
    require_rank(cls_prob, "cls_prob", 4)
    (batch, _, height, width), anchors = cls_prob, len(scales) * len(ratios)
    if not anchors:
        raise InvalidInput(f"needs at least one scale and one ratio, got {scales} and {ratios}")
    for size in height, width:
        require(size >= 1, f"cls_prob's height and width must be at least 1, got {size}")
    return {
        "cls_prob": (batch, 2 * anchors, height, width),
        "bbox_pred": (batch, 4 * anchors, height, width),
        "im_info": (batch, 3),
        "output": (batch * rpn_post_nms_top_n, 5),
        "score": (batch * rpn_post_nms_top_n, 1),
    }


for _name, _aliases in ("_contrib_Proposal", ["Proposal"]), ("_contrib_MultiProposal", []):
    _operator = builtin(
        _name,
        aliases=_aliases,
        withheld=["bbox_pred"],
        outputs=["output", "score"],
        active_outputs=lambda output_score: ["output", "score"] if output_score else ["output"],
        differs="Boxes with equal scores keep their order, which MXNet leaves open. "
        "Proposal takes a batch of any size, as MultiProposal does.",
    )(propose)
    _operator.register_shape(_shapes)
    _operator.flat()
