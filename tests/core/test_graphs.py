import numpy as np
import pytest

import opserve
from opserve.expr.algebra import as_expr, substitute
from opserve.graph.interface import infer_node_shapes, infer_shapes
from opserve.graph.runner import run_graph
from tests.graphs import RandomGraph, assert_close, floats, network


def test_symbolic_shapes_come_with_their_constraints():
    shapes = infer_shapes(network(), {"data": ("N", 3, "H", "W")}, ["relu_output", "softmax_output"])
    assert str(shapes.outputs) == "[(N, 4, H - 2, W - 2), (N, 5)]" and shapes.constraints == [
        "H >= 3",
        "W >= 3",
    ]
    assert str(shapes.arguments["softmax_label"]) == "(N,)" and shapes.aux == {"mean": (4,), "var": (4,)}


@pytest.mark.parametrize("seed", range(30))
def test_symbolic_shapes_are_the_real_ones(seed):
    drawn = RandomGraph(seed)
    sizes = dict(zip("NCHW", drawn.inputs["data"].shape, strict=True))
    shapes = infer_shapes(drawn.graph, {"data": "NCHW"})
    found = [tuple(substitute(as_expr(dim), sizes) for dim in shape) for shape in shapes.outputs]
    assert found == [x.shape for x in run_graph(drawn.graph, drawn.inputs)]
    assert all(eval(constraint, {}, sizes) for constraint in shapes.constraints)


def test_a_conflict_names_the_node_and_both_sides():
    with pytest.raises(
        opserve.ShapeMismatch, match=r"node 'conv'.*\(4, 1, 3, 3\), got \(4, 3, 3, 3\).*'filters'"
    ):
        infer_shapes(network(), {"data": ("N", 1, 8, 8)})


def test_a_dimension_that_depends_on_data_is_unknown_and_still_runs():
    graph = opserve.Graph()
    kept = graph.add("_contrib_boolean_mask", graph.input("x"), graph.input("mask"))
    graph.outputs = [graph.add("exp", kept)]
    assert infer_shapes(graph, {"x": (3, 2), "mask": (3,)}).outputs == [(None, 2)]
    y, backward = opserve.compile(graph).vjp(x=np.zeros((3, 2), "float32"), mask=[1, 0, 1], wrt=["x"])
    assert y.shape == (2, 2) and backward(y)["x"].tolist() == [[1, 1], [0, 0], [1, 1]]


@pytest.mark.parametrize("fused", [False, True])
def test_the_zero_in_a_shape_is_inferred_from_consumers(fused):
    graph = opserve.Graph()
    x, state = graph.input("x"), graph.add("_zeros", shape=(0, 3))
    graph.outputs = [graph.add("tanh", graph.add("elemwise_add", x, graph.add("cos", state)))]
    model = opserve.compile(opserve.apply_pass("fuse_elementwise", graph) if fused else graph)
    for batch in 2, 5:
        assert_close([model(x=floats(batch, 3))], [np.tanh(floats(batch, 3) + 1)])


@pytest.mark.parametrize("seed", range(25))
def test_gradients_match_finite_differences(seed):
    drawn = RandomGraph(seed, layers=5)
    model, options = opserve.compile(drawn.graph), {"is_train": True, "seed": 3}
    wide = {
        name: x.astype("float64") for name, x in (drawn.inputs | drawn.graph.args | drawn.graph.aux).items()
    }
    wide = {node.name: wide[node.name] for node in drawn.graph.nodes if node.is_variable}
    directions = {name: floats(*x.shape, seed=1) for name, x in wide.items() if name not in drawn.graph.aux}
    outputs, backward = model.vjp(wide, wrt=list(directions), **options)
    weights = [floats(*x.shape, seed=2).astype("float64") for x in outputs]

    def loss(step):
        moved = {name: x + step * np.asarray(directions.get(name, 0), "float64") for name, x in wide.items()}
        return sum(np.sum(w * x) for w, x in zip(weights, model.run(moved, **options).values(), strict=True))

    slope = sum(np.sum(grad * directions[name]) for name, grad in backward(*weights).items())
    assert slope == pytest.approx((loss(1e-8) - loss(-1e-8)) / 2e-8, rel=1e-4, abs=1e-3)


