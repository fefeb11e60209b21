"""From a request's line and headers to plain data, in the same way for both doors."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from opserve.base.errors import BadBody, BadMediaType, InvalidInput, OpserveError, excerpt
from opserve.wire.encoding import JSON, MSGPACK
from opserve_service.app.media import negotiate
from opserve_service.calls.call import Request
from opserve_service.handlers.forms import MULTIPART
from opserve_service.handlers.open_inference import HEADER_LENGTH
from opserve_service.handlers.routes import Route

_PASSED_ON = frozenset({b"if-match", b"if-none-match", b"content-encoding", HEADER_LENGTH.encode()})
_NOT_LISTS = frozenset({b"host", b"authorization", b"content-length", b"content-type"})
_REQUEST_ID = re.compile(rb"[\w.:-]{1,128}")
_LENGTH = re.compile(rb"0*(\d{1,20})")
_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Headers(dict[bytes, bytes]):
    """By lower-case name. The lines of a repeated header are one list (RFC 9110, 5.3)."""

    def __init__(self, fields: Iterable[tuple[bytes, bytes]]) -> None:
        self.ambiguous = b""  # one that is repeated, though it isn't a list
        for name, value in fields:
            if name not in self:
                self[name] = value
            elif name in _NOT_LISTS:
                self.ambiguous = name
            else:
                self[name] += b", " + value

    def __repr__(self) -> str:
        return f"<Headers {list(self)}>"  # without their values, of which one may be the key

    @property
    def key(self) -> bytes | None:
        scheme, _, token = self.get(b"authorization", b"").partition(b" ")
        return token.strip() if scheme.lower() == b"bearer" else None

    @property
    def request_id(self) -> str | None:
        given = self.get(b"x-request-id", b"")
        return given.decode() if _REQUEST_ID.fullmatch(given) else None


def read_request(
    method: str, path: str, query: bytes, headers: Headers, route: Route | None, name: str
) -> Request:
    media_type, accept = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))
    passed_on = headers.keys() & _PASSED_ON | ({b"content-type"} if media_type == MULTIPART else set())
    extras = {header.decode(): headers[header].decode("latin-1") for header in passed_on}
    extras |= {f"?{key}": value for key, value in parse_qsl(query.decode("latin-1"))}
    stream = extras.pop("?stream", "false")
    is_open_inference = bool(route and route.is_open_inference)  # whose clients send no Content-Type
    takes_message = bool(route and route.body and not is_open_inference)
    digits = _LENGTH.fullmatch(headers.get(b"content-length", b"0"))
    length = int(digits[1]) if digits else 0

    fault: OpserveError | None = None
    if headers.ambiguous:
        fault = BadBody(f"the header {headers.ambiguous.decode().title()} is given twice")
    elif not digits:
        fault = BadBody(f"Content-Length is {excerpt(headers[b'content-length'].decode('latin-1'))}")
    elif stream.lower() not in _FLAGS:
        fault = InvalidInput(f"stream must be true or false, got {excerpt(stream)}")
    elif route and takes_message and (length or b"transfer-encoding" in headers):
        fault = _media_fault(route, media_type, extras)
    return Request(
        method=method,
        path=path,
        route=route,
        name=name,
        key=headers.key,
        id=headers.request_id,
        length=length,
        media_type=media_type,
        accept=JSON if is_open_inference else accept,
        extras=extras,
        streams=takes_message and _FLAGS.get(stream.lower(), False),
        fault=fault,
    )


def _media_fault(route: Route, media_type: str, extras: dict[str, str]) -> OpserveError | None:
    is_upload = media_type == MULTIPART and route.name == "put_graph"
    if media_type not in (MSGPACK, JSON) and not is_upload:
        return BadMediaType(f"Content-Type must be {MSGPACK} or {JSON}, got {excerpt(media_type)}")
    if extras.get("content-encoding", "identity").lower() != "identity":
        return BadMediaType("this route takes no Content-Encoding")
    return None


def stream_headers(request: Request) -> dict[str, str]:
    return {
        "content-type": "application/x-ndjson" if request.accept == JSON else MSGPACK,
        "x-accel-buffering": "no",  # or nginx would hold the progress back
    }
