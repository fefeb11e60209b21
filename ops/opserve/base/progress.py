"""How a long call tells whoever waits for it how far it has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

Listener: TypeAlias = Callable[[float, float | None], object]  # takes done and total

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


class Progress:
    """Call it with how much is done, and the total if that is known. It is cheap, and any thread may."""

    def __init__(self) -> None:
        self._listener = _listener.get()

    def __call__(self, done: float, total: float | None = None) -> None:
        if self._listener is not None:
            self._listener(done, total)


@contextmanager
def reporting(listener: Listener | None) -> Iterator[None]:
    """Send the progress of the operators that run inside to `listener`, or with None to nobody."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
