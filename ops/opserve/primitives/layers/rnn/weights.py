"""How RNN's flat parameter vector is laid out.

All matrices come first and all biases after them, each by layer and then by direction. A matrix or a bias
stacks its gates: input, forget, candidate, output for an LSTM; reset, update, candidate for a GRU.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from opserve.base.arrays import Array
from opserve.operators.shapes import Dim

Mode: TypeAlias = Literal["rnn_relu", "rnn_tanh", "lstm", "gru"]

GATES: dict[Mode, int] = {"rnn_relu": 1, "rnn_tanh": 1, "lstm": 4, "gru": 3}


class Weights(NamedTuple):
    """The weights of one direction of one layer."""

    input: Array  # (gates × state_size, features)
    hidden: Array  # (gates × state_size, hidden_size)
    projection: Array | None  # (projection_size, state_size)
    input_bias: Array  # (gates × state_size,)
    hidden_bias: Array  # the same


@dataclass(frozen=True)
class Layout:
    """The kwargs that decide where each weight lies."""

    mode: Mode
    state_size: int
    num_layers: int
    directions: int
    projection_size: int | None

    @classmethod
    def of(cls, kwargs: dict[str, Any]) -> Self:
        """From RNN's parsed kwargs."""
        directions = 2 if kwargs["bidirectional"] else 1
        return cls(
            kwargs["mode"], kwargs["state_size"], kwargs["num_layers"], directions, kwargs["projection_size"]
        )

    @property
    def gate_size(self) -> int:
        return GATES[self.mode] * self.state_size

    @property
    def hidden_size(self) -> int:
        return self.projection_size or self.state_size

    def size(self, features: Dim) -> Dim:
        """The length of the vector, for data with this many features."""
        inputs = features + (self.num_layers - 1) * self.directions * self.hidden_size
        recurrent = self.gate_size * (self.hidden_size + 2) + (self.projection_size or 0) * self.state_size
        return self.directions * (self.gate_size * inputs + self.num_layers * recurrent)

    def unpack(self, parameters: Array, features: int) -> list[list[Weights]]:
        """Views of the vector, by layer and then by direction."""
        rows = self.gate_size
        bias_start = len(parameters) - self.num_layers * self.directions * 2 * rows
        biases = parameters[bias_start:].reshape(self.num_layers, self.directions, 2, rows)
        start = 0

        def matrix(height: int, width: int) -> Array:
            nonlocal start
            start += height * width
            return parameters[start - height * width : start].reshape(height, width)

        return [
            [
                Weights(
                    matrix(rows, self.directions * self.hidden_size if layer else features),
                    matrix(rows, self.hidden_size),
                    matrix(self.projection_size, self.state_size) if self.projection_size else None,
                    *biases[layer, direction],
                )
                for direction in range(self.directions)
            ]
            for layer in range(self.num_layers)
        ]
