"""Between the dtypes that tensors are stored in and those that loops compute in: float32, float64 and int64.

A dtype is given by its character. In a loop, a boolean is 0 or 1.
"""

import math

import numpy as np
from llvmlite import ir

from opserve.base.arrays import DType
from opserve.kernels.cpu.staging import (
    F32,
    F64,
    FLOATS,
    INTS,
    Condition,
    Doubles,
    Integers,
    Lanes,
    Staged,
    Vector,
    building,
    intrinsic,
    where,
)
from opserve.kernels.cpu.target import LANES

PRECISIONS = {"f": Vector, "d": Doubles}
WRAPPED = ("int8", "uint8", "int16", "uint16", "int32")  # a float32 that is cast to one is a float32 still


def element_type(dtype: str) -> ir.Type:
    return {"f": F32, "d": F64}.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def in_precision(loaded: Lanes, dtype: str, precision: str) -> Staged:
    if precision not in PRECISIONS:
        return _as_integers(loaded, dtype)
    builder, kind = building.get(), PRECISIONS[precision]
    if isinstance(loaded, Vector):
        return loaded.to(kind)
    if dtype == "e":
        return _from_half(loaded).to(kind)
    if dtype == "?":
        return where(Condition(builder.icmp_unsigned("!=", loaded.ir, loaded.ir.type(None))), kind.of(1), 0)
    convert = builder.sitofp if np.dtype(dtype).kind == "i" else builder.uitofp
    return kind(convert(loaded.ir, kind.TYPE))


def _as_integers(loaded: Lanes, dtype: str) -> Integers:
    """From floats only if they are whole."""
    builder = building.get()
    if isinstance(loaded, Vector):
        return Integers(builder.fptosi(loaded.ir, Integers.TYPE))
    bits = builder.icmp_unsigned("!=", loaded.ir, loaded.ir.type(None)) if dtype == "?" else loaded.ir
    return Integers((builder.sext if np.dtype(dtype).kind == "i" else builder.zext)(bits, Integers.TYPE))


def _from_half(loaded: Lanes) -> Staged:
    """By its bits, since not every processor has the instruction."""
    builder = building.get()
    bits = builder.sext(loaded.ir, INTS)
    moved = builder.shl(builder.and_(bits, INTS([0x7FFF] * LANES)), INTS([13] * LANES))
    size = Vector(builder.bitcast(moved, FLOATS)) * 2.0**112
    size = where(size > 2**16, math.nan, where(size.equals(2**16), math.inf, size))
    return intrinsic("copysign", size, Vector(builder.bitcast(bits, FLOATS)))


def wrapped(dtype: DType, x: Vector) -> Vector:
    """What a cast to one of `WRAPPED` gives, as a float. NumPy leaves overflow open; this is x86's way."""
    builder, spare = building.get(), INTS([32 - 8 * dtype.itemsize] * LANES)
    whole = builder.fptosi(where(abs(x) < 2.0**31, x, -(2.0**31)).ir, INTS)
    narrow = (builder.ashr if dtype.kind == "i" else builder.lshr)(builder.shl(whole, spare), spare)
    return Vector(builder.sitofp(narrow, FLOATS))


def as_stored(result: Lanes, dtype: str) -> Staged:
    """A float that is stored as an integer must be whole and in range. An integer wraps around."""
    builder, stored = building.get(), ir.VectorType(element_type(dtype), LANES)
    if not isinstance(result, Vector | Integers):
        return result
    if dtype == "?":
        return Lanes(builder.zext(result.differs(0).ir, stored))
    if isinstance(result, Integers):
        return Lanes(builder.trunc(result.ir, stored))
    if dtype in PRECISIONS:
        return result.to(PRECISIONS[dtype])
    return Lanes((builder.fptosi if np.dtype(dtype).kind == "i" else builder.fptoui)(result.ir, stored))
