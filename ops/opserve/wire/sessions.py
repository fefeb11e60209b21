"""The methods that a session has wherever it runs: on a server, or in this process."""

import threading
from typing import Any, ClassVar, Self

from opserve.base.arrays import Array
from opserve.base.errors import Conflict, SessionLost
from opserve.wire.calling import Named, Names, Outcome, Results, named_tensors, one_or_tuple
from opserve.wire.modes import Blocking, HasMode, Mode, in_mode


class SessionMethods(HasMode[Mode]):
    """A graph with state that lasts from call to call. It takes one call at a time, and `with` closes it."""

    __all__: ClassVar[tuple[str, ...]] = ("close", "run", "state")

    def __init__(self, mode: Any) -> None:
        self.mode, self._in_use, self._is_closed = mode, threading.Lock(), False

    async def _open(self) -> None:
        """Begin it, unless that has been done."""

    async def _step(self, inputs: Named, outputs: Names, seed: int | None) -> Outcome:
        raise NotImplementedError

    async def _state(self) -> dict[str, Array]:
        raise NotImplementedError

    async def _end(self) -> None:
        raise NotImplementedError

    async def _alone(self, action: Any, *arguments: Any) -> Any:
        if not self._in_use.acquire(blocking=False):
            raise Conflict("the session is in another call; it takes one at a time")
        try:
            if self._is_closed:
                raise SessionLost("the session has been closed")
            await self._open()
            return await action(*arguments)
        finally:
            self._in_use.release()

    async def _close(self) -> None:
        self._is_closed = True
        await self._end()

    @in_mode
    async def __call__(self, /, **inputs: Any) -> Any:
        """The output that isn't state, or a tuple of several."""
        return one_or_tuple((await self._alone(self._step, named_tensors(inputs), None, None)).outputs)

    @in_mode
    async def run(self, inputs: Named, *, outputs: Names = None, seed: int | None = None) -> Results:
        """The outputs by name. `outputs` may name any nodes'."""
        outcome: Outcome = await self._alone(self._step, named_tensors(inputs), outputs, seed)
        return outcome.results()

    @in_mode
    async def state(self) -> dict[str, Array]:
        """A copy, by the inputs' names. It can be another session's `initial`."""
        return dict(await self._alone(self._state))

    @in_mode
    async def close(self) -> None:
        """Free its state. That it was lost or closed already is no error."""
        await self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        Blocking.finish(self._close())

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()
