"""One block of working memory for a whole run, in which buffers that are never live together overlap."""

import bisect
import heapq
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.expr.sizes import larger, shortened, usual
from opserve.kernels.cpu.views import CACHE_LINE, Buffer, aligned_empty, round_up

_MOST_WASTE, _SMALL = 8, 4096  # a factor, and bytes


def place(buffers: Iterable[Buffer]) -> Any:
    """Give each buffer its offset. Returns the bytes needed in all.

    Buffers take turns in *slots*, each as large as its largest. That holds at any size.
    """
    slots: list[list[Buffer]] = []
    free: list[tuple[int, int]] = []  # each slot's usual size and its number, in order
    busy: list[tuple[int, int, int]] = []  # a heap of the same, after its last use
    for buffer in sorted(buffers, key=lambda buffer: (buffer.first, -usual(buffer.size))):
        while busy and busy[0][0] < buffer.first:
            bisect.insort(free, heapq.heappop(busy)[1:])
        size = usual(buffer.size)
        at = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)  # the best fit, or else the largest
        # A small buffer may live long, and keep a large slot from those that need it.
        if at >= 0 and free[at][0] <= _MOST_WASTE * size + _SMALL:
            room, number = free.pop(at)
        else:
            room, number = 0, len(slots)
            slots.append([])
        slots[number].append(buffer)
        heapq.heappush(busy, (buffer.last, max(room, size), number))
    total: Any = 0
    for slot in slots:
        for buffer in slot:
            buffer.offset = total
        largest = reduce(lambda a, b: shortened(larger(a, b)), dict.fromkeys(x.size for x in slot))
        total = shortened(total + round_up(largest, CACHE_LINE))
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
