"""Layers that scale data by statistics."""

from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.layers import has_kernels, window_sums
from opserve.operators.call import Call
from opserve.operators.shapes import product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np


def _moved(data: Tensor, source: int, destination: int) -> Tensor:
    return data if (source - destination) % data.ndim == 0 else np.moveaxis(data, source, destination)


def _statistics(data: Tensor, axis: int, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the deviation."""
    mean = widened(data).mean(axis, keepdims=True)
    return mean, np.sqrt(np.square(data - mean).mean(axis, keepdims=True) + eps)


@exports("BatchNorm", "_contrib_SyncBatchNorm")
def batch_norm(data: Tensor, *parameters: Tensor, eps: float, fix_gamma: bool, call: Call) -> list[Tensor]:
    axis, columns = call.kwargs.get("axis", 1), widened(data)
    gamma, beta, mean, variance = (x.astype(columns.dtype, copy=False) for x in parameters)
    gamma = np.ones(gamma.shape, gamma.dtype) if fix_gamma else gamma
    columns = columns[None] if data.ndim == 1 else _moved(columns, axis, 1)
    output = emit("BatchNormalization", columns, gamma, beta, mean, variance, epsilon=eps)
    spread = 1 / np.sqrt(variance + eps) if call.operator.name == "BatchNorm" else variance
    return [output[0] if data.ndim == 1 else _moved(output, 1, axis), mean, spread]


@exports("LayerNorm")
def layer_norm(data: Tensor, gamma: Tensor, beta: Tensor, *, axis: int, eps: float) -> list[Tensor]:
    output = emit("LayerNormalization", _moved(data, axis, -1), gamma, beta, epsilon=eps)
    return [_moved(output, -1, axis), *_statistics(data, axis, eps)]


@exports("InstanceNorm", "GroupNorm")
def group_norm(data: Tensor, gamma: Tensor, beta: Tensor, *, eps: float, outputs: Any) -> list[Tensor]:
    """Both have a gamma for each group."""
    batch, channels, *sizes = data.shape
    groups = data.reshape(batch, gamma.size, channels // gamma.size * product(sizes))
    mean, deviation = _statistics(groups, 2, eps)
    if has_kernels(data):
        output = emit(
            "InstanceNormalization", data if channels == gamma.size else groups, gamma, beta, epsilon=eps
        )
    else:
        output = (groups - mean) / deviation * gamma[:, None] + beta[:, None]
    return [output.reshape(data.shape), mean[..., 0], deviation[..., 0]]


@exports("LRN")
def lrn(data: Tensor, *, nsize: int, alpha: float, beta: float, knorm: float) -> Tensor:
    if has_kernels(data) and data.ndim == 4 and min(alpha, beta) > 0:  # as runtimes demand
        return emit("LRN", data, size=nsize, alpha=alpha, beta=beta, bias=knorm)
    channels = np.arange(data.shape[1])
    are_near = (abs(channels[:, None] - channels) <= nsize // 2).astype(widened(data).dtype)
    sums = _moved(window_sums(lambda x: x @ are_near, np.square(widened(_moved(data, 1, -1)))), -1, 1)
    return data * (knorm + alpha / nsize * sums) ** -beta
