"""An operator may report its progress millions of times. Only some of that is worth sending."""

import time
from numbers import Integral

from opserve.wire.messages import Steps

_BURST, _PER_SECOND = 100, 10


class Throttle:
    def __init__(self) -> None:
        self._began, self._passed = time.monotonic(), 0

    def passes(self, done: float, total: float | None) -> Steps | None:
        allowed = _BURST + _PER_SECOND * (time.monotonic() - self._began)
        if total is not None and done >= total:  # the end has a reserve
            allowed += _BURST
        if self._passed >= allowed:
            return None
        self._passed += 1
        return Steps(done=_plain(done), total=None if total is None else _plain(total))


def _plain(number: float) -> float:
    """NumPy's numbers, and Python's largest, can't be sent as they are."""
    return int(number) if isinstance(number, Integral) and abs(number) < 2**63 else float(number)
