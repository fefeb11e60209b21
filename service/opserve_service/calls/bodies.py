"""Holding requests' bodies and their replies', within one budget of bytes."""

import time
import weakref
from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from opserve.base.errors import OpserveError, Overloaded, TooLarge
from opserve_service.handlers.jobs import Answer, Job
from opserve_service.workers.shared import THRESHOLD, Slot, Slots

_IDLE_SECONDS = 10
_ALIGNMENT = 64


class Budget:
    """The bytes of large bodies. Small ones are bounded by their count."""

    def __init__(self, size: int) -> None:
        self.size, self.held = size, 0
        self.unread = 0  # of what is held, the replies that their clients haven't taken
        self.slots = Slots(size // 4)
        self._last_used = 0.0

    def give_back(self, slot: Slot) -> None:
        self.slots.give_back(slot)
        self._last_used = time.monotonic()

    def require_room(self, size: int, others: int, what: str) -> None:
        """Raise if the budget is full. A body larger than the budget is admitted if little else is held."""
        if others + size > self.size and others > size // 16:
            raise Overloaded(f"the queue is full, with {others:,} bytes {what}")

    def free_idle_memory(self) -> None:
        if time.monotonic() - self._last_used > _IDLE_SECONDS:
            self.slots.close_idle()


class Body:
    """A request's body, as bytes or, if it is large, in shared memory. The reply takes its place."""

    __slots__ = ("_budget", "_declared", "_held", "_is_reply", "_length", "_limit", "_slot", "_small")

    def __init__(self, budget: Budget, declared: int, limit: int) -> None:
        if declared > limit:
            raise TooLarge(f"the body has {declared:,} bytes; the limit is {limit:,}")
        self._budget, self._declared, self._limit = budget, declared, limit
        self._small, self._length, self._held = b"", 0, 0
        self._slot: Slot | None = None
        self._is_reply = False

    @property
    def _start(self) -> int:
        """A message mostly ends with a tensor's data, which is aligned if the end is."""
        return -self._declared % _ALIGNMENT

    @property
    def is_shared(self) -> bool:
        return self._slot is not None

    def append(self, chunk: bytes) -> None:
        if self._slot is None:
            chunk = self._small + chunk
            if self._declared <= THRESHOLD and len(chunk) <= THRESHOLD and len(chunk) <= self._limit:
                self._small = chunk
                return
        self.room(len(chunk))[:] = chunk
        self.grow(len(chunk))

    def room(self, size: int) -> memoryview:
        """Where the next bytes go."""
        start = self._start + self._length
        try:
            self._slot = self._slot or self._budget.slots.take()
            return self._slot.reserve(max(start + size, self._start + self._declared))[start : start + size]
        except OSError as error:
            raise Overloaded(f"there is no room for the body: {error.strerror}") from None

    def grow(self, count: int) -> None:
        """Count bytes that have arrived. A promise of more costs nothing."""
        self._length = size = self._length + count
        if size > self._limit:
            raise TooLarge(f"the body has at least {size:,} bytes; the limit is {self._limit:,}")
        self._budget.require_room(size, self._budget.held - self._held, "held")
        self._hold(size)

    def _hold(self, size: int) -> None:
        self._budget.held += size - self._held
        self._held = size

    def give_to(self, job: Job) -> None:
        if self._slot:
            job.shared = self._slot.holding(self._start, self._length)
        else:
            job.body = self._small

    def replace_with(self, answer: Answer, may_refuse: bool) -> list[Any]:
        """The pieces of a large reply, which is held until the client has taken it.

        Only unread replies keep it out. If waiting requests did, a full queue would waste all its work.
        """
        if may_refuse:
            self._budget.require_room(answer.length, self._budget.unread, "of replies unread")
        self._hold(answer.length)
        self._budget.unread += answer.length
        self._is_reply = True
        if not isinstance(answer.pieces, int) or self._slot is None:
            return list(cast(Iterable[Any], answer.pieces))
        try:
            memory = self._slot.reserve(answer.pieces + answer.length)
        except OSError as error:
            raise OpserveError(f"there is no room for the reply: {error.strerror}") from None
        # The transport holds a view until the client has read it, so the slot is free when the last dies.
        reply = np.frombuffer(memory, "uint8", answer.length, answer.pieces)
        weakref.finalize(reply, self._budget.give_back, self._slot).atexit = False
        self._slot = None
        return [reply.data]

    def release(self) -> None:
        if self._held:
            self._budget.unread -= self._held if self._is_reply else 0
            self._hold(0)
        if self._slot:
            self._budget.give_back(self._slot)
            self._slot = None
