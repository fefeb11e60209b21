"""What a function decides about a named size holds in a trace for all sizes, and in an exported file."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import opserve
from opserve.base.errors import InvalidGraph, ShapeMismatch
from tests.tracing.compare import floats, traced

ASKING = [
    lambda x: x * len(set(x.shape)),
    lambda x: x * {2: 5.0}.get(len(x), 1.0),
    lambda x: x * (1 + (x.shape in {(2, 3)})),
    lambda x: x * (1 + (len(x) in range(3))),
    lambda x: x * Counter(x.shape)[2],
    lambda x: x * (len(x) == (x[:, 0] > 0).sum()),
]


def exported(function, folder):
    opserve.save(traced(function), path := folder / "model.onnx", shapes={"x0": ("N", 3)})
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x0": x})[0]


@pytest.mark.parametrize("function", ASKING)
def test_a_question_that_a_name_cannot_answer_is_refused(function, tmp_path):
    graph, x = opserve.Graph(), floats(2, 3)
    with pytest.raises(opserve.OpserveError, match="needs its sizes as numbers"):
        graph.trace(function, graph.input("x", ("N", 3), "float32"))
    with pytest.raises(InvalidGraph, match="give `shapes` as numbers"):
        exported(function, tmp_path)
    np.testing.assert_array_equal(opserve.compile(traced(function))(x0=x), function(x))


def test_a_graph_with_stated_sizes_is_held_to_them():
    graph = opserve.Graph()
    graph.outputs = [graph.trace(ASKING[1], graph.input("x", (2, 3), "float32"))]
    assert opserve.compile(graph)(x=np.ones((2, 3), "float32")).max() == 5
    with pytest.raises(ShapeMismatch):
        opserve.compile(graph)(x=np.ones((4, 3), "float32"))


@pytest.mark.parametrize(
    ("function", "apart", "constraint"),
    [
        (lambda x: np.full(3, -1, "float32") if len(x) == 0 else x.sum(0), 0, "N >= 1"),
        (lambda x: x[:, :1].squeeze(), 1, "N != 1"),
        (lambda x: np.cov(x).astype("float32"), 1, "N != 1"),
        (lambda x: np.resize(x[:, :2], 4)[:0].sum() + x.sum(0), 0, "N >= 1"),
    ],
)
def test_an_exported_file_fails_at_the_size_that_it_was_not_traced_for(function, apart, constraint, tmp_path):
    model, run = opserve.compile(traced(function)), exported(function, tmp_path)
    assert constraint in model.infer_shape({"x0": ("N", 3)}).constraints
    np.testing.assert_allclose(run(floats(4, 3)), function(floats(4, 3)), rtol=1e-4)
    np.testing.assert_allclose(model(x0=floats(apart, 3)), function(floats(apart, 3)), rtol=1e-4, strict=True)
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run(floats(apart, 3))


def test_an_exported_file_fails_where_numpy_raises(tmp_path):
    run = exported(lambda x: np.average(x, 1, x[0]), tmp_path)
    assert run(np.ones((2, 3), "float32")).tolist() == [1, 1]
    with pytest.raises(InvalidArgument, match="out of data bounds"):
        run(np.zeros((2, 3), "float32"))
