"""Operators on 8-bit codes. Products are the standard ones; the rest convert, compute and convert back."""

from collections.abc import Callable
from functools import partial

from opserve.base.arrays import FLOAT32, widened
from opserve.dialects.onnx.operators.activations import leaky_relu, softmax
from opserve.dialects.onnx.operators.convolution import Convolving
from opserve.dialects.onnx.operators.microsoft.activations import biased
from opserve.dialects.onnx.operators.microsoft.layers import from_channels_last, to_channels_last
from opserve.dialects.onnx.operators.operator import ELEMENT_NUMBERS, onnx_op
from opserve.dialects.onnx.operators.pooling import average_pool, global_average_pool
from opserve.dialects.onnx.operators.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
)
from opserve.dialects.onnx.operators.recurrent import Recurring, lstm_cell
from opserve.dialects.onnx.operators.windows import Sliding
from opserve.operators.shapes import require
from opserve.primitives.layers.windows import Steps
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.symbolic import numpy as np

# These had 16 and 4 bits before the standard ones did.
onnx_op("com.microsoft::QuantizeLinear", own_dtype=True)(quantize_linear)
onnx_op("com.microsoft::DequantizeLinear", own_dtype=True)(dequantize_linear)


def _codes(y: Tensor, scale: Tensor, zero_point: Tensor, like: Tensor) -> Tensor:
    return quantize_linear(y, scale, zero_point, output_dtype=ELEMENT_NUMBERS[like.dtype])


@onnx_op("com.microsoft::MatMulIntegerToFloat", own_dtype=True)
def matmul_integer_to_float(
    A: Tensor,
    B: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor = None,
    b_zero_point: Tensor = None,
    bias: Tensor = None,
) -> Tensor:
    sums = matmul_integer(A, B, a_zero_point, b_zero_point).astype(FLOAT32)
    return biased(sums * (widened(a_scale) * widened(b_scale)), bias).astype(a_scale.dtype, copy=False)


