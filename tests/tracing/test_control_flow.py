"""Loops and branches on values are traced whole: their shapes are inferred, and they export to ONNX."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import opserve
from opserve.composites import traced as tracing
from opserve.operators.call import Call
from tests.tracing.compare import assert_gradients, assert_same, through_onnx, traced

X = np.array([0.3, -1.2, 0.8, 2.5, -0.4, 1.1, 0.6])


@pytest.fixture(autouse=True)
def rolling(monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_STRAIGHT", 1)


def smoothed(x):
    out = np.zeros(len(x))
    for t in range(1, len(x)):
        out[t] = 0.9 * out[t - 1] + x[t]
    return out


def reservoir(x):
    level, spilled = 0.0, []
    for rain in x:
        if rain < 0:
            level *= 0.5
        else:
            level = min(level + rain, 2.0)
        spilled.append(level)
    return np.array(spilled)


def square_root(x):
    guess = 1.0
    while abs(guess * guess - x[3]) > 1e-12:
        guess = (guess + x[3] / guess) / 2
    return guess


def first_large(x):
    for place, value in enumerate(x):
        if value < 0:
            continue
        if value > 2:
            return place * math.sqrt(value)
    return -1.0


def positives(x):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value**2)
    return np.array(kept)


def triangle(x):
    total = 0.0
    for i in range(len(x)):
        for j in range(i):
            total += x[i] * x[j] + x[:j].sum()
    return total


def one_side(x):
    return np.cumsum(x) if x.sum() > 0 else np.sort(x)


@dataclass
class Filter:
    state: float = 0.0

    def push(self, value):
        self.state += 0.3 * (value - self.state)
        return self.state


def filtered(x):
    running, peaks = Filter(), {"high": -9.0}
    for value in x:
        peaks["high"] = max(peaks["high"], running.push(value))
    return peaks["high"] + running.state


def rising(x):
    stack = []
    for value in x:
        stack.append(value)
        while len(stack) > 1 and stack[-2] > stack[-1]:
            last = stack.pop()
            stack[-1] = (stack[-1] + last) / 2
    return np.array(stack)


SHAPES = {
    smoothed: "(N,)", reservoir: "(N,)", square_root: "()", first_large: "()", positives: "(None,)",
    triangle: "()", one_side: "(N,)", filtered: "()", rising: "(None,)",
}  # fmt: skip


@pytest.mark.parametrize("function", SHAPES, ids=lambda x: x.__name__)
def test_it_is_traced_whole(function, tmp_path):
    graph = traced(function)
    model = opserve.compile(graph, threads=1)
    assert tracing.why_by_value(graph.outputs[0].node.bind(), [X]) == ""
    assert str(model.infer_shape({"x0": ("N",)}).outputs) == f"[{SHAPES[function]}]"
    assert_same([model(x0=X)], [np.asarray(function(X))])
    assert_gradients(model, function, [X])
    for results in through_onnx(graph, {"x0": X}, tmp_path, {len(X): "N"}):
        assert_same(results, [np.asarray(function(X))])
    assert {"Loop", "If"} & {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


def test_a_loop_is_traced_once_however_long_it_runs():
    call = traced(smoothed).outputs[0].node.bind()
    steps = [len(call.own.expand(call.env, [tracing.Symbol((n,), X.dtype)]).steps) for n in (10, 10**7)]
    assert steps[0] == steps[1]


def test_a_raise_on_one_path_raises_on_that_path_alone():
    def guarded(x):
        if not x[0] > 0:
            raise ValueError("too small")
        if x.max() > 9:
            raise opserve.InvalidInput("too large")
        return 2 * x

    graph = traced(guarded)
    model = opserve.compile(graph)
    assert tracing.why_by_value(graph.outputs[0].node.bind(), [X]) == ""
    assert_same([model(x0=X)], [2 * X])
    with pytest.raises(opserve.PluginFailed, match="ValueError: too small"):
        model(x0=-X)
    with pytest.raises(opserve.InvalidInput, match="too large"):
        model(x0=9 * X)


def test_bisection_in_a_compiled_loop_has_no_gradient_of_zero():
    def root(x):
        low, high = 0.0, 2.0
        while high - low > 1e-9:
            middle = (low + high) / 2
            low, high = (low, middle) if middle**2 > x[3] else (middle, high)
        return low

    graph = traced(root)
    assert tracing.why_by_value(graph.outputs[0].node.bind(), [X]) == ""
    with pytest.raises(opserve.PluginFailed, match=r"middle\*\*2 > x\[3\].*brentq"):
        opserve.compile(graph).grad({"x0": X})


def test_a_list_that_holds_an_array_sees_later_writes():
    def repeated(x):
        state, path = x.copy(), []
        for _ in range(9):
            state += 1
            path.append(state)
        return np.array(path)

    model = opserve.compile(traced(repeated))
    assert_same([model.jvp({"x0": X}, {"x0": X})[0]], [repeated(X)])


def test_backward_has_the_draws_of_its_forward_in_a_loop():
    @opserve.op(trace=True)
    def jittered(x, *, rng: opserve.Random):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = x[i] * rng.normal()
        return out

    call = Call(jittered, {}, input_count=1)
    (y,) = call.forward([X], seed=3).outputs
    np.testing.assert_allclose(call.backward([np.ones(len(X))], [X], seed=3)[0], y / X)


@pytest.mark.parametrize("part", [lambda x: x[x > 9], lambda x: x[:0]], ids=["found empty", "always empty"])
def test_a_raise_is_not_lost_with_an_empty_result(part):
    def guarded(x):
        if x[0] < 0:
            raise ValueError("too small")
        return part(x)

    model = opserve.compile(traced(guarded))
    assert model(x0=X).shape == (0,)
    with pytest.raises(opserve.PluginFailed, match="ValueError: too small"):
        model(x0=-X)
