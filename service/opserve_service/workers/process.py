"""One worker as the HTTP process sees it: its socket, the bundles that it has been sent, and its clock."""

import asyncio
import os
import signal
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import msgspec

from opserve.base.errors import Unavailable
from opserve_service.handlers.catalog import Catalog
from opserve_service.handlers.jobs import Job
from opserve_service.settings import KEY_VARIABLES, Settings
from opserve_service.workers import frames

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_EXIT_SECONDS = 3

_decoder = msgspec.msgpack.Decoder(frames.FromWorker)
_lifeline, _ = os.pipe()  # nothing is ever written: workers watch for this process's end to close


class WorkerProcess(asyncio.Protocol):
    def __init__(self, on_answers: Callable[["WorkerProcess", Any, frames.Answers], None]) -> None:
        self.bundles: deque[Any] = deque()  # sent and not yet answered; the first is running
        self.began = 0.0  # the first
        self._clock_zero = 0.0  # the same, put off by any time off the clock
        self.retired = False
        self.tag, self.session_count, self.session_bytes = "", 0, 0
        self.is_reachable = True  # it may be sent more
        self.own_timeout: float | None = None  # of the first, in place of the server's
        self.killed_for: Any = None  # a bundle
        self.end: Literal["crash", "timeout", "abandoned", "memory"] = "crash"  # unless it is retired
        self._on_answers = on_answers
        self._stopped_at: float | None = None
        self._received = bytearray()
        self._outgoing: frames.Bundles = []
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[Catalog] = self._loop.create_future()
        self._hung_up = asyncio.Event()

    async def start(self, settings: Settings, device: str) -> Catalog:
        """Raises Unavailable, with the reason, if the worker doesn't become ready."""
        ours, theirs = socket.socketpair()
        inherited = {name: value for name, value in os.environ.items() if name not in KEY_VARIABLES}
        descriptors = (theirs.fileno(), _lifeline)
        with theirs:
            self.process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "opserve_service.workers.main", *map(str, descriptors)),
                env=inherited | dict.fromkeys(_THREAD_VARIABLES, str(settings.threads)),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._transport, _ = await self._loop.create_unix_connection(lambda: self, sock=ours)
        self._transport.write(frames.frame((settings, device)))
        self.ended = asyncio.create_task(self._watch())
        try:
            return await self._ready
        except BaseException:
            self.kill()
            raise

    async def _watch(self) -> str:
        """Wait for the process, not for its socket, which a plugin's children may hold open."""
        code = await self.process.wait()
        self.kill()
        with suppress(TimeoutError):  # answers that it sent before its end may be unread
            await asyncio.wait_for(self._hung_up.wait(), 0.2)
        self._transport.abort()
        how = (
            f"exited with code {code}"
            if code >= 0
            else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        )
        if self.end == "memory":
            how = "was stopped because the container had run out of memory"
        if not self._ready.done():
            self._ready.set_exception(Unavailable(f"the worker {how} as it started"))
        return how

    def kill(self) -> None:
        self.is_reachable = False
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def stop_call(self, reason: Literal["timeout", "abandoned"]) -> None:
        self.killed_for, self.end = self.bundles[0], reason
        self.kill()

    def stop_for_memory(self) -> None:
        self.killed_for, self.end = self.bundles[0] if self.bundles else None, "memory"
        self.kill()

    async def gone(self) -> None:
        """Wait for its end, even where the event loop is closing and has cancelled `ended`."""
        await self.process.wait()
        self._transport.abort()
        await asyncio.wait([self.ended])

    def retire(self) -> None:
        """Let it finish what it has been sent, and exit."""
        self.retired, self.is_reachable = True, False
        if not self.bundles:
            self._transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        self.is_reachable = False
        self._hung_up.set()
        self._loop.call_later(_EXIT_SECONDS, lambda: None if self.ended.done() else self.kill())

    @property
    def elapsed(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._clock_zero if self.bundles else 0

    def send(self, bundle: Any, jobs: list[Job]) -> None:
        if not self.bundles:
            self.began = self._clock_zero = time.monotonic()
        elif shared := jobs[0].shared:
            shared.was_sent_ahead = True
        self.bundles.append(bundle)
        if not self._outgoing:  # one write for all that this turn of the event loop brings
            self._loop.call_soon(self._flush)
        self._outgoing.append(jobs)

    def _flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        if not self._transport.is_closing():
            self._transport.write(frames.frame(outgoing))

    def data_received(self, data: bytes) -> None:
        self._received += data
        taken = 0
        with memoryview(self._received) as view:
            while (end := (start := taken + frames.HEADER) + int.from_bytes(view[taken:start])) <= len(view):
                self._handle(_decoder.decode(view[start:end]))
                taken = end
        del self._received[:taken]

    def _handle(self, message: frames.FromWorker) -> None:
        if type(message) is frames.Answers:
            self.began = self._clock_zero = time.monotonic()
            self._stopped_at, (self.session_count, self.session_bytes) = None, message.sessions
            self._on_answers(self, self.bundles.popleft(), message)
            self.own_timeout = None
            if self.retired:
                self.retire()
        elif type(message) is frames.Clock:
            self._clock_zero = time.monotonic() - (0 if message.action == "reset" else self.elapsed)
            self._stopped_at = time.monotonic() if message.action == "stop" else None
        elif type(message) is frames.OwnTimeout:
            self.own_timeout = max(self.own_timeout or 0, message.seconds)
        elif type(message) is frames.Progress:
            if self.bundles:  # a plugin's thread may outlive its call
                self.bundles[0].report(message.steps)
        elif self._ready.done():
            return  # its start was given up
        elif isinstance(message, frames.Ready):
            self.tag = message.tag
            self._ready.set_result(message.catalog)
        elif isinstance(message, frames.Failed):
            self._ready.set_exception(Unavailable(message.reason))
