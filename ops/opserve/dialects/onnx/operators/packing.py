"""Small codes packed into words along an axis, least significant digit and bit first."""

from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.dialects.onnx.operators.shapes import size_of
from opserve.operators.shapes import require, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np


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
