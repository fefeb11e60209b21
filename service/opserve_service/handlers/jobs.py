"""One request and its answer, as they pass between the HTTP process and a worker."""

import logging
from typing import Any

import msgspec

from opserve.base.errors import OpserveError, TooLarge
from opserve.wire import encoding as wire
from opserve.wire.messages import Error, Failure
from opserve_service.log import log

GRPC = "gRPC"  # as a job's media type. Those that headers give are in lower case


class SharedBody(msgspec.Struct, array_like=True):
    """A body that lies in shared memory. The answer may take its place."""

    serial: int
    path: str
    start: int
    length: int
    was_sent_ahead: bool = False  # of its turn, so that it runs again if its worker ends


class Job(msgspec.Struct, array_like=True):
    route: str
    name: str  # of the operator, pass or graph in the path
    request_id: str
    media_type: str
    accept: str
    extras: dict[str, str]  # the query's parameters, and those headers that handlers read
    body: Any = b""
    shared: SharedBody | None = None


class Answer(msgspec.Struct, array_like=True):
    status: int
    pieces: Any  # of the body; or, if it lies in the job's shared memory, where it starts
    length: int
    headers: dict[str, str] = {}  # from its handler, for the door to send
    batching: tuple[int, float] | None = None  # the size and wait that the operator or graph has opted for

    def add_header(self, name: str, value: str) -> None:
        self.headers[name] = value


# The records of graphs that have a batch size, but that this worker found to mix their rows.
unbatched: set[Any] = set()


def is_batched(target: Any) -> bool:
    return bool(target.batch_size > 1 and target not in unbatched)


def batching_of(target: Any) -> tuple[int, float] | None:
    return (target.batch_size, target.batch_wait) if target and is_batched(target) else None


def answer_with(message: Any, media_type: str, status: int = 200, target: Any = None) -> Answer:
    """`target` is the operator or stored graph that ran forward. The queue learns its batching so."""
    pieces = wire.encode(message, media_type)
    length = len(pieces[0]) if len(pieces) == 1 else sum(map(len, pieces))
    return Answer(status, pieces, length, {"content-type": media_type}, batching_of(target))


def reported(error: Exception, request_id: str) -> OpserveError:
    """What the caller is told of an exception."""
    if isinstance(error, OpserveError):
        return error
    if isinstance(error, MemoryError):
        return TooLarge(f"out of memory: {error}")
    log("internal error", logging.ERROR, error, request_id=request_id)
    return OpserveError(f"an internal error ({type(error).__name__}); the log has request {request_id}")


def failure(error: OpserveError, media_type: str, open_inference: bool = False) -> Answer:
    text = str(error)[:4000].encode(errors="backslashreplace").decode()
    message = {"error": text} if open_inference else Error(error=Failure(code=error.code, message=text))
    answer = answer_with(message, wire.JSON if open_inference else media_type, error.status)
    if error.status in (429, 503):
        answer.add_header("retry-after", "1")
    if error.status == 401:
        answer.add_header("www-authenticate", "Bearer")
    return answer
