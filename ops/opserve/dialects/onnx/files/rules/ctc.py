"""CTCLoss, as a loop over the steps of its lattice."""

import math

from opserve.base.arrays import widened
from opserve.composites.control.flow import scan
from opserve.dialects.onnx.files.lowering import emit, exports
from opserve.dialects.onnx.files.rules.reductions import along
from opserve.operators.call import Call
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.symbolic import numpy as np


def _moved(states: Tensor, fill: float) -> Tensor:
    """What each state gets from the one before it."""
    return np.concatenate([np.full_like(states[:, :1], fill), states[:, :-1]], 1)


def _step(scores: Tensor, emitted: Tensor, is_running: Tensor, may_skip: Tensor) -> list[Tensor]:
    moved = _moved(scores, -math.inf)
    arriving = np.logaddexp(
        np.logaddexp(scores, moved), np.where(may_skip, _moved(moved, -math.inf), -math.inf)
    )
    return [np.where(is_running, arriving + emitted, scores)]


@exports("CTCLoss")
def ctc_loss(*inputs: Tensor, blank_label: str, call: Call) -> Tensor:
    named = dict(zip(call.inputs, inputs, strict=True))
    data, label = widened(named["data"]), named["label"].astype("int64")
    (steps, batch, classes), longest = data.shape, label.shape[1]
    blank, padding = (0, 0) if blank_label == "first" else (classes - 1, -1)
    if "label_lengths" in named:
        counted = np.arange(longest) < named["label_lengths"].astype("int64")[:, None]
    else:
        counted = (label == padding).cumsum(1) == 0
    lengths = named["data_lengths"].astype("int64")[:, None] if "data_lengths" in named else steps

    blanks = np.zeros_like(label, shape=(batch, longest + 1)) + blank
    labels = np.concatenate([np.where(counted, label, blank), blanks[:, :1]], 1)
    symbols = np.stack([blanks, labels], 2).reshape(batch, 2 * longest + 2)[:, :-1]
    states = as_stand_in(np.arange(2 * longest + 1))
    emissions = along(emit("LogSoftmax", data, axis=2), np.broadcast_to(symbols, (steps, *symbols.shape)), 2)
    (scores,), _ = scan(
        _step,
        [np.broadcast_to(np.where(states == 0, 0, -math.inf).astype(data.dtype), symbols.shape)],
        [emissions, as_stand_in(np.arange(steps))[:, None, None] < lengths],
        [symbols != _moved(_moved(symbols, -1), -1)],
    )
    last = 2 * counted.sum(1, keepdims=True)
    likelihood = np.logaddexp(along(scores, last, 1), along(_moved(scores, -math.inf), last, 1))[:, 0]
    return np.where(likelihood == -math.inf, 0, -likelihood)
