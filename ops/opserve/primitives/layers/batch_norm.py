"""Batch normalization."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import Builtin, Options, builtin
from opserve.operators.schema import Aux
from opserve.operators.shapes import Shape, normalize_axis
from opserve.primitives.layers.normalization import Standardized, along
from opserve.primitives.sums import other_axes, sum_except

_PARAMETERS = ("gamma", "beta", "moving_mean", "moving_var")
_OUTPUTS = ("output", "mean", "var")


def _outputs(output_mean_var: bool) -> Sequence[str]:
    return _OUTPUTS if output_mean_var else _OUTPUTS[:1]


def _dtypes(
    data: DType | None,
    gamma: DType | None,
    beta: DType | None,
    moving_mean: DType | None,
    moving_var: DType | None,
    output_mean_var: bool,
) -> list[DType | None] | None:
    """float16 data has float32 parameters and statistics."""
    if data is None:
        return None
    wide = np.promote_types(data, FLOAT32)
    for name, dtype in zip(_PARAMETERS, (gamma, beta, moving_mean, moving_var), strict=True):
        if dtype is not None and dtype not in (data, wide):
            raise InvalidInput(f"{name} must be {wide} for {data} data, got {dtype}; inputs aren't cast")
    return [data, wide, wide] if output_mean_var else [data]


_DIFFERS = (
    "A training forward updates the moving statistics, not backward; `fix_gamma` never writes to gamma."
)
_OPTIONS = Options(
    outputs=_OUTPUTS,
    active_outputs=_outputs,
    mixed=_PARAMETERS,
    dtypes=_dtypes,
    differs=_DIFFERS,
)


def _uses_batch(is_train: bool, use_global_stats: bool) -> bool:
    return is_train and not use_global_stats


def _uses_moving(is_train: bool, use_global_stats: bool) -> bool:
    return not _uses_batch(is_train, use_global_stats)


def _learns_gamma_on_moving(is_train: bool, use_global_stats: bool, fix_gamma: bool) -> bool:
    return _uses_moving(is_train, use_global_stats) and not fix_gamma


def _scale(gamma: Array, fix_gamma: bool) -> Array:
    return namespace(gamma).ones_like(gamma) if fix_gamma else gamma


def _inverse_deviation(variance: Array, eps: float) -> Array:
    return 1 / np.sqrt(widened(variance) + eps)


def _normalize(
    data: Array,
    gamma: Array,
    beta: Array,
    moving: tuple[Array, Array],
    axis: int,
    eps: float,
    momentum: float | None,
) -> tuple[Array, Array, Array]:
    """The output, mean and variance: of the batch if there is a momentum, else the moving ones."""
    if momentum is None or data.size == 0:
        mean, variance = moving
        output = widened(data) - along(mean, axis, data.ndim)
        output *= along(gamma * _inverse_deviation(variance, eps), axis, data.ndim)
        output += along(beta, axis, data.ndim)
        return output, mean.copy(), variance.copy()
    standard = Standardized.of(data, other_axes(axis, data.ndim), eps)
    statistics = standard.mean.ravel(), standard.variance.ravel()
    for state, statistic in zip(moving, statistics, strict=True):
        state[...] = momentum * state + (1 - momentum) * statistic
    return standard.affine(gamma, beta, axis), *statistics


def _keeps_rows(data: Any, axis: int, is_train: bool, use_global_stats: bool, output_mean_var: bool) -> bool:
    return axis % len(data) != 0 and not (_uses_batch(is_train, use_global_stats) or output_mean_var)


@builtin(
    "BatchNorm",
    **_OPTIONS
    | Options(
        keeps_rows=_keeps_rows,
        whole_gradient=lambda is_train: is_train,
        aliases=["BatchNorm_v1"],
        differs=f"{_DIFFERS} The `var` output of `BatchNorm_v1` is that of `BatchNorm`.",
    ),
)
def batch_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Aux,
    moving_var: Aux,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    is_train: bool,
) -> Array:
    """Standardize each channel, then scale by `gamma` (1 with `fix_gamma`) and shift by `beta`.

    Training uses the batch's mean and biased variance and updates the moving ones, unless
    `use_global_stats` is set. `output_mean_var` adds the mean and `1 / sqrt(variance + eps)` as outputs,
    through which no gradient flows. The calibration ranges are notes for quantization, with no effect.
    """
    rate = momentum if _uses_batch(is_train, use_global_stats) else None
    moving = moving_mean, moving_var
    output, mean, variance = _normalize(data, _scale(gamma, fix_gamma), beta, moving, axis, eps, rate)
    return (output, mean, _inverse_deviation(variance, eps)) if output_mean_var else output


@builtin("_contrib_SyncBatchNorm", **_OPTIONS)
def sync_batch_norm(
    data: Array,
    gamma: Array,
    beta: Array,
    moving_mean: Aux,
    moving_var: Aux,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    ndev: int = 1,
    key: str = "",
    is_train: bool,
) -> Array:
    """`BatchNorm` over axis 1, whose `var` output is the variance itself.

    A call has the whole batch on one device, so `ndev` and `key` have no effect.
    """
    rate = momentum if _uses_batch(is_train, use_global_stats) else None
    results = _normalize(data, _scale(gamma, fix_gamma), beta, (moving_mean, moving_var), 1, eps, rate)
    return results if output_mean_var else results[0]


def _add_rules(operator: Builtin) -> None:
    @operator.register_shape
    def _(data: Shape, **kwargs: Any) -> dict[str, Shape]:
        channels = (data[normalize_axis(kwargs.get("axis", 1), len(data))],)
        return dict.fromkeys((*_PARAMETERS, "mean", "var"), channels) | {"output": data}

    @operator.gradient(when=_uses_batch)
    def _(
        output_grad: Array, data: Array, gamma: Array, *, eps: float, fix_gamma: bool, **kwargs: Any
    ) -> Array:
        axis = kwargs.get("axis", 1)
        standard = Standardized.of(data, other_axes(axis, data.ndim), eps)
        data_grad, gamma_grad, beta_grad = standard.gradients(output_grad, _scale(gamma, fix_gamma), axis)
        return data_grad, None if fix_gamma else gamma_grad, beta_grad

    @operator.gradient("data", when=_uses_moving)
    def _(output_grad: Array, gamma: Array, moving_var: Array, *, eps: float, **kwargs: Any) -> Array:
        scale = _scale(gamma, kwargs["fix_gamma"]) * _inverse_deviation(moving_var, eps)
        return output_grad * along(scale, kwargs.get("axis", 1), output_grad.ndim)

    @operator.gradient("gamma", when=_learns_gamma_on_moving)
    def _(output_grad: Array, data: Array, moving_mean: Array, moving_var: Array, **kwargs: Any) -> Array:
        axis = kwargs.get("axis", 1)
        centered = widened(data) - along(moving_mean, axis, data.ndim)
        return sum_except(output_grad * centered, axis) * _inverse_deviation(moving_var, kwargs["eps"])

    @operator.gradient("beta", when=_uses_moving)
    def _(output_grad: Array, **kwargs: Any) -> Array:
        return sum_except(output_grad, kwargs.get("axis", 1))


_add_rules(batch_norm)
_add_rules(sync_batch_norm)


def batchnorm_affine(kwargs: Mapping[str, Any], *parameters: Array) -> tuple[Array, Array]:
    """A BatchNorm in inference as a scale and a shift per channel, in float64."""
    gamma, beta, mean, variance = (parameter.astype("float64") for parameter in parameters)
    with np.errstate(all="ignore"):
        scale = _scale(gamma, kwargs["fix_gamma"]) * _inverse_deviation(variance, kwargs["eps"])
        return scale, beta - mean * scale
