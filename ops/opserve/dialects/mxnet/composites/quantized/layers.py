"""The `_contrib_quantized_*` operators. Each takes its tensors, and then their ranges."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from opserve.base.arrays import FLOAT32, DType
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.quantized.codes import (
    INT8,
    INT32,
    RANGED_OUTPUTS,
    UINT8,
    Quantized,
    calibration,
    magnitude,
    measured,
    products,
    saturated,
)
from opserve.operators.kwargs import Positive
from opserve.operators.schema import InputCount
from opserve.primitives.layers.dense import layer_arguments
from opserve.primitives.layers.windows import Layout, Margins, Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

quantized_layer = partial(composite, outputs=RANGED_OUTPUTS)


def _paired(inputs: Sequence[Tensor]) -> list[Quantized]:
    """From some tensors, followed by the two ends of each one's range."""
    count = len(inputs) // 3
    return list(map(Quantized, inputs[:count], inputs[count::2], inputs[count + 1 :: 2]))


def _linear_arguments(no_bias: bool) -> list[str]:
    tensors = layer_arguments(no_bias)
    return [*tensors, *(f"{end}_{name}" for name in tensors for end in ("min", "max"))]


def _linear(op: str, inputs: Sequence[Tensor], **kwargs: Any) -> Quantized:
    """A layer on the codes themselves, with its bias in steps of their products."""
    data, weight, *bias = _paired(inputs)
    step = data.step() * weight.step()
    offsets = [
        apply("np::trunc", x.real() / np.where(step > 0, step, 1), straight_through=True) for x in bias
    ]
    sums = apply(op, data.codes.astype(FLOAT32), weight.codes.astype(FLOAT32), *offsets, **kwargs)
    return products(sums, data, weight)


@quantized_layer("_contrib_quantized_fully_connected", arguments=_linear_arguments, counter="")
def quantized_fully_connected(
    *inputs: Tensor, num_hidden: Positive, no_bias: bool = False, flatten: bool = True
) -> Quantized:
    """`FullyConnected` on 8 bits, giving int32."""
    return _linear("FullyConnected", inputs, num_hidden=num_hidden, no_bias=no_bias, flatten=flatten)


@quantized_layer(
    "_contrib_quantized_conv",
    arguments=_linear_arguments,
    counter="",
    differs="Right with a bias and with uint8 data. On a CPU, MXNet scales both wrongly and refuses int8.",
)
def quantized_conv(
    *inputs: Tensor,
    kernel: Steps,
    num_filter: Positive,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
    no_bias: bool = False,
    layout: Layout = None,
) -> Quantized:
    """`Convolution` on 8 bits, giving int32."""
    window = {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad, "layout": layout}
    return _linear(
        "Convolution", inputs, num_filter=num_filter, num_group=num_group, no_bias=no_bias, **window
    )


