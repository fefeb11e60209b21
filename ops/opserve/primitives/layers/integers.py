"""Layers on codes of 8 bits or fewer. Only `transforms/narrowing.py` makes them, after any derivative."""

from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, Array
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape
from opserve.primitives.layers.patches import convolve
from opserve.primitives.layers.windows import Margins, Steps, Window

INT32 = np.dtype("int32")
# What the kernels take. So many terms can't overflow a sum, and a panel of them fits a thread's stack.
MOST_DEPTH, MOST_TAPS = 1 << 14, 1024


def _centered(codes: Array, zero_point: Array) -> Array:
    """In float64, which holds their sums exactly. NumPy's products of integers are very slow."""
    return codes.astype(FLOAT64) - zero_point


@builtin(
    "np::integer_product",
    accepts="anything",
    mixed=["data_zero", "weight", "weight_zero"],
    dtypes=lambda: INT32,
)
def integer_product(data: Array, data_zero: Array, weight: Array, weight_zero: Array) -> Array:
    """`(data - data_zero) @ (weight - weight_zero).T`, exactly. The data has one zero point."""
    return _centered(data, data_zero.reshape(())) @ _centered(weight, weight_zero).T


@integer_product.register_shape
def _(data: Shape, weight: Shape) -> Shape:
    return (*data[:-1], weight[0])


@builtin(
    "np::integer_convolution",
    accepts="anything",
    mixed=["data_zero", "weight", "weight_zero"],
    dtypes=lambda: INT32,
)
def integer_convolution(
    data: Array,
    data_zero: Array,
    weight: Array,
    weight_zero: Array,
    *,
    kernel: Steps,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
) -> Array:
    """The same for `Convolution`, with channels first."""
    window = Window.of_convolution(data.shape, kernel, stride, dilate, pad, None)
    return convolve(_centered(data, data_zero.reshape(())), _centered(weight, weight_zero), window, num_group)


@integer_convolution.register_shape
def _(data: Shape, weight: Shape, **kwargs: Any) -> Shape:
    return (data[0], weight[0], *Window.of_convolution(data, **kwargs).positions)


@builtin(
    "np::block_product",
    accepts="anything",
    mixed=["data_scales", "weight", "weight_zero", "scales"],
    dtypes=lambda: FLOAT32,
)
def block_product(data: Array, data_scales: Array, weight: Array, weight_zero: Array, scales: Array) -> Array:
    """`(data * data_scales) @ ((weight - weight_zero) * scales).T`. Both end in the axes (blocks, size)."""
    weights = (weight.astype(FLOAT32) - weight_zero) * scales
    return np.tensordot(data * data_scales, weights, ((-2, -1), (1, 2)))


@block_product.register_shape
def _(data: Shape, weight: Shape) -> Shape:
    return (*data[:-2], weight[0])
