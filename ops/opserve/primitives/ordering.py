"""Primitives that find positions by comparing elements. As in NumPy, NaN sorts last and wins an extreme."""

from typing import Literal

from opserve.base.arrays import Array, Namespace
from opserve.operators.batch import along
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, normalize_axis, require_rank
from opserve.primitives.axes import require_elements
from opserve.primitives.reductions import reduced_shape


def _position_of_extreme(name: str, doc: str) -> None:
    def forward(data: Array, *, axis: int, keepdims: bool = False) -> Array:
        return getattr(data, name)(axis=axis, keepdims=keepdims)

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
def argsort(data: Array, *, axis: int = -1) -> Array:
    """The positions that sort the data along an axis, smallest first. Equal elements keep their order."""
    return data.argsort(axis=axis, kind="stable")


argsort.register_shape(shape_along_axis)
argsort.flat()


@builtin("np::sort", maps=along("axis"), accepts="anything")
def sort(data: Array, *, axis: int = -1, xp: Namespace) -> Array:
    """The data in order along an axis, smallest first."""
    return xp.sort(data, axis=axis)


sort.register_shape(shape_along_axis)


@sort.register_backward
def _(grad: Array, data: Array, *, axis: int, xp: Namespace) -> Array:
    unsorted = xp.zeros(data.shape, grad.dtype)
    xp.put_along_axis(unsorted, data.argsort(axis=axis, kind="stable"), grad, axis)
    return unsorted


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
