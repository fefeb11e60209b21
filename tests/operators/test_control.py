"""MXNet's loops and branches, with their kwargs as MXNet writes them, against Python's own."""

import json

import numpy as np
import pytest

import opserve
from opserve.api.models import read_model
from opserve.dialects.mxnet.files.symbol import write_symbol
from tests.onnx.models import runtimes
from tests.tracing.compare import assert_same

RNG = np.random.default_rng(0)
STATE, WEIGHT = RNG.normal(size=(2, 3)), RNG.normal(size=3)


def subgraph(names, build):
    graph = opserve.Graph()
    graph.outputs = build(graph.add, *map(graph.input, names))
    return graph


def model(op, names, **kwargs):
    """Through a file, as every such node comes."""
    graph = subgraph(names, lambda add, *inputs: list(add(op, *inputs, **kwargs)))
    return read_model(json.dumps(write_symbol(graph)))


def decay(add, w, h):
    return add("tanh", add("broadcast_mul", w, h))


def foreach():
    def step(add, w, h, row):
        h = add("elemwise_add", decay(add, w, h), row)
        return [add("square", h), h]

    places = {"in_data_locs": [2], "in_state_locs": [1], "remain_locs": [0]}
    fn = subgraph(["w", "h", "row"], step)
    return model("_foreach", ["rows", "h", "w"], fn=fn, num_outputs=2, num_out_data=1, **places)


def foreach_in_python(rows, h, w):
    squares = []
    for row in rows:
        h = np.tanh(w * h) + row
        squares.append(h * h)
    return [np.reshape(squares, rows.shape), h]


def while_loop():
    return model(
        "_while_loop",
        ["left", "h", "w"],
        cond=subgraph(["left"], lambda add, left: [add("_greater_scalar", left, scalar=0)]),
        func=subgraph(
            ["w", "h", "left"],
            lambda add, w, h, left: [*[decay(add, w, h)] * 2, add("_minus_scalar", left, scalar=1)],
        ),
        num_outputs=3,
        num_out_data=1,
        max_iterations=5,
        cond_input_locs=[0],
        func_input_locs=[2, 1, 0],
        func_var_locs=[1, 2],
    )


def while_in_python(left, h, w):
    rows = np.zeros((5, *h.shape))
    for step in range(5):
        if left > 0:
            rows[step] = h = np.tanh(w * h)
            left = left - 1
    return [rows, h, left]


def cond():
    return model(
        "_cond",
        ["h", "flag", "w"],
        cond=subgraph(["flag"], lambda add, flag: [add("_greater_scalar", flag, scalar=0)]),
        then_branch=subgraph(["w", "h"], lambda add, w, h: [decay(add, w, h)] * 2),
        else_branch=subgraph(["h"], lambda add, h: [add("negative", h), h]),
        num_outputs=2,
        cond_input_locs=[1],
        then_input_locs=[2, 0],
        else_input_locs=[0],
    )


def cond_in_python(h, flag, w):
    return [np.tanh(w * h)] * 2 if flag > 0 else [-h, h]


CASES = [
    *((foreach, foreach_in_python, {"rows": RNG.normal(size=(steps, 2, 3))}) for steps in (0, 3, 40)),
    *((while_loop, while_in_python, {"left": np.array([left])}) for left in (-0.5, 2.5, 9.5)),
    *((cond, cond_in_python, {"flag": np.array([flag])}) for flag in (-1.0, 1.0)),
]
every_case = pytest.mark.parametrize(("build", "reference", "own"), CASES)


@every_case
def test_outputs_and_gradients(build, reference, own):
    inputs = own | {"h": STATE, "w": WEIGHT}
    outputs, backward = opserve.compile(build(), threads=1).vjp(inputs, wrt=list(inputs))
    assert_same(outputs, reference(**inputs))
    weights = [RNG.normal(size=x.shape) for x in outputs]
    for name, grad in backward(*weights).items():
        move = 1e-6 * RNG.normal(size=grad.shape)
        above, below = (reference(**inputs | {name: inputs[name] + x}) for x in (move, -move))
        change = sum(np.sum(w * (a - b)) for w, a, b in zip(weights, above, below, strict=True))
        assert 2 * np.sum(grad * move) == pytest.approx(change, rel=1e-4, abs=1e-13)


@every_case
def test_as_onnx_with_named_sizes(tmp_path, build, reference, own):
    inputs = own | {"h": STATE, "w": WEIGHT}
    shapes = {name: x.shape for name, x in inputs.items()} | {"h": ("N", 3)}
    shapes |= {"rows": ("T", "N", 3)} if "rows" in own else {}
    opserve.save(build(), tmp_path / "m.onnx", shapes=shapes, dtypes=dict.fromkeys(inputs, "float64"))
    assert_same(runtimes(tmp_path / "m.onnx", inputs), reference(**inputs))


@pytest.mark.parametrize(
    ("build", "key", "value"),
    [
        (foreach, "in_state_locs", (2,)),
        (while_loop, "func_var_locs", (1, 7)),
        (cond, "then_input_locs", (0,)),
    ],
)
def test_positions_that_do_not_fit_are_refused(build, key, value):
    graph = build()
    node = graph.outputs[0].node
    node.kwargs[key] = value
    with pytest.raises(opserve.InvalidGraph, match="input"):
        opserve.compile(graph).run({x.name: np.ones((1, 1), "float32") for x in node.inputs})
