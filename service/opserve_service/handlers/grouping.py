"""Which waiting calls run together: the groups that should take least time, going by earlier runs.

A run's *work* is its rows times the length of its longest. Padding adds work, and joining saves overhead.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import Array

_RUNS_KEPT, _FEWEST_RUNS = 4, 2  # of each amount of work; a first run may have been planned, too
_HIDDEN = 1e-4  # seconds that a run costs beyond what is timed; this also drowns the noise of tiny ones
_MEMORY = 4096  # runs, after which all is measured anew


class Timings:
    def __init__(self) -> None:
        self._rates: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_RUNS_KEPT))
        self._runs = 0

    def add(self, work: float, seconds: float) -> None:
        self._runs += 1
        if self._runs % _MEMORY == 0:
            self._rates.clear()
        self._rates[round(2 * math.log2(work))].append((seconds + _HIDDEN) / work)

    def _expected(self, works: Array, usual: float) -> Array:
        known = sorted((key / 2, min(x)) for key, x in self._rates.items() if len(x) >= _FEWEST_RUNS)
        if len(known) < 2:
            return works + usual
        (sizes, rates), wanted = np.transpose(known), np.log2(works)
        # Larger runs than any so far are taken to gain a little, so that they get tried.
        return works * np.interp(wanted, sizes, rates) * 0.95 ** np.maximum(wanted - sizes[-1], 0)

    def groups(self, rows: Sequence[int], lengths: Sequence[int]) -> list[range]:
        """For calls in the order of their lengths."""
        count, before = len(rows), np.cumsum([0, *rows])
        usual = max(rows[count // 2], 1) * lengths[count // 2]
        if lengths[0] == lengths[-1]:
            *apart, together = self._expected(np.maximum([*rows, before[-1]], 1) * lengths[0], usual)
            return [range(count)] if together <= sum(apart) else [range(at, at + 1) for at in range(count)]
        # By the last call of a group, and then its first.
        works = np.maximum(before[1:, None] - before[:-1], 1) * np.array(lengths)[:, None]
        costs, least, starts = self._expected(works, usual), np.zeros(count + 1), []
        for end in range(1, count + 1):
            starts.append(start := int((least[:end] + costs[end - 1, :end]).argmin()))
            least[end] = least[start] + costs[end - 1, start]
        groups = []
        while count:
            groups.append(range(starts[count - 1], count))
            count = groups[-1].start
        return groups[::-1]
