"""DequantizePacked: the blocks of GGUF's quantized formats. `b` has a row of bytes for each, as int16."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opserve.dialects.onnx.operators.operator import element_type, onnx_op, unsupported
from opserve.operators.kwargs import Count
from opserve.operators.shapes import exact_quotient, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FOUR_BIT_FLOATS = tuple(sign * x for sign in (1, -1) for x in (0, 1, 2, 3, 4, 6, 8, 12))  # doubled
# Their scales are halved in return: powers of two, or floats with 4 bits of exponent and 3 of mantissa.
_POWERS = tuple(2.0 ** (byte - 128) for byte in range(256))
_EIGHT_BIT_FLOATS = tuple(
    0 if byte == 127 else math.ldexp(byte % 8 + 8 * (byte % 128 > 7), max(byte // 8 % 16, 1) - 11)
    for byte in range(256)
)


def _looked_up(table: Tensor, codes: Tensor) -> Tensor:
    return as_stand_in(np.asarray(table, "float32"))[codes]


def _half(b: Tensor, at: int) -> Tensor:
    code = b[:, at : at + 1] + 256 * b[:, at + 1 : at + 2].astype("int32")
    return _looked_up(np.arange(2**16, dtype="uint16").view("float16"), code)


def _signed(b: Tensor) -> Tensor:
    return (b ^ 128) - 128


def _planes(b: Tensor, bits: int, run: int) -> Tensor:
    """Of each run of bytes, the lowest bits of all, then the next bits of all, and so on."""
    shifted = b.reshape(len(b), -1, 1, run) >> np.arange(0, 8, bits, dtype="int16")[:, None]
    return (shifted & (2**bits - 1)).reshape(len(b), -1)


def _scaled(codes: Tensor, scales: Tensor, offsets: Tensor = None) -> Tensor:
    """Each scale, and each offset, serves an equal share of a block."""
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _five_bits(b: Tensor) -> Tensor:
    return _planes(b[:, 4:], 4, 16) + 16 * _planes(b[:, :4], 1, 1)


def _with_six_bit_scales(b: Tensor, codes: Tensor) -> Tensor:
    """Eight scales and eight minima in twelve bytes. The later four of each are split in two."""
    scales, minima = (
        np.concatenate([own & 63, (low & 15) + 16 * (own >> 6)], 1)
        for own, low in ((b[:, 4:8], b[:, 12:16]), (b[:, 8:12], b[:, 12:16] >> 4))
    )
    return _scaled(codes, _half(b, 0) * scales, -_half(b, 2) * minima)


def _ternary(b: Tensor) -> Tensor:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    runs = ((b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4))
    return np.concatenate(
        [(run * 3**place & 255) * 3 >> 8 for run, count in runs for place in range(count)], 1
    )


class _Format(NamedTuple):
    elements: int
    size: int  # in bytes
    decode: Callable[[Tensor], Tensor]


_FORMATS = {
    "q1_0": _Format(128, 18, lambda b: _half(b, 0) * (2 * _planes(b[:, 2:], 1, 1) - 1)),
    "q2_0": _Format(64, 18, lambda b: _half(b, 0) * (_planes(b[:, 2:], 2, 1) - 1)),
    "q4_0": _Format(32, 18, lambda b: _half(b, 0) * (_planes(b[:, 2:], 4, 16) - 8)),
    "q4_1": _Format(32, 20, lambda b: _half(b, 0) * _planes(b[:, 4:], 4, 16) + _half(b, 2)),
    "q5_0": _Format(32, 22, lambda b: _half(b, 0) * (_five_bits(b[:, 2:]) - 16)),
    "q5_1": _Format(32, 24, lambda b: _half(b, 0) * _five_bits(b[:, 4:]) + _half(b, 2)),
    "q8_0": _Format(32, 34, lambda b: _half(b, 0) * _signed(b[:, 2:])),
    "q8_1": _Format(32, 36, lambda b: _half(b, 0) * _signed(b[:, 4:])),
    "q2_k": _Format(
        256,
        84,
        lambda b: _scaled(
            _planes(b[:, 16:80], 2, 32), _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4)
        ),
    ),
    "q3_k": _Format(
        256,
        110,
        lambda b: _scaled(
            _planes(b[:, 32:96], 2, 32) + 4 * _planes(b[:, :32], 1, 32) - 4,
            _half(b, 108) * (_planes(b[:, 96:104], 4, 8) + 16 * _planes(b[:, 104:108], 2, 4) - 32),
        ),
    ),
    "q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, _planes(b[:, 16:], 4, 32))),
    "q5_k": _Format(
        256,
        176,
        lambda b: _with_six_bit_scales(b, _planes(b[:, 48:], 4, 32) + 16 * _planes(b[:, 16:48], 1, 32)),
    ),
    "q6_k": _Format(
        256,
        210,
        lambda b: _scaled(
            _planes(b[:, :128], 4, 64) + 16 * _planes(b[:, 128:192], 2, 32) - 32,
            _half(b, 208) * _signed(b[:, 192:208]),
        ),
    ),
    "iq4_nl": _Format(32, 18, lambda b: _half(b, 0) * _looked_up(_NONLINEAR, _planes(b[:, 2:], 4, 16))),
    "iq4_xs": _Format(
        256,
        136,
        lambda b: _scaled(
            _looked_up(_NONLINEAR, _planes(b[:, 8:], 4, 16)),
            _half(b, 0) * (_planes(b[:, 4:8], 4, 1) + 16 * _planes(b[:, 2:4], 2, 1) - 32),
        ),
    ),
    "tq1_0": _Format(256, 54, lambda b: _half(b, 52) * (_ternary(b) - 1)),
    "tq2_0": _Format(256, 66, lambda b: _half(b, 64) * (_planes(b[:, :64], 2, 32) - 1)),
    "mxfp4": _Format(
        32,
        17,
        lambda b: _looked_up(_POWERS, b[:, :1]) * _looked_up(_FOUR_BIT_FLOATS, _planes(b[:, 1:], 4, 16)),
    ),
    "nvfp4": _Format(
        64,
        36,
        lambda b: _scaled(
            _looked_up(_FOUR_BIT_FLOATS, _planes(b[:, 4:], 4, 8)), _looked_up(_EIGHT_BIT_FLOATS, b[:, :4])
        ),
    ),
}
GGUF_FORMATS = {f"gguf:{name}": layout for name, layout in _FORMATS.items()}


@onnx_op("DequantizePacked", own_dtype=True)
def dequantize_packed(x: Tensor, *, format: str, output_dtype: int = 1, shape: tuple[Count, ...]) -> Tensor:
    if format not in GGUF_FORMATS:
        unsupported(f"the format {format!r}")
    (elements, size, decode), dtype = GGUF_FORMATS[format], element_type(output_dtype)
    require_rank(x.shape, "x", 1)
    blocks = math.prod(shape[:-1]) * exact_quotient(shape[-1], elements, "the last size")
    same(x.shape[0], blocks * size, "the bytes that there are and that the shape needs")
    values = decode(x.reshape(blocks, size).astype("int16")) if blocks else x
    return values.reshape(shape).astype(dtype, copy=False)
