"""A compiled function has NumPy's errors, kinds of results, smallest numbers and use of memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opserve
from tests.tracing.compare import (
    assert_same,
    check,
    floats,
    numpys,
    through_onnx,
    traced,
)

GOOD, NAN, INF = [1.0, 2, 4], np.nan, np.inf


def assigned(x):
    counts = np.zeros(2, int)
    counts[0] = x[0]
    return counts


@pytest.mark.parametrize(
    ("function", "bad", "problem"),
    [
        (lambda x: np.histogram(x, x)[0], [1.0, 3, 2], "monotonically"),
        (lambda x: np.histogram(x)[0], [1, INF, 2], "not finite"),
        (lambda x: np.histogram(x)[0], [1, NAN, 2], "not finite"),
        (lambda x: np.histogram(x, 4, (x[0], x[1]))[0], [2.0, 1, 1], "larger than min"),
        (np.histogram_bin_edges, [1, 1, 1 + 3e-16], "Too many bins"),
        (lambda x: np.digitize(x, x), [2.0, 1, 3], "monotonically"),
        (lambda x: np.digitize(x, -x), [1.0, 3, 2], "monotonically"),
        (lambda x: np.average(x, weights=x), [1.0, 1, -2], "sum to zero"),
        (lambda x: np.cov(x, fweights=x), [1.5, 1, 2], "must be integer"),
        (lambda x: np.cov(x, aweights=x), [-1.0, 1, 2], "negative"),
        (lambda x: np.geomspace(x[0], x[1], 3), [0.0, 1, 2], "zero"),
        (lambda x: np.interp(x, [0.1, 0.2], [3, 4], period=x[0]), [0.0, 1, 2], "non-zero"),
        (assigned, [NAN, 1, 2], "NaN"),
    ],
)
def test_values_that_numpy_refuses_are_refused(function, bad, problem):
    check(lambda x: function(x), np.array(GOOD), gradient=False)
    with pytest.raises((ValueError, TypeError, ZeroDivisionError)):
        numpys(function, [np.array(bad)])
    with pytest.raises(opserve.OpserveError, match=f"test_as_numpy.py.*{problem}"):
        opserve.compile(traced(lambda x: function(x)))(x0=np.array(bad))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.select([x], [x]),
        lambda x: np.choose(x[0], [x, x]),
        lambda x: np.clip(x, 2),
        lambda x: np.vsplit(x, 1)[0],
        lambda x: np.ediff1d(x.astype(int), to_end=0.5),
        lambda x: np.gradient(x > 1),
        lambda x: np.digitize(x * 1j, x),
        lambda x: np.average(x, weights=x[:1]),
        lambda x: np.histogram(x, x[None])[0],
        lambda x: np.percentile(x > 1, 30),
        lambda x: np.fromiter(x, float, 5),
        lambda x: np.array(x, "float32", copy=False),
        lambda x: np.sort(x[0]),
        lambda x: x.astype(x),
    ],
)
def test_calls_that_numpy_refuses_are_refused(function):
    with pytest.raises((ValueError, TypeError)):
        function(np.array(GOOD))
    with pytest.raises(opserve.OpserveError):
        opserve.compile(traced(function))(x0=np.array(GOOD))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "function",
    [lambda x: np.histogram(x)[1], lambda x: np.median(x), lambda x: np.digitize(np.ones(2), x)],
)
def test_empty_input_that_numpy_takes_is_taken(function):
    assert_same([opserve.compile(traced(function))(x0=np.zeros(0))], numpys(function, [np.zeros(0)]))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.tensordot(x, x, 1),
        lambda x: np.where(x[0] > 0, x[1], x[2]),
        lambda x: np.copy(x[0]),
        lambda x: x[0].copy(),
        lambda x: np.cov(x),
        lambda x: np.select([x[0] > 0], [x[1]]),
        lambda x: np.roll(x[0], 1),
        lambda x: np.broadcast_arrays(x[0], x[1])[0],
        lambda x: x[0, ...].astype("float32"),
        lambda x: x[0].astype("float32"),
        lambda x: np.nan_to_num(x[0, ...]),
        lambda x: x[0].squeeze(),
        lambda x: x[0].T,
        lambda x: (x[0] * 1j).imag,
        lambda x: x[:1].reshape(()),
    ],
)
def test_a_result_without_axes_is_an_array_where_numpys_is(make):
    def function(x):
        total = alias = make(x)
        total += 1
        return alias + 10 * np.isscalar(alias)

    check(function, np.array(GOOD), gradient=False)


@pytest.mark.parametrize("top", [90, 101, 200, np.inf])
def test_a_softmax_keeps_its_smallest_shares(top):
    def logarithms(x):
        weights = np.exp(x - x.max(-1, keepdims=True))
        return np.log(weights / weights.sum(-1, keepdims=True))

    x = np.zeros((2, 70), "float32")
    x[0, 3], x[1, 5] = top, -top
    np.testing.assert_allclose(
        opserve.compile(traced(logarithms))(x0=x), *numpys(logarithms, [x]), 1e-5, 1e-6
    )


def changed_copy(x):
    windows = sliding_window_view(x * 2, 3, 0).copy()
    windows[1] = 7
    return windows


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sliding_window_view(x, 11, 0) ** 2,
        lambda x: sliding_window_view(x[::-1], 20, 0).max(-1),
        lambda x: sliding_window_view(x, (3, 2)).std((2, 3)),
        lambda x: sliding_window_view(x, (2, 3), (0, 0))[::2],
        lambda x: sliding_window_view(x * 1j, 2, -1).prod(-1).real,
        changed_copy,
    ],
)
def test_sliding_windows(function):
    check(function, floats(23, 4))


def test_sliding_windows_and_their_gradient_are_exported(tmp_path):
    def function(x):
        windows = sliding_window_view(x, 3, 0)
        return windows.sum(-1), opserve.get_op("np::overlap_add")(windows.swapaxes(1, 2), axis=0)

    x = floats(7, 2)
    want = [sliding_window_view(x, 3, 0).sum(-1), x * np.array([[1, 2, 3, 3, 3, 2, 1]], "float32").T]
    for got in through_onnx(traced(function, 1, 2), {"x0": x}, tmp_path, {7: "N"}):
        assert_same(got, want)


@pytest.mark.parametrize(
    "reduce", [lambda w: w.sum(1), lambda w: w.max(1), lambda w: w.std(1), lambda w: w @ np.hanning(400)]
)
def test_sliding_windows_take_memory_in_proportion_to_their_input(reduce):
    model, x = (
        opserve.compile(traced(lambda x: reduce(sliding_window_view(x, 400)))),
        floats(40_000, dtype="float64"),
    )
    tracemalloc.start()
    try:
        y, backward = model.vjp(x0=x)
        backward(np.ones_like(y))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100 * x.nbytes
