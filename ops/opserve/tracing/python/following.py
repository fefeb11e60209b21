"""What rewritten code does at each name, call and operator, while a trace follows it."""

import functools
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from functools import partial
from traceback import FrameSummary
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import ShapeMismatch
from opserve.operators.differences import is_floating
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Step, Symbol
from opserve.program.routines import Live
from opserve.tracing.functions.conversions import Joiner
from opserve.tracing.owners import (
    NEVER_FOLLOWED,
    OWN,
    STANDARD,
    USER,
    module_of,
    owner_of_class,
    owner_of_file,
    users_line,
)
from opserve.tracing.python import (
    effects,
    slicing,  # noqa: F401 (it registers itself)
)
from opserve.tracing.python.captures import Captures, is_live
from opserve.tracing.python.libraries import (
    LibraryCall,
    converted,
    implementation,
    is_plain,
    leaves,
    undrafted,
)
from opserve.tracing.python.numbers import BUILTINS
from opserve.tracing.python.placeholders import Unsure
from opserve.tracing.python.rewriting import is_rewritten, rewritten
from opserve.tracing.python.sourceless import Proxy, with_substitutes
from opserve.tracing.stand_in import METHODS, StandIn, is_stand_in
from opserve.tracing.trace import Trace, following, refuse

_ORDINARY = frozenset(
    {bool, int, float, complex, StandIn, np.float64, np.float32, np.int64, list, tuple, str}
)
_CALLING = (map, filter, sorted, partial, functools.reduce, itertools.accumulate, itertools.starmap)
_COMPARING = ("np::less", "np::less_equal", "np::greater", "np::greater_equal", "np::sign")
_GLOBAL_GENERATOR = np.random.rand.__self__  # type: ignore[attr-defined]
_TELLING = ("logging", "warnings")  # like `print`, they only show what they get


