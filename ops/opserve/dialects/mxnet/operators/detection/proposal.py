"""Faster R-CNN's region proposals. Its corners name whole pixels, so a box is x2 - x1 + 1 wide."""

from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, DType, Namespace, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.dialects.mxnet.operators.detection.boxes import convert, decode
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.overlaps import best_first, survivors

_Factors: TypeAlias = tuple[Annotated[float, msgspec.Meta(gt=0)], ...]


def cell_anchors(stride: int, scales: _Factors, ratios: _Factors, dtype: DType) -> Array:
    """The corners around the first cell of a map: each ratio at each scale."""
    aspects = np.array(ratios, "float32")
    widths = np.floor(np.sqrt(np.floor(stride**2 / aspects)) + 0.5)
    sizes = np.stack([widths, np.floor(widths * aspects + 0.5)], axis=-1)
    halves = (sizes[:, None] * np.array(scales, dtype)[:, None] - 1).reshape(-1, 2) / 2
    return (np.concatenate([-halves, halves], axis=1) + (stride - 1) / 2).astype(dtype)


def _anchors(like: Array, stride: int, scales: _Factors, ratios: _Factors) -> Array:
    """Corners of shape (height, width, anchors, 4), around each cell of a map."""
    xp = namespace(like)
    corners = xp.asarray(cell_anchors(stride, scales, ratios, like.dtype))
    height, width = like.shape[2:]
    x, y = xp.meshgrid(*(xp.arange(size, dtype=like.dtype) * stride for size in (width, height)))
    return xp.stack([x, y, x, y], axis=-1)[:, :, None] + corners


def _grown(boxes: Array, before: float, after: float) -> Array:
    return boxes + namespace(boxes).asarray([-before, -before, after, after], boxes.dtype)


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
    if not (xp.isfinite(im_info) & (im_info >= 0)).all():
        raise InvalidInput("im_info must be finite and not negative")
    bbox_pred = widened(bbox_pred)
    anchors = _anchors(bbox_pred, feature_stride, scales, ratios)
    rows = xp.empty((len(cls_prob), rpn_post_nms_top_n, 6), anchors.dtype)
    for image, (height, width, scale) in enumerate(im_info.tolist()):
        offsets = bbox_pred[image].transpose(1, 2, 0).reshape(anchors.shape)
        if iou_loss:
            boxes = anchors + offsets
        else:
            centers = convert(_grown(anchors, 0, 1), "corner", "center")
            boxes = _grown(decode(offsets, centers, (1, 1, 1, 1)), 0, -1)
        boxes = xp.minimum(boxes, xp.asarray([width - 1, height - 1] * 2, boxes.dtype)).clip(0).reshape(-1, 4)

        scores = cls_prob[image, anchors.shape[2] :].transpose(1, 2, 0).copy()
        scores[int(height / feature_stride) :] = scores[:, int(width / feature_stride) :] = -1
        scores, least = scores.ravel(), rpn_min_size * scale
        small = xp.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]) + 1 < least
        boxes[small], scores[small] = _grown(boxes[small], least / 2, least / 2), -1

        best = best_first(scores, rpn_pre_nms_top_n)
        candidates = _grown(boxes[best], 0, 1)
        kept = best[survivors(candidates, lambda iou: iou > threshold, enough=rpn_post_nms_top_n)]
        kept = kept[xp.arange(rpn_post_nms_top_n) % len(kept)]
        rows[image, :, 0], rows[image, :, 1:5], rows[image, :, 5] = image, boxes[kept], scores[kept]
    rows = rows.reshape(-1, 6)
    return [rows[:, :5], rows[:, 5:]] if output_score else [rows[:, :5]]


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
