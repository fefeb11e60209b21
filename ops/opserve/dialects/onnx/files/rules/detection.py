"""Ranking boxes and suppressing them. The detection operators are written from their own code, on these."""

import math
from typing import Any

from opserve.base.arrays import widened
from opserve.base.specs import Spec
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.operators.call import Call
from opserve.operators.shapes import Hole
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_INT64 = np.dtype("int64")


@exports("np::best_places")
def best_places(scores: Tensor, mask: Tensor, *, outputs: Any) -> Tensor:
    count = as_stand_in([outputs[0].shape[1]])
    _, places = emit("TopK", np.where(mask, widened(scores), -math.inf), count, axis=1, output_count=2)
    return shaped_like(places, outputs[0])


@exports("np::surviving_boxes")
def surviving_boxes(
    corners: Tensor, mask: Tensor, classes: Tensor = None, *, overlap: float, inclusive: bool, enough: int
) -> Tensor:
    overlap = float(np.nextafter(np.float32(overlap), np.float32(-1))) if inclusive else overlap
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


@exports("_contrib_box_decode")
def box_decode(data: Tensor, anchors: Tensor, *, call: Call, outputs: Any) -> Tensor:
    if anchors.shape[0] != 1:
        no_form(f"it takes one list of anchors, so {anchors.shape[0]} must be 1; give that size as a number")
    return own_code(data, anchors, call=call, outputs=outputs)
