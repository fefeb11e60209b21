"""Tensors on the wire, in msgpack and in JSON."""

import base64
import ctypes
import math
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import BYTES, DTYPE_NAMES, TENSOR_DTYPES, Array, DType, is_text
from opserve.base.bare import NOT_FINITE, Bare, checked_shape, from_numbers
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.base.text import from_items

DTypeName: TypeAlias = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128", "string", "bytes",
]  # fmt: skip
Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

_BYTES_PER_NUMBER = 56  # as a Python object in a list, and then as text


class PackedTensor(msgspec.Struct, forbid_unknown_fields=True):
    """`data` holds the elements, little-endian and in C order. For string and bytes, it is a flat list."""

    dtype: DTypeName
    shape: list[Size]
    data: memoryview | list[Any] | None = None


class Tensor(msgspec.Struct, forbid_unknown_fields=True):
    """In JSON, `data` is a list of numbers or base64 text. In msgpack it is binary.

    For string and bytes it is a flat list; in JSON, each item of bytes is base64.
    """

    dtype: DTypeName
    shape: list[Size]
    data: list[Any] | str | None = None


MsgpackTensor: TypeAlias = PackedTensor | list[Any] | bool | int | float | str
JsonTensor: TypeAlias = Tensor | list[Any] | bool | int | float | str


def to_array(tensor: MsgpackTensor | JsonTensor, may_shift: bool = False) -> Array | Spec | Bare:
    """The array, its spec if it came without data, or bare numbers if it came without a dtype.

    With `may_shift`, unaligned data is moved back a few bytes in the message that it lies in, over its own
    header, which spares a large tensor its copy.
    """
    if isinstance(tensor, (list, int, float, str)):
        return Bare(tensor)
    dtype, shape, data = TENSOR_DTYPES[tensor.dtype], checked_shape(tensor.shape), tensor.data
    if data is None:
        return Spec(shape, dtype)
    if dtype.hasobject:
        if not isinstance(data, list):
            raise InvalidInput(f"the data of {tensor.dtype} must be a flat list")
        if dtype == BYTES and type(tensor) is Tensor:
            data = [_from_base64(item, "an item of bytes isn't base64") for item in data]
        return from_items(data, dtype, shape)
    if isinstance(data, list):
        if type(tensor) is PackedTensor:
            raise InvalidInput(f"in msgpack, the data of {dtype} must be binary, and not a list")
        return from_numbers(data, dtype, shape)
    if isinstance(data, str):
        data = memoryview(_from_base64(data, "data is neither a list nor base64"))
    return from_bytes(data, dtype, shape, may_shift)


def _from_base64(text: Any, problem: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError) as error:
        raise InvalidInput(f"{problem}: {error}") from None


def from_bytes(data: memoryview, dtype: DType, shape: tuple[int, ...], may_shift: bool = False) -> Array:
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InvalidInput(f"{dtype} of shape {shape} takes {size:,} bytes, but data has {len(data):,}")
    array = np.ndarray(shape, dtype, data)
    if dtype.kind == "b":  # any byte but 0 is true, as in Pillow's masks, while kernels count on 1
        return np.asarray(array.view("uint8") != 0)
    if array.flags.aligned:
        return array
    if not may_shift or data.readonly:
        return array.copy()
    address, whole = array.ctypes.data, np.frombuffer(memoryview(data.obj), "uint8")
    start = address - address % dtype.alignment
    ctypes.memmove(start, address, size)
    return np.ndarray(shape, dtype, whole, start - whole.ctypes.data)


def to_numbers(array: Array) -> list[Any]:
    """The elements as a flat list, for JSON."""
    limits.check_memory(array.size * _BYTES_PER_NUMBER)
    if is_text(array.dtype):
        return array.ravel().tolist()  # type: ignore[no-any-return]
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype)
    numbers: list[Any] = flat.tolist()
    if flat.dtype.kind == "f":
        for index in np.flatnonzero(~np.isfinite(flat)):
            numbers[index] = "NaN" if math.isnan(numbers[index]) else NOT_FINITE[1 + (numbers[index] < 0)]
    return numbers


def to_bytes(array: Array) -> memoryview:
    """The elements in C order, without a copy where they already are."""
    return np.ascontiguousarray(array).reshape(-1).view("uint8").data


def dtype_name(dtype: DType) -> str:
    if dtype not in DTYPE_NAMES:
        raise InvalidInput(f"a tensor can't have the dtype {dtype}; there are {', '.join(TENSOR_DTYPES)}")
    return DTYPE_NAMES[dtype]
