"""GELU, with the sums around it."""

from opserve.dialects.onnx.operators.activations import gelu
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.tracing.dispatch import Tensor


@onnx_op("com.microsoft::FastGelu")
def fast_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")
