"""Primitives that make tensors from sizes."""

from typing import Any, Literal

from opserve.base.arrays import FLOAT64, Array, DType, Namespace
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Extent
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, require_rank


@builtin("np::sizes", dtypes=lambda: "int64")
def sizes(*, values: tuple[Extent, ...], xp: Namespace) -> Array:
    """The values as a vector. They matter where they are expressions of other tensors' sizes."""
    return xp.asarray(values, "int64")


sizes.register_shape(lambda values: (len(values),))


@builtin("np::arange", dtypes=lambda: "int64")
def arange(*, count: Extent, xp: Namespace) -> Array:
    """The integers from 0 up to `count`, which is left out."""
    return xp.arange(count, dtype="int64")


arange.register_shape(lambda count: (count,))


@builtin("np::count_to", indices=["count"], dtypes=lambda: "int64")
def count_to(count: Array, *, xp: Namespace) -> Array:
    """As `np::arange`, for a count that is a value. The result's size depends on it."""
    if (size := int(count)) < 0:
        raise InvalidInput("a count must not be negative")
    limits.check_memory(8 * size)
    return xp.arange(size, dtype="int64")


@count_to.register_shape
def _(count: Shape) -> Any:
    require_rank(count, "count", 0)
    return (None,)


@builtin("np::random", dtypes=lambda dtype: dtype)
def random(
    *, kind: Literal["uniform", "normal"], shape: tuple[Extent, ...], dtype: DType = FLOAT64, rng: Random
) -> Array:
    """Draws from [0, 1), or from the standard normal distribution, as float32 or float64."""
    return (rng.random if kind == "uniform" else rng.standard_normal)(shape, dtype=dtype)


random.register_shape(lambda shape: [shape])
