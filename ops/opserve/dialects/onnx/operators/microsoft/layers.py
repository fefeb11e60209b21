"""Products and convolutions, with the transposes before them and the activation after."""

from opserve.dialects.onnx.operators.arithmetic import gemm
from opserve.dialects.onnx.operators.convolution import Convolving, conv
from opserve.dialects.onnx.operators.microsoft.activations import activated, biased, fast_gelu
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.pooling import max_pool
from opserve.dialects.onnx.operators.windows import Sliding
from opserve.primitives.layers.windows import Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np


def from_channels_last(x: Tensor, is_last: int = 1) -> Tensor:
    return np.moveaxis(x, -1, 1) if is_last else x


def to_channels_last(x: Tensor, is_last: int = 1) -> Tensor:
    return np.moveaxis(x, 1, -1) if is_last else x


def _operand(x: Tensor, is_transposed: int, has_rows_first: int) -> Tensor:
    x = np.moveaxis(x, 0, -2) if has_rows_first else x
    return x.mT if is_transposed and x.ndim > 1 else x


@onnx_op("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    A: Tensor,
    B: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    return gemm(_operand(A, transA, transBatchA), _operand(B, transB, transBatchB), alpha=alpha)


@onnx_op("com.microsoft::FusedGemm")
def fused_gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(A, B, C, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@onnx_op("com.microsoft::GemmFastGelu")
def gemm_fast_gelu(X: Tensor, W: Tensor, bias: Tensor = None) -> Tensor:
    return fast_gelu(X @ W, bias)


@onnx_op("com.microsoft::FusedConv")
def fused_conv(
    X: Tensor,
    W: Tensor,
    B: Tensor = None,
    Z: Tensor = None,
    *,
    window: Convolving,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
) -> Tensor:
    return activated(biased(conv(X, W, B, window=window), Z), activation, *activation_params)


@onnx_op("com.microsoft::NhwcConv")
def nhwc_conv(X: Tensor, W: Tensor, B: Tensor = None, *, window: Convolving) -> Tensor:
    return to_channels_last(conv(from_channels_last(X), from_channels_last(W), B, window=window))


@onnx_op("com.microsoft::NhwcMaxPool")
def nhwc_max_pool(x: Tensor, *, window: Sliding, kernel_shape: Steps, ceil_mode: int = 0) -> Tensor:
    x = from_channels_last(x)
    return to_channels_last(max_pool(x, window=window, kernel_shape=kernel_shape, ceil_mode=ceil_mode))
