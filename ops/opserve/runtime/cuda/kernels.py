"""Launching the CUDA kernels. Each function takes the driver and device arrays, and makes its result."""

import math
from collections.abc import Sequence

from opserve.base.arrays import Array
from opserve.expr.nodes import PrimExpr
from opserve.kernels.cuda.sources import LAYERS, broadcast_layout, formula_source
from opserve.kernels.formulas import generalized
from opserve.primitives.layers.windows import Slide
from opserve.runtime.cuda.driver import Driver, Matrices

MAX_ELEMENTS = 1 << 30  # kernels count in 32 bits
POOLINGS = ("max", "sum", "avg", "avg with padding")
_WARP = 32
_COLUMN_FLOATS = 1 << 26  # unfolded at once


def formula(
    driver: Driver, shape: Sequence[int], value: PrimExpr, names: Sequence[str], *operands: Array
) -> Array:
    general, constants = generalized(value, tuple(names))
    result = driver.xp.empty(shape, "float32")
    broadcasts = tuple(operand.size < result.size for operand in operands)
    sizes, strides = broadcast_layout(shape, [operand.shape for operand in operands])
    arguments: list[Array] = sizes if any(broadcasts) else []
    source = formula_source(general, broadcasts, len(constants), len(arguments))
    for operand, broadcast, own in zip(operands, broadcasts, strides, strict=True):
        arguments += [driver.dense(operand), *own * broadcast]
    driver.launch(source, "formula", result.size, result, result.size, *arguments, *constants)
    return result


def _axes(slides: Sequence[Slide]) -> list[int]:
    return [n for s in slides for n in (s.size, s.positions, s.kernel, s.stride, s.dilation, s.before)]


def convolution(
    driver: Driver, shape: Sequence[int], slides: Sequence[Slide], groups: int, data: Array, weight: Array
) -> Array:
    data, weight, result = driver.dense(data), driver.dense(weight), driver.xp.empty(shape, "float32")
    (batch, channels), filters = data.shape[:2], shape[1]
    if groups == channels == filters:
        driver.launch(
            LAYERS, "depthwise", result.size, result, data, weight, result.size, channels, *_axes(slides)
        )
        return result
    pixels, depth, own = math.prod(shape[2:]), weight.size // filters, filters // groups
    pointwise = all((slide.kernel, slide.stride, slide.before) == (1, 1, 0) for slide in slides)
    step = batch if pointwise else max(1, _COLUMN_FLOATS // (groups * depth * pixels))
    for first in range(0, batch, step):
        columns = images = data[first : first + step]
        if not pointwise:
            columns = driver.xp.empty(len(images) * groups * depth * pixels, "float32")
            driver.launch(LAYERS, "unfold", columns.size, columns, images, columns.size, *_axes(slides))
        for group in range(groups):
            left = Matrices(weight, group * own * depth)
            right = Matrices(columns, group * depth * pixels, groups * depth * pixels)
            target = Matrices(result, (first * filters + group * own) * pixels, filters * pixels)
            driver.multiply(left, right, target, (len(images), own, pixels, depth))
    return result


def fully_connected(driver: Driver, shape: Sequence[int], data: Array, weight: Array) -> Array:
    result, (units, features) = driver.xp.empty(shape, "float32"), weight.shape
    matrices = (Matrices(driver.dense(array)) for array in (data, weight))
    driver.multiply(
        next(matrices), next(matrices), Matrices(result), (1, data.size // features, units, features), True
    )
    return result


def pooling(driver: Driver, shape: Sequence[int], slides: Sequence[Slide], kind: str, data: Array) -> Array:
    result = driver.xp.empty(shape, "float32")
    driver.launch(
        LAYERS,
        "pool",
        result.size,
        result,
        driver.dense(data),
        result.size,
        POOLINGS.index(kind),
        *_axes(slides),
    )
    return result


def over_rows(driver: Driver, name: str, length: int, settings: Sequence[float], data: Array) -> Array:
    """`softmax` or `standardize`, on each run of `length` elements."""
    result, rows = driver.xp.empty(data.shape, "float32"), data.size // length
    driver.launch(LAYERS, name, rows * _WARP, result, driver.dense(data), rows, length, *settings)
    return result
