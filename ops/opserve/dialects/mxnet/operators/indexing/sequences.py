"""Batches of sequences with different lengths. Time is axis 0 or 1, and the batch is the other of the two."""

from typing import Any, Literal

from opserve.base.arrays import Array, Namespace
from opserve.composites.derived import derived
from opserve.operators.builtin import Options
from opserve.operators.call import applied
from opserve.operators.shapes import Shape, require, require_rank, with_dim
from opserve.primitives.positions import checked, within

_OPTIONS: Options = {
    "accepts": "numbers",
    "indices": ["sequence_length"],
    "arguments": lambda use_sequence_length: ["data", "sequence_length"] if use_sequence_length else ["data"],
}


def _shapes(data: Shape, *, axis: int) -> dict[str, Shape]:
    require_rank(data, "data", at_least=2)
    return {"sequence_length": (data[1 - axis],), "output": data}


@derived("SequenceMask", **_OPTIONS)
def sequence_mask(
    data: Array,
    sequence_length: Array,
    *,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: Literal[0, 1] = 0,
    xp: Namespace,
) -> Array:
    """Put `value` in every step past the end of its sequence."""
    if sequence_length is None:
        return data
    lengths = within(sequence_length, low=0, high=data.shape[axis], mode="clip")
    is_kept = (xp.arange(data.shape[axis])[:, None] < lengths).swapaxes(0, axis)
    return xp.where(is_kept[..., *[None] * (data.ndim - 2)], data, xp.full((), value, data.dtype))


sequence_mask.register_shape(_shapes)


@derived("SequenceLast", **_OPTIONS)
def sequence_last(
    data: Array,
    sequence_length: Array,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0, 1] = 0,
    xp: Namespace,
) -> Array:
    """The last step of each sequence."""
    if sequence_length is None:
        return data.swapaxes(0, axis)[-1]
    lengths = checked(sequence_length, 1, data.shape[axis], "sequence_length")
    return data.swapaxes(0, axis)[lengths - 1, xp.arange(lengths.size)]


@sequence_last.register_shape
def _(data: Shape, *, axis: int) -> dict[str, Shape]:
    shapes = _shapes(data, axis=axis)
    require(data[axis] >= 1, f"data must have at least one step along axis {axis}, got 0")
    return shapes | {"output": with_dim(data, axis)}


@derived("SequenceReverse", **_OPTIONS | {"differs": "Time may be axis 1 too; MXNet takes only 0."})
def sequence_reverse(
    data: Array,
    sequence_length: Array,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0, 1] = 0,
    xp: Namespace,
) -> Array:
    """Reverse each sequence. The steps past its end stay where they are."""
    if sequence_length is None:
        return xp.flip(data, axis)
    lengths = checked(sequence_length, 0, data.shape[axis], "sequence_length")
    steps = xp.arange(data.shape[axis])[:, None]
    source = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return data.swapaxes(0, axis)[source, xp.arange(lengths.size)].swapaxes(0, axis)


sequence_reverse.register_shape(_shapes)


@sequence_reverse.gradient("data", when=lambda use_sequence_length: use_sequence_length)
def _(grad: Array, sequence_length: Array, **kwargs: Any) -> Array:
    """It is its own inverse, which is quicker than the trace's scatter."""
    return applied(sequence_reverse, grad, sequence_length, **kwargs)
