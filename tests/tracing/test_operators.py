"""A traced function as an operator: alone, on a server, in graphs, and when it can't be traced."""

import numpy as np
import pytest

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.graph.runner import run_graph
from opserve.testing import check_op
from tests.graphs import network, scaled
from tests.service.test_limits import together
from tests.tracing.compare import assert_same, check, floats, traced

X = floats(5, 4)


def test_inputs_that_do_not_fit_are_the_callers_fault():
    with pytest.raises(opserve.ShapeMismatch, match="inner sizes"):
        opserve.compile(traced(lambda x: x @ x))(x0=X)
    with pytest.raises(opserve.InvalidInput, match="index 5 is out of bounds"):
        opserve.compile(traced(lambda x, rows: x[rows], 2))(x0=X, x1=np.array([5]))


def test_on_every_route(client):
    smooth = client.op("smooth", steps=1)
    assert str(smooth.infer_shape(("N", 3)).outputs) == "[(N, 3)]"
    assert smooth.describe().backward_dependency.inputs == ["field"]
    y, backward = smooth.vjp(np.float64([0, 10, 0]))
    assert y.tolist() == [0, 8, 0] and backward([0, 1, 0]).tolist() == [0.1, 0.8, 0.1]
    graph = opserve.Graph()
    graph.outputs = [graph.add("smooth", graph.add("exp", graph.input("x")), steps=1)]
    stored = client.put_graph("smoothed", graph)
    assert [node.op for node in stored.download().nodes] == ["null", "exp", "Custom"]
    assert stored(x=[0, 0, 0]).tolist() == [1, 1, 1]


def test_it_may_call_other_operators():
    dense, center = opserve.get_op("soft_dense"), opserve.get_op("center")
    check(lambda x, w: opserve.get_op("smooth")(dense(x * 2, w, units=3), steps=2).sum(0), X, floats(3, 4))
    check(lambda x: opserve.get_op("softmax")(center(x, x[0] * 0)) ** 2, X)


def test_a_registered_rule_and_backward_win():
    @opserve.op(trace=True, shape="(n,2)->(n,2)", dtypes="float64")
    def straight_through(x):
        return np.rint(x)

    straight_through.register_backward(lambda grad: 3 * grad)
    graph = traced(lambda x: straight_through(x) * 2)
    y, backward = opserve.compile(graph).vjp(x0=[[0.4, 0.6]])
    assert y.tolist() == [[0, 2]] and y.dtype == "float64" and backward([[1, 1]])["x0"].tolist() == [[6, 6]]
    with pytest.raises(opserve.ShapeMismatch, match=r"must have shape \(5, 2\)"):
        straight_through(X)


def test_draws_are_recorded_and_backward_sees_the_same():
    @opserve.op(trace=True)
    def noisy(x, *, rng: opserve.Random):
        return x * rng.normal(1, 2, x.shape) + rng.uniform(size=x.shape) * rng.integers(3, 5, x.shape)

    check_op(noisy, X)
    graph = opserve.Graph()
    graph.outputs = [graph.add("noisy", graph.input("x"))]
    model = opserve.compile(graph)
    zero, one = (model.run({"x": np.full(20_000, value)}, seed=1)["noisy0_output"] for value in (0.0, 1.0))
    assert [zero.mean(), (one - zero).mean(), (one - zero).std()] == pytest.approx([1.75, 1, 2], abs=0.05)
    assert not np.array_equal(model(x=X), model(x=X))


def test_state_and_mode():
    @opserve.op(trace=True)
    def running(x, mean: opserve.Aux, *, is_train):
        if is_train:
            mean += 0.5 * (x.mean(0) - mean)
        return x - mean

    graph = opserve.Graph()
    graph.outputs = [graph.add("running", graph.input("x"), graph.alloc_aux("mean", [0]))]
    model = opserve.compile(graph)
    assert model.run({"x": [[2], [6]]}, is_train=True).aux["mean"] == [2] and model(x=[[2]]) == [[2]]


def test_a_constant_is_stored_once_and_as_it_was_when_used():
    table = floats(4)

    def function(x):
        own = table.copy()
        y = x * table + own
        own[:] = 0
        return y * table + own

    check(function, X)
    graph = opserve.Graph()
    graph.outputs = [graph.trace(function, graph.trace(function, graph.input("x")))]
    assert len(graph.args) == 2


