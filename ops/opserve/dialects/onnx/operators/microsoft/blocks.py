"""Weights of a few bits each, packed into bytes, with a scale for each block."""

from typing import Literal, TypeAlias

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.microsoft.activations import biased
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.packing import bit_fields
from opserve.dialects.onnx.operators.quantization import dequantize_linear
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import normalize_axis, require, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.rounding import nearest_code
from opserve.tracing.symbolic import numpy as np

Bits: TypeAlias = Literal[2, 4, 8]

_LARGEST_CODE = 127  # of an activation
# What the codes of bitsandbytes stand for: its 4-bit floats, and its quantiles of the normal distribution.
_FLOATS = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_CODE_BOOKS = (
    (*_FLOATS, *(-x for x in _FLOATS)),
    (
        -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
    ),
)  # fmt: skip


def _rounded_by_blocks(x: Tensor, block_size: int) -> Tensor:
    """To int8 and back, with a scale for each block of a row."""
    *rows, depth = x.shape
    blocks = x.reshape(*rows, depth // block_size, block_size)
    largest = abs(blocks).max(-1, keepdims=True)
    codes = nearest_code(
        blocks * (_LARGEST_CODE / np.where(largest > 0, largest, 1)), -_LARGEST_CODE, _LARGEST_CODE
    )
    return (codes.astype("int8").astype(x.dtype) * (largest / _LARGEST_CODE)).reshape(x.shape)


def block_product(
    x: Tensor, packed: Tensor, scales: Tensor, zero_points: Tensor, bits: int, rounds: bool
) -> Tensor:
    """`packed` is (columns, blocks, bytes), and scales and zero points are floats of (columns, blocks)."""
    weights = (bit_fields(packed, bits).astype(scales.dtype) - zero_points[..., None]) * scales[..., None]
    columns, blocks, block_size = weights.shape
    if lacking := blocks * block_size - x.shape[-1]:
        x = np.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, lacking)])
    x = _rounded_by_blocks(x, block_size) if rounds else x
    return x @ weights.reshape(columns, blocks * block_size).T


@onnx_op("com.microsoft::MatMulNBits")
def matmul_n_bits(
    A: Tensor,
    B: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    g_idx: Tensor = None,
    bias: Tensor = None,
    *,
    K: Positive,
    N: Positive,
    block_size: Positive,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    same(A.shape[-1], K, "the input's width and K")
    blocks = -(-K // block_size)
    packed, scales = B.reshape(N, blocks, block_size * bits // 8), widened(scales).reshape(N, blocks)
    if zero_points is None:
        zero_points = np.full((N, blocks), 2 ** (bits - 1), scales.dtype)
    elif zero_points.dtype == "uint8":
        zero_points = bit_fields(zero_points.reshape(N, -1), bits)[:, :blocks]
    zero_points = zero_points.astype(scales.dtype, copy=False).reshape(N, blocks)
    if g_idx is not None:  # each row of the weight names its block, and so is like a block of its own
        packed, bits = bit_fields(packed, bits).reshape(N, -1, 1)[:, :K], 8
        scales, zero_points = (np.take(x, g_idx[:K], 1) for x in (scales, zero_points))
    rounds = accuracy_level == 4 and g_idx is None
    return biased(block_product(widened(A), packed, scales, zero_points, bits, rounds), bias)


@onnx_op("com.microsoft::MatMulBnb4")
def matmul_bnb4(
    A: Tensor,
    B: Tensor,
    absmax: Tensor,
    *,
    K: Positive,
    N: Positive,
    block_size: Positive,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: Literal[1] = 1,
) -> Tensor:
    """Blocks run on from row to row, and a byte's high half comes first."""
    codes = bit_fields(B.reshape(-1, 1), 4)[:, ::-1].ravel()[: N * K]
    values = np.take(np.array(_CODE_BOOKS[quant_type], "float32"), codes)
    return widened(A) @ (values * np.repeat(widened(absmax).ravel(), block_size)[: N * K]).reshape(N, K).T


@onnx_op("com.microsoft::GatherBlockQuantized", own_dtype=True)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor = None,
    *,
    bits: Bits = 4,
    block_size: Positive = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """Data of uint8 is packed along its last axis. A file's 4-bit types come unpacked, as int8."""
    along, across = (normalize_axis(axis, data.ndim) for axis in (gather_axis, quantize_axis))
    count, is_packed = data.shape[along], data.dtype == "uint8"
    require(not is_packed or along == 0, "gather_axis must be 0 for data of uint8")
    is_inside = (indices >= -count) & (indices < count)  # any other gives zeros
    rows = np.where(is_inside, indices, 0).ravel()
    rows = np.where(rows < 0, rows + count, rows)
    blocks, block_size = (rows // block_size, 1) if along == across else (rows, block_size)
    codes, scales = np.take(data, rows, along), np.take(scales, blocks, along)
    zero_points = None if zero_points is None else np.take(zero_points, blocks, along)
    if is_packed:
        codes, middle = bit_fields(codes, bits), np.full(scales.shape, 2 ** (bits - 1), "uint8")
        zero_points = (
            middle if zero_points is None else bit_fields(zero_points, bits)[..., : scales.shape[-1]]
        )
    y = dequantize_linear(codes, scales, zero_points, axis=across, block_size=block_size)
    y = y.reshape(*y.shape[:along], *indices.shape, *y.shape[along + 1 :])
    return np.where(is_inside.reshape(*indices.shape, *[1] * (data.ndim - 1 - along)), y, 0)
