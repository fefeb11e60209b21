"""What the matrix kernel multiplies. A word of 32 bits holds one number, or the next few of the same sum.

The kernel moves all words as floats, and only these functions look into them. Integer sums are exact: pairs
of bytes are never added in 16 bits, where they would saturate.
"""

from typing import Literal, TypeAlias

import numpy as np
from llvmlite import ir

from opserve.base.arrays import Array
from opserve.kernels.cpu.staging import FLOATS, INTS, Staged, Vector, Words, building, call, fma, intrinsic
from opserve.kernels.cpu.target import LANES, TARGET

# The weights for bytes are signed, whether or not the data is.
Format: TypeAlias = Literal["floats", "bfloat16", "shorts", "bytes", "signed bytes"]

_FEATURES = TARGET.features.split(",")
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in _FEATURES
HAS_BYTE_PRODUCTS = {16: "+avx512vnni", 8: "+avxvnni"}.get(LANES) in _FEATURES
SIGN_BITS = 0x80808080  # flipping them adds 128 to signed bytes, and makes them unsigned


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def is_integer(format: Format) -> bool:
    return format not in ("floats", "bfloat16")


def as_words(weight: Array) -> Array:
    """Narrow numbers along the last axis, in words. Zeros fill the last."""
    per_word = 4 // weight.itemsize
    whole = np.zeros((*weight.shape[:-1], -(-weight.shape[-1] // per_word) * per_word), weight.dtype)
    whole[..., : weight.shape[-1]] = weight
    return whole.view("float32")


def bfloat16_of(array: Array) -> Array:
    """The bits of the nearest ones, with ties to even."""
    bits = np.ascontiguousarray(array, "float32").view("uint32")
    nearest = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return np.where(np.isnan(array), 0x7FC0, nearest).astype("uint16")


def bfloat16_bits(x: Vector) -> Vector:
    """The same in a loop, which stores them as uint16."""
    builder = building.get()
    rounded = call("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFLOAT, LANES), x.ir)
    return Vector(builder.uitofp(builder.bitcast(rounded, ir.VectorType(ir.IntType(16), LANES)), FLOATS))


def unsigned(format: Format, data: Vector) -> Words:
    return Words.inside(data) ^ SIGN_BITS if format == "signed bytes" else Words.inside(data)


def add(format: Format, left: Vector, right: Vector) -> Staged:
    return (Words.inside(left) + Words.inside(right)).as_floats() if is_integer(format) else left + right


def multiply_add(format: Format, data: Vector, weights: Vector, total: Vector) -> Staged:
    if format == "floats":
        return fma(data, weights, total)
    # Or LLVM would make a broadcast word a shuffle of its parts, on which its code generator can hang.
    data = intrinsic("arithmetic.fence", unsigned(format, data).as_floats())
    if format == "bfloat16":
        pairs = (building.get().bitcast(x.ir, ir.VectorType(_BFLOAT, 2 * LANES)) for x in (data, weights))
        return Vector(call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total.ir, *pairs))
    words = Words.inside(total), Words.inside(data), Words.inside(weights)
    if not HAS_BYTE_PRODUCTS:
        return (words[0] + _sums_of_pairs(*words[1:])).as_floats()
    name = "vpdpwssd" if format == "shorts" else "vpdpbusd"
    return Words(call(f"llvm.x86.avx512.{name}.{32 * LANES}", INTS, *(x.ir for x in words))).as_floats()


def _sums_of_pairs(left: Words, right: Words) -> Staged:
    if LANES == 16 and "+avx512bw" in _FEATURES:
        name = "avx512.pmaddw.d.512"
    elif LANES == 8 and (TARGET.cpu == "haswell" or "+avx2" in _FEATURES):
        name = "avx2.pmadd.wd"
    else:
        return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)
    shorts = (building.get().bitcast(x.ir, ir.VectorType(ir.IntType(16), 2 * LANES)) for x in (left, right))
    return Words(call(f"llvm.x86.{name}", INTS, *shorts))
