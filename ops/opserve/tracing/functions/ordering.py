"""Functions that sort and search. Sorting is always stable."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.operators.shapes import product, require, require_rank
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange, full
from opserve.tracing.functions.elements import concatenate, promoted
from opserve.tracing.functions.refusals import unless
from opserve.tracing.functions.taking import flatnonzero, not_negative, take, take_along_axis
from opserve.tracing.functions.views import as_sizes, with_axis
from opserve.tracing.stand_in import apply, as_stand_in


def _position_of_extreme(name: str) -> None:
    @implements(getattr(np, name), method=name, keeps_order=True)
    def position(a: Tensor, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        data, place = with_axis(a, axis)
        found = apply(f"np::{name}", data, axis=place, keepdims=bool(keepdims))
        return found.reshape((1,) * a.ndim) if keepdims and data.ndim != a.ndim else found


_position_of_extreme("argmax")
_position_of_extreme("argmin")


@implements(np.argsort, method="argsort", keeps_order=True)
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    a, axis = with_axis(a, axis)
    return apply("np::argsort", a, axis=axis)


@implements(np.sort, keeps_order=True)
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    require_rank(as_stand_in(a).shape, "a", at_least=0 if axis is None else 1)
    a, axis = with_axis(a, axis)
    return apply("np::sort", a, axis=axis)


@implements(method="sort")
def _sort_in_place(a: Tensor, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    a[...] = sort(a, axis)


def _partitioned(op: str, a: Tensor, kth: Any, axis: int | None) -> Tensor:
    a, axis = with_axis(a, axis)
    for place in as_sizes(kth):
        for room in a.shape[axis] + place, a.shape[axis] - 1 - place:
            require(room >= 0, f"kth {place} is out of bounds")
    return apply(op, a, axis=axis, kth=as_sizes(kth))


@implements(np.argpartition, method="argpartition", keeps_order=True)
def argpartition(a: Tensor, kth: Any, axis: int | None = -1, kind: Any = None) -> Tensor:
    return _partitioned("np::argsort", a, kth, axis)


@implements(np.partition, keeps_order=True)
def partition(a: Tensor, kth: Any, axis: int | None = -1, kind: Any = None) -> Tensor:
    return _partitioned("np::sort", a, kth, axis)


@implements(method="partition")
def _partition_in_place(a: Tensor, kth: Any, axis: int = -1, kind: Any = None) -> None:
    a[...] = partition(a, kth, axis)


@implements(np.lexsort)
def lexsort(keys: Sequence[Tensor], axis: int = -1) -> Tensor:
    first, *others = keys
    order = argsort(first, axis)
    for key in others:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis), axis)
    return order


@implements(np.searchsorted, method="searchsorted", keeps_order=True)
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Any = None) -> Tensor:
    ordered = as_stand_in(a) if sorter is None else take(a, sorter)
    return apply("np::searchsorted", *promoted(ordered, as_stand_in(v)), side=side)


@implements(np.digitize)
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    bins, side = as_stand_in(bins), "left" if right else "right"
    if "c" in (bins.dtype.kind, as_stand_in(x).dtype.kind):
        raise TypeError("np.digitize takes no complex numbers")
    require_rank(bins.shape, "bins", 1)
    before, after = bins[:-1], bins[1:]
    is_falling = (before > after).any()
    bins = unless(is_falling & (before < after), bins, "bins must be monotonically increasing or decreasing")
    found = searchsorted(np.where(is_falling, bins[::-1], bins), x, side)
    return np.where(is_falling, bins.size - found, found)


@implements(np.isin, keeps_order=True)
def isin(element: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = apply("np::isin", element, test_elements)
    return ~found if invert else found


@implements(np.unique)
def unique(
    ar: Tensor,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    data, place = with_axis(ar, axis)
    size, rows = data.shape[place], np.moveaxis(data, place, 0)
    if data.ndim == 1:
        order = argsort(data)  # dropped if no index is asked for
        rows = data[order] if return_index or return_inverse else sort(data)
        differs = rows[1:] != rows[:-1]
        differs = differs & ~np.isnan(rows[:-1]) if equal_nan and data.dtype.kind in "fc" else differs
    else:
        rows = rows.reshape(size, product(rows.shape[1:]))
        rows = take(rows, order := lexsort(list(rows.T)[::-1]), 0)
        differs = (rows[1:] != rows[:-1]).any(1)
    is_first = full(size, True)
    is_first[1:] = differs
    starts = flatnonzero(is_first)
    results = [rows[starts] if data.ndim == 1 else take(data, order[starts], place)]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        inverse = full(size, 0)
        inverse[order] = is_first.cumsum() - 1
        results.append(inverse.reshape(np.shape(ar)) if axis is None else inverse)
    if return_counts:
        results.append(concatenate([starts, [size]])[1:] - starts)
    return tuple(results) if len(results) > 1 else results[0]


@implements(np.unravel_index)
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    sizes = as_sizes(shape)
    rest = take(arange(product(sizes)), not_negative(indices))  # which checks the bounds
    found: list[Tensor] = []
    for size in sizes[:0:-1]:
        quotient = rest // size
        rest, found = quotient, [rest - quotient * size, *found]
    return (rest, *found) if sizes else ()
