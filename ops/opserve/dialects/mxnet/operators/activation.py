"""Activation functions."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from opserve.base.arrays import Array, namespace, special, widened
from opserve.base.errors import ShapeMismatch
from opserve.composites.derived import derived
from opserve.dialects.mxnet.operators.unary import ACTIVATIONS
from opserve.operators.builtin import builtin
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, require_rank, same, show
from opserve.primitives.slopes import bell, finite


def _of_type(*names: str) -> Callable[[str], bool]:
    return lambda act_type: act_type in names


@builtin("Activation", shape="(...)->(...)", formula=lambda act_type: ACTIVATIONS[act_type].formula)
def activation(data: Array, *, act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign"]) -> Array:
    """An activation function. `softrelu` is `log(1 + exp(x))`, and `softsign` is `x / (1 + abs(x))`."""
    return ACTIVATIONS[act_type].function(data)


for _name, _row in ACTIVATIONS.items():
    assert _row.gradients[0] is not None
    activation.gradient(when=_of_type(_name))(_row.gradients[0])


_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_ROOT_HALF = math.sqrt(0.5)
_LEAKY_FORMULAS = {
    "leaky": "where(data > 0, data, data * slope)",
    "rrelu": "where(data > 0, data, data * ((lower_bound + upper_bound) / 2))",
    "elu": "where(data > 0, data, slope * expm1(data))",
    "selu": f"{_SELU_SCALE} * where(data > 0, data, {_SELU_ALPHA} * expm1(data))",
    "gelu": f"data * (0.5 + 0.5 * erf(data * {_ROOT_HALF}))",
}


def _draws_slopes(act_type: str, is_train: bool) -> bool:
    return act_type == "rrelu" and is_train


def _rrelu_slopes(data: Array, lower_bound: float, upper_bound: float, rng: Random | None) -> Array:
    share = 0.5 if rng is None else rng.random(data.shape, dtype=np.promote_types(data.dtype, "float32"))
    return lower_bound + (upper_bound - lower_bound) * share


def _aligned(gamma: Shape, rank: int) -> Shape:
    """The shape in which gamma broadcasts: a vector lies along the channels, and all else from the front."""
    if len(gamma) == 1 and rank > 1:
        gamma = (1, *gamma)
    return gamma + (1,) * (rank - len(gamma))


def _leak(data: Array, values: Array, slope: Array) -> Array:
    """The values, scaled by the slope where the data isn't positive."""
    return namespace(data).where(data > 0, values, values * slope)


def _elu(data: Array, alpha: float) -> Array:
    return np.maximum(data, 0) + alpha * np.expm1(np.minimum(data, 0))


@derived(
    "LeakyReLU",
    reads=lambda wrt: ["data", "gamma"] if "data" in wrt else ["data"],
    keeps_rows=lambda gamma: gamma is None or len(gamma) <= 1 or gamma[0] == 1,
    arguments=lambda act_type: ["data", "gamma"] if act_type == "prelu" else ["data"],
    random_when=_draws_slopes,
    formula=lambda act_type, is_train: (
        None if _draws_slopes(act_type, is_train) else _LEAKY_FORMULAS.get(act_type)
    ),
    differs="The gradient is the true one for `selu` and for negative slopes; MXNet's is not. "
    "`rrelu` doesn't give its slopes as a second output.",
)
def leaky_relu(
    data: Array,
    gamma: Array,
    *,
    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    rng: Random,
) -> Array:
    """Rectifiers that let some of the negative side through.

    There, `leaky` has the given `slope` and `prelu` the learned `gamma`, one per channel or one for all.
    `rrelu` draws slopes between the bounds in training, and otherwise takes their mean. `elu` is
    `slope * expm1(x)` there, `selu` is its self-normalizing form, and `gelu` is the exact one, with erf.
    """
    match act_type:
        case "leaky":
            # A maximum has no branches to mispredict, which makes it several times as fast.
            return np.maximum(data, data * slope) if 0 < slope <= 1 else _leak(data, data, slope)
        case "prelu":
            return _leak(data, data, gamma.reshape(_aligned(gamma.shape, data.ndim)))
        case "rrelu":
            return _leak(data, data, _rrelu_slopes(data, lower_bound, upper_bound, rng))
        case "elu":
            return _elu(data, slope)
        case "selu":
            return _SELU_SCALE * _elu(data, _SELU_ALPHA)
        case "gelu":
            return data * (0.5 + 0.5 * special(data).erf(widened(data) * _ROOT_HALF))


@leaky_relu.register_shape
def _(data: Shape, gamma: Shape | None = None, *, act_type: str) -> dict[str, Shape]:
    if act_type != "prelu":
        return {"output": data}
    require_rank(data, "data", at_least=1)
    if gamma is None:
        return {"gamma": data[1:2] or (1,), "output": data}
    if len(gamma) > len(data):
        raise ShapeMismatch(f"gamma {show(gamma)} has more dimensions than data {show(data)}")
    for axis, (slopes, size) in enumerate(zip(_aligned(gamma, len(data)), data, strict=True)):
        if slopes != 1:
            same(slopes, size, f"the sizes of gamma and of axis {axis} of data")
    return {"output": data}


# A trace serves `prelu`. It would halve the others' slopes at 0, miss the draws, or lose the tail of `gelu`.
@leaky_relu.gradient(when=_of_type("leaky"))
def _(grad: Array, data: Array, *, slope: float) -> Array:
    return _leak(data, grad, slope)


@leaky_relu.gradient(when=_of_type("rrelu"))
def _(grad: Array, data: Array, *, lower_bound: float, upper_bound: float, rng: Random) -> Array:
    return _leak(data, grad, _rrelu_slopes(data, lower_bound, upper_bound, rng))


@leaky_relu.gradient(when=_of_type("elu", "selu"))
def _(grad: Array, data: Array, *, act_type: str, slope: float) -> Array:
    alpha, scale = (slope, 1) if act_type == "elu" else (_SELU_ALPHA, _SELU_SCALE)
    return scale * _leak(data, grad, alpha * np.exp(data))


@leaky_relu.gradient(when=_of_type("gelu"))
def _(grad: Array, data: Array) -> Array:
    data = widened(data)
    return grad * (special(data).ndtr(data) + finite(data) * bell(data))
