"""Ranking boxes, and non-maximum suppression, whose every step depends on the last.

Lists keep their full length, with a mask that says which boxes count, so what is built on them can be traced.
"""

import math
from typing import Any

from opserve.base.arrays import Array, Namespace, widened
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, minimum, require_rank, same
from opserve.primitives.overlaps import best_first, survivors


@builtin("np::best_places", keeps_rows=lambda: True, indices=["mask"], dtypes=lambda: "int64")
def best_places(scores: Array, mask: Array, *, most: int = -1, output_shape: Any, xp: Namespace) -> Array:
    """The places of the `most` highest scores in each list, or of all. Ties keep their order.

    Those outside the mask come last.
    """
    places = xp.empty(output_shape, "int64")
    for merits, counts, result in zip(scores, mask, places, strict=True):
        found = xp.flatnonzero(counts)
        result[:] = xp.concatenate([found[best_first(merits[found], most)], xp.flatnonzero(~counts)])[
            : len(result)
        ]
    return places


@best_places.register_shape
def _(scores: Shape, *, most: int) -> dict[str, Shape]:
    require_rank(scores, "scores", 2)
    return {"mask": scores, "output": (scores[0], minimum(scores[1], most) if most > 0 else scores[1])}


@builtin(
    "np::surviving_boxes",
    keeps_rows=lambda: True,
    arguments=lambda by_class: ["corners", "mask"] + ["classes"] * by_class,
    indices=["mask", "classes"],
    dtypes=lambda: "bool",
)
def surviving_boxes(
    corners: Array,
    mask: Array,
    classes: Array,
    *,
    overlap: float,
    inclusive: bool = False,
    by_class: bool = False,
    enough: int = 0,
    xp: Namespace,
) -> Array:
    """Which boxes stay, of lists that are sorted best first. With `by_class`, each competes within its own.

    A box is dropped if its intersection over union with a better one that stays is above `overlap` or, if
    `inclusive`, reaches it. A positive `enough` lets the search end once it has found so many.
    """
    stays, exceeds = xp.zeros(mask.shape, bool), xp.greater_equal if inclusive else xp.greater
    for row, result in enumerate(stays):
        found = xp.flatnonzero(mask[row])
        boxes, labels = widened(corners[row, found]), classes[row, found] if by_class else None
        result[found[survivors(boxes, lambda iou: exceeds(iou, overlap), labels, enough or math.inf)]] = True
    return stays


@surviving_boxes.register_shape
def _(mask: Shape) -> dict[str, Shape]:
    require_rank(mask, "mask", 2)
    return {"corners": (*mask, 4), "classes": mask, "output": mask}


best_places.flat()
surviving_boxes.flat()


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
