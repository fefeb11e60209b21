"""From lists, numbers and arrays to arrays. NumPy dispatches none of these; only followed code gets here."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from opserve.base.arrays import DTYPES
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.views import with_rank
from opserve.tracing.stand_in import FUNCTIONS, as_stand_in, detached, is_stand_in, is_traced
from opserve.tracing.trace import refuse


@implements(np.array, view=True)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", ndmin: int = 0
) -> Tensor:
    result = as_stand_in(object)
    result = result if dtype is None else result.astype(dtype, copy=False)
    is_same = result is object and not object.is_scalar and (order != "C" or object.is_ordered)
    if copy is False and not is_same:
        refuse("copy=False where NumPy may need a copy", "leave it out")
    if copy or not is_same:
        result = detached(result, order == "C" or not is_stand_in(object) or result.is_ordered)
        result.is_scalar = False
    return with_rank(result, ndmin) if ndmin else result


@implements(np.asarray, np.asanyarray, view=True)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Tensor:
    return array(a, dtype, copy=copy, order=order)


implements(np.ascontiguousarray, view=True)(lambda a, dtype=None: with_rank(asarray(a, dtype, "C"), 1))


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: int = -1) -> Tensor:
    items = [*islice(iter, None if count < 0 else count)]
    if len(items) < count:
        raise ValueError(f"iterator too short: expected {count} items, got {len(items)}")
    return array(items, dtype)


def _scalar_type(dtype: Any) -> Callable[[Any], Tensor]:
    def convert(value: Any) -> Tensor:
        result = as_stand_in(value).astype(dtype)
        result.is_scalar = not result.ndim
        return result

    return convert


FUNCTIONS.update({dtype.type: _scalar_type(dtype) for dtype in DTYPES.values()})


class Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not is_traced(parts) or any(isinstance(x, str) for x in parts):
            return self._real[key]
        arrays = [np.r_[x] if isinstance(x, slice) else x for x in parts]
        dtype = np.result_type(*(x if np.isscalar(x) else as_stand_in(x).dtype for x in arrays))
        arrays = [with_rank(as_stand_in(x).astype(dtype), 1) for x in arrays]
        return np.concatenate(arrays) if self._real is np.r_ else np.column_stack(arrays)
