"""Operators that find, remove and insert elements."""

from typing import Any

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.composites.subgraphs import numbered_outputs
from opserve.dialects.mxnet.composites.numpy.common import define
from opserve.operators.shapes import normalize_axis, require
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import values_of
from opserve.tracing.symbolic import numpy as np


@composite("_npx_nonzero", aliases=["_npi_nonzero"], indices=["x"])
def nonzero(x: Tensor) -> Tensor:
    """The positions of the elements that aren't 0, one in each row."""
    return np.argwhere(np.atleast_1d(x))


@composite(
    "_npi_unique",
    active_outputs=lambda return_index, return_inverse, return_counts: numbered_outputs(
        1 + return_index + return_inverse + return_counts
    ),
)
def unique(
    data: Tensor,
    *,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The distinct elements, or slices along an axis, in order.

    If asked, also where each first occurs, which of them each input is, and how often each occurs.
    """
    require(axis is None or 0 not in data.shape, "with an axis, the data must not be empty")
    return np.unique(
        data.ravel() if axis is None else data, return_index, return_inverse, return_counts, axis
    )


def _length(arr: Tensor, axis: int | None) -> Any:
    return arr.size if axis is None else arr.shape[normalize_axis(axis, arr.ndim)]


@composite(
    "_npi_delete",
    arguments=lambda step, int_ind: ["arr", "obj"] if step is None and int_ind is None else ["arr"],
    indices=["obj"],
)
def delete(
    arr: Tensor,
    obj: Tensor,
    *,
    start: int | None = None,
    stop: int | None = None,
    step: int | None = None,
    int_ind: int | None = None,
    axis: int | None = None,
) -> Tensor:
    """Remove a slice, the position `int_ind`, or those positions in `obj` that lie within the axis."""
    if obj is None:
        return np.delete(arr, slice(start, stop, step) if int_ind is None else int_ind, axis)
    return np.compress(~np.isin(np.arange(_length(arr, axis)), obj), arr, axis)


def _insert(form: str, doc: str) -> None:
    def forward(
        arr: Tensor,
        values: Tensor,
        obj: Tensor,
        *,
        val: float | None = None,
        start: int | None = None,
        stop: int | None = None,
        step: int | None = None,
        int_ind: int | None = None,
        axis: int | None = None,
    ) -> Tensor:
        if obj is not None:
            places = values_of(obj).astype(int).tolist()
            farthest = max(map(abs, np.ravel(places).tolist()), default=0)
            require(_length(arr, axis) >= farthest, f"the position {farthest} is out of bounds")
        elif (places := slice(start, stop, step) if form == "slice" else int_ind) is None:
            raise InvalidInput("kwarg 'int_ind' is required")
        return np.insert(arr, places, values if val is None else val, axis)

    define(
        f"_npi_insert_{form}",
        f"Insert `values`, or the number `val`, before {doc}.",
        forward,
        arguments=lambda val: ["arr", *["values"] * (val is None), *["obj"] * (form == "tensor")],
        indices=["obj"],
    )


_insert("scalar", "the position `int_ind`")
_insert("slice", "each position of a slice")
_insert("tensor", "each position in `obj`")
