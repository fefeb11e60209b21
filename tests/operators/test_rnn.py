"""What MXNet can't answer on a CPU, and bad calls."""

import numpy as np
import pytest

from opserve.base.errors import OpserveError
from opserve.primitives.layers.rnn.operator import rnn
from opserve.testing import check_op
from tests.operators.table import Draw

LSTM = {"mode": "lstm", "state_size": 2, "num_layers": 2, "bidirectional": True, "state_outputs": True}


def lstm_inputs(steps=4, batch=3):
    shapes = [(steps, batch, 3), (240,), (4, batch, 2), (4, batch, 2)]
    return [Draw(seed).floats(shape, -1, 1) for seed, shape in enumerate(shapes)]


def test_a_padded_sequence_runs_as_it_would_alone():
    data, parameters, *states = lstm_inputs()
    lengths = np.int32([4, 2, 0])
    data[2:, 1] = np.nan
    output, *last = rnn(data, parameters, *states, lengths, use_sequence_length=True, **LSTM)
    for row, length in enumerate(lengths):
        alone = rnn(data[:length, [row]], parameters, *(state[:, [row]] for state in states), **LSTM)
        for got, want in zip([output[:length], *last], alone, strict=True):
            np.testing.assert_allclose(got[:, [row]], want, atol=1e-6)
        assert not output[length:, row].any()


@pytest.mark.parametrize(
    ("cell", "clip_nan", "clipped"), [(9, False, 0.5), (np.nan, False, np.nan), (np.nan, True, -1)]
)
def test_the_cell_state_is_clipped_before_it_is_read(cell, clip_nan, clipped):
    zero = np.zeros((1, 1, 1))
    clip = {"lstm_state_clip_min": -1, "lstm_state_clip_max": 0.5, "lstm_state_clip_nan": clip_nan}
    kwargs = {"mode": "lstm", "state_size": 1, "num_layers": 1, "state_outputs": True}
    output, _, last = rnn(zero, np.zeros(16), zero, zero + cell, **kwargs, **clip)
    np.testing.assert_allclose([output.item(), last.item()], [0.5 * np.tanh(clipped), clipped])


def test_dropout_falls_between_layers_and_keeps_the_mean():
    copying = np.float32([1, 0, 1, 0, 0, 0, 0, 0])
    inputs = np.ones((1, 10_000, 1), "float32"), copying, np.zeros((2, 10_000, 1), "float32")
    output = rnn(*inputs, mode="rnn_relu", state_size=1, num_layers=2, p=0.75, is_train=True)
    assert set(output.flat) == {0, 4}
    assert output.mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (2, 0)])
def test_empty_data(steps, batch):
    check_op(rnn, *lstm_inputs(steps, batch), **LSTM)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"num_layers": 10**12}, r"parameters must have shape \(\d+,\), got \(240,\)"),
        ({"lstm_state_clip_min": 0}, "must both be given, in order, got 0.0 and None"),
        ({}, "sequence_length must lie from 0 to 4, got 5"),
    ],
)
def test_bad_calls(kwargs, message):
    with pytest.raises(OpserveError, match=message):
        rnn(*lstm_inputs(), [1, 5, 2], use_sequence_length=True, **LSTM | kwargs)
