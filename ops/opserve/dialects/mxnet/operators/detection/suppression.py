"""Greedy non-maximum suppression: a box stays unless a better box that stays overlaps it."""

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.dialects.mxnet.operators.detection.boxes import Format, convert, packed, rows_at, surviving
from opserve.operators.call import applied
from opserve.operators.kwargs import Count
from opserve.operators.shapes import Shape, product, require, require_rank
from opserve.primitives.boxes import best_places


@derived(
    "_contrib_box_nms",
    aliases=["_contrib_box_non_maximum_suppression"],
    outputs=["output0"],  # MXNet numbers it, because it has a second, hidden one
    reads=["data"],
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
) -> Array:
    """Non-maximum suppression in each list of rows: the rows that stay, best first, and then rows of -1.

    The best `topk` rows that score above `valid_thresh` take part; a `topk` of 0 turns the operator off.
    With an `id_index`, the class `background_id` is dropped, and boxes suppress only their own class
    unless `force_suppress` is set.
    """
    if topk == 0:
        return data
    xp, rows = namespace(data), data.reshape(product(data.shape[:-2]), *data.shape[-2:])
    valid = rows[..., score_index] > valid_thresh
    if id_index >= 0:
        valid &= rows[..., id_index] != background_id
    order = applied(best_places, rows[..., score_index], valid, most=topk)
    best = rows_at(rows, order)
    boxes, by_class = best[..., coord_start : coord_start + 4], id_index >= 0 and not force_suppress
    classes = best[..., id_index].astype("int64") if by_class else None
    corners = convert(widened(boxes), in_format, "corner")
    stays = surviving(corners, rows_at(valid, order), classes, overlap=overlap_thresh)
    if in_format != out_format:
        boxes[...] = convert(boxes, in_format, out_format)
    rest = xp.full((rows.shape[0], rows.shape[1] - best.shape[1], rows.shape[2]), -1, data.dtype)
    return xp.concatenate([packed(best, stays), rest], 1).reshape(data.shape)


@box_nms.register_shape
def _(data: Shape, *, coord_start: int, score_index: int, id_index: int) -> Shape:
    require_rank(data, "data", at_least=2)
    columns = [*range(coord_start, coord_start + 4), score_index, *([id_index] if id_index >= 0 else [])]
    if len(set(columns)) < len(columns):
        raise InvalidInput(f"the four coordinates, the score and the id need a column each, got {columns}")
    require(data[-1] > max(columns), f"data's rows must have a column {max(columns)}, got {data[-1]} columns")
    return data
