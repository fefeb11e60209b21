"""Quantized models: converting to and from integers, and the products that work on those."""

from opserve.base.arrays import FLOAT32, FLOAT64, DType, widened
from opserve.base.errors import InvalidGraph
from opserve.dialects.onnx.operators.convolution import Convolving, conv
from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.dialects.onnx.operators.windows import per_channel
from opserve.operators.kwargs import Count
from opserve.operators.shapes import normalize_axis, product, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_values
from opserve.tracing.functions.rounding import nearest_code
from opserve.tracing.symbolic import numpy as np

_WIDEST_GAP = 255  # between a byte and its zero point
_LARGEST_EXACT = 2**24  # up to which float32 holds every integer


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole tensor, along an axis or by blocks, so that it broadcasts."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        blocks = (x.shape[axis] + block_size - 1) // block_size
        same(parameter.shape[axis], blocks, "the blocks and their scales")
        return np.take(parameter, np.arange(x.shape[axis]) // block_size, axis)
    size = same(parameter.size, x.shape[axis], f"the scales and the size of axis {axis}")
    return parameter.reshape(size, *[1] * (x.ndim - 1 - axis))


def _saturated(x: Tensor, zero_point: Tensor, dtype: DType) -> Tensor:
    x, bounds = widened(x), np.iinfo(dtype)
    if zero_point is None:
        return nearest_code(x, bounds.min, bounds.max).astype(dtype)
    zero_point = zero_point.astype(x.dtype)
    return (nearest_code(x, bounds.min - zero_point, bounds.max - zero_point) + zero_point).astype(dtype)


def _centered(x: Tensor, zero_point: Tensor, dtype: DType) -> Tensor:
    return x.astype(dtype) if zero_point is None else x.astype(dtype) - zero_point.astype(dtype)


@onnx_op("QuantizeLinear", own_dtype=True)
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: Count = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    usual = np.dtype("uint8") if y_zero_point is None else y_zero_point.dtype
    dtype = element_type(output_dtype) if output_dtype else usual
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise InvalidGraph(f"it quantizes to integers of 8 or 16 bits, not to {dtype}")
    working = element_type(precision) if precision else y_scale.dtype
    ratio = x.astype(working, copy=False) / _spread(y_scale, x, axis, block_size).astype(working, copy=False)
    return _saturated(
        ratio, None if y_zero_point is None else _spread(y_zero_point, x, axis, block_size), dtype
    )


@onnx_op("DequantizeLinear", own_dtype=True)
def dequantize_linear(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor = None,
    *,
    axis: int = 1,
    block_size: Count = 0,
    output_dtype: int = 0,
) -> Tensor:
    scale = widened(x_scale)
    if block_size and scale.size != 1 and x.shape[axis := normalize_axis(axis, x.ndim)] % block_size == 0:
        count = same(scale.shape[axis], x.shape[axis] // block_size, "the blocks and their scales")
        blocks = x.reshape(*x.shape[:axis], count, block_size, *x.shape[axis + 1 :])
        zero_point = None if x_zero_point is None else np.expand_dims(x_zero_point, axis + 1)
        y = (_centered(blocks, zero_point, scale.dtype) * np.expand_dims(scale, axis + 1)).reshape(x.shape)
    else:
        zero_point = None if x_zero_point is None else _spread(x_zero_point, x, axis, block_size)
        y = _centered(x, zero_point, scale.dtype) * _spread(scale, x, axis, block_size)
    return y.astype(element_type(output_dtype) if output_dtype else x_scale.dtype, copy=False)


@onnx_op("DynamicQuantizeLinear", own_dtype=True)
def dynamic_quantize_linear(x: Tensor) -> list[Tensor]:
    low, high, dtype = x.min(initial=0), x.max(initial=0), np.dtype("uint8")
    scale = np.where(high == low, 1, (high - low) / _WIDEST_GAP)
    zero_point = _saturated(-low / scale, None, dtype)
    return [_saturated(x / scale, zero_point, dtype), scale, zero_point]


def _exact_dtype(data: Tensor, weight: Tensor, zero_point: Tensor, summed: tuple[int, ...]) -> DType:
    """The narrowest float in which no sum of products is rounded. NumPy's integer products are very slow."""
    if any(x.dtype.kind not in "iu" or x.dtype.itemsize > 1 for x in (data, weight)):
        raise InvalidGraph(f"it multiplies integers of 8 bits, got {data.dtype} and {weight.dtype}")
    depth = product(weight.shape[axis] for axis in summed)
    if isinstance(depth, int) and depth * _WIDEST_GAP**2 <= _LARGEST_EXACT:
        return FLOAT32
    values, zero = known_values(weight), known_values(0 if zero_point is None else zero_point)
    if values is None or zero is None:
        return FLOAT64
    largest = abs(values.astype("int16") - zero.astype("int16")).sum(summed).max(initial=0)
    return FLOAT32 if largest * _WIDEST_GAP <= _LARGEST_EXACT else FLOAT64


def _by_row(parameter: Tensor) -> Tensor:
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(()) if parameter.size == 1 else parameter[:, None]


def _by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape(()) if parameter is not None and parameter.size == 1 else parameter


def _exact_matmul(a: Tensor, b: Tensor, a_zero_point: Tensor, b_zero_point: Tensor) -> Tensor:
    dtype = _exact_dtype(a, b, _by_column(b_zero_point), (max(b.ndim - 2, 0),))
    return _centered(a, _by_row(a_zero_point), dtype) @ _centered(b, _by_column(b_zero_point), dtype)


def _exact_conv(
    x: Tensor, w: Tensor, x_zero_point: Tensor, w_zero_point: Tensor, window: Convolving
) -> Tensor:
    w_zero_point = None if w_zero_point is None else _spread(w_zero_point, w, 0)
    dtype = _exact_dtype(x, w, w_zero_point, tuple(range(1, w.ndim)))
    # In float32 it may go by Winograd's method, which rounds.
    if w.shape[1] != 1 and product(w.shape[2:]) != 1:
        dtype = FLOAT64
    x, w = _centered(x, _by_column(x_zero_point), dtype), _centered(w, w_zero_point, dtype)
    return conv(x, w, window=window)


@onnx_op("MatMulInteger", own_dtype=True)
def matmul_integer(A: Tensor, B: Tensor, a_zero_point: Tensor = None, b_zero_point: Tensor = None) -> Tensor:
    return _exact_matmul(A, B, a_zero_point, b_zero_point).astype("int32")


@onnx_op("QLinearMatMul", own_dtype=True)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    factor = _by_row(widened(a_scale)) * _by_column(widened(b_scale)) / _by_row(widened(y_scale))
    sums = _exact_matmul(a, b, a_zero_point, b_zero_point).astype(FLOAT32, copy=False)
    return _saturated(sums * factor, _by_row(y_zero_point), y_zero_point.dtype)


@onnx_op("ConvInteger", own_dtype=True)
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor = None, w_zero_point: Tensor = None, *, window: Convolving
) -> Tensor:
    return _exact_conv(x, w, x_zero_point, w_zero_point, window).astype("int32")


@onnx_op("QLinearConv", own_dtype=True)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    B: Tensor = None,
    *,
    window: Convolving,
) -> Tensor:
    sums = _exact_conv(x, w, x_zero_point, w_zero_point, window).astype(FLOAT32, copy=False)
    sums = sums if B is None else sums + per_channel(B, sums).astype(FLOAT32)
    factor = x_scale.reshape(()) * _spread(w_scale, sums, 1) / y_scale.reshape(())
    return _saturated(sums * factor, y_zero_point.reshape(()), y_zero_point.dtype)
