"""A scale and a shift per channel, which the layer before them absorbs."""

from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.dialects.onnx.passes.editing import add_beside, attributes, onnx_pattern
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.passes.affine import absorbed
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
    kwargs, op_type, groups = attributes(layer), layer.op.removeprefix("onnx::"), layer.kwargs.get("group", 1)
    if op_type == "Gemm":
        weights, kwargs["beta"] = [weights[0], *(layer.kwargs["beta"] * x for x in weights[1:])], 1.0
    has_outputs_first = op_type == "Conv" or layer.kwargs.get("transB")
    axis, channels = (0, len(weights[0])) if has_outputs_first else (1, weights[0].shape[1] * groups)
    if scale.size not in (1, channels):
        return
    scale, shift = np.broadcast_to(scale, channels), np.broadcast_to(shift, channels)
    if folded := absorbed(match, weights, scale, shift, axis, groups):
        match.replace(add_beside(match.graph, match.node, op_type, layer.inputs[0], *folded, **kwargs))
