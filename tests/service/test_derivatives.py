"""grad, jvp, hvp, jacobian and hessian of every kind of operator and graph, served and in this process."""

import asyncio
import logging

import numpy as np
import pytest

import opserve
from opserve_client import AsyncClient
from tests.service.derivable import GRAPHS, OPERATORS, Subject, close, draw

STEP = 1e-6


def slopes(function, inputs, tangents):
    """Central differences of a list of arrays."""
    above, below = (
        {**inputs, **{x: inputs[x] + step * t for x, t in tangents.items()}} for step in (STEP, -STEP)
    )
    pairs = zip(function(above), function(below), strict=True)
    return [(a - b) / (2 * STEP) if a.dtype.kind in "fc" else None for a, b in pairs]


def check_derivatives(subject, inputs, wrt, has_second=True):
    outputs = subject.forward(inputs)
    weights = [draw(*y.shape, like=y) if y.dtype.kind in "fc" else None for y in outputs]
    tangents = {name: draw(*inputs[name].shape, like=inputs[name]) for name in wrt}
    want = slopes(subject.forward, inputs, tangents)

    values, pushed = subject.jvp(inputs, tangents)
    close(values, outputs)
    close(pushed, want)

    values, grads = subject.grad(inputs, wrt=wrt, out_grads=weights)
    close(values, outputs)
    assert [*grads] == wrt
    along = sum(np.vdot(w, dy).real for w, dy in zip(weights, want, strict=True) if w is not None)
    assert sum(np.vdot(grads[x], tangents[x]).real for x in wrt) == pytest.approx(along, rel=1e-5, abs=1e-7)

    def times_tangents(row):
        return sum(np.tensordot(row[x], tangents[x], tangents[x].ndim) for x in wrt) if row else None

    is_real = all(x.dtype.kind == "f" for x in tangents.values())
    if is_real:
        close([*map(times_tangents, subject.ask("jacobian", inputs, wrt=wrt).values())], want)
    if has_second:
        options = {"wrt": wrt, "out_grads": weights}
        want = slopes(lambda moved: [*subject.grad(moved, **options)[1].values()], inputs, tangents)
        close([*subject.hvp(inputs, tangents, **options).values()], want)
        if is_real:
            close([*map(times_tangents, subject.ask("hessian", inputs, **options).values())], want)


@pytest.mark.parametrize("case", OPERATORS)
def test_an_operators_derivatives_are_its_slopes(ops, case):
    name, kwargs, inputs, wrt, *mode = OPERATORS[case]
    check_derivatives(Subject(ops(name, **kwargs), [*inputs], seed=5, is_train=bool(mode)), inputs, wrt)


@pytest.mark.parametrize("case", GRAPHS)
def test_a_graphs_derivatives_are_its_slopes(models, case, tmp_path):
    build, wrt, *calls = GRAPHS[case]
    model = models(build(tmp_path))
    for inputs in calls:
        check_derivatives(Subject(model, None, seed=5, is_train=case == "training"), inputs, wrt)


def test_the_forms_of_the_results(ops):
    fit, rates, data = ops("misfit", steps=2), draw(3), draw(3)
    loss, (d_rates, d_data) = fit.grad(rates, data)
    assert (loss.shape, d_rates.shape, d_data.dtype) == ((), (3,), "float64")
    close(fit.grad(rates, data, wrt=["data"])[1], [None, d_data])
    close(fit.grad(rates, data, wrt="data", out_grads=[2])[1], [None, 2 * d_data])
    assert fit.grad(rates, data, wrt=[])[1] == (None, None)
    close(fit.hvp([rates, data], [None, [1, 2, 3]], wrt=["data"]), [None, np.array([2.0, 4, 6])])
    close(fit.hvp([rates, data], [None, None]), [np.zeros(3)] * 2)
    assert {a: [*row] for a, row in fit.hessian(rates, data, wrt=["rates"]).items()} == {"rates": ["rates"]}
    close([fit.hessian(draw(2, 3), draw(2, 3))["data"]["data"]], [2 * np.eye(6).reshape(2, 3, 2, 3)])
    value, grad = ops("square").grad(3)
    assert (value, grad, grad.dtype, ops("square").hvp([3], [5])) == (9, 6, "float32", 10)
    assert ops("positive_energy").hessian(np.zeros((0, 2)))["data"]["data"].shape == (0, 2, 0, 2)


