"""What a function reads besides its arguments: globals, closures, and all that those hold.

A trace has frozen these, so they are compared at each call. A large array is left out, and read live.
"""

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opserve.base.arrays import Array
from opserve.operators.function import FunctionOperator
from opserve.tracing.owners import NEVER_FOLLOWED, USER, owner_of_class, owner_of_file

_LARGE = 1 << 14  # bytes
_MOST_VALUES = 20_000
_SAMPLED = 64  # elements
_PLAIN = (bool, int, float, complex, str, bytes, type(None))

promised: WeakValueDictionary[int, Array] = WeakValueDictionary()  # by `opserve.constant`, not to change


def is_live(array: Array) -> bool:
    return array.nbytes > _LARGE and id(array) not in promised


class Captures:
    def __init__(self, *functions: Any) -> None:
        self.found: dict[int, Any] = {}
        self._checks: dict[Any, tuple[Callable[[], Iterable[Any]], tuple[Any, ...]]] = {}
        self._holders: list[
            tuple[Any, Iterable[Any] | None]
        ] = []  # each with the keys that matter, if not all
        self._count = 0
        codes = (x.__code__ for x in functions if isinstance(x, FunctionType))
        self.owners = {USER, *(owner_of_file(code.co_filename) for code in codes)}.difference(NEVER_FOLLOWED)
        self.include(*functions)

    @property
    def is_complete(self) -> bool:
        return self._count <= _MOST_VALUES

    def hold(self) -> bool:
        """Whether all is as it was."""
        for read, kept in [*self._checks.values()]:
            now = tuple(read())
            if len(now) != len(kept) or not (all(map(operator.is_, now, kept)) or all(map(_same, now, kept))):
                return False
        return True

    def include(self, *values: Any) -> None:
        pending = [*values]
        while pending and self.is_complete:
            if type(value := pending.pop()) not in _PLAIN and id(value) not in self.found:
                self.found[id(value)] = value
                pending += self._parts(value)

    def read_live(self, array: Array) -> None:
        self._checks[id(array)] = (lambda: (array.shape, array.dtype)), (array.shape, array.dtype)

    def replace(self, convert: Callable[[Any], Any]) -> None:
        """Convert what a run may have stored in them."""
        for holder, keys in self._holders:
            if isinstance(holder, CellType):
                holder.cell_contents = convert(holder.cell_contents)
                continue
            for key in (
                range(len(holder)) if isinstance(holder, list | deque) else holder.keys() & (keys or holder)
            ):
                if (new := convert(holder[key])) is not holder[key]:
                    holder[key] = new

    def _watch(self, key: Any, read: Callable[[], Iterable[Any]]) -> tuple[Any, ...]:
        self._checks[key] = read, (kept := tuple(read()))
        self._count += len(kept)
        return kept

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            # Code that isn't followed may read a large one. A sample notices what changes most of it.
            step = max(value.size // _SAMPLED, 1) if value.nbytes > _LARGE else 1
            contents = value.tobytes if step == 1 else lambda: value.flat[::step].tobytes()
            self._watch(id(value), lambda: (value.shape, value.dtype, contents()))
            return ()
        if issubclass(kind, dict | list | deque | set):
            if len(value) > _MOST_VALUES:
                self._count += len(value)
                return ()
            self._holders += [] if isinstance(value, set) else [(value, None)]
            return self._watch(
                id(value), lambda: (*value, *value.values()) if isinstance(value, dict) else value
            )
        if issubclass(kind, tuple | frozenset):
            return (*value, kind)
        if kind is FunctionType:
            return self._of_function(value)
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind in (MethodType, staticmethod, classmethod, property):
            return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
        if issubclass(kind, FunctionOperator):
            return [value.function] if value.generation else []
        if issubclass(kind, type):
            names = [name for name in vars(value) if name not in ("__dict__", "__annotations__")]
            is_users = owner_of_class(value) in self.owners
            return [*self._named(vars(value), names), *value.__bases__] if is_users else ()
        if kind is SimpleNamespace or owner_of_class(kind) in (*self.owners, "scipy"):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            held = (
                self._watch(id(value), lambda: [getattr(value, name, None) for name in slots])
                if slots
                else ()
            )
            # SciPy's distributions keep notes in themselves, but only a sparse matrix has data that may change.
            is_walked = owner_of_class(kind) != "scipy" or kind.__module__.startswith("scipy.sparse")
            return [*held, kind, getattr(value, "__dict__", None)] if is_walked else ()
        return ()

    def _named(self, scope: Any, names: Iterable[str]) -> tuple[Any, ...]:
        names = (*names,)
        self._holders += [(scope, names)] if isinstance(scope, dict) else []
        return self._watch((id(scope), names), lambda: map(scope.get, names)) if names else ()

    def _of_function(self, function: FunctionType) -> list[Any]:
        cells = [cell for cell in function.__closure__ or () if cell != CellType()]
        self._holders += [(cell, None) for cell in cells]
        parts = [*self._watch(id(function), lambda: [cell.cell_contents for cell in cells])] if cells else []
        if owner_of_file(function.__code__.co_filename) not in self.owners:
            return [x for x in parts if isinstance(x, FunctionType)]  # it may be a decorator's wrapper
        names = sorted({name for code in codes_in(function.__code__) for name in code.co_names})
        parts += [function.__defaults__, function.__kwdefaults__, vars(function) or None]
        parts += self._named(function.__globals__, names)
        modules = [x for x in (*parts, *map(sys.modules.get, names)) if isinstance(x, ModuleType)]
        for module in modules:  # it grows, as `package.settings.gain` is followed
            if owner_of_file(vars(module).get("__file__") or "<frozen>") in self.owners:
                parts += (found := self._named(vars(module), names))
                modules += [x for x in found if isinstance(x, ModuleType) and x not in modules]
        return parts


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _same(now: Any, kept: Any) -> bool:
    if now is kept or type(now) is not type(kept):
        return now is kept
    is_value = type(now) in _PLAIN or isinstance(now, np.generic | np.dtype)
    if type(now) is tuple:
        return len(now) == len(kept) and all(map(_same, now, kept))
    return is_value and bool(now == kept)