@pytest.mark.parametrize("declared", [(None, None), (("N", 4), "float32"), ((None, None), "float32")])
def test_graph_trace_gives_nodes_that_are_stored_and_fit_any_size(declared):
    def function(x, *, by):
        y = by / (1 + np.exp(-x.sum(-1, keepdims=True) * x))
        return y if declared[0] is None else (y.T.reshape(-1, x.shape[0]) / len(x))[:, : x.shape[0] // 2]

    graph = opserve.Graph()
    graph.outputs = [graph.trace(function, graph.input("x", *declared), by=2)]
    model = opserve.compile(read_model(write_symbol(graph), args=graph.args))
    for x in X, floats(8, 4):
        assert_same([model(x=x)], [function(x, by=2)])


def test_graph_trace_says_when_it_needs_a_shape():
    graph = opserve.Graph()
    with pytest.raises(opserve.PluginFailed, match="give `shapes`"):
        graph.trace(lambda x: x[0], graph.input("x"))


def test_add_graph_brings_its_parameters_under_names_of_their_own():
    graph = scaled(2)
    graph.outputs = [*graph.add_graph(scaled(3), {"data": graph.outputs[0]}).values()]
    graph.outputs += graph.add_graph(network()).values()
    image = floats(1, 3, 6, 6)
    assert_same(run_graph(graph, {"data": image}), [6 * image, *run_graph(network(), {"data": image})])


def test_a_graph_as_a_kwarg_is_stored_inferred_and_differentiated(client):
    body, graph = opserve.Graph(), opserve.Graph()
    body.outputs = [
        body.add("soft_dense", body.add("square", body.input("a")), body.input("b"), units=1, limit=1e4)
    ]
    graph.outputs = [graph.add("_CachedOp", graph.input("x"), graph.alloc_arg("w", [[3]]), body=body)]
    model = client.put_graph("nested", graph)
    y, backward = model.vjp(x=[[2]])
    assert [y.item(), backward([[1]])["x"].item()] == pytest.approx([12, 12], rel=1e-4)
    assert str(model.infer_shape({"x": ("N", 1)}).outputs) == "[(N, 1)]"
    assert model.info().symbol["nodes"][-1]["subgraphs"][0]["heads"] == [[3, 0, 0]]


def test_kernels_go_on_after_a_size_that_depends_on_values():
    graph = opserve.Graph()
    rows = graph.add("repeated", graph.add("abs", graph.input("x")))
    graph.outputs = [graph.add("softmax", graph.add("exp", rows), name="last")]
    model = opserve.compile(graph)
    for count in 1, 3, 1:
        results = model.run({"x": [[count, 1]]}, profile=True)
        assert results["last_output"].shape == (count, 2)
        assert ("last", "kernel") in {(row["node"], row["kind"]) for row in results.profile}


def test_gradients_pass_a_size_that_depends_on_values():
    graph = traced(lambda x: x[x > 1])
    graph.outputs = [graph.add("sum", graph.add("square", graph.outputs[0]))]
    model = opserve.compile(graph)
    for x in X, X * 2:
        assert_same([model.vjp(x0=x)[1]([1])["x0"]], [2 * x * (x > 1)])


SERVED = """
import numpy as np
import opserve

@opserve.op(trace=True, batch_size=4, batch_wait=1)
def unit_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)

@opserve.op(trace=True)
def endless(x):
    while True:
        x.shape
"""


def test_a_server_batches_it_and_stops_its_tracing(start, tmp_path):
    (tmp_path / "served.py").write_text(SERVED)
    server = start("--workers", 1, "--timeout", 2, plugins=["--plugin", tmp_path / "served.py"])
    unit_rows = server.client().op("unit_rows")
    unit_rows(X)
    rows = together(*[(unit_rows, row[None]) for row in X[:4]])
    assert_same([np.concatenate(rows)], [X[:4] / np.linalg.norm(X[:4], axis=1, keepdims=True)])
    assert server.metric("batch_size_count") == 2
    assert server.post("/v1/ops/endless/forward", inputs=[[1]]).status_code == 504
