"""Reductions over some axes, and the running sum."""

from collections.abc import Callable
from typing import Any, Literal, Unpack

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, namespace, widened
from opserve.operators.builtin import Builtin, Options, builtin
from opserve.operators.shapes import Shape, maximum, normalize_axes, normalize_axis, product
from opserve.primitives.axes import (
    Axes,
    aligned,
    reduced_count,
    remaining_shape,
    require_elements,
    shared_out,
    spread,
    summed_backwards,
)
from opserve.primitives.slopes import product_of_others


def _axes(rank: int, axis: Axes | None, exclude: bool = False) -> Axes:
    """The axes to reduce. Naming none means all, even with `exclude`."""
    if not axis:
        return tuple(range(rank))
    named = normalize_axes(axis, rank)
    return tuple(each for each in range(rank) if (each in named) != exclude)


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    """What is left of a shape. As in MXNet, that is never less than `(1,)`."""
    return remaining_shape(shape, axes, keepdims) or (1,)


def _mean(data: Array, axes: Axes) -> Array:
    return data.sum(axes, keepdims=True) / reduced_count(data.shape, axes)


def _exact_mean(data: Array, axes: Axes) -> Array:
    """Integers are divided before they are added, so that the sum neither overflows nor is rounded."""
    if data.dtype.kind not in "iu":
        return _mean(data, axes)
    data, count = _as_64_bits(data), maximum(1, reduced_count(data.shape, axes))
    rest = (data % count).sum(axes)
    floor = (data // count).sum(axes) + rest // count
    return floor + ((floor < 0) & (rest % count != 0))  # towards zero


def _as_64_bits(integers: Array) -> Array:
    return integers.astype("uint64" if integers.dtype.kind == "u" else "int64", copy=False)


def _without_nan(data: Array, replacement: int) -> Array:
    return namespace(data).where(np.isnan(data), replacement, data)


def reduction(
    name: str,
    doc: str,
    function: Callable[[Array, Axes], Array],
    slope: Callable[[Array, Axes], Array] | None = None,
    allows_empty: bool = True,
    **options: Unpack[Options],
) -> Builtin:
    """Register one row. `slope` gives the result's derivative by each element."""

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
    defaults: Any = {"accepts": "numbers"}
    operator = builtin(name, **defaults | options)(forward)

    @operator.register_shape
    def _(data: Shape, *, axis: Axes | None, keepdims: bool, exclude: bool) -> Shape:
        axes = _axes(len(data), axis, exclude)
        if not allows_empty:
            require_elements(data, axes)
        return reduced_shape(data, axes, keepdims)

    if slope is not None:

        @operator.register_backward
        def _(grad: Array, data: Array, *, axis: Axes | None, exclude: bool) -> Array:
            axes = _axes(data.ndim, axis, exclude)
            return aligned(grad, data.shape, axes) * slope(data, axes)

    return operator


_FINITE_AT_ZERO = "The gradient is right where an element is 0; MXNet's is NaN there."

# fmt: off
total = reduction("sum", "The sum.", lambda x, axes: x.sum(axes), aliases=["sum_axis"])
mean = reduction("mean", "The arithmetic mean; for integers, rounded towards zero.", _exact_mean)
reduction("nansum", "The sum, with NaN counted as 0.", lambda x, axes: _without_nan(x, 0).sum(axes),
          lambda x, axes: ~np.isnan(x))
reduction("prod", "The product.", lambda x, axes: x.prod(axes),
          product_of_others, differs=_FINITE_AT_ZERO)
reduction("nanprod", "The product, with NaN counted as 1.", lambda x, axes: _without_nan(x, 1).prod(axes),
          lambda x, axes: product_of_others(_without_nan(x, 1), axes) * ~np.isnan(x),
          differs=_FINITE_AT_ZERO)
reduction("max", "The largest element. Ties each get the whole gradient.", lambda x, axes: x.max(axes),
          lambda x, axes: x == x.max(axes, keepdims=True), allows_empty=False, aliases=["max_axis"])
reduction("min", "The smallest element. Ties each get the whole gradient.", lambda x, axes: x.min(axes),
          lambda x, axes: x == x.min(axes, keepdims=True), allows_empty=False, aliases=["min_axis"])
# fmt: on


@total.register_backward
def _(grad: Array, data_shape: tuple[int, ...], *, axis: Axes | None, exclude: bool) -> Array:
    return spread(grad, data_shape, _axes(len(data_shape), axis, exclude)).copy()


@mean.register_backward
def _(grad: Array, data_shape: tuple[int, ...], *, axis: Axes | None, exclude: bool) -> Array:
    return shared_out(grad, data_shape, _axes(len(data_shape), axis, exclude)).copy()


def _length(data: Array, axes: Axes) -> Array:
    """The Euclidean norm, in float64 so that the squares don't overflow."""
    return np.sqrt(np.square(data, dtype="float64").sum(axes, keepdims=True))


@builtin(
    "norm",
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
    if ord == 2:
        return _length(data, axes).reshape(output_shape)
    is_whole = data.dtype.kind in "iu" and (out_dtype is None or out_dtype.kind in "iu")
    sizes = np.abs(_as_64_bits(data)) if is_whole else np.abs(data, dtype="float64")
    return sizes.sum(axes).reshape(output_shape)


@norm.register_shape
def _(data: Shape, *, axis: Axes | None, keepdims: bool) -> Shape:
    return reduced_shape(data, _axes(len(data), axis), keepdims)


@norm.register_backward
def _(grad: Array, data: Array, *, ord: int, axis: Axes | None) -> Array:
    axes = _axes(data.ndim, axis)
    grad = aligned(grad, data.shape, axes)
    if ord == 1:
        return grad * np.sign(data)
    length = _length(data, axes)
    return grad / (length + (length == 0)) * data


@builtin("moments", outputs=["output0", "output1"], differs="`axes` may be left out, to mean all.")
def moments(
    data: Array, *, axes: Axes | None = None, keepdims: bool = False, output_shape: Shape
) -> tuple[Array, Array]:
    """The mean and the biased variance along `axes`."""
    data, axes = widened(data), _axes(data.ndim, axes)
    center = _mean(data, axes)
    return center.reshape(output_shape), _mean(np.square(data - center), axes).reshape(output_shape)


@moments.register_shape
def _(data: Shape, *, axes: Axes | None, keepdims: bool) -> list[Shape]:
    return [reduced_shape(data, _axes(len(data), axes), keepdims)] * 2


@moments.register_backward
def _(grads: list[Array], data: Array, *, axes: Axes | None) -> Array:
    data, axes = widened(data), _axes(data.ndim, axes)
    mean_grad, variance_grad = (aligned(grad, data.shape, axes) for grad in grads)
    return (mean_grad + 2 * variance_grad * (data - _mean(data, axes))) / reduced_count(data.shape, axes)


def _running_dtype(a: DType | None, dtype: DType | None) -> DType | str | None:
    return ("int64" if a == "bool" else a) if dtype is None else dtype


@builtin("_np_cumsum", aliases=["cumsum"], accepts="numbers", dtypes=_running_dtype)
def cumsum(a: Array, *, axis: int | None = None, dtype: DType | None = None) -> Array:
    """The running sum along `axis`, or by default over the flattened data, after conversion to `dtype`."""
    return widened(a if dtype is None else a.astype(dtype, copy=False)).cumsum(axis)


@cumsum.register_shape
def _(a: Shape, *, axis: int | None) -> Shape:
    if axis is None:
        return (product(a),)
    normalize_axis(axis, len(a))
    return a


@cumsum.register_backward
def _(grad: Array, a_shape: Shape, *, axis: int | None, xp: Namespace) -> Array:
    return summed_backwards(grad, axis=axis, xp=xp).reshape(a_shape)
