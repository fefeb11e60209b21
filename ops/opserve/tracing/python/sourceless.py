"""A function whose source isn't to be found, as a copy whose globals and closure lead to the hooks.

That reaches what it calls by name. Methods, and the attributes of objects, aren't followed.
"""

import builtins
from functools import cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np


class Proxy:
    """Of a module, or of something to call."""

    def __init__(self, target: Any, hooks: Any) -> None:
        self.proxied, self._hooks = target, hooks

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._hooks.seen(self._hooks.call(self.proxied)(*arguments, **options))

    def __getattr__(self, name: str) -> Any:
        return _substitute(self._hooks.attribute(self.proxied, name), self._hooks)


@cache
def _conversion(kind: type, hooks: Any) -> type:
    """For `float` or `type`, which are called, but are classes too."""

    class Conversion(type):
        def __call__(cls, *arguments: Any) -> Any:
            return _substitute(hooks.call(kind)(*arguments), hooks)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, kind)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is kind

        __hash__ = type.__hash__

    return Conversion(kind.__name__, (), {"dtype": np.dtype(kind)})


def _substitute(value: Any, hooks: Any) -> Any:
    if value is float or value is complex or value is type:
        return _conversion(value, hooks)
    if isinstance(value, ModuleType) or (callable(value) and not isinstance(value, type)):
        return value if value in (super, locals, vars, eval) else Proxy(value, hooks)
    return hooks.seen(value)


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], hooks: Any) -> None:
        importing = {"__import__": lambda *arguments: Proxy(__import__(*arguments), hooks)}
        super().__init__(__builtins__=vars(builtins) | importing, __name__=original.get("__name__"))
        self._original, self._hooks = original, hooks

    def __missing__(self, name: str) -> Any:
        return _substitute((self._original if name in self._original else vars(builtins))[name], self._hooks)


def with_substitutes(function: FunctionType, hooks: Any) -> FunctionType:
    if isinstance(function.__globals__, _Globals):  # it was defined inside such a copy
        return function
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(
        cell
        if name == "__class__" or cell == CellType()
        else CellType(_substitute(cell.cell_contents, hooks))
        for name, cell in cells
    )
    scope = _Globals(function.__globals__, hooks)
    twin = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
