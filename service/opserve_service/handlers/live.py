"""A worker's live sessions, within their budget of bytes. None is ever dropped to make room."""

import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from opserve.base.errors import Overloaded, SessionLost, TooLarge
from opserve.base.specs import byte_count
from opserve.graph.state import State
from opserve.wire.messages import GraphOutputs

LOST = "the session is lost: it has expired or ended, its worker has died, or it is on another replica"
_LEAST_BYTES = 4096


@dataclass
class Session:
    state: State
    digest: str
    own_timeouts: float
    idle_seconds: float
    steps: int = 0
    request: bytes = b""  # a fingerprint of the last step's
    reply: GraphOutputs[Any] | None = None  # to that
    size: int = 0
    used_at: float = field(default_factory=time.monotonic)


def holder_of(session_id: str) -> str:
    """The tag of its worker."""
    return session_id.partition("-")[0]


class Sessions:
    def __init__(self, budget: int) -> None:
        self.tag, self.size = secrets.token_hex(8), 0
        self._budget, self._live, self._swept_at = budget, dict[str, Session](), 0.0

    def __len__(self) -> int:
        return len(self._live)

    def add(self, session: Session) -> str:
        self._resize(session, session.state.size)
        self._live[session_id := f"{self.tag}-{secrets.token_hex(16)}"] = session
        return session_id

    def find(self, session_id: str) -> Session:
        session, now = self._live.get(session_id), time.monotonic()
        if session is None or now - session.used_at > session.idle_seconds:
            self.remove(session_id)
            raise SessionLost(LOST)
        session.used_at = now
        return session

    def advance(self, session: Session, state: State, request: bytes, reply: GraphOutputs[Any]) -> None:
        self._resize(session, state.size + byte_count(reply.outputs))
        session.state, session.request, session.reply = state, request, reply
        session.steps += 1

    def remove(self, session_id: str) -> None:
        if session := self._live.pop(session_id, None):
            self.size -= session.size

    def drop_expired(self, unless_within: float = 0) -> None:
        if self._live and (now := time.monotonic()) - self._swept_at >= unless_within:
            self._swept_at = now
            for session_id in [key for key, x in self._live.items() if now - x.used_at > x.idle_seconds]:
                self.remove(session_id)

    def _resize(self, session: Session, size: int) -> None:
        size += _LEAST_BYTES
        if size > self._budget:
            raise TooLarge(f"the session needs {size:,} bytes; --max-session-bytes is {self._budget:,}")
        if self.size - session.size + size > self._budget:
            self.drop_expired()
        if (others := self.size - session.size) + size > self._budget:
            raise Overloaded(f"there is no room for {size:,} bytes of state; other sessions hold {others:,}")
        self.size, session.size = others + size, size
