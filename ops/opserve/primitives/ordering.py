"""Primitives that find positions by comparing elements. As in NumPy, NaN sorts last and wins an extreme."""

from typing import Literal

import numpy as np

from opserve.base.arrays import Array, Namespace, unguarded
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.kwargs import Extent
from opserve.operators.shapes import Shape, normalize_axis, require_rank
from opserve.primitives.axes import require_elements
from opserve.primitives.ranking import stable_order
from opserve.primitives.reductions import reduced_shape


def _position_of_extreme(name: str, doc: str) -> None:
    def forward(data: Array, *, axis: int, keepdims: bool = False) -> Array:
        return getattr(unguarded(data), name)(axis=axis, keepdims=keepdims)

    def shape(data: Shape, *, axis: int, keepdims: bool) -> list[Shape]:
        require_elements(data, (normalize_axis(axis, len(data)),))
        return reduced_shape(data, (axis,), keepdims)

    forward.__doc__ = doc
    operator = builtin(f"np::{name}", accepts="anything", dtypes=lambda: "int64", maps=along("axis"))(forward)
    operator.register_shape(shape)
    operator.flat()


_position_of_extreme("argmax", "The position of the first largest element along an axis.")
_position_of_extreme("argmin", "The position of the first smallest element along an axis.")


def shape_along_axis(data: Shape, *, axis: int) -> Shape:
    normalize_axis(axis, len(data))
    return data


@builtin("np::argsort", maps=along("axis"), accepts="anything", dtypes=lambda: "int64")
def argsort(data: Array, *, axis: int = -1, kth: tuple[Extent, ...] = (), xp: Namespace) -> Array:
    """The positions that sort the data along an axis, smallest first. Equal elements keep their order.

    With `kth`, it need only be partitioned at those places.
    """
    return data.argpartition(kth, axis) if kth and xp is np else stable_order(data, axis)


argsort.register_shape(shape_along_axis)
argsort.flat()


@builtin("np::sort", maps=along("axis"), accepts="anything")
def sort(data: Array, *, axis: int = -1, kth: tuple[Extent, ...] = (), xp: Namespace) -> Array:
    """The data in order along an axis, smallest first. With `kth`, it need only be partitioned there."""
    return xp.partition(data, kth, axis) if kth and xp is np else xp.sort(data, axis=axis)


sort.register_shape(shape_along_axis)


@sort.gradient(when=lambda kth: not kth)
def _unsorted(grad: Array, data: Array, *, axis: int, xp: Namespace) -> Array:
    unsorted = xp.zeros(data.shape, grad.dtype)
    xp.put_along_axis(unsorted, applied(argsort, data, axis=axis), grad, axis)
    return unsorted


@sort.gradient(when=lambda kth: bool(kth))
def _(grad: Array, data: Array, output: Array, *, axis: int, xp: Namespace) -> Array:
    return _unsorted(
        xp.take_along_axis(grad, applied(argsort, output, axis=axis), axis), data, axis=axis, xp=xp
    )


@builtin("np::searchsorted", accepts="anything", dtypes=lambda: "int64")
def searchsorted(
    data: Array, values: Array, *, side: Literal["left", "right"] = "left", xp: Namespace
) -> Array:
    """How many elements of a sorted vector are less than each value, or with "right" at most equal to it."""
    return xp.searchsorted(data, values, side=side)


@searchsorted.register_shape
def _(data: Shape, values: Shape) -> list[Shape]:
    require_rank(data, "data", 1)
    return [values]


searchsorted.flat()
searchsorted.register_map(lambda batch: None if batch.is_mapped[0] else batch.apply(*batch.inputs))


@builtin("np::isin", accepts="anything", mixed=["tests"], dtypes=lambda: "bool")
def isin(data: Array, tests: Array, *, xp: Namespace) -> Array:
    """Whether each element equals any of `tests`."""
    return xp.isin(data, tests)


isin.register_shape(lambda data: [data])
isin.flat()
isin.register_map(lambda batch: None if batch.is_mapped[1] else batch.apply(*batch.inputs))
