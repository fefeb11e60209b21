"""Activation functions, and softmax with its relatives."""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.shapes import flatten
from opserve.operators.shapes import merge, normalize_axis, require
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.functions.creation import positions
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Approximation: TypeAlias = Literal["none", "tanh"]


@onnx_op("Relu")
def relu(x: Tensor) -> Tensor:
    return apply("relu", x) if x.dtype.kind == "f" else np.maximum(x, 0)


@onnx_op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return apply("LeakyReLU", x, act_type="leaky", slope=alpha)


@onnx_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return np.where(x > 0, x, x * slope)


@onnx_op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return np.where(x > alpha, x, 0)


@onnx_op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply("LeakyReLU", x, act_type="elu", slope=alpha)


@onnx_op("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@onnx_op("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(widened(x), 0) / alpha))


@onnx_op("Gelu")
def gelu(x: Tensor, *, approximate: Approximation = "none") -> Tensor:
    x = widened(x)
    if approximate == "none":
        return apply("LeakyReLU", x, act_type="gelu")
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@onnx_op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * elementwise("expit", x if alpha == 1 else alpha * x)


def _gated(gate: Tensor, values: Tensor) -> Tensor:
    require(merge(gate.shape, values.shape) is not None, "the gate and the values must have one shape")
    return gate * values


@onnx_op("GeGLU")
def geglu(a: Tensor, b: Tensor, *, approximate: Approximation = "none") -> Tensor:
    return _gated(gelu(a, approximate=approximate), b)


@onnx_op("SwiGLU")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish(a, alpha=alpha), b)


@onnx_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return apply("clip", alpha * x + beta, a_min=0.0, a_max=1.0)


@onnx_op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@onnx_op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return apply("Activation", x, act_type="softrelu")


@onnx_op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return apply("Activation", x, act_type="softsign")


@onnx_op("Mish")
def mish(x: Tensor) -> Tensor:
    return x * np.tanh(softplus(x))


@onnx_op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return x if 0 in x.shape else x.argmax(axis, keepdims=True) == positions(x.shape[axis], axis, x.ndim)


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def along_axis(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        """Before operator set 13, all axes from `axis` on count as one."""
        place = normalize_axis((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
        if opset >= 13 or place == x.ndim - 1:
            return function(x, place)
        return function(flatten(x, axis=place), 1).reshape(x.shape)

    return along_axis


softmax = onnx_op("Softmax")(_along_axis(lambda x, axis: apply("softmax", x, axis=axis)))
onnx_op("LogSoftmax")(_along_axis(lambda x, axis: apply("log_softmax", x, axis=axis)))
onnx_op("Hardmax")(_along_axis(_hardmax))
