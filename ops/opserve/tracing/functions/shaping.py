"""Functions that join, split, repeat, roll and pad."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from opserve.expr.sizes import is_given
from opserve.operators.shapes import Dim, exact_quotient, maximum, minimum, require, require_rank, with_dim
from opserve.tracing.decisions import is_exactly
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange, full
from opserve.tracing.functions.elements import concatenate, each_of
from opserve.tracing.functions.rounding import clip
from opserve.tracing.functions.taking import as_indices, take
from opserve.tracing.functions.views import (
    along,
    as_size,
    as_sizes,
    broadcast_arrays,
    broadcast_to,
    ravel,
    with_axis,
    with_depth,
    with_rank,
)
from opserve.tracing.stand_in import apply, as_stand_in, is_stand_in, is_traced
from opserve.tracing.trace import refuse


@implements(np.hstack, keeps_order=True)
def hstack(tup: Sequence[Tensor], *, dtype: Any = None) -> Tensor:
    parts = each_of(tup, lambda x: with_rank(x, 1))
    rank = parts.ndim - 1 if is_stand_in(parts) else parts[0].ndim
    return concatenate(parts, min(rank - 1, 1), dtype=dtype)


@implements(np.vstack, keeps_order=True)
def vstack(tup: Sequence[Tensor], *, dtype: Any = None) -> Tensor:
    return concatenate(each_of(tup, lambda x: with_rank(x, 2)), dtype=dtype)


@implements(np.dstack, keeps_order=True)
def dstack(tup: Sequence[Tensor]) -> Tensor:
    return concatenate(each_of(tup, with_depth), 2)


@implements(np.column_stack, keeps_order=True)
def column_stack(tup: Sequence[Tensor]) -> Tensor:
    return concatenate(each_of(tup, lambda x: x if x.ndim > 1 else with_rank(x, 2).T), 1)


@implements(np.block)
def block(arrays: Any) -> Tensor:
    def joined(item: Any) -> tuple[Tensor, int]:
        """With how deep its lists are."""
        if not isinstance(item, list):
            return as_stand_in(item), 0
        parts, depths = zip(*map(joined, item), strict=True)
        if len(set(depths)) > 1:
            raise ValueError("the lists of np.block must all be nested equally deep")
        depth = depths[0] + 1
        rank = max(depth, *(part.ndim for part in parts))
        return concatenate([with_rank(part, rank) for part in parts], rank - depth), depth

    return joined(arrays)[0]


@implements(np.append, keeps_order=True)
def append(arr: Tensor, values: Tensor, axis: int | None = None) -> Tensor:
    return concatenate([as_stand_in(arr), as_stand_in(values)], axis)


def _plain_positions(obj: Any, name: str) -> Any:
    if is_traced(obj):
        refuse(f"np.{name} at several traced positions", "use a mask, or slices and np.concatenate")
    return obj


def _is_one_position(obj: Any) -> bool:
    return not isinstance(obj, slice | list | tuple | range | np.ndarray)


@implements(np.insert)
def insert(arr: Tensor, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    arr, axis = with_axis(arr, axis)
    size, values = arr.shape[axis], as_stand_in(values).astype(arr.dtype)
    if _is_one_position(obj):
        require(
            size + obj >= 0 if type(obj) is int and obj < 0 else size >= obj, f"index {obj} is out of bounds"
        )
        values = np.moveaxis(with_rank(values, arr.ndim), 0, axis)
        values = broadcast_to(values, with_dim(arr.shape, axis, values.shape[axis]))
        return concatenate([along(arr, axis, slice(obj)), values, along(arr, axis, slice(obj, None))], axis)
    count = np.insert(np.zeros(size), _plain_positions(obj, "insert"), 0).size - size
    count = with_rank(values, arr.ndim).shape[axis] if count == 1 else count
    both = concatenate([arr, broadcast_to(values, with_dim(arr.shape, axis, count))], axis)
    return take(both, np.insert(np.arange(size), obj, size + np.arange(count)), axis)


@implements(np.delete)
def delete(arr: Tensor, obj: Any, axis: int | None = None) -> Tensor:
    arr, axis = with_axis(arr, axis)
    size = arr.shape[axis]
    if _is_one_position(obj) and is_given(size):
        require(-size <= obj < size, f"index {obj} is out of bounds")
        at = size + obj if obj < 0 else obj
        return concatenate([along(arr, axis, slice(at)), along(arr, axis, slice(at + 1, None))], axis)
    if _is_one_position(obj):
        kept = arange(size - 1)
        return take(arr, kept + (kept >= arange(size)[obj]), axis)
    if isinstance(size, int) and not is_traced(obj):
        return take(arr, np.delete(np.arange(size), obj), axis)
    stays = full(size, True)
    stays[obj] = False
    return along(arr, axis, stays)


@implements(np.array_split, view=True)
def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    ary, axis = with_axis(ary, axis)
    if _is_count(indices_or_sections):
        size, count = ary.shape[axis], _sections(indices_or_sections)
        cuts = [place * (size // count) + minimum(place, size % count) for place in range(1, count)]
    else:
        cuts = [*as_sizes(indices_or_sections)]
    return [along(ary, axis, slice(*ends)) for ends in pairwise([None, *cuts, None])]


def _is_count(indices_or_sections: Any) -> bool:
    return _is_one_position(indices_or_sections) or getattr(indices_or_sections, "shape", None) == ()


def _sections(count: Any) -> int:
    require(count > 0, f"the number of sections must be positive, got {count}")
    return int(count)


@implements(np.split, view=True)
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if not _is_count(indices_or_sections):
        return array_split(ary, indices_or_sections, axis)
    (ary, axis), count = with_axis(ary, axis), _sections(indices_or_sections)
    length = exact_quotient(ary.shape[axis], count, "the size of the axis to split")
    return array_split(ary, [place * length for place in range(1, count)], axis)


def _split_along(axis: int, least_rank: int) -> Callable[..., list[Tensor]]:
    def parts(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
        require_rank(ary.shape, "ary", at_least=least_rank)
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return parts


implements(np.vsplit, view=True)(_split_along(0, 2))
implements(np.hsplit, view=True)(_split_along(1, 1))
implements(np.dsplit, view=True)(_split_along(2, 3))
implements(np.unstack, view=True)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


@implements(np.meshgrid, view=True)
def meshgrid(*xi: Tensor, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', got {indexing!r}")
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids: Any = [
        np.expand_dims(ravel(x), [place for place in range(len(xi)) if place != axis])
        for x, axis in zip(xi, axes, strict=True)
    ]
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(grid.copy() if copy else grid for grid in grids)


@implements(np.tile, keeps_order=True)
def tile(A: Tensor, reps: Any) -> Tensor:
    counts = as_sizes(reps)
    A = with_rank(A, len(counts))
    pairs = list(zip((1,) * (A.ndim - len(counts)) + counts, A.shape, strict=True))
    copies = broadcast_to(np.expand_dims(A, range(0, 2 * A.ndim, 2)), [x for pair in pairs for x in pair])
    return copies.reshape([count * size for count, size in pairs])


@implements(np.repeat, method="repeat", keeps_order=True)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    a, axis = with_axis(a, axis)
    size = a.shape[axis]
    if is_stand_in(repeats):
        ends = broadcast_to(as_indices(repeats).astype("int64"), size).cumsum()
        total = np.where((repeats < 0).any(), -1, ends[-1:].sum())
        return take(a, np.searchsorted(ends, apply("np::count_to", total), "right"), axis)
    counts = as_sizes(repeats)
    if len(counts) != 1:
        return take(a, np.repeat(np.arange(size), counts), axis)
    copies = broadcast_to(np.expand_dims(a, axis + 1), with_dim(a.shape, axis, size, counts[0]))
    return copies.reshape(with_dim(a.shape, axis, size * counts[0]))


@implements(np.resize, keeps_order=True)
def resize(a: Tensor, new_shape: Any) -> Tensor:
    zeros = full(new_shape, 0, a.dtype)
    if is_exactly(a.size, 0):
        return zeros
    return take(a, arange(zeros.size), mode="wrap").reshape(zeros.shape)


def _rolled(a: Tensor, shift: Any, axis: int) -> Tensor:
    size = a.shape[axis]
    if not is_given(size) or is_stand_in(shift):
        return take(a, arange(size) - shift, axis, mode="wrap")
    cut = -as_size(shift)  # counted from the end if it is negative
    cut = cut if -size < cut < size else cut % maximum(size, 1)
    return concatenate([along(a, axis, slice(cut, None)), along(a, axis, slice(cut))], axis) if cut else a


@implements(np.roll, keeps_order=True)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    a = as_stand_in(a)
    if axis is None:
        return roll(ravel(a), shift, 0).reshape(a.shape)
    shifts, axes = [shift] if _is_count(shift) else list(shift), as_sizes(axis)
    shifts, axes = (
        shifts * len(axes) if len(shifts) == 1 else shifts,
        axes * len(shifts) if len(axes) == 1 else axes,
    )
    for steps, place in zip(shifts, axes, strict=True):
        a = _rolled(a, steps, with_axis(a, place)[1])
    return a


def _bounced(places: Tensor, period: Dim, turn: Dim) -> Tensor:
    return np.minimum(places % period, turn - places % period)


# Which element of an axis of some size stands at each place, also before and beyond it.
_SOURCES: dict[str, Callable[[Tensor, Dim], Tensor]] = {
    "edge": lambda places, size: clip(places, 0, size - 1),
    "wrap": lambda places, size: places % size,
    "reflect": lambda places, size: _bounced(places, maximum(2 * size - 2, 1), 2 * size - 2),
    "symmetric": lambda places, size: _bounced(places, 2 * size, 2 * size - 1),
}
_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}


def _pairs(values: Any, rank: int) -> Any:
    """One for before and one for after each axis."""
    if is_stand_in(values) or (isinstance(values, list | tuple) and _has_stand_ins(values)):
        return broadcast_to(values, (rank, 2))
    return np.broadcast_to(np.array(values, object), (rank, 2))


def _has_stand_ins(values: Sequence[Any]) -> bool:
    return any(_has_stand_ins(x) if isinstance(x, list | tuple) else is_stand_in(x) for x in values)


@implements(np.pad, keeps_order=True)
def pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    array = as_stand_in(array)
    if mode not in (modes := ["constant", "empty", *_SOURCES, *_STATISTICS]):
        refuse(f"the mode {mode!r} of np.pad", f"it may be {', '.join(modes)}")
    if isinstance(pad_width, dict):
        given = {with_axis(array, axis)[1]: _pairs(width, 1)[0].tolist() for axis, width in pad_width.items()}
        pad_width = [given.get(axis, (0, 0)) for axis in range(array.ndim)]
    constants = _pairs(constant_values, array.ndim)
    for axis, widths in enumerate(map(as_sizes, _pairs(pad_width, array.ndim))):
        for width in widths:
            require(width >= 0, f"the widths of np.pad must not be negative, got {width}")
        if widths == (0, 0):
            continue
        if mode in _SOURCES:
            size = array.shape[axis]
            require(size > 0, f"an empty axis can't be padded in the mode {mode!r}")
            margins = arange(widths[0]) - widths[0], arange(widths[1]) + size
            before, after = (take(array, _SOURCES[mode](places, size), axis) for places in margins)
            array = concatenate([x for x in (before, array, after) if x.shape[axis] != 0], axis)
            continue
        fills = constants[axis]
        if mode in _STATISTICS:
            statistic = _STATISTICS[mode](array, axis, keepdims=True)
            fills = [np.round(statistic) if array.dtype.kind in "iu" else statistic] * 2
        before, after = (
            full(with_dim(array.shape, axis, width), fill, array.dtype)
            for width, fill in zip(widths, fills, strict=True)
        )
        array = concatenate([x for x in (before, array, after) if x.shape[axis] != 0], axis)
    return array
