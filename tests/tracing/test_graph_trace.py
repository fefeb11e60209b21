"""`graph.trace` on values whose shapes are hints, names or not yet inferred."""

import numpy as np
import pytest

import opserve
from opserve.base.errors import PluginFailed, ShapeMismatch
from tests.onnx.models import runtimes, written
from tests.tracing.compare import traced

ROWS = np.ones((4, 3), "float32")


def mean_row(x):
    return x.sum(0, dtype=x.dtype) / len(x)


def answer(graph, value, **inputs):
    graph.outputs = [value]
    return opserve.compile(graph)(**inputs).tolist()


def test_on_the_values_of_a_loaded_or_added_model(tmp_path):
    loaded = opserve.load(written(tmp_path, "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"))
    graph = opserve.Graph()
    (added,) = graph.add_graph(loaded, {"x": graph.input("x", ("B", 3), "float32")}).values()
    assert answer(graph, graph.trace(mean_row, added), x=ROWS) == [-1] * 3
    assert answer(loaded, loaded.trace(mean_row, loaded.outputs[0]), x=ROWS) == [-1] * 3


def test_an_added_graph_has_the_shapes_of_its_new_inputs():
    graph, other = opserve.Graph(), opserve.Graph()
    other.outputs = [other.add("relu", other.input("x", (2,), "float32"))]
    (added,) = graph.add_graph(other, {"x": graph.input("x", (4, 3), "float32")}).values()
    assert answer(graph, graph.trace(lambda x: x.sum(x.ndim - 1), added), x=ROWS) == [3] * 4


def test_a_declared_size_is_not_frozen():
    graph = opserve.Graph()
    assert answer(graph, graph.trace(mean_row, graph.input("x", (1, 3), "float32")), x=ROWS) == [1] * 3


def test_a_size_that_was_needed_as_a_number_is_enforced():
    graph = opserve.Graph()
    total = graph.trace(lambda x: sum(row for row in x), graph.input("x", (2, 3), "float32"))
    assert answer(graph, total, x=ROWS[:2]) == [2] * 3
    with pytest.raises(ShapeMismatch):
        answer(graph, total, x=ROWS)


def test_a_loop_over_a_named_size_is_refused():
    graph = opserve.Graph()
    with pytest.raises(PluginFailed, match="needs its sizes as numbers"):
        graph.trace(lambda x: sum(row for row in x), graph.input("x", ("N", 3), "float32"))


def test_names_that_are_broadcast_together_may_differ(tmp_path):
    inputs = {"x0": np.ones(1, "float32"), "x1": np.ones(4, "float32")}
    graph = opserve.Graph()
    values = graph.input("x0", ("N",), "float32"), graph.input("x1", ("M",), "float32")
    assert answer(graph, graph.trace(lambda x, y: mean_row(x + y), *values), **inputs) == 2
    path = tmp_path / "model.onnx"
    opserve.save(traced(lambda x, y: mean_row(x + y), 2), path, shapes={"x0": ("N",), "x1": ("M",)})
    assert runtimes(path, inputs) == [2]
