"""`mx.nd`: ways to make arrays, and every built-in operator under its name."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve.mxnet.array import NDArray, arithmetic, invoke
from opserve.operators.registry import registry

__all__ = [
    "NDArray", "add", "array", "concatenate", "contrib", "divide", "empty", "equal", "full", "greater",
    "greater_equal", "lesser", "lesser_equal", "linalg", "logical_and", "logical_or", "maximum", "minimum",
    "modulo", "multiply", "not_equal", "ones", "power", "random", "subtract", "waitall", "zeros",
]  # fmt: skip

add = arithmetic(np.add)
subtract = arithmetic(np.subtract)
multiply = arithmetic(np.multiply)
divide = arithmetic(np.divide)
modulo = arithmetic(np.mod)
power = arithmetic(np.power)
maximum = arithmetic(np.maximum)
minimum = arithmetic(np.minimum)
equal = arithmetic(np.equal)
not_equal = arithmetic(np.not_equal)
greater = arithmetic(np.greater)
greater_equal = arithmetic(np.greater_equal)
lesser = arithmetic(np.less)
lesser_equal = arithmetic(np.less_equal)
logical_and = arithmetic(np.logical_and)
logical_or = arithmetic(np.logical_or)


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    """A copy; float32 unless `dtype` or an NDArray says otherwise."""
    usual = source_array.dtype if isinstance(source_array, NDArray) else "float32"
    return NDArray(np.array(source_array, dtype or usual))


def full(shape: Any, val: float, ctx: Any = None, dtype: Any = None) -> NDArray:
    return NDArray(np.full(shape, val, dtype or "float32"))


def zeros(shape: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    return full(shape, 0, ctx, dtype)


def ones(shape: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    return full(shape, 1, ctx, dtype)


empty = zeros


def concatenate(arrays: Sequence[NDArray], axis: int = 0) -> Any:
    return invoke("Concat", *arrays, dim=axis)


def waitall() -> None:
    pass


class _Family:
    """The operators whose names start with one of the prefixes."""

    def __init__(self, *prefixes: str) -> None:
        self._prefixes = prefixes

    def __getattr__(self, name: str) -> Any:
        for prefix in self._prefixes:
            if prefix + name in registry.builtins:
                return partial(invoke, prefix + name)
        raise AttributeError(f"opserve.mxnet has no operator {self._prefixes[0] + name!r}")


contrib, linalg, random = _Family("_contrib_"), _Family("_linalg_"), _Family("_random_")
__getattr__ = _Family("", "_").__getattr__