def test_backward_keeps_only_what_is_declared_and_needed():
    inputs = {"data": floats(2, 3, 6, 6), "softmax_label": np.float32([0, 1])}
    model = opserve.compile(network())
    model.vjp(inputs, wrt=["dense"], is_train=True)
    steps = model._runner.plans.plans()[-1].plan.program.steps
    at = [step.op for step in steps].index("pause")
    made = {x: step.origin.name for step in steps[:at] for x in step.outputs}
    assert {made[x] for step in steps[at + 1 :] for x in step.reads if x in made} == {"softmax", "drop"}
    assert {step.origin.name for step in steps[at + 1 :]} == {"softmax", "fc"}


def test_training_gives_new_states_and_changes_nothing():
    model, inputs = opserve.compile(graph := network()), {"data": floats(2, 3, 6, 6)}
    before, trained = model.run(inputs), model.run(inputs, is_train=True)
    batch_mean = model.run(inputs, outputs=["conv_output"])["conv_output"].mean(axis=(0, 2, 3))
    assert_close([trained.aux["mean"]], [0.9 * graph.aux["mean"] + 0.1 * batch_mean])
    assert (before.aux, before.seed) == ({}, None)
    assert_close(model.run(inputs, is_train=True, seed=trained.seed).values(), trained.values())
    assert_close(model.run(inputs).values(), before.values())


def test_only_a_loss_head_may_go_without_a_gradient():
    _, backward = opserve.compile(network()).vjp(data=floats(2, 3, 6, 6), outputs=["fc_output"])
    with pytest.raises(opserve.InvalidInput, match="lacks the gradient of 'fc_output'"):
        backward()


def test_replace_spares_what_the_new_value_is_built_from():
    graph = opserve.Graph()
    inner = graph.add("negative", graph.input("x"))
    graph.outputs = [graph.add("_plus_scalar", inner, scalar=1)]
    graph.replace(inner, graph.add("square", graph.add("_mul_scalar", inner, scalar=2)))
    assert opserve.compile(graph)(x=[3]) == [37]


def test_replace_follows_edits_of_inputs_and_outputs():
    graph = opserve.Graph()
    x, y, z = map(graph.input, "xyz")
    joined = graph.add("Concat", x, x, x, dim=0)
    joined.node.inputs = (value for value in (x, y, x))
    graph.outputs = before = [x, joined]
    graph.replace(x, y)
    graph.outputs.append(y)
    graph.replace(y, z)
    assert (before, graph.outputs, joined.node.inputs) == ([x, joined], [z, joined, z], (z, z, z))
    assert (x.consumers, y.consumers, z.consumers) == ([], [], [joined.node])


def test_replace_keeps_the_order_of_consumers():
    graph = opserve.Graph()
    x, y = map(graph.input, "xy")
    users = [graph.add("exp", x).node for _ in range(30)]
    graph.replace(x, y)
    assert y.consumers == users


@pytest.mark.parametrize("outputs", [None, ["conv_output"]])
def test_shapes_per_node_cover_the_whole_graph(outputs):
    graph, given = network(), {"data": ("N", 3, 6, 6)}
    shapes, per_node = infer_node_shapes(graph, given, outputs)
    assert shapes == infer_shapes(graph, given, outputs)
    assert len(per_node) == len(graph.nodes) and str(per_node[-1]) == "[(N, 5)]"


@pytest.mark.parametrize("kwargs", [{}, {"nonsense": 1}])
def test_a_refused_node_consumes_nothing(kwargs):
    graph = opserve.Graph()
    x, y = graph.input("x", (2, 3)), graph.input("y", (4, 5))
    with pytest.raises(opserve.InvalidInput):
        graph.add("elemwise_add", x, y, **kwargs)
    assert x.consumers == y.consumers == []
