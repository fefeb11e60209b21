"""RNN: a node for each layer. An LSTM that ONNX's can't express is a loop over its cell."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opserve.base.arrays import widened
from opserve.composites.control.flow import scan
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.layers import settled
from opserve.operators.call import Call
from opserve.primitives.layers.rnn.cells import CELLS, Cell, Clip, lstm_cell
from opserve.primitives.layers.rnn.weights import Layout, Weights
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np

# ONNX's operator, and which of our gates it has in each place.
_NODES = {
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
    "gru": ("GRU", [1, 0, 2]),
    "lstm": ("LSTM", [0, 3, 1, 2]),
}


@exports("RNN")
def rnn(*inputs: Tensor, lstm_state_clip_min: float | None, call: Call) -> list[Tensor]:
    kwargs, named = call.kwargs, dict(zip(call.inputs, inputs, strict=True))
    layout, data, parameters = Layout.of(dict(kwargs)), widened(named["data"]), settled(named["parameters"])
    states = [widened(named[name]) for name in ("state", "state_cell") if name in named]
    lengths = named["sequence_length"].astype("int32") if "sequence_length" in named else None

    if lstm_state_clip_min is not None:
        clip = Clip(lstm_state_clip_min, kwargs["lstm_state_clip_max"], kwargs["lstm_state_clip_nan"])
        run = partial(_by_loops, partial(lstm_cell, clip=clip))
    elif layout.projection_size or data.dtype == "float64":  # runtimes lack the latter
        run = partial(_by_loops, CELLS[layout.mode])
    else:
        run = partial(_by_node, layout)

    lasts, count = [], layout.directions
    features = int(
        (parameters.size - layout.size(0)) // (count * layout.gate_size)
    )  # the data's may be a name
    for depth, layer in enumerate(layout.unpack(widened(parameters), features)):
        data, ends = run(data, layer, [x[depth * count : (depth + 1) * count] for x in states], lengths)
        lasts.append(ends)
    return [data, *map(np.concatenate, zip(*lasts, strict=True))]


def _by_node(
    layout: Layout, data: Tensor, layer: Sequence[Weights], states: list[Tensor], lengths: Tensor
) -> tuple[Tensor, list[Tensor]]:
    op_type, gates = _NODES[layout.mode]

    def stacked(field: str) -> Tensor:
        rows = np.arange(layout.gate_size).reshape(len(gates), -1)[gates].ravel()
        return np.stack([getattr(weights, field)[rows] for weights in layer])

    output, *lasts = emit(
        op_type,
        data,
        stacked("input"),
        stacked("hidden"),
        np.concatenate([stacked("input_bias"), stacked("hidden_bias")], 1),
        lengths,
        *states,
        hidden_size=layout.state_size,
        direction="bidirectional" if len(layer) == 2 else None,
        activations=["Relu"] * len(layer) if layout.mode == "rnn_relu" else None,
        linear_before_reset=1 if op_type == "GRU" else None,
        output_count=1 + len(states),
    )
    if lengths is not None:  # runtimes end an empty sequence in zeros
        lasts = [np.where(lengths[:, None] > 0, *pair) for pair in zip(lasts, states, strict=True)]
    if len(layer) == 1:
        return output.squeeze(1), lasts
    return output.swapaxes(1, 2).reshape(*data.shape[:2], 2 * layout.state_size), lasts


def _by_loops(
    cell: Cell, data: Tensor, layer: Sequence[Weights], states: list[Tensor], lengths: Tensor
) -> tuple[Tensor, list[Tensor]]:
    steps, outputs, lasts = data.shape[0], [], []
    live = as_stand_in(np.arange(steps))[:, None, None] < (steps if lengths is None else lengths[:, None])
    for side, weights in enumerate(layer):
        way, projection = -1 if side else 1, [] if weights.projection is None else [weights.projection.T]
        ends, (output,) = scan(
            partial(_step, cell, len(states)),
            [state[side] for state in states],
            [(data @ weights.input.T + weights.input_bias)[::way], live[::way]],
            [weights.hidden.T, weights.hidden_bias, *projection],
        )
        outputs.append(output[::way])
        lasts.append(ends)
    return np.concatenate(outputs, 2), [*map(np.stack, zip(*lasts, strict=True))]


def _step(cell: Cell, state_count: int, *tensors: Any) -> list[Tensor]:
    states, (from_input, live, matrix, bias, *projection) = tensors[:state_count], tensors[state_count:]
    (hidden, *others), _ = cell(from_input, states[0] @ matrix + bias, states)
    hidden = hidden @ projection[0] if projection else hidden
    nexts = [np.where(live, *pair) for pair in zip([hidden, *others], states, strict=True)]
    return [*nexts, np.where(live, hidden, 0)]
