"""Boxes, on a last axis of 4: corners (x1, y1, x2, y2), or a center and a size (x, y, width, height)."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from opserve.base.arrays import Array, DType, namespace, widened
from opserve.composites.interpolation import counting
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.shapes import Dim, Shape, product, require_rank
from opserve.primitives.boxes import surviving_boxes
from opserve.primitives.overlaps import overlaps

Format: TypeAlias = Literal["corner", "center"]


def convert(boxes: Array, source: Format, target: Format) -> Array:
    if source == target:
        return boxes
    if target == "center":
        start, end = boxes[..., :2], boxes[..., 2:]
        pairs = [(start + end) / 2, end - start]
    else:
        center, size = boxes[..., :2], boxes[..., 2:]
        pairs = [center - size / 2, center + size / 2]
    return namespace(boxes).concatenate(pairs, axis=-1)


def decode(offsets: Array, anchors: Array, scales: Sequence[float], clip: float | None = None) -> Array:
    """Corners, from anchors as centers: offsets move one by its own size, and grow it by their `exp`."""
    xp = namespace(offsets)
    # A coordinate at a time, so that NumPy's inner loops run over boxes and not over pairs.
    dx, dy, dw, dh = (offsets[..., index] * scale for index, scale in enumerate(scales))
    x, y, width, height = (anchors[..., index] for index in range(4))
    if clip is not None:
        dw, dh = xp.minimum(dw, clip), xp.minimum(dh, clip)
    x, y = dx * width + x, dy * height + y
    half_width, half_height = xp.exp(dw) * width / 2, xp.exp(dh) * height / 2
    return xp.stack([x - half_width, y - half_height, x + half_width, y + half_height], axis=-1)


def encode(boxes: Array, anchors: Array, scales: Sequence[float]) -> Array:
    """The offsets that `decode` needs to reach boxes from anchors, both as centers."""
    xp, size = namespace(boxes), anchors[..., 2:]
    offsets = xp.concatenate([(boxes[..., :2] - anchors[..., :2]) / size, xp.log(boxes[..., 2:] / size)], -1)
    return offsets / xp.asarray(scales, offsets.dtype)


def cells(like: Array, height: Dim, width: Dim, dtype: DType) -> Array:
    """The (x, y, x, y) of each cell of a map, as (height, width, 1, 4)."""
    xp, x, y = namespace(like), counting(like, width, dtype), counting(like, height, dtype)
    return xp.stack(xp.broadcast_arrays(x, y[:, None]) * 2, -1)[:, :, None]


def rows_at(lists: Array, places: Array) -> Array:
    """From each list, the rows at its own places."""
    return lists[counting(places, places.shape[0])[:, None], places]


def marked_first(mask: Array) -> Array:
    """The places where each list's mask holds, in their order, and then the others."""
    return (~mask).argsort(axis=1, kind="stable")


def packed(lists: Array, mask: Array) -> Array:
    """The rows that count, in their order, and then rows of -1."""
    return rows_at(namespace(lists).where(mask[..., None], lists, -1), marked_first(mask))


def surviving(corners: Array, mask: Array, classes: Array | None, **options: Any) -> Array:
    inputs = [corners, mask] if classes is None else [corners, mask, classes]
    return applied(surviving_boxes, *inputs, by_class=classes is not None, **options)


@builtin("_contrib_box_iou", withheld=["lhs", "rhs"])
def box_iou(lhs: Array, rhs: Array, *, format: Format = "corner", output_shape: Shape) -> Array:
    """Intersection over union of every box in `lhs` with every box in `rhs`. It passes no gradient."""
    lists = (convert(widened(x).reshape(product(x.shape[:-1]), 4), format, "corner") for x in (lhs, rhs))
    return overlaps(*lists).reshape(output_shape)


@box_iou.register_shape
def _(lhs: Shape, rhs: Shape) -> dict[str, Shape]:
    require_rank(lhs, "lhs", at_least=2)
    require_rank(rhs, "rhs", at_least=2)
    return {"lhs": (*lhs[:-1], 4), "rhs": (*rhs[:-1], 4), "output": (*lhs[:-1], *rhs[:-1])}


box_iou.flat()


@builtin("_contrib_box_decode", withheld=["data", "anchors"], shape="(batch,n,4),(1,n,4)->(batch,n,4)")
def box_decode(
    data: Array,
    anchors: Array,
    *,
    std0: float = 1,
    std1: float = 1,
    std2: float = 1,
    std3: float = 1,
    clip: float = -1,
    format: Format = "center",
) -> Array:
    """Corners from predicted offsets and their anchors. It passes no gradient.

    `format` is the anchors'. A positive `clip` bounds the logarithm of a box's growth.
    """
    centers = convert(widened(anchors), format, "center")
    return decode(widened(data), centers, (std0, std1, std2, std3), clip if clip > 0 else None)


box_decode.flat()
