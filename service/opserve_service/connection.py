"""HTTP/1.1 on one connection, as a protocol for uvicorn. httptools parses; requests are answered in order.

uvicorn's own protocol gives each request a task and copies its body three times, which costs more than a
small call does. Here a call is a few callbacks, and a large body goes from the socket to shared memory.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.server import ServerState

from opserve.errors import BadBody, OpserveError, Stalled, TooLarge
from opserve.formats.wire import chunks
from opserve_service.exchange import Exchange
from opserve_service.gateway import Gateway
from opserve_service.jobs import Answer
from opserve_service.log import log
from opserve_service.workers.shared import THRESHOLD

_MAX_HEAD = 64 << 10
_PIECE = 1 << 20  # of a reply; a client that takes none within its time-out has stalled
_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep an idle connection, so that they are the ones to close it
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}

_scratch = memoryview(bytearray(_MAX_HEAD))  # parsed as soon as it is filled, so one serves all


class Connection(asyncio.BufferedProtocol):
    def __init__(self, gateway: Gateway, server_state: ServerState, **_: Any) -> None:
        self._gateway, self._server = gateway, server_state
        self._parser: Any = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._exchanges: deque[Exchange] = deque()  # unanswered; only the first is served
        self._incoming: Exchange | None = None  # whose body is arriving, perhaps after its refusal
        self._body_left = 0  # of the incoming one's declared length
        self._bypassing = False  # the rest of that body doesn't go through the parser
        self._head_bytes = 0
        self._outgoing: Iterator[memoryview] | None = None
        self._moved = time.monotonic()  # when the client last got anywhere
        self._writable, self._reading, self._closing = True, True, False

    # What the event loop and uvicorn call.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._server.connections.add(self)  # type: ignore[arg-type]

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._parser = self._incoming = self._outgoing = None
        for exchange in self._exchanges:
            exchange.is_abandoned = True
        self._advance()

    def get_buffer(self, size_hint: int) -> memoryview:
        if not self._bypassing:
            return _scratch
        body = self._incoming and self._incoming.body
        return body.room(self._body_left) if body else _scratch[: self._body_left]

    def buffer_updated(self, count: int) -> None:
        if self._bypassing:
            self._receive_body(count)
        elif self._parser:
            self._parse(_scratch[:count])
        self._advance()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable, self._moved = True, time.monotonic()
        asyncio.get_running_loop().call_soon(self._advance)

    def shutdown(self) -> None:
        self._closing = True
        self._advance()

    def check_patience(self, seconds: float) -> None:
        """Give up on a client that keeps us waiting."""
        waited = time.monotonic() - self._moved
        if waited < seconds:
            return
        if not self._writable or self._transport.get_write_buffer_size():
            request_id = self._exchanges[0].request_id if self._exchanges else None
            log("client stalled", logging.WARNING, request_id=request_id)
            self._transport.abort()  # closing would wait for it to read, perhaps for ever
        elif self._exchanges and self._exchanges[0] is not self._incoming:
            return  # it waits for us
        elif self._incoming or self._head_bytes:
            self._give_up(Stalled(f"the request got no further in {seconds:g} seconds"))
            self._advance()
        elif waited > _KEEP_ALIVE_SECONDS:
            self._transport.close()

    # Reading. The parser calls the `on_` methods.

    def _parse(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._give_up(BadBody(f"the request is not HTTP/1.1: {error}"))
        if self._head_bytes > _MAX_HEAD:
            self._give_up(TooLarge(f"the headers have more than {_MAX_HEAD:,} bytes"))
        elif self._body_left > THRESHOLD and self._incoming:
            self._bypassing, self._parser = True, httptools.HttpRequestParser(self)
            self._keep(self._incoming, b"")  # so that making room can fail here, and not in `get_buffer`

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Java's client offers HTTP/2 unasked. The parser stops at the offer, so it gets the head without."""
        if self._headers.pop(b"upgrade", None) is None:
            return self._give_up(BadBody("this server is no proxy"))
        lines = [b"%s %s HTTP/1.1\r\n" % (self._parser.get_method(), self._target)]
        lines += [b"%s: %s\r\n" % header for header in self._headers.items()]
        self._parser = httptools.HttpRequestParser(self)
        return self._parse(b"".join([*lines, b"\r\n", rest]))

    def on_message_begin(self) -> None:
        self._target, self._headers, self._moved = b"", {}, time.monotonic()

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._incoming is None:  # else it is a trailer
            self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        parser = self._parser
        if not parser.should_upgrade():
            self._incoming = self._begin(parser.get_method(), self._target, self._headers)
            self._body_left, self._head_bytes = self._incoming.declared_length, 0
            self._closing |= not parser.should_keep_alive() or parser.get_http_version() != "1.1"
            self._gateway.admit(self._incoming)

    def on_body(self, chunk: bytes) -> None:
        assert self._incoming is not None
        self._body_left -= len(chunk)
        self._head_bytes, self._moved = 0, time.monotonic()
        self._keep(self._incoming, chunk)

    def on_message_complete(self) -> None:
        self._incoming, self._head_bytes, self._bypassing = None, 0, False

    def _begin(self, method: bytes, target: bytes, headers: dict[bytes, bytes]) -> Exchange:
        self._exchanges.append(exchange := Exchange(method, target, headers, self._advance))
        self._gateway.identify(exchange)
        return exchange

    def _keep(self, exchange: Exchange, chunk: bytes) -> None:
        try:
            if exchange.body:
                exchange.body.append(chunk)
        except OpserveError as error:
            exchange.refuse(error)

    def _receive_body(self, count: int) -> None:
        assert self._incoming is not None
        self._body_left -= count
        self._moved = time.monotonic()
        try:
            if self._incoming.body:
                self._incoming.body.grow(count)
        except OpserveError as error:
            self._incoming.refuse(error)
        if not self._body_left:
            self.on_message_complete()

    def _give_up(self, error: OpserveError) -> None:
        """Refuse the request that is arriving, and read no other."""
        if self._incoming or not self._closing:
            (self._incoming or self._begin(b"", b"/", {})).refuse(error)
        self._parser, self._closing = None, True
        self.on_message_complete()

    # Answering.

    def _advance(self) -> None:
        """Take the first exchange as far as it can go, and then the next."""
        exchanges = self._exchanges
        while exchanges:
            exchange = exchanges[0]
            if exchange.answer is None and (exchange.is_served or not self._serve(exchange)):
                break
            if not (exchange.is_abandoned or self._write(exchange)):
                break
            self._gateway.finish(exchanges.popleft())
        if self._transport.is_closing():
            return
        if self._closing and not exchanges and not self._incoming:
            self._transport.close()  # not amid a refused body: the reset would take the refusal with it
        elif self._reading != (len(exchanges) < 2):
            self._reading = not self._reading
            self._transport.resume_reading() if self._reading else self._transport.pause_reading()

    def _serve(self, exchange: Exchange) -> bool:
        """Whether it needs no more waiting for."""
        if exchange.is_abandoned:
            return True
        if exchange is not self._incoming:
            self._gateway.serve(exchange)
        elif exchange.headers.pop(b"expect", b"").lower() == b"100-continue":
            self._transport.write(_STATUS_LINES[100] + b"\r\n")
        return exchange.answer is not None

    def _write(self, exchange: Exchange) -> bool:
        """Whether the whole answer has gone to the transport."""
        answer, transport = exchange.answer, self._transport
        assert answer is not None
        if not self._writable or transport.is_closing():
            return False
        if self._outgoing is None:
            self._moved, head = time.monotonic(), self._head(exchange, answer)
            if exchange.method == "HEAD" or answer.length <= THRESHOLD:
                transport.write(head if exchange.method == "HEAD" else b"".join([head, *answer.pieces]))
                return True
            transport.write(head)
            pieces = exchange.body.replace_with(answer) if exchange.body else answer.pieces
            self._outgoing = chunks(pieces, _PIECE)
        for piece in self._outgoing:
            transport.write(piece)
            if not self._writable or transport.is_closing():
                return False
        self._outgoing = None
        return True

    def _head(self, exchange: Exchange, answer: Answer) -> bytes:
        headers = answer.headers + self._server.default_headers
        # A client that waited for leave to send its body may now send it or not.
        self._closing |= exchange is self._incoming and b"expect" in exchange.headers
        if self._closing and len(self._exchanges) == 1:
            headers.append((b"connection", b"close"))
        if answer.status != 304:
            headers.append((b"content-length", b"%d" % answer.length))
        lines = b"\r\n".join(map(b": ".join, headers))
        request_id = exchange.request_id.encode()
        return b"%s%s\r\nx-request-id: %s\r\n\r\n" % (_STATUS_LINES[answer.status], lines, request_id)
