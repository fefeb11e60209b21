"""`NDArray`: a NumPy array with MXNet's manners, whose functions are the built-in operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile, zip_longest
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.mxnet.base import MXNetError, numeric_types
from opserve.mxnet.calls import call_builtin, positional_kwargs
from opserve.mxnet.context import Context
from opserve.mxnet.missing import refuse
from opserve.operators.call import Call
from opserve.operators.registry import registry

# Each function of two operands: its built-ins for two arrays, for a number on the right, and on the left.
_BINARY = {
    "add": ("broadcast_add", "_plus_scalar", "_plus_scalar"),
    "subtract": ("broadcast_sub", "_minus_scalar", "_rminus_scalar"),
    "multiply": ("broadcast_mul", "_mul_scalar", "_mul_scalar"),
    "divide": ("broadcast_div", "_div_scalar", "_rdiv_scalar"),
    "mod": ("broadcast_mod", "_mod_scalar", "_rmod_scalar"),
    "power": ("broadcast_power", "_power_scalar", "_rpower_scalar"),
    "maximum": ("broadcast_maximum", "_maximum_scalar", "_maximum_scalar"),
    "minimum": ("broadcast_minimum", "_minimum_scalar", "_minimum_scalar"),
    "equal": ("broadcast_equal", "_equal_scalar", "_equal_scalar"),
    "not_equal": ("broadcast_not_equal", "_not_equal_scalar", "_not_equal_scalar"),
    "greater": ("broadcast_greater", "_greater_scalar", "_lesser_scalar"),
    "greater_equal": ("broadcast_greater_equal", "_greater_equal_scalar", "_lesser_equal_scalar"),
    "less": ("broadcast_lesser", "_lesser_scalar", "_greater_scalar"),
    "less_equal": ("broadcast_lesser_equal", "_lesser_equal_scalar", "_greater_equal_scalar"),
    "logical_and": ("broadcast_logical_and", "_logical_and_scalar", "_logical_and_scalar"),
    "logical_or": ("broadcast_logical_or", "_logical_or_scalar", "_logical_or_scalar"),
    "logical_xor": ("broadcast_logical_xor", "_logical_xor_scalar", "_logical_xor_scalar"),
}


def invoke(op: str, /, *arguments: Any, out: Any = None, name: str | None = None, **kwargs: Any) -> Any:
    """Call a built-in as `mx.nd` does: arrays, then kwargs by position or by name."""
    leading = list(takewhile(lambda x: x is None or isinstance(x, NDArray), arguments))
    arrays = [x.host for x in leading if x is not None]
    named = {key: kwargs.pop(key).host for key, value in list(kwargs.items()) if isinstance(value, NDArray)}
    rest = [x for x in leading if x is None] + list(arguments[len(leading) :])
    kwargs = positional_kwargs(op, len(arrays), rest) | kwargs
    if registry.builtins[op].name in ("_random_uniform", "_random_normal"):  # these follow `out`
        kwargs["shape"] = kwargs.get("shape") or (1 if out is None else out.shape)
        kwargs["dtype"] = kwargs.get("dtype") or (None if out is None else out.dtype)
    return deliver(call_builtin(op, arrays, named, kwargs), out)


def deliver(results: Sequence[Array], out: Any = None) -> Any:
    """One result or a list of several, written to `out` if that is given."""
    if out is None:
        return NDArray(results[0]) if len(results) == 1 else [*map(NDArray, results)]
    for target, result in zip([out] if isinstance(out, NDArray) else out, results, strict=True):
        target[:] = result
    return out


def _raw(value: Any) -> Any:
    return value.host if isinstance(value, NDArray) else value


def _index_part(part: Any) -> Any:
    """Arrays and lists hold positions whatever their dtype: MXNet has no masks, and reads True as 1."""
    if isinstance(part, NDArray) and part.dtype is np.bool_:
        raise ValueError("an NDArray of booleans can't be an index")
    if isinstance(part, NDArray | np.ndarray | list | tuple | range):
        return np.asarray(_raw(part)).astype("int64")
    return int(part) if isinstance(part, bool) else part


def _index(key: Any) -> Any:
    """It ends in `...`, so that even one element is a view."""
    parts = tuple(map(_index_part, key if isinstance(key, tuple) else (key,)))
    return parts if any(part is ... for part in parts) else (*parts, ...)


def arithmetic(name: str) -> Callable[[Any, Any], Any]:
    """A function of arrays or numbers whose result, even of a comparison, has the first NDArray's dtype."""
    on_arrays, number_right, number_left = _BINARY[name]

    def function(lhs: Any, rhs: Any) -> Any:
        first = next((x for x in (lhs, rhs) if isinstance(x, NDArray)), None)
        if first is None:
            return getattr(np, name)(lhs, rhs) + 0  # a comparison gives 0 or 1
        if isinstance(rhs, numeric_types):
            return invoke(number_right, lhs, scalar=float(rhs))
        if isinstance(lhs, numeric_types):
            return invoke(number_left, rhs, scalar=float(lhs))
        operands = [np.asarray(_raw(x)) for x in (lhs, rhs)]
        common = np.result_type(*operands)
        if common.kind not in "biuf":
            raise TypeError(f"{name} takes arrays and numbers, got {type(lhs)} and {type(rhs)}")
        (result,) = call_builtin(on_arrays, [x.astype(common, copy=False) for x in operands], {}, {})
        return NDArray(result.astype(first.dtype, copy=False))

    return function


def _swapped(function: Callable[[Any, Any], Any]) -> Callable[[NDArray, Any], Any]:
    return lambda self, other: function(other, self)


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[NDArray, Any], NDArray]:
    def method(self: NDArray, other: Any) -> NDArray:
        self[:] = function(self, other)
        return self

    return method


