"""What the NumPy-style operators share."""

from collections.abc import Callable
from typing import Any, TypeAlias, Unpack

import numpy as np

from opserve.base.arrays import FLOAT32, DType
from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.operators.builtin import Options
from opserve.tracing.dispatch import Tensor

Ints: TypeAlias = tuple[int, ...]
RIGHT_GRADIENT = "The gradient is the true one, where MXNet's is wrong for some inputs."


def define(name: str, doc: str, function: Callable[..., Any], **options: Unpack[Options]) -> None:
    """Register one row of a table."""
    function.__doc__ = doc
    composite(name, **options)(function)


def numbered(count: int) -> list[str]:
    """Outputs that have a number even where there is only one."""
    return [f"output{index}" for index in range(count)]


def promoted(*tensors: Tensor) -> list[Tensor]:
    """In one dtype. Unlike in NumPy, an integer never widens a float, and int8 with uint8 is int32."""
    dtypes = [x.dtype for x in tensors]
    dtype = np.result_type(*([x for x in dtypes if x.kind == "f"] or dtypes))
    if dtype == "int16" and dtype not in dtypes:
        dtype = np.dtype("int32")
    return [x.astype(dtype, copy=False) for x in tensors]


def floating(x: Tensor, dtype: DType = FLOAT32) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(dtype)


def integral(x: Tensor) -> Tensor:
    if x.dtype.kind not in "biu":
        raise InvalidInput(f"it takes integers, got {x.dtype}")
    return x


def as_dtype(number: float, dtype: DType) -> Any:
    """A Python number that NumPy takes beside that dtype. An integer is truncated, and wraps as in C."""
    return number if dtype.kind == "f" else np.array(int(number)).astype(dtype).item()
