"""Threads that join in on a caller's work, and sleep in between. Nobody waits for one that is late."""

import itertools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class _Helpers:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[int], None]] = queue.SimpleQueue()
        self._count = 0

    def invite(self, count: int, job: Callable[[int], None]) -> None:
        """Have that many threads call `job(seat)`. Each keeps one seat for life, and the caller's is 0."""
        while self._count < count:
            self._count += 1
            threading.Thread(
                target=self._serve, args=[self._count], name="opserve-kernels", daemon=True
            ).start()
        for _ in range(count):
            self._jobs.put(job)

    def _serve(self, seat: int) -> None:
        while True:
            self._jobs.get()(seat)


helpers = _Helpers()
os.register_at_fork(after_in_child=helpers.__init__)  # type: ignore[misc]


def side_by_side(action: Callable[[T, int], None], items: Sequence[T], threads: int) -> None:
    """Call `action(item, lane)` for each item. Calls that overlap have different lanes, below `threads`."""
    waiting, lanes = list(reversed(items)), itertools.count()
    claiming, busy = threading.Lock(), [threading.Lock() for _ in range(threads)]
    errors: list[BaseException] = []

    def take_part(seat: int) -> None:
        with busy[lane := next(lanes)]:
            try:
                while True:
                    with claiming:
                        if errors or not waiting:
                            return
                        item = waiting.pop()
                    action(item, lane)
            except BaseException as error:
                errors.append(error)

    helpers.invite(threads - 1, take_part)
    take_part(0)
    for lane in busy:  # a helper that comes after this finds nothing left to do
        with lane:
            pass
    if errors:
        raise errors[0]