@quantized_layer("_contrib_quantized_pooling")
def quantized_pooling(
    data: Tensor,
    min_data: Tensor,
    max_data: Tensor,
    *,
    kernel: Margins = (),
    pool_type: Literal["max", "avg"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full", "same"] = "valid",
    stride: Margins = (),
    pad: Margins = (),
    p_value: Positive | None = None,
    count_include_pad: bool | None = None,
    layout: Layout = None,
) -> Quantized:
    """`Pooling` on 8 bits. An average is rounded to the nearest code."""
    window = {"kernel": kernel, "stride": stride, "pad": pad, "global_pool": global_pool, "layout": layout}
    edges = {"pooling_convention": pooling_convention, "count_include_pad": count_include_pad}
    pooled = apply("Pooling", data.astype(FLOAT32), pool_type=pool_type, **window, **edges)
    return Quantized(saturated(pooled, data.dtype), min_data, max_data)


@quantized_layer("_contrib_quantized_act", differs="uint8 stays uint8. MXNet takes its bytes for int8.")
def quantized_act(
    data: Tensor, min_data: Tensor, max_data: Tensor, *, act_type: Literal["relu"]
) -> Quantized:
    """ReLU on 8 bits."""
    return Quantized(np.maximum(data, 0), min_data, max_data)


@quantized_layer("_contrib_quantized_flatten")
def quantized_flatten(data: Tensor, min_data: Tensor, max_data: Tensor) -> Quantized:
    """`Flatten` on 8 bits."""
    return Quantized(apply("Flatten", data), min_data, max_data)


@quantized_layer("_contrib_quantized_embedding", indices=["data"])
def quantized_embedding(
    data: Tensor,
    weight: Tensor,
    min_weight: Tensor,
    max_weight: Tensor,
    *,
    input_dim: Positive,
    output_dim: Positive,
    dtype: DType = FLOAT32,
    sparse_grad: bool = False,
) -> Quantized:
    """`Embedding` on 8 bits."""
    rows = apply("Embedding", data, weight, input_dim=input_dim, output_dim=output_dim)
    return Quantized(rows, min_weight, max_weight)


@quantized_layer(
    "_contrib_quantized_batch_norm",
    differs="It runs without calibration too. It rounds uint8 data once, and MXNet twice.",
)
def quantized_batch_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    moving_mean: Tensor,
    moving_var: Tensor,
    min_data: Tensor,
    max_data: Tensor,
    *,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    """`BatchNorm` by its moving statistics, from 8 bits to int8."""
    inputs = Quantized(data, min_data, max_data).real(), gamma, beta, moving_mean, moving_var
    real = apply("BatchNorm", *inputs, eps=eps, fix_gamma=fix_gamma, axis=axis, use_global_stats=True)
    return Quantized.of(real, INT8, calibration(min_calib_range, max_calib_range) or measured(real))


def _common_dtype(tensors: Sequence[Quantized]) -> DType:
    return UINT8 if all(x.codes.dtype == UINT8 for x in tensors) else INT8


def _concat_arguments(num_args: int) -> list[str]:
    tensors = [f"arg{index}" for index in range(num_args)]
    return [*tensors, *(f"{name}_{end}" for name in tensors for end in ("min", "max"))]


@quantized_layer("_contrib_quantized_concat", arguments=_concat_arguments)
def quantized_concat(*inputs: Tensor, num_args: InputCount, dim: int = 1) -> Quantized:
    """`Concat` on 8 bits, over a range that holds all the inputs' ranges."""
    parts = _paired(inputs)
    ends = np.concatenate([np.zeros(1, FLOAT32), *inputs[num_args:]])
    return Quantized.of(
        apply("Concat", *(x.real() for x in parts), dim=dim), _common_dtype(parts), measured(ends)
    )


@quantized_layer(
    "_contrib_quantized_elemwise_add",
    differs="Right for int8 plus uint8, where MXNet rounds twice or, without calibration, overflows.",
)
def quantized_elemwise_add(
    lhs: Tensor,
    rhs: Tensor,
    lhs_min: Tensor,
    lhs_max: Tensor,
    rhs_min: Tensor,
    rhs_max: Tensor,
    *,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Quantized:
    """The sum of two tensors of 8 bits: in 8 bits over the calibrated range, or else in int32."""
    terms = Quantized(lhs, lhs_min, lhs_max), Quantized(rhs, rhs_min, rhs_max)
    total = apply("elemwise_add", *(x.real() for x in terms))
    if calibrated := calibration(min_calib_range, max_calib_range):
        return Quantized.of(total, _common_dtype(terms), calibrated)
    far_end = magnitude(lhs_min, lhs_max) + magnitude(rhs_min, rhs_max)
    return Quantized.of(total, INT32, (-far_end, far_end))


@quantized_layer(
    "_contrib_quantized_elemwise_mul",
    active_outputs=lambda enable_float_output: RANGED_OUTPUTS[: 1 if enable_float_output else 3],
    differs="Over a calibrated range it rounds and saturates, where MXNet truncates and wraps around.",
)
def quantized_elemwise_mul(
    lhs: Tensor,
    rhs: Tensor,
    lhs_min: Tensor,
    lhs_max: Tensor,
    rhs_min: Tensor,
    rhs_max: Tensor,
    *,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    enable_float_output: bool = False,
) -> Tensor:
    """The product of two tensors of 8 bits: in float32, in int8 over the calibrated range, or in int32."""
    left, right = Quantized(lhs, lhs_min, lhs_max), Quantized(rhs, rhs_min, rhs_max)
    product = apply("elemwise_mul", lhs.astype(FLOAT32), rhs.astype(FLOAT32))
    real = product * (left.step() * right.step())
    if enable_float_output:
        return real
    calibrated = calibration(min_calib_range, max_calib_range)
    return Quantized.of(real, INT8, calibrated) if calibrated else products(product, left, right)


@composite(
    "_contrib_quantized_rnn",
    active_outputs=lambda state_outputs: ["output", "state_output", "statecell_output"][
        : 3 if state_outputs else 1
    ],
    differs="Only the data is rounded to 8 bits. MXNet rounds the weights and the states too.",
)
def quantized_rnn(
    data: Tensor,
    parameters: Tensor,
    state: Tensor,
    state_cell: Tensor,
    min_data: Tensor,
    max_data: Tensor,
    *,
    state_size: Positive,
    num_layers: Positive,
    bidirectional: bool = False,
    mode: Literal["lstm"],
    p: float = 0,
    state_outputs: bool = False,
    projection_size: Positive | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: Literal[False] = False,
    quantized: bool = True,
) -> Tensor:
    """An LSTM on what `_contrib_quantize_asym` gives: `min_data` is its scale, and `max_data` its shift."""
    real = (data.astype(FLOAT32) - max_data) / min_data
    sizes = {"state_size": state_size, "num_layers": num_layers, "projection_size": projection_size}
    options = {"mode": mode, "bidirectional": bidirectional, "state_outputs": state_outputs}
    clipping = {
        "lstm_state_clip_min": lstm_state_clip_min,
        "lstm_state_clip_max": lstm_state_clip_max,
        "lstm_state_clip_nan": lstm_state_clip_nan,
    }
    return apply("RNN", real, parameters, state, state_cell, **sizes, **options, **clipping)
