"""One description of each call for both clients.

Calls are written as coroutines. The blocking client's never suspend, so it runs each to its end in one step.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from opserve.base.facade import Facade

P = ParamSpec("P")
R = TypeVar("R")


class Blocking:
    @staticmethod
    def finish(coroutine: Coroutine[Any, Any, R]) -> R:
        try:
            coroutine.send(None)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        raise RuntimeError("a blocking call tried to wait for an event loop")


class Awaiting:
    @staticmethod
    def finish(coroutine: Coroutine[Any, Any, R]) -> Awaitable[R]:
        return coroutine


Mode = TypeVar("Mode", Blocking, Awaiting)


class HasMode(Facade, Generic[Mode]):
    mode: Mode

    def as_mode_calls(self, coroutine: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
        """A coroutine function as this mode's callers call it."""
        return functools.wraps(coroutine)(
            lambda *args, **kwargs: self.mode.finish(coroutine(*args, **kwargs))
        )


class remote(Generic[P, R]):
    """Marks a method that talks to the server: it returns its result, or an awaitable of it."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        self._method, self.__doc__ = method, method.__doc__

    @overload
    def __get__(self, owner: HasMode[Blocking], kind: Any = None) -> Callable[P, R]: ...
    @overload
    def __get__(self, owner: HasMode[Awaiting], kind: Any = None) -> Callable[P, Awaitable[R]]: ...
    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self._method if owner is None else owner.as_mode_calls(self._method.__get__(owner))
