"""HTTP/1.1 on one connection, as a protocol for uvicorn. Requests are taken one at a time.

uvicorn's own protocol gives each request a task and copies its body several times, which costs more than a
small call does. Here a call is a few callbacks, and a large body goes from the socket to shared memory.
"""

import asyncio
import logging
import time
from typing import Any

from uvicorn.server import ServerState

from opserve.base.errors import BadBody, OpserveError, Stalled
from opserve_service.calls.call import Call
from opserve_service.http.chunked import ChunkedBody
from opserve_service.http.door import Door
from opserve_service.http.heads import MAX_HEAD, Head, check_unfinished
from opserve_service.http.writer import Writer
from opserve_service.log import log

_KEEP_ALIVE_SECONDS = 75  # longer than proxies keep an idle connection, so that they are the ones to close it
_LINGER_SECONDS = 2
_PROBE_AFTER_SECONDS = 0.25  # most replies come sooner, and in one piece
_UNREADABLE = Head(None, b"GET / HTTP/1.0")

_scratch = memoryview(bytearray(MAX_HEAD))  # emptied as soon as it is filled, so one serves all


class Connection(asyncio.BufferedProtocol):
    def __init__(self, door: Door, server_state: ServerState, **_: Any) -> None:
        self._door, self._service, self._server = door, door.service, server_state
        self._received = b""  # and not yet taken
        self._head = _UNREADABLE
        self._call: Call | None = None
        self._is_served = False  # the call has been handed on, and its answer will come
        # What is still to come of a body, perhaps after its call has been refused.
        self._body_left = 0
        self._chunked: ChunkedBody | None = None
        self._moved, self._backlog = time.monotonic(), 0  # when the client last got anywhere
        self._is_direct = self._is_paused = False
        self._has_ended = False  # the client sends no more
        self._is_deaf = False  # whatever it sends is dropped

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._writer = Writer(transport, self._server)
        self._server.connections.add(self)  # type: ignore[arg-type]

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._stop_reading()
        self._writer.drop()
        if call := self._call:
            self._call = None
            self._service.abandon(call)

    def get_buffer(self, size_hint: int) -> memoryview:
        body = self._call.body if self._body_left and self._call else None
        self._is_direct = body is not None and body.is_shared
        return body.room(self._body_left) if body and self._is_direct else _scratch

    def buffer_updated(self, count: int) -> None:
        if self._is_deaf:
            return
        if self._body_left or not self._received:  # a head has one time-out for all its parts
            self._moved = time.monotonic()
        if self._is_direct:
            self._body_left -= count
            self._keep(count)
        else:
            self._received += _scratch[:count]
        self._advance()

    def eof_received(self) -> bool:
        """A client may close its sending side and wait for the reply (RFC 9112, 9.6), but not under TLS."""
        if not self._transport.can_write_eof():
            return False
        self._has_ended, self._moved = True, time.monotonic()
        self._advance()
        return True

    def pause_writing(self) -> None:
        self._writer.is_congested = True

    def resume_writing(self) -> None:
        self._writer.is_congested, self._moved = False, time.monotonic()
        asyncio.get_running_loop().call_soon(self._advance)

    def shutdown(self) -> None:
        """uvicorn drains: finish the current request, and take no other."""
        self._writer.is_last = True
        self._advance()
        if self._transport.is_closing() and not self._transport.get_write_buffer_size():
            self._writer.skip_tls_goodbye()

    def check_patience(self, seconds: float) -> None:
        """Give up on a client that keeps us waiting, or that has left."""
        now, call = time.monotonic(), self._call
        waited = now - self._moved
        if self._writer.is_congested or self._transport.get_write_buffer_size():
            if (backlog := self._writer.backlog()) != self._backlog:
                self._moved, self._backlog = now, backlog
            elif waited > seconds:
                log("client stalled", logging.WARNING, request_id=call and call.id)
                self._transport.abort()  # closing would wait for it to read, perhaps for ever
        elif self._body_left or self._chunked or (self._received and not call):
            if waited > seconds:
                self._give_up(Stalled(f"the request got no further in {seconds:g} seconds"))
                self._advance()
        elif call is None:
            if waited > (_LINGER_SECONDS if self._is_deaf else max(seconds, _KEEP_ALIVE_SECONDS)):
                self._transport.close()
        elif self._has_ended and waited > _PROBE_AFTER_SECONDS and not self._writer.has_reader(call):
            self._transport.abort()

    def _advance(self) -> None:
        try:
            self._take_requests()
        except Exception as error:  # our caller may have other clients to answer
            log("internal error", logging.ERROR, error, request_id=self._call and self._call.id)
            self._transport.abort()

    def _take_requests(self) -> None:
        """Take the current request as far as it can go, and then the next."""
        while True:
            if self._received or self._has_ended:
                self._read()
            if (call := self._call) is None:
                break
            if not (call.answer or self._is_served):
                if self._body_left or self._chunked:
                    break
                self._is_served = True
                if call.body:
                    self._service.submit(call)
                else:
                    self._door.pass_to_app(self._head, call)
            if call.unsent:
                self._writer.write_progress(call)
            if call.answer is None or not self._writer.write(call, call.answer):
                break
            self._call, self._is_served, self._moved = None, False, time.monotonic()
            self._service.finish(call)
        if (self._writer.is_last or self._has_ended) and not (call or self._body_left or self._chunked):
            self._close()
        elif self._is_paused != (len(self._received) > MAX_HEAD) and not self._transport.is_closing():
            self._is_paused = not self._is_paused  # requests that come early wait in the socket
            if self._is_paused:
                self._transport.pause_reading()
            else:
                self._transport.resume_reading()

    def _close(self) -> None:
        """Closing while the client still sends would reset the connection, and take the reply with it."""
        transport = self._transport
        may_send_more = (self._is_deaf or self._received) and not self._has_ended
        if may_send_more and transport.can_write_eof() and not transport.is_closing():
            self._stop_reading()
            transport.resume_reading()
            transport.write_eof()
        else:
            transport.close()

    def _read(self) -> None:
        """Take what has been received, up to the end of the current request."""
        try:
            if self._call is None:
                if self._body_left or self._chunked:
                    self._read_body()  # of the last, which was refused
                if self._received and not self._writer.is_last:
                    self._read_head()
            self._read_body()
            if self._has_ended and (self._body_left or self._chunked):
                raise BadBody("the request ended before its body did")
        except OpserveError as error:
            self._give_up(error)

    def _read_head(self) -> None:
        self._received = self._received.lstrip(b"\r\n")  # some clients end a body with a spare line
        text, end, rest = self._received.partition(b"\r\n\r\n")
        if not end:
            check_unfinished(text)
            return
        self._head = head = self._door.read_head(text)
        self._received, self._body_left = rest, head.request.length
        self._chunked = ChunkedBody() if head.is_chunked else None
        self._writer.is_last, self._writer.may_chunk = not head.keeps_alive, head.is_current
        self._call = call = Call(head.request, self._advance)
        if head.foreign:
            call.refuse(head.foreign)
        else:
            self._service.admit(call)
        if head.expects_continue and call.answer:
            self._stop_reading()  # the body may now follow, or not
        elif head.expects_continue:
            self._writer.invite_body()

    def _read_body(self) -> None:
        if self._body_left:
            part, self._received = self._received[: self._body_left], self._received[self._body_left :]
            self._body_left -= len(part)
            self._keep(part)
        elif self._chunked and self._received:
            part, self._received = self._chunked.decode(self._received)
            self._keep(part)
            if self._chunked.is_complete:
                self._chunked = None

    def _keep(self, arrived: bytes | int) -> None:
        """Add to the body some bytes, or a count of those that came straight into its room."""
        if (call := self._call) and (body := call.body):
            try:
                if isinstance(arrived, int):
                    body.grow(arrived)
                else:
                    body.append(arrived)
            except OpserveError as error:
                call.refuse(error)

    def _give_up(self, error: OpserveError) -> None:
        """Refuse the request that is arriving, unless that has been done."""
        if not (self._call or self._body_left or self._chunked):
            self._call = Call(_UNREADABLE.request, self._advance)
        if self._call:
            self._call.refuse(error)
        self._stop_reading()

    def _stop_reading(self) -> None:
        self._received, self._body_left, self._chunked = b"", 0, None
        self._writer.is_last = self._is_deaf = True
