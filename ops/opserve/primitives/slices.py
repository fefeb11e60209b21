"""Slices as indices, their shapes, and their gradients."""

from collections.abc import Sequence
from itertools import zip_longest
from types import EllipsisType
from typing import Any, TypeAlias

from opserve.base.arrays import Array, namespace
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.operators.shapes import (
    Shape,
    broadcast,
    is_negative,
    maximum,
    merge,
    minimum,
    require_rank,
    show,
    slice_length,
)

Index: TypeAlias = tuple[slice | EllipsisType, ...]


def on_axis(axis: int, begin: int | None, end: int | None) -> Index:
    """The index that slices one axis, which may be counted from the back."""
    whole = (slice(None),) * (axis if axis >= 0 else -1 - axis)
    part = slice(begin, end)
    return (*whole, part) if axis >= 0 else (..., part, *whole)


def embed(grad: Array, shape: Shape, index: Index) -> Array:
    """The gradient of `data[index]`: zero everywhere else."""
    whole = namespace(grad).zeros(shape, grad.dtype)
    whole[index] = grad
    return whole


def window_of(begin: Sequence[Any], end: Sequence[Any], step: Sequence[Any]) -> Index:
    """The index that the kwargs of a slice stand for."""
    return (*(slice(*bounds) for bounds in zip_longest(begin, end, step)), ...)


def window_shape(data: Shape, begin: Sequence[Any], end: Sequence[Any], step: Sequence[Any]) -> Shape:
    if 0 in step:
        raise InvalidInput(f"a step can't be 0, got {step}")
    require_rank(data, "data", at_least=max(map(len, (begin, end, step))))
    return tuple(slice_length(*each) for each in zip_longest(data, begin, end, step))


def span_of(size: Any, part: slice) -> tuple[Any, Any, int]:
    """The first element that a slice takes, how many it takes, and its step."""
    begin, step = part.start, part.step or 1
    if begin is None:
        first = 0 if step > 0 else size - 1
    elif is_negative(begin):
        first = maximum(size + begin, 0)
    else:
        first = begin if step > 0 else minimum(begin, size - 1)
    return first, slice_length(size, begin, part.stop, step), step


def stretched(shape: Shape, target: Shape, adds_axes: bool = False) -> Shape:
    """The target, if the shape can be broadcast to it."""
    has_rank = len(shape) <= len(target) if adds_axes else len(shape) == len(target)
    if not has_rank or merge(broadcast(shape, target), target) is None:
        raise ShapeMismatch(f"the shape {show(shape)} can't be broadcast to {show(target)}")
    return target
