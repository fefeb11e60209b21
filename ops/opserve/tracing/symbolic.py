"""NumPy for code whose sizes may be names.

`np.arange(n)` and `len(x)` need an integer, and NumPy dispatches neither. Our own composites import `numpy`
from here.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as real_numpy

from opserve.tracing.dispatch import record_ufunc
from opserve.tracing.stand_in import FUNCTIONS, is_traced


class _Function:
    def __init__(self, function: Any, traced: Callable[..., Any]) -> None:
        self._function, self._traced = function, traced

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        chosen = self._traced if is_traced([*arguments, *options.values()]) else self._function
        return chosen(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


class _Module:
    def __init__(self, module: types.ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = member = _counterpart(getattr(self._module, name))
        return member


def _counterpart(thing: Any) -> Any:
    if isinstance(thing, types.ModuleType):
        return _Module(thing) if thing.__name__.partition(".")[0] == "numpy" else thing
    if isinstance(thing, real_numpy.ufunc):
        return _Function(thing, functools.partial(record_ufunc, thing, "__call__"))
    if callable(thing) and str(getattr(thing, "__module__", "")).startswith("numpy"):
        traced = None if isinstance(thing, type) else FUNCTIONS.get(thing)  # a class is a dtype too
        return thing if traced is None else _Function(thing, traced)
    return thing


numpy: Any = _Module(real_numpy)
