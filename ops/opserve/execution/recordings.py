"""Where a function that runs by value leaves what it did, for the derivative of the same request."""

from collections import deque
from contextvars import ContextVar
from threading import get_ident
from typing import Any

_MOST_KEPT = 64  # one for each such node of a graph; `map` goes on to its next row


class Recordings(deque[Any]):
    """Inside `with`, such functions are recorded here."""

    is_replaying = False  # whether forward is over, so that a recording stands for running it again

    def __init__(self) -> None:
        super().__init__(maxlen=_MOST_KEPT)
        self._tokens: dict[int, Any] = {}  # by thread

    def __enter__(self) -> None:
        self._tokens[get_ident()] = recordings.set(self)

    def __exit__(self, *_: object) -> None:
        recordings.reset(self._tokens.pop(get_ident()))


recordings: ContextVar[Recordings | None] = ContextVar("recordings", default=None)
