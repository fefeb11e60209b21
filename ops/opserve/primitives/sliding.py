"""Sliding windows along one axis, as a view, and the sum that is their gradient."""

from opserve.base.arrays import Array, Namespace, widened
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.kwargs import Extent
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, normalize_axis, require, require_rank, with_dim


@builtin("np::windows", accepts="anything", traits=Traits(moves="view"), maps=along("axis"))
def windows(data: Array, *, width: Extent, axis: int, output_shape: Shape, xp: Namespace) -> Array:
    """Each run of `width` neighbours. The axis becomes two: where a run starts, and the place within it."""
    return xp.lib.stride_tricks.as_strided(data, output_shape, window_strides(data.strides, axis))


def window_strides(strides: tuple[int, ...], axis: int) -> tuple[int, ...]:
    axis %= len(strides)
    return *strides[: axis + 1], *strides[axis:]


@windows.register_shape
def _(data: Shape, *, width: Extent, axis: int) -> Shape:
    axis = normalize_axis(axis, len(data))
    for room in width, data[axis] - width:
        require(room >= 0, f"a window of {width} doesn't fit along axis {axis}")
    return with_dim(data, axis, data[axis] - width + 1, width)


@builtin("np::overlap_add", accepts="anything", maps=along("axis"))
def overlap_add(data: Array, *, axis: int, output_shape: Shape, xp: Namespace) -> Array:
    """The sum of windows that each start a place later. `axis` counts them; the next runs along each."""
    total = widened(xp.zeros(output_shape, data.dtype))
    target = xp.moveaxis(total, axis, 0)
    parts = xp.moveaxis(data, (axis % total.ndim, axis % total.ndim + 1), (0, 1))
    # The two axes play the same part, so the loop takes the shorter.
    parts = parts if parts.shape[0] <= parts.shape[1] else parts.swapaxes(0, 1)
    for start in range(parts.shape[0]):
        target[start : start + parts.shape[1]] += parts[start]
    return total


@overlap_add.register_shape
def _(data: Shape, *, axis: int) -> Shape:
    require_rank(data, "data", at_least=2)
    axis = normalize_axis(axis, len(data) - 1)
    require(data[axis] >= 1, "there must be at least one window")
    return (*data[:axis], data[axis] + data[axis + 1] - 1, *data[axis + 2 :])


windows.register_backward(lambda grad, *, axis: applied(overlap_add, grad, axis=axis))


@overlap_add.register_backward
def _(grad: Array, data_shape: Shape, *, axis: int) -> Array:
    return applied(windows, grad, width=data_shape[axis % grad.ndim + 1], axis=axis)
