"""Operators that take and put elements by indices or by a condition."""

from typing import Literal, TypeAlias

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.shapes import size_of
from opserve.operators.shapes import merge, normalize_axis, require, require_rank, same, show
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import positions
from opserve.tracing.functions.taking import not_negative
from opserve.tracing.functions.views import with_rank
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINE = {"none": "set", "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _element_key(data: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """Unlike NumPy's `take_along_axis`, the indices may cover only a corner of the data."""
    require_rank(indices.shape, "indices", data.ndim)
    axis = normalize_axis(axis, data.ndim)
    sizes = enumerate(indices.shape)
    return [indices if place == axis else positions(size, place, data.ndim) for place, size in sizes]


def _columns(indices: Tensor) -> list[Tensor]:
    return [indices[..., place] for place in range(indices.shape[-1])]


def _scattered(data: Tensor, key: list[Tensor], updates: Tensor, reduction: Reduction) -> Tensor:
    taken = apply("np::gather", data, *key).shape
    require(
        merge(updates.shape, taken) is not None, f"updates must be {show(taken)}, got {show(updates.shape)}"
    )
    if reduction != "mean":
        return apply("np::scatter", data, updates, *key, combine=_COMBINE[reduction])
    counts = _scattered(np.ones_like(data, "int64"), key, np.ones_like(updates, "int64"), "add")
    if data.dtype.kind == "f":
        return _scattered(widened(data), key, widened(updates), "add") / counts.astype(widened(data).dtype)
    # Quotients and remainders are summed apart, so that no total overflows.
    dtype = "uint64" if data.dtype.kind == "u" else "int64"
    data, updates, counts = (x.astype(dtype) for x in (data, updates, counts))
    parts = zip(divmod(data, counts), divmod(updates, counts[tuple(key)]), strict=True)
    quotients, remainders = (_scattered(own, key, added, "add") for own, added in parts)
    return quotients + remainders // counts


@onnx_op("GatherElements", moves_text=True)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return apply("np::gather", data, *_element_key(data, indices, axis))


@onnx_op("Scatter", "ScatterElements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scattered(data, _element_key(data, indices, axis), updates, reduction)


@onnx_op("GatherND", moves_text=True)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    require(0 <= batch_dims < min(data.ndim, indices.ndim), f"batch_dims {batch_dims} is out of range")
    sizes = [same(data.shape[x], indices.shape[x], "the inputs' batch sizes") for x in range(batch_dims)]
    batch = [positions(size, place, indices.ndim - 1) for place, size in enumerate(sizes)]
    return apply("np::gather", data, *batch, *_columns(indices))


@onnx_op("ScatterND")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    if indices.shape[-1] == 0:  # each update is for the whole
        return _scattered(data[None], [np.zeros_like(indices, shape=indices.shape[:-1])], updates, reduction)[
            0
        ]
    return _scattered(data, _columns(indices), updates, reduction)


@onnx_op("TensorScatter")
def tensor_scatter(
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    require(normalize_axis(axis, past_cache.ndim) > 0, "axis must not be the batch's")
    cache, update = (np.moveaxis(x, axis, 1) for x in (past_cache, update))
    places = positions(update.shape[1], 1, 2) + (0 if write_indices is None else write_indices[:, None])
    places = places % cache.shape[1] if mode == "circular" else not_negative(places)
    return np.moveaxis(_scattered(cache, [positions(cache.shape[0], 0, 2), places], update, "none"), 1, axis)


@onnx_op("ReverseSequence")
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "batch_axis and time_axis must be 0 and 1, in either order")
    steps, rows = (positions(x.shape[axis], axis, 2) for axis in (time_axis, batch_axis))
    lengths = np.expand_dims(sequence_lens.reshape(x.shape[batch_axis]), time_axis)
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    return x[rows, sources] if time_axis else x[sources, rows]


@onnx_op("Compress", moves_text=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return np.compress(condition, x, axis)


@onnx_op("NonZero", own_dtype=True)
def nonzero(x: Tensor) -> Tensor:
    found = apply("np::nonzero", with_rank(x, 1))
    return found if x.ndim else found[:0]


@onnx_op("OneHot", own_dtype=True)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    count, axis = size_of(depth.astype("int64")), normalize_axis(axis, indices.ndim + 1)
    require(count >= 0, f"depth must not be negative, got {count}")
    indices = np.expand_dims(indices.astype("int64"), axis)
    indices = np.where(indices < 0, indices + count, indices) if opset >= 11 else indices
    off, on = values
    return np.where(indices == positions(count, axis, indices.ndim), on, off)
