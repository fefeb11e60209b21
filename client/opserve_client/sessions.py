"""A session on a server."""

import secrets
from collections.abc import Generator
from typing import Any, Self

from opserve.base.arrays import Array
from opserve.wire import messages as m
from opserve.wire.calling import Named, Names, Outcome
from opserve.wire.modes import Blocking, Mode
from opserve.wire.sessions import SessionMethods
from opserve_client.transport import Transport, path_of
from opserve_client.values import received_by_name, received_within


class RemoteSession(SessionMethods[Mode]):
    """With an `AsyncClient`, it begins at `async with`, at `await`, or at its first call."""

    __all__ = (*SessionMethods.__all__, "digest", "id")

    def __init__(self, transport: Transport, mode: Mode, graph: str, start: m.SessionStart[Any]) -> None:
        super().__init__(mode)
        self.id: str | None = None
        self.digest: str | None = None  # of the version that it keeps
        self._transport, self._graph, self._start, self._steps = transport, graph, start, 0
        self._headers = {"opserve-affinity": secrets.token_hex(8)}  # a proxy picks the replica by it
        if isinstance(mode, Blocking):
            mode.finish(self._open())

    def __repr__(self) -> str:
        return f"<RemoteSession of {self._graph}>"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _send(self, method: str, path: str, message: Any, reply: Any) -> Any:
        return await self._transport.call(method, path, message, reply, headers=self._headers)

    @property
    def _path(self) -> str:
        return path_of("sessions", self.id or "")

    async def _open(self) -> None:
        if self.id is None:
            reply = await self._send(
                "POST", path_of("graphs", self._graph, "sessions"), self._start, m.Started
            )
            self.id, self.digest = reply.session, reply.digest
            del self._start

    async def _step(self, inputs: Named, outputs: Names, seed: int | None) -> Outcome:
        names: Any = outputs
        message = m.SessionStep(inputs=dict(inputs), step=self._steps, outputs=names, seed=seed)
        reply = await self._send("POST", f"{self._path}/forward?stream=true", message, m.GraphOutputs)
        self._steps += 1
        aux = received_by_name(reply.aux)
        return Outcome(
            received_within(reply.outputs), reply.output_names, aux, None, reply.seed, reply.digest
        )

    async def _state(self) -> dict[str, Array]:
        reply = await self._send("GET", self._path, None, m.SessionState)
        self._steps = reply.step  # the caller now knows whether a call without a reply has run
        return received_by_name(reply.state)

    async def _end(self) -> None:
        if self.id is not None:
            await self._send("DELETE", self._path, None, m.Done)
