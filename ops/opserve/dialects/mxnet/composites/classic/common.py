"""What these operators share."""

from collections.abc import Callable
from typing import Any, TypeAlias

from opserve.base.arrays import DType
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.composites.base import BuiltinComposite
from opserve.operators.shapes import Dim, Shape, merge, show
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

Decorator: TypeAlias = Callable[[Callable[..., Any]], BuiltinComposite]
TWO_OUTPUTS = ("output0", "output1")


def require_shape(tensor: Tensor, name: str, shape: Shape) -> None:
    if merge(tensor.shape, shape) is None:
        raise ShapeMismatch(f"{name} must have the shape {show(shape)}, got {show(tensor.shape)}")


def require_floats(**tensors: Tensor) -> None:
    """All of one floating dtype. None stands for an input that is absent."""
    (first, dtype), *others = ((name, x.dtype) for name, x in tensors.items() if x is not None)
    if dtype.kind != "f":
        raise InvalidInput(f"{first} must have a floating-point dtype, got {dtype}")
    for name, other in others:
        if other != dtype:
            raise InvalidInput(f"{name} must be {dtype} as {first} is, got {other}; inputs aren't cast")


def whole(indices: Tensor) -> Tensor:
    """MXNet's indices may have any dtype."""
    return indices.astype("int64", copy=False)


def zeros(shape: Shape, dtype: DType) -> Tensor:
    """As a stand-in, which can be written to at traced places and takes no memory while tracing."""
    return np.broadcast_to(as_stand_in(np.zeros((), dtype)), shape).copy()


def arange(count: Dim) -> Tensor:
    """As a stand-in, so that the limits on memory apply to it."""
    return apply("np::arange", count=count)
