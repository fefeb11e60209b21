"""A route of the table as an ASGI application."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from opserve.base.errors import OpserveError, Stalled
from opserve.wire.encoding import chunks
from opserve_service.app.requests import Headers, read_request, stream_headers
from opserve_service.calls.call import Call
from opserve_service.calls.service import ABANDONED, Service
from opserve_service.handlers.routes import Route
from opserve_service.log import log

_PIECE = 1 << 18  # of a reply; a client that takes none within its time-out has stalled
_WATCH_AFTER_SECONDS = 0.1  # most calls end sooner, and are spared the task that waits for a disconnect


class Endpoint:
    def __init__(self, route: Route, path: str, running: Callable[[], Awaitable[Service]]) -> None:
        self._route, self._path, self._running = route, path, running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, parameter = await self._running(), self._route.parameter
        name = scope["path_params"][parameter] if parameter else ""
        path, headers = self._path.replace(f"{{{parameter}}}", name), Headers(scope["headers"])
        changed = asyncio.Event()
        call = Call(
            read_request(scope["method"], path, scope["query_string"], headers, self._route, name),
            changed.set,
        )
        exchange, is_delivered = _Exchange(service, call, changed, receive, send), False
        try:
            await exchange.run()
            is_delivered = True
        except TimeoutError:
            log("client stalled", logging.WARNING, request_id=call.id)
        except ClientDisconnect:
            await exchange.end_unheard()
        finally:
            service.finish(call) if is_delivered else service.abandon(call)


class _Exchange:
    def __init__(self, service: Service, call: Call, changed: asyncio.Event, receive: Receive, send: Send):
        self._service, self._call, self._changed = service, call, changed
        self._receive, self._send, self._patience = receive, send, service.settings.client_timeout
        self._watcher: asyncio.Task[None] | None = None
        self._is_streaming = False

    async def run(self) -> None:
        call = self._call
        self._service.admit(call)
        await self._read_body()
        if call.answer is None:
            self._service.submit(call)
            await self._wait()
        if (answer := call.answer) is None:
            raise ClientDisconnect
        if self._is_streaming:
            await self._write([*answer.pieces, call.separator])
        else:
            await self._start(answer.status, answer.headers | {"content-length": str(answer.length)})
            await self._write(answer.pieces)

    async def end_unheard(self) -> None:
        """Middleware needs a whole reply, even if the client has left."""
        if not self._is_streaming:
            await self._start(ABANDONED, {})
        await self._write_piece(b"", more=False)

    async def _read_body(self) -> None:
        try:
            while body := self._call.body:
                async with asyncio.timeout(self._patience):
                    message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                body.append(message.get("body", b""))
                if not message.get("more_body"):
                    break
        except TimeoutError:
            self._call.refuse(Stalled(f"the request got no further in {self._patience:g} seconds"))
        except OpserveError as error:
            self._call.refuse(error)

    async def _wait(self) -> None:
        """Pass on any progress, until the call is answered or its client has left."""
        call, timer = self._call, asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._watch)
        try:
            while call.unsent or not (call.answer or (self._watcher and self._watcher.done())):
                if call.unsent:
                    if not self._is_streaming:
                        self._is_streaming = True
                        await self._start(200, stream_headers(call.request))
                    await self._write_piece(call.take_progress(), more=True)
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            timer.cancel()
            if self._watcher:
                self._watcher.cancel()

    def _watch(self) -> None:
        async def until_disconnect() -> None:
            while (await self._receive())["type"] != "http.disconnect":
                pass

        self._watcher = asyncio.create_task(until_disconnect())
        self._watcher.add_done_callback(lambda _: self._changed.set())

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        fields = [(name.encode(), value.encode()) for name, value in headers.items()]
        fields.append((b"x-request-id", self._call.id.encode()))
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def _write(self, pieces: Iterable[Any]) -> None:
        *others, last = [*chunks(pieces, _PIECE)] or [memoryview(b"")]
        for piece in others:
            await self._write_piece(bytes(piece), more=True)
        await self._write_piece(bytes(last), more=False)

    async def _write_piece(self, piece: bytes, more: bool) -> None:
        async with asyncio.timeout(self._patience):
            await self._send({"type": "http.response.body", "body": piece, "more_body": more})
