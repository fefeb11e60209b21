"""MXNet's tensor operators whose own code can't be traced, or for which ONNX has a better node."""

from typing import Any

from opserve.base.arrays import widened
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.dtypes import held
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.dialects.onnx.files.rules.reductions import along, ranked
from opserve.operators.call import Call
from opserve.operators.shapes import product
from opserve.tracing.dispatch import Tensor
from opserve.tracing.draws import Draws
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

_IN_FLOAT32 = {"relu": "Relu", "softsign": "Softsign", "hard_sigmoid": "HardSigmoid"}


@exports(*_IN_FLOAT32)
def activation(data: Tensor, *, call: Call, outputs: Any) -> Tensor:
    if data.dtype not in ("float16", "float32"):
        return own_code(data, call=call, outputs=outputs)
    return emit(_IN_FLOAT32[call.operator.name], data, **call.kwargs)


@exports("clip")
def clip(data: Tensor, *, a_min: float, a_max: float, call: Call, outputs: Any) -> Tensor:
    if data.dtype.kind != "f":
        return own_code(data, call=call, outputs=outputs)
    return emit("Clip", data, np.array(a_min, data.dtype), np.array(a_max, data.dtype))


@exports("_mod", "broadcast_mod", "_mod_scalar", "_rmod_scalar")
def mod(*tensors: Tensor, call: Call, outputs: Any) -> Tensor:
    if outputs[0].dtype.kind != "f":
        return own_code(*tensors, call=call, outputs=outputs)
    operands = tensors if len(tensors) == 2 else (*tensors, call.kwargs["scalar"])
    lhs, rhs = operands[::-1] if call.operator.name == "_rmod_scalar" else operands
    return np.where(rhs == 0, 0, lhs % rhs)


@exports("_zeros", "_ones", "_full")
def filled(*, call: Call, outputs: Any) -> Tensor:
    value = call.kwargs.get("value", call.operator.name == "_ones")
    return np.broadcast_to(as_stand_in(np.full((), value, outputs[0].dtype)), outputs[0].shape)


@exports("_arange", "_contrib_arange_like")
def arange(*_: Tensor, start: float, step: float, repeat: int, call: Call, outputs: Any) -> Tensor:
    if call.kwargs.get("stop", 0) is None and not call.kwargs["infer_range"]:
        start = 0
    if outputs[0].dtype.kind != "f":
        start, step = int(start), int(step)
    steps = as_stand_in(np.arange(product(outputs[0].shape)))
    steps = steps if repeat == 1 else steps // repeat
    return (steps if (start, step) == (0, 1) else start + step * steps).reshape(outputs[0].shape)


@exports("_random_uniform", "_random_uniform_like")
def uniform(*_: Tensor, low: float, high: float, outputs: Any) -> Tensor:
    dtype = outputs[0].dtype
    drawn = low + (high - low) * Draws().random(outputs[0].shape, np.promote_types(dtype, "float32"))
    return np.minimum(drawn.astype(dtype, copy=False), np.nextafter(dtype.type(high), dtype.type(low)))


@exports("_random_normal", "_random_normal_like")
def normal(*_: Tensor, loc: float, scale: float, outputs: Any) -> Tensor:
    return loc + scale * Draws().standard_normal(
        outputs[0].shape, np.promote_types(outputs[0].dtype, "float32")
    )


@exports("Pad")
def pad(data: Tensor, *, mode: str, pad_width: tuple[int, ...], constant_value: float) -> Tensor:
    value = held("Pad", np.full((), constant_value, data.dtype)) if mode == "constant" else None
    return emit("Pad", held("Pad", data), np.array(pad_width[::2] + pad_width[1::2]), value, mode=mode)


@exports("repeat")
def repeat(data: Tensor, *, repeats: int, axis: int | None) -> Tensor:
    return data.repeat(repeats, axis)


@exports("argmax", "argmin", "argmax_channel")
def position_of_extreme(data: Tensor, *, call: Call, outputs: Any) -> Tensor:
    find = data.argmin if call.operator.name == "argmin" else data.argmax
    return find(call.kwargs.get("axis", 1)).reshape(outputs[0].shape)


