"""Boxes and their suppression. Lists keep their full length, with a mask that says which rows count."""

import math
from typing import Any

from opserve.base.arrays import widened
from opserve.base.specs import Spec
from opserve.dialects.mxnet.operators.detection.boxes import Format, convert, decode
from opserve.dialects.mxnet.operators.detection.proposal import cell_anchors
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.dialects.onnx.files.rules.reductions import along
from opserve.operators.call import Call
from opserve.operators.shapes import Dim, Hole, minimum, product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_INT64 = np.dtype("int64")


def _best(scores: Tensor, most: int = -1) -> Tensor:
    """The places of the `most` highest scores in each list, or of all. Ties keep their order."""
    lists, count = scores.shape
    count = minimum(count, most) if most > 0 else count
    _, places = emit("TopK", scores, as_stand_in([count]), axis=1, output_count=2)
    return shaped_like(places, Spec((lists, count), _INT64))


def _rows_at(rows: Tensor, places: Tensor) -> Tensor:
    return emit("GatherND", rows, places[..., None], batch_dims=1)


def _packed(rows: Tensor, mask: Tensor) -> Tensor:
    """The rows that count, in their order, and then rows of -1."""
    return _rows_at(np.where(mask[..., None], rows, -1), _best(mask.astype("float32")))


def _survivors(
    corners: Tensor, mask: Tensor, overlap: float, classes: Tensor = None, enough: Any = None
) -> Tensor:
    """Which boxes stay, of lists that are sorted best first. With `classes`, each competes within its own."""
    if overlap < 0:
        no_form("NonMaxSuppression takes no negative overlap")
    count = corners.shape[1]
    # ONNX would turn a box that is inside out, and leaves the order of equal scores open.
    starts, ranks = corners[..., :2], (count - np.arange(count)).astype("float32")
    boxes = np.concatenate([starts, np.maximum(starts, corners[..., 2:])], -1).astype("float32", copy=False)
    scores = np.where(mask, ranks, 0)[:, None]
    if classes is not None:
        labels = shaped_like(emit("Unique", classes), Spec((Hole(fillable=False),), classes.dtype))
        scores = np.where(classes[:, None] == labels[:, None], scores, 0)
    thresholds = np.array([[min(overlap, 1)], [0.5]], "float32")
    found = emit("NonMaxSuppression", boxes, scores, as_stand_in([enough or count]), *thresholds)
    places = shaped_like(found, Spec((Hole(fillable=False), 3), _INT64))[:, ::2]
    return emit("ScatterND", np.zeros(mask.shape, "int64"), places, places[:, 0] + 1) > 0


@exports("_contrib_box_iou")
def box_iou(lhs: Tensor, rhs: Tensor, *, format: Format) -> Tensor:
    lhs, rhs = (convert(widened(boxes), format, "corner") for boxes in (lhs, rhs))
    lhs = np.expand_dims(lhs, tuple(range(lhs.ndim - 1, lhs.ndim + rhs.ndim - 2)))
    sides = np.minimum(lhs[..., 2:], rhs[..., 2:]) - np.maximum(lhs[..., :2], rhs[..., :2])
    shared = np.maximum(sides, 0).prod(-1)
    union = (lhs[..., 2:] - lhs[..., :2]).prod(-1) + (rhs[..., 2:] - rhs[..., :2]).prod(-1) - shared
    return shared / np.maximum(union, np.finfo(union.dtype).tiny)


@exports("_contrib_box_decode")
def box_decode(data: Tensor, anchors: Tensor, *, call: Call, outputs: Any) -> Tensor:
    if anchors.shape[0] != 1:
        no_form(f"it takes one list of anchors, so {anchors.shape[0]} must be 1; give that size as a number")
    return own_code(data, anchors, call=call, outputs=outputs)


@exports("_contrib_box_nms")
def box_nms(data: Tensor, *, topk: int, coord_start: int, id_index: int, call: Call) -> Tensor:
    if topk == 0:
        return data
    kwargs, coord_end = call.kwargs, coord_start + 4
    rows = data.reshape(product(data.shape[:-2]), *data.shape[-2:])
    scores = rows[..., kwargs["score_index"]]
    valid = scores > kwargs["valid_thresh"]
    if id_index >= 0:
        valid = valid & (rows[..., id_index] != kwargs["background_id"])
    order = _best(np.where(valid, widened(scores), -math.inf), topk)
    best, valid = _rows_at(rows, order), along(valid, order, 1)
    boxes, by_class = best[..., coord_start:coord_end], id_index >= 0 and not kwargs["force_suppress"]
    classes = best[..., id_index].astype("int64") if by_class else None
    corners = convert(widened(boxes), kwargs["in_format"], "corner")
    stays = _survivors(corners, valid, kwargs["overlap_thresh"], classes)
    if kwargs["in_format"] != kwargs["out_format"]:
        boxes = convert(boxes, kwargs["in_format"], kwargs["out_format"])
        parts = best[..., :coord_start], boxes, best[..., coord_end:]
        best = np.concatenate([part for part in parts if part.shape[-1] != 0], -1)
    margins = as_stand_in([0, 0, 0, 0, rows.shape[1] - best.shape[1], 0])
    padded = emit("Pad", _packed(best, stays), margins, np.array(-1, data.dtype))
    return shaped_like(padded, rows.symbol).reshape(data.shape)


