"""The one matcher on a planner's steps, and the one folder under the pass."""

import numpy as np
import pytest

import opserve
from opserve.graph.runner import run_graph
from opserve.kernels.cpu import rows
from tests.onnx.models import written
from tests.tracing.test_kernels import check, noise


@pytest.fixture
def kernels(monkeypatch):
    """The names of the row kernels that plans have chosen."""
    chosen = []

    def noted(kernel):
        return lambda *args, **kwargs: chosen.append(kernel.__name__) or kernel(*args, **kwargs)

    for name in "exact_softmax", "layer_norm":
        monkeypatch.setattr(rows, name, noted(getattr(rows, name)))
    return chosen


def softmax_parts(x, y):
    largest = x.max(-1, keepdims=True)
    weights = np.exp(y - largest)
    return weights / weights.sum(-1, keepdims=True), weights, largest


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: softmax_parts(x, x)[0], ["exact_softmax"]),
        (lambda x: softmax_parts(x, x)[:2], []),  # an inner value is a result
        (lambda x: np.add(*softmax_parts(x, x)[::2]), []),  # or something else reads it
        (lambda x: softmax_parts(x, -x)[0], []),  # a name stands for two values
    ],
)
def test_a_spelled_softmax_gets_its_kernel_only_if_nothing_else_needs_its_parts(kernels, function, expected):
    check(function, noise(5, 70))
    assert kernels == expected


def test_layer_norm_is_found_with_its_operands_in_either_order(kernels):
    def normalized(x, gain, shift):
        centred = x - x.mean(-1, keepdims=True)
        return shift + gain * (centred / np.sqrt(0.25 + (centred * centred).mean(-1, keepdims=True)))

    check(normalized, noise(5, 37), noise(37, seed=1), noise(37, seed=2))
    assert kernels == ["layer_norm"]


def test_layer_norm_is_found_among_steps_that_a_transform_has_replaced(kernels, tmp_path):
    """A float16 model is widened to float32 before it is planned."""
    text = """g (float16[3, 40] x) => (float16[3, 40] y) {
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squared = Mul(centred, centred)
        spread = ReduceMean<axes = [-1]>(squared)  safe = Add(spread, small)  scale = Sqrt(safe)
        normal = Div(centred, scale)  scaled = Mul(normal, gain)  y = Add(scaled, gain) }"""
    gain, x = noise(40, dtype="float16"), noise(3, 40, dtype="float16", seed=1)
    graph = opserve.load(written(tmp_path, text, 14, small=np.float16(0.25), gain=gain))
    got = opserve.compile(graph).run({"x": x})["y"]
    np.testing.assert_allclose(got, run_graph(graph, {"x": x})[0], atol=2e-2)
    assert kernels == ["layer_norm"]


def test_a_constant_that_takes_its_shape_from_its_consumer_is_not_folded():
    graph = opserve.Graph()
    graph.outputs = [graph.add("elemwise_add", graph.input("x"), graph.add("_zeros", shape=(0, 3), name="z"))]
    result = opserve.apply_pass("fold_constants", graph)
    assert result.report["skipped"] == [
        {"node": "z", "reason": "its shape doesn't follow from its inputs' shapes"}
    ]
    np.testing.assert_array_equal(run_graph(result, {"x": noise(2, 3)})[0], noise(2, 3))
