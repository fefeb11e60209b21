"""Reductions over some axes, and the running sum."""

from collections.abc import Callable
from typing import Any, Literal, Unpack

import numpy as np

from opserve.base.arrays import Array, DType, namespace, widened
from opserve.composites.derived import Derived, derived
from opserve.operators.builtin import Options
from opserve.operators.shapes import Shape, maximum, normalize_axes, normalize_axis, product
from opserve.primitives.axes import Axes, aligned, reduced_count, remaining_shape, require_elements


def _axes(rank: int, axis: Axes | None, exclude: bool = False) -> Axes:
    """The axes to reduce. Naming none means all, even with `exclude`."""
    if not axis:
        return tuple(range(rank))
    named = normalize_axes(axis, rank)
    return tuple(each for each in range(rank) if (each in named) != exclude)


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    """What is left of a shape. As in MXNet, that is never less than `(1,)`."""
    return remaining_shape(shape, axes, keepdims) or (1,)


def _exact_mean(data: Array, axes: Axes) -> Array:
    """Integers are divided before they are added, so that the sum neither overflows nor is rounded."""
    if data.dtype.kind not in "iu":
        return data.sum(axes) / reduced_count(data.shape, axes)
    data, count = _as_64_bits(data), maximum(1, reduced_count(data.shape, axes))
    rest = (data % count).sum(axes)
    floor = (data // count).sum(axes) + rest // count
    return floor + ((floor < 0) & (rest % count != 0))  # towards zero


def _as_64_bits(integers: Array) -> Array:
    return integers.astype("uint64" if integers.dtype.kind == "u" else "int64", copy=False)


def _without_nan(data: Array, replacement: int) -> Array:
    return namespace(data).where(np.isnan(data), replacement, data)


def _reduction(
    name: str,
    doc: str,
    function: Callable[[Array, Axes], Array],
    allows_empty: bool = True,
    **options: Unpack[Options],
) -> Derived:
    def forward(
        data: Array,
        *,
        axis: Axes | None = None,
        keepdims: bool = False,
        exclude: bool = False,
        output_shape: Shape,
    ) -> Array:
        return function(widened(data), _axes(data.ndim, axis, exclude)).reshape(output_shape)

    forward.__doc__ = f"{doc}\n\nIt reduces the axes in `axis`, the others with `exclude`, or by default all."
    defaults: Any = {"accepts": "numbers", "reads": ["data"]}
    operator = derived(name, **defaults | options)(forward)

    @operator.register_shape
    def _(data: Shape, *, axis: Axes | None, keepdims: bool, exclude: bool) -> Shape:
        axes = _axes(len(data), axis, exclude)
        if not allows_empty:
            require_elements(data, axes)
        return reduced_shape(data, axes, keepdims)

    return operator


def _extreme(name: str, which: str) -> None:
    doc = f"The {which} element. Ties each get the whole gradient."
    operator = _reduction(name, doc, lambda x, axes: getattr(x, name)(axes), False, aliases=[f"{name}_axis"])

    @operator.register_backward
    def _(grad: Array, data: Array, *, axis: Axes | None, exclude: bool) -> Array:
        axes = _axes(data.ndim, axis, exclude)
        return aligned(grad, data.shape, axes) * (data == getattr(data, name)(axes, keepdims=True))


_FINITE_AT_ZERO = "The gradient is right where an element is 0; MXNet's is NaN there."

_extreme("max", "largest")
_extreme("min", "smallest")
_reduction("sum", "The sum.", lambda x, axes: x.sum(axes), reads=[], aliases=["sum_axis"])
_reduction("mean", "The arithmetic mean; for integers, rounded towards zero.", _exact_mean, reads=[])
_reduction("prod", "The product.", lambda x, axes: x.prod(axes), differs=_FINITE_AT_ZERO)
_reduction("nansum", "The sum, with NaN counted as 0.", lambda x, axes: _without_nan(x, 0).sum(axes))
_reduction(
    "nanprod",
    "The product, with NaN counted as 1.",
    lambda x, axes: _without_nan(x, 1).prod(axes),
    differs=_FINITE_AT_ZERO,
)


@derived(
    "norm",
    reads=["data"],
    accepts="numbers",
    dtypes=lambda data, out_dtype: data if out_dtype is None else out_dtype,
    differs="The gradient of a norm of 0 is 0; MXNet's is NaN.",
)
def norm(
    data: Array,
    *,
    ord: Literal[1, 2] = 2,
    axis: Axes | None = None,
    out_dtype: DType | None = None,
    keepdims: bool = False,
    output_shape: Shape,
) -> Array:
    """The L1 or L2 norm of the elements along `axis`, or by default of all."""
    axes = _axes(data.ndim, axis)
    if ord == 2:  # in float64, so that the squares don't overflow
        return np.sqrt(np.square(data, dtype="float64").sum(axes)).reshape(output_shape)
    is_whole = data.dtype.kind in "iu" and (out_dtype is None or out_dtype.kind in "iu")
    sizes = np.abs(_as_64_bits(data)) if is_whole else np.abs(data, dtype="float64")
    return sizes.sum(axes).reshape(output_shape)


@norm.register_shape
def _(data: Shape, *, axis: Axes | None, keepdims: bool) -> Shape:
    return reduced_shape(data, _axes(len(data), axis), keepdims)


@derived(
    "moments", outputs=["output0", "output1"], reads=["data"], differs="`axes` may be left out, to mean all."
)
def moments(
    data: Array, *, axes: Axes | None = None, keepdims: bool = False, output_shape: Shape
) -> tuple[Array, Array]:
    """The mean and the biased variance along `axes`."""
    data, axes = widened(data), _axes(data.ndim, axes)
    count = reduced_count(data.shape, axes)
    center = data.sum(axes, keepdims=True) / count
    return center.reshape(output_shape), (np.square(data - center).sum(axes) / count).reshape(output_shape)


@moments.register_shape
def _(data: Shape, *, axes: Axes | None, keepdims: bool) -> list[Shape]:
    return [reduced_shape(data, _axes(len(data), axes), keepdims)] * 2


def _running_dtype(a: DType | None, dtype: DType | None) -> DType | str | None:
    return ("int64" if a == "bool" else a) if dtype is None else dtype


@derived("_np_cumsum", aliases=["cumsum"], accepts="numbers", dtypes=_running_dtype)
def cumsum(a: Array, *, axis: int | None = None, dtype: DType | None = None) -> Array:
    """The running sum along `axis`, or by default over the flattened data, after conversion to `dtype`."""
    return widened(a if dtype is None else a.astype(dtype, copy=False)).cumsum(axis)


@cumsum.register_shape
def _(a: Shape, *, axis: int | None) -> Shape:
    if axis is None:
        return (product(a),)
    normalize_axis(axis, len(a))
    return a
