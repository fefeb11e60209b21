"""A scale and a shift per channel, which the layer before them absorbs."""

from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType
from opserve.dialects.onnx.passes.editing import add_beside, attributes, onnx_pattern
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.passes.pattern import Match

_LAYER = onnx_pattern(("Conv", "ConvTranspose", "Gemm"), name="layer")


def fold_onnx_affine(graph: Graph) -> None:
    """BatchNormalization, and the Mul and Add by which some exporters spell it or a bias."""
    for match in onnx_pattern(("BatchNormalization", "Mul", "Add"), _LAYER).find(graph):
        layer, is_norm = match["layer"].node, match.node.op == "onnx::BatchNormalization"
        weights: list[Any] = [graph.constant(value) for value in layer.inputs[1:]]
        others = [graph.constant(value) for value in match.node.inputs if value is not match["layer"]]
        if not others or any(array is None for array in (*weights, *others)):
            if is_norm:
                match.skip("its weights or its layer's aren't parameters")
            continue
        affine = (
            _statistics(match, others) if is_norm else _per_channel(match.node, others[0], weights[0].ndim)
        )
        if affine is not None:
            _absorb(match, layer, weights, *affine)


def are_held(weight: Array, bias: Array, dtype: DType) -> bool:
    """Whether folded weights stay finite in the layer's dtype, and don't shrink to where it loses digits."""
    if dtype.kind != "f":
        return False
    info, largest = np.finfo(dtype), np.abs(weight).max(initial=0)
    is_finite = largest <= info.max and np.abs(bias).max(initial=0) <= info.max
    return bool(is_finite and not 0 < largest < info.smallest_normal)


def _statistics(match: Match, arrays: list[Any]) -> tuple[Array, Array] | None:
    kwargs = match.node.kwargs
    if kwargs.get("training_mode") or len(match.node.outputs) > 1 or any(x.ndim != 1 for x in arrays):
        match.skip("it takes its statistics from the batch, or has them per element")
        return None
    gain, bias, mean, variance = (array.astype("float64") for array in arrays)
    scale = gain / np.sqrt(variance + kwargs["epsilon"])
    return scale, bias - mean * scale


def _per_channel(node: Node, array: Any, rank: int) -> tuple[Array, Array] | None:
    shape = (1,) * (rank - array.ndim) + array.shape
    if len(shape) > rank or array.size != shape[1]:
        return None
    vector = array.astype("float64").ravel()
    if not np.isfinite(vector).all():
        return None
    return (vector, 0 * vector) if node.op == "onnx::Mul" else (np.ones_like(vector), vector)


def _absorb(match: Match, layer: Node, weights: list[Any], scale: Array, shift: Array) -> None:
    (weight, *bias), kwargs, op_type = weights, attributes(layer), layer.op.removeprefix("onnx::")
    if op_type == "Gemm":
        channels = weight.shape[0 if layer.kwargs["transB"] else 1]
        bias, kwargs["beta"] = [layer.kwargs["beta"] * x for x in bias], 1.0
    else:
        channels = len(weight) if op_type == "Conv" else weight.shape[1] * layer.kwargs["group"]
    if scale.size not in (1, channels):
        return
    scale, shift = np.broadcast_to(scale, channels), np.broadcast_to(shift, channels)
    if op_type == "ConvTranspose":  # its weight is (inputs, outputs of one group, *kernel)
        groups = layer.kwargs["group"]
        factors = np.repeat(scale.reshape(groups, -1), len(weight) // groups, axis=0)
    else:
        factors = scale[None] if op_type == "Gemm" and not layer.kwargs["transB"] else scale
    factors = factors.reshape(*factors.shape, *[1] * (weight.ndim - factors.ndim))
    folded = [weight * factors, shift + scale * bias[0] if bias else shift]
    if not are_held(folded[0], folded[1], weight.dtype):
        match.skip(f"the weights would leave the range of {weight.dtype}")
        return
    inputs = [layer.inputs[0], *(array.astype(weight.dtype) for array in folded)]
    match.replace(add_beside(match.graph, match.node, op_type, *inputs, **kwargs))
