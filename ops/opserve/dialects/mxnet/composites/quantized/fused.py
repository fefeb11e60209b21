"""The nodes of MXNet's oneDNN backend. Each holds the layers that it replaced, as a subgraph."""

from collections.abc import Sequence
from functools import partial

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.composites.subgraphs import inline, variable_names
from opserve.dialects.mxnet.composites.quantized.codes import (
    INT8,
    INT32,
    RANGED_OUTPUTS,
    UINT8,
    Quantized,
    Range,
    calibration,
    measured,
    symmetric,
)
from opserve.graph.graph import Graph
from opserve.graph.nodes import Node
from opserve.operators.kwargs import Positive
from opserve.tracing.dispatch import Tensor

fused = partial(composite, counter="")

_FLOAT_WEIGHTS = (
    "Weights that the file has in float32 stay so, where MXNet rounds them to int8 as it starts. "
    "Sums don't saturate, as oneDNN's do on a CPU without VNNI."
)


def _roles(body: Graph) -> list[str]:
    """What the subgraph's layers call its variables. The term that is added to a convolution is `sum`."""
    uses = [use for node in body.nodes for use in node.roles()]
    roles = {value.name: role for role, value in reversed(uses) if value.node.is_variable}  # the first counts
    found = [roles.get(name, name) for name in variable_names(body)]
    found = ["sum" if role in ("lhs", "rhs") else role for role in found]
    if len(set(found)) < len(found) or len(body.outputs) != 1:
        raise InvalidInput("its subgraph must be one chain of layers, with one output")
    return found


def _arguments(body: Graph, coded: Sequence[str]) -> list[str]:
    """The subgraph's inputs, and then the range of each that is `coded`."""
    return [*_roles(body), *(f"{end}_{role}" for role in coded for end in ("min", "max"))]


def _outputs(quantized: bool, enable_float_output: bool = False) -> list[str]:
    return RANGED_OUTPUTS[: 3 if quantized and not enable_float_output else 1]


def _evaluate(body: Graph, inputs: Sequence[Tensor], coded: Sequence[str]) -> Tensor:
    """The subgraph's output, on the real numbers that the inputs stand for."""
    given = dict(zip(_arguments(body, coded), inputs, strict=True))
    given |= {
        role: Quantized(given[role], given[f"min_{role}"], given[f"max_{role}"]).real() for role in coded
    }
    variables = dict(zip(variable_names(body), given.values(), strict=False))
    return inline(body, variables, {"BatchNorm": {"use_global_stats": True}})[0]


def _is_never_negative(node: Node) -> bool:
    if node.op == "Activation":
        return node.kwargs["act_type"] in ("relu", "sigmoid", "softrelu")
    return (
        node.kwargs["a_min"] >= 0
        if node.op == "clip"
        else node.op in ("relu", "abs", "exp", "square", "sqrt")
    )


def _coded(real: Tensor, body: Graph, calibrated: Range | None) -> Quantized:
    """In 8 bits over the calibrated range. Without one in int32, which the next node narrows."""
    if calibrated is None:
        return Quantized.of(real, INT32, symmetric(*measured(real)))
    return Quantized.of(real, UINT8 if _is_never_negative(body.outputs[0].node) else INT8, calibrated)


def _coded_for_conv(body: Graph, quantized: bool) -> list[str]:
    return [role for role in _roles(body) if quantized and role in ("data", "sum")]


@fused(
    "_sg_mkldnn_conv",
    arguments=lambda body, quantized: _arguments(body, _coded_for_conv(body, quantized)),
    active_outputs=lambda quantized: ["output", "output_min", "output_max"][: 3 if quantized else 1],
    differs=_FLOAT_WEIGHTS,
)
def fused_conv(
    *inputs: Tensor,
    body: Graph,
    quantized: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    with_bn: bool = False,
    with_act: bool = False,
    with_relu: bool = False,
    with_sum: bool = False,
    with_postsum_act: bool = False,
    with_postsum_relu: bool = False,
) -> Tensor:
    """A convolution with the batch norm, activation and sum that follow it, in float32 or on 8 bits.

    The `with_` kwargs only repeat what the subgraph says.
    """
    real = _evaluate(body, inputs, _coded_for_conv(body, quantized))
    return _coded(real, body, calibration(min_calib_range, max_calib_range)) if quantized else real


def _coded_for_product(body: Graph, quantized: bool, channel_wise_quantize: bool | None = None) -> list[str]:
    return _roles(body)[: 1 if channel_wise_quantize else None] if quantized else []


@fused(
    "_sg_mkldnn_fully_connected",
    arguments=lambda body, quantized, channel_wise_quantize: _arguments(
        body, _coded_for_product(body, quantized, channel_wise_quantize)
    ),
    active_outputs=_outputs,
    differs=_FLOAT_WEIGHTS,
)
def fused_fully_connected(
    *inputs: Tensor,
    body: Graph,
    quantized: bool = False,
    enable_float_output: bool = False,
    channel_wise_quantize: bool | None = None,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
    with_eltwise: bool = False,
    with_relu: bool = False,
) -> Tensor:
    """A fully connected layer with the function that follows it, in float32 or on 8 bits.

    With `channel_wise_quantize`, only the data is quantized. The `with_` kwargs repeat the subgraph.
    """
    real = _evaluate(body, inputs, _coded_for_product(body, quantized, channel_wise_quantize))
    if not quantized or enable_float_output:
        return real
    return _coded(real, body, calibration(min_calib_range, max_calib_range))


def self_attention(
    *inputs: Tensor,
    body: Graph,
    heads: Positive,
    quantized: bool = False,
    enable_float_output: bool = False,
    min_calib_range: float | None = None,
    max_calib_range: float | None = None,
) -> Tensor:
    """One of the two products of interleaved self-attention, in float32 or on 8 bits."""
    real = _evaluate(body, inputs, _coded_for_product(body, quantized))
    if not quantized or enable_float_output:
        return real
    return _coded(real, body, calibration(min_calib_range, max_calib_range))


for _name in "_sg_mkldnn_selfatt_qk", "_sg_mkldnn_selfatt_valatt":
    fused(
        _name,
        arguments=lambda body, quantized: _arguments(body, _coded_for_product(body, quantized)),
        active_outputs=_outputs,
    )(self_attention)
