"""Sending one message and reading its reply, with retries, over blocking or asynchronous httpx."""

import asyncio
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import quote

import httpx
import msgspec
import numpy as np

from opserve.base.errors import OpserveError, Overloaded, Timeout, Unavailable, error_for
from opserve.base.progress import Listener
from opserve.wire import encoding as wire
from opserve.wire.messages import Error, Progressed
from opserve_client.address import without_secret
from opserve_client.progress import Bar, is_terminal

Progress: TypeAlias = Callable[[int, int], None]  # bytes sent, and bytes in all

_PIECE = 1 << 20
_LARGE_UPLOAD = 64 << 20
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
_PROXY_ERRORS: dict[int, type[OpserveError]] = {
    429: Overloaded,
    502: Unavailable,
    503: Unavailable,
    504: Timeout,
}
# How two kinds of message start, in msgpack.
_PROGRESS, _ERROR = b"\x81\xa8progress", b"\x81\xa5error"
_LONGEST_PROGRESS = 256  # bytes


def path_of(*parts: str) -> str:
    # httpx would take the names . and .. as steps in the path.
    return "/v1/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def _show_progress(sent: int, total: int) -> None:
    print(f"\ruploading {sent >> 20} of {total >> 20} MiB", end="" if sent < total else "\n", file=sys.stderr)


class Transport:
    def __init__(self, connect: Callable[[], Any], retries: int, progress: Progress | bool | None) -> None:
        self._connect, self._retries, self._progress = connect, retries, progress
        self._is_shown = progress is True or (progress is not False and is_terminal())
        self._by_process = {os.getpid(): connect()}
        # Parsing a URL is a large part of what a small call costs.
        self._url_of = lru_cache(maxsize=256)(lambda path: self.http.build_request("GET", path).url)

    @property
    def http(self) -> Any:
        """This process's own connections. On those that it inherited, it would read its parent's replies."""
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, self._connect())

    async def exchange(self, request: httpx.Request, listener: Listener | None) -> tuple[httpx.Response, Any]:
        raise NotImplementedError

    async def sleep(self, seconds: float) -> None:
        raise NotImplementedError

    def stream(self, chunks: Iterator[Any]) -> Any:
        return chunks

    async def compute(
        self, kind: str, name: str, action: str, message: Any, reply: Any, listener: Listener | None = None
    ) -> Any:
        """A call that may be long. Its reply is streamed, so that neither a proxy nor `timeout` cuts it."""
        path = path_of(kind, name, action) + "?stream=true"
        if listener is not None or not self._is_shown:
            return await self.call("POST", path, message, reply, listener=listener)
        with Bar(name) as bar:
            return await self.call("POST", path, message, reply, listener=bar)

    async def call(
        self,
        method: str,
        path: str,
        message: Any,
        reply: Any,
        *,
        repeatable: bool = True,
        headers: Mapping[str, str] | None = None,
        listener: Listener | None = None,
    ) -> Any:
        """`repeatable` says that no harm is done if the server runs the call twice."""
        pieces = [] if message is None else wire.encode(message, wire.MSGPACK)
        for attempt in range(self._retries + 1):
            delay = min(_FIRST_DELAY * 2**attempt, _LONGEST_DELAY)
            try:
                response, body = await self.exchange(self._request(method, path, pieces, headers), listener)
            except httpx.RequestError as trouble:  # never chained, since its frames hold the headers
                error, may_have_run = self._lost(trouble)
            else:
                if response.is_success and body[: len(_ERROR)] != _ERROR:
                    return wire.decode(body, reply, wire.MSGPACK)
                error, may_have_run = self._refused(response, body)
                asked = response.headers.get("retry-after", "")
                delay = max(delay, min(int(asked), _LONGEST_DELAY)) if asked.isdecimal() else delay
            if may_have_run and not repeatable:
                error.args = (f"{error} (the call may have run, so it wasn't sent again)",)
                break
            if not isinstance(error, Overloaded | Unavailable) or attempt == self._retries:
                break
            await self.sleep(delay * random.uniform(1, 1.5))
        raise error

    def _lost(self, trouble: httpx.RequestError) -> tuple[OpserveError, bool]:
        """The error for a call that got no reply, and whether it may have run all the same."""
        url, was_sent = self.http.base_url, not isinstance(trouble, httpx.ConnectError | httpx.ConnectTimeout)
        if isinstance(trouble, httpx.TimeoutException) and was_sent:
            return Timeout(f"{url} didn't answer within the client's timeout"), True
        reason = without_secret(repr(trouble), self.http.headers)
        return Unavailable(f"{url} can't be reached: {reason}"), was_sent

    def _refused(self, response: httpx.Response, body: Any) -> tuple[OpserveError, bool]:
        """The same for an error reply. A proxy may send any status after it has passed the call on."""
        try:
            failure = wire.decode(body, Error, wire.MSGPACK).error
        except OpserveError:
            text = without_secret(str(body, errors="replace"), self.http.headers)[:200]
            status = response.status_code
            error = _PROXY_ERRORS.get(status, OpserveError)(f"HTTP {status}: {text}")
            return error, status in _PROXY_ERRORS
        return error_for(failure.code, failure.message), False

    def _request(self, method: str, path: str, pieces: wire.Pieces, headers: Mapping[str, str] | None) -> Any:
        url, total = self._url_of(path), sum(map(len, pieces))
        if total <= _PIECE:
            return self.http.build_request(method, url, content=b"".join(pieces), headers=headers)
        sized = {"content-length": str(total), **(headers or {})}
        return self.http.build_request(
            method, url, content=self.stream(self._chunks(pieces, total)), headers=sized
        )

    def _chunks(self, pieces: wire.Pieces, total: int) -> Iterator[memoryview]:
        report = self._progress
        if not callable(report):
            report = _show_progress if self._is_shown and total >= _LARGE_UPLOAD else None
        sent = 0
        for chunk in wire.chunks(pieces, _PIECE):
            yield chunk
            sent += len(chunk)
            if report:
                report(sent, total)


