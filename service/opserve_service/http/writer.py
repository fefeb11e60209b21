"""Replies on one connection: whole, or as a stream that starts with progress."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from uvicorn.server import ServerState

from opserve.wire.encoding import chunks
from opserve_service.app.requests import stream_headers
from opserve_service.calls.call import Call
from opserve_service.handlers.jobs import Answer
from opserve_service.workers import host
from opserve_service.workers.shared import THRESHOLD

_PIECE = 1 << 20  # of a large reply, so that the transport never holds a copy of the whole


def _lines(status: int, headers: dict[str, str], common: list[tuple[bytes, bytes]], is_last: bool) -> bytes:
    fields = [*headers.items(), *((name.decode(), value.decode()) for name, value in common)]
    if is_last:
        fields.append(("connection", "close"))
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields)
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}".encode()


class Writer:
    def __init__(self, transport: asyncio.Transport, server: ServerState) -> None:
        self._transport, self._server = transport, server
        self.is_congested = False
        self.is_last = False  # the connection closes after the current reply
        self.may_chunk = True  # else a stream ends when the connection does
        self._outgoing: Iterator[memoryview] | None = None  # the rest of a large reply
        self._is_streaming = self._has_probed = False
        self._last_content: object = None
        self._last_lines = b""

    def invite_body(self) -> None:
        self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def write_progress(self, call: Call) -> None:
        if self.is_congested or self._transport.is_closing():
            return
        if not self._is_streaming:
            self._is_streaming, framing = True, b"transfer-encoding: chunked\r\n" if self.may_chunk else b""
            self._transport.write(self._head(call, 200, stream_headers(call.request), framing))
        text = call.take_progress()
        self._transport.write(b"%x\r\n%s\r\n" % (len(text), text) if self.may_chunk else text)

    def write(self, call: Call, answer: Answer) -> bool:
        """Whether the whole answer has gone to the transport. If not, call again when that has room."""
        transport = self._transport
        if self.is_congested or transport.is_closing():
            return False
        if self._outgoing is None:
            if self._is_streaming:
                self._is_streaming = self._has_probed = False
                pieces = [*answer.pieces, call.separator]
                if self.may_chunk:
                    pieces = [b"%x\r\n" % sum(map(len, pieces)), *pieces, b"\r\n0\r\n\r\n"]
            else:
                framing = b"" if answer.status == 304 else b"content-length: %d\r\n" % answer.length
                pieces = [self._head(call, answer.status, answer.headers, framing)]
                if call.request.method != "HEAD":
                    pieces += answer.pieces
            if answer.length <= THRESHOLD:
                transport.write(b"".join(pieces))
                return True
            self._outgoing = chunks(pieces, _PIECE)
        for piece in self._outgoing:
            transport.write(piece)
            if self.is_congested or transport.is_closing():
                return False
        self._outgoing = None
        return True

    def _head(self, call: Call, status: int, headers: dict[str, str], framing: bytes) -> bytes:
        if (content := (status, headers, self._server.default_headers, self.is_last)) != self._last_content:
            self._last_content, self._last_lines = content, _lines(*content)  # the date changes once a second
        head = b"%s%sx-request-id: %s\r\n\r\n" % (self._last_lines, framing, call.id.encode())
        if self._has_probed:
            self._has_probed, head = False, head[1:]
        return head

    def drop(self) -> None:
        self._outgoing = None

    def has_reader(self, call: Call) -> bool:
        """Whether a client that has stopped sending still waits for its reply, or has left.

        The two look alike until something is sent, which one that has left answers with a reset. So the
        reply's first byte, which is always the same, goes ahead; or, in a stream, the last progress again.
        """
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return False
        if not self._has_probed:
            self._has_probed = True
            call.repeat_progress() if self._is_streaming else self._transport.write(b"H")
        return True

    def backlog(self) -> int:
        """The bytes that the client hasn't taken. The kernel alone may hold megabytes."""
        descriptor = self._transport.get_extra_info("socket").fileno()
        return self._transport.get_write_buffer_size() + host.unsent_bytes(descriptor)

    def skip_tls_goodbye(self) -> None:
        """Closing TLS waits half a minute for the client's reply, which an idle one never gives."""
        transport = self._transport
        if transport.get_extra_info("sslcontext") and (wrapper := transport.get_extra_info("socket")):
            with suppress(OSError), wrapper.dup() as duplicate:  # uvloop's wrapper has no shutdown
                duplicate.shutdown(socket.SHUT_RD)
