"""What reductions share: the axes that they take, and gradients spread back over those."""

import math
from typing import TypeAlias

from opserve.base.arrays import Array, namespace, widened
from opserve.operators.shapes import Shape, normalize_axes, require, show

Axes: TypeAlias = tuple[int, ...]


def remaining_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    return tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keepdims or axis not in axes)


def require_elements(shape: Shape, axes: Axes) -> None:
    for axis in axes:
        require(shape[axis] >= 1, f"data must not be empty along axis {axis}, got shape {show(shape)}")


def aligned(reduced: Array, shape: tuple[int, ...], axes: Axes) -> Array:
    """A reduction's output or its gradient, laid out to broadcast against the data."""
    return reduced.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def spread(grad: Array, shape: tuple[int, ...], axis: Axes | None) -> Array:
    """The gradient of a sum, as a view."""
    return namespace(grad).broadcast_to(aligned(grad, shape, normalize_axes(axis, len(shape))), shape)


def shared_out(grad: Array, shape: tuple[int, ...], axis: Axes | None) -> Array:
    """The gradient of a mean, as a view."""
    return spread(widened(grad) / reduced_count(shape, normalize_axes(axis, len(shape))), shape, axis)


def reduced_count(shape: tuple[int, ...], axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)
