"""SSD's operators: its anchors, its training targets and its detections. None passes a gradient."""

import math
from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, Namespace, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.dialects.mxnet.operators.detection.boxes import convert, decode, encode
from opserve.operators.builtin import builtin
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.overlaps import best_first, overlaps, survivors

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
    xp: Namespace,
) -> Array:
    """Anchors around each pixel of a feature map, as corners in an image of size 1 × 1.

    A pixel has every size at the first ratio, and then the first size at every other ratio.
    `steps` and `offsets` place the pixels' centers, along y and x; by default they cover the image.
    """
    (height, width), dtype = data.shape[2:4], xp.promote_types(data.dtype, "float32")
    if not height * width:
        return xp.empty((1, 0, 4), dtype)
    y_step, x_step = steps if min(steps) > 0 else (1 / height, 1 / width)
    x, y = xp.meshgrid(
        (xp.arange(width, dtype=dtype) + offsets[1]) * x_step,
        (xp.arange(height, dtype=dtype) + offsets[0]) * y_step,
    )
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    halves = [
        (size * math.sqrt(ratio) * height / width / 2, size / math.sqrt(ratio) / 2) for size, ratio in kinds
    ]
    corners = xp.asarray([(-dx, -dy, dx, dy) for dx, dy in halves], dtype)
    anchors = (xp.stack([x, y, x, y], axis=-1)[:, :, None] + corners).reshape(1, -1, 4)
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
    output_shape: Shape,
    xp: Namespace,
) -> Array:
    """Rows of (class, score, x1, y1, x2, y2), best first. A row whose class is -1 is no detection.

    Class 0 of `cls_prob` is the background, whatever `background_id` says, and the others count from 0.
    With an `nms_threshold` outside (0, 1], nothing is sorted or suppressed.
    """
    output = xp.full(output_shape, -1, cls_prob.dtype)
    centers = convert(widened(anchor[0]), "corner", "center")
    for probabilities, offsets, result in zip(cls_prob[:, 1:], loc_pred, output, strict=True):
        scores = probabilities.max(axis=0)
        found = xp.flatnonzero(scores >= threshold)
        boxes = decode(widened(offsets.reshape(-1, 4)[found]), centers[found], variances)
        rows = result[: len(found)]
        rows[:, 0], rows[:, 1] = probabilities[:, found].argmax(axis=0), scores[found]
        rows[:, 2:] = boxes.clip(0, 1) if clip else boxes
        if 0 < nms_threshold <= 1:
            best = widened(rows[best_first(rows[:, 1], nms_topk)])
            kept = survivors(
                best[:, 2:], lambda iou: iou >= nms_threshold, None if force_suppress else best[:, 0]
            )
            rows[: len(best)] = best
            rows[:, 0] = -1
            rows[kept, 0] = best[kept, 0]
    return output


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