def _cells(height: Dim, width: Dim, dtype: Any) -> Tensor:
    """Each cell's (x, y, x, y), as (height, width, 1, 4)."""
    x, y = (np.arange(size).astype(dtype)[:, None, None] for size in (width, height))
    return x * np.array([1, 0, 1, 0], dtype) + y[:, None] * np.array([0, 1, 0, 1], dtype)


@exports("_contrib_MultiBoxPrior")
def multibox_prior(
    data: Tensor, *, sizes: Any, ratios: Any, clip: bool, steps: Any, offsets: Any, outputs: Any
) -> Tensor:
    (height, width), dtype = data.shape[2:4], np.promote_types(data.dtype, "float32")
    extents = as_stand_in([width, height] * 2).astype(dtype)
    strides = np.array(steps[::-1] * 2, dtype) if min(steps) > 0 else 1 / extents
    centers = (as_stand_in(_cells(height, width, dtype)) + np.array(offsets[::-1] * 2, dtype)) * strides
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = np.array([(size * ratio**0.5, size / ratio**0.5) for size, ratio in kinds], dtype) / 2
    anchors = (centers + np.concatenate([-halves, halves], 1) * (extents[1] / extents)).reshape(
        outputs[0].shape
    )
    return anchors.clip(0, 1) if clip else anchors


@exports("_contrib_MultiBoxDetection")
def multibox_detection(
    cls_prob: Tensor, loc_pred: Tensor, anchor: Tensor, *, nms_threshold: float, call: Call
) -> Tensor:
    kwargs, probabilities, (batch, _, count) = call.kwargs, cls_prob[:, 1:], cls_prob.shape
    scores, classes = probabilities.max(1), emit("ArgMax", probabilities, axis=1, keepdims=0)
    centers = convert(widened(anchor), "corner", "center")
    boxes = decode(widened(loc_pred).reshape(batch, count, 4), centers, kwargs["variances"])
    columns = classes[..., None], scores[..., None], boxes.clip(0, 1) if kwargs["clip"] else boxes
    rows = np.concatenate([x.astype(cls_prob.dtype, copy=False) for x in columns], -1)
    found = scores >= kwargs["threshold"]
    if not 0 < nms_threshold <= 1:
        return _packed(rows, found)
    order = _best(np.where(found, widened(scores), -math.inf), kwargs["nms_topk"])
    best, valid = _rows_at(np.where(found[..., None], rows, -1), order), along(found, order, 1)
    below = float(np.nextafter(np.float32(nms_threshold), np.float32(0)))  # here an equal overlap suppresses
    stays = _survivors(
        best[..., 2:], valid, below, None if kwargs["force_suppress"] else along(classes, order, 1)
    )
    has_class = np.arange(6) == 0
    best = np.where(has_class & ~stays[..., None], -1, best)
    if kwargs["nms_topk"] <= 0:
        return best
    return np.concatenate([best, np.where(has_class, -1, _packed(rows, found)[:, best.shape[1] :])], 1)


@exports("_contrib_Proposal", "_contrib_MultiProposal")
def proposal(
    cls_prob: Tensor, bbox_pred: Tensor, im_info: Tensor, *, feature_stride: int, call: Call
) -> list[Tensor]:
    kwargs, bbox_pred, (batch, _, height, width) = call.kwargs, widened(bbox_pred), cls_prob.shape
    dtype, wanted = bbox_pred.dtype, kwargs["rpn_post_nms_top_n"]
    corners = cell_anchors(feature_stride, kwargs["scales"], kwargs["ratios"], dtype)
    cells, count = as_stand_in(_cells(height, width, dtype)), height * width * len(corners)
    anchors, last_pixel = (cells * feature_stride + corners).reshape(count, 4), np.array([0, 0, 1, 1], dtype)
    offsets = bbox_pred.transpose(0, 2, 3, 1).reshape(batch, count, 4)
    if kwargs["iou_loss"]:
        boxes = anchors + offsets
    else:
        boxes = decode(offsets, convert(anchors + last_pixel, "corner", "center"), (1, 1, 1, 1)) - last_pixel

    im_info = im_info.astype(dtype, copy=False)[:, None]
    extents, least = im_info[..., [1, 0, 1, 0]], kwargs["rpn_min_size"] * im_info[..., 2:]
    boxes = np.maximum(np.minimum(boxes, extents - 1), 0)
    on_image = (cells < np.floor(extents / feature_stride)[:, None, None]).all(-1)
    scores = np.where(on_image, widened(cls_prob)[:, len(corners) :].transpose(0, 2, 3, 1), -1)
    is_small = (boxes[..., 2:] - boxes[..., :2] + 1 < least).any(-1, keepdims=True)
    boxes = np.where(is_small, boxes + least * (last_pixel - 0.5), boxes)
    scores = np.where(is_small[..., 0], -1, scores.reshape(batch, count))

    order = _best(scores, kwargs["rpn_pre_nms_top_n"])
    candidates = _rows_at(boxes, order) + last_pixel
    stays = _survivors(candidates, np.ones(order.shape, bool), kwargs["threshold"], enough=wanted)
    turns = np.arange(wanted) % stays.sum(1, keepdims=True)  # too few repeat
    kept = along(order, along(_best(stays.astype("float32"), wanted), turns, 1), 1)
    images = np.broadcast_to(np.arange(batch).astype(dtype)[:, None, None], (batch, wanted, 1))
    rois = np.concatenate([images, _rows_at(boxes, kept)], -1)
    return [rois.reshape(batch * wanted, 5), along(scores, kept, 1).reshape(batch * wanted, 1)]
