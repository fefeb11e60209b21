"""Parts of a tensor, as views."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Annotated, TypeAlias

import msgspec

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Shape,
    maximum,
    minimum,
    normalize_axis,
    require,
    require_rank,
    show,
    with_dim,
)
from opserve.primitives.slices import Index, embed, on_axis, window_of, window_shape

_Bounds: TypeAlias = tuple[int | None, ...]


def _box(corner: Sequence[int], shape: Sequence[int]) -> Index:
    return tuple(slice(start, start + size) for start, size in zip_longest(corner, shape, fillvalue=0))


@builtin("slice_axis", traits=Traits(moves="view"), accepts="anything")
def slice_axis(data: Array, *, axis: int, begin: int, end: int | None) -> Array:
    """The elements from `begin` up to `end` along one axis. Both must lie within it."""
    return data[on_axis(axis, begin, end)]


@slice_axis.register_shape
def _(data: Shape, *, axis: int, begin: int, end: int | None) -> Shape:
    axis = normalize_axis(axis, len(data))
    size = data[axis]
    start = size + begin if begin < 0 else begin
    stop = size if end is None else (size + end if end < 0 else end)
    for holds in start >= 0, stop >= start, size >= stop:
        require(holds, f"begin {begin} to end {end} is no range within axis {axis} of shape {show(data)}")
    return with_dim(data, axis, stop - start)


@slice_axis.register_backward
def _(grad: Array, data_shape: Shape, *, axis: int, begin: int, end: int | None) -> Array:
    return embed(grad, data_shape, on_axis(axis, begin, end))


@builtin("slice", traits=Traits(moves="view"), aliases=["crop"], accepts="anything")
def strided_slice(data: Array, *, begin: _Bounds, end: _Bounds, step: _Bounds = ()) -> Array:
    """Python's `data[begin:end:step]` on each of the leading axes."""
    return data[window_of(begin, end, step)]


@strided_slice.register_shape
def _(data: Shape, *, begin: _Bounds, end: _Bounds, step: _Bounds) -> Shape:
    if len(end) != len(begin) or len(step) not in (0, len(begin)):
        raise InvalidInput(f"begin, end and any step must be equally long, got {begin}, {end} and {step}")
    return window_shape(data, begin, end, step)


@strided_slice.register_backward
def _(grad: Array, data_shape: Shape, *, begin: _Bounds, end: _Bounds, step: _Bounds) -> Array:
    return embed(grad, data_shape, window_of(begin, end, step))


@builtin(
    "slice_like", traits=Traits(moves="view", shapes_only_from=1), accepts="anything", mixed=["shape_like"]
)
def slice_like(
    data: Array, shape_like: Array, *, axes: tuple[int, ...] = (), output_shape: tuple[int, ...]
) -> Array:
    """Cut the given axes, or all, down to the sizes that they have in `shape_like`."""
    return data[_box((), output_shape)]


@slice_like.register_shape
def _(data: Shape, shape_like: Shape, *, axes: tuple[int, ...]) -> Shape:
    if not axes:
        require_rank(shape_like, "shape_like", len(data))
    dims = list(data)
    for axis in [normalize_axis(axis, len(data)) for axis in axes] or range(len(data)):
        require_rank(shape_like, "shape_like", at_least=axis + 1)
        problem = f"shape_like {show(shape_like)} must fit into data {show(data)} along axis {axis}"
        require(shape_like[axis] <= data[axis], problem)
        dims[axis] = shape_like[axis]
    return tuple(dims)


slice_like.register_backward(lambda grad, data_shape: embed(grad, data_shape, _box((), grad.shape)))


def _crop_box(whole: Sequence[int], part: Sequence[int], offset: Sequence[int], center: bool) -> Index:
    corner = [(whole[axis] - part[axis]) // 2 for axis in (2, 3)] if center else offset
    return _box((0, 0, *corner), part)


@builtin("Crop", traits=Traits(moves="view", shapes_only_from=1), accepts="anything")
def crop(
    *args: Array,
    num_args: Annotated[int, msgspec.Meta(ge=1, le=2)],
    offset: tuple[Count, Count] = (0, 0),
    h_w: tuple[Count, Count] = (0, 0),
    center_crop: bool = False,
    output_shape: tuple[int, ...],
) -> Array:
    """Cut NCHW images to the height and width of a second input, or else to `h_w`.

    The cut starts at `offset`, as (y, x), unless `center_crop` is set.
    """
    return args[0][_crop_box(args[0].shape, output_shape, offset, center_crop)]


@crop.register_shape
def _(*args: Shape | None, offset: tuple[int, int], h_w: tuple[int, int], center_crop: bool) -> Shape | None:
    data, like = args[0], args[-1]
    if data is None or like is None:
        return None
    require_rank(data, "arg0", 4)
    require_rank(like, "arg1", 4)
    if len(args) == 1 and 0 in h_w:
        raise InvalidInput(f"without a second input, h_w must be positive, got {h_w}")
    size, corner = h_w if len(args) == 1 else like[2:], (0, 0) if center_crop else offset
    for start, part, whole in zip(corner, size, data[2:], strict=True):
        require(start + part <= whole, f"a crop of {show(size)} at {corner} must fit into {show(data[2:])}")
    return *data[:2], *size


@crop.register_backward
def _(grad: Array, args_shape: list[tuple[int, ...]], *, offset: tuple[int, int], center_crop: bool) -> Array:
    return embed(grad, args_shape[0], _crop_box(args_shape[0], grad.shape, offset, center_crop))


@builtin("diag", accepts="anything")
def diag(data: Array, *, k: int = 0, axis1: int = 0, axis2: int = 1, xp: Namespace) -> Array:
    """The diagonal `k` steps above the main one, across two axes, as a new last axis.

    Given a vector, the square matrix that has it on that diagonal.
    """
    return xp.diag(data, k) if data.ndim == 1 else data.diagonal(k, axis1, axis2)


@diag.register_shape
def _(data: Shape, *, k: int, axis1: int, axis2: int) -> Shape:
    require_rank(data, "data", at_least=1)
    if len(data) == 1:
        return (data[0] + abs(k),) * 2
    rows, columns = normalize_axis(axis1, len(data), "axis1"), normalize_axis(axis2, len(data), "axis2")
    if rows == columns:
        raise InvalidInput(f"axis1 and axis2 must be different axes, got {axis1} and {axis2}")
    length = minimum(data[rows] - max(-k, 0), data[columns] - max(k, 0))
    return *(dim for axis, dim in enumerate(data) if axis not in (rows, columns)), maximum(length, 0)


@diag.register_backward
def _(grad: Array, data_shape: Shape, *, k: int, axis1: int, axis2: int, xp: Namespace) -> Array:
    if len(data_shape) == 1:
        return grad.diagonal(k)
    whole, steps = xp.zeros(data_shape, grad.dtype), xp.arange(grad.shape[-1])
    xp.moveaxis(whole, (axis1, axis2), (-2, -1))[..., steps + max(-k, 0), steps + max(k, 0)] = grad
    return whole
