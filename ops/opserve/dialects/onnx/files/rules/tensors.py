"""MXNet's tensor operators whose own code can't be traced, or for which ONNX has a better node."""

from typing import Any

from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.dtypes import held
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.dialects.onnx.files.rules.reductions import along, ranked
from opserve.operators.call import Call
from opserve.primitives.positions import within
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


@exports("one_hot")
def one_hot(indices: Tensor, *, depth: int, on_value: float, off_value: float, dtype: Any) -> Tensor:
    values = (np.full((), value, dtype) for value in (on_value, off_value))
    return np.where(within(indices, low=-1, high=depth, mode="clip")[..., None] == np.arange(depth), *values)
