"""Caches that share one budget of bytes: a process's traces, constants and plans."""

import ctypes
import gc
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakSet, WeakValueDictionary

from opserve.base.arrays import Array
from opserve.base.limits import limits

T = TypeVar("T")

_ROOM_WITHOUT_A_LIMIT, _TRIM_EVERY = 1 << 30, 64 << 20
_libc = ctypes.CDLL(None)


class Cost(NamedTuple):
    own_bytes: int
    arrays: Sequence[Array] = ()  # each counts once, however many entries hold it


@dataclass(slots=True)
class _Entry(Generic[T]):
    value: T
    cost: Cost
    last_use: int


class Cache(Generic[T]):
    """When the budget is spent, the entries of all caches go in the order of their last use.

    Safe to call from several threads.
    """

    def __init__(self, cost_of: Callable[[T], Cost], most_entries: int) -> None:
        self._cost_of, self._most_entries = cost_of, most_entries
        self.entries: dict[Hashable, _Entry[T]] = {}
        with _budget.lock:
            _budget.caches.add(self)

    def get(self, key: Hashable) -> T | None:
        if (entry := self.entries.get(key)) is None:
            return None
        entry.last_use = next(_clock)
        return entry.value

    def put(self, key: Hashable, value: T) -> T:
        entry = _Entry(value, self._cost_of(value), next(_clock))
        with _budget.lock:
            self.entries[key] = entry
            if len(self.entries) > self._most_entries:  # an eighth at a time, since this sorts them all
                by_age = sorted(self.entries, key=lambda key: self.entries[key].last_use)
                for old in by_age[: max(1, len(by_age) // 8)]:
                    del self.entries[old]
            _budget.charge(entry)
        return value

    def values(self) -> list[T]:
        """The most recently used is last."""
        with _budget.lock:
            return [entry.value for entry in sorted(self.entries.values(), key=lambda x: x.last_use)]


class _Budget:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.caches: WeakSet[Cache] = WeakSet()  # type: ignore[type-arg]
        self._spent = 0  # at least what is held: what has gone since the last count is still in it
        self._counted: WeakValueDictionary[int, Array] = WeakValueDictionary()

    def charge(self, newest: _Entry[T]) -> None:
        room = limits.memory // 4 if limits.is_memory_limited else _ROOM_WITHOUT_A_LIMIT
        before = self._spent
        self._count(newest.cost)
        if self._spent > room:
            self._make_room(newest, room)
        # Temporaries leave gaps between the arrays that are kept, which are too small for the next size up.
        if self._spent // _TRIM_EVERY != before // _TRIM_EVERY and hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)

    def _price(self, cost: Cost) -> int:
        new = {id(array): array.nbytes for array in cost.arrays if id(array) not in self._counted}
        return cost.own_bytes + sum(new.values())

    def _count(self, cost: Cost) -> None:
        self._spent += self._price(cost)
        self._counted.update((id(array), array) for array in cost.arrays)

    def _make_room(self, newest: _Entry[T], room: int) -> None:
        """Keep the latest entries that fit in three quarters of the room, so that this is seldom needed."""
        self._spent = 0
        self._counted.clear()
        self._count(newest.cost)
        self._spent = min(self._spent, room // 2)  # it is about to be used, and stays whatever its size
        held = [(x.last_use, cache, key) for cache in self.caches for key, x in cache.entries.items()]
        for _, cache, key in sorted(held, key=lambda row: -row[0]):
            if (entry := cache.entries[key]) is newest:
                continue
            if self._spent + self._price(entry.cost) <= room * 3 // 4:
                self._count(entry.cost)
            else:
                del cache.entries[key]
        del held, entry
        gc.collect()  # traces and graphs have cycles, and the collector doesn't see how large arrays are


_clock, _budget = itertools.count(), _Budget()
