"""The array namespace: what lets one implementation run on NumPy and on CuPy."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, TypeAlias

import numpy as np

from opserve.base.optional import full_install

Array: TypeAlias = Any  # a NumPy or CuPy array; the two have no common static type
Precision: TypeAlias = Literal["float32", "bfloat16"]  # to which products may round their operands
Namespace: TypeAlias = Any  # the module `numpy` or `cupy`
DType: TypeAlias = np.dtype[Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[str, DType] = {
    name: np.dtype(name)
    for name in ("bool", *_INTEGERS, "float16", "float32", "float64", "complex64", "complex128")
}
FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]
STRING: DType = np.dtypes.StringDType()
BYTES: DType = np.dtype(object)  # every element is a `bytes`
TENSOR_DTYPES = DTYPES | {"string": STRING, "bytes": BYTES}
DTYPE_NAMES = {dtype: name for name, dtype in TENSOR_DTYPES.items()}
# MXNet's numbers for dtypes, in .params files and in `__dtype__` attributes.
MXNET_DTYPES = [
    DTYPES[name] for name in ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")
]


def as_dtype(like: Any) -> DType:
    """What `np.dtype` gives, but any way to say text is "string" or "bytes"."""
    dtype = STRING if isinstance(like, str) and like == "string" else np.dtype(like)
    return {"U": STRING, "T": STRING, "S": BYTES}.get(dtype.kind, dtype)


def is_text(dtype: DType | None) -> bool:
    return dtype is not None and dtype.kind in "TO"


def shown(dtype: DType | None) -> str:
    """A dtype's name, for a message."""
    return DTYPE_NAMES.get(dtype) or str(dtype)  # type: ignore[arg-type]


def is_recorded(array: Any) -> bool:
    """Whether it is a trace's stand-in, which passes for an array."""
    return hasattr(type(array), "record_call")


def namespace(array: Array) -> Namespace:
    """The module whose functions make and take arrays like this one."""
    if is_recorded(array):
        return array.namespace
    if isinstance(array, np.ndarray | np.generic | int | float):
        return np
    return sys.modules[type(array).__module__]


def special(array: Array) -> Namespace:
    """`scipy.special`, or its mirror for this array's device."""
    xp = namespace(array)
    if xp is np or is_recorded(array):
        with full_install("computing a special function in this process"):
            return importlib.import_module("scipy.special")
    return getattr(xp, "special", None) or importlib.import_module("cupyx.scipy.special")


def to_host(array: Array) -> Array:
    return np.asarray(array) if namespace(array) is np or is_recorded(array) else array.get()


def read_only(array: Array) -> Array:
    """A view that can't be written through. CuPy's arrays and stand-ins have no such flag, and pass."""
    if not issubclass(type(array), np.ndarray) or not array.flags.writeable:
        return array
    view = array.view()
    view.setflags(write=False)
    return view


def unguarded(array: Array) -> Array:
    """For those of NumPy's functions that only read, yet copy an array that is `read_only`."""
    if type(array) is not np.ndarray or array.flags.writeable:
        return array
    view = array.view()
    with suppress(ValueError):  # the memory itself is read-only
        view.setflags(write=True)
    return view


def placeholder(shape: Sequence[int], dtype: DType, xp: Namespace = np) -> Array:
    """Stands for a tensor whose values weren't kept. It takes no memory, and is NaN where it can be."""
    if is_text(dtype):
        return np.broadcast_to(np.array("" if dtype == STRING else b"", dtype), tuple(shape))
    return xp.broadcast_to(xp.full((), np.nan if dtype.kind in "fc" else 0, dtype), tuple(shape))


def widened(array: Array) -> Array:
    """float16 as float32, in which sums keep their digits and matmul is quick. Others as they are."""
    return array.astype("float32") if array.dtype == "float16" else array


def sum_to_shape(grad: Array, shape: Sequence[int]) -> Array:
    """Undo broadcasting: add up a gradient over the axes that `shape` was stretched along."""
    if grad.shape == tuple(shape):
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return widened(grad).sum(axis=axes, keepdims=True).reshape(shape)