@exports("topk", "sort", "argsort")
def topk(data: Tensor, *, axis: int | None, is_ascend: bool, call: Call) -> Any:
    rows, axis = (data.ravel(), 0) if axis is None else (data, axis % data.ndim)
    k, usual = call.kwargs.get("k", 0), "value" if call.operator.name == "sort" else "indices"
    places = ranked(rows, k if k > 0 else rows.shape[axis], axis, largest=not is_ascend)
    wanted = call.kwargs.get("ret_typ", usual)
    if wanted == "mask":
        zeros, ones = np.zeros_like(rows), np.ones_like(places, data.dtype)
        return emit("ScatterElements", zeros, places, ones, axis=axis).reshape(data.shape)
    return places if wanted == "indices" else [along(rows, places, axis), places]


def whole_numbers(indices: Tensor) -> Tensor:
    """A float that int64 can't hold stays beyond every axis."""
    if indices.dtype.kind == "f":
        indices = emit("Clip", widened(indices), *np.array([-(2**62), 2**62], widened(indices).dtype))
    return indices.astype("int64", copy=False)


def _positions(indices: Tensor, size: Any, mode: str = "clip") -> Tensor:
    places = whole_numbers(indices)
    if mode == "clip":
        return emit("Clip", places, np.array(0), as_stand_in(size - 1))
    return places % size if mode == "wrap" else places


@exports("take")
def take(a: Tensor, indices: Tensor, *, axis: int, mode: str) -> Tensor:
    return a.take(_positions(indices, a.shape[axis], mode), axis)


@exports("Embedding")
def embedding(data: Tensor, weight: Tensor) -> Tensor:
    return take(weight, data, axis=0, mode="clip")


@exports("pick", "batch_take")
def pick(data: Tensor, index: Tensor, *, call: Call, outputs: Any) -> Tensor:
    axis = call.kwargs.get("axis", 1) % data.ndim
    places = _positions(index, data.shape[axis], call.kwargs.get("mode", "clip"))
    lines = places.reshape(*data.shape[:axis], 1, *data.shape[axis + 1 :])
    return along(data, lines, axis).reshape(outputs[0].shape)


@exports("one_hot")
def one_hot(indices: Tensor, *, depth: int, on_value: float, off_value: float, dtype: Any) -> Tensor:
    values = (np.full((), value, dtype) for value in (on_value, off_value))
    return np.where(whole_numbers(indices)[..., None] == np.arange(depth), *values)


@exports("gather_nd")
def gather_nd(data: Tensor, indices: Tensor) -> Tensor:
    return emit("GatherND", data, np.moveaxis(indices.astype("int64", copy=False), 0, -1))


@exports("scatter_nd")
def scatter_nd(data: Tensor, indices: Tensor, *, shape: Any) -> Tensor:
    result = np.zeros_like(data, shape=shape)
    result[tuple(indices.astype("int64", copy=False))] = data
    return result


@exports("SequenceMask")
def sequence_mask(data: Tensor, lengths: Tensor = None, *, value: float, axis: int) -> Tensor:
    if lengths is None:
        return data
    within = (np.arange(data.shape[axis])[:, None] < whole_numbers(lengths)).swapaxes(0, axis)
    return np.where(np.expand_dims(within, range(2, data.ndim)), data, np.full((), value, data.dtype))


@exports("SequenceLast")
def sequence_last(data: Tensor, lengths: Tensor = None, *, axis: int) -> Tensor:
    steps = data.swapaxes(0, axis)
    return steps[-1] if lengths is None else steps[lengths.astype("int64") - 1, np.arange(lengths.size)]


@exports("SequenceReverse")
def sequence_reverse(data: Tensor, lengths: Tensor = None, *, axis: int) -> Tensor:
    if lengths is None:
        return np.flip(data, axis)
    steps, ends = np.arange(data.shape[axis])[:, None], lengths.astype("int64", copy=False)
    source = np.where(steps < ends, ends - 1 - steps, steps)
    return data.swapaxes(0, axis)[source, np.arange(lengths.size)].swapaxes(0, axis)
