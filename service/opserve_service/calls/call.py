"""One call as plain data, from its arrival to its answer."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opserve.base.errors import OpserveError
from opserve.wire import encoding as wire
from opserve.wire.messages import Progressed, Steps
from opserve_service.calls.bodies import Body
from opserve_service.handlers.jobs import Answer, Job, failure
from opserve_service.handlers.live import holder_of
from opserve_service.handlers.routes import Route
from opserve_service.handlers.usage import Usage
from opserve_service.workers.shared import THRESHOLD

_HEARTBEAT_SECONDS = 5
_MOST_UNSENT_PROGRESS = 100
_NO_PROGRESS = Steps(done=0, total=None)
_ID_PREFIX, _serials = secrets.token_hex(4), itertools.count()


@dataclass(eq=False, slots=True)
class Request:
    """What a door knows of a call before its body. Calls may share one, so it never changes."""

    method: str
    path: str
    route: Route | None  # None for what isn't in the table, such as the page
    name: str  # of the operator, pass or graph in the path
    key: bytes | None = field(repr=False)
    id: str | None  # if the caller chose one
    length: int  # of the body, where that is known
    media_type: str
    accept: str
    extras: dict[str, str]
    streams: bool  # progress may come ahead of the answer
    fault: OpserveError | None  # why it is refused, even with the right key
    target: tuple[str, str] = field(init=False)
    holder: str | None = field(init=False)  # the tag of the one worker that can answer it

    def __post_init__(self) -> None:
        self.target = (self.route.name if self.route else "other", self.name)
        self.holder = holder_of(self.name) if self.route and self.route.is_of_a_session else None


class Call:
    """`on_change` is called when an answer or some progress comes from the queue."""

    job: Job  # once it has been admitted

    def __init__(self, request: Request, on_change: Callable[[], None]) -> None:
        self.request, self.on_change = request, on_change
        self.id = request.id or f"{_ID_PREFIX}-{next(_serials):x}"
        self.body: Body | None = None  # None while what arrives isn't wanted
        self.answer: Answer | None = None
        self.usage: Usage | None = None  # of its operator or graph, if that exists
        self.began = self._progress_at = time.monotonic()
        self.queued_at: float | None = None
        self.abandoned_at: float | None = None
        self.unsent: tuple[Steps, ...] = ()
        self._progress = _NO_PROGRESS

    def failure(self, error: OpserveError) -> Answer:
        return failure(error, self.request.accept, self.request.path.startswith("/v2"))

    def refuse(self, error: OpserveError) -> None:
        """Answer before it is queued. The rest of its body is dropped."""
        self.answer = self.answer or self.failure(error)
        if self.body:
            self.body.release()
            self.body = None

    def resolve(self, answer: Answer) -> None:
        try:
            if answer.length > THRESHOLD and self.body:
                is_repeatable = not (self.request.route and self.request.route.writes)
                answer.pieces = self.body.replace_with(answer, may_refuse=is_repeatable)
            self.answer = answer
        except OpserveError as error:
            self.refuse(error)
        self.on_change()

    def report(self, progress: Steps) -> None:
        if self.request.streams:
            self._progress, self._progress_at = progress, time.monotonic()
            self.unsent = (*self.unsent, progress)[-_MOST_UNSENT_PROGRESS:]
            self.on_change()

    def repeat_progress(self) -> None:
        self.report(self._progress)

    def keep_alive(self, now: float) -> None:
        """End a silence before a proxy gives up."""
        if now - self._progress_at > _HEARTBEAT_SECONDS:
            self.repeat_progress()

    def take_progress(self) -> bytes:
        """The messages that the door hasn't sent yet."""
        unsent, self.unsent = self.unsent, ()
        messages = (Progressed(progress=steps) for steps in unsent)
        return b"".join(b"".join([*wire.encode(x, self.request.accept), self.separator]) for x in messages)

    @property
    def separator(self) -> bytes:
        """What follows each message of a stream."""
        return b"\n" if self.request.accept == wire.JSON else b""
