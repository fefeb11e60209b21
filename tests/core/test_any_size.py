"""One plan serves all sizes: each kind of kernel, gradients, rows, and users' functions."""

import logging
import math

import numpy as np
import pytest

import opserve
from opserve.execution.plan_cache import plan_cache_counts
from opserve.graph.runner import run_graph
from tests.graphs import assert_close, floats
from tests.onnx.models import written

WEIGHTS = {
    "wide": floats(32, 32, 3, 3) / 10,
    "first": floats(32, 3, 3, 3),
    "each": floats(32, 1, 3, 3),
    "up": floats(32, 8, 4, 4),
    "dense": floats(32, 40),
    "gain": floats(32),
    "w": floats(1, 24, 32) / 4,
    "r": floats(1, 24, 8) / 4,
    "table": floats(400, 32),
    "zero": [0],
    "one": [1],
    "two": [2],
    "back": [-1],
    "far": [-(2**63)],
    "margins": [0, 0, 1, 2, 0, 0, 2, 1],
    "double": np.float32([1, 1, 2, 2]),
}
IMAGES, ROWS = "N, 32, H, W", "N, T, 32"
KINDS = {
    "winograd": (IMAGES, "c = Conv<pads = [1, 1, 1, 1]>(x, wide)  s = Add(c, x)  y = Relu(s)"),
    "strided": (IMAGES, "y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, wide)"),
    "few channels": ("N, 3, H, W", "y = Conv<pads = [1, 1, 1, 1]>(x, first)"),
    "depthwise": (IMAGES, "y = Conv<pads = [1, 1, 1, 1], group = 32>(x, each)"),
    "deconvolution": (IMAGES, "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, up)"),
    "pooling": (IMAGES, "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)"),
    "global pooling": (IMAGES, "y = GlobalAveragePool(x)"),
    "instance norm": (IMAGES, "y = InstanceNormalization(x, gain, gain)"),
    "padding": (IMAGES, 'p = Pad<mode = "edge">(x, margins)  y = Resize(p, , double)'),
    "dense": (ROWS, "p = MatMul(x, dense)  y = Sigmoid(p)"),
    "products": (ROWS, "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)"),
    "deep products": (ROWS, "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, x)"),
    "attention": (
        ROWS,
        "t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)",
    ),
    "rows": (ROWS, "n = LayerNormalization(x, gain, gain)  y = Softmax<axis = 1>(n)"),
    "reductions": (ROWS, "s = ReduceSum(x, one)  m = ReduceMean(x)  a = Mul(x, s)  y = Add(a, m)"),
    "slices": (ROWS, "b = Slice(x, back, far, one, back)  c = Concat<axis = 1>(x, b)  y = CumSum(c, one)"),
    "positions": (ROWS, "s = Shape(x)  n = Slice(s, one, two)  p = Slice(table, zero, n)  y = Add(x, p)"),
    "gather": (ROWS, "a = ArgMax<axis = 2, keepdims = 0>(x)  y = Gather(table, a)"),
    "recurrent": (
        "T, N, 32",
        'y = GRU<hidden_size = 8, direction = "reverse", linear_before_reset = 1>(x, w, r)',
    ),
    "values' sizes": (ROWS, "p = Relu(x)  i = NonZero(p)  t = Transpose(i)  g = GatherND(x, t)  y = Exp(g)"),
}


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel_takes_random_sizes_from_one_plan(tmp_path, kind, threads):
    dims, body = KINDS[kind]
    used = {name: x for name, x in WEIGHTS.items() if name in body}
    graph = opserve.load(written(tmp_path, f"g (float[{dims}] x) => (float[] y) {{ {body} }}", **used))
    model, rng = opserve.compile(graph, threads=threads), np.random.default_rng(0)

    def check(**sizes):
        x = floats(*(sizes.get(dim) if dim.isalpha() else int(dim) for dim in dims.split(", ")))
        assert_close([model(x=x)], run_graph(graph, {"x": x}))
        return x

    check(N=5, H=7, W=9, T=11)
    for _ in range(8):
        sizes = dict(zip("NHWT", rng.integers(2, [5, 40, 40, 300]).tolist(), strict=True))
        plan_cache_counts()
        model(x=floats(*(sizes.get(dim) or int(dim) for dim in dims.split(", "))))
        assert plan_cache_counts()[1] == 0, sizes
        check(**sizes)
    for sizes in (1, 1, 1, 1), (1, 6, 1, 9), (3, 1, 5, 1), (0, 4, 4, 4), (2, 3, 3, 3):
        check(**dict(zip("NHWT", sizes, strict=True)))


def test_a_size_that_keeps_coming_gets_a_plan_of_its_own(tmp_path):
    graph = opserve.load(written(tmp_path, "g (float[N] x) => (float[N] y) { y = Exp(x) }"))
    model, x = opserve.compile(graph), floats(9)
    plan_cache_counts()
    results = [model(x=x) for _ in range(12)]
    model._runner.plans._tuning.join()
    assert (
        plan_cache_counts()[1] == 1
        and not model._runner.begin({"x": x}, opserve.execution.runner.Request()).sizes
    )
    assert_close(results, [model(x=x)] * 12)


def detrended(x):
    n = len(x)
    return (x - np.arange(n) * (x[-1] - x[0]) / (n - 1))[: n // 2] * math.sqrt(n) + n**2


def test_a_function_and_its_derivatives_are_planned_once_for_all_lengths_and_rows(caplog):
    local = opserve.compile(opserve.op(detrended, name="detrended_at_any_size", trace=True))
    caplog.set_level(logging.INFO, "opserve")
    for turn, size in enumerate([8, 11, 14, 40, 21, 9, 1000]):
        x, rows = np.random.default_rng(size).random(size), np.random.default_rng(0).random((turn + 2, size))
        plan_cache_counts()
        np.testing.assert_allclose(local(x), want := detrended(x))
        np.testing.assert_allclose(local.map(rows), [*map(detrended, rows)])
        linear = detrended(rows[0]) - size**2
        np.testing.assert_allclose(local.jvp([x], [rows[0]])[1], linear, atol=1e-8)
        assert local.grad(x, out_grads=[want])[1] @ rows[0] == pytest.approx(want @ linear)
        assert turn < 3 or plan_cache_counts()[1] == 0
    assert not caplog.messages


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(str(len(x))),
        lambda x: x * len(f"{x.shape}"),
        lambda x: x * {9: 2, 10: 3}.get(len(x), 1),
        lambda x: x * (len(x) in {10, 100}),
        lambda x: x + len(x).bit_length(),
        lambda x: x[::-1] if len(x) == 10 or len(x) % 7 == 0 else x,
        lambda x: np.array([len(x) ** 2, (len(x) > 9) + 1, -len(x) // 4, round(len(x) / 4)]),
        lambda x: x[: int(0.9 * len(x))] / len(x) ** 0.5,
        lambda x: sum(x[at] * at for at in range(len(x))),
        lambda x: x * isinstance(x.shape[0], int) * (type(x.size) is int),
    ],
)
def test_a_function_may_do_with_a_changing_size_what_it_would_with_a_number(function):
    name = f"sized{function.__code__.co_firstlineno}"
    local = opserve.compile(opserve.op(function, name=name, trace=True))
    for size in 5, 6, 9, 10, 14, 100, 2, 1:
        x = np.random.default_rng(0).random(size)
        np.testing.assert_allclose(local(x), np.asarray(function(x)), rtol=1e-12, strict=True)
