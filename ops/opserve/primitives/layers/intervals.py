"""Sums and maxima over intervals of one axis, in a number of passes that is logarithmic in their length.

Pass `n` has a table of every run of `2 ** n` elements, and an interval takes one run for each bit of its
length. Unlike with running sums nothing is subtracted, so no element affects an interval that lacks it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opserve.base.arrays import Array, namespace

_Parts: TypeAlias = Sequence[Array]  # arrays that describe the same runs, along their last axis


def _fold(
    runs: _Parts, totals: _Parts, starts: Array, stops: Array, join: Callable[[_Parts, _Parts], _Parts]
) -> _Parts:
    """Join each interval's runs to its total, from left to right."""
    xp, lengths, width = namespace(starts), stops - starts, 1
    longest = int(lengths.max()) if lengths.size and runs[0].size else 0
    while width <= longest:
        share = lengths & width
        places = xp.minimum(starts, runs[0].shape[-1] - 1)
        joined = join(totals, [run.take(places, -1) for run in runs])
        totals = [xp.where(share != 0, new, old) for new, old in zip(joined, totals, strict=True)]
        runs = join([run[..., :-width] for run in runs], [run[..., width:] for run in runs])
        starts, width = starts + share, 2 * width
    return totals


def reduce_intervals(
    data: Array, axis: int, starts: Array, stops: Array, combine: np.ufunc = np.add, initial: float = 0
) -> Array:
    """`initial` combined with the elements from each start up to its stop. Both lie within the axis."""
    data = data.swapaxes(axis, -1)
    totals = namespace(data).full((*data.shape[:-1], len(starts)), initial, data.dtype)
    (totals,) = _fold([data], [totals], starts, stops, lambda left, right: [combine(left[0], right[0])])
    return totals.swapaxes(axis, -1)


def _first_larger(left: _Parts, right: _Parts) -> _Parts:
    """Of values and their places."""
    return np.maximum(left[0], right[0]), namespace(left[0]).where(right[0] > left[0], right[1], left[1])


def first_maxima(data: Array, starts: Array, stops: Array) -> Array:
    """Along the last axis, where each interval's first maximum is; its start, if it has none."""
    xp = namespace(data)
    lowest = xp.full((*data.shape[:-1], len(starts)), -np.inf, data.dtype)
    runs = data, xp.broadcast_to(xp.arange(data.shape[-1]), data.shape)
    return _fold(runs, (lowest, xp.broadcast_to(starts, lowest.shape)), starts, stops, _first_larger)[1]
