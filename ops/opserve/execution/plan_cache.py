"""The plans of one graph or call."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from opserve.base.arrays import Array
from opserve.base.budget import Cache, Cost
from opserve.execution.stages import Stage

MAX_PLANS = 256  # a text model sees every length
BYTES_PER_STEP = 2048

_lookups: Counter[str] = Counter()


def plan_cache_counts() -> tuple[int, int] | None:
    """Hits and misses since this was last asked, if there were any."""
    return (_lookups.pop("hit", 0), _lookups.pop("miss", 0)) if _lookups else None


class Planned(NamedTuple):
    stage: Stage
    plan: Any  # None for the last stage of a derivative, which runs only once it is transformed
    is_random: bool
    states: list[str]  # whose values end its results
    live: Mapping[str, Array] = {}  # further inputs of the plan

    def given(self, tensors: Mapping[str, Array]) -> Mapping[str, Array]:
        return {**tensors, **self.live} if self.live else tensors

    def cost(self) -> Cost:
        steps = len(self.stage.whole.steps) + (len(self.plan.program.steps) if self.plan else 0)
        return Cost(BYTES_PER_STEP * steps, [*self.stage.arrays, *(self.plan.arrays if self.plan else ())])


class PlanCache(Cache[Planned]):
    def __init__(self) -> None:
        super().__init__(Planned.cost, MAX_PLANS)
        self._planning = threading.RLock()  # it may take seconds, and calls whose plans are ready don't wait

    def find(self, key: Hashable, make: Callable[[], Planned]) -> Planned:
        """The plan for a key, which is made if need be."""
        if (planned := self.get(key)) is None:
            with self._planning:
                if (planned := self.get(key)) is None:
                    _lookups["miss"] += 1
                    return self.put(key, make())
        _lookups["hit"] += 1
        return planned
