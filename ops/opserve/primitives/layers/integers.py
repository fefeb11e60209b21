"""Layers on codes of 8 bits or fewer. `transforms/narrowing.py` makes them, after any derivative is taken."""

from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, Array, DType, Namespace
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, exact_quotient, product, require, require_rank, same
from opserve.primitives.layers.patches import convolve, patch_scratch
from opserve.primitives.layers.windows import Margins, Steps, Window

INT32, BYTES = np.dtype("int32"), (np.dtype("int8"), np.dtype("uint8"))
# So many terms can't overflow a sum, and a panel of them fits a thread's stack.
MOST_DEPTH, MOST_TAPS = 1 << 14, 1024


def _of_sums(data: DType, data_zero: DType, weight: DType, weight_zero: DType) -> DType:
    for codes, zero in (data, data_zero), (weight, weight_zero):
        if codes is not None and zero is not None and (codes not in BYTES or zero != codes):
            raise InvalidInput(
                f"codes and their zero point must both be int8 or uint8, got {codes} and {zero}"
            )
    return INT32


def _of_blocks(data: DType, weight: DType, weight_zero: DType) -> DType:
    if not all(x is None or x in (*BYTES, FLOAT32) for x in (data, weight_zero)):
        raise InvalidInput("the data and the zero points must be int8, uint8 or float32")
    if weight is not None and weight not in BYTES:
        raise InvalidInput(f"the weight must be int8 or uint8, got {weight}")
    return FLOAT32


def _check_parameter(shape: Shape, codes: Shape, varying: int) -> None:
    """A scale or a zero point is one number, or has the codes' rank and may vary along their first axes."""
    require(len(shape) in (0, len(codes)), "a scale or a zero point must be 0-d, or have its codes' rank")
    for axis, size in enumerate(shape):
        if size != 1:
            same(size, codes[axis] if axis < varying else 1, "the sizes of codes and of their parameters")


def _check_depth(weight: Shape) -> None:
    require(product(weight[1:]) <= MOST_DEPTH, f"a filter may have at most {MOST_DEPTH} weights")


def _centered(codes: Array, zero_point: Array) -> Array:
    """In float64, which holds their sums exactly. NumPy's products of integers are very slow."""
    return codes.astype(FLOAT64) - zero_point


_ON_CODES: Any = {"accepts": "anything", "mixed": ["data_zero", "weight", "weight_zero"], "dtypes": _of_sums}


@builtin("np::integer_product", **_ON_CODES)
def integer_product(data: Array, data_zero: Array, weight: Array, weight_zero: Array) -> Array:
    """`(data - data_zero) @ (weight - weight_zero).T`, exactly. Each filter may have its own zero point."""
    return _centered(data, data_zero) @ _centered(weight, weight_zero).T


@integer_product.register_shape
def _(data: Shape, data_zero: Shape, weight: Shape, weight_zero: Shape) -> list[Shape]:
    require_rank(data, "data", at_least=1)
    require_rank(data_zero, "data_zero", 0)
    require_rank(weight, "weight", 2)
    same(data[-1], weight[1], "the widths of data and weight")
    _check_parameter(weight_zero, weight, 1)
    _check_depth(weight)
    return [(*data[:-1], weight[0])]


def padded_window(data: Shape, before: Margins, after: Margins, **kwargs: Any) -> Window:
    """The window over the data with its margins."""
    require(len(before) == len(after) == len(data) - 2, "before and after need a margin for each axis")
    return Window.of_convolution((*data[:2], *map(sum, zip(data[2:], before, after, strict=True))), **kwargs)


@builtin(
    "np::integer_convolution",
    scratch=lambda data, **kwargs: patch_scratch(data[0], data[1], padded_window(data, **kwargs)),
    **_ON_CODES,
)
def integer_convolution(
    data: Array,
    data_zero: Array,
    weight: Array,
    weight_zero: Array,
    *,
    kernel: Steps,
    before: Margins,
    after: Margins,
    stride: Steps = (),
    dilate: Steps = (),
    num_group: Positive = 1,
    xp: Namespace,
) -> Array:
    """`Convolution` of codes less their zero points, exactly, with channels first and one or two axes.

    `before` and `after` are the margins of each axis, which stand for zeros.
    """
    padded = xp.pad(_centered(data, data_zero), [(0, 0), (0, 0), *zip(before, after, strict=True)])
    window = Window.of_convolution(padded.shape, kernel, stride, dilate)
    return convolve(padded, _centered(weight, weight_zero), window, num_group)


@integer_convolution.register_shape
def _(
    data: Shape, data_zero: Shape, weight: Shape, weight_zero: Shape, *, num_group: int, **kwargs: Any
) -> list[Shape]:
    window = padded_window(data, **kwargs)
    require(len(data) <= 4 and product(window.kernel) <= MOST_TAPS, "the kernel is too large")
    require_rank(data_zero, "data_zero", 0)
    require_rank(weight, "weight", len(data))
    exact_quotient(weight[0], num_group, "the filters")
    for size, wanted in zip((weight[1] * num_group, *weight[2:]), (data[1], *window.kernel), strict=True):
        same(size, wanted, "the weight's sizes, and the channels and the kernel")
    _check_parameter(weight_zero, weight, 1)
    _check_depth(weight)
    return [(data[0], weight[0], *window.positions)]


@builtin(
    "np::block_product",
    accepts="anything",
    mixed=["data", "weight", "weight_zero"],
    dtypes=_of_blocks,
)
def block_product(
    data: Array, data_scales: Array, weight: Array, weight_zero: Array, scales: Array, *, xp: Namespace
) -> Array:
    """`(data * data_scales) @ ((weight - weight_zero) * scales).T`. Both end in the axes (blocks, size)."""
    weights = (weight.astype(FLOAT32) - weight_zero) * scales
    return xp.tensordot(data * data_scales, weights, ((-2, -1), (1, 2)))


@block_product.register_shape
def _(data: Shape, data_scales: Shape, weight: Shape, weight_zero: Shape, scales: Shape) -> list[Shape]:
    require_rank(data, "data", at_least=2)
    require_rank(weight, "weight", 3)
    for size, wanted in zip(data[-2:], weight[1:], strict=True):
        same(size, wanted, "the blocks of data and weight")
    require(weight[1] == 1 or weight[2] % 8 == 0, "a block's size must be a multiple of 8")
    _check_parameter(data_scales, data, len(data) - 1)
    _check_parameter(weight_zero, weight, 2)
    _check_parameter(scales, weight, 2)
    _check_depth(weight)
    return [(*data[:-2], weight[0])]
