"""Tensors made from kwargs or from another tensor's shape. A size of 0 is empty, and `()` is 0-d."""

from typing import Literal

import numpy as np

from opserve.base.arrays import DTYPES, FLOAT32, DType
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.numpy.common import as_dtype, define
from opserve.operators.kwargs import Count
from opserve.operators.own import Traits
from opserve.operators.shapes import require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions import creation
from opserve.tracing.stand_in import FUNCTIONS, apply

# These call the traced functions themselves: NumPy's own would allocate before any limit is checked.
Sizes = tuple[Count, ...]


@composite("_npi_full")
def full(*, shape: Sizes, dtype: DType = FLOAT32, value: float) -> Tensor:
    """One value everywhere."""
    return creation.full(shape, as_dtype(value, dtype), dtype)


@composite("_npi_zeros")
def zeros(*, shape: Sizes = (), dtype: DType = FLOAT32) -> Tensor:
    """Zeros."""
    return creation.full(shape, 0, dtype)


@composite("_npi_ones")
def ones(*, shape: Sizes = (), dtype: DType = FLOAT32) -> Tensor:
    """Ones."""
    return creation.full(shape, 1, dtype)


@composite("_npi_full_like", shape="(...)->(...)", traits=Traits(shapes_only_from=0))
def full_like(a: Tensor, *, fill_value: float, dtype: DType | None = None) -> Tensor:
    """One value everywhere, in the input's shape and by default in its dtype."""
    return np.full_like(a, as_dtype(fill_value, dtype or a.dtype), dtype)


@composite("_npi_eye")
def eye(*, N: Count, M: Count | None = None, k: int = 0, dtype: DType = FLOAT32) -> Tensor:
    """A matrix of `N` rows and `M` columns, with ones on its diagonal `k`."""
    return creation.eye(N, M, k, dtype)


@composite("_npi_identity")
def identity(*, shape: tuple[Count, Count], dtype: DType = FLOAT32) -> Tensor:
    """The identity matrix."""
    return creation.eye(*shape, dtype=dtype)


@composite("_npi_indices")
def indices(*, dimensions: Sizes, dtype: DType = DTYPES["int32"]) -> Tensor:
    """For each axis of a grid, every element's position along it."""
    return creation.indices(dimensions, dtype)


@composite("_npi_diag_indices_from", indices=["data"], traits=Traits(shapes_only_from=0))
def diag_indices_from(data: Tensor) -> Tensor:
    """For each axis, the positions of the main diagonal."""
    require_rank(data.shape, "data", at_least=2)
    for size in data.shape:
        same(size, data.shape[0], "all sizes")
    return np.broadcast_to(creation.arange(data.shape[0]), (data.ndim, data.shape[0]))


@composite("_npi_arange")
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: Literal[1] = 1,
    infer_range: bool = False,
    dtype: DType = FLOAT32,
) -> Tensor:
    """Values `step` apart from `start` up to `stop`, or else from 0 up to `start`. There may be none."""
    return apply("_arange", start=start, stop=stop, step=step, infer_range=infer_range, dtype=dtype)


@composite("_npi_logspace")
def logspace(
    *,
    start: float,
    stop: float,
    num: Count,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DType = FLOAT32,
) -> Tensor:
    """`base` to the power of `num` evenly spaced values."""
    return creation.logspace(start, stop, num, endpoint, base, dtype)


def _window(name: str) -> None:
    def forward(*, M: int, dtype: DType = FLOAT32) -> Tensor:
        return FUNCTIONS[getattr(np, name)](M).astype(dtype)

    define(f"_npi_{name}", f"The {name.title()} window of `M` points.", forward)


for _name in "hanning", "hamming", "blackman":
    _window(_name)
