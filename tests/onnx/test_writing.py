"""Traced operators, formulas and plugins as ONNX, held to ONNX Runtime."""

import numpy as np
import onnx
import pytest

import opserve
from tests.onnx.models import runtimes
from tests.tracing.compare import assert_same, floats, named, numpys, through_onnx, traced

X = floats(5, 4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.exp(x[1:, ::-1] - x[:-1]) / len(x),
        lambda x: (x.T @ x, x.reshape(len(x), 2, -1).T.reshape(2 * len(x), 2), x, x),
        lambda x: np.stack([x[0] > 1, x[-1] < 1]).astype("int32") + np.ones((len(x) - 1, 1, 1), "int32"),
    ],
)
def test_a_traced_function_with_a_named_size(tmp_path, function):
    want = numpys(function, [X])
    for got in through_onnx(traced(function, 1, len(want)), named([X]), tmp_path, {5: "N"}):
        assert_same(got, want)


def test_a_size_is_read_off_its_own_tensor_though_another_has_its_name(tmp_path):
    graph, path = traced(lambda a, b: a.sum() + b / len(b), 2, 1), tmp_path / "model.onnx"
    inputs = named([X[0, :1], X[:, 0]])
    opserve.save(graph, path, shapes=dict.fromkeys(inputs, ("N",)))
    assert_same(runtimes(path, inputs), [X[0, 0] + X[:, 0] / 5])
    written = onnx.load(path).graph
    assert [x.type.tensor_type.shape.dim[0].dim_param for x in (*written.input, *written.output)] == ["N"] * 3
