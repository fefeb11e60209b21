"""Small codes packed into words along an axis, least significant digit and bit first."""

import math
from typing import Literal

from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.dialects.onnx.operators.shapes import size_of
from opserve.operators.kwargs import Count
from opserve.operators.shapes import require, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

PACKED_CONSTANT = "onnx::PackedConstant"
# ONNX's numbers for uint4, int4, uint2 and int2, with their bits and whether they have a sign.
PACKED_TYPES = {21: (4, False), 22: (4, True), 25: (2, False), 26: (2, True)}


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits that a group takes."""
    if bits is not None:
        require(1 <= bits <= 8 and radix is group_size is None, "bits must be from 1 to 8, and stand alone")
        return 2**bits, 1, bits
    radix, size = radix or 0, group_size or 0
    fits = 2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63
    require(fits, "it needs bits, or a radix from 2 to 256 whose power of group_size is below 2**63")
    return radix, size, (radix**size - 1).bit_length()


def _joined(digits: Tensor, radix: int, size: int) -> Tensor:
    """Each run of digits along the last axis as one number. Zeros complete the last run."""
    *rows, length = digits.shape
    padded = np.pad(digits, [*[(0, 0)] * len(rows), (0, -length % size)])
    return (padded.reshape(*rows, -(-length // size), size) * radix ** np.arange(size)).sum(-1)


def _digits(numbers: Tensor, radix: int, size: int) -> Tensor:
    *rows, length = numbers.shape
    return (numbers[..., None] // radix ** np.arange(size) % radix).reshape(*rows, length * size)


@onnx_op("Pack", own_dtype=True)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
) -> Tensor:
    (radix, size, width), word = _grouping(bits, radix, group_size), element_type(output_type)
    require(word.name in ("uint8", "uint32"), f"words must be uint8 or uint32, got {word}")
    stream = _digits(_joined(np.moveaxis(x, axis, -1), radix, size), 2, width)
    return np.moveaxis(_joined(stream, 2, 8 * word.itemsize).astype(word), -1, axis)


@onnx_op("Unpack", own_dtype=True)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    (radix, size, width), length, word_bits = (
        _grouping(bits, radix, group_size),
        size_of(count),
        8 * x.itemsize,
    )
    require(length >= 0, f"count must not be negative, got {length}")
    words, used = np.moveaxis(x, axis, -1), -(-length // size) * width
    same(words.shape[-1], -(-used // word_bits), "the number of words and what the codes need")
    codes = _digits(_joined(_digits(words, 2, word_bits)[..., :used], 2, width), radix, size)
    return np.moveaxis(codes[..., :length].astype("uint8"), -1, axis)


def bit_fields(packed: Tensor, bits: int) -> Tensor:
    """Each byte along the last axis as its codes of 2, 4 or 8 bits, which are bytes too."""
    if bits == 8:
        return packed
    fields = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


@onnx_op("PackedConstant", own_dtype=True)
def packed_constant(data: Tensor, *, data_type: Literal[21, 22, 25, 26], dims: tuple[Count, ...]) -> Tensor:
    """Not ONNX's operator, but a file's tensor of 4 or 2 bits, as int8. Its bytes stay a parameter."""
    bits, is_signed = PACKED_TYPES[data_type]
    count, sign = math.prod(dims), 2 ** (bits - 1)
    require(data.dtype == "uint8", f"the data must be uint8, got {data.dtype}")
    same(data.size, -(-count * bits // 8), "the number of bytes and what the codes need")
    codes = bit_fields(data.ravel(), bits)[:count].reshape(dims).astype("int8")
    return (codes ^ sign) - sign if is_signed else codes
