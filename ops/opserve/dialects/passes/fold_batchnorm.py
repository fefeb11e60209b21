"""BatchNorm in inference is a scale and a shift per channel, which the layer before it can absorb."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from opserve.dialects.onnx.passes.affine import fold_onnx_affine
from opserve.graph.graph import Graph
from opserve.passes.affine import absorbed
from opserve.passes.custom import builtin_pass
from opserve.passes.known import Known
from opserve.passes.pattern import Match, Pattern
from opserve.primitives.layers.batch_norm import batchnorm_affine
from opserve.primitives.layers.windows import is_channels_last

_LAYER = Pattern(("Convolution", "Deconvolution", "FullyConnected"), name="layer")


@builtin_pass
def fold_batchnorm(graph: Graph) -> None:
    """Fold each BatchNorm into the Convolution, Deconvolution or FullyConnected before it, for inference.

    In ONNX's graphs, a Mul or an Add of a constant per channel is folded too.
    """
    fold_onnx_affine(graph)
    known = cache(partial(Known, graph))
    for match in Pattern(("BatchNorm", "_contrib_SyncBatchNorm"), _LAYER).find(graph):
        if obstacle := _obstacle(match, known):
            match.skip(obstacle)
            continue
        norm, layer = match.node, match["layer"].node
        weights: list[Any] = [*map(graph.constant, layer.inputs[1:])]
        scale, shift = batchnorm_affine(norm.kwargs, *map(graph.constant, norm.inputs[1:]))
        axis = 0 if layer.op != "Deconvolution" else -1 if is_channels_last(layer.kwargs["layout"]) else 1
        if folded := absorbed(match, weights, scale, shift, axis, layer.kwargs.get("num_group", 1)):
            # Always new parameters: another node may share the old ones.
            inputs = map(graph.alloc_arg, (f"{norm.name}_weight", f"{norm.name}_bias"), folded)
            kwargs: dict[str, Any] = {**layer.kwargs, "no_bias": False}
            match.replace(graph.add(layer.op, layer.inputs[0], *inputs, **kwargs))


def _obstacle(match: Match, known: Callable[[], Known]) -> str | None:
    graph, norm, layer = match.graph, match.node, match["layer"].node
    if any(map(graph.is_used, norm.outputs[1:])):
        return "its mean or variance is used"
    for value in *layer.inputs[1:], *norm.inputs[1:]:
        if graph.constant(value) is None:
            return f"{value.name} is not a parameter"
    axis = norm.kwargs.get("axis", 1)
    if layer.op == "FullyConnected":
        rank = 2 if layer.kwargs["flatten"] else known().rank(match["layer"])
        channels = -1
    else:
        rank = len(layer.kwargs["kernel"]) + 2
        channels = -1 if is_channels_last(layer.kwargs["layout"]) else 1
    if not rank and axis != -1:
        return f"whether axis {axis} is the last depends on the input's rank"
    if rank and axis % rank != channels % rank:
        return f"it normalizes axis {axis}, not the layer's channels"
    return None
