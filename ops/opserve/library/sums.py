"""The sums that give a gradient to a tensor that was broadcast. They add up float16 in float32."""

from collections.abc import Sequence

from opserve.arrays import Array, sum_to_shape
from opserve.library.precision import widened


def other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis % rank)


def sum_except(grad: Array, axis: int) -> Array:
    """The gradient of a vector that lay along one axis."""
    return widened(grad).sum(axis=other_axes(axis, grad.ndim))


def unbroadcast(grad: Array, shape: Sequence[int]) -> Array:
    """The gradient of a tensor of this shape."""
    return grad if grad.shape == tuple(shape) else sum_to_shape(widened(grad), shape)
