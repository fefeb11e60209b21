"""The sums that give a gradient to a vector that was broadcast. They add up float16 in float32."""

from opserve.base.arrays import Array, widened


def other_axes(axis: int, rank: int) -> tuple[int, ...]:
    return tuple(other for other in range(rank) if other != axis % rank)


def sum_except(grad: Array, axis: int) -> Array:
    """The gradient of a vector that lay along one axis."""
    return widened(grad).sum(axis=other_axes(axis, grad.ndim))
