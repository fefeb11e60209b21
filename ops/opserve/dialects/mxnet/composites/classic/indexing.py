"""Writing into copies of tensors, and arithmetic on indices."""

from typing import Any, TypeAlias

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import (
    TWO_OUTPUTS,
    arange,
    require_floats,
    require_shape,
    whole,
    zeros,
)
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import normalize_axis, product, require, require_rank
from opserve.primitives.slices import window_of, window_shape
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

Bounds: TypeAlias = tuple[int | None, ...]


def _assigned(data: Tensor, index: Any, values: Tensor) -> Tensor:
    if getattr(values, "dtype", data.dtype) != data.dtype:
        raise InvalidInput(f"the new values must be {data.dtype}, got {values.dtype}; inputs aren't cast")
    data = data.copy()
    data[index] = values
    return data


@composite("_contrib_index_copy", indices=["index_vector"])
def index_copy(old_tensor: Tensor, index_vector: Tensor, new_tensor: Tensor) -> Tensor:
    """`old_tensor`, with the rows of `new_tensor` at the places that `index_vector` lists."""
    require_rank(old_tensor.shape, "old_tensor", at_least=1)
    require_rank(index_vector.shape, "index_vector", 1)
    require_shape(new_tensor, "new_tensor", (*index_vector.shape, *old_tensor.shape[1:]))
    return _assigned(old_tensor, whole(index_vector), new_tensor)


@composite("_slice_assign", aliases=["_crop_assign", "_npi_slice_assign"])
def slice_assign(lhs: Tensor, rhs: Tensor, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Tensor:
    """`lhs`, with `rhs` in place of a slice."""
    require_shape(rhs, "rhs", window_shape(lhs.shape, begin, end, step))
    return _assigned(lhs, window_of(begin, end, step), rhs)


@composite("_slice_assign_scalar", aliases=["_crop_assign_scalar", "_npi_slice_assign_scalar"])
def slice_assign_scalar(
    data: Tensor, *, scalar: float = 0.0, begin: Bounds, end: Bounds, step: Bounds = ()
) -> Tensor:
    """The data, with `scalar` throughout a slice."""
    window_shape(data.shape, begin, end, step)
    return _assigned(data, window_of(begin, end, step), np.array(scalar).astype(data.dtype))


@composite("_scatter_set_nd", aliases=["_npi_scatter_set_nd"], indices=["indices"])
def scatter_set_nd(lhs: Tensor, rhs: Tensor, indices: Tensor, *, shape: tuple[Count, ...]) -> Tensor:
    """`lhs`, with `rhs` at the places that `gather_nd` would read."""
    require_shape(lhs, "lhs", shape)
    require_rank(indices.shape, "indices", at_least=2)
    require_rank(shape, "lhs", at_least=int(indices.shape[0]))
    require_shape(rhs, "rhs", (*indices.shape[1:], *shape[int(indices.shape[0]) :]))
    return _assigned(lhs, tuple(whole(indices)), rhs)


@composite("_contrib_index_array", indices=["data"])
def index_array(data: Tensor, *, axes: tuple[int, ...] | None = None) -> Tensor:
    """Each element's own indices along `axes`, on a new last axis."""
    require_rank(data.shape, "data", at_least=1)
    chosen = [normalize_axis(axis, data.ndim) for axis in axes or range(data.ndim)]
    steps = (arange(data.shape[axis])[:, *[None] * (data.ndim - 1 - axis)] for axis in chosen)
    return np.stack([np.broadcast_to(x, data.shape) for x in steps], -1)


def _strides(shape: tuple[int, ...]) -> list[Any]:
    if not shape or min(shape[1:], default=1) < 1 or product(shape[1:]) >= 2**63:
        raise InvalidInput(f"shape needs a size, and only its first may be unknown; got {shape}")
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


@composite("_ravel_multi_index", aliases=["ravel_multi_index"], indices=["data"])
def ravel_multi_index(data: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    """The flat index, in a tensor of `shape`, of each column of indices."""
    require_rank(data.shape, "data", 2)
    require_shape(data, "data", (len(shape), data.shape[1]))
    return (whole(data) * np.array(_strides(shape))[:, None]).sum(0).astype(data.dtype)


@composite("_unravel_index", aliases=["unravel_index"], indices=["data"])
def unravel_index(data: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    """For flat indices into a tensor of `shape`, the index along each axis, on a new first axis."""
    steps = [whole(data) // stride for stride in _strides(shape)]
    return np.stack([x % size if size > 0 else x for x, size in zip(steps, shape, strict=True)]).astype(
        data.dtype
    )


@composite(
    "_histogram",
    aliases=["_npi_histogram"],
    arguments=lambda bin_cnt: ["data"] if bin_cnt else ["data", "bins"],
    outputs=TWO_OUTPUTS,
    indices=["data", "bins"],
)
def histogram(
    data: Tensor, bins: Tensor, *, bin_cnt: Positive | None = None, range: tuple[float, float] | None = None
) -> Any:
    """How many elements lie in each bin, and the bins' edges: `bins`, or `bin_cnt` even ones over `range`."""
    if bin_cnt:
        if range is None or not range[0] <= range[1]:
            raise InvalidInput(f"bin_cnt needs a rising range, got {range}")
        low, high = range if range[0] < range[1] else (range[0] - 0.5, range[1] + 0.5)
        shares = arange(bin_cnt + 1) / bin_cnt
        bins = (low * (1 - shares) + high * shares).astype(data.dtype)
    require_rank(bins.shape, "bins", 1)
    require(bins.shape[0] >= 2, "bins needs at least two edges")
    values, counts = data.ravel(), zeros((bins.shape[0] - 1,), np.dtype("int64"))
    is_counted = (values >= bins[0]) & (values <= bins[-1])
    np.add.at(counts, np.searchsorted(bins[1:-1], values, "right"), whole(is_counted))
    return counts, bins


@composite("_contrib_count_sketch", indices=["h", "s"])
def count_sketch(
    data: Tensor, h: Tensor, s: Tensor, *, out_dim: Positive, processing_batch_size: int = 32
) -> Tensor:
    """Add each feature of the last axis, times its sign in `s`, to the output feature that `h` names."""
    require_floats(data=data, s=s)
    require_rank(data.shape, "data", at_least=2)
    require_shape(h, "h", (1, data.shape[-1]))
    require_shape(s, "s", h.shape)
    sketch = zeros((*data.shape[:-1], out_dim), data.dtype)
    np.add.at(sketch, (..., whole(h[0])), data * s[0])
    return sketch
