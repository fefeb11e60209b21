"""Primitives that rearrange elements."""

from typing import Any, TypeAlias

from opserve.base.arrays import Array, Namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.batch import Batch
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Extent
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Shape,
    exact_quotient,
    normalize_axes,
    normalize_axis,
    product,
    same,
    show,
)
from opserve.primitives.slices import embed, stretched, window_of, window_shape

Bounds: TypeAlias = tuple[Extent | None, ...]
_RESHAPE, _VIEW, _COPY = Traits(moves="reshape"), Traits(moves="view"), Traits(moves="copy")


@builtin("np::reshape", accepts="anything", traits=_RESHAPE)
def reshape(data: Array, *, shape: tuple[Extent, ...], output_shape: Shape) -> Array:
    """The same elements in another shape, of which one size may be -1."""
    return data.reshape(output_shape)


@reshape.register_shape
def _(data: Shape, *, shape: Shape) -> Shape:
    known = [size for size in shape if size != -1]
    if len(shape) - len(known) > 1 or any(isinstance(size, int) and size < 0 for size in known):
        raise InvalidInput(f"a shape may have one -1 and no other negative size, got {show(shape)}")
    if len(known) == len(shape):
        same(product(data), product(shape), f"the sizes of {show(data)} and {show(shape)}")
        return shape
    rest = exact_quotient(
        product(data), product(known), f"for the shape {show(shape)}, the size of {show(data)}"
    )
    return tuple(rest if size == -1 else size for size in shape)


@builtin("np::expand_dims", accepts="anything", traits=_RESHAPE)
def expand_dims(data: Array, *, axis: tuple[int, ...], output_shape: Shape) -> Array:
    """The data with axes of size 1 at these places of the result."""
    return data.reshape(output_shape)


@expand_dims.register_shape
def _(data: Shape, *, axis: tuple[int, ...]) -> Shape:
    rank, sizes = len(data) + len(axis), iter(data)
    new = normalize_axes(axis, rank)
    return tuple(1 if place in new else next(sizes) for place in range(rank))


@builtin("np::squeeze", accepts="anything", traits=_RESHAPE)
def squeeze(data: Array, *, axis: tuple[int, ...], output_shape: Shape) -> Array:
    """The data without these axes, whose size must be 1."""
    return data.reshape(output_shape)


@squeeze.register_shape
def _(data: Shape, *, axis: tuple[int, ...]) -> Shape:
    dropped = normalize_axes(axis, len(data))
    for place in dropped:
        same(data[place], 1, f"to be dropped, axis {place} of {show(data)} and 1")
    return tuple(size for place, size in enumerate(data) if place not in dropped)


for _operator in reshape, expand_dims, squeeze:
    _operator.register_backward(lambda grad, data_shape: grad.reshape(data_shape))


@builtin("np::broadcast_to", accepts="anything", traits=_COPY)
def broadcast_to(data: Array, *, shape: tuple[Extent, ...], xp: Namespace) -> Array:
    """The data, repeated along new leading axes and along those of size 1."""
    return xp.broadcast_to(data, shape)


broadcast_to.register_shape(lambda data, *, shape: stretched(data, shape, adds_axes=True))
broadcast_to.register_backward(lambda grad, data_shape: sum_to_shape(grad, data_shape))


@broadcast_to.register_map
def _(batch: Batch) -> Array:
    shape = batch.specs[0].shape
    return batch.apply(batch.padded(0, len(shape)), shape=(batch.count, *shape))


def _in_every_row(batch: Batch, *inputs: Array) -> Array:
    begin, end, step = map(batch.call.kwargs.get, ("begin", "end", "step"))
    return batch.apply(*inputs, begin=(None, *begin), end=(None, *end), step=(1, *step))


@builtin("np::slice", accepts="anything", traits=_VIEW)
def strided_slice(data: Array, *, begin: Bounds, end: Bounds, step: tuple[int, ...]) -> Array:
    """`data[begin:end:step]` along each of the leading axes, with Python's meaning."""
    return data[window_of(begin, end, step)]


strided_slice.register_shape(window_shape)
strided_slice.register_map(lambda batch: _in_every_row(batch, *batch.inputs))


@strided_slice.register_backward
def _(grad: Array, data_shape: Shape, **window: Any) -> Array:
    return embed(grad, data_shape, window_of(**window))


@builtin("np::update_slice", accepts="anything", traits=_COPY)
def update_slice(data: Array, update: Array, *, begin: Bounds, end: Bounds, step: tuple[int, ...]) -> Array:
    """A copy of the data with `update` broadcast into a slice of it."""
    result = data.copy()
    result[window_of(begin, end, step)] = update
    return result


@update_slice.register_shape
def _(data: Shape, update: Shape, **window: Any) -> Shape:
    stretched(update, window_shape(data, **window), adds_axes=True)
    return data


update_slice.register_map(lambda batch: _in_every_row(batch, batch.whole()[0], batch.padded(1, batch.rank())))


@update_slice.gradient("data")
def _(grad: Array, **window: Any) -> Array:
    result = grad.copy()
    result[window_of(**window)] = 0
    return result


@update_slice.gradient("update")
def _(grad: Array, update_shape: tuple[int, ...], **window: Any) -> Array:
    return sum_to_shape(grad[window_of(**window)], update_shape)


def _permutation(axes: tuple[int, ...], rank: int) -> list[int]:
    order = [normalize_axis(axis, rank) for axis in axes or reversed(range(rank))]
    if sorted(order) != list(range(rank)):
        raise InvalidInput(f"axes must name each of data's {rank} dimension(s) once, got {axes}")
    return order


@builtin("transpose", traits=Traits(moves="view"), accepts="anything")
def transpose(data: Array, *, axes: tuple[int, ...] = ()) -> Array:
    """Put the axes in the given order; by default, in reverse."""
    return data.transpose(axes or None)


@transpose.register_shape
def _(data: Shape, *, axes: tuple[int, ...]) -> Shape:
    return tuple(data[axis] for axis in _permutation(axes, len(data)))


@transpose.register_backward
def _(grad: Array, *, axes: tuple[int, ...]) -> Array:
    order = _permutation(axes, grad.ndim)
    return grad.transpose([order.index(axis) for axis in range(grad.ndim)])


@transpose.register_map
def _(batch: Batch) -> Array:
    order = _permutation(batch.call.kwargs["axes"], batch.rank())
    return batch.apply(*batch.inputs, axes=(0, *(axis + 1 for axis in order)))
