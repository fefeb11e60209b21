"""Dropout. Backward draws the mask again from forward's seed."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from opserve.base.arrays import Array
from opserve.operators.builtin import builtin
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, normalize_axis


def _drops(p: float, mode: str, is_train: bool) -> bool:
    return p > 0 and (is_train or mode == "always")


def _drop(values: Array, p: float, axes: tuple[int, ...], rng: Random | None) -> Array:
    if rng is None:
        return values
    shared = {axis % values.ndim for axis in axes}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(values.shape))
    output = values * (rng.random(shape, dtype=np.float32) >= p)
    return output / (1 - p) if p < 1 else output


@builtin(
    "Dropout",
    random_when=_drops,
    linear_in=["data"],
    formula=lambda p, mode, is_train: None if _drops(p, mode, is_train) else "data",
    differs="With `p=1` the result is zero, not NaN.",
)
def dropout(
    data: Array,
    *,
    p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5,
    mode: Literal["training", "always"] = "training",
    axes: tuple[int, ...] = (),
    rng: Random,
) -> Array:
    """In training, zero each element with probability `p` and divide the rest by `1 - p`.

    Elements along `axes` are kept or dropped together.
    """
    return _drop(data, p, axes, rng)


@dropout.register_shape
def _(data: Shape, *, axes: tuple[int, ...]) -> Shape:
    for axis in axes:
        normalize_axis(axis, len(data))
    return data


@dropout.register_backward
def _(grad: Array, *, p: float, axes: tuple[int, ...], rng: Random) -> Array:
    return _drop(grad, p, axes, rng)
