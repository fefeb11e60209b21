"""The primitives that take and put elements, and those that make tensors from sizes."""

from collections.abc import Sequence
from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.dtypes import held
from opserve.operators.shapes import broadcast, product
from opserve.primitives.pairs import places_of_pairs
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_REDUCTIONS = {"set": None, "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}
_WHOLE = slice(None, None, 1)


@exports("np::within")
def within(indices: Tensor, *, low: Any, high: Any, mode: str) -> Tensor:
    """A model can't refuse an index. A float that int64 can't hold stays beyond every axis."""
    if indices.dtype.kind == "f":
        indices = emit("Clip", widened(indices), *np.array([-(2**62), 2**62], widened(indices).dtype))
    places = indices.astype("int64", copy=False)
    if mode == "clip":
        return emit("Clip", places, as_stand_in(low), as_stand_in(high))
    return places % (high + 1) if mode == "wrap" else places


@exports("np::gather")
def gather(data: Tensor, *indices: Tensor, axis: int) -> Tensor:
    places = [x.astype("int64", copy=False) for x in indices]
    if len(places) == 1:
        return emit("Gather", data, places[0], axis=axis)
    coordinates = np.stack(np.broadcast_arrays(*places), -1)
    indexed_first = np.moveaxis(data, range(axis, axis + len(places)), range(len(places)))
    taken, rank = emit("GatherND", indexed_first, coordinates), coordinates.ndim - 1
    return np.moveaxis(taken, range(rank), range(axis, axis + rank))


@exports("np::scatter")
def scatter(data: Tensor, updates: Tensor, *indices: Tensor, axis: int, combine: str) -> Tensor:
    """By ScatterElements, on three axes: ONNX Runtime's ScatterND races where indices repeat."""
    before, sizes, after = (
        data.shape[:axis],
        data.shape[axis:][: len(indices)],
        data.shape[axis:][len(indices) :],
    )
    taken, flat = broadcast(*(x.shape for x in indices)), None
    for size, index in zip(sizes, indices, strict=True):
        place = np.where(index < 0, index.astype("int64") + size, index.astype("int64"))
        flat = place if flat is None else flat * size + place
    flat = as_stand_in(flat).reshape(product(taken))
    box = (product(before), product(taken), product(after))
    rows = np.broadcast_to(updates, (*before, *taken, *after)).reshape(box)
    whole = data.reshape(box[0], product(sizes), box[2])
    if combine == "set":  # ONNX leaves open which of two sets stays, so both write the last one's value
        order = np.arange(flat.size)
        last = emit("ScatterElements", np.zeros(product(sizes), "int64"), flat, order, reduction="max")
        rows = rows[:, last[flat]]
    elif data.dtype == "uint64" and combine in ("maximum", "minimum"):
        no_form("runtimes can't order uint64; cast it to int64")
    else:
        whole, rows = (held("ScatterElements", widened(x)) for x in (whole, rows))
    places = np.broadcast_to(flat[:, None], box)
    result = emit("ScatterElements", whole, places, rows, axis=1, reduction=_REDUCTIONS[combine])
    if combine in ("maximum", "minimum") and data.dtype.kind == "f":
        missing = (np.where(np.isnan(x), x, 0) for x in (whole, rows))
        result = result + emit(
            "ScatterElements", next(missing), places, next(missing), axis=1, reduction="add"
        )
    return result.reshape(data.shape)


@exports("np::update_slice")
def update_slice(data: Tensor, update: Tensor, *, begin: Any, end: Any, step: Any) -> Tensor:
    return _updated(data, update, [slice(*bounds) for bounds in zip(begin, end, step, strict=True)], 0)


def _updated(data: Tensor, update: Tensor, window: Sequence[slice], axis: int) -> Tensor:
    """One axis at a time, from `axis` on."""
    if axis == len(window):
        return np.broadcast_to(update, data.shape)
    part, size, lead = window[axis], data.shape[axis], [_WHOLE] * axis
    if part == _WHOLE:
        return _updated(data, update, window, axis + 1)
    inner = _updated(data[(*lead, part)], update, window, axis + 1)
    if part.step == 1 and all(isinstance(x, int | None) for x in (size, part.start, part.stop)):
        start = part.indices(size)[0]
        parts = [data[(*lead, slice(start))], inner, data[(*lead, slice(start + inner.shape[axis], None))]]
        return np.concatenate([x for x in parts if x.shape[axis]] or [data], axis)
    places = as_stand_in(np.arange(size))[part, None]
    return np.moveaxis(
        emit("ScatterND", np.moveaxis(data, axis, 0), places, np.moveaxis(inner, axis, 0)), 0, axis
    )


def _window_places(count: Any, width: Any) -> Tensor:
    return as_stand_in(np.arange(count))[:, None] + np.arange(width)


@exports("np::windows")
def windows(data: Tensor, *, width: Any, axis: int) -> Tensor:
    return np.take(data, _window_places(data.shape[axis] - width + 1, width), axis)


@exports("np::overlap_add")
def overlap_add(data: Tensor, *, axis: int, outputs: Any) -> Tensor:
    total = np.zeros_like(data, shape=outputs[0].shape)
    axis %= total.ndim
    np.add.at(total, (*[_WHOLE] * axis, _window_places(*data.shape[axis : axis + 2])), data)
    return total


@exports("np::above_diagonal")
def above_diagonal(data: Tensor) -> Tensor:
    return data.ravel()[places_of_pairs(data.shape[0], data.namespace)]


@exports("np::nonzero")
def nonzero(data: Tensor, *, outputs: Any) -> Tensor:
    return shaped_like(emit("NonZero", data.astype(bool, copy=False)), outputs[0])


@exports("np::count_to")
def count_to(count: Tensor, *, outputs: Any) -> Tensor:
    return shaped_like(emit("Range", np.array(0), count.astype("int64", copy=False), np.array(1)), outputs[0])


@exports("np::arange")
def arange(*, count: Any, outputs: Any) -> Tensor:
    return count_to(as_stand_in(count), outputs=outputs)


@exports("np::random")
def random(*, kind: str, shape: Any, dtype: Any) -> Tensor:
    return emit(f"Random{kind.title()}Like", np.broadcast_to(as_stand_in(np.zeros((), dtype)), shape))
