"""One block of working memory for a whole run, in which buffers that are never live together overlap."""

import bisect
import heapq
import itertools
from collections.abc import Iterable

import numpy as np

from opserve.arrays import Array
from opserve.kernels.cpu.views import ALIGNMENT, Buffer, View, round_up

_GAPS_TRIED = 200


def place(buffers: Iterable[Buffer]) -> int:
    """Give each buffer its offset, in the lowest gap that it fits. Returns the floats needed in all."""
    live: list[tuple[int, int]] = []  # start and end, in order
    expiring: list[tuple[int, int, int]] = []  # a heap of last use, start and end
    total = 0
    for buffer in sorted(buffers, key=lambda buffer: (buffer.first, -buffer.size)):
        while expiring and expiring[0][0] < buffer.first:
            del live[bisect.bisect_left(live, heapq.heappop(expiring)[1:])]
        size = round_up(buffer.size, ALIGNMENT)
        # Only the highest gaps are tried, so that very many live buffers don't make this quadratic.
        edges = live[-_GAPS_TRIED:] if len(live) >= _GAPS_TRIED else [(0, 0), *live]
        gaps = (end for (_, end), (start, _) in itertools.pairwise(edges) if start - end >= size)
        buffer.offset = next(gaps, edges[-1][1])
        bisect.insort(live, (buffer.offset, buffer.offset + size))
        heapq.heappush(expiring, (buffer.last, buffer.offset, buffer.offset + size))
        total = max(total, buffer.offset + size)
    return total


class Arena:
    def __init__(self, floats: Array) -> None:
        self.floats = floats
        self.address: int = floats.ctypes.data

    def part(self, start: int, size: int) -> "Arena":
        return Arena(self.floats[start : start + size])

    def array(self, view: View) -> Array:
        """A view of a placed buffer, as an array."""
        offset = 4 * (view.address.owner.offset + view.address.offset)
        return np.ndarray(view.shape, "float32", self.floats, offset, [4 * stride for stride in view.strides])
