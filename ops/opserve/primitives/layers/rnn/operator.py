"""RNN: a stack of recurrent layers."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Annotated, Any, NamedTuple

import msgspec

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, require_rank
from opserve.primitives.layers.rnn.cells import CELLS, Cell, Clip, State, lstm_cell
from opserve.primitives.layers.rnn.scan import Scan
from opserve.primitives.layers.rnn.weights import Layout, Mode
from opserve.primitives.positions import checked

_OUTPUTS = ("output", "state_output", "statecell_output")
_CELL_KWARGS = ("mode", "lstm_state_clip_min", "lstm_state_clip_max", "lstm_state_clip_nan")


class _Layer(NamedTuple):
    """What backward needs of a layer that has run."""

    data: Array
    dropout: Array | None  # the factors that its data was multiplied by
    scans: list[Scan]


def _arguments(mode: Mode, use_sequence_length: bool) -> list[str]:
    optional = {"state_cell": mode == "lstm", "sequence_length": use_sequence_length}
    return ["data", "parameters", "state", *(name for name, used in optional.items() if used)]


def _active_outputs(mode: Mode, state_outputs: bool) -> Sequence[str]:
    if not state_outputs:
        return _OUTPUTS[:1]
    return _OUTPUTS if mode == "lstm" else _OUTPUTS[:2]


def _cell(mode: Mode, low: float | None, high: float | None, nan: bool) -> Cell:
    if low is None and high is None:
        return CELLS[mode]
    if mode != "lstm":
        raise InvalidInput(f"only mode 'lstm' can clip its state, got mode {mode!r}")
    if low is None or high is None or not low <= high:
        raise InvalidInput(f"lstm_state_clip_min and _max must both be given, in order, got {low} and {high}")
    return partial(lstm_cell, clip=Clip(low, high, nan))


def _live_steps(lengths: Array, steps: int) -> Array:
    lengths = checked(lengths, 0, steps, "sequence_length")
    return (namespace(lengths).arange(steps)[:, None] < lengths)[..., None]


def _run(
    data: Array,
    parameters: Array,
    states: Sequence[Array | None],
    lengths: Array | None,
    layout: Layout,
    cell: Cell,
    p: float,
    rng: Random | None,
    tape: list[_Layer] | None = None,
) -> list[Array]:
    """The output and the last states. Each layer is added to `tape`, if there is one."""
    xp, data = namespace(data), widened(data)
    # One for each layer and direction, in the order in which they run.
    first_states = zip(*(widened(state) for state in states if state is not None), strict=True)
    live = None if lengths is None else _live_steps(lengths, len(data))
    if live is not None:
        data = xp.where(live, data, 0)  # padding may hold anything, even NaN
    last: list[State] = []
    for depth, layer in enumerate(layout.unpack(widened(parameters), data.shape[2])):
        dropout = None
        if depth and rng is not None:
            dropout = (rng.random(data.shape) >= p).astype(data.dtype) * (1 / (1 - p) if p < 1 else 0)
            data = data * dropout
        scans = [Scan(cell, weights, direction == 1, live) for direction, weights in enumerate(layer)]
        results = [scan.forward(data, next(first_states), record=tape is not None) for scan in scans]
        outputs, ends = zip(*results, strict=True)
        if tape is not None:
            tape.append(_Layer(data, dropout, scans))
        data = xp.concatenate(outputs, axis=2) if len(outputs) > 1 else outputs[0]
        last += ends
    return [data, *map(xp.stack, zip(*last, strict=True))]


def _scratch(data: tuple[int, ...], *, is_train: bool, **kwargs: Any) -> int:
    layout = Layout.of(kwargs)
    recorded = 3 * layout.num_layers * layout.directions if is_train else 1
    return math.prod(data[:2]) * layout.gate_size * recorded


@builtin(
    "RNN",
    whole_gradient=lambda: True,
    arguments=_arguments,
    outputs=_OUTPUTS,
    active_outputs=_active_outputs,
    indices=["sequence_length"],
    random_when=lambda p, num_layers, is_train: is_train and p > 0 and num_layers > 1,
    scratch=_scratch,
    differs="State clipping, `use_sequence_length` and training with `projection_size` work on every device; "
    "MXNet has them only with cuDNN. Its gradient for the middle layers of a plain RNN is wrong on a CPU.",
)
def rnn(
    data: Array,
    parameters: Array,
    state: Array,
    state_cell: Array,
    sequence_length: Array,
    *,
    state_size: Positive,
    num_layers: Positive,
    bidirectional: bool = False,
    mode: Mode,
    p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0,
    state_outputs: bool = False,
    projection_size: Positive | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    rng: Random,
) -> list[Array]:
    """Stacked recurrent layers over data of shape (time, batch, features).

    `parameters` holds every weight, in cuDNN's order. In training, `p` is the dropout between layers.
    Past its `sequence_length`, a sequence gives zeros and keeps its state.
    """
    layout = Layout(mode, state_size, num_layers, 2 if bidirectional else 1, projection_size)
    cell = _cell(mode, lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan)
    results = _run(data, parameters, (state, state_cell), sequence_length, layout, cell, p, rng)
    return results if state_outputs else results[:1]


@rnn.register_shape
def _(data: Shape, **kwargs: Any) -> dict[str, Shape]:
    require_rank(data, "data", 3)
    layout, (steps, batch, features) = Layout.of(kwargs), data
    _cell(*(kwargs[name] for name in _CELL_KWARGS))  # refuses bad clipping
    if layout.projection_size and layout.mode != "lstm":
        raise InvalidInput(f"only mode 'lstm' takes a projection_size, got mode {layout.mode!r}")
    leading = (layout.num_layers * layout.directions, batch)
    return {
        "parameters": (layout.size(features),),
        "sequence_length": (batch,),
        "output": (steps, batch, layout.directions * layout.hidden_size),
        **dict.fromkeys(["state", "state_output"], (*leading, layout.hidden_size)),
        **dict.fromkeys(["state_cell", "statecell_output"], (*leading, layout.state_size)),
    }


@rnn.gradient()
def _(
    grads: Sequence[Array],
    data: Array,
    parameters: Array,
    state: Array,
    state_cell: Array,
    sequence_length: Array,
    *,
    p: float,
    rng: Random,
    **kwargs: Any,
) -> list[Array]:
    xp, layout = namespace(data), Layout.of(kwargs)
    cell = _cell(*(kwargs[name] for name in _CELL_KWARGS))
    tape: list[_Layer] = []
    _, *last = _run(data, parameters, (state, state_cell), sequence_length, layout, cell, p, rng, tape)
    # Each state's gradient is replaced in turn: it comes in for the last step, and leaves for the first.
    grad, *state_grads = (x.astype(last[0].dtype) for x in grads)
    state_grads = [xp.zeros_like(x) + given for x, given in zip_longest(last, state_grads, fillvalue=0)]
    parameters_grad = xp.zeros(parameters.shape, grad.dtype)
    weight_grads = layout.unpack(parameters_grad, data.shape[2])
    for depth, layer in reversed(list(enumerate(tape))):
        shares, grad = xp.split(grad, layout.directions, axis=2), 0
        for direction, scan in enumerate(layer.scans):
            rows = [x[depth * layout.directions + direction] for x in state_grads]
            data_grad, first = scan.backward(
                layer.data, shares[direction], rows, weight_grads[depth][direction]
            )
            grad += data_grad
            for row, value in zip(rows, first, strict=True):
                row[...] = value
        if layer.dropout is not None:
            grad *= layer.dropout
    return [grad, parameters_grad, *state_grads]
