"""`create_app`, and the lifetime of its workers."""

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from fastapi import FastAPI

import opserve
from opserve.base.errors import Unavailable
from opserve_service.app.application import build_app
from opserve_service.calls.access import Access
from opserve_service.calls.metrics import Metrics
from opserve_service.calls.service import Service
from opserve_service.handlers.context import Context
from opserve_service.log import log_unless_configured
from opserve_service.settings import AnyPath, settings_for
from opserve_service.store.models import store_files


def create_app(
    *,
    plugins: Iterable[AnyPath] | AnyPath = (),
    models: Mapping[str, AnyPath] | None = None,
    store: AnyPath | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    api_key: str | None = None,
    write_key: str | None = None,
    **flags: Any,
) -> FastAPI:
    """opserve as a FastAPI application, to run under any ASGI server or to mount in your own.

    The keywords are the flags of `opserve serve`, such as `timeout=10` and `max_call_bytes="1GiB"`, but for
    those about addresses and TLS. The keys default to $OPSERVE_API_KEY and $OPSERVE_WRITE_KEY. Workers start
    with the application's lifespan or, where it is mounted, at its first call.
    """
    access = Access.of(api_key, write_key)
    del api_key, write_key  # a traceback may show this frame's locals
    sources = [plugins] if isinstance(plugins, str | os.PathLike) else plugins
    context = Context(settings_for(sources, store, workers, threads, device, **flags))
    for name, path in (models or {}).items():
        log_unless_configured()
        store_files(context.store.graphs, name, path, opserve.load)
    services = _Services(context, access)
    return build_app(services.running, access, services.lifespan)


class _Run(NamedTuple):
    service: Service
    started: asyncio.Event  # or failed to
    task: asyncio.Task[None]


class _Services:
    """A service lives on one event loop and ends with it. `TestClient` may use several, even at once."""

    def __init__(self, context: Context, access: Access) -> None:
        self._context, self._access, self._metrics = context, access, Metrics(context)
        self._runs: dict[asyncio.AbstractEventLoop, _Run] = {}

    def _current(self) -> _Run:
        loop = asyncio.get_running_loop()
        if loop not in self._runs:
            log_unless_configured()
            service, started = Service(self._context, self._access, self._metrics), asyncio.Event()

            async def run() -> None:
                try:
                    await service.run(started.set)
                except Unavailable as error:
                    service.supervisor.trouble = f"no worker can start: {error}"
                finally:
                    del self._runs[loop]  # so the next call tries again
                    started.set()

            # Not in the first request's context, whose trace would stay current for good.
            self._runs[loop] = _Run(service, started, loop.create_task(run(), context=contextvars.Context()))
        return self._runs[loop]

    async def running(self) -> Service:
        run = self._current()
        await run.started.wait()
        return run.service

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        run = self._current()
        try:
            await run.started.wait()
            run.service.require_ready()
            yield
        finally:
            run.task.cancel()
            await asyncio.wait([run.task])
