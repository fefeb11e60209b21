"""One description of each call, for both clients and for this process.

Calls are written as coroutines. A blocking caller's never suspend, so each runs to its end in one step.
"""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from types import MethodType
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


class in_mode(Generic[P, R]):
    """Marks a method that may talk to a server: it returns its result, or an awaitable of it."""

    def __init__(self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> None:
        self._call = functools.wraps(method)(
            lambda owner, /, *args, **kwargs: owner.mode.finish(method(owner, *args, **kwargs))
        )

    @overload
    def __get__(self, owner: HasMode[Blocking], kind: Any = None) -> Callable[P, R]: ...
    @overload
    def __get__(self, owner: HasMode[Awaiting], kind: Any = None) -> Callable[P, Awaitable[R]]: ...
    def __get__(self, owner: Any, kind: Any = None) -> Any:
        return self._call if owner is None else MethodType(self._call, owner)
