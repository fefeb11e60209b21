"""Functions that give views: writing to one changes its base, and the other way round."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr, Undecidable
from opserve.operators.shapes import Dim, broadcast, normalize_axes, normalize_axis
from opserve.operators.solver import has_holes, plain
from opserve.tracing.decisions import is_exactly
from opserve.tracing.dispatch import Tensor, elementwise, implements
from opserve.tracing.stand_in import View, apply, as_stand_in, detached, is_stand_in
from opserve.tracing.trace import refuse


def as_size(size: Any) -> Dim:
    """A size or an index, as an `int` or an expression."""
    return plain(size) if isinstance(size, PrimExpr) else operator.index(size)


def as_sizes(sizes: Any) -> tuple[Any, ...]:
    """A shape or some axes, given as one or as several."""
    is_several = (
        isinstance(sizes, Iterable) and not is_stand_in(sizes) and getattr(sizes, "shape", None) != ()
    )
    return tuple(map(as_size, sizes if is_several else [sizes]))


def _require_c_order(order: str) -> None:
    if order not in ("C", "F"):
        refuse(f"order={order!r}, which depends on the layout in memory,", 'use order="C" or "F"')


@implements(np.reshape, view=True)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    a, sizes = as_stand_in(a), as_sizes(shape)
    _require_c_order(order)
    if order == "F":
        return transpose(reshape(transpose(a), sizes[::-1], copy=copy))
    sizes = tuple(-1 if isinstance(size, int) and size < 0 else size for size in sizes)

    def to(x: Tensor, sizes: Any) -> Tensor:
        return x if x.symbol.shape == sizes else apply("np::reshape", x, shape=sizes)

    if copy:
        return detached(to(a, sizes), is_ordered=True)
    is_certain = a.is_ordered and a.is_compact
    view = View(lambda base: to(base, sizes), lambda base, new: to(new, base.shape), is_certain=is_certain)
    return a.viewed(view, is_ordered=True, is_compact=True)


@implements(method="reshape", view=True)
def _reshape_method(a: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    if not shape:
        raise TypeError("reshape needs a shape")
    return reshape(a, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel, method="ravel", view=True)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    a = as_stand_in(a)
    return reshape(a, -1 if a.symbol.shape is None or 0 not in a.shape else 0, order)


implements(method="flatten")(ravel)


@implements(np.transpose, view=True)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    a = as_stand_in(a)
    order = () if axes is None else normalize_axes(as_sizes(axes), len(as_sizes(axes)))
    if axes is not None and not order and a.ndim:
        raise ValueError("axes don't match array")
    if a.symbol.shape is not None and (order or range(a.ndim)[::-1]) in (tuple(range(a.ndim)), range(a.ndim)):
        return a.viewed(View(lambda base: base, lambda _, new: new), is_ordered=True, is_compact=True)
    back = tuple(map(order.index, range(len(order))))
    view = View(
        lambda x: apply("transpose", x, axes=order), lambda _, new: apply("transpose", new, axes=back)
    )
    return a.viewed(view, is_compact=True)


@implements(method="transpose", view=True)
def _transpose_method(a: Tensor, *axes: Any) -> Tensor:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes, method="swapaxes", view=True)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    order = list(range(a.ndim))
    first, second = normalize_axis(axis1, a.ndim), normalize_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@implements(np.moveaxis, view=True)
def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources, places = (normalize_axes(as_sizes(axes), a.ndim) for axes in (source, destination))
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[place] if place in moved else next(others) for place in range(a.ndim)])


def _with_unit_axes(a: Tensor, axis: tuple[int, ...], forwards: str, backwards: str) -> Tensor:
    def step(op: str, x: Tensor) -> Tensor:
        return apply(op, x, axis=axis) if axis else x

    view = View(lambda base: step(forwards, base), lambda _, new: step(backwards, new))
    return as_stand_in(a).viewed(view, is_ordered=True, is_compact=True)


@implements(np.expand_dims, view=True)
def expand_dims(a: Tensor, axis: Any) -> Tensor:
    return _with_unit_axes(a, as_sizes(axis), "np::expand_dims", "np::squeeze")


@implements(np.squeeze, method="squeeze", view=True)
def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is None and any(map(has_holes, a.shape)):
        raise Undecidable("which sizes are 1 isn't known before it runs, so squeeze needs `axis`")
    axes = [place for place, size in enumerate(a.shape) if is_exactly(size, 1)] if axis is None else axis
    return _with_unit_axes(a, as_sizes(axes), "np::squeeze", "np::expand_dims")


@implements(np.broadcast_to, view=True)
def broadcast_to(array: Tensor, shape: Any) -> Tensor:
    sizes = as_sizes(shape)
    view = View(lambda x: x if x.symbol.shape == sizes else apply("np::broadcast_to", x, shape=sizes))
    return as_stand_in(array).viewed(view)


@implements(np.broadcast_arrays, view=True)
def broadcast_arrays(*args: Tensor) -> tuple[Tensor, ...]:
    arrays = [*map(as_stand_in, args)]
    shape = broadcast(*(array.shape for array in arrays))
    return tuple(array if array.shape == shape else broadcast_to(array, shape) for array in arrays)


@implements(np.real, view=True)
def real(val: Tensor) -> Tensor:
    if val.symbol.dtype is not None and val.dtype.kind != "c":
        return val
    return val.viewed(
        View(lambda x: elementwise("real", x), lambda x, new: new + 1j * elementwise("imag", x))
    )


@implements(np.imag, view=True)
def imag(val: Tensor) -> Tensor:
    put = None if val.dtype.kind != "c" else lambda x, new: elementwise("real", x) + 1j * new
    return val.viewed(View(lambda x: elementwise("imag", x), put))


def along(a: Tensor, axis: int, part: Any) -> Tensor:
    """`a[:, ..., part]`, with the part at an axis."""
    return a[(*[slice(None)] * normalize_axis(axis, a.ndim), part)]


def with_axis(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """An array and one of its axes, counted from the front. None stands for the flattened array."""
    a = as_stand_in(a)
    if axis is None or not a.ndim:
        return ravel(a), normalize_axis(axis or 0, 1)
    return a, normalize_axis(operator.index(axis), a.ndim)


def axes_of(a: Tensor, axis: Any) -> tuple[int, ...]:
    """Some axes, counted from the front. None stands for all."""
    return normalize_axes(None if axis is None else as_sizes(axis), a.ndim)


def with_rank(a: Tensor, rank: int) -> Tensor:
    """With as many leading axes of size 1 as it takes."""
    a = as_stand_in(a)
    return a if a.ndim >= rank else expand_dims(a, range(rank - a.ndim))


def _for_each(function: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    return lambda *arys: function(arys[0]) if len(arys) == 1 else tuple(map(function, arys))


def with_depth(a: Tensor) -> Tensor:
    a = with_rank(a, 2)
    return a if a.ndim > 2 else expand_dims(a, 2)


implements(np.atleast_1d, view=True)(_for_each(lambda a: with_rank(a, 1)))
implements(np.atleast_2d, view=True)(_for_each(lambda a: with_rank(a, 2)))
implements(np.atleast_3d, view=True)(_for_each(with_depth))
implements(np.matrix_transpose, np.linalg.matrix_transpose, view=True)(lambda x: swapaxes(x, -1, -2))


@implements(np.rollaxis, view=True)
def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    axis, start = normalize_axis(axis, a.ndim), start + a.ndim * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.flip, view=True)
def flip(m: Tensor, axis: Any = None) -> Tensor:
    m = as_stand_in(m)
    axes = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if place in axes else 1) for place in range(m.ndim))]


implements(np.flipud, view=True)(lambda m: flip(m, 0))
implements(np.fliplr, view=True)(lambda m: flip(m, 1))


@implements(np.rot90, view=True)
def rot90(m: Tensor, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    first, second = axes_of(m, axes)
    flipped = flip(m, [(), second, (first, second), first][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped
