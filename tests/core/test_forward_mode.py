"""Forward mode and Jacobians, which follow from backward, and gradients by finite differences."""

import asyncio
import re
import subprocess
import sys

import numpy as np
import pytest

import opserve
from opserve.base.bare import as_inputs
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.expr.functions import FUNCTIONS, operand_count
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.wire.modes import Blocking
from opserve_client import AsyncClient
from tests.graphs import network
from tests.servers import ROOT
from tests.tracing.compare import floats
from tests.transforms.laws import Laws

X, W = floats(2, 3, dtype="float64"), floats(4, 3, dtype="float64")
close = np.testing.assert_allclose


def at(name, *inputs, is_train=False, **kwargs):
    call = Call(registry.find(name), kwargs, is_train=is_train, input_count=len(inputs))
    return Laws(call, as_inputs(inputs))


def whole_jacobian(laws):
    return laws.at().jacobian(None)[1]


def jvp(laws, *tangents):
    return laws.at().jvp(tangents)[1][0]


def assert_forward_mode(laws):
    laws.jvp_is_the_transpose_of_vjp()


def plugin(function, **options):
    return opserve.op(name=f"forward_mode_{function.__name__}", **options)(function)


def test_jvp_and_jacobian_on_a_server(client):
    dense, y = client.op("soft_dense", units=4), np.tanh(X @ W.T)
    output, tangent = dense.jvp([X, W], [X, None])
    close([output, tangent], [y, (1 - y**2) * (X @ W.T)], 1e-12)
    close(dense.jvp([X, W], [X.tolist(), W])[1], 2 * tangent, 1e-12)
    assert not dense.jvp([X, W], [])[1].any()
    jacobian = dense.jacobian(X, W)["output"]
    close(jacobian["data"], np.einsum("nu,nm,uk->numk", 1 - y**2, np.eye(2), W), 1e-12)
    close(jacobian["weight"], np.einsum("nu,uv,nk->nuvk", 1 - y**2, np.eye(4), X), 1e-12)
    close(dense.jacobian(X, W, wrt=["data"])["output"].pop("data"), jacobian["data"], 1e-12)  # by columns
    assert list(dense.jacobian(X, W, wrt=["data"])["output"]) == ["data"]


@pytest.mark.parametrize("dtype", ["float16", "complex64", "complex128"])
def test_bare_tangents_and_gradients_take_the_dtype_of_their_tensor(client, dtype):
    negative, x = client.op("np::negative"), np.ones(2, dtype)
    for found in negative.jvp([x], [[1, 2]])[1], negative.vjp(x)[1]([1, 2]):
        assert found.dtype == dtype and found.tolist() == [-1, -2]


def test_several_outputs_integers_and_the_asynchronous_client(server):
    async def use():
        async with AsyncClient(server.url) as client:
            top = client.op("topk", k=1, ret_typ="both", dtype="int32")
            return await top.jvp([[1, 5, 2]], [[10, 20, 30]]), await top.jacobian([1, 5, 2])

    (outputs, tangents), jacobian = asyncio.run(use())
    assert outputs == ([5], [1]) and tangents == ([20], None)
    assert [{name: x.tolist() for name, x in row.items()} for row in jacobian.values()] == [
        {"data": [[0, 1, 0]]},
        {},
    ]


def test_the_routes_in_json(server):
    reply = server.post("/v1/ops/square/jvp", inputs=[[1, 2]], tangents=[[1, 10]]).json()
    assert [reply[key][0]["data"] for key in ("outputs", "tangents")] == [[1, 4], [2, 40]]
    reply = server.post("/v1/ops/square/jacobian", inputs=[[1, 2]]).json()
    assert reply["jacobian"] == {
        "output": {"data": {"dtype": "float32", "shape": [2, 2], "data": [2, 0, 0, 4]}}
    }


@pytest.mark.parametrize(
    ("use", "error", "problem"),
    [
        (lambda op: op("square").jvp([X], [W]), opserve.ShapeMismatch, "tangent of data must have shape"),
        (lambda op: op("square").jvp([X], [X.astype("f")]), opserve.InvalidInput, "must be float64"),
        (lambda op: op("square").jvp([X], [X, X]), opserve.InvalidInput, "takes 1 tangent"),
        (lambda op: op("square").jvp([X], [{"data": X}]), opserve.InvalidInput, "got dict"),
        (lambda op: op("square").jvp(X, X), opserve.InvalidInput, "list of inputs"),
        (lambda op: op("square").jacobian(X, wrt=["date"]), opserve.InvalidInput, "did you mean 'data'"),
        (lambda op: op("tally").jvp([X], [X]), opserve.InvalidInput, "has no backward"),
        (lambda op: op("tally").jacobian(X), opserve.InvalidInput, "has no backward"),
        (lambda op: op("square").jacobian(np.ones(100_000)), opserve.TooLarge, "the reply would have"),
    ],
)
def test_refusals(client, use, error, problem):
    with pytest.raises(error, match=problem):
        use(client.op)


def test_a_stored_graph_with_draws_states_and_sizes_that_depend_on_values(client):
    graph = network()
    hidden = graph.add("Dropout", graph.find(["relu_output"])[0])
    kept = graph.trace(lambda x: (x * x).sum(axis=(2, 3)), hidden)
    graph.outputs = [graph.add("jitter_positive", kept), graph.add("argmax", kept, axis=1), *graph.outputs]
    model, inputs = client.put_graph("forward_mode", graph), {"data": floats(2, 3, 6, 6)}
    tangents = {"data": floats(2, 3, 6, 6, seed=1), "filters": floats(*graph.args["filters"].shape)}
    outcome = Blocking.finish(model.execute(inputs, None, "jvp", tangents=tangents, is_train=True, seed=4))
    options = {"wrt": list(tangents), "outputs": outcome.output_names[:1], "is_train": True, "seed": 4}
    y, backward = model.vjp(inputs, **options)
    pulled = sum(np.vdot(grad, tangents[name]) for name, grad in backward(y).items())
    close(np.vdot(y, outcome.tangents[0]), pulled, 1e-4)
    assert pulled and not outcome.tangents[1].any() and outcome.tangents[2].any()
    close(outcome.tangents[2].sum(axis=1), 0, atol=1e-3)  # of a softmax, whose label wasn't sent
    specs = Blocking.finish(model.output_specs({"data": Spec((7, 3, 6, 6), "float32")}))
    assert specs == [((None,), "float64"), ((7,), "float32"), ((7, 5), "float32")]
    with pytest.raises(opserve.InvalidInput, match="did you mean 'data'"):
        model.jvp(inputs, {"date": X})


def test_a_curve_is_fitted(server):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/fit_curve.py", server.url], text=True)
    assert printed == "amplitude 2.00, decay 0.40, frequency 3.00, phase 0.50\n"


def test_a_model_is_calibrated(server, tmp_path):
    command = [sys.executable, ROOT / "examples/calibrate.py", server.url]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path)
    found = re.findall(r"([\d.]+) ± ([\d.]+)", printed)
    for (value, error), true in zip(np.array(found, float), (0.35, 0.15, 5), strict=True):
        assert abs(value - true) < 3 * error < true
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name.isidentifier() and name != "neg"])
def test_a_formula_is_exact(function):
    operands = ", ".join(["arg0 / 2", "arg1", "2"][: operand_count(function)])
    assert_forward_mode(at("_formula", X, X[0], formula=f"{function}({operands}) * arg1 ** arg0"))


@pytest.mark.parametrize(
    ("name", "shapes", "kwargs"),
    [
        ("Convolution", [(2, 2, 5, 5), (3, 2, 3, 3), (3,)], {"kernel": (3, 3), "num_filter": 3}),
        ("Pooling", [(1, 2, 4, 4)], {"kernel": (2, 2), "stride": (2, 2)}),
        ("Dropout", [(50,)], {"is_train": True}),
        ("BatchNorm", [(4, 2), (2,), (2,), (2,), (2,)], {"is_train": True, "fix_gamma": False}),
        ("soft_dense", [(2, 3), (4, 3)], {"units": 4}),
        ("center", [(2, 3), (3,)], {"is_train": True}),
    ],
)
def test_layers_and_plugins_need_no_backward_per_element(name, shapes, kwargs):
    assert_forward_mode(at(name, *(floats(*shape, dtype="float64") for shape in shapes), **kwargs))


def test_a_backward_that_cannot_be_traced_and_reuses_its_memory():
    kept = np.empty(3)

    def cubed(data):
        return np.power(data, 3, out=kept)

    operator = plugin(cubed, shape="(n)->(n)")
    operator.register_backward(lambda grad, data: np.multiply(np.asarray(grad), 3 * data**2, out=kept))
    point = at(operator.name, X[0])
    close(jvp(point, X[1]), 3 * X[0] ** 2 * X[1])
    close(whole_jacobian(point)["output"]["data"], np.diag(3 * X[0] ** 2))
    close(point.outputs[0], X[0] ** 3)


def test_a_trace_with_draws_masks_and_another_operator():
    def mixed(data, weight, *, rng: opserve.Random):
        dense = opserve.get_op("soft_dense")(data * rng.random(data.shape), weight, units=4)
        return np.log(dense[dense > 0.9]) * rng.random(())

    assert_forward_mode(at(plugin(mixed, trace=True).name, X, W))


def test_a_registered_backward_wins_over_the_trace():
    def reversing(data):
        return data * 1

    operator = plugin(reversing, trace=True)
    operator.register_backward(lambda grad: -grad)
    close(jvp(at(operator.name, X), X), -X)


@pytest.mark.parametrize(
    ("head", "kwargs", "prediction"),
    [
        ("SoftmaxOutput", {}, "softmax"),
        ("SoftmaxOutput", {"out_grad": True}, "softmax"),
        ("LogisticRegressionOutput", {}, "sigmoid"),
        ("MAERegressionOutput", {}, "identity"),
        ("SVMOutput", {}, "identity"),
        ("make_loss", {}, "identity"),
    ],
)
def test_a_loss_head_has_the_exact_slopes_of_its_prediction(head, kwargs, prediction):
    point, plain = at(head, X, **kwargs), at(prediction, X)
    close(jvp(point, X), jvp(plain, X), 1e-13)
    close(*(whole_jacobian(x).popitem()[1]["data"] for x in (point, plain)), 1e-13)


def test_a_blocked_gradient_has_no_slopes():
    assert not whole_jacobian(at("BlockGrad", X))["output"]["data"].any()


def test_a_plugin_that_is_a_loss_head_is_marked_as_approximate(client):
    head = client.op("squared_head")
    close(head.jvp([X], [X])[1], 2 * X**2, 1e-7)
    assert head.describe().approximate_gradient
    assert not client.op("SoftmaxOutput").describe().approximate_gradient


def test_complex_vectors_have_tangents_only_where_their_phases_cancel():
    def vectors(data):
        return np.linalg.eigh(data + 1j * data.T).eigenvectors.real

    def magnitudes(data):
        return abs(np.linalg.eigh(data + 1j * data.T).eigenvectors)

    square, turning = W[:3], plugin(vectors, trace=True).name
    graph = opserve.Graph()
    graph.outputs = [graph.add(turning, graph.input("data"))]
    named = {"data": square}
    for refused in (
        lambda: jvp(at(turning, square), square),
        lambda: jvp(at("np::svd", square + 1j * square.T), square + 0j),
        lambda: whole_jacobian(at("np::eigh", square + 1j * square.T)),
        lambda: opserve.compile(graph).jvp(named, named),
    ):
        with pytest.raises(opserve.InvalidInput, match="arbitrary phases"):
            refused()
    assert_forward_mode(at(plugin(magnitudes, trace=True).name, square))


def test_a_complex_jacobian():
    z = X[0] + 1j * X[1]
    close(whole_jacobian(at("np::exp", z))["output"].popitem()[1], np.diag(np.exp(z)))


def test_forward_mode_keeps_few_values_and_jacobians_are_limited(monkeypatch):
    field = floats(100_000, dtype="float64")
    point = at("smooth", field, steps=30)
    monkeypatch.setattr(limits, "memory", 20 * field.nbytes)
    close(jvp(point, field), point.outputs[0])
    with pytest.raises(opserve.TooLarge, match="for its Jacobian"):
        whole_jacobian(point)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-8), ("float32", 1e-3)])
def test_the_step_suits_the_dtype_and_the_size_of_each_value(dtype, tolerance):
    def scales(data):
        return np.log(data), 1 + data

    operator = plugin(scales, outputs=["logarithm", "shifted"], gradient="finite_differences")
    x = np.array([1e-9, 1e-3, 1, 1e6], dtype)
    point = at(operator.name, x)
    jacobian = whole_jacobian(point)
    close(jacobian["logarithm"]["data"], np.diag(1 / x), tolerance)
    close(jacobian["shifted"]["data"], np.eye(4), tolerance)
    close(jvp(point, x), np.ones(4), tolerance)
    close(point.call.backward([x, 0 * x], [x])[0], np.ones(4), tolerance)


def test_finite_differences_repeat_the_draws_and_stay_in_the_domain():
    def noisy(data, *, rng: opserve.Random):
        if (data < 0).any():
            raise opserve.InvalidInput("data must not be negative")
        return (1 + data) * rng.random(data.shape)

    point = at(plugin(noisy, gradient="finite_differences").name, np.zeros(3))
    close(whole_jacobian(point)["output"]["data"], np.diag(point.outputs[0]), 1e-8)


def test_finite_differences_on_a_server_and_in_a_graph(client):
    pendulum, state, angle = client.op("pendulum", seconds=1), np.zeros(2), 9.81**0.5
    assert pendulum.describe().approximate_gradient and pendulum.info().approximate_gradient
    assert not client.op("smooth").describe().approximate_gradient
    exact = np.array([[np.cos(angle), np.sin(angle) / angle], [-angle * np.sin(angle), np.cos(angle)]])
    close(pendulum.jacobian(state)["output"]["state"], exact, atol=1e-5)
    close(pendulum.vjp(state)[1]([1, 0]), exact[0], atol=1e-5)
    graph = opserve.Graph()
    graph.outputs = [graph.add("pendulum", graph.input("state"), seconds=1)]
    close(opserve.compile(graph).vjp(state=state)[1]([0, 1])["state"], exact[1], atol=1e-5)


@pytest.mark.parametrize(
    "options", [{"gradient": "exact"}, {"gradient": "finite_differences", "trace": True}, {"timeout": 0}]
)
def test_wrong_options(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        opserve.op(name="never", **options)(lambda data: data)
