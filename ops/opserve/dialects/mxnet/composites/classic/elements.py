"""Small operators on whole tensors."""

from typing import Any

from opserve.base.arrays import Array
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import require_floats, require_shape
from opserve.operators.builtin import builtin
from opserve.operators.function import as_list
from opserve.operators.own import Traits
from opserve.operators.registry import registry
from opserve.operators.schema import Aux
from opserve.operators.shapes import Shape, exact_quotient, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


@composite("_contrib_quadratic")
def quadratic(data: Tensor, *, a: float = 0.0, b: float = 0.0, c: float = 0.0) -> Tensor:
    """`a * data**2 + b * data + c`."""
    require_floats(data=data)
    return (a * data + b) * data + c


@composite("_contrib_allclose", indices=["a", "b"])
def allclose(
    a: Tensor, b: Tensor, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = True
) -> Tensor:
    """1 if each element of `a` is within `atol + rtol * abs(b)` of that of `b`, and otherwise 0."""
    require_shape(b, "b", a.shape)
    return np.isclose(a, b, rtol, atol, equal_nan).all().astype("uint8")


@composite("_contrib_fft")
def fft(data: Tensor, *, compute_size: int = 128) -> Tensor:
    """The Fourier transform along the last axis, with real and imaginary parts in turn."""
    require_floats(data=data)
    require_rank(data.shape, "data", at_least=2)
    require(data.shape[-1] >= 1, "the last axis can't be empty")
    spectrum = np.fft.fft(data)
    parts = np.stack([spectrum.real, spectrum.imag], -1).astype(data.dtype)
    return parts.reshape(*data.shape[:-1], 2 * data.shape[-1])


@composite("_contrib_ifft")
def ifft(data: Tensor, *, compute_size: int = 128) -> Tensor:
    """The real part of the inverse of `_contrib_fft`, not divided by the length."""
    require_floats(data=data)
    require_rank(data.shape, "data", at_least=2)
    length = exact_quotient(data.shape[-1], 2, "data's last dimension")
    require(length >= 1, "the last axis can't be empty")
    parts = data.reshape(*data.shape[:-1], length, 2)
    return np.fft.ifft(parts[..., 0] + 1j * parts[..., 1], norm="forward").real.astype(data.dtype)


@composite("_identity_with_attr_like_rhs", indices=["rhs"])
def identity_like(lhs: Tensor, rhs: Tensor) -> Tensor:
    """`lhs`, whose shape must be that of `rhs`."""
    require_shape(rhs, "rhs", lhs.shape)
    return lhs


@builtin(
    "IdentityAttachKLSparseReg",
    traits=Traits(training_only=True),
    differs="Backward leaves `moving_avg` as it is.",
)
def sparseness_penalty(
    data: Array,
    moving_avg: Aux,
    *,
    sparseness_target: float = 0.1,
    penalty: float = 1e-3,
    momentum: float = 0.9,
) -> Array:
    """The data as it is. Backward adds a penalty on units whose running mean isn't `sparseness_target`."""
    return data


@sparseness_penalty.register_shape
def _(data: Shape) -> dict[str, Shape]:
    require_rank(data, "data", 2)
    return {"moving_avg": data[1:], "output": data}


@sparseness_penalty.register_backward
def _(
    grad: Array, data: Array, moving_avg: Array, *, sparseness_target: float, penalty: float, momentum: float
) -> Array:
    mean = momentum * moving_avg + (1 - momentum) * data.mean(0)
    return grad + penalty * ((1 - sparseness_target) / (1 - mean) - sparseness_target / mean)


@composite(
    "_contrib_BatchNormWithReLU",
    active_outputs=lambda output_mean_var: ["output", "mean", "var"][: 3 if output_mean_var else 1],
)
def batch_norm_with_relu(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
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
) -> Any:
    """`BatchNorm`, and then `relu`."""
    modes = {"fix_gamma": fix_gamma, "use_global_stats": use_global_stats, "output_mean_var": output_mean_var}
    inputs = data, gamma, beta, moving_mean, moving_var
    output, *statistics = as_list(apply("BatchNorm", *inputs, eps=eps, momentum=momentum, axis=axis, **modes))
    if is_train and not use_global_stats:  # a traced call leaves its states alone
        channels = np.moveaxis(data.astype(moving_mean.dtype), axis, 0).reshape(moving_mean.size, -1)
        moving_mean[...] = momentum * moving_mean + (1 - momentum) * channels.mean(1)
        moving_var[...] = momentum * moving_var + (1 - momentum) * channels.var(1)
    return apply("relu", output), *statistics


# What MXNet puts between devices.
registry.add_builtin(registry.builtins["_copy"], ["_copyto", "_npi_copyto", "_CrossDeviceCopy"])
