"""One exception tree, shared by the core, the server and the client."""

import difflib
import logging
from collections.abc import Iterable
from functools import lru_cache
from typing import ClassVar, Self


class OpserveError(Exception):
    """The base of every failure that opserve reports."""

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    is_a_primitives = False  # whether one of our own steps has raised it, for the values that it was given

    def at(self, place: str) -> Self:
        """The same error, its message led by where it happened."""
        if not str(self).startswith(f"{place}: "):  # as when an operator calls itself
            self.args = (f"{place}: {self}",)
        return self


class BadBody(OpserveError):
    """The request's body can't be decoded."""

    code, status = "bad_body", 400


class Unauthorized(OpserveError):
    """The API key is missing or wrong."""

    code, status = "unauthorized", 401


class Forbidden(OpserveError):
    """The caller may not do this."""

    code, status = "forbidden", 403


class NotFound(OpserveError):
    """There is no such operator, pass, graph or route."""

    code, status = "not_found", 404


class MethodNotAllowed(OpserveError):
    """The route exists, but not with this HTTP method."""

    code, status = "method_not_allowed", 405


class Stalled(OpserveError):
    """The client stopped sending its request."""

    code, status = "stalled", 408


class Conflict(OpserveError):
    """The change would break something that is in use."""

    code, status = "conflict", 409


class SessionLost(OpserveError):
    """The session has expired or ended, or its worker has died. It never starts afresh by itself."""

    code, status = "session_lost", 410


class DigestMismatch(OpserveError):
    """The stored graph or the operator isn't the version that the caller named."""

    code, status = "digest_mismatch", 412


class TooLarge(OpserveError):
    """The input, or its result, is past a stated limit."""

    code, status = "too_large", 413


class BadMediaType(OpserveError):
    """The body is neither msgpack nor JSON."""

    code, status = "bad_media_type", 415


class InvalidInput(OpserveError):
    """A field, kwarg, dtype or value is wrong. Operators raise this to blame their caller."""

    code, status = "invalid_input", 422


class ShapeMismatch(InvalidInput):
    """Shapes don't fit together."""

    code = "shape_mismatch"


class InvalidGraph(InvalidInput):
    """A model's files, or the graph in them, are broken."""

    code = "invalid_graph"


class MissingOp(InvalidInput):
    """A requested output needs an operator that isn't registered."""

    code = "missing_op"


class Overloaded(OpserveError):
    """The server's queue is full."""

    code, status = "overloaded", 429


class PluginFailed(OpserveError):
    """A plugin raised, or returned something other than it declared."""

    code = "plugin_failed"


class WorkerDied(OpserveError):
    """The worker process crashed during this call."""

    code = "worker_died"


class StoreFailed(OpserveError):
    """A stored entry is damaged, or the store can't be written."""

    code = "store_failed"


class Unavailable(OpserveError):
    """The server is starting, draining or out of reach, or the device is missing."""

    code, status = "unavailable", 503


class Timeout(OpserveError):
    """The call ran out of time and was stopped."""

    code, status = "timeout", 504


def error_for(code: str, message: str) -> OpserveError:
    """The exception that an error reply stands for."""
    classes = [OpserveError]
    for known in classes:
        if known.code == code:
            return known(message)
        classes += known.__subclasses__()
    return OpserveError(message)


def excerpt(value: object, length: int = 80) -> str:
    """A caller's value, quoted and cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 3] + "..."


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """A message for a name that isn't known, with the nearest ones that are."""
    spelled = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name[:100].lower(), list(spelled)[:5000], n=3)
    hint = f"; did you mean {' or '.join(repr(spelled[match]) for match in near)}?" if near else ""
    return f"no {kind} named {excerpt(name)}{hint}"


@lru_cache(maxsize=1024)  # once is enough
def note_fallback(what: str, reason: str) -> None:
    """Tell why slower code has been chosen. A server's log has it, and so does the logger "opserve"."""
    logging.getLogger("opserve").info(
        "slower path: %s: %s", what, reason.partition("; ")[0]
    )  # without any advice