class Following:
    """One trace of a user's code. Without `captures`, the trace is meant to freeze whatever the code sees."""

    def __init__(self, trace: Trace, captures: Captures | None, reads_live: bool = False) -> None:
        self._trace, self._captures, self._reads_live = trace, captures, reads_live
        self._captured = captures.found if captures else {}
        self._arrays: dict[int, tuple[Array, StandIn]] = {}  # those that were there before the code met them
        self._seeded: dict[int, Any] = {}  # generators that give the same draws in every run
        self.draws: FrameSummary | None = None  # where it has used another
        self.is_strict = False  # whether np.errstate may raise
        self.escapes: dict[Symbol, tuple[FrameSummary | None, str]] = {}  # where each left, and for what
        self.comparisons: dict[Step, FrameSummary | None] = {}
        self.control: Any = None  # the hooks for loops and branches on values, if it may have those
        self.searching: list[Step] = []  # comparisons with the floating state of such a loop
        self.spelled: dict[
            Step | None, list[Step]
        ] = {}  # for each such step, how its values depend on others
        self.texts: list[StandIn] = []  # that have been written as text
        trace.user = self

    def seen(self, value: Any) -> Any:
        """Every array is a stand-in, since a traced value may yet be written into it."""
        if type(value) is Unsure:
            value.refuse()
        if StandIn.can_draft(value):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._stand_in_for(value)
            return self._arrays[id(value)][1]
        if id(value) in self._captured and effects.changes_when_read(value):
            self._effect(f"reading a captured {type(value).__name__}, which changes it,")
        return Joiner(value) if value is np.r_ or value is np.c_ else value

    def met(self, value: Any) -> StandIn | None:
        """The stand-in of an array that has reached a traced step by a way that isn't followed."""
        is_met = id(value) in self._arrays or id(value) in self._captured
        return self.seen(value) if is_met and StandIn.can_draft(value) else None

    def _stand_in_for(self, array: Array) -> StandIn:
        stand_in = self._drafted(array)
        if self.control and self.control.regions:  # it is older than they are, and they can't undo a draft
            stand_in.born = -1
            stand_in.end_draft()
        return stand_in

    def _drafted(self, array: Array) -> StandIn:
        if self._trace.on_values or not (self._captures and id(array) in self._captured):
            return StandIn.of_array(array)
        if self._reads_live and is_live(array):
            self._captures.read_live(array)
            return StandIn(self._trace.add(live := Live(array), [], live.specs)[0], array.flags.c_contiguous)
        return StandIn.of_array(array.copy("K"))

    def is_captured(self, value: Any) -> bool:
        return id(value) in self._captured

    def finish(self) -> None:
        """What it has written into captured arrays is an effect. On values, that is carried out."""
        for array, stand_in in self._arrays.values():
            if self._trace.on_values:
                if stand_in.draft is None and _has_changed(array, stand_in):
                    if any(x is not array and np.shares_memory(x, array) for x, _ in self._arrays.values()):
                        refuse(
                            "a write into one of two captured views of an array", "capture only their base"
                        )
                    array[...] = stand_in.plain()
            elif id(array) in self._captured and _has_changed(array, stand_in):
                self._effect("a write into a captured array")
        if self._captures and self._trace.on_values:
            self._captures.replace(lambda x: converted(x, lambda y: y.plain() if is_stand_in(y) else y))

    def left(self, value: Any, what: str) -> Any:
        """The value for code that can't be followed. Its gradient is lost there."""
        if not is_stand_in(value):
            return value
        if value.known is None:
            if not self._trace.on_values:
                refuse(what, "it isn't among the functions that the manual lists")
            self.escapes.setdefault(value.symbol, (users_line(), what))
        return value.plain()

    def _effect(self, what: str) -> None:
        if self._captures and not self._trace.on_values:
            refuse(what, "it would happen only once")

    def _refuse_repeating(self, what: str) -> None:
        if self.control and self.control.regions:
            refuse(f"{what} in a loop or a branch on values", "it would be used only once")

    def include(self, function: Any) -> None:
        """A traced operator that is found by its name has captures too."""
        if self._captures:
            self._captures.include(function)

    def note(self, step: Step) -> None:
        """A step is about to be recorded, whose results aren't known."""
        if step.op in _COMPARING and any(map(is_floating, step.reads)):
            self.comparisons[step] = users_line()
        if self.is_strict and isinstance(step.call.own, Elementwise):  # our own steps never raise for a NaN
            step.call.own.forward(step.call.env, [x.contents for x in step.reads], [])

    def is_unseeded(self, has_drawn: bool) -> bool:
        """Whether a change in the global generators means draws that the code hasn't seeded."""
        return has_drawn and id(_GLOBAL_GENERATOR) not in self._seeded

    def trust(self, generator: Any) -> Any:
        return self._seeded.setdefault(id(generator), generator)

    def changing(self, target: Any) -> Any:
        if id(target) in self._captured:
            self._effect("a change to a captured object")
        if isinstance(target, Iterator):
            self._refuse_repeating("an iterator")
        return target

    def added_to(self, target: Any, value: Any) -> Any:
        if isinstance(target, list | dict | set | deque):
            self.changing(target)
        return value

    def told_apart(self, value: Any) -> Any:
        """`is True` and `case float()` would see the stand-in itself."""
        is_number = is_stand_in(value) and value.is_scalar
        return value.value("a `match` or an `is` on a traced number") if is_number else value

    def attribute(self, holder: Any, name: str) -> Any:
        if is_stand_in(holder):
            return partial(self.method, name, holder) if name in METHODS else getattr(holder, name)
        found = getattr(type(holder), name, None)
        is_followed = type(found) is property and type(found.fget) is FunctionType
        return self.seen(self.call(found.fget)(holder) if is_followed else getattr(holder, name))  # type: ignore[union-attr]

    def method(self, name: str, /, *arguments: Any, **options: Any) -> Any:
        def real(array: Any, /, *rest: Any, **options: Any) -> Any:
            return getattr(array, name)(*rest, **options)

        return LibraryCall(real, METHODS.get(name), f".{name}", arguments, options).result()

    def on_drafts(self, real: Any, traced: Any, *arguments: Any, **options: Any) -> Any:
        """For an operator or a subscript. NotImplemented, unless NumPy itself can do it."""
        if not is_plain((arguments, options)) or not any(map(is_stand_in, leaves((arguments, options)))):
            return NotImplemented
        return LibraryCall(real, traced, "a subscript", arguments, options).result()

    undrafted = staticmethod(lambda value: converted(value, undrafted))

    def binary(self, name: str, lhs: Any, rhs: Any) -> Any:
        if type(lhs) not in _ORDINARY or type(rhs) not in _ORDINARY:
            for holder, method, other in (lhs, f"__{name}__", rhs), (rhs, f"__r{name}__", lhs):
                is_followed = owner_of_class(type(holder)) not in (OWN, STANDARD, "numpy")
                if is_followed and hasattr(holder, method):
                    if (result := self.call(getattr(holder, method))(other)) is not NotImplemented:
                        return self.seen(result)
                elif not is_stand_in(holder):
                    break
        return self.seen(getattr(operator, name)(lhs, rhs))

    @contextmanager
    def trying(self) -> Iterator[None]:
        """A compiled step raises too late for an `except`."""
        trace, count = self._trace, self._trace.unknown_count
        try:
            yield
        except ShapeMismatch:
            count = -1  # NumPy's own error has another class
            raise
        finally:
            if self._captures and not trace.on_values and trace.unknown_count > count:
                refuse("`try` around work on traced values", "what it catches depends on them")

    def counted(self, items: Any) -> Iterable[Any]:
        """A loop that would be too long to unroll is given up once that can be told."""
        if self._trace.on_values or not isinstance(items, Sized):
            return items  # type: ignore[no-any-return]
        return self._counted(items, len(items))

    def _counted(self, items: Any, count: int) -> Iterator[Any]:
        trace, before = self._trace, 0
        for number, item in enumerate(items):
            if number in (2, 10):  # the first may do more than the rest
                before = before or trace.unknown_count
                trace.check_length((trace.unknown_count - before) * (count - number) // 8)
            yield item

    def call(self, function: Any) -> Any:
        """What to call in its place."""
        function = function.proxied if type(function) is Proxy else function
        kind = type(function)
        if kind is FunctionType and self._is_users(owner_of_file(function.__code__.co_filename)):
            return self._followed(function)
        if kind is MethodType and (inner := function.__func__) and type(inner) is FunctionType:
            if self._is_users(owner_of_file(inner.__code__.co_filename)):
                return MethodType(self._followed(inner), function.__self__)
        if kind is partial:
            return partial(self.call(function.func), *function.args, **function.keywords)
        if isinstance(function, type) and self._is_users(owner_of_class(function)):
            return partial(self._construct, function) if kind.__call__ is type.__call__ else function
        if kind not in (FunctionType, MethodType) and self._is_users(owner_of_class(kind)):
            return self.call(function.__call__) if callable(function) else function
        return self._of_library(function)

    def _is_users(self, owner: str) -> bool:
        return owner == USER or bool(self._captures and owner in self._captures.owners)

    def _followed(self, function: FunctionType) -> Any:
        if is_rewritten(function):
            return function
        if assigns := effects.assigns_outside(function.__code__):
            self._effect(f"{function.__name__}, which assigns to a name outside itself,")
        if twin := rewritten(function, HOOKS, lowers=bool(self.control)):
            return twin
        if self._captures and not self._trace.on_values and effects.may_tell_apart(function.__code__):
            refuse(f"a `try` or a `type` in {function.__name__}", "its source isn't to be found")
        return function if assigns else with_substitutes(function, HOOKS)

    def _construct(self, cls: Any, /, *arguments: Any, **options: Any) -> Any:
        if type(cls.__init__) is not FunctionType or cls.__new__ is not object.__new__:
            return cls(*arguments, **options)
        instance = object.__new__(cls)
        self.call(cls.__init__)(instance, *arguments, **options)
        return instance

    def _of_library(self, function: Any) -> Any:
        module, holder = module_of(function), getattr(function, "__self__", None)
        package, is_hashable = module.partition(".")[0].lstrip("_"), type(function).__hash__ is not None
        if package == OWN or not callable(function):
            return function
        if function is float and self._trace.on_values:
            return self._float_after_texts
        if is_hashable and function in BUILTINS:
            return BUILTINS[function]
        if is_hashable and function in _CALLING:
            return lambda *x, **y: function(
                *map(self._if_callable, x), **{k: self._if_callable(v) for k, v in y.items()}
            )
        prefix = ".".join(module.split(".")[:2]) if package == "scipy" else package.replace("numpy", "np")
        name = f"{prefix}.{getattr(function, '__name__', type(function).__name__)}"
        name = (
            function.__name__ if isinstance(function, np.ufunc) and module == "numpy" else name
        )  # or SciPy's
        is_standard = package in sys.stdlib_module_names and package != "random"
        if effects.is_impure(function, package) or (is_standard and package not in effects.PURE_MODULES):
            self._effect(name.removeprefix("builtins."))
        elif id(holder) in self._captured and holder is not None and effects.changes_its_owner(function):
            self._effect("a change to a captured object")
        elif is_standard and effects.changes_its_first_argument(function):
            return lambda first, *x, **y: function(self.changing(first), *x, **y)
        self.is_strict |= package in ("warnings", "py_warnings")  # a filter may make errors of NumPy's
        if function is print or package in _TELLING or module.startswith("numpy.testing"):
            return lambda *x, **y: function(*converted(x, _shown), **y)
        if is_standard and package not in ("math", "cmath"):  # it only moves stand-ins about, or asks them
            return function
        return partial(self._call_library, function, module, name)

    def _float_after_texts(self, value: Any = 0.0) -> Any:
        while type(value) is str and self.texts:
            self.left(self.texts.pop(), "text")
        return BUILTINS[float](value)

    def _if_callable(self, value: Any) -> Any:
        return self.call(value) if callable(value) else value

    def _call_library(self, function: Any, module: str, name: str, /, *arguments: Any, **options: Any) -> Any:
        if self.control:
            arguments, options = self.control.as_arrays((arguments, options))
        holder, given = getattr(function, "__self__", None), [*leaves((arguments, options))]
        if any(isinstance(x, effects.GENERATORS) for x in (holder, *given)):
            self._refuse_repeating("a seeded generator")
        self._note_draws(function, holder, given)
        if function is np.errstate and {"raise", "call"} & {*options.values()}:
            self._effect("np.errstate that raises")
            self.is_strict = True
        traced = implementation(function, module)
        is_needed = any(is_stand_in(x) and x.known is None for x in given)
        if traced is None and is_needed:
            traced = self._source_of(function)
        is_method = holder is not None and not isinstance(holder, (type(np), np.ufunc, *effects.GENERATORS))
        result = LibraryCall(function, traced, name, arguments, options).result(may_keep=is_method)
        return self.trust(result) if effects.makes_a_generator(function) and self.draws is None else result

    def _source_of(self, function: Any) -> Any:
        """The Python of another package, or of NumPy, is followed where a traced value enters it."""
        inner = getattr(function, "_implementation", None) or getattr(function, "__func__", function)
        if type(inner) is not FunctionType:
            return None
        owner = owner_of_file(inner.__code__.co_filename)
        if owner in NEVER_FOLLOWED and owner != "numpy":
            return None
        twin = self._followed(inner)
        return MethodType(twin, function.__self__) if type(function) is MethodType else twin

    def _note_draws(self, function: Any, holder: Any, given: Sequence[Any]) -> None:
        is_seeding = getattr(function, "__name__", "") == "seed"
        has_seed = any(x is not None for x in given)
        used = [
            x for x in (holder, *given) if isinstance(x, effects.GENERATORS) and id(x) not in self._seeded
        ]
        if getattr(function, "__name__", "") == "rvs" and not any(id(x) in self._seeded for x in given):
            used.append(holder)  # a distribution of SciPy's holds its generator
        if is_seeding and has_seed and self._trace.on_values:
            self.trust(holder or _GLOBAL_GENERATOR)
        elif used or is_seeding or (effects.makes_a_generator(function) and not has_seed):
            if not self._trace.on_values:
                refuse("a draw from a generator of its own", "draw from a parameter `*, rng: opserve.Random`")
            self.draws = self.draws or users_line()


def _shown(value: Any) -> Any:
    return value.value("showing a traced value", is_flat=True) if is_stand_in(value) else value


def _has_changed(array: Array, stand_in: StandIn) -> bool:
    if stand_in.draft is not None:
        return bool(stand_in.draft.tobytes() != array.tobytes())
    source = stand_in.symbol.source
    if source and isinstance(source.call, Live):
        return source.call.array is not array
    return source is not None or bool(stand_in.plain().tobytes() != array.tobytes())


class _Hooks:
    """Rewritten code may outlive its trace, and then does just what its source says."""

    _IDLE: dict[str, Callable[..., Any]] = {  # noqa: RUF012
        "attribute": getattr,
        "binary": lambda name, lhs, rhs: getattr(operator, name)(lhs, rhs),
        "added_to": lambda target, value: value,
        "trying": nullcontext,
    }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        user = following()
        return (
            getattr(user, name, None)
            or getattr(user and user.control, name, None)
            or self._IDLE.get(name, lambda value: value)
        )


HOOKS = _Hooks()
