"""`NDArray`: a NumPy array with MXNet's manners, whose functions are the built-in operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opserve.arrays import Array
from opserve.errors import OpserveError
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.operators.resources import MAX_SEED


@dataclass(frozen=True)
class Context:
    """Names a device, to no effect: these arrays are always on the host."""

    device_type: str = "cpu"
    device_id: int = 0

    def __enter__(self) -> Context:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def cpu(device_id: int = 0) -> Context:
    return Context("cpu", device_id)


def gpu(device_id: int = 0) -> Context:
    return Context("gpu", device_id)


def current_context() -> Context:
    return Context()


def invoke(
    op: str, *arguments: Any, out: NDArray | None = None, name: str | None = None, **kwargs: Any
) -> Any:
    """Call a built-in as `mx.nd` does: arrays, then kwargs by position or by name."""
    operator = registry.builtins[op]
    arrays = [x for x in arguments if isinstance(x, NDArray)]
    rest = [x for x in arguments if not isinstance(x, NDArray)]
    named = {key: kwargs.pop(key) for key, value in list(kwargs.items()) if isinstance(value, NDArray)}
    given = dict(zip((kwarg.name for kwarg in operator.list_kwargs() or ()), rest, strict=False)) | kwargs
    try:
        stated = {key: value for key, value in given.items() if value is not None}
        call = Call(operator, stated, input_count=len(arrays) + len(named))
        arrays += [named.pop(role) for role in call.inputs[len(arrays) :] if role in named]
        if named:
            raise TypeError(f"{op} has no input {min(named)!r}")
        # From NumPy's global stream, which is seeded for each call of a custom operator.
        seed = int(np.random.randint(MAX_SEED, dtype="int64")) if call.is_random else None  # noqa: NPY002
        results = [NDArray(x.copy()) for x in call.forward([x._array for x in arrays], seed).outputs]
    except OpserveError as error:
        raise ValueError(str(error)) from error  # the plugin's mistake, not its caller's
    if out is not None:
        out[:] = results[0]
        return out
    return results[0] if len(results) == 1 else results


def _raw(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_raw, value))
    return value._array if isinstance(value, NDArray) else value


def _index(key: Any) -> Any:
    """Arrays of any dtype may be indices. It ends in `...`, so that even one element is a view."""
    parts = _raw(key if isinstance(key, tuple) else (key,))
    parts += () if any(part is ... for part in parts) else (...,)
    return tuple(x.astype("int64") if isinstance(x, np.ndarray) and x.dtype.kind == "f" else x for x in parts)


def arithmetic(function: np.ufunc, swap: bool = False) -> Callable[[Any, Any], Any]:
    """A function of arrays or numbers whose result, even of a comparison, has the array's dtype."""

    def method(left: Any, right: Any) -> Any:
        dtype = next((x._array.dtype for x in (left, right) if isinstance(x, NDArray)), None)
        with np.errstate(all="ignore"):
            result = function(*_raw((right, left) if swap else (left, right)))
        return result if dtype is None else NDArray(result.astype(dtype, copy=False))

    return method


def _in_place(function: np.ufunc) -> Callable[[NDArray, Any], NDArray]:
    def method(self: NDArray, other: Any) -> NDArray:
        self[:] = arithmetic(function)(self, other)
        return self

    return method


class NDArray:
    __array_priority__ = 1000
    __hash__ = object.__hash__
    context = ctx = Context()
    stype = "default"

    def __init__(self, array: Array) -> None:
        self._array = array if array.ndim else array.reshape(1)  # MXNet has no 0-d arrays

    shape = property(lambda self: self._array.shape)
    size = property(lambda self: self._array.size)
    ndim = property(lambda self: self._array.ndim)
    dtype = property(lambda self: self._array.dtype.type)
    T = property(lambda self: NDArray(self._array.T.copy()))

    def asnumpy(self) -> Array:
        return self._array.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype)

    def asscalar(self) -> Any:
        return self._array.reshape(())[()]

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        return NDArray(self._array.astype(dtype, copy=copy))

    def copy(self) -> NDArray:
        return NDArray(self._array.copy())

    def copyto(self, other: NDArray | Context) -> NDArray:
        if isinstance(other, Context):
            return self.copy()
        other[:] = self
        return other

    def as_in_context(self, context: Context) -> NDArray:
        return self

    def detach(self) -> NDArray:
        return self

    def wait_to_read(self) -> None:
        pass

    def reshape(self, *dims: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view, under Reshape's special sizes."""
        wanted = shape or (dims[0] if len(dims) == 1 else dims)
        call = Call(registry.builtins["Reshape"], {"shape": wanted, "reverse": reverse})
        return NDArray(self._array.reshape(call.expect([self._array])[0].shape))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in registry.builtins:
            raise AttributeError(f"opserve.mxnet's NDArray has no {name!r}")
        return partial(invoke, name, self)

    def __getitem__(self, key: Any) -> NDArray:
        return NDArray(self._array[_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._array[_index(key)] = _raw(value)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._array)

    def __neg__(self) -> NDArray:
        return NDArray(-self._array)

    def __abs__(self) -> NDArray:
        return NDArray(abs(self._array))

    def __repr__(self) -> str:
        return f"{self._array}\n<NDArray {'x'.join(map(str, self.shape))}>"


_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "mod": np.mod,
    "pow": np.power,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
for _name, _function in (_ARITHMETIC | _COMPARISONS).items():
    setattr(NDArray, f"__{_name}__", arithmetic(_function))
    if _name in _ARITHMETIC:
        setattr(NDArray, f"__r{_name}__", arithmetic(_function, swap=True))
        setattr(NDArray, f"__i{_name}__", _in_place(_function))