def test_integers_and_text_have_no_derivatives(ops):
    table, rows = draw(4), np.array([1, 1, 3])
    (_, largest), (d_table, d_rows) = ops("picked_cubes").grad(table, rows)
    assert largest == table.argmax() and d_rows is None
    close([d_table], [3 * table**2 * [0, 2, 0, 1]])
    assert [*ops("picked_cubes").hessian(table, rows)] == ["table"]
    close(ops("weighted_length").grad(["a", "four"], np.ones(2))[1], [None, np.array([2.0, 8])])


def test_a_graph_takes_dicts_and_keywords_and_differentiates_by_parameters(models, tmp_path):
    graph = opserve.Graph()
    weight = graph.alloc_arg("weight", np.array([1.0, 2.0]))
    graph.outputs = [
        graph.trace(lambda x, w, n: np.sum((x * w) ** 2 * n), graph.input("x"), weight, graph.input("n"))
    ]
    model, inputs = models(graph), {"x": np.array([3.0, 4.0]), "n": np.array([1, 1])}
    loss, grads = model.grad(**inputs)
    assert loss == 73 and [*grads] == ["x"]
    close([model.grad(inputs, wrt=["weight"])[1]["weight"]], [np.array([18.0, 64])])
    close([model.hvp(inputs, {"weight": [1, 0], "x": None})["x"]], [np.array([12.0, 0])])
    close([model.hessian(wrt=["x", "weight"], **inputs)["x"]["weight"]], [np.diag([12.0, 32])])
    for use, problem in [
        (lambda: model.grad(inputs, wrt=["wieght"]), "did you mean 'weight'"),
        (lambda: model.hvp(inputs, [[1, 0]]), "dict of tangents"),
        (lambda: model.jvp([inputs["x"]], {}), "dict of inputs"),
        (lambda: model.hvp(inputs, {"y": [1, 0]}), "tangents: no input or parameter named 'y'"),
        (lambda: model.hessian(x=inputs["x"]), "missing input"),
    ]:
        with pytest.raises(opserve.InvalidInput, match=problem):
            use()


@pytest.mark.parametrize(
    ("use", "problem"),
    [
        (lambda op: op("square").grad(draw(3)), r"square: it needs out_grads.*\(3,\)"),
        (lambda op: op("square").hvp([draw(3)], [draw(3)]), "needs out_grads"),
        (lambda op: op("square").hessian(draw(0)), "needs out_grads"),
        (lambda op: op("square").grad(draw(3), out_grads=draw(3)), "list of out_grads"),
        (lambda op: op("square").grad(draw(3), out_grads=[draw(2)]), r"must have shape \(3,\)"),
        (lambda op: op("square").grad(draw(3), out_grads=[draw(2, 3)]), r"must have shape \(3,\)"),
        (lambda op: op("square").hessian(draw(3), out_grads=[draw(3, 3)]), r"must have shape \(3,\)"),
        (lambda op: op("square").grad(draw(3), out_grads=[np.ones(3, "f")]), "must be float64"),
        (lambda op: op("square").grad(draw(3), out_grads=[None]), "lacks the gradient"),
        (lambda op: op("square").grad(1, out_grads=[1, 1]), "takes 1 gradient"),
        (lambda op: op("misfit").grad(draw(3)), "'data' is missing"),
        (lambda op: op("misfit").hessian(1, 1, wrt=["rate"]), "did you mean 'rates'"),
        (lambda op: op("misfit").hvp([1, 1], [[1, 2], None]), "tangent of rates must have shape"),
        (lambda op: op("jitter", scalar=1).grad(1), "jitter: has no backward"),
        (lambda op: op("tally").hessian(1), "tally: has no backward"),
    ],
)
def test_refusals(ops, use, problem):
    with pytest.raises(opserve.InvalidInput, match=problem):
        use(ops)


def test_a_backward_that_cannot_be_traced_has_only_first_derivatives(ops, models):
    energy, x = ops("foreign_energy"), draw(3)
    check_derivatives(Subject(energy, ["data"]), {"data": x}, ["data"], has_second=False)
    graph = opserve.Graph()
    graph.outputs = [graph.add("foreign_energy", graph.add("sin", graph.input("x")), name="head")]
    model = models(graph)
    for use in (
        lambda: energy.hvp([x], [x]),
        lambda: energy.hessian(x),
        lambda: model.hvp({"x": x}, {"x": x}),
        lambda: model.hessian(x=x),
    ):
        with pytest.raises(
            opserve.InvalidInput, match=r"foreign_energy: a second derivative .* can't be traced"
        ):
            use()


