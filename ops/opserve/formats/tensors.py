"""Tensors on the wire, in msgpack and in JSON."""

import base64
import binascii
import ctypes
import math
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from opserve.arrays import DTYPES, FLOAT32, Array, DType
from opserve.errors import InvalidInput, TooLarge, excerpt
from opserve.limits import limits
from opserve.operators.specs import Spec

DTypeName: TypeAlias = Literal[
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "float16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
Size: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class PackedTensor(msgspec.Struct, forbid_unknown_fields=True):
    """`data` holds the elements, little-endian and in C order."""

    dtype: DTypeName
    shape: list[Size]
    data: memoryview | None = None


class Tensor(msgspec.Struct, forbid_unknown_fields=True):
    """In JSON, `data` is a list of numbers or base64 text. In msgpack it is binary."""

    dtype: DTypeName
    shape: list[Size]
    data: list[Any] | str | None = None


JsonTensor: TypeAlias = Tensor | list[Any]


def to_array(tensor: PackedTensor | JsonTensor, may_shift: bool = False) -> Array | Spec:
    """The array, or its spec if it came without data.

    With `may_shift`, unaligned data is moved back a few bytes in the message that it lies in, over its own
    header, which spares a large tensor its copy.
    """
    if isinstance(tensor, list):
        return from_numbers(tensor, FLOAT32)
    dtype, shape, data = DTYPES[tensor.dtype], checked_shape(tensor.shape), tensor.data
    if data is None:
        return Spec(shape, dtype)
    if isinstance(data, list):
        return from_numbers(data, dtype, shape)
    if isinstance(data, str):
        try:
            data = memoryview(base64.b64decode(data, validate=True))
        except (binascii.Error, ValueError) as error:
            raise InvalidInput(f"data is neither a list nor base64: {error}") from None
    return from_bytes(data, dtype, shape, may_shift)


def checked_shape(shape: list[int]) -> tuple[int, ...]:
    limits.check_rank(len(shape))
    if math.prod(filter(None, shape)) >= 2**58:
        raise TooLarge(f"no array can have the shape {shape}")
    return tuple(shape)


def from_bytes(data: memoryview, dtype: DType, shape: tuple[int, ...], may_shift: bool = False) -> Array:
    if len(data) != (size := math.prod(shape) * dtype.itemsize):
        raise InvalidInput(f"{dtype} of shape {shape} takes {size:,} bytes, but data has {len(data):,}")
    array = np.ndarray(shape, dtype, data)
    if array.flags.aligned:
        return array
    if not may_shift or data.readonly:
        return array.copy()
    address, whole = array.ctypes.data, np.frombuffer(memoryview(data.obj), "uint8")
    start = address - address % dtype.alignment
    ctypes.memmove(start, address, size)
    return np.ndarray(shape, dtype, whole, start - whole.ctypes.data)


def from_numbers(numbers: list[Any], dtype: DType, shape: tuple[int, ...] | None = None) -> Array:
    """From a flat or nested list. A complex element is two numbers, real and imaginary."""
    try:
        found = np.array(numbers)
    except ValueError:
        raise InvalidInput("the lists of a tensor must be equally long, and not too deeply nested") from None
    checked_shape(list(found.shape))
    if found.dtype.kind in "UO" or (dtype.kind in "iub" and found.dtype.kind == "f"):
        found = np.array(numbers, object)  # keeps text as text, and large integers exact
        for number in found.flat:
            whole = isinstance(number, int) or (isinstance(number, float) and number.is_integer())
            if not (whole or (dtype.kind in "fc" and (isinstance(number, float) or number in _NOT_FINITE))):
                raise InvalidInput(f"{excerpt(number)} is not a value of {dtype}")
    if dtype.kind in "iub" and found.size:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= int(found.min()) <= int(found.max()) <= high:
            raise InvalidInput(
                f"{dtype} holds {low} to {high}, but data spans {found.min()} to {found.max()}"
            )
    parts = 2 if dtype.kind == "c" else 1
    if shape is not None and found.size != parts * math.prod(shape):
        raise InvalidInput(
            f"{dtype} of shape {shape} takes {parts * math.prod(shape):,} numbers, got {found.size:,}"
        )
    try:
        with np.errstate(over="ignore"):
            array = found.astype(np.finfo(dtype).dtype if parts == 2 else dtype)
    except OverflowError:
        raise InvalidInput(f"a number is too large for {dtype}") from None
    return array if shape is None else array.reshape(-1).view(dtype).reshape(shape)


def to_numbers(array: Array) -> list[Any]:
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype)
    numbers: list[Any] = flat.tolist()
    if flat.dtype.kind == "f":
        for index in np.flatnonzero(~np.isfinite(flat)):
            numbers[index] = "NaN" if math.isnan(numbers[index]) else _NOT_FINITE[1 + (numbers[index] < 0)]
    return numbers


def to_bytes(array: Array) -> memoryview:
    """The elements in C order, without a copy where they already are."""
    return np.ascontiguousarray(array).reshape(-1).view("uint8").data


def dtype_name(dtype: DType) -> str:
    if dtype not in DTYPE_NAMES:
        raise InvalidInput(f"a tensor can't have the dtype {dtype}; there are {', '.join(DTYPES)}")
    return DTYPE_NAMES[dtype]
