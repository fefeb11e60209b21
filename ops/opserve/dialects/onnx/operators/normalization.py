"""Operators that scale data by statistics: its own, or stored ones."""

from typing import Literal

from opserve.dialects.onnx.operators.operator import element_type, onnx_op, unsupported
from opserve.dialects.onnx.operators.windows import per_channel, slides_over, unfold
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import exact_quotient, normalize_axis, product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

_EPSILON = 9.999999747378752e-06  # 1e-5 as a float32, which attributes are


def widened(x: Tensor, at_least: object = "float32") -> Tensor:
    return x.astype(np.promote_types(x.dtype, at_least), copy=False)


def root(sums: Tensor, p: int) -> Tensor:
    """The last step of a norm, with a gradient of 0 and not infinity at 0."""
    return sums if p == 1 else np.where(sums == 0, 0, np.where(sums == 0, 1, sums) ** (1 / p))


def _moments(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, keepdims=True)
    return mean, np.square(x - mean).mean(axes, keepdims=True)


def _from_axis(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


@onnx_op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = _EPSILON,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    output_count: int,
) -> Tensor:
    """Without `spatial`, the parameters have a value for each element of a sample."""
    if opset < 14 and output_count > 3:
        unsupported("BatchNormalization's saved_mean and saved_var, which ONNX leaves undefined,")
    is_training = training_mode if opset >= 14 else output_count > 1
    if not is_training and x.ndim > 1 and scale.ndim == 1:
        # A layer's kernel absorbs BatchNorm. Its own statistics get no gradient, so they are left neutral.
        dtype = np.promote_types(x.dtype, "float32")
        scale, bias, mean, var = (p.astype(dtype, copy=False) for p in (scale, bias, mean, var))
        gain = scale / np.sqrt(var + epsilon)
        parameters = gain, bias - mean * gain, np.zeros(scale.shape, dtype), np.ones(scale.shape, dtype)
        return apply("BatchNorm", x, *parameters, eps=0, fix_gamma=False, use_global_stats=True)
    x, running = widened(x), []
    center, variance = per_channel(mean, x), per_channel(var, x)
    if is_training:
        center, variance = _moments(x, (0, *range(1 + mean.ndim, x.ndim)))
        running = [
            (momentum * old + (1 - momentum) * new.reshape(old.shape)).astype(old.dtype)
            for old, new in ((mean, center), (var, variance))
        ]
    return (x - center) / np.sqrt(variance + epsilon) * per_channel(scale, x) + per_channel(bias, x), *running


@onnx_op("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON) -> Tensor:
    if x.ndim == 3:  # as exporters spell a group norm; the kernel takes images
        return apply("InstanceNorm", x[:, :, None], scale, bias, eps=epsilon)[:, :, 0]
    return apply("InstanceNorm", x, scale, bias, eps=epsilon)


@onnx_op("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    output_count: int = 1,
) -> Tensor:
    axes = _from_axis(x, axis)
    outer, inner = x.shape[: axes[0]], x.shape[axes[0] :]
    bias = np.zeros_like(scale) if bias is None else bias
    if output_count == 1 and scale.shape == bias.shape == inner:
        if len(inner) == 1:
            return apply("LayerNorm", x, scale, bias, eps=epsilon)
        rows = x.reshape(*outer, product(inner))
        return apply("LayerNorm", rows, scale.ravel(), bias.ravel(), eps=epsilon).reshape(x.shape)
    x = widened(x)
    mean, variance = _moments(x, axes)
    inverse = 1 / np.sqrt(variance + epsilon)
    statistics = (statistic.astype(element_type(stash_type)) for statistic in (mean, inverse))
    return (x - mean) * inverse * scale + bias, *statistics


@onnx_op("RMSNormalization", own_dtype=True)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    wide = widened(x, element_type(stash_type))
    power = np.square(wide).mean(_from_axis(x, axis), keepdims=True)
    return (wide / np.sqrt(power + epsilon)).astype(scale.dtype, copy=False) * scale


@onnx_op("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: Positive,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    """Its parameters were per group before version 21, and are per channel since."""
    members = exact_quotient(x.shape[1], num_groups, "the channels")
    groups = x.reshape(x.shape[0], num_groups, members, product(x.shape[2:]))
    if opset < 21 and scale.shape == (num_groups,):
        return instance_normalization(groups, scale, bias, epsilon=epsilon).reshape(x.shape)
    ones = np.ones(num_groups, x.dtype)
    scores = instance_normalization(groups, ones, 0 * ones, epsilon=epsilon).reshape(x.shape)
    return scores * per_channel(scale, x) + per_channel(bias, x)


@onnx_op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    sums = (abs(widened(x)) ** p).sum(axis, keepdims=True)
    return x / np.where(sums == 0, 1, sums) ** (1 / p)


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Tensor, *, axes: tuple[int, ...] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    mean, variance = _moments(widened(x), axes or tuple(range(x.ndim)))
    return (x - mean) / (root(variance, 2) + epsilon)


@onnx_op("LRN")
def lrn(x: Tensor, *, size: Positive, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if size % 2:
        return apply("LRN", x, nsize=size, alpha=alpha, beta=beta, knorm=bias)
    squares = np.square(widened(x)).reshape(x.shape[0], 1, x.shape[1], product(x.shape[2:]))
    sums = unfold(squares, slides_over(squares.shape[2:], (size, 1), auto_pad="SAME_UPPER")).sum(2)
    return x * (bias + alpha / size * sums.reshape(x.shape)) ** -beta
