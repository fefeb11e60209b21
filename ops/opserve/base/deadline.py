"""A time after which work that was only done ahead is given up."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_end = ContextVar("end", default=math.inf)


class PastDeadline(BaseException):
    """Like an interrupt, it must not be taken for a reason to go another way."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    token = _end.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _end.reset(token)


def check_deadline() -> None:
    if time.monotonic() > _end.get():
        raise PastDeadline
