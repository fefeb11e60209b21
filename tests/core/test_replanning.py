"""What is kept from one call for the next: traces across sizes, and forward's values for backward."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve.graph import stages
from opserve.graph.runner import run_graph
from opserve.runtime.device import Cpu
from tests.graphs import assert_close, floats, network
from tests.onnx.models import runtimes, written

ENCODER = """
encoder (float[N, T, 8] x) => (float[N, T, 8] y) {
    sizes = Shape(x)
    length = Slice(sizes, one, two)
    places = Slice(table, zero, length)
    placed = Add(x, places)
    across = Transpose<perm = [0, 2, 1]>(placed)
    scores = MatMul(placed, across)
    count = Cast<to = 1>(length)
    scaled = Div(scores, count)
    weights = Softmax(scaled)
    mixed = MatMul(weights, placed)
    y = Reshape(mixed, sizes)
}
"""


@pytest.fixture
def traces(monkeypatch):
    """A list with an entry for each inference of shapes."""
    made, infer = [], stages.GraphStage._add
    monkeypatch.setattr(stages.GraphStage, "_add", lambda *arguments: made.append(infer(*arguments)))
    return made


def test_new_lengths_are_not_traced_again(tmp_path, traces):
    numbers = {"zero": [0], "one": [1], "two": [2]}
    path = written(tmp_path, ENCODER, table=floats(20, 8), **numbers)
    model = opserve.compile(opserve.load(path))

    def check(batch, length):
        x = floats(batch, length, 8)
        assert_close([model(x=x)], runtimes(path, {"x": x}))

    for length in 5, 6, 7:
        check(1, length)
    traces.clear()
    for length in range(8, 21):
        check(1, length)
    assert len(traces) <= 1  # at 8, which is also the count of features
    for batch, length in (1, 1), (2, 2), (3, 3), (4, 4), (3, 6), (4, 9), (6, 2), (5, 1), (7, 20):
        check(batch, length)
    with pytest.raises(opserve.ShapeMismatch, match="21"):  # past the table's end
        model(x=floats(1, 21, 8))


@pytest.mark.parametrize(
    "body",
    [
        "y = Slice(x, back, far, zero, minus)",  # ONNX clamps the start to the first element
        "k = Neg(n) twice = Add(k, k) y = Slice(x, twice, far, zero, minus)",
        "f = Cast<to = 1>(n) d = Div(side, f) g = Mul(d, f) k = Cast<to = 7>(g) y = ConstantOfShape(k)",
        "f = Cast<to = 1>(n) d = Reciprocal(f) g = Div(f, d) k = Cast<to = 7>(g) y = ConstantOfShape(k)",
        "p = Mul(n, n) byte = Cast<to = 2>(p) k = Cast<to = 7>(byte) y = ConstantOfShape(k)",
        "p = Mul(n, many) half = Cast<to = 10>(p) k = Cast<to = 7>(half) y = ConstantOfShape(k)",
    ],
)
def test_sizes_are_clamped_and_rounded_as_when_they_are_numbers(tmp_path, traces, body):
    numbers = {"back": [-5], "far": [-(2**63)], "zero": [0], "minus": [-1], "many": [1001]}
    text = f"sizes (float[N] x) => (float[M] y) {{ n = Shape(x) {body} }}"
    graph = opserve.load(written(tmp_path, text, side=np.float32([31]), **numbers))
    model = opserve.compile(graph)
    for size in 8, 9, 10, 7, 3, 17:
        assert_close([model(x=floats(size))], run_graph(graph, {"x": floats(size)}))


@pytest.mark.parametrize(
    "body", ["y = Resize(x, , scales)", "y = ReduceMax(x)", "q, y, zero = DynamicQuantizeLinear(x)"]
)
def test_what_avoids_empty_tensors_is_not_traced_again(tmp_path, traces, body):
    text = f"image (float[1, 2, H, W] x) => (float[] y) {{ {body} }}"
    graph = opserve.load(written(tmp_path, text, scales=np.float32([1, 1, 2, 2])))
    model = opserve.compile(graph)
    for size in range(3, 7):
        traces.clear()
        got = model(x=(x := floats(1, 2, size, size + 9)))
    assert not traces
    assert_close([got], run_graph(graph, {"x": x}))


def test_images_of_many_sizes_and_their_gradients(traces):
    model = opserve.compile(network())
    for size in [(6, 9), *((n, n + 3) for n in range(7, 13)), (4, 5), (5, 4)]:
        inputs = {"data": floats(2, 3, *size), "softmax_label": np.float32([0, 1])}
        (output, backward), (want, fresh) = (x.vjp(inputs) for x in (model, opserve.compile(network())))
        assert_close([output, *backward(output).values()], [want, *fresh(output).values()])


def test_a_users_function_sees_numbers_whatever_the_size(traces):
    @opserve.op(trace=True)
    def knows_its_size(x):
        return x + 1 if isinstance(x.shape[0], int) else x

    graph = opserve.Graph()
    graph.outputs = [graph.add("relu", graph.add("knows_its_size", graph.input("x")))]
    model = opserve.compile(graph)
    for size in range(2, 9):
        np.testing.assert_array_equal(model(x=np.ones(size, "float32")), np.full(size, 2))


def test_sizes_that_are_learned_from_values(traces):
    @opserve.op()
    def above_zero(x):
        return x[x > 0]

    graph = opserve.Graph()
    kept = graph.add("above_zero", graph.input("x"))
    graph.outputs = [graph.add("onnx::Softmax", graph.add("onnx::Concat", kept, kept, axis=0))]
    model = opserve.compile(graph)
    for count in range(2, 12):
        traces.clear()
        assert_close([model(x=np.arange(count, count - 12, -1, "float32"))[:1]], [first_weight(count)])
    assert not traces


def first_weight(count):
    return np.float32([0.5 / np.exp(-np.arange(count)).sum()])


def test_a_planned_call_does_not_wait_for_another_to_be_planned(monkeypatch):
    model, image = opserve.compile(network()), floats(1, 3, 6, 6)
    model(data=image)
    planning, answered, plan = threading.Event(), threading.Event(), Cpu.plan

    def slowly(*arguments):
        planning.set()
        assert answered.wait(60)
        return plan(*arguments)

    monkeypatch.setattr(Cpu, "plan", slowly)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(model, data=floats(1, 3, 7, 7))
        assert planning.wait(60)
        assert_close([model(data=image)], run_graph(network(), {"data": image}))
        answered.set()
        other.result()


def test_vjp_runs_forward_once_and_backward_any_number_of_times():
    forwards = []

    @opserve.op(shape="(...)->(...)")
    def counted_square(x):
        forwards.append(x.shape)
        return x * x

    counted_square.register_backward(lambda grad, x: 2 * grad * x)
    graph = opserve.Graph()
    graph.outputs = [graph.add("exp", graph.add("counted_square", graph.add("sin", graph.input("x"))))]
    model, xs = opserve.compile(graph), [floats(50, 300, seed=seed) for seed in range(2)]
    started = [model.vjp(x=x) for x in xs]
    model(x=xs[0] + 1)  # in between, which must not touch what they have kept
    for repeat in range(2):
        for x, (output, backward) in zip(xs, started, strict=True):
            output[...] = 0  # it is the caller's own
            want = 3 * np.exp(np.sin(x) ** 2) * np.sin(2 * x)
            assert_close(backward(np.full_like(x, 3)).values(), [want])
        assert len(forwards) == 3 + 2 * repeat


def test_the_memory_of_many_waiting_gradients_is_given_back():
    graph = opserve.Graph()
    graph.outputs = [graph.add("exp", graph.input("x"))]
    model, idle = opserve.compile(graph), len(Cpu._idle)
    for output, backward in [model.vjp(x=floats(9)) for _ in range(idle + 50)]:
        backward(output)
    assert len(Cpu._idle) <= max(idle, 4)