def test_a_custom_op_of_mxnets(ops):
    scores, boxes = draw(4, 1).astype("f"), draw(4, 4).astype("f")
    best, weights = ops("best_boxes", count=2), [np.zeros((2, 5), "f"), np.float32([[1], [2]])]
    (_, top), (d_scores, d_boxes) = best.grad(scores, boxes, out_grads=weights)
    close([d_scores, d_boxes], best.vjp(scores, boxes)[1](*weights))
    close([best.jvp([scores, boxes], [scores, None])[1][1]], [top])
    close([np.tensordot(weights[1], best.jacobian(scores, boxes)["score"]["scores"])], [d_scores])
    data, label = draw(2, 3).astype("f"), np.float32([0, 2])
    y, (d_data, _) = ops("softmax_loss").grad(data, label, out_grads=[None])
    close([d_data], [y - np.eye(3, dtype="f")[[0, 2]]])


def test_a_penalty_in_backward_is_no_part_of_the_jacobian(ops):
    found = ops("IdentityAttachKLSparseReg").jacobian(np.full((1, 2), 0.3), np.full(2, 0.2))
    close([found["output"]["data"]], [np.eye(2).reshape(1, 2, 1, 2)])


def test_the_async_client_has_them_all(server):
    async def ask():
        graph = opserve.Graph()
        graph.outputs = [graph.add("square", graph.input("x"))]
        async with AsyncClient(server.url) as client:
            op, model = client.op("square"), await client.put_graph("awaited_square", graph)
            of_op = op.grad(3), op.hvp([3], [5]), op.hessian(3), op.jvp([3], [5]), op.map([1, 2])
            of_graph = model.grad(x=3), model.hvp({"x": 3}, {"x": 5}), model.hessian(x=3), model.map(x=[1, 2])
            found = await asyncio.gather(*of_op, *of_graph, (await model.vjp(x=3))[1](2))
            await client.delete_graph(model.name)
            return found

    want = [(9, 6), 10, {"data": {"data": 2}}, (9, 30), [1, 4]]
    want += [(9, {"x": 6}), {"x": 10}, {"x": {"x": 2}}, [1, 4], {"x": 12}]
    np.testing.assert_equal(asyncio.run(ask()), want)


@pytest.mark.parametrize(
    ("action", "fields", "path", "want"),
    [
        ("grad", {}, ["in_grads", 0], [27]),
        ("hvp", {"tangents": [2]}, ["hvp", 0], [36]),
        ("hessian", {"out_grads": [0.5]}, ["hessian", "data", "data"], [9]),
        ("jvp", {"tangents": [2], "second_tangents": [5]}, ["tangents", 0], [180]),
    ],
)
def test_in_json_and_as_openapi_describes_it(server, action, fields, path, want):
    document = server.http.get("/openapi.json").json()
    found = server.post(f"/v1/ops/_power_scalar/{action}", inputs=[3], scalar=3, **fields).json()
    operation = document["paths"][f"/v1/ops/{{op}}/{action}"]["post"]
    assert operation["operationId"] == f"{action}_op" and "an operator" in operation["summary"]
    assert f"/v1/graphs/{{name}}/{action}" in document["paths"]
    for part, message in (operation["requestBody"], fields), (operation["responses"]["200"], found):
        schema = part["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        assert message.keys() <= document["components"]["schemas"][schema]["properties"].keys()
    for key in path:
        found = found[key]
    assert found["data"] == pytest.approx(want)


def test_vjp_decides_once_that_forward_runs_alone(caplog):
    graph = opserve.Graph()
    graph.outputs = [graph.add("jitter", graph.input("x"), scalar=0, name="no_backward_here")]
    model = opserve.compile(graph)
    with caplog.at_level(logging.INFO, "opserve"):
        model.vjp(x=[1])
    assert "no_backward_here" in caplog.text
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("opserve.execution.runner.transformed", None)  # planning it again would fail
        y, backward = model.vjp(x=[1])
    with pytest.raises(opserve.InvalidInput, match="jitter has no backward"):
        backward(y)
