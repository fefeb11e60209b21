"""Dense and convolutional layers, activations, softmax and the heads that end in it."""

import math
from collections.abc import Callable
from typing import Any

from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.dialects.onnx.files.rules.reductions import along
from opserve.dialects.onnx.operators.convolution import filtered, spread_out
from opserve.dialects.onnx.operators.windows import unfold
from opserve.operators.call import Call
from opserve.operators.shapes import with_dim
from opserve.operators.solver import plain
from opserve.primitives.layers.windows import Window
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.draws import Draws
from opserve.tracing.expansion import known_values
from opserve.tracing.functions.creation import positions
from opserve.tracing.symbolic import numpy as np

_ACTIVATIONS = {
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign",
}  # fmt: skip


def has_kernels(data: Tensor) -> bool:
    """Runtimes have most layers only in these dtypes. In another, a layer is spelled out."""
    return data.dtype in ("float16", "float32")


def settled(weight: Tensor) -> Tensor:
    """A parameter as an array, so that the file has it rearranged, and no nodes that rearrange it."""
    return weight if (known := known_values(weight)) is None else known


def window_sums(weigh: Callable[[Tensor], Tensor], data: Tensor) -> Tensor:
    """`weigh` is a product with weights that are 0 outside each window, where a NaN must have no say."""
    sums = weigh(np.where(np.isfinite(data), data, 0))
    for infinity in math.inf, -math.inf:  # a NaN counts as both
        is_reached = weigh(((data == infinity) | np.isnan(data)).astype(data.dtype)) > 0
        sums = np.where(is_reached, sums + infinity, sums)
    return sums


@exports("FullyConnected")
def fully_connected(data: Tensor, weight: Tensor, bias: Tensor = None, *, flatten: bool) -> Tensor:
    if flatten or data.ndim == 2:
        return emit("Gemm", data if data.ndim == 2 else emit("Flatten", data), weight, bias, transB=1)
    output = data @ settled(weight).T
    return output if bias is None else output + bias


def _sliding(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": window.kernel,
        "strides": [slide.stride for slide in window.slides],
        "dilations": [slide.dilation for slide in window.slides],
    }


@exports("Convolution")
def convolution(data: Tensor, weight: Tensor, bias: Tensor = None, *, num_group: int, call: Call) -> Tensor:
    window = Window.of_convolution(data.shape, **call.kwargs)
    data, weight = window.from_layout(data), window.from_layout(weight)
    if not has_kernels(data):
        return window.to_layout(filtered(unfold(data, window.slides), weight, bias, num_group))
    pads = [slide.before for slide in window.slides] * 2
    return window.to_layout(emit("Conv", data, weight, bias, group=num_group, pads=pads, **_sliding(window)))


@exports("Deconvolution")
def deconvolution(data: Tensor, weight: Tensor, bias: Tensor = None, *, num_group: int, call: Call) -> Tensor:
    window = Window.of_deconvolution(data.shape, **call.kwargs)
    return window.to_layout(
        _transposed(window.from_layout(data), window.from_layout(weight), bias, window, num_group)
    )


def _transposed(data: Tensor, weight: Tensor, bias: Tensor, window: Window, groups: int) -> Tensor:
    if not has_kernels(data):
        return spread_out(data, weight, bias, window.slides, groups)
    befores, afters = [s.before for s in window.slides], [plain(s.after) for s in window.slides]
    options = {"group": groups, **_sliding(window)}
    if not all(isinstance(margin, int) for margin in befores + afters):  # a target_shape, from named sizes
        whole = emit("ConvTranspose", data, weight, bias, **options)
        return whole[..., *(slice(s.before, s.before + s.size) for s in window.slides)]
    pads, extras = befores + [max(x, 0) for x in afters], [max(-x, 0) for x in afters]
    return emit("ConvTranspose", data, weight, bias, pads=pads, output_padding=extras, **options)


