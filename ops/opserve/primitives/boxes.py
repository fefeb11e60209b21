"""Non-maximum suppression, whose every step depends on the last."""

from typing import Any

from opserve.base.arrays import Array, Namespace, widened
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, require_rank, same
from opserve.primitives.overlaps import best_first, survivors


@builtin("np::best_boxes", indices=["most"], dtypes=lambda: "int64")
def best_boxes(
    corners: Array, scores: Array, overlap: Array, floor: Array, most: Array, *, xp: Namespace
) -> Array:
    """A row (image, class, box) for each of the `most` best boxes of a class that score above `floor`.

    A box is dropped if its intersection over union with a better one that stays is above `overlap`.
    """
    rows, count = [xp.zeros((0, 3), "int64")], max(int(most), 0)
    for image, boxes in enumerate(widened(corners)):
        for label, merits in enumerate(scores[image]):
            order = xp.flatnonzero(merits > floor)
            order = order[best_first(merits[order])]
            kept = order[survivors(boxes[order], lambda shared: shared > overlap, enough=count)[:count]]
            rows.append(xp.stack([xp.full_like(kept, image), xp.full_like(kept, label), kept], axis=1))
    return xp.concatenate(rows)


@best_boxes.register_shape
def _(corners: Shape, scores: Shape) -> Any:
    require_rank(corners, "corners", 3)
    require_rank(scores, "scores", 3)
    same(corners[0], scores[0], "the batch sizes of the boxes and the scores")
    same(corners[1], scores[2], "the numbers of boxes and of scores")
    same(corners[2], 4, "the coordinates of a box")
    return None, 3
