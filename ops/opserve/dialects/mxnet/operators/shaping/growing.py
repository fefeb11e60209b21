"""Larger tensors made from smaller ones: broadcast, tiled, repeated or padded."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal

from opserve.base.arrays import Array, Namespace, widened
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.composites.derived import derived
from opserve.operators.kwargs import Count
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Shape,
    normalize_axis,
    product,
    require,
    require_rank,
    same,
    show,
    with_dim,
)
from opserve.primitives.joining import cut
from opserve.primitives.slices import on_axis, stretched


@derived("broadcast_to", accepts="anything")
def broadcast_to(data: Array, *, shape: tuple[Count, ...] = (), output_shape: Shape, xp: Namespace) -> Array:
    """Stretch axes of size 1 to the sizes in `shape`, where 0 leaves an axis as it is."""
    return xp.broadcast_to(data, output_shape)


@broadcast_to.register_shape
def _(data: Shape, *, shape: tuple[int, ...]) -> Shape:
    require_rank(data, "data", len(shape))
    return stretched(data, tuple(size or dim for size, dim in zip(shape, data, strict=True)))


@derived("broadcast_axis", aliases=["broadcast_axes"], accepts="anything")
def broadcast_axis(
    data: Array,
    *,
    axis: tuple[int, ...] = (),
    size: tuple[Count, ...] = (),
    output_shape: Shape,
    xp: Namespace,
) -> Array:
    """Stretch the given axes, which have size 1, to the given sizes."""
    return xp.broadcast_to(data, output_shape)


@broadcast_axis.register_shape
def _(data: Shape, *, axis: tuple[int, ...], size: tuple[int, ...]) -> Shape:
    if len(axis) != len(size):
        raise InvalidInput(f"axis and size must be equally long, got {axis} and {size}")
    dims = list(data)
    for each, wanted in zip(axis, size, strict=True):
        same(data[normalize_axis(each, len(data))], 1, f"the size of axis {each} and 1")
        dims[each] = wanted
    return tuple(dims)


@derived("broadcast_like", traits=Traits(shapes_only_from=1), accepts="anything", mixed=["rhs"])
def broadcast_like(
    lhs: Array,
    rhs: Array,
    *,
    lhs_axes: tuple[int, ...] | None = None,
    rhs_axes: tuple[int, ...] | None = None,
    output_shape: Shape,
    xp: Namespace,
) -> Array:
    """Stretch `lhs` to the shape of `rhs`, or only its `lhs_axes` to the sizes of `rhs_axes`."""
    return xp.broadcast_to(lhs, output_shape)


@broadcast_like.register_shape
def _(lhs: Shape, rhs: Shape, *, lhs_axes: tuple[int, ...] | None, rhs_axes: tuple[int, ...] | None) -> Shape:
    if lhs_axes is None and rhs_axes is None:
        return stretched(lhs, rhs)
    if not lhs_axes or not rhs_axes or len(lhs_axes) != len(rhs_axes):
        raise InvalidInput(f"lhs_axes and rhs_axes must name axes in pairs, got {lhs_axes} and {rhs_axes}")
    dims = list(lhs)
    for left, right in zip(lhs_axes, rhs_axes, strict=True):
        dims[normalize_axis(left, len(lhs), "lhs axis")] = rhs[normalize_axis(right, len(rhs), "rhs axis")]
    return stretched(lhs, tuple(dims))


@derived("tile", accepts="anything")
def tile(data: Array, *, reps: tuple[Count, ...], xp: Namespace) -> Array:
    """Lay copies of the whole tensor side by side, `reps` of them along each of the last axes."""
    return xp.tile(data, reps)


@tile.register_shape
def _(data: Shape, *, reps: tuple[int, ...]) -> Shape:
    return tuple(map(product, zip_longest(data[::-1], reps[::-1], fillvalue=1)))[::-1]


@derived("repeat", accepts="anything")
def repeat(data: Array, *, repeats: Count, axis: int | None = None) -> Array:
    """Repeat each element in place along an axis; by default, along the flattened tensor."""
    return data.repeat(repeats, axis)


@repeat.register_shape
def _(data: Shape, *, repeats: int, axis: int | None) -> Shape:
    if axis is None:
        return (product(data) * repeats,)
    axis = normalize_axis(axis, len(data))
    return with_dim(data, axis, data[axis] * repeats)


def _margins(pad_width: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(pad_width[::2], pad_width[1::2], strict=True))


@derived(
    "Pad",
    keeps_rows=lambda pad_width: not any(pad_width[:2]),
    aliases=["pad"],
    accepts="numbers",
    differs="Pads any axis of any tensor; MXNet pads only the spatial axes of 4-d and 5-d ones.",
)
def pad(
    data: Array,
    *,
    mode: Literal["constant", "edge", "reflect"],
    pad_width: tuple[Count, ...],
    constant_value: float = 0.0,
    xp: Namespace,
) -> Array:
    """Add margins, filled with a constant, the nearest element or the mirror image.

    `pad_width` gives two widths for each axis: before it, and after.
    """
    fill = {"constant_values": constant_value} if mode == "constant" else {}
    return xp.pad(data, _margins(pad_width), mode, **fill)


@pad.register_shape
def _(data: Shape, *, mode: str, pad_width: tuple[int, ...]) -> Shape:
    require_rank(data, "data", at_least=1)
    if len(pad_width) != 2 * len(data):
        raise ShapeMismatch(f"pad_width must have two widths for each axis of {show(data)}, got {pad_width}")
    dims = []
    for dim, margins in zip(data, _margins(pad_width), strict=True):
        if mode != "constant" and any(margins):
            least = max(margins) + 1 if mode == "reflect" else 1
            require(dim >= least, f"{mode} padding by {margins} needs a size of at least {least}, got {dim}")
        dims.append(dim + sum(margins))
    return tuple(dims)


@pad.gradient(when=lambda mode: mode != "constant")
def _(grad: Array, *, mode: str, pad_width: tuple[int, ...], xp: Namespace) -> Array:
    """Add each margin to the elements that it was copied from. The trace would scatter every element."""
    grad = widened(grad).copy()
    for axis, (before, after) in enumerate(_margins(pad_width)):
        if before or after:
            head, grad, tail = cut(grad, axis, [before, grad.shape[axis] - before - after, after])
            if mode == "edge":
                grad[on_axis(axis, 0, 1)] += head.sum(axis, keepdims=True)
                grad[on_axis(axis, -1, None)] += tail.sum(axis, keepdims=True)
            else:
                grad[on_axis(axis, 1, before + 1)] += xp.flip(head, axis)
                grad[on_axis(axis, -1 - after, -1)] += xp.flip(tail, axis)
    return grad
