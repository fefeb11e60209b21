"""The fully connected layer."""

import math

from opserve.base.arrays import Array, widened
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, product, require_rank


def layer_arguments(no_bias: bool) -> list[str]:
    return ["data", "weight"] if no_bias else ["data", "weight", "bias"]


def _rows(data: Array, flatten: bool) -> Array:
    """The data as a matrix with a row per sample."""
    split = 1 if flatten else -1
    return widened(data).reshape(math.prod(data.shape[:split]), math.prod(data.shape[split:]))


@builtin(
    "FullyConnected", keeps_rows=lambda data, flatten: flatten or len(data) > 1, arguments=layer_arguments
)
def fully_connected(
    data: Array,
    weight: Array,
    bias: Array,
    *,
    num_hidden: Positive,
    no_bias: bool = False,
    flatten: bool = True,
    output_shape: Shape,
) -> Array:
    """`data @ weight.T + bias`, over all axes after the first or, without `flatten`, over the last."""
    output = _rows(data, flatten) @ widened(weight).T
    if not no_bias:
        output += bias
    return output.reshape(output_shape)


@fully_connected.register_shape
def _(data: Shape, *, num_hidden: int, flatten: bool) -> dict[str, Shape]:
    require_rank(data, "data", at_least=1)
    leading, features = (data[:1], product(data[1:])) if flatten else (data[:-1], data[-1])
    return {"weight": (num_hidden, features), "bias": (num_hidden,), "output": (*leading, num_hidden)}


@fully_connected.gradient("data")
def _(grad: Array, weight: Array, data_shape: Shape) -> Array:
    return (_rows(grad, flatten=False) @ widened(weight)).reshape(data_shape)


@fully_connected.gradient("weight")
def _(grad: Array, data: Array, *, flatten: bool) -> Array:
    return _rows(grad, flatten=False).T @ _rows(data, flatten)


@fully_connected.gradient("bias")
def _(grad: Array) -> Array:
    return _rows(grad, flatten=False).sum(axis=0)