class NDArray:
    __array_priority__ = 1000
    __hash__ = object.__hash__
    context = ctx = Context()
    stype = "default"
    writable = True

    def __init__(self, array: Array) -> None:
        # MXNet has neither strides nor 0-d arrays. So a slice is a view only if it is all of one piece.
        self.host = np.ascontiguousarray(array)

    shape = property(lambda self: self.host.shape)
    size = property(lambda self: self.host.size)
    ndim = property(lambda self: self.host.ndim)
    dtype = property(lambda self: self.host.dtype.type)
    T = property(lambda self: self if self.ndim < 2 else NDArray(self.host.T.copy()))

    def asnumpy(self) -> Array:
        return self.host.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.host, dtype)

    def asscalar(self) -> Any:
        return self.host.reshape(())[()]

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        return self if not copy and self.host.dtype == dtype else NDArray(self.host.astype(dtype))

    def copy(self) -> NDArray:
        return NDArray(self.host.copy())

    __copy__ = copy

    def copyto(self, other: NDArray | Context) -> NDArray:
        if isinstance(other, Context):
            return self.copy()
        if other.shape != self.shape:
            raise MXNetError(f"copyto needs an array of shape {self.shape}, got {other.shape}")
        other[:] = self
        return other

    def as_in_context(self, context: Context) -> NDArray:
        return self

    def as_nd_ndarray(self) -> NDArray:
        return self

    def detach(self) -> NDArray:
        return self

    def wait_to_read(self) -> None:
        pass

    def reshape(self, *dims: Any, shape: Any = None, reverse: bool = False) -> NDArray:
        """A view, under Reshape's special sizes."""
        wanted = shape or (dims[0] if len(dims) == 1 else dims)
        call = Call(registry.builtins["Reshape"], {"shape": wanted, "reverse": reverse})
        return NDArray(self.host.reshape(call.expect([self.host])[0].shape))

    def _reshaped_by(self, op: str, inplace: bool, **kwargs: Any) -> NDArray:
        result: NDArray = invoke(op, self, **kwargs)
        return NDArray(self.host.reshape(result.shape)) if inplace else result

    def flatten(self, inplace: bool = False) -> NDArray:
        return self._reshaped_by("Flatten", inplace)

    def expand_dims(self, axis: int, inplace: bool = False) -> NDArray:
        return self._reshaped_by("expand_dims", inplace, axis=axis)

    def squeeze(self, axis: Any = None, inplace: bool = False) -> NDArray:
        return self._reshaped_by("squeeze", inplace, axis=axis)

    def broadcast_to(self, shape: Sequence[int]) -> Any:
        """Unlike the operator, this may add leading axes."""
        padded = self.host.reshape((1,) * (len(shape) - self.ndim) + self.shape)
        return invoke("broadcast_to", NDArray(padded), shape=tuple(shape))

    def broadcast_like(self, other: NDArray, **axes: Any) -> Any:
        return invoke("broadcast_like", self, other, **axes) if axes else self.broadcast_to(other.shape)

    def split_v2(self, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
        """Cut an axis into that many equal parts, or at those indices."""
        if not isinstance(indices_or_sections, int | np.integer):
            starts = (0, *indices_or_sections)
            return invoke("_split_v2", self, indices=starts, axis=axis, squeeze_axis=squeeze_axis)
        return invoke("split", self, num_outputs=indices_or_sections, axis=axis, squeeze_axis=squeeze_axis)

    def slice_assign(
        self, rhs: Any, begin: Sequence[Any], end: Sequence[Any], step: Sequence[Any]
    ) -> NDArray:
        self[tuple(slice(*bounds) for bounds in zip_longest(begin, end, step))] = rhs
        return self

    def slice_assign_scalar(self, value: float, begin: Any, end: Any, step: Any) -> NDArray:
        return self.slice_assign(value, begin, end, step)

    def tostype(self, stype: str) -> NDArray:
        return self.copy() if stype == "default" else refuse("mx.nd.sparse")

    def __getattr__(self, name: str) -> Any:
        if name in ("attach_grad", "backward", "grad"):
            raise AttributeError(f"opserve.mxnet has no mx.autograd, and so no NDArray.{name}")
        if name.startswith("_") or name not in registry.builtins:
            raise AttributeError(f"opserve.mxnet's NDArray has no {name!r}")
        return partial(invoke, name, self)

    def __getitem__(self, key: Any) -> NDArray:
        return NDArray(self.host[_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        if any(isinstance(part, bool) for part in (key if isinstance(key, tuple) else [key])):
            raise IndexError("True or False can't be an index to assign to")
        self.host[_index(key)] = np.asarray(_raw(value))  # cast as an array is, even a Python number

    def __len__(self) -> int:
        return len(self.host)

    def __iter__(self) -> Iterator[NDArray]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return self.size > 0 and bool(self.host)

    def __neg__(self) -> NDArray:
        return NDArray(-self.host)

    def __abs__(self) -> NDArray:
        return NDArray(abs(self.host))

    def __repr__(self) -> str:
        return f"{self.host}\n<NDArray {'x'.join(map(str, self.shape))}>"


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "mod": "mod",
    "pow": "power",
}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
for _method, _name in (_ARITHMETIC | _COMPARISONS).items():
    setattr(NDArray, f"__{_method}__", _function := arithmetic(_name))
    if _method in _ARITHMETIC:
        setattr(NDArray, f"__r{_method}__", _swapped(_function))
        if _method != "pow":  # in MXNet, `**=` makes a new array
            setattr(NDArray, f"__i{_method}__", _in_place(_function))
