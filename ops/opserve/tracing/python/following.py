"""What rewritten code does at each name, call and operator, while a trace follows it."""

import copy
import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from opserve.expr.sizes import has_names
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
from opserve.tracing.python.libraries import (
    LibraryCall,
    converted,
    implementation,
    is_plain,
    leaves,
)
from opserve.tracing.python.numbers import BUILTINS, example
from opserve.tracing.python.rewriting import is_rewritten, rewritten
from opserve.tracing.python.sourceless import Proxy, with_substitutes
from opserve.tracing.python.watching import GLOBAL_GENERATOR, Watching, unknown_like
from opserve.tracing.stand_in import METHODS, StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import following, refuse

_ORDINARY = frozenset(
    {bool, int, float, complex, StandIn, np.float64, np.float32, np.int64, list, tuple, str}
)
_CALLING = (map, filter, sorted, partial, functools.reduce, itertools.accumulate, itertools.starmap)
_TELLING = ("logging", "warnings")  # like `print`, they only show what they get
_SHOWING = (".debug", ".info", ".warn", ".warning", ".error")


class Following(Watching):
    """It decides what is called in place of each function."""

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

    def binary(self, name: str, lhs: Any, rhs: Any) -> Any:
        if name == "pow" and {*map(type, map(example, (lhs, rhs)))} == {int} and has_names((lhs, rhs)):
            return math.prod([lhs] * rhs) if rhs >= 0 else lhs**rhs  # an expression's power is floating
        if type(lhs) not in _ORDINARY or type(rhs) not in _ORDINARY:
            for holder, method, other in (lhs, f"__{name}__", rhs), (rhs, f"__r{name}__", lhs):
                is_followed = owner_of_class(type(holder)) not in (OWN, STANDARD, "numpy")
                if is_followed and hasattr(holder, method):
                    if (result := self.call(getattr(holder, method))(other)) is not NotImplemented:
                        return self.seen(result)
                elif not is_stand_in(holder):
                    break
        return self.seen(getattr(operator, name)(lhs, rhs))

    def call(self, function: Any) -> Any:
        """What to call in its place."""
        function = function.proxied if type(function) is Proxy else function
        kind = type(function)
        if kind is FunctionType and self._is_users(owner_of_file(function.__code__.co_filename)):
            return self._followed(function)
        inner = function.__func__ if kind is MethodType else None
        if type(inner) is FunctionType and self._is_users(owner_of_file(inner.__code__.co_filename)):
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

    def stacked(self, function: Callable[..., Any], *columns: Any) -> Any:
        """Its results for the rows of these, from what is followed as a user's loop would be."""
        return as_stand_in(self._followed(_for_each)(function, *columns))  # type: ignore[arg-type]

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
        if isinstance(function, np.ufunc) and module == "numpy":  # as SciPy's say too
            name = function.__name__
        is_standard = package in sys.stdlib_module_names and package != "random"
        if self.only_shapes and (function is print or (package in _TELLING and name.endswith(_SHOWING))):
            return lambda *x, **y: None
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
        if self.only_shapes and is_plain(given):
            if effects.makes_a_generator(function):
                return function(*arguments, **options)
            if isinstance(holder, effects.GENERATORS):
                draw, given = getattr(copy.deepcopy(holder), function.__name__), self.undrafted(arguments)
                if (drawn := draw(*copy.deepcopy(given), **self.undrafted(options))) is None:
                    refuse("a change by a generator", "")
                return unknown_like(drawn)
        self._note_draws(function, holder, given)
        if function is np.errstate and {"raise", "call"} & {*options.values()} and not self.only_shapes:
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
            self.trust(holder or GLOBAL_GENERATOR)
        elif used or is_seeding or (effects.makes_a_generator(function) and not has_seed):
            if not self._trace.on_values:
                refuse("a draw from a generator of its own", "draw from a parameter `*, rng: opserve.Random`")
            self.draws = self.draws or users_line()


def _for_each(function: Callable[..., Any], *columns: Any) -> Any:
    return [function(*(x[at] for x in columns)) for at in range(len(columns[0]))]


def _shown(value: Any) -> Any:
    return value.value("showing a traced value", is_flat=True) if is_stand_in(value) else value


class _Hooks:
    """Rewritten code may outlive its trace, and then does just what its source says."""

    _IDLE: dict[str, Callable[..., Any]] = {  # noqa: RUF012
        "attribute": getattr,
        "binary": lambda name, lhs, rhs: getattr(operator, name)(lhs, rhs),
        "added_to": lambda target, value: value,
        "identical": operator.is_,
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
