"""SSD's operators: its anchors, its training targets and its detections. None passes a gradient."""

import math
from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, Namespace, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.dialects.mxnet.operators.detection.boxes import (
    cells,
    convert,
    decode,
    encode,
    packed,
    rows_at,
    surviving,
)
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.boxes import best_places
from opserve.primitives.overlaps import best_first, overlaps

_Variances: TypeAlias = tuple[float, float, float, float]
_Ratio: TypeAlias = Annotated[float, msgspec.Meta(gt=0)]
_Fraction: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1)]

_LEAST_OVERLAP = 1e-6  # an object that overlaps no anchor by more than this goes unmatched


@builtin("_contrib_MultiBoxPrior", traits=Traits(shapes_only_from=0), aliases=["MultiBoxPrior"])
def multibox_prior(
    data: Array,
    *,
    sizes: tuple[float, ...] = (1,),
    ratios: tuple[_Ratio, ...] = (1,),
    clip: bool = False,
    steps: tuple[float, float] = (-1, -1),
    offsets: tuple[_Fraction, _Fraction] = (0.5, 0.5),
    output_shape: Shape,
    xp: Namespace,
) -> Array:
    """Anchors around each pixel of a feature map, as corners in an image of size 1 × 1.

    A pixel has every size at the first ratio, and then the first size at every other ratio.
    `steps` and `offsets` place the pixels' centers, along y and x; by default they cover the image.
    """
    (height, width), dtype = data.shape[2:4], xp.promote_types(data.dtype, "float32")
    extents = xp.asarray([width, height] * 2, dtype)
    strides = xp.asarray(steps[::-1] * 2, dtype) if min(steps) > 0 else 1 / extents
    centers = (cells(data, height, width, dtype) + xp.asarray(offsets[::-1] * 2, dtype)) * strides
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = (
        xp.asarray([(size * math.sqrt(ratio), size / math.sqrt(ratio)) for size, ratio in kinds], dtype) / 2
    )
    anchors = (centers + xp.concatenate([-halves, halves], 1) * (extents[1] / extents)).reshape(output_shape)
    return anchors.clip(0, 1) if clip else anchors


@multibox_prior.register_shape
def _(
    data: Shape, *, sizes: tuple[float, ...], ratios: tuple[float, ...], steps: tuple[float, float]
) -> Shape:
    require_rank(data, "data", at_least=4)
    if not (sizes and ratios):
        raise InvalidInput(f"needs at least one size and one ratio, got {sizes} and {ratios}")
    if steps[0] * steps[1] < 0:
        raise InvalidInput(f"steps must be both given or both left at -1, got {steps}")
    return 1, data[2] * data[3] * (len(sizes) + len(ratios) - 1), 4


multibox_prior.flat()


@builtin("_contrib_MultiBoxDetection", aliases=["MultiBoxDetection"], withheld=["cls_prob", "loc_pred"])
def multibox_detection(
    cls_prob: Array,
    loc_pred: Array,
    anchor: Array,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: _Variances = (0.1, 0.1, 0.2, 0.2),
    nms_topk: int = -1,
    xp: Namespace,
) -> Array:
    """Rows of (class, score, x1, y1, x2, y2), best first. A row whose class is -1 is no detection.

    Class 0 of `cls_prob` is the background, whatever `background_id` says, and the others count from 0.
    With an `nms_threshold` outside (0, 1], nothing is sorted or suppressed.
    """
    probabilities, (batch, _, count) = cls_prob[:, 1:].swapaxes(1, 2), cls_prob.shape
    scores, centers = probabilities.max(2), convert(widened(anchor), "corner", "center")
    boxes = decode(widened(loc_pred).reshape(batch, count, 4), centers, variances)
    boxes, found = (boxes.clip(0, 1) if clip else boxes).astype(scores.dtype, copy=False), scores >= threshold

    def rows(classes: Array, scores: Array, boxes: Array) -> Array:
        return xp.concatenate([classes[..., None].astype(scores.dtype), scores[..., None], boxes], -1)

    if not 0 < nms_threshold <= 1:
        return packed(rows(probabilities.argmax(2), scores, boxes), found)
    order = applied(best_places, scores, found, most=nms_topk)
    classes, corners, valid = (
        rows_at(probabilities, order).argmax(2),
        rows_at(boxes, order),
        rows_at(found, order),
    )
    stays = surviving(
        corners, valid, None if force_suppress else classes, overlap=nms_threshold, inclusive=True
    )
    best = xp.where(valid[..., None], rows(xp.where(stays, classes, -1), rows_at(scores, order), corners), -1)
    if nms_topk <= 0:
        return best
    # MXNet sorts into the front of the unsorted rows, and those that stay behind lose their class.
    unsorted = packed(rows(xp.full_like(scores, -1), scores, boxes), found)
    return xp.concatenate([best, unsorted[:, best.shape[1] :]], 1)


