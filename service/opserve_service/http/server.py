"""Running the service under uvicorn, from its first worker's start to its last one's end."""

import asyncio
import math
import socket
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from opserve.base.errors import Unavailable
from opserve_service.calls.access import Access
from opserve_service.calls.metrics import Metrics
from opserve_service.calls.service import Service
from opserve_service.handlers.context import Context
from opserve_service.http.connection import Connection
from opserve_service.http.door import Door
from opserve_service.log import log, start_logging
from opserve_service.workers import host

_TICK_SECONDS = 0.2


class _Server(uvicorn.Server):
    def __init__(self, door: Door, open_grpc: Callable[[Service], Any] | None, **options: Any) -> None:
        self.service, self.settings = door.service, door.service.settings
        self._open_grpc = open_grpc
        self._grpc: Any = None
        self.failure: Unavailable | None = None
        options |= {"log_config": None, "access_log": False, "server_header": False}
        options |= {"lifespan": "off", "ws": "none", "http": partial(Connection, door)}
        drain = math.ceil(self.settings.timeout + self.settings.client_timeout)
        super().__init__(uvicorn.Config(door.app, timeout_graceful_shutdown=drain, **options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._grpc = self._open_grpc and self._open_grpc(self.service)
        await super().startup(sockets)
        works = self._run_service(), self._tend(), *([self._grpc.run()] if self._grpc else [])
        self._background = [*map(asyncio.create_task, works)]

    async def _tend(self) -> None:
        """Give up on stalled clients. One timer for all is cheaper than one each."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            connections: list[Any] = list(self.server_state.connections)
            for connection in connections:
                connection.check_patience(self.settings.client_timeout)

    async def _run_service(self) -> None:
        address, port = self.servers[0].sockets[0].getsockname()[:2]
        address = f"[{address}]" if ":" in address else address
        url = f"{'https' if self.config.ssl else 'http'}://{address}:{port}"
        log(
            "listening",
            url=url,
            store=self.settings.store,
            **{"grpc_port": self._grpc.port} if self._grpc else {},
        )
        try:
            await self.service.run(lambda: log("ready", url=url))
        except Unavailable as error:
            self.failure, self.should_exit = error, True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, and a second doesn't wait. Either way the exit is a clean one."""
        self.force_exit, self.should_exit, self.service.draining = self.should_exit, True, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        grpc = self._grpc and asyncio.create_task(self._grpc.stop(self.config.timeout_graceful_shutdown))
        await super().shutdown(sockets)
        while grpc and not grpc.done() and not self.force_exit:
            await asyncio.wait([grpc], timeout=_TICK_SECONDS)
        for task in self._background:
            task.cancel()
        await asyncio.wait(self._background)


def serve(
    context: Context,
    access: Access,
    hosts: tuple[str, ...] | None,
    open_grpc: Callable[[Service], Any] | None,
    **uvicorn_options: Any,
) -> None:
    start_logging()
    host.keep_freed_memory()
    server = _Server(Door(Service(context, access, Metrics(context)), hosts), open_grpc, **uvicorn_options)
    server.run()
    if server.failure:
        raise server.failure.at("the server can't start")
