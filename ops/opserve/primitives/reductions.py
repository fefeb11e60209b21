"""Primitives that reduce some axes. `axis=None` is all of them, and `()` is none."""

from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType, widened
from opserve.operators.batch import along
from opserve.operators.builtin import Builtin, builtin
from opserve.operators.shapes import Shape, normalize_axes
from opserve.primitives.axes import Axes, remaining_shape, require_elements, shared_out, spread
from opserve.primitives.slopes import product_of_others


def reduced_shape(data: Shape, axis: Axes | None, keepdims: bool) -> list[Shape]:
    return [remaining_shape(data, normalize_axes(axis, len(data)), keepdims)]


def _reduction(name: str, doc: str, allows_empty: bool = True) -> Builtin:
    def forward(data: Array, *, axis: Axes | None = None, keepdims: bool = False) -> Array:
        return getattr(widened(data), name)(axis=axis, keepdims=keepdims)

    def dtype(data: DType | None) -> Any:
        return None if data is None else getattr(np.ones(1, data), name)().dtype

    def shape(data: Shape, *, axis: Axes | None, keepdims: bool) -> list[Shape]:
        if not allows_empty:
            require_elements(data, normalize_axes(axis, len(data)))
        return reduced_shape(data, axis, keepdims)

    forward.__doc__ = doc
    operator = builtin(f"np::{name}", accepts="anything", dtypes=dtype, maps=along("axis"))(forward)
    operator.register_shape(shape)
    return operator


def _product_gradient(grad: Array, data: Array, *, axis: Axes | None) -> Array:
    others = product_of_others(data, normalize_axes(axis, data.ndim))
    return spread(grad, data.shape, axis) * np.conjugate(others)


def _extreme_gradient(grad: Array, data: Array, output: Array, *, axis: Axes | None) -> Array:
    winners = (data == spread(output, data.shape, axis)).astype(widened(grad).dtype)
    return spread(grad, data.shape, axis) * winners / np.maximum(winners.sum(axis, keepdims=True), 1)


_reduction("sum", "The sum.").register_backward(
    lambda grad, data_shape, *, axis: spread(grad, data_shape, axis)
)
_reduction("mean", "The arithmetic mean.").register_backward(
    lambda grad, data_shape, *, axis: shared_out(grad, data_shape, axis)
)
_reduction("prod", "The product.").register_backward(_product_gradient)
_reduction("max", "The largest. Ties share the gradient.", False).register_backward(_extreme_gradient)
_reduction("min", "The smallest. Ties share the gradient.", False).register_backward(_extreme_gradient)
_reduction("any", "Whether any element isn't zero.").flat()
_reduction("all", "Whether no element is zero.").flat()
