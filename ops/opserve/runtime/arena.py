"""One block of working memory for a whole run, in which buffers that are never live together overlap."""

import bisect
import heapq
import itertools
from collections.abc import Iterable, Mapping

import numpy as np

from opserve.base.arrays import Array
from opserve.kernels.cpu.views import CACHE_LINE, Buffer, View, aligned_empty, round_up

_GAPS_TRIED = 200


def place(buffers: Iterable[Buffer]) -> int:
    """Give each buffer its offset, in the lowest gap that it fits. Returns the bytes needed in all."""
    live: list[tuple[int, int]] = []  # start and end, in order
    expiring: list[tuple[int, int, int]] = []  # a heap of last use, start and end
    total = 0
    for buffer in sorted(buffers, key=lambda buffer: (buffer.first, -buffer.size)):
        while expiring and expiring[0][0] < buffer.first:
            del live[bisect.bisect_left(live, heapq.heappop(expiring)[1:])]
        size = round_up(buffer.size, CACHE_LINE)
        # Only the highest gaps are tried, so that very many live buffers don't make this quadratic.
        edges = live[-_GAPS_TRIED:] if len(live) >= _GAPS_TRIED else [(0, 0), *live]
        gaps = (end for (_, end), (start, _) in itertools.pairwise(edges) if start - end >= size)
        buffer.offset = next(gaps, edges[-1][1])
        bisect.insort(live, (buffer.offset, buffer.offset + size))
        heapq.heappush(expiring, (buffer.last, buffer.offset, buffer.offset + size))
        total = max(total, buffer.offset + size)
    return total


class Arena:
    def __init__(self, memory: Array) -> None:
        self.memory = memory  # of bytes
        self.address: int = memory.ctypes.data

    @classmethod
    def of_size(cls, size: int) -> "Arena":
        return cls(aligned_empty([size], np.dtype("uint8")))

    def part(self, start: int, size: int) -> "Arena":
        return Arena(self.memory[start : start + size])

    def array(self, view: View, outside: Mapping[Buffer, Array]) -> Array:
        """A view as an array. `outside` has the arrays of the buffers that aren't in the arena."""
        buffer = view.address.owner
        memory = outside[buffer] if buffer.is_outside else self.memory
        offset = buffer.offset + view.address.byte_offset
        return np.ndarray(view.shape, view.dtype, memory, offset, view.byte_strides)