def _first_length(stream: memoryview) -> int:
    """The length of the first message, or 0 if it is incomplete. msgspec can't decode part of a buffer."""
    for length in range(len(_PROGRESS), min(len(stream), _LONGEST_PROGRESS) + 1):
        with suppress(msgspec.DecodeError):
            msgspec.msgpack.decode(stream[:length])
            return length
    return 0


class _Body:
    """A reply's bytes in one writable block, of which its tensors will be views.

    The messages of progress that come before it go to the listener.
    """

    def __init__(self, response: httpx.Response, listener: Listener | None) -> None:
        self._listener, self._reported = listener, (0, None)
        length = int(response.headers.get("content-length", 0))
        self._block, self._end = np.empty(length, "uint8").data, 0

    def add(self, chunk: bytes) -> None:
        start, self._end = self._end, self._end + len(chunk)
        if self._end > len(self._block):  # a proxy has dropped the length, or compressed the body
            self._block = np.resize(self._block, 2 * self._end).data
        self._block[start : self._end] = chunk
        if self._block[: len(_PROGRESS)] == _PROGRESS:
            self._take_progress()

    def _take_progress(self) -> None:
        rest = self.whole
        while rest[: len(_PROGRESS)] == _PROGRESS and (length := _first_length(rest)):
            steps = wire.decode(rest[:length], Progressed, wire.MSGPACK).progress
            if self._listener is not None and (steps.done, steps.total) != self._reported:  # else a heartbeat
                self._reported = steps.done, steps.total
                self._listener(*self._reported)
            rest = rest[length:]
        self._end = len(rest)
        self._block[: self._end] = rest

    @property
    def whole(self) -> memoryview:
        return self._block[: self._end]


class BlockingTransport(Transport):
    async def exchange(self, request: httpx.Request, listener: Listener | None) -> tuple[httpx.Response, Any]:
        response = self.http.send(request, stream=True)
        try:
            body = _Body(response, listener)
            for chunk in response.iter_bytes():
                body.add(chunk)
        finally:
            response.close()
        return response, body.whole

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


class AwaitingTransport(Transport):
    async def exchange(self, request: httpx.Request, listener: Listener | None) -> tuple[httpx.Response, Any]:
        response = await self.http.send(request, stream=True)
        try:
            body = _Body(response, listener)
            async for chunk in response.aiter_bytes():
                body.add(chunk)
        finally:
            await response.aclose()
        return response, body.whole

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def stream(self, chunks: Iterator[Any]) -> AsyncIterator[Any]:
        for chunk in chunks:
            yield chunk
