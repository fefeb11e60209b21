"""Tensors of random numbers."""

from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import Array, DType
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape

FloatType: TypeAlias = Literal["float16", "float32", "float64"] | None
Deviation: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]

OTHER_NUMBERS = "The numbers come from another generator, so a seed gives other values than in MXNet."


def _drawn_as(dtype: DType) -> DType:
    """Generators have no float16."""
    return np.promote_types(dtype, "float32")


def _uniform(rng: Random, shape: tuple[int, ...], dtype: DType, low: float, high: float) -> Array:
    values = (low + (high - low) * rng.random(shape, dtype=_drawn_as(dtype))).astype(dtype, copy=False)
    # Rounding can reach `high`, which the range leaves out.
    last = np.nextafter(dtype.type(high), dtype.type(low))
    if high == 0:  # the next number below is subnormal, and a caller's GPU code may take it for 0
        last = dtype.type(max(low, -float(np.finfo(dtype).tiny)))
    return np.minimum(values, last)


def _normal(rng: Random, shape: tuple[int, ...], dtype: DType, loc: float, scale: float) -> Array:
    return loc + scale * rng.standard_normal(shape, dtype=_drawn_as(dtype))


def _dtype(dtype: FloatType) -> DType:
    return np.dtype(dtype or "float32")


def _require_range(low: float, high: float) -> None:
    if not low <= high:
        raise InvalidInput(f"low must be at most high, got {low} and {high}")


@builtin("_random_uniform", aliases=["random_uniform", "uniform"], dtypes=_dtype, differs=OTHER_NUMBERS)
def uniform(
    *, low: float = 0.0, high: float = 1.0, shape: tuple[Count, ...], dtype: FloatType = None, rng: Random
) -> Array:
    """Draw evenly from `low` up to, but not including, `high`."""
    return _uniform(rng, shape, _dtype(dtype), low, high)


@uniform.register_shape
def _(*, low: float, high: float, shape: Shape) -> Shape:
    _require_range(low, high)
    return shape


@builtin("_random_uniform_like", differs=OTHER_NUMBERS)
def uniform_like(data: Array, *, low: float = 0.0, high: float = 1.0, rng: Random) -> Array:
    """`_random_uniform` in the data's shape and dtype."""
    return _uniform(rng, data.shape, data.dtype, low, high)


@uniform_like.register_shape
def _(data: Shape, *, low: float, high: float) -> Shape:
    _require_range(low, high)
    return data


@builtin("_random_normal", aliases=["random_normal", "normal"], dtypes=_dtype, differs=OTHER_NUMBERS)
def normal(
    *,
    loc: float = 0.0,
    scale: Deviation = 1.0,
    shape: tuple[Count, ...],
    dtype: FloatType = None,
    rng: Random,
) -> Array:
    """Draw from the normal distribution with the mean `loc` and the standard deviation `scale`."""
    return _normal(rng, shape, _dtype(dtype), loc, scale)


@normal.register_shape
def _(*, shape: Shape) -> Shape:
    return shape


@builtin("_random_normal_like", shape="(...)->(...)", differs=OTHER_NUMBERS)
def normal_like(data: Array, *, loc: float = 0.0, scale: Deviation = 1.0, rng: Random) -> Array:
    """`_random_normal` in the data's shape and dtype."""
    return _normal(rng, data.shape, data.dtype, loc, scale)


uniform_like.flat()
normal_like.flat()
