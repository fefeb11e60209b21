"""Layers that scale data by its own statistics."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from opserve.base.arrays import Array, sum_to_shape, widened
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, exact_quotient, normalize_axis, require_rank, with_dim
from opserve.primitives.layers.pooling import pool_along
from opserve.primitives.layers.windows import Slide
from opserve.primitives.sums import sum_except


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape(with_dim((1,) * rank, axis % rank, vector.shape[0]))


def _mean(array: Array, axes: tuple[int, ...]) -> Array:
    # Unlike `mean`, this doesn't warn of an empty array.
    return array.sum(axis=axes, keepdims=True) / max(1, math.prod(array.shape[axis] for axis in axes))


class Standardized(NamedTuple):
    """Data with mean 0 and variance 1 over some axes, and the statistics that it had."""

    scores: Array
    mean: Array
    variance: Array
    deviation: Array  # with eps
    axes: tuple[int, ...]

    @classmethod
    def of(cls, data: Array, axes: tuple[int, ...], eps: float) -> Self:
        data = widened(data)
        mean = _mean(data, axes)
        scores = data - mean
        variance = _mean(scores * scores, axes)
        deviation = np.sqrt(variance + eps)
        scores /= deviation
        return cls(scores, mean, variance, deviation, axes)

    def affine(self, gamma: Array, beta: Array, axis: int) -> Array:
        output = self.scores * along(gamma, axis, self.scores.ndim)
        output += along(beta, axis, output.ndim)
        return output

    def gradients(self, grad: Array, gamma: Array, axis: int) -> tuple[Array, Array, Array]:
        """Those of the data, gamma and beta, given that of `affine`."""
        grad = widened(grad)
        inner = grad * along(gamma, axis, grad.ndim)
        slope = _mean(inner * self.scores, self.axes)
        inner -= _mean(inner, self.axes)
        inner -= self.scores * slope
        inner /= self.deviation
        return inner, sum_except(grad * self.scores, axis), sum_except(grad, axis)


_STATISTICS = ("output", "mean", "std")


def _statistics_if_asked(output_mean_var: bool) -> Sequence[str]:
    return _STATISTICS if output_mean_var else _STATISTICS[:1]


@builtin(
    "LayerNorm",
    keeps_rows=lambda data, axis: axis % len(data) != 0,
    outputs=_STATISTICS,
    active_outputs=_statistics_if_asked,
)
def layer_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Array:
    """Standardize along one axis, then scale by `gamma` and shift by `beta` along it.

    `output_mean_var` adds the mean and `sqrt(variance + eps)` as outputs, through which no gradient flows.
    """
    standard = Standardized.of(data, (axis,), eps)
    output = standard.affine(gamma, beta, axis)
    return (output, standard.mean, standard.deviation) if output_mean_var else output


@layer_norm.register_shape
def _(data: Shape, *, axis: int) -> dict[str, Shape]:
    axis = normalize_axis(axis, len(data))
    vector, reduced = (data[axis],), with_dim(data, axis, 1)
    return {"gamma": vector, "beta": vector, "output": data, "mean": reduced, "std": reduced}


@layer_norm.register_backward
def _(output_grad: Array, data: Array, gamma: Array, *, axis: int, eps: float) -> Array:
    return Standardized.of(data, (axis,), eps).gradients(output_grad, gamma, axis)


def _grouped(data: Array, groups: int) -> Array:
    """(batch, groups, the rest)."""
    return data.reshape(data.shape[0], groups, math.prod(data.shape[1:]) // max(1, groups))


def _group_gradients(output_grad: Array, data: Array, gamma: Array, *, eps: float) -> Array:
    standard = Standardized.of(_grouped(data, gamma.shape[0]), (2,), eps)
    data_grad, *parameter_grads = standard.gradients(_grouped(output_grad, gamma.shape[0]), gamma, 1)
    return data_grad.reshape(data.shape), *parameter_grads


@builtin("GroupNorm", outputs=_STATISTICS, active_outputs=_statistics_if_asked)
def group_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    *,
    num_groups: Positive = 1,
    eps: float = 1e-5,
    output_mean_var: bool = False,
) -> Array:
    """Standardize each group of channels in each sample. `gamma` and `beta` have one value per group.

    `output_mean_var` adds the mean and `sqrt(variance + eps)` as outputs, through which no gradient flows.
    """
    standard = Standardized.of(_grouped(data, num_groups), (2,), eps)
    output = standard.affine(gamma, beta, 1).reshape(data.shape)
    return (output, standard.mean[..., 0], standard.deviation[..., 0]) if output_mean_var else output


@group_norm.register_shape
def _(data: Shape, *, num_groups: int) -> dict[str, Shape]:
    require_rank(data, "data", at_least=3)
    exact_quotient(data[1], num_groups, f"with num_groups={num_groups}, the channels of data")
    vector, reduced = (num_groups,), (data[0], num_groups)
    return {"gamma": vector, "beta": vector, "output": data, "mean": reduced, "std": reduced}


group_norm.register_backward(_group_gradients)


@builtin("InstanceNorm", keeps_rows=lambda: True)
def instance_norm(data: Array, gamma: Array, beta: Array, *, eps: float = 1e-3) -> Array:
    """Standardize each channel of each sample, then scale by `gamma` and shift by `beta`."""
    return (
        Standardized.of(_grouped(data, gamma.shape[0]), (2,), eps).affine(gamma, beta, 1).reshape(data.shape)
    )


@instance_norm.register_shape
def _(data: Shape) -> dict[str, Shape]:
    require_rank(data, "data", at_least=3)
    return {"gamma": (data[1],), "beta": (data[1],), "output": data}


instance_norm.register_backward(_group_gradients)


def _l2_norm(data: Array, mode: str, eps: float) -> Array:
    axes = {"instance": range(1, data.ndim), "channel": [1], "spatial": range(2, data.ndim)}[mode]
    return np.sqrt(np.square(widened(data)).sum(axis=tuple(axes), keepdims=True) + eps)


@builtin("L2Normalization", shape="(...)->(...)")
def l2_normalization(
    data: Array, *, eps: float = 1e-10, mode: Literal["instance", "channel", "spatial"] = "instance"
) -> Array:
    """Divide by `sqrt(sum(x ** 2) + eps)`, summed over each sample, over the channels or over space."""
    return data / _l2_norm(data, mode, eps)


@l2_normalization.register_shape
def _(data: Shape, *, mode: str) -> Shape:
    require_rank(data, f"in mode {mode!r}, data", at_least={"instance": 1, "channel": 2, "spatial": 3}[mode])
    return data


@l2_normalization.register_backward
def _(grad: Array, data: Array, *, mode: str, eps: float) -> Array:
    norm = _l2_norm(data, mode, eps)
    unit = data / norm
    return (grad - unit * sum_to_shape(grad * unit, norm.shape)) / norm


def _neighbor_sums(data: Array, nsize: int) -> Array:
    channels = data.shape[1]
    return pool_along(data, 1, Slide(size=channels, positions=channels, before=nsize // 2, kernel=nsize))


def _lrn_base(data: Array, nsize: int, alpha: float, knorm: float) -> Array:
    return knorm + alpha / nsize * _neighbor_sums(np.square(widened(data)), nsize)


@builtin("LRN")
def lrn(
    data: Array, *, nsize: Positive, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2.0
) -> Array:
    """Divide by `(knorm + alpha / nsize * s) ** beta`, with s the sum of squares of `nsize` channels."""
    return data * _lrn_base(data, nsize, alpha, knorm) ** -beta


@lrn.register_shape
def _(data: Shape, *, nsize: int) -> Shape:
    if nsize % 2 == 0:
        raise InvalidInput(f"nsize must be odd, got {nsize}")
    require_rank(data, "data", at_least=2)
    return data


@lrn.register_backward
def _(grad: Array, data: Array, *, nsize: int, alpha: float, beta: float, knorm: float) -> Array:
    base = _lrn_base(data, nsize, alpha, knorm)
    direct = grad * base**-beta
    return direct - 2 * beta * alpha / nsize * data * _neighbor_sums(direct * data / base, nsize)
