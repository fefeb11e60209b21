"""How much boxes overlap, and which of them survive their betters."""

import math
from collections.abc import Callable

from opserve.base.arrays import Array, namespace, widened


def overlaps(lhs: Array, rhs: Array) -> Array:
    """Intersection over union, for each pair from two lists of corners."""
    xp = namespace(lhs)
    lhs_x1, lhs_y1, lhs_x2, lhs_y2 = lhs.T.copy()[..., None]
    rhs_x1, rhs_y1, rhs_x2, rhs_y2 = rhs.T.copy()
    width = xp.minimum(lhs_x2, rhs_x2) - xp.maximum(lhs_x1, rhs_x1)
    height = xp.minimum(lhs_y2, rhs_y2) - xp.maximum(lhs_y1, rhs_y1)
    shared = xp.maximum(width, 0, out=width)
    shared *= xp.maximum(height, 0, out=height)
    union = (lhs_x2 - lhs_x1) * (lhs_y2 - lhs_y1) + (rhs_x2 - rhs_x1) * (rhs_y2 - rhs_y1)
    union -= shared
    shared /= xp.maximum(union, xp.finfo(union.dtype).tiny, out=union)  # empty boxes share nothing
    return shared


_BLOCK = 128  # boxes settled at a time: enough to hide NumPy's cost per call, and few enough to stay in cache


def best_first(scores: Array, count: int = -1) -> Array:
    """The indices of the best `count` scores, or of all if it isn't positive. Ties keep their order."""
    xp, costs = namespace(scores), -widened(scores)
    if not 0 < count < len(scores):
        return xp.argsort(costs, kind="stable")
    # CuPy's partition can't order NaN.
    cutoff = xp.partition(xp.fmin(costs, math.inf), count - 1)[count - 1]
    near = xp.flatnonzero(~(costs > cutoff))  # not `<=`, since NaN may be needed to make up the count
    return near[xp.argsort(costs[near], kind="stable")[:count]]


def _settle(beats: Array) -> Array:
    """Which boxes stay, where `beats[i, j]` says that i would suppress j, and i < j.

    Each round is right about at least one more box from the front; a handful usually settle them all.
    """
    stays = ~beats.any(axis=0)
    while ((update := ~beats[stays].any(axis=0)) != stays).any():
        stays = update
    return stays


def survivors(
    boxes: Array, too_close: Callable[[Array], Array], classes: Array | None = None, enough: float = math.inf
) -> Array:
    """The indices of the boxes that stay, in order, of corners that are sorted best first.

    `too_close` judges overlaps. With `classes`, boxes compete only within theirs; without, the search
    may end once it has found `enough`.
    """
    xp = namespace(boxes)

    def beats(better: Array, worse: Array) -> Array:
        close = too_close(overlaps(boxes[better], boxes[worse]))
        return close if classes is None else close & (classes[better, None] == classes[worse])

    order = xp.arange(len(boxes)) if classes is None else xp.argsort(classes, kind="stable")
    stays, rivals = xp.zeros(len(boxes), bool), order[:0]
    for start in range(0, len(boxes), _BLOCK):
        block = order[start : start + _BLOCK]
        if classes is not None:
            rivals = rivals[classes[rivals] == classes[block[0]]]  # earlier classes are done with
        elif len(rivals) >= enough:
            break
        block = block[~beats(rivals, block).any(axis=0)]
        block = block[_settle(xp.triu(beats(block, block), 1))]
        stays[block] = True
        rivals = xp.concatenate([rivals, block])
    return xp.flatnonzero(stays)