@exports("Activation")
def activation(data: Tensor, *, act_type: str, call: Call, outputs: Any) -> Tensor:
    return (
        emit(_ACTIVATIONS[act_type], data)
        if has_kernels(data)
        else own_code(data, call=call, outputs=outputs)
    )


@exports("LeakyReLU")
def leaky_relu(data: Tensor, gamma: Tensor = None, *, act_type: str, call: Call, outputs: Any) -> Tensor:
    if act_type == "prelu":
        leading = (1,) if gamma.ndim == 1 and data.ndim > 1 else ()
        gamma = settled(gamma).reshape(*gamma.shape, *[1] * (data.ndim - gamma.ndim - len(leading)))
        return emit("PRelu", data, gamma) if has_kernels(data) else np.where(data > 0, data, data * gamma)
    if act_type == "gelu":  # in the order that runtimes recognise
        return data * (elementwise("erf", data / math.sqrt(2)) + 1) * 0.5
    if not has_kernels(data):
        return own_code(data, call=call, outputs=outputs)
    if act_type == "selu":
        return emit("Selu", data)
    kwargs = call.kwargs
    slope = (kwargs["lower_bound"] + kwargs["upper_bound"]) / 2 if act_type == "rrelu" else kwargs["slope"]
    return emit("Elu" if act_type == "elu" else "LeakyRelu", data, alpha=slope)


@exports("Dropout")
def dropout(data: Tensor, *, p: float, axes: tuple[int, ...], call: Call) -> Tensor:
    if not call.is_random:
        return data
    shared = {axis % data.ndim for axis in axes}
    shape = tuple(1 if axis in shared else size for axis, size in enumerate(data.shape))
    kept = data * (Draws().random(shape, np.dtype("float32")) >= p)
    return kept / (1 - p) if p < 1 else kept


@exports("softmax", "log_softmax", "softmin")
def softmax(
    data: Tensor, length: Tensor = None, *, axis: int, temperature: float | None, call: Call, outputs: Any
) -> Tensor:
    name, axis = call.operator.name, axis % data.ndim
    logits = data.astype(np.promote_types(data.dtype, outputs[0].dtype), copy=False)
    if temperature not in (None, 1):
        logits = logits.astype(np.promote_types(logits.dtype, "float32"), copy=False) / temperature
    if length is None:
        logits = -logits if name == "softmin" else logits
        return emit("LogSoftmax" if name == "log_softmax" else "Softmax", logits, axis=axis)
    lengths = length.astype("int64", copy=False).reshape(with_dim(data.shape, axis, 1))
    counted = positions(data.shape[axis], axis, data.ndim) < lengths
    return np.where(counted, emit("Softmax", np.where(counted, logits, -math.inf), axis=axis), 0)


@exports("SoftmaxActivation")
def softmax_activation(data: Tensor, *, mode: str) -> Tensor:
    return emit("Softmax", data, axis=1 if mode == "channel" else -1)


@exports("SoftmaxOutput")
def softmax_output(data: Tensor, _label: None, *, multi_output: bool, preserve_shape: bool) -> Tensor:
    if multi_output or preserve_shape or data.ndim == 2:
        return emit("Softmax", data, axis=1 if multi_output else -1)
    return emit("Softmax", emit("Flatten", data), axis=1).reshape(data.shape)


@exports("softmax_cross_entropy")
def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    return -along(emit("LogSoftmax", data, axis=1), label.astype("int64")[:, None], 1).sum(0)


@exports("_contrib_interleaved_matmul_selfatt_valatt", "_contrib_interleaved_matmul_encdec_valatt")
def attended(projection: Tensor, attention: Tensor, *, heads: int, outputs: Any) -> Tensor:
    """The values are the last part of each head's projection."""
    (time, batch, width), size = projection.shape, outputs[0].shape[2] // heads
    values = projection.reshape(time, batch * heads, width // heads)[:, :, -size:]
    return (attention @ values.swapaxes(0, 1)).swapaxes(0, 1).reshape(outputs[0].shape)
