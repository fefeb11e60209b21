"""RNN, GRU and LSTM. Their usual forms are the built-in `RNN`, and any other is a scan of its cell."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

from opserve.base.arrays import widened
from opserve.base.errors import InvalidGraph, ShapeMismatch
from opserve.composites.control.flow import scan
from opserve.dialects.onnx.operators import activations as functions
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape, merge, require_rank, show
from opserve.primitives.layers.rnn.weights import Mode
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.expansion import known_values
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Tensor], Tensor]
Tensors: TypeAlias = list[Tensor]
FLOATS = tuple[float, ...]
TEXTS = tuple[str, ...]

# Each with the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (partial(elementwise, "expit"), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
}
# The built-in's modes: their activations, and where ONNX has each of their gates.
_MODES: dict[Mode, tuple[list[str], list[int]]] = {
    "rnn_tanh": (["tanh"], [0]),
    "rnn_relu": (["relu"], [0]),
    "gru": (["sigmoid", "tanh"], [1, 0, 2]),
    "lstm": (["sigmoid", "tanh", "tanh"], [0, 2, 3, 1]),
}


class _Cell(NamedTuple):
    """`step(activations, clipped, from_input, states, R, R's bias, P)` gives the next states."""

    step: Callable[..., list[Tensor]]
    modes: Sequence[Mode]  # the default comes first
    is_usual: bool = True


def _activations(names: Sequence[str], alphas: FLOATS, betas: FLOATS) -> Iterator[Activation]:
    """Those that take an alpha or a beta use them up in order."""
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        if name not in _ACTIVATIONS:
            unsupported(f"the activation {name!r}")
        function, defaults = _ACTIVATIONS[name]
        yield partial(function, **{key: next(given[key], default) for key, default in defaults.items()})


def _shaped(name: str, tensor: Tensor, shape: Shape, like: Tensor) -> Tensor:
    if tensor is not None and merge(tensor.shape, shape) is None:
        raise ShapeMismatch(f"{name} must have shape {show(shape)}, got {show(tensor.shape)}")
    return np.zeros(shape, like.dtype) if tensor is None else widened(tensor)


@dataclass(kw_only=True)
class Recurring:
    """The attributes that the three share, and what they do with them."""

    activations: TEXTS = ()
    activation_alpha: FLOATS = ()
    activation_beta: FLOATS = ()
    clip: float | None = None
    direction: Direction = "forward"
    hidden_size: Positive | None = None
    layout: int = 0

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def run(
        self,
        cell: _Cell,
        X: Tensor,
        W: Tensor,
        R: Tensor,
        B: Tensor,
        lengths: Tensor,
        firsts: Sequence[Tensor],
        P: Tensor = None,
    ) -> list[Tensor]:
        require_rank(X.shape, "X", 3)
        x = widened(X.swapaxes(0, 1) if self.layout else X)
        (steps, batch, features), size = x.shape, self.hidden_size or int(R.shape[-1])
        defaults, gates = _MODES[cell.modes[0]]
        count, rows = self.directions, len(gates) * size
        weights = [
            _shaped("W", W, (count, rows, features), x),
            _shaped("R", R, (count, rows, size), x),
            _shaped("B", B, (count, 2 * rows), x),
        ]
        firsts = [first.swapaxes(0, 1) if self.layout and first is not None else first for first in firsts]
        states = [_shaped("an initial state", first, (count, batch, size), x) for first in firsts]
        if lengths is not None:
            known = known_values(_shaped("sequence_lens", lengths, (batch,), x))
            lengths = None if known is not None and set(known.tolist()) == {steps} else lengths

        names = [name.lower() for name in self.activations] or defaults * count
        if len(names) < len(defaults) * count:
            raise InvalidGraph(f"it needs {len(defaults) * count} activations, got {len(names)}")
        names = names[: len(defaults) * count]
        mode = next((mode for mode in cell.modes if _MODES[mode][0] * count == names), None)
        if mode and cell.is_usual and self.clip is None and (self.direction != "reverse" or lengths is None):
            y, lasts = self._built_in(mode, x, weights, states, lengths)
        else:
            weights.append(_shaped("P", P, (count, 3 * size), x))
            y, lasts = self._scanned(cell, names, x, weights, states, lengths)

        if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
            lasts = [np.where(lengths[:, None] > 0, last, 0) for last in lasts]
        results = (
            [y.swapaxes(0, 1), *(last.swapaxes(0, 1) for last in lasts)]
            if self.layout
            else [y.swapaxes(1, 2), *lasts]
        )
        return [result.astype(X.dtype, copy=False) for result in results]

    def _built_in(
        self, mode: Mode, x: Tensor, weights: Tensors, states: Tensors, lengths: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """The output as (time, batch, direction, hidden), and the last states."""
        (W, R, B), count, gates = weights, self.directions, _MODES[mode][1]
        size, step = int(R.shape[2]), -1 if self.direction == "reverse" else 1
        matrices = [w.reshape(count, len(gates), -1)[:, gates].reshape(count, -1) for w in (W, R)]
        biases = B.reshape(2 * count, len(gates), size)[:, gates]
        y, *lasts = apply(
            "RNN",
            x[::step],
            np.concatenate([np.concatenate(matrices, 1).ravel(), biases.ravel()]),
            *states,
            *([] if lengths is None else [lengths]),
            mode=mode,
            state_size=size,
            num_layers=1,
            bidirectional=count == 2,
            state_outputs=True,
            use_sequence_length=lengths is not None,
        )
        return y[::step].reshape(*x.shape[:2], count, size), lasts

    def _scanned(
        self, cell: _Cell, names: list[str], x: Tensor, weights: Tensors, states: Tensors, lengths: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        activations = [*_activations(names, self.activation_alpha, self.activation_beta)]
        share = len(names) // self.directions
        times = np.arange(x.shape[0])[:, None, None]
        live = times < (x.shape[0] if lengths is None else lengths[:, None])
        x = x if lengths is None else np.where(live, x, 0)  # padding may hold anything, even NaN
        outputs, lasts = [], []
        for side in range(self.directions):
            W, R, B, P = (weight[side] for weight in weights)
            (input_bias, bias), step = np.split(B, 2), -1 if side or self.direction == "reverse" else 1
            last, (y,) = scan(
                partial(self._step, cell, activations[side * share : (side + 1) * share]),
                [state[side] for state in states],
                [(x @ W.T + input_bias)[::step], live[::step]],
                [R.T, bias, P],
            )
            outputs.append(y[::step])
            lasts.append(last)
        return np.stack(outputs, 2), [*map(np.stack, zip(*lasts, strict=True))]

    def _step(self, cell: _Cell, activations: list[Activation], *tensors: Tensor) -> list[Tensor]:
        def clipped(x: Tensor) -> Tensor:
            return x if self.clip is None else x.clip(-self.clip, self.clip)

        *states, from_input, live, R, bias, P = tensors
        nexts = cell.step(activations, clipped, from_input, states, R, bias, P)
        kept = [np.where(live, new, old) for new, old in zip(nexts, states, strict=True)]
        return [*kept, np.where(live, nexts[0], 0)]


@onnx_op("RNN")
def rnn(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor = None,
    sequence_lens: Tensor = None,
    initial_h: Tensor = None,
    *,
    layer: Recurring,
) -> list[Tensor]:
    def cell(
        own: Any, clipped: Activation, x: Tensor, states: Any, R: Tensor, bias: Tensor, _: Tensor
    ) -> Any:
        return [own[0](clipped(x + states[0] @ R + bias))]

    return layer.run(_Cell(cell, ["rnn_tanh", "rnn_relu"]), X, W, R, B, sequence_lens, [initial_h])


@onnx_op("GRU")
def gru(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor = None,
    sequence_lens: Tensor = None,
    initial_h: Tensor = None,
    *,
    layer: Recurring,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(
        own: Any, clipped: Activation, x: Tensor, states: Any, R: Tensor, bias: Tensor, _: Tensor
    ) -> Any:
        (f, g), (h,), cut = own, states, 2 * states[0].shape[1]
        update, reset = np.split(f(clipped(x[:, :cut] + h @ R[:, :cut] + bias[:cut])), 2, 1)
        R, bias = R[:, cut:], bias[cut:]
        recalled = reset * (h @ R + bias) if linear_before_reset else (reset * h) @ R + bias
        return [(1 - update) * g(clipped(x[:, cut:] + recalled)) + update * h]

    return layer.run(_Cell(cell, ["gru"], bool(linear_before_reset)), X, W, R, B, sequence_lens, [initial_h])


def lstm_cell(input_forget: int, recalled: Activation, is_usual: bool) -> _Cell:
    """`recalled` gives the hidden state as the next step reads it."""

    def cell(
        own: Any, clipped: Activation, x: Tensor, states: Any, R: Tensor, bias: Tensor, P: Tensor
    ) -> Any:
        (f, g, h), (hidden, memory), peepholes = own, states, np.split(P, 3)
        write, read, forget, candidate = np.split(x + recalled(hidden) @ R + bias, 4, 1)
        write = f(clipped(write + peepholes[0] * memory))
        forget = 1 - write if input_forget else f(clipped(forget + peepholes[2] * memory))
        memory = forget * memory + write * g(clipped(candidate))
        return [f(clipped(read + peepholes[1] * memory)) * h(memory), memory]

    return _Cell(cell, ["lstm"], is_usual)


@onnx_op("LSTM")
def lstm(
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor = None,
    sequence_lens: Tensor = None,
    initial_h: Tensor = None,
    initial_c: Tensor = None,
    P: Tensor = None,
    *,
    layer: Recurring,
    input_forget: int = 0,
) -> list[Tensor]:
    cell = lstm_cell(input_forget, lambda hidden: hidden, is_usual=P is None and not input_forget)
    return layer.run(cell, X, W, R, B, sequence_lens, [initial_h, initial_c], P)
