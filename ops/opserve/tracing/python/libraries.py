"""A call from a user's code into NumPy, SciPy or any other library."""

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opserve.base.errors import OpserveError, TooLarge
from opserve.expr.nodes import PrimExpr
from opserve.tracing.dispatch import record_ufunc
from opserve.tracing.owners import USER, owner_of_class, users_line
from opserve.tracing.python.barring import lost_at
from opserve.tracing.python.sourceless import Proxy
from opserve.tracing.stand_in import FUNCTIONS, StandIn, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse

# These write into their first argument, or may give back any of them, so a plain array won't do for it.
_WRITERS = {
    "at", "copyto", "fill", "fill_diagonal", "partition", "place", "put", "put_along_axis", "putmask", "sort",
}  # fmt: skip
_ALIASING = {"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "meshgrid"}
_FAILURES = (OpserveError, TypeError, ValueError, AttributeError, NotImplementedError, IndexError)


def implementation(function: Any, module: str) -> Callable[..., Any] | None:
    """What stands for it in a trace. That of a method, or of a callable object, takes the object first."""
    if module.startswith("scipy."):
        _load(module.split(".")[1])
    holder = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc):
        return partial(record_ufunc, function, "__call__")
    if isinstance(holder, np.ufunc):
        return partial(record_ufunc, holder, function.__name__)
    if isinstance(function, Hashable) and function in FUNCTIONS:
        return FUNCTIONS[function]
    holder, name = (function, "__call__") if holder is None else (holder, function.__name__)
    method = next((FUNCTIONS[cls, name] for cls in type(holder).__mro__ if (cls, name) in FUNCTIONS), None)
    return method and partial(method, holder)


@cache
def _load(subpackage: str) -> None:
    if importlib.util.find_spec(name := f"opserve.tracing.scipy.{subpackage}"):
        importlib.import_module(name)


def converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    """With each leaf converted. What doesn't change stays the same object."""
    kind: Any = type(value)
    if kind is slice:
        return slice(*converted((value.start, value.stop, value.step), convert))
    if kind is not dict and kind is not list and not issubclass(kind, tuple):
        return convert(value)
    before = [*(value.values() if kind is dict else value)]
    after = [converted(item, convert) for item in before]
    if all(x is y for x, y in zip(before, after, strict=True)):
        return value
    if kind is dict:
        return dict(zip(value, after, strict=True))
    return kind._make(after) if hasattr(kind, "_make") else after if kind is list else tuple(after)


def leaves(value: Any) -> Iterator[Any]:
    kind: Any = type(value)
    if kind is slice:
        yield from (value.start, value.stop, value.step)
    elif kind is dict or kind is list or issubclass(kind, tuple):
        for item in value.values() if kind is dict else value:
            yield from leaves(item)
    else:
        yield value


def undrafted(value: Any) -> Any:
    return value.draft if is_stand_in(value) and value.draft is not None else value


def is_plain(value: Any) -> bool:
    """Whether NumPy itself can take it, since it holds no stand-in but drafts, and no named size."""
    return not any(x.draft is None if is_stand_in(x) else isinstance(x, PrimExpr) for x in leaves(value))


def _is_callback(value: Any) -> bool:
    is_users_object = callable(value) and not isinstance(value, type) and owner_of_class(type(value)) == USER
    return type(value) in (FunctionType, MethodType, partial, Proxy) or is_users_object


def _may_hide_floats(result: Any) -> bool:
    """Whether a gradient might be lost in it without `np::unfollowed` to say so."""
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind not in "biufc"
    return not isinstance(result, int | float | complex | str)


class LibraryCall:
    """`traced` is what stands for the `real` function, if anything does."""

    def __init__(
        self, real: Any, traced: Callable[..., Any] | None, name: str, arguments: Any, options: Any
    ) -> None:
        self._real, self._traced, self._name = real, traced, name
        self._trace = current_trace()
        self._arguments, self._options = converted((arguments, options), self._trace.user.seen)
        self._leaves = [*leaves((self._arguments, self._options))]

    def result(self, may_keep: bool = False) -> Any:
        """`may_keep` says that it may hold on to its arguments, as an object's method may."""
        trace, refusal = self._trace, self._trace.refusal
        if self._traced and (not is_plain(self._leaves) or any(map(_is_callback, self._leaves))):
            try:
                return self._on_stand_ins(self._traced)
            except _FAILURES as error:
                is_a_solvers = type(error) is ValueError and any(map(_is_callback, self._leaves))
                if isinstance(error, TooLarge) or is_a_solvers or not self._has_values:
                    raise
                trace.refusal = refusal  # the library itself gives its result, or its own error
        if not self._has_values and any(map(is_stand_in, self._leaves)):
            refuse(self._name, "it isn't among the functions that the manual lists")
        return self._on_arrays(may_keep)

    @property
    def _has_values(self) -> bool:
        return bool(self._trace.on_values) or all(x.known is not None for x in self._leaves if is_stand_in(x))

    def _on_stand_ins(self, function: Callable[..., Any], keeps_drafts: bool = False) -> Any:
        def convert(value: Any) -> Any:
            return self._trace.user.call(value) if _is_callback(value) else undrafted(value)

        name = self._name.rpartition(".")[2]
        kept = len(self._arguments) if keeps_drafts or name in _ALIASING else name in _WRITERS
        arguments = (*self._arguments[:kept], *converted(self._arguments[kept:], convert))
        options = {key: x if key == "out" else converted(x, convert) for key, x in self._options.items()}
        return function(*arguments, **options)

    def _on_arrays(self, may_keep: bool) -> Any:
        user, given = self._trace.user, dict[int, tuple[Any, StandIn]]()

        def array_of(value: Any) -> Any:
            if _is_callback(value):
                return lambda *x, **y: converted(
                    user.call(value)(*x, **y), lambda z: user.left(z, self._name)
                )
            if not is_stand_in(value):
                return value
            array = value.plain()
            given[id(array)] = array, value
            return array

        arguments, options = converted((self._arguments, self._options), array_of)
        result = self._real(*arguments, **options)
        sources = [x for _, x in given.values() if x.known is None]
        if sources and (may_keep or self._name == ".view" or any(map(_may_hide_floats, leaves(result)))):
            for source in sources:
                user.left(source, self._name)
        places = itertools.count()
        return converted(result, lambda leaf: self._lifted(leaf, next(places), given, sources))

    def _lifted(self, value: Any, place: int, given: dict[int, Any], sources: list[StandIn]) -> Any:
        if type(value) is np.ndarray and id(value) in given:
            return given[id(value)][1]
        is_numeric = isinstance(value, float | complex | np.ndarray | np.inexact)
        if sources and is_numeric and np.asarray(value).dtype.kind in "fc":
            reason = lost_at(users_line(), self._name)
            result = apply("np::unfollowed", as_stand_in(value), *sources, reason=reason)
            result.is_scalar = not isinstance(value, np.ndarray)
            result.is_weak = type(value) in (float, complex)
            return result
        if not StandIn.can_draft(value):
            return value
        base = next((x for array, x in given.values() if np.may_share_memory(array, value)), None)
        if base is None or base.draft is None:
            return StandIn.of_array(value if base is None else value.copy())

        def again() -> Any:
            if self._traced is None:
                refuse(f"a traced value in an array that shares memory through {self._name}", "copy it first")
            return [*leaves(self._on_stand_ins(self._traced, keeps_drafts=True))][place]

        return StandIn.of_array(value, base, again)
