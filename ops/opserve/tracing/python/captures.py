"""What a function reads besides its arguments: globals, closures, and all that those hold.

A trace has frozen these, so they are compared at each call. A large array is left out, and read live.
"""

import array
import functools
import gc
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opserve.base.arrays import Array
from opserve.operators.function import FunctionOperator
from opserve.tracing.owners import NEVER_FOLLOWED, OWN, USER, owner_of_class, owner_of_file
from opserve.tracing.stand_in import StandIn

_LARGE = 1 << 14  # bytes
_MOST_VALUES = 20_000
_BYTES_PER_VALUE = 64  # which take as long to compare
_SAMPLED = 64  # elements
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_CACHED = type(functools.cache(int))
_OF_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")

promised: WeakValueDictionary[int, Array] = WeakValueDictionary()  # by `opserve.constant`, not to change


def is_live(array: Array) -> bool:
    return array.nbytes > _LARGE and id(array) not in promised


class Captures:
    def __init__(self, *functions: Any) -> None:
        self.found: dict[int, Any] = {}
        self._functions, self._count = functions, 0
        self._checks: dict[Any, tuple[Callable[[], Iterable[Any]], tuple[Any, ...]]] = {}
        self._scopes: list[tuple[dict[str, Any], list[str]]] = []  # with the names that are read in each
        self._names: set[str] = set()  # all that the code uses, since a module may be handed about
        self._modules: dict[ModuleType, set[str]] = {}  # with the names that have been looked up
        codes = (x.__code__ for x in functions if isinstance(x, FunctionType))
        self.owners = {USER, *(owner_of_file(code.co_filename) for code in codes)}.difference(NEVER_FOLLOWED)
        self.include(*functions)

    @property
    def is_complete(self) -> bool:
        return max(self._count, len(self.found)) <= _MOST_VALUES

    def hold(self) -> bool:
        """Whether all is as it was."""
        for read, kept in [*self._checks.values()]:
            now = tuple(read())
            if len(now) != len(kept) or not (all(map(operator.is_, now, kept)) or all(map(_same, now, kept))):
                return False
        return True

    def include(self, *values: Any) -> None:
        pending = [*values]
        while (pending := pending or self._of_modules()) and len(self.found) <= _MOST_VALUES:
            if type(value := pending.pop()) not in _PLAIN and id(value) not in self.found:
                self.found[id(value)] = value
                pending += self._parts(value)

    def read_live(self, array: Array) -> None:
        self._checks[id(array)] = (lambda: (array.shape, array.dtype)), (array.shape, array.dtype)

    def replace(self, convert: Callable[[Any], Any]) -> None:
        """Convert what a run may have stored in them, or in objects that it has added to them."""
        if self.is_complete and self.hold():
            return
        places = [(operator.setitem, x, key, x[key]) for x, keys in self._scopes for key in x.keys() & keys]
        for holder in Captures(*self._functions).found.values():
            places += [(store, holder, key, old) for store, key, old in self._places_in(holder)]
        for store, holder, key, old in places:
            if (new := convert(old)) is not old:
                store(holder, key, new)

    def _places_in(self, holder: Any) -> list[tuple[Any, Any, Any]]:
        """For each value that it holds: how to store another, under which key, and the value."""
        kind = type(holder)
        if issubclass(kind, dict | list | deque):
            return [
                (operator.setitem, *x)
                for x in (holder.items() if issubclass(kind, dict) else enumerate(holder))
            ]
        if issubclass(kind, type):
            return [(setattr, *x) for x in vars(holder).items() if owner_of_class(holder) in self.owners]
        if kind is CellType:
            return [(setattr, "cell_contents", x) for x in gc.get_referents(holder)]
        bases = kind.__mro__ if owner_of_class(kind) in self.owners else ()
        slots = (name for base in bases for name, x in vars(base).items() if type(x) is MemberDescriptorType)
        return [(object.__setattr__, name, getattr(holder, name, None)) for name in slots]

    def _watch(self, key: Any, read: Callable[[], Iterable[Any]], count: int = 0) -> tuple[Any, ...]:
        """What `read` gives now. A `count` of its values spares reading far too many."""
        kept = tuple(read()) if count <= _MOST_VALUES else ()
        self._checks[key] = read, kept
        self._count += count or len(kept)
        return kept

    def _parts(self, value: Any) -> Iterable[Any]:
        kind, key = type(value), id(value)
        if kind is FunctionType:
            return self._of_function(value)
        if issubclass(kind, ModuleType):
            owner = owner_of_file(vars(value).get("__file__") or "")
            if owner not in NEVER_FOLLOWED and value.__name__ not in sys.stdlib_module_names:
                self._modules[value] = set()
            return ()
        if issubclass(kind, type):
            if owner_of_class(value) not in self.owners:
                return ()
            self._watch(key, vars(value).values)
            own = (x for name, x in vars(value).items() if callable(x) or not name.startswith(("__", "_abc")))
            return [*own, *value.__bases__]
        if issubclass(kind, FunctionOperator):
            return [value.function] if value.generation else []
        if kind is _CACHED:  # its cache only repeats what this gives
            return [value.__wrapped__]
        if _is_opaque(kind):
            return ()
        parts = [kind, *self._contents(value)]
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            parts += self._watch((key, "attributes"), lambda: [value.__dict__])
        return parts

    def _contents(self, value: Any) -> Iterable[Any]:
        kind, key = type(value), id(value)
        if issubclass(kind, np.ndarray):
            return self._of_array(value)
        if issubclass(kind, bytearray | array.array):
            return self._watch(key, lambda: [bytes(value)], len(value) // _BYTES_PER_VALUE)
        if issubclass(kind, dict):
            return self._watch(key, lambda: (*value, *value.values()), len(value))
        if issubclass(kind, list | deque | set):
            return self._watch(key, lambda: value, len(value))
        if issubclass(kind, tuple | frozenset):
            return value  # type: ignore[no-any-return]
        getattr(value, "__dict__", None)  # Python makes it at its first use, which would look like a change
        # The garbage collector knows what anything else holds: slots, a cell's value, a method's object.
        return self._watch(key, functools.partial(gc.get_referents, value))

    def _of_array(self, value: Array) -> Iterable[Any]:
        # Code that isn't followed may read one that is live. A sample notices what changes most of it.
        step = value.size // _SAMPLED if value.nbytes > _LARGE and StandIn.can_draft(value) else 1
        plain = np.asarray(value)
        contents: Any = plain.tobytes if step == 1 else lambda: plain.flat[::step].tobytes()
        count = value.nbytes // step // _BYTES_PER_VALUE * (value.nbytes > _LARGE)
        self._watch(id(value), lambda: (value.shape, value.dtype, contents()), count)
        return plain.flat if value.dtype == object else ()

    def _named(self, scope: dict[str, Any], names: list[str]) -> tuple[Any, ...]:
        self._scopes.append((scope, names))
        return self._watch((id(scope), *names), lambda: map(scope.get, names)) if names else ()

    def _of_modules(self) -> list[Any]:
        parts: list[Any] = []
        for module, done in self._modules.items():
            parts += self._named(vars(module), sorted(self._names - done))
            done |= self._names
        return parts

    def _of_function(self, function: FunctionType) -> list[Any]:
        cells = function.__closure__ or ()
        if owner_of_file(function.__code__.co_filename) not in self.owners:  # it may be a decorator's wrapper
            return [x for x in gc.get_referents(*cells) if type(x) is FunctionType]
        codes = [*codes_in(function.__code__)]
        names = sorted({name for code in codes for name in code.co_names})
        texts = (x for code in codes for x in code.co_consts if type(x) is str and x.isidentifier())
        self._names.update(names, texts if "getattr" in names else ())
        _, *own = self._watch(id(function), functools.partial(_OF_FUNCTION, function))
        imported = (os.environ if name == "environ" else sys.modules.get(name) for name in names)
        return [*own, *cells, *self._named(function.__globals__, names), *imported]


def _is_opaque(kind: type) -> bool:
    """Whether its objects keep notes in themselves that no result depends on, or are used up by reading."""
    owner, module = owner_of_class(kind), str(kind.__module__)
    if owner == "scipy":
        return not module.startswith("scipy.sparse")
    return owner == OWN or module.startswith("logging") or (owner != USER and hasattr(kind, "__next__"))


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def _same(now: Any, kept: Any) -> bool:
    if now is kept or type(now) is not type(kept):
        return now is kept
    if type(now) is tuple:
        return len(now) == len(kept) and all(map(_same, now, kept))
    if isinstance(now, float | complex | np.inexact):  # -0.0 equals 0.0, and NaN doesn't equal itself
        return repr(now) == repr(kept)
    return (type(now) in _PLAIN or isinstance(now, np.generic | np.dtype)) and bool(now == kept)
