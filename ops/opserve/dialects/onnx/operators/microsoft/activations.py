"""GELU with the sums around it, and the activations that fused layers end in."""

from collections.abc import Callable
from functools import partial

from opserve.dialects.onnx.operators import activations as standard
from opserve.dialects.onnx.operators.activations import gelu, swish
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.operators.shapes import exact_quotient
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

# Each with the names of its parameters, in the order in which a fused layer has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Relu": (standard.relu, ()),
    "Tanh": (np.tanh, ()),
    "Sigmoid": (partial(elementwise, "expit"), ()),
    "Softplus": (standard.softplus, ()),
    "Softsign": (standard.softsign, ()),
    "HardSwish": (standard.hard_swish, ()),
    "LeakyRelu": (standard.leaky_relu, ("alpha",)),
    "ThresholdedRelu": (standard.thresholded_relu, ("alpha",)),
    "Elu": (standard.elu, ("alpha",)),
    "Selu": (standard.selu, ("alpha", "gamma")),
    "HardSigmoid": (standard.hard_sigmoid, ("alpha", "beta")),
    "Clip": (partial(apply, "clip"), ("a_min", "a_max")),
}


def activated(x: Tensor, name: str, *in_order: float, **named: float | None) -> Tensor:
    if name not in _ACTIVATIONS:
        unsupported(f"the activation {name!r}")
    function, parameters = _ACTIVATIONS[name]
    given = dict(zip(parameters, in_order, strict=False)) | named
    return function(x, **{key: given[key] for key in parameters if given.get(key) is not None})


def biased(x: Tensor, bias: Tensor) -> Tensor:
    return x if bias is None else x + bias


@onnx_op("com.microsoft::Gelu")
def exact_gelu(x: Tensor) -> Tensor:
    return gelu(x)


@onnx_op("com.microsoft::BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@onnx_op("com.microsoft::FastGelu")
def fast_gelu(x: Tensor, bias: Tensor = None) -> Tensor:
    return gelu(biased(x, bias), approximate="tanh")


@onnx_op("com.microsoft::QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return swish(x, alpha=alpha)


@onnx_op("com.microsoft::BiasSplitGelu")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    x, half = x + bias, exact_quotient(x.shape[-1], 2, "the width")
    return x[..., :half] * gelu(x[..., half:])


@onnx_op("com.microsoft::BiasAdd")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip
