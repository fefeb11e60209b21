"""Several tensors made into one, and one into several."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.composites.derived import derived
from opserve.operators.kwargs import Count, Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import (
    Dim,
    Shape,
    exact_quotient,
    normalize_axis,
    require,
    same,
    show,
    with_dim,
)
from opserve.primitives.joining import common_shape, cut
from opserve.primitives.slices import embed, on_axis


@derived("stack", accepts="anything")
def stack(*args: Array, axis: int = 0, xp: Namespace) -> Array:
    """Join inputs of one shape along a new axis."""
    return xp.stack(args, axis)


@stack.register_shape
def _(*args: Shape | None, axis: int) -> dict[str, Shape]:
    known = [shape for shape in args if shape is not None]
    if not known:
        return {}
    common = common_shape(known)
    axis = normalize_axis(axis, len(common) + 1)
    inputs = {f"arg{index}": common for index in range(len(args))}
    return inputs | {"output": (*common[:axis], len(args), *common[axis:])}


def _numbered_outputs(count: int) -> list[str]:
    limits.check_count(count, "outputs")
    return [f"output{index}" for index in range(count)]


def _part_shapes(data: Shape, axis: int, sizes: Sequence[Dim], squeeze_axis: bool) -> list[Shape]:
    if not squeeze_axis:
        return [with_dim(data, axis, size) for size in sizes]
    for size in sizes:
        same(size, 1, "with squeeze_axis, the size of each part and 1")
    return [with_dim(data, axis) or (1,)] * len(sizes)


def _squeezed(parts: list[Array], axis: int, squeeze_axis: bool) -> list[Array]:
    return [part.squeeze(axis) if squeeze_axis and part.ndim > 1 else part for part in parts]


@derived(
    "SliceChannel",
    traits=Traits(moves="view"),
    aliases=["split"],
    accepts="anything",
    active_outputs=lambda num_outputs: _numbered_outputs(num_outputs),
)
def split(data: Array, *, num_outputs: Positive, axis: int = 1, squeeze_axis: bool = False) -> list[Array]:
    """Cut an axis into equal parts. Where they have size 1, `squeeze_axis` removes it."""
    return _squeezed(cut(data, axis, [data.shape[axis] // num_outputs] * num_outputs), axis, squeeze_axis)


@split.register_shape
def _(data: Shape, *, num_outputs: int, axis: int, squeeze_axis: bool) -> list[Shape]:
    axis = normalize_axis(axis, len(data))
    if squeeze_axis:
        same(data[axis], num_outputs, f"with squeeze_axis, the size of axis {axis} and num_outputs")
    size = 1 if squeeze_axis else exact_quotient(data[axis], num_outputs, f"the size of axis {axis}")
    return _part_shapes(data, axis, [size] * num_outputs, squeeze_axis)


def _uneven_outputs(indices: tuple[int, ...], sections: int) -> list[str]:
    if not sections and (not indices or sorted(indices) != list(indices)):
        raise InvalidInput(f"without sections, indices must give each part's start in order, got {indices}")
    count = sections or len(indices)
    return ["output"] if count == 1 else _numbered_outputs(count)


def _uneven_sizes(size: Any, indices: tuple[int, ...], sections: int) -> list[Any]:
    if sections:
        return [(size + spare) // sections for spare in reversed(range(sections))]
    return [end - begin for begin, end in pairwise([*indices, size])]


@derived("_split_v2", accepts="anything", active_outputs=_uneven_outputs)
def split_unevenly(
    data: Array, *, indices: tuple[Count, ...], axis: int = 1, squeeze_axis: bool = False, sections: Count = 0
) -> list[Array]:
    """Cut an axis into parts that start at `indices`, or into `sections` parts of nearly equal size."""
    sizes = _uneven_sizes(data.shape[axis], indices, sections)
    return _squeezed(cut(data, axis, sizes, start=0 if sections else indices[0]), axis, squeeze_axis)


@split_unevenly.register_shape
def _(data: Shape, *, indices: tuple[int, ...], axis: int, squeeze_axis: bool, sections: int) -> list[Shape]:
    axis = normalize_axis(axis, len(data))
    if not sections:
        require(indices[-1] <= data[axis], f"indices {indices} must lie within axis {axis} of {show(data)}")
    return _part_shapes(data, axis, _uneven_sizes(data[axis], indices, sections), squeeze_axis)


@split.gradient()
@split_unevenly.gradient()
def _(grads: Sequence[Array], data_shape: tuple[int, ...], *, axis: int, xp: Namespace) -> Array:
    """One join, where the trace would write each part into a copy of the whole."""
    was_squeezed = grads[0].ndim < len(data_shape)
    joined = xp.stack(grads, axis) if was_squeezed else xp.concatenate(grads, axis)
    skipped = data_shape[axis] - joined.shape[axis]  # whatever lies before the first index
    return embed(joined, data_shape, on_axis(axis, skipped, None)) if skipped else joined
