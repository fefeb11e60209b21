"""One time step of each kind of recurrent cell, with its gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, namespace

State: TypeAlias = Sequence[Array]  # the hidden state and, in an LSTM, the cell state
# From the new state's gradient to those of the cell's three arguments.
Pullback: TypeAlias = Callable[[State], tuple[Array, Array, State]]
# Takes the gates' terms from the input, their terms from the hidden state, and the state itself.
Cell: TypeAlias = Callable[[Array, Array, State], tuple[State, Pullback]]


class Clip(NamedTuple):
    """Bounds on an LSTM's cell state."""

    low: float
    high: float
    nan: bool  # whether NaN is clipped too

    def __call__(self, x: Array) -> Array:
        return np.fmin(np.fmax(x, self.low), self.high) if self.nan else x.clip(self.low, self.high)


def _sigmoid(x: Array) -> Array:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # NumPy's tanh is vectorized, and it can't overflow


def _split(gates: Array, count: int) -> Array:
    return gates.reshape(gates.shape[0], count, gates.shape[1] // count).swapaxes(0, 1)


def _join(*gates: Array) -> Array:
    return namespace(gates[0]).concatenate(gates, axis=1)


def relu_cell(from_input: Array, from_hidden: Array, state: State) -> tuple[State, Pullback]:
    hidden = np.maximum(from_input + from_hidden, 0)

    def pullback(grads: State) -> tuple[Array, Array, State]:
        gate_grad = grads[0] * (hidden > 0)
        return gate_grad, gate_grad, [0]

    return [hidden], pullback


def tanh_cell(from_input: Array, from_hidden: Array, state: State) -> tuple[State, Pullback]:
    hidden = np.tanh(from_input + from_hidden)

    def pullback(grads: State) -> tuple[Array, Array, State]:
        gate_grad = grads[0] * (1 - hidden**2)
        return gate_grad, gate_grad, [0]

    return [hidden], pullback


def lstm_cell(
    from_input: Array, from_hidden: Array, state: State, clip: Clip | None = None
) -> tuple[State, Pullback]:
    gates = _split(from_input + from_hidden, 4)
    write, forget, _, read = _sigmoid(gates)
    candidate = np.tanh(gates[2])
    unclipped = forget * state[1] + write * candidate
    cell = clip(unclipped) if clip else unclipped
    squashed = np.tanh(cell)

    def pullback(grads: State) -> tuple[Array, Array, State]:
        cell_grad = grads[1] + grads[0] * read * (1 - squashed**2)
        if clip:
            cell_grad *= cell == unclipped
        gates_grad = _join(
            cell_grad * candidate * write * (1 - write),
            cell_grad * state[1] * forget * (1 - forget),
            cell_grad * write * (1 - candidate**2),
            grads[0] * squashed * read * (1 - read),
        )
        return gates_grad, gates_grad, [0, cell_grad * forget]

    return [read * squashed, cell], pullback


def gru_cell(from_input: Array, from_hidden: Array, state: State) -> tuple[State, Pullback]:
    inputs, hiddens = _split(from_input, 3), _split(from_hidden, 3)
    reset, update = _sigmoid(inputs[:2] + hiddens[:2])
    candidate = np.tanh(inputs[2] + reset * hiddens[2])

    def pullback(grads: State) -> tuple[Array, Array, State]:
        candidate_grad = grads[0] * (1 - update) * (1 - candidate**2)
        reset_grad = candidate_grad * hiddens[2] * reset * (1 - reset)
        update_grad = grads[0] * (state[0] - candidate) * update * (1 - update)
        return (
            _join(reset_grad, update_grad, candidate_grad),
            _join(reset_grad, update_grad, candidate_grad * reset),
            [grads[0] * update],
        )

    return [candidate + update * (state[0] - candidate)], pullback


CELLS: dict[str, Cell] = {"rnn_relu": relu_cell, "rnn_tanh": tanh_cell, "lstm": lstm_cell, "gru": gru_cell}
