"""No caller's result depends on who else is in its batch."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_service.store import Store
from tests.graphs import floats
from tests.onnx.models import written


@pytest.fixture
def read(tmp_path):
    return lambda text, **weights: opserve.load(written(tmp_path, f"g {text}", opset=17, **weights))


@pytest.fixture
def client(client):
    """It leaves the shared server's store as it was."""
    before = {entry.name for entry in client.list_graphs()}
    yield client
    for name in {entry.name for entry in client.list_graphs()} - before:
        client.delete_graph(name)


def at_once(function, *arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return [x.tolist() for x in pool.map(function, arguments)]


def warnings_about(server, name):
    return [event for event in server.events if event.get("name") == name and event["level"] == "warning"]


ROWS = "(float[N,16] x) => (float[N,16] y)"
QUANTIZED = "q, scale, zero = DynamicQuantizeLinear({})  y = DequantizeLinear(q, scale, zero)"
BELOW_TOP = ROWS + "{ top = ReduceMax(x)  y = Sub(x, top) }"
HONEST = ROWS + "{ y = Softmax(x) }"
MIXING = {
    "the largest": BELOW_TOP,
    "softmax down the rows": ROWS + "{ y = Softmax<axis=0>(x) }",
    "earlier rows only": ROWS + "<int64 axis = {0}> { y = CumSum(x, axis) }",
    "later rows only": ROWS + "<int64 axis = {0}> { y = CumSum<reverse=1>(x, axis) }",
    "dynamic quantization": ROWS + "{" + QUANTIZED.format("x") + "}",
    "the same with an offset": ROWS
    + "<float offset = {50}> { q, scale, zero = DynamicQuantizeLinear(x)"
    + "  back = DequantizeLinear(q, scale, zero)  y = Add(back, offset) }",
    "the same after a clamp": "(float[N,512] x) => (float[N,512] y) { t = Tanh(x)"
    + QUANTIZED.format("t")
    + "}",
    "only past a threshold": ROWS
    + "<float limit = {40}> { top = ReduceMax(x)  by = Max(top, limit)  y = Div(x, by) }",
    "only beside negatives": ROWS
    + "<float limit = {-40}> { low = ReduceMin(x)  by = Min(low, limit)  y = Div(x, by) }",
    "NaN for negatives": ROWS + "{ roots = Sqrt(x)  mean = ReduceMean(roots)  y = Sub(roots, mean) }",
    "pixels": "(uint8[N,4096] x) => (float[N,4096] y)"
    "{ f = Cast<to=1>(x)  top = ReduceMax(f)  y = Div(f, top) }",
    "only a neighbour's NaN": ROWS
    + "<float zero = {0}> { all = ReduceMean(x)  none = Mul(all, zero)  y = Add(x, none) }",
    "one row for all": "(float[N,16] x) => (float[1,16] y) { y = ReduceMean<axes=[0]>(x) }",
    "a column per row": "(float[N,16] x) => (float[N,N] y) { t = Transpose(x)  y = MatMul(x, t) }",
    "the second output": "(float[N,16] x) => (float[N,16] fine, int64[N,16] y)"
    "{ fine = Relu(x)  top = ReduceMax<axes=[0]>(x)  is = Equal(x, top)  y = Cast<to=7>(is) }",
}
HONESTS = {
    "softmax": HONEST,
    "logarithms": ROWS + "{ y = Log(x) }",
    "overflowing": ROWS + "{ e = Exp(x)  y = Sin(e) }",
    "one number": "(float[N,16] x) => (float[N,1] y) { h = MatMul(x, w)  y = ReduceSum<keepdims=1>(h, one) }",
    "a label": "(float[N,16] x) => (int64[N] y) { h = MatMul(x, w)  y = ArgMax<axis=1, keepdims=0>(h) }",
    "static quantization": ROWS
    + "<float step = {0.05}, int8 zero = {0}> { q = QuantizeLinear(x, step, zero)"
    + "  y = DequantizeLinear(q, step, zero) }",
    "a table": "(int64[N,L] x) => (float[N,L,16] y) { y = Gather(w, x) }",
    "half precision": "(float16[N,16] x) => (float16[N,16] y) { h = Cast<to=10>(w)  y = MatMul(x, h) }",
}


@pytest.mark.parametrize("how", MIXING)
def test_a_graph_that_mixes_rows_is_refused(client, read, how):
    with pytest.raises(opserve.InvalidGraph, match="the output 'y'"):
        client.put_graph("mixing", read(MIXING[how]), batch_size=2)
    assert "mixing" not in [entry.name for entry in client.list_graphs()]


@pytest.mark.parametrize("what", HONESTS)
def test_an_honest_graph_is_accepted(client, read, what):
    graph = read(HONESTS[what], w=floats(16, 16), one=np.int64([1]))
    assert client.put_graph("honest", graph, batch_size=32).info().batch_checked


def test_text_is_checked_too(client):
    def of_text(op):
        graph = opserve.Graph()
        graph.outputs = [graph.add(op, graph.input("text", ("N",), "string"), name="y")]
        return graph

    assert client.put_graph("text", of_text("type_names"), batch_size=2).info().batch_checked
    with pytest.raises(opserve.InvalidGraph, match="'y_output' has the shape"):
        client.put_graph("text", of_text("padded_codes"), batch_size=2, samples=[{"text": ["one"]}])


def test_samples_reach_what_random_inputs_cannot(server, client, read):
    text = ROWS + "<float key = {7}> { is = Equal(x, key)  top = ReduceMax(x)  y = Where(is, top, x) }"
    assert client.put_graph("rare", read(text), batch_size=4).info().batch_checked
    with pytest.raises(opserve.InvalidGraph, match="'y'"):
        client.put_graph("rare", read(text), batch_size=4, samples=[{"x": np.full((1, 16), 7, "float32")}])
    body = {"copy_of": "rare", "batch_size": 4, "samples": [{"x": [[7] * 16]}]}
    assert "'y'" in server.http.put("/v1/graphs/rare", json=body).json()["error"]["message"]
    with pytest.raises(opserve.InvalidInput, match=r"samples\[1\]"):
        client.put_graph("rare", read(HONEST), samples=[{"x": floats(1, 16)}, {"z": floats(1, 16)}])
    with pytest.raises(opserve.InvalidInput, match="a list of"):
        client.put_graph("rare", read(HONEST), samples={"x": floats(1, 16)})


def test_an_inherited_promise_that_is_false_is_a_conflict(client, read):
    first = client.put_graph("live", read(HONEST), batch_size=4)
    with pytest.raises(opserve.Conflict, match=r"inherit batch_size=4.*'y'.*send batch_size=1"):
        client.put_graph("live", read(BELOW_TOP), batch_wait=0.1)
    with pytest.raises(opserve.DigestMismatch):
        client.put_graph("live", read(BELOW_TOP), replace=False)
    assert first.info().digest == first.digest
    unbatched = client.put_graph("live", read(BELOW_TOP), batch_size=1)
    with pytest.raises(opserve.InvalidGraph, match="'y'"):
        client.put_graph("live", unbatched, batch_size=4)


def test_an_inherited_promise_that_cannot_be_checked_is_a_conflict(server, client, read):
    graph = opserve.Graph()
    graph.outputs = [graph.add("relu", graph.input("x"))]
    client.put_graph("shapeless", read(HONEST), batch_size=4)
    with pytest.raises(opserve.Conflict, match=r"can't be checked.*send samples"):
        client.put_graph("shapeless", graph)
    checked = client.put_graph("shapeless", graph, samples=[{"x": floats(2, 3)}])
    assert checked.info().batch_checked and client.put_graph("backup", checked).info().batch_checked
    promised = client.put_graph("shapeless", graph, batch_size=4)
    assert not promised.info().batch_checked and warnings_about(server, "shapeless")
    assert client.put_graph("backup", promised).info().batch_size == 4


def test_a_graph_that_an_earlier_release_stored_runs_unbatched_if_it_mixes(start, read, tmp_path):
    graphs = Store(str(tmp_path / "store")).graphs
    for name, text in {"mixing": BELOW_TOP, "honest": HONEST}.items():
        graphs.put(name, read(text), batch_size=2, batch_wait=1)
    server = start("--workers", 1, plugins=[])
    mixing, honest = map(server.client().graph, ["mixing", "honest"])
    rows = np.ones((1, 16), "float32")
    mixing(x=rows)
    (warning,) = warnings_about(server, "mixing")
    assert "unbatched" in warning["event"] and "'y'" in warning["reason"]
    assert at_once(lambda x: mixing(x=x), rows, 9 * rows) == [(0 * rows).tolist()] * 2
    assert server.metric("batch_size_count") == 0
    honest(x=rows)
    at_once(lambda x: honest(x=x), rows, 9 * rows)
    assert (server.metric("batch_size_sum"), server.metric("batch_size_count")) == (3, 2)
    assert not warnings_about(server, "honest")


def test_an_operator_that_mixes_rows_runs_unbatched(server, client):
    """Equal calls, such as a warm-up's, hide that it does, and don't use up its audits."""
    across, down = client.op("less_the_largest", axis=1), client.op("less_the_largest", axis=0)
    down([[1, 2]])
    for _ in range(5):
        assert at_once(down, [[1, 2]], [[1, 2]]) == [[[0, 0]]] * 2
    assert not warnings_about(server, "less_the_largest")
    for _ in range(5):
        assert at_once(down, [[1, 2]], [[71234, 0]]) == [[[0, 0]]] * 2
    (warning,) = warnings_about(server, "less_the_largest")
    assert "71234" not in json.dumps(warning)
    before = server.metric("batch_size_count")
    assert at_once(across, [[1, 2]], [[7, 0]]) == [[[-1, 0]], [[0, -7]]]
    assert server.metric("batch_size_count") - before == 1


def test_an_inner_output_that_mixes_rows_is_not_joined(client, read):
    text = ROWS + "{ top = ReduceMax(x)  below = Sub(x, top)  shape = Shape(below)  y = Expand(x, shape) }"
    model, rows = (
        client.put_graph("inner", read(text), batch_size=2, batch_wait=1),
        np.ones((1, 16), "float32"),
    )
    model(x=rows)
    found = at_once(lambda x: model.run({"x": x}, outputs=["below"])["below"], rows, 9 * rows)
    assert found == [(0 * rows).tolist()] * 2
