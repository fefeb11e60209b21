"""Connectionist temporal classification (Graves et al., 2006), in log space and for a whole batch at once.

A path runs through the states blank, label 0, blank, label 1, ..., blank. At each step it stays, moves on by
one, or skips a blank between two different labels.
"""

from typing import Any, Literal, NamedTuple, Self

import numpy as np

from opserve.base.arrays import Array, namespace
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, require, require_rank
from opserve.primitives.layers.softmax import log_probabilities
from opserve.primitives.positions import checked


def _moved(scores: Array, by: int) -> Array:
    """What each state gets from the one `by` places before it, or after it if that is negative."""
    moved = namespace(scores).full_like(scores, -np.inf)
    if by > 0:
        moved[:, by:] = scores[:, :-by]
    else:
        moved[:, :by] = scores[:, -by:]
    return moved


class _Lattice(NamedTuple):
    log_probabilities: Array  # (steps, batch, classes)
    symbols: Array  # (batch, states): each state's class
    emissions: Array  # (steps, batch, states): that class's log-probability
    skips: Array  # (batch, states): 0 where a skip may arrive, else -inf
    ends: Array  # (batch, states): 0 where a path may end, else -inf
    running: Array  # (steps, batch, 1): whether the step is within the sample's length

    @classmethod
    def of(
        cls, data: Array, label: Array, data_lengths: Array, label_lengths: Array, blank_label: str
    ) -> Self:
        xp, (steps, batch, classes), longest = namespace(data), data.shape, label.shape[1]
        if blank_label == "first":
            blank, padding, label_range = 0, 0, (1, classes - 1)
        else:
            blank, padding, label_range = classes - 1, -1, (0, classes - 2)
        if label_lengths is None:
            counted = (label == padding).cumsum(axis=1) == 0
        else:
            counted = xp.arange(longest) < checked(label_lengths, 0, longest, "label_lengths")[:, None]
        lengths = xp.full(batch, steps) if data_lengths is None else data_lengths
        running = xp.arange(steps)[:, None] < checked(lengths, 0, steps, "data_lengths")

        symbols = xp.full((batch, 2 * longest + 1), blank)
        symbols[:, 1::2][counted] = checked(label[counted], *label_range, "a label")
        skips = xp.full(symbols.shape, -np.inf)
        skips[:, 2:] = xp.where(symbols[:, 2:] != symbols[:, :-2], 0, -np.inf)
        from_last = 2 * counted.sum(axis=1, keepdims=True) - xp.arange(symbols.shape[1])
        ends = xp.where((from_last == 0) | (from_last == 1), 0, -np.inf)

        scores = log_probabilities(data, 2)
        # Sums over long sequences are large, and the gradient takes their differences.
        emissions = scores[:, xp.arange(batch)[:, None], symbols].astype("float64")
        return cls(scores, symbols, emissions, skips, ends, running[..., None])

    def prefixes(self) -> tuple[Array, Array]:
        """The log-probability of all paths up to each step and state, and that of each whole label."""
        xp = namespace(self.emissions)
        history = xp.empty_like(self.emissions)
        scores = xp.full_like(self.ends, -np.inf)
        scores[:, 0] = 0
        for step, emitted in enumerate(self.emissions):
            arriving = np.logaddexp(np.logaddexp(scores, _moved(scores, 1)), _moved(scores, 2) + self.skips)
            history[step] = scores = xp.where(self.running[step], arriving + emitted, scores)
        finished = scores + self.ends  # all but two neighboring states are now -inf
        return history, np.logaddexp(finished, _moved(finished, 1)).max(axis=1)

    def suffixes(self) -> Array:
        """The log-probability of all ways to finish from each step and state."""
        xp = namespace(self.emissions)
        history, scores = xp.empty_like(self.emissions), self.ends
        for step in reversed(range(len(history))):
            history[step] = scores
            ahead = scores + self.emissions[step]
            leaving = np.logaddexp(np.logaddexp(ahead, _moved(ahead, -1)), _moved(ahead + self.skips, -2))
            scores = xp.where(self.running[step], leaving, scores)
        return history


def _arguments(use_data_lengths: bool, use_label_lengths: bool) -> list[str]:
    return ["data", "label"] + ["data_lengths"] * use_data_lengths + ["label_lengths"] * use_label_lengths


def _scratch(data: Any, label: Any) -> int:
    """Three float64 tables of steps by states, and the states' classes."""
    return int(data[1] * (2 * label[1] + 1) * (6 * data[0] + data[2]))


@builtin(
    "CTCLoss",
    whole_gradient=lambda: True,
    aliases=["ctc_loss", "_contrib_CTCLoss", "_contrib_ctc_loss"],
    arguments=_arguments,
    outputs=["output0"],
    indices=["label", "data_lengths", "label_lengths"],
    scratch=_scratch,
    differs="Labels and lengths that are out of range are errors.",
)
def ctc_loss(
    data: Array,
    label: Array,
    data_lengths: Array,
    label_lengths: Array,
    *,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: Literal["first", "last"] = "first",
) -> Array:
    """Minus the log-probability of each label sequence, over all its alignments with the data.

    `data` is (steps, batch, classes), before softmax, and `label` is (batch, length). Without
    `label_lengths`, a label ends at its first 0 if the blank is the `first` class, or -1 if it is the `last`.
    A label that doesn't fit into its steps has a loss and a gradient of 0.
    """
    _, likelihood = _Lattice.of(data, label, data_lengths, label_lengths, blank_label).prefixes()
    return namespace(data).where(likelihood == -np.inf, 0, -likelihood)


@ctc_loss.register_shape
def _(data: Shape, label: Shape | None = None) -> dict[str, Shape]:
    require_rank(data, "data", 3)
    require(data[2] >= 1, f"data needs a class for the blank, got {data[2]} classes")
    shapes = dict.fromkeys(["data_lengths", "label_lengths", "output0"], data[1:2])
    if label is not None:
        require_rank(label, "label", 2)
        shapes["label"] = (data[1], label[1])
    return shapes


@ctc_loss.gradient("data")
def _(
    grad: Array, data: Array, label: Array, data_lengths: Array, label_lengths: Array, *, blank_label: str
) -> Array:
    xp, lattice = namespace(data), _Lattice.of(data, label, data_lengths, label_lengths, blank_label)
    prefixes, likelihood = lattice.prefixes()
    slopes = np.exp(lattice.log_probabilities)
    by_state = np.exp(prefixes + lattice.suffixes() - likelihood[:, None]).astype(slopes.dtype)
    classes = (lattice.symbols[..., None] == xp.arange(data.shape[2])).astype(slopes.dtype)
    slopes -= (by_state.swapaxes(0, 1) @ classes).swapaxes(0, 1)
    return xp.where(lattice.running & (likelihood != -np.inf)[:, None], slopes * grad[:, None], 0)