@onnx_op("com.microsoft::DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    A: Tensor, B: Tensor, b_scale: Tensor, b_zero_point: Tensor = None, bias: Tensor = None
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize_linear(A)
    return matmul_integer_to_float(codes, B, scale, b_scale, zero_point, b_zero_point, bias)


@onnx_op("com.microsoft::QGemm", own_dtype=True)
def quantized_gemm(
    A: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    B: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    C: Tensor = None,
    y_scale: Tensor = None,
    y_zero_point: Tensor = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """Without `y_scale` it gives floats."""
    sums = matmul_integer(A.T if transA else A, B.T if transB else B, a_zero_point, b_zero_point)
    y = biased(sums.astype(FLOAT32), None if C is None else C.astype(FLOAT32)) * (alpha * a_scale * b_scale)
    return y if y_scale is None else quantize_linear(y, y_scale, y_zero_point)


@onnx_op("com.microsoft::QLinearConv", own_dtype=True)
def qlinear_conv_in_any_layout(
    x: Tensor, *others: Tensor, window: Convolving, channels_last: int = 0
) -> Tensor:
    y = qlinear_conv(from_channels_last(x, channels_last), *others, window=window)
    return to_channels_last(y, channels_last)


@onnx_op("com.microsoft::DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor = None,
    sequence_lens: Tensor = None,
    initial_h: Tensor = None,
    initial_c: Tensor = None,
    P: Tensor = None,
    W_scale: Tensor = None,
    W_zero_point: Tensor = None,
    R_scale: Tensor = None,
    R_zero_point: Tensor = None,
    *,
    layer: Recurring,
    input_forget: int = 0,
) -> list[Tensor]:
    """The whole input is rounded to 8 bits once, and the hidden state at each step."""

    def rounded(x: Tensor) -> Tensor:
        return dequantize_linear(*dynamic_quantize_linear(x))

    def weights(codes: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero_point = (x.reshape(codes.shape[0], 1, -1) for x in parameters)
        return ((codes.astype(FLOAT32) - zero_point.astype(FLOAT32)) * scale).mT

    W, R = weights(W, W_scale, W_zero_point), weights(R, R_scale, R_zero_point)
    cell = lstm_cell(input_forget, rounded, is_usual=False)
    return layer.run(cell, rounded(X), W, R, B, sequence_lens, [initial_h, initial_c], P)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def binary(
        A: Tensor,
        A_scale: Tensor,
        A_zero_point: Tensor = None,
        B: Tensor = None,
        B_scale: Tensor = None,
        B_zero_point: Tensor = None,
        C_scale: Tensor = None,
        C_zero_point: Tensor = None,
    ) -> Tensor:
        y = function(dequantize_linear(A, A_scale, A_zero_point), dequantize_linear(B, B_scale, B_zero_point))
        return _codes(y, C_scale, C_zero_point, A)

    return binary


onnx_op("com.microsoft::QLinearAdd")(_binary(np.add))
onnx_op("com.microsoft::QLinearMul")(_binary(np.multiply))


def _on_numbers(
    function: Callable[[Tensor], Tensor], x: Tensor, parameters: tuple[Tensor, ...], channels_last: int = 0
) -> Tensor:
    """`parameters` are the input's scale and zero point, and then the output's."""
    require(len(parameters) in (3, 4), "it needs a scale for its input, and one for its output")
    x_scale, x_zero_point, y_scale, y_zero_point = (*parameters, None)[:4]
    y = function(dequantize_linear(from_channels_last(x, channels_last), x_scale, x_zero_point))
    return to_channels_last(_codes(y, y_scale, y_zero_point, x), channels_last)


@onnx_op("com.microsoft::QLinearSigmoid")
def qlinear_sigmoid(X: Tensor, *parameters: Tensor) -> Tensor:
    return _on_numbers(lambda x: elementwise("expit", x), X, parameters)


@onnx_op("com.microsoft::QLinearLeakyRelu")
def qlinear_leaky_relu(X: Tensor, *parameters: Tensor, alpha: float = 0.009999999776482582) -> Tensor:
    return _on_numbers(lambda x: leaky_relu(x, alpha=alpha), X, parameters)


@onnx_op("com.microsoft::QLinearSoftmax")
def qlinear_softmax(X: Tensor, *parameters: Tensor, axis: int = -1, opset_: int) -> Tensor:
    return _on_numbers(lambda x: softmax(x, axis=axis, opset=opset_), X, parameters)


@onnx_op("com.microsoft::QLinearReduceMean")
def qlinear_reduce_mean(X: Tensor, *parameters: Tensor, axes: tuple[int, ...], keepdims: int) -> Tensor:
    return _on_numbers(lambda x: x.mean(axes or None, keepdims=bool(keepdims)), X, parameters)


@onnx_op("com.microsoft::QLinearGlobalAveragePool")
def qlinear_global_average_pool(X: Tensor, *parameters: Tensor, channels_last: int = 0) -> Tensor:
    return _on_numbers(global_average_pool, X, parameters, channels_last)


@onnx_op("com.microsoft::QLinearAveragePool")
def qlinear_average_pool(
    X: Tensor,
    *parameters: Tensor,
    window: Sliding,
    kernel_shape: Steps,
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    pool = partial(
        average_pool,
        window=window,
        kernel_shape=kernel_shape,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
    )
    return _on_numbers(pool, X, parameters, channels_last)


def _numbers_of(triples: tuple[Tensor, ...]) -> list[Tensor]:
    """From each tensor's codes, scale and zero point in turn."""
    require(len(triples) % 3 == 0, "each input needs a scale and a zero point")
    return [dequantize_linear(*triples[start : start + 3]) for start in range(0, len(triples), 3)]


@onnx_op("com.microsoft::QLinearConcat", own_dtype=True)
def qlinear_concat(Y_scale: Tensor, Y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    return quantize_linear(np.concatenate(_numbers_of(inputs), axis), Y_scale, Y_zero_point)


@onnx_op("com.microsoft::QLinearWhere", own_dtype=True)
def qlinear_where(condition: Tensor, *inputs: Tensor) -> Tensor:
    return quantize_linear(np.where(condition, *_numbers_of(inputs[:6])), *inputs[6:])
