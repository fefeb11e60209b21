"""Softmax and its relatives."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators import batch as batches
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, normalize_axis, require_rank, with_dim
from opserve.primitives.layers.normalization import along


def _shifted(logits: Array, axis: int) -> Array:
    """A new array whose largest value along the axis is 0, so that `exp` can't overflow."""
    logits = widened(logits)
    return logits - (logits.max(axis=axis, keepdims=True) if logits.size else 0)


def probabilities(logits: Array, axis: int) -> Array:
    weights = _shifted(logits, axis)
    np.exp(weights, out=weights)
    weights /= weights.sum(axis=axis, keepdims=True)
    return weights


def log_probabilities(logits: Array, axis: int) -> Array:
    shifted = _shifted(logits, axis)
    shifted -= np.log(np.exp(shifted).sum(axis=axis, keepdims=True))
    return shifted


def _logits_grad(grad: Array, output: Array, axis: int) -> Array:
    weighted = widened(grad) * output
    weighted -= output * weighted.sum(axis=axis, keepdims=True)
    return weighted


def _tempered(values: Array, temperature: float | None) -> Array:
    return values if temperature in (None, 1) else widened(values) / temperature


def _logits(data: Array, temperature: float | None, dtype: DType | None) -> Array:
    """Tempered, and as precise as the result is to be."""
    wide = data if dtype is None or dtype.itemsize <= data.itemsize else data.astype(dtype)
    return _tempered(wide, temperature)


def _result_dtype(data: DType | None, dtype: DType | None) -> DType | None:
    if dtype is not None and dtype.kind != "f":
        raise InvalidInput(f"dtype must be floating-point, got {dtype}")
    return data if dtype is None else dtype


@builtin(
    "softmax",
    arguments=lambda use_length: ["data", "length"] if use_length else ["data"],
    indices=["length"],
    maps=lambda batch: None if len(batch.inputs) > 1 else batches.along("axis")(batch),
    dtypes=_result_dtype,
)
def softmax(
    data: Array,
    length: Array,
    *,
    axis: int = -1,
    temperature: float | None = None,
    dtype: DType | None = None,
    use_length: bool | None = False,
    xp: Namespace,
) -> Array:
    """`exp(x / temperature)`, scaled to sum to 1 along an axis.

    With `use_length`, only the first `length` elements of each row take part, and the rest are 0.
    """
    logits = _logits(data, temperature, dtype)
    if not use_length:
        return probabilities(logits, axis)
    lengths = length.astype("int64").reshape(with_dim(data.shape, axis % data.ndim, 1))
    counted = along(xp.arange(data.shape[axis]), axis, data.ndim) < lengths
    return xp.where(counted, probabilities(xp.where(counted, logits, -np.inf), axis), 0)


@softmax.register_shape
def _(data: Shape, length: Shape | None = None, *, axis: int) -> dict[str, Shape]:
    rows = with_dim(data, normalize_axis(axis, len(data)))
    return {"length": rows if rows or length == () else (1,), "output": data}


@softmax.gradient("data")
def _(grad: Array, output: Array, *, axis: int, temperature: float | None) -> Array:
    return _tempered(_logits_grad(grad, output, axis), temperature)


def _relative(
    name: str, doc: str, function: Callable[[Array, int], Array], grad: Callable[..., Array]
) -> None:
    """Register an operator with softmax's kwargs. Files carry `use_length` for these too, always false."""

    def forward(
        data: Array,
        *,
        axis: int = -1,
        temperature: float | None = None,
        dtype: DType | None = None,
        use_length: bool | None = False,
    ) -> Array:
        return function(_logits(data, temperature, dtype), axis)

    def shape(data: Shape, *, axis: int, use_length: bool | None) -> Shape:
        if use_length:
            raise InvalidInput("use_length must be false; only softmax takes lengths")
        normalize_axis(axis, len(data))
        return data

    forward.__doc__ = doc
    operator = builtin(name, dtypes=_result_dtype, maps=batches.along("axis"))(forward)
    operator.register_shape(shape)
    operator.register_backward(grad)


def _log_softmax_grad(grad: Array, output: Array, *, axis: int, temperature: float | None) -> Array:
    total = widened(grad).sum(axis=axis, keepdims=True)
    return _tempered(grad - np.exp(widened(output)) * total, temperature)


def _softmin_grad(grad: Array, output: Array, *, axis: int, temperature: float | None) -> Array:
    return _tempered(-_logits_grad(grad, output, axis), temperature)


_relative(
    "log_softmax", "The logarithm of `softmax`, without underflow.", log_probabilities, _log_softmax_grad
)
_relative("softmin", "`softmax` of the negated data.", lambda x, axis: probabilities(-x, axis), _softmin_grad)


_MODE_AXES = {"instance": -1, "channel": 1}


@builtin(
    "SoftmaxActivation",
    differs="In `instance` mode above two dimensions, the gradient is the true one; MXNet's is not.",
)
def softmax_activation(data: Array, *, mode: Literal["instance", "channel"] = "instance") -> Array:
    """Softmax over the last axis (`instance`) or over axis 1 (`channel`)."""
    return probabilities(data, _MODE_AXES[mode])


@softmax_activation.register_shape
def _(data: Shape, *, mode: str) -> Shape:
    require_rank(data, "data", at_least=2 if mode == "channel" else 1)
    return data


@softmax_activation.register_backward
def _(grad: Array, output: Array, *, mode: str) -> Array:
    return _logits_grad(grad, output, _MODE_AXES[mode])
