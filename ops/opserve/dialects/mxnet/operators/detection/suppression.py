"""Greedy non-maximum suppression: a box stays unless a better box that stays overlaps it."""

import math
from dataclasses import dataclass
from typing import Any

from opserve.base.arrays import Array, Namespace, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.dialects.mxnet.operators.detection.boxes import Format, convert
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.overlaps import best_first, survivors


def _lists(data: Array) -> Array:
    return data.reshape(math.prod(data.shape[:-2]), *data.shape[-2:])


@dataclass(frozen=True)
class _Selection:
    """box_nms's kwargs."""

    overlap_thresh: float
    valid_thresh: float
    topk: int
    coord_start: int
    score_index: int
    id_index: int
    background_id: int
    force_suppress: bool
    in_format: Format
    out_format: Format

    @property
    def coordinates(self) -> slice:
        return slice(self.coord_start, self.coord_start + 4)

    def kept(self, rows: Array) -> Array:
        """The indices of one list's rows that stay, best first."""
        scores = rows[:, self.score_index]
        valid = scores > self.valid_thresh
        if self.id_index >= 0:
            valid &= rows[:, self.id_index] != self.background_id
        candidates = namespace(rows).flatnonzero(valid)
        candidates = candidates[best_first(scores[candidates], self.topk)]
        rows = widened(rows[candidates])
        boxes = convert(rows[:, self.coordinates], self.in_format, "corner")
        classes = None if self.force_suppress or self.id_index < 0 else rows[:, self.id_index].astype("int64")
        return candidates[survivors(boxes, lambda overlap: overlap > self.overlap_thresh, classes)]


@builtin(
    "_contrib_box_nms",
    aliases=["_contrib_box_non_maximum_suppression"],
    outputs=["output0"],  # MXNet numbers it, because it has a second, hidden one
    differs="Where the formats differ, every kept box is converted and the gradient follows the conversion. "
    "MXNet skips a box whose first coordinate is negative, and its gradient ignores the conversion.",
)
def box_nms(
    data: Array,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: Count = 2,
    score_index: Count = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: Format = "corner",
    out_format: Format = "corner",
    xp: Namespace,
) -> Array:
    """Non-maximum suppression in each list of rows: the rows that stay, best first, and then rows of -1.

    The best `topk` rows that score above `valid_thresh` take part; a `topk` of 0 turns the operator off.
    With an `id_index`, the class `background_id` is dropped, and boxes suppress only their own class
    unless `force_suppress` is set.
    """
    if topk == 0:
        return data
    selection = _Selection(
        overlap_thresh,
        valid_thresh,
        topk,
        coord_start,
        score_index,
        id_index,
        background_id,
        force_suppress,
        in_format,
        out_format,
    )
    output = xp.full(data.shape, -1, data.dtype)
    for rows, result in zip(_lists(data), _lists(output), strict=True):
        kept = rows[selection.kept(rows)]
        kept[:, selection.coordinates] = convert(kept[:, selection.coordinates], in_format, out_format)
        result[: len(kept)] = kept
    return output


@box_nms.register_shape
def _(data: Shape, *, coord_start: int, score_index: int, id_index: int) -> Shape:
    require_rank(data, "data", at_least=2)
    columns = [*range(coord_start, coord_start + 4), score_index, *([id_index] if id_index >= 0 else [])]
    if len(set(columns)) < len(columns):
        raise InvalidInput(f"the four coordinates, the score and the id need a column each, got {columns}")
    require(data[-1] > max(columns), f"data's rows must have a column {max(columns)}, got {data[-1]} columns")
    return data


@box_nms.register_backward
def _(grad: Array, data: Array, *, xp: Namespace, **kwargs: Any) -> Array:
    selection = _Selection(**kwargs)
    if selection.topk == 0:
        return grad
    conversion = convert(xp.eye(4, dtype=grad.dtype), selection.in_format, selection.out_format)
    total = xp.zeros(data.shape, grad.dtype)
    for rows, row_grads, result in zip(_lists(data), _lists(grad), _lists(total), strict=True):
        kept = selection.kept(rows)
        result[kept] = row_grads[: len(kept)]
        result[kept, selection.coordinates] = result[kept, selection.coordinates] @ conversion.T
    return total