@multibox_detection.register_shape
def _(cls_prob: Shape) -> dict[str, Shape]:
    require_rank(cls_prob, "cls_prob", 3)
    batch, classes, anchors = cls_prob
    require(classes >= 2, f"cls_prob must have the background and at least one class, got {classes} in all")
    return {"loc_pred": (batch, 4 * anchors), "anchor": (1, anchors, 4), "output": (batch, anchors, 6)}


multibox_detection.flat()


def _match(overlap: Array, threshold: float) -> Array:
    """Each anchor's object, or -1, from their overlaps.

    The closest pairs are matched first, one anchor to an object. An anchor that is left takes its
    closest object, if they overlap by more than a positive `threshold`.
    """
    xp, free = namespace(overlap), overlap.copy()
    matches = xp.where((overlap.max(axis=1) > threshold) & (threshold > 0), overlap.argmax(axis=1), -1)
    for _ in range(min(overlap.shape)):
        anchor, target = divmod(int(free.argmax()), free.shape[1])
        if not free[anchor, target] > _LEAST_OVERLAP:
            break
        matches[anchor] = target
        free[anchor] = free[:, target] = 0
    return matches


def _hardest(predictions: Array, candidates: Array, count: int) -> Array:
    """The `count` candidates that are least thought to be background."""
    xp, logits = namespace(predictions), widened(predictions[:, candidates])
    odds = xp.exp(logits - logits.max(axis=0))
    return candidates[best_first(-odds[0] / odds.sum(axis=0), count)[:count]]


@builtin(
    "_contrib_MultiBoxTarget",
    aliases=["MultiBoxTarget"],
    outputs=["loc_target", "loc_mask", "cls_target"],
    scratch=lambda anchor, label: 4 * anchor[1] * label[1],
    differs="`minimum_negative_samples` holds on every device; MXNet ignores it on a CPU. "
    "Where mining finds too few negatives it takes them all, and doesn't fail.",
)
def multibox_target(
    anchor: Array,
    label: Array,
    cls_pred: Array,
    *,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1,
    negative_mining_ratio: float = -1,
    negative_mining_thresh: float = 0.5,
    minimum_negative_samples: int = 0,
    variances: _Variances = (0.1, 0.1, 0.2, 0.2),
    xp: Namespace,
) -> list[Array]:
    """What each anchor should predict: its offsets, whether they count, and its class (0 is background).

    An image's labels are rows of (class, x1, y1, x2, y2), up to the first class of -1. With a positive
    `negative_mining_ratio`, only the hardest unmatched anchors are background; the rest get `ignore_label`.
    """
    anchors, batch = widened(anchor[0]), len(label)
    offsets, mask = xp.zeros((2, batch, *anchors.shape), anchors.dtype)
    classes = xp.full((batch, len(anchors)), ignore_label, anchors.dtype)
    for image, rows in enumerate(widened(label)):
        objects = rows[(rows[:, 0] == -1).cumsum() == 0]
        overlap = overlaps(anchors, objects[:, 1:5])
        if not overlap.size:
            continue
        matches = _match(overlap, overlap_threshold)
        matched = xp.flatnonzero(matches >= 0)
        if negative_mining_ratio > 0:
            candidates = xp.flatnonzero((matches < 0) & (overlap.max(axis=1) < negative_mining_thresh))
            wanted = float(len(matched) * np.float32(negative_mining_ratio))  # rounded as MXNet rounds it
            count = int(min(len(candidates), max(minimum_negative_samples, wanted)))
            classes[image, _hardest(cls_pred[image], candidates, count)] = 0
        else:
            classes[image] = 0
        targets = objects[matches[matched]]
        goals, starts = (convert(boxes, "corner", "center") for boxes in (targets[:, 1:5], anchors[matched]))
        offsets[image, matched] = encode(goals, starts, variances)
        mask[image, matched] = 1
        classes[image, matched] = targets[:, 0] + 1
    return [offsets.reshape(batch, anchors.size), mask.reshape(batch, anchors.size), classes]


@multibox_target.register_shape
def _(anchor: Shape, label: Shape, cls_pred: Shape) -> dict[str, Shape]:
    for shape, name in (anchor, "anchor"), (label, "label"), (cls_pred, "cls_pred"):
        require_rank(shape, name, 3)
    (batch, _, columns), anchors, classes = label, anchor[1], cls_pred[1]
    require(columns >= 5, f"label's rows must have a class and four corners, got {columns} columns")
    require(classes >= 1, "cls_pred must have at least one class, got 0")
    return {
        "anchor": (1, anchors, 4),
        "cls_pred": (batch, classes, anchors),
        **dict.fromkeys(["loc_target", "loc_mask"], (batch, 4 * anchors)),
        "cls_target": (batch, anchors),
    }


multibox_target.flat()
