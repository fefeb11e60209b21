"""Parts of a tensor, as views."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Annotated, TypeAlias

import msgspec

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.operators.kwargs import Count
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Shape,
    normalize_axis,
    require,
    require_rank,
    show,
    with_dim,
)
from opserve.primitives.slices import Index, on_axis, window_of, window_shape

_Bounds: TypeAlias = tuple[int | None, ...]


def _box(corner: Sequence[int], shape: Sequence[int]) -> Index:
    return tuple(slice(start, start + size) for start, size in zip_longest(corner, shape, fillvalue=0))


@derived("slice_axis", traits=Traits(moves="view"), accepts="anything")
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


@derived("slice", traits=Traits(moves="view"), aliases=["crop"], accepts="anything")
def strided_slice(data: Array, *, begin: _Bounds, end: _Bounds, step: _Bounds = ()) -> Array:
    """Python's `data[begin:end:step]` on each of the leading axes."""
    return data[window_of(begin, end, step)]


@strided_slice.register_shape
def _(data: Shape, *, begin: _Bounds, end: _Bounds, step: _Bounds) -> Shape:
    if len(end) != len(begin) or len(step) not in (0, len(begin)):
        raise InvalidInput(f"begin, end and any step must be equally long, got {begin}, {end} and {step}")
    return window_shape(data, begin, end, step)


@derived(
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


@derived("Crop", traits=Traits(moves="view", shapes_only_from=1), accepts="anything")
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
    data = args[0]
    corner = [(data.shape[axis] - output_shape[axis]) // 2 for axis in (2, 3)] if center_crop else offset
    return data[_box((0, 0, *corner), output_shape)]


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


@derived("diag", accepts="anything")
def diag(data: Array, *, k: int = 0, axis1: int = 0, axis2: int = 1, xp: Namespace) -> Array:
    """The diagonal `k` steps above the main one, across two axes, as a new last axis.

    Given a vector, the square matrix that has it on that diagonal.
    """
    require_rank(data.shape, "data", at_least=1)
    return xp.diag(data, k) if data.ndim == 1 else data.diagonal(k, axis1, axis2)
