"""Batches of sequences with different lengths. Time is axis 0 or 1, and the batch is the other of the two."""

from typing import Any, Literal

from opserve.base.arrays import Array, Namespace, namespace
from opserve.operators.builtin import Options, builtin
from opserve.operators.shapes import Shape, require, require_rank, with_dim
from opserve.primitives.positions import checked, whole_numbers

_OPTIONS: Options = {
    "accepts": "numbers",
    "indices": ["sequence_length"],
    "arguments": lambda use_sequence_length: ["data", "sequence_length"] if use_sequence_length else ["data"],
}


def _shapes(data: Shape, *, axis: int) -> dict[str, Shape]:
    require_rank(data, "data", at_least=2)
    return {"sequence_length": (data[1 - axis],), "output": data}


def _masked(data: Array, lengths: Array | None, axis: int, value: float) -> Array:
    if lengths is None or not data.size:
        return data
    xp = namespace(data)
    within = xp.arange(data.shape[axis])[:, None] < whole_numbers(lengths)
    within = within.swapaxes(0, axis).reshape(data.shape[:2] + (1,) * (data.ndim - 2))
    return xp.where(within, data, xp.full((), value, data.dtype))


@builtin("SequenceMask", **_OPTIONS)
def sequence_mask(
    data: Array,
    sequence_length: Array,
    *,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: Literal[0, 1] = 0,
) -> Array:
    """Put `value` in every step past the end of its sequence."""
    return _masked(data, sequence_length, axis, value)


sequence_mask.register_shape(_shapes)
sequence_mask.gradient("data")(lambda grad, sequence_length, axis: _masked(grad, sequence_length, axis, 0))


def _last_steps(lengths: Array | None, steps: int) -> Any:
    """The index of each sequence's last step, in data that has time first."""
    if lengths is None:
        return -1
    return checked(lengths, 1, steps, "sequence_length") - 1, namespace(lengths).arange(len(lengths))


@builtin("SequenceLast", **_OPTIONS)
def sequence_last(
    data: Array, sequence_length: Array, *, use_sequence_length: bool = False, axis: Literal[0, 1] = 0
) -> Array:
    """The last step of each sequence."""
    return data.swapaxes(0, axis)[_last_steps(sequence_length, data.shape[axis])]


@sequence_last.register_shape
def _(data: Shape, *, axis: int) -> dict[str, Shape]:
    shapes = _shapes(data, axis=axis)
    require(data[axis] >= 1, f"data must have at least one step along axis {axis}, got 0")
    return shapes | {"output": with_dim(data, axis)}


@sequence_last.gradient("data")
def _(grad: Array, sequence_length: Array, data_shape: Shape, *, axis: int, xp: Namespace) -> Array:
    whole = xp.zeros(data_shape, grad.dtype)
    whole.swapaxes(0, axis)[_last_steps(sequence_length, whole.shape[axis])] = grad
    return whole


def _reversed(data: Array, lengths: Array | None, axis: int) -> Array:
    xp = namespace(data)
    if lengths is None or not data.size:
        return xp.flip(data, axis)
    lengths = checked(lengths, 0, data.shape[axis], "sequence_length")
    steps = xp.arange(data.shape[axis])[:, None]
    source = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return data.swapaxes(0, axis)[source, xp.arange(len(lengths))].swapaxes(0, axis)


@builtin("SequenceReverse", **_OPTIONS | {"differs": "Time may be axis 1 too; MXNet takes only 0."})
def sequence_reverse(
    data: Array, sequence_length: Array, *, use_sequence_length: bool = False, axis: Literal[0, 1] = 0
) -> Array:
    """Reverse each sequence. The steps past its end stay where they are."""
    return _reversed(data, sequence_length, axis)


sequence_reverse.register_shape(_shapes)
sequence_reverse.gradient("data")(lambda grad, sequence_length, axis: _reversed(grad, sequence_length, axis))
