"""One direction of one layer: a cell run along time, and back again for the gradients."""

from dataclasses import dataclass, field
from typing import NamedTuple

from opserve.base.arrays import Array, namespace
from opserve.primitives.layers.rnn.cells import Cell, Pullback, State
from opserve.primitives.layers.rnn.weights import Weights


class _Step(NamedTuple):
    time: int
    previous: Array  # the hidden state that it started from
    unprojected: Array
    pullback: Pullback


def _rows(sequence: Array) -> Array:
    steps, batch, features = sequence.shape
    return sequence.reshape(steps * batch, features)


@dataclass
class Scan:
    cell: Cell
    weights: Weights
    reverse: bool
    live: Array | None  # (time, batch, 1): false past the end of a sequence, where the state stands still
    tape: list[_Step] = field(default_factory=list)

    def forward(self, data: Array, state: State, record: bool) -> tuple[Array, State]:
        """The hidden state after each step, and the last state. `backward` needs `record`."""
        xp, weights, (steps, batch, _) = namespace(data), self.weights, data.shape
        from_input = (_rows(data) @ weights.input.T).reshape(steps, batch, len(weights.input))
        from_input += weights.input_bias
        output = xp.empty((steps, *state[0].shape), data.dtype)
        for time in reversed(range(steps)) if self.reverse else range(steps):
            from_hidden = state[0] @ weights.hidden.T + weights.hidden_bias
            new, pullback = self.cell(from_input[time], from_hidden, state)
            if record:
                self.tape.append(_Step(time, state[0], new[0], pullback))
            if weights.projection is not None:
                new = [new[0] @ weights.projection.T, *new[1:]]
            state = self._where_live(time, new, state)
            output[time] = state[0]
        return (output if self.live is None else xp.where(self.live, output, 0)), state

    def backward(self, data: Array, grad: Array, state_grad: State, into: Weights) -> tuple[Array, State]:
        """The gradients of the data and of the first state. Those of the weights are added to `into`."""
        xp, weights = namespace(data), self.weights
        input_grads, hidden_grads = xp.empty((2, *data.shape[:2], len(weights.input)), data.dtype)
        previous = xp.empty(grad.shape, data.dtype)
        for step in reversed(self.tape):
            time = step.time
            previous[time] = step.previous
            new = self._where_live(time, [state_grad[0] + grad[time], *state_grad[1:]], [0] * len(state_grad))
            if into.projection is not None:
                into.projection[...] += new[0].T @ step.unprojected
                new = [new[0] @ weights.projection, *new[1:]]
            input_grads[time], hidden_grads[time], old = step.pullback(new)
            old = [old[0] + hidden_grads[time] @ weights.hidden, *old[1:]]
            state_grad = self._where_live(time, old, state_grad)
        into.input[...] += _rows(input_grads).T @ _rows(data)
        into.hidden[...] += _rows(hidden_grads).T @ _rows(previous)
        into.input_bias[...] += input_grads.sum(axis=(0, 1))
        into.hidden_bias[...] += hidden_grads.sum(axis=(0, 1))
        return (_rows(input_grads) @ weights.input).reshape(data.shape), state_grad

    def _where_live(self, time: int, live: State, ended: State) -> State:
        if self.live is None:
            return live
        return [namespace(self.live).where(self.live[time], *pair) for pair in zip(live, ended, strict=True)]
