"""The pass `quantize`, and the precision that a stored graph keeps."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.base.errors import InvalidGraph, InvalidInput
from opserve.kernels.cpu.formats import HAS_BFLOAT16
from tests.graphs import floats, network
from tests.onnx.models import runtimes, saved, written
from tests.onnx.test_low_precision import normal

TEXT = """g (float[N, 4, H, W] x, int64[N] ids) => (float[N, 10] y) {
    [first] first = Conv<pads = [1, 1, 1, 1]>(x, wide)
    positive = Relu(first)
    [second] second = Conv<group = 2>(positive, point)
    total = Add(second, positive)
    pooled = ReduceMean<axes = [2, 3], keepdims = 0>(total)
    words = Gather(table, ids)
    joined = Add(pooled, words)
    hidden = MatMul(joined, dense)
    [y] y = Gemm<transB = 1>(hidden, last, bias)
}"""
SHAPES = {"wide": (32, 4, 3, 3), "point": (32, 16, 1, 1), "dense": (32, 41), "last": (10, 41), "bias": (10,)}


def call(rows, side):
    return {"x": normal(rows, 4, side, 6), "ids": np.arange(rows)}


@pytest.fixture
def graph(tmp_path):
    weights = {name: normal(*shape) / 6 for name, shape in SHAPES.items()}
    return opserve.load(written(tmp_path, TEXT, 11, table=normal(200, 32), **weights))


@pytest.mark.parametrize(
    ("options", "tolerance", "share", "left"),
    [
        ({}, 0.03, 0.35, []),
        ({"samples": [call(40, 9)]}, 0.03, 0.35, []),
        ({"to": "int4", "block_size": 16}, 0.2, 0.45, ["first", "second"]),
        ({"exclude": ["y"]}, 0.03, 0.4, ["y"]),
    ],
)
def test_the_result_is_small_and_standard_and_near(graph, tmp_path, options, tolerance, share, left):
    small = opserve.apply_pass("quantize", graph, **options)
    report, path, inputs = small.report, saved(small, tmp_path), call(3, 5)
    assert 0 < report["verify"]["max_difference"] < tolerance * report["verify"]["max_magnitude"]
    assert report["after"]["parameter_bytes"] < share * report["before"]["parameter_bytes"]
    assert [x["node"] for x in report["skipped"]] == left
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    want = opserve.compile(graph)(**inputs)
    for got in opserve.compile(small)(**inputs), *runtimes(path, inputs):
        np.testing.assert_allclose(got, want, atol=tolerance * abs(want).max())


def test_an_mxnet_model_and_its_gradient():
    graph, data = network(), floats(4, 3, 6, 6)
    small = opserve.apply_pass("quantize", graph, samples=[{"data": data}], verify=0.1)
    assert small.report["after"]["ops"]["onnx::QuantizeLinear"] > 0
    grads = []
    for model in graph, small:
        result, backward = opserve.compile(model).vjp(data=data, softmax_label=np.zeros(4), wrt=["data"])
        grads.append(backward(floats(*result.shape))["data"].ravel())
    assert np.corrcoef(grads)[0, 1] > 0.9


def test_rows_that_are_scaled_at_run_time_stay_apart(tmp_path):
    path = written(tmp_path, "g (float[N, 32] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=normal(32, 8))
    model, x = opserve.compile(opserve.apply_pass("quantize", opserve.load(path))), normal(1, 32)
    joined = model(x=np.concatenate([x, 1e4 * x, 0 * x]))
    np.testing.assert_array_equal(joined[::2], [model(x=x)[0], np.zeros(8)])


def test_refusals(graph):
    with pytest.raises(InvalidGraph, match="past the tolerance"):
        opserve.apply_pass("quantize", graph, to="int4", verify=1e-4)
    for options in (
        {"to": "int2"},
        {"block_size": 24},
        {"exclude": ["nothing"]},
        {"samples": [{"x": normal(2)}]},
    ):
        with pytest.raises(InvalidInput, match=next(iter(options))):
            opserve.apply_pass("quantize", graph, **options)


def test_on_a_server(client, graph):
    def asked(model):
        return model.info().precision_asked or model.info().precision

    inputs, model = call(3, 5), client.put_graph("low", graph, precision="bfloat16")
    assert model.info().precision == ("bfloat16" if HAS_BFLOAT16 else "float32")
    np.testing.assert_array_equal(model(**inputs), opserve.compile(graph, precision="bfloat16")(**inputs))
    small = model.apply_passes(("quantize", {"to": "int8"}), save_as="low.small", samples=[inputs])
    assert small.reports[0]["verify"]["runs"] == 1
    assert asked(small) == asked(client.put_graph("low", graph)) == "bfloat16"
    plain = client.put_graph("low", graph, precision="float32")
    np.testing.assert_array_equal(plain(**inputs), opserve.compile(graph)(**inputs))
    for name in "low", "low.small":
        client.delete_graph(name)
