"""Branches and loops, inlined and not, against ONNX Runtime."""

import numpy as np
import pytest

import opserve
from opserve.base.limits import limits
from opserve.dialects.mxnet.files.symbol import read_symbol, write_symbol
from opserve.execution.plan_cache import plan_cache_counts
from opserve.operators.function import as_list
from tests.onnx.models import check, runtimes, written
from tests.tracing.compare import assert_same

X = np.float32([[1, -2, 3], [0.5, 0.25, -1]])
W = np.float32([[0.5, -0.2, 0.1], [0.3, 0.4, -0.6], [-0.1, 0.2, 0.7]])

# An initializer of a subgraph, a name that both branches use, captures from two levels up, and an outer value
# as an output.
NESTED = """g (float[N, 3] x, bool c) => (float[N, 3] y, float[N, 3] z) {
    r = Relu(x)
    y, z = If(c) <
        then_branch = a () => (float[N, 3] u, float[N, 3] v) <float k = {2}> {
            m = MatMul(r, w)
            total = ReduceSum<keepdims = 0>(x)
            big = Greater(total, k)
            u = If(big) <
                then_branch = aa () => (float[N, 3] t) { t = Mul(m, x) },
                else_branch = ab () => (float[N, 3] t) <float j = {5}> { s = Mul(k, j)  t = Add(m, s) }
            >
            v = Identity(r)
        },
        else_branch = b () => (float[N, 3] u, float[N, 3] v) <float k = {3}> { u = Mul(x, k)  v = Neg(u) }
    >
}"""
RECURRENCE = """g (float[T, 3] x) => (float[3] last, float[T, 3] all)
    <float[3] h0 = {0, 0.5, 1}, bool go = {1}> {
    shape = Shape<end = 1>(x)
    count = Squeeze(shape)
    last, all = Loop(count, go, h0) <body = b (int64 i, bool c, float[3] h)
        => (bool d, float[3] n, float[3] o) {
        d = Identity(c)
        row = Gather(x, i)
        m = MatMul(h, w)
        s = Add(m, row)
        n = Tanh(s)
        o = Mul(n, row)
    }>
}"""
GROWING = """g (float[N] x, float bound) => (float[M] y, float[K] sums) <bool go = {1}> {
    y, sums = Loop(, go, x) <body = b (int64 i, bool c, float[A] v) => (bool d, float[B] n, float s) {
        twice = Add(v, v)
        n = Concat<axis = 0>(v, twice)
        s = ReduceSum<keepdims = 0>(n)
        d = Less(s, bound)
    }>
}"""
COUNTED = """g (int64 count, float[2, 3] x) => (float[2, 3] y, int64[K, 2, 3] all) {
    y, all = Loop(count, , x) <body = b (int64 i, bool c, float[2, 3] v)
        => (bool d, float[2, 3] n, int64[2, 3] o) {
        d = Identity(c)
        n = Add(v, x)
        o = Cast<to = 7>(n)
    }>
}"""
SCAN = """g (float[3] h0, float[3, T] x) => (float[3] last, float[3, T] all) {
    last, all = Scan(h0, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
        scan_output_directions = [1],
        body = b (float[3] h, float[3] row) => (float[3] n, float[3] o) {
            m = MatMul(h, w)
            s = Add(m, row)
            n = Tanh(s)
            o = Neg(n)
        }
    >
}"""


def rows(count):
    return np.sin(np.arange(3 * count, dtype="float32")).reshape(count, 3)


def shapes_of(path, **shapes):
    outputs = opserve.compile(opserve.load(path)).infer_shape(shapes).outputs
    return [
        shape and tuple(x if x is None or isinstance(x, int) else str(x) for x in shape) for shape in outputs
    ]


def assert_slopes(path, inputs, wrt):
    """Gradients against differences of ONNX Runtime's answers, along one direction per input."""
    outputs, backward = opserve.compile(opserve.load(path), threads=1).vjp(inputs, wrt=wrt)
    weights = [np.cos(np.arange(y.size, dtype="float32")).reshape(y.shape) for y in as_list(outputs)]
    for name, grad in backward(*weights).items():
        step = 1e-3 * np.cos(3 * np.arange(grad.size, dtype="float32")).reshape(grad.shape)
        up, down = (runtimes(path, inputs | {name: inputs[name] + way}) for way in (step, -step))
        change = sum(
            ((a.astype(float) - b) * weight).sum() for a, b, weight in zip(up, down, weights, strict=True)
        )
        assert (grad * step).sum() == pytest.approx(change / 2, rel=1e-2, abs=1e-6)


@pytest.mark.parametrize(("c", "scale"), [(True, 1), (True, 3), (False, 1)])
def test_nested_branches_run_save_and_survive_the_store(tmp_path, c, scale):
    path, inputs = written(tmp_path, NESTED, w=W), {"x": scale * X, "c": np.array(c)}
    graph = check(path, **inputs)
    stored = read_symbol(write_symbol(graph))
    stored.args = graph.args
    assert_same(opserve.compile(stored).run(inputs).values(), runtimes(path, inputs))
    opserve.save(stored, tmp_path / "stored.onnx")
    assert_same(runtimes(tmp_path / "stored.onnx", inputs), runtimes(path, inputs))
    assert_slopes(path, inputs, ["x"])


def test_a_branch_is_planned_once_whatever_the_values(tmp_path):
    model = opserve.compile(opserve.load(written(tmp_path, NESTED, w=W)))
    model(x=3 * X, c=np.True_)
    plan_cache_counts()
    model(x=4 * X, c=np.True_)
    assert plan_cache_counts()[1] == 0


def test_shapes_come_from_the_branches_that_fit(tmp_path):
    text = """g (float[N, K] x, bool c) => (float[N, M] y) {
        y = If(c) <then_branch = a () => (float[N, 3] u) { u = MatMul(x, w) },
                   else_branch = b () => (float[N, M] u) { u = Concat<axis = 1>(x, x) }>
    }"""
    path = written(tmp_path, text, w=W)
    assert shapes_of(path, x=("N", 3)) == [("N", None)]
    assert shapes_of(path, x=("N", 2)) == [("N", 4)]
    check(path, x=X[:, :2].copy(), c=np.array(False))
    check(path, x=X, c=np.array(True))
    with pytest.raises(opserve.ShapeMismatch):
        opserve.compile(opserve.load(path))(x=X[:, :2], c=np.True_)


def test_a_subgraph_may_shadow_a_name_and_give_an_outer_value(tmp_path):
    text = """g (float[2, 3] x, int64 count) => (float[2, 3] y, float[K, 2, 3] all) {
        r = Relu(x)
        y, all = Loop(count, , r) <body = b (int64 i, bool c, float[2, 3] x)
            => (bool c, float[2, 3] n, float[2, 3] r) {
            n = Add(x, x)
        }>
    }"""
    graph, inputs = opserve.load(written(tmp_path, text)), {"x": X, "count": np.array(3)}
    want = [8 * X.clip(0), np.stack([X.clip(0)] * 3)]
    assert_same(opserve.compile(graph).run(inputs).values(), want)
    opserve.save(graph, tmp_path / "saved.onnx")
    assert_same(runtimes(tmp_path / "saved.onnx", inputs), want)


@pytest.mark.parametrize("steps", [3, 40])
def test_loops_and_scans_of_a_known_length(tmp_path, steps):
    for text, inputs in (RECURRENCE, {"x": rows(steps)}), (SCAN, {"h0": X[1], "x": rows(steps).T.copy()}):
        path = written(tmp_path, text, w=W)
        check(path, **inputs)
        assert_slopes(path, inputs, list(inputs))


def test_a_captured_weight_has_the_same_gradient_unrolled_or_not(tmp_path, monkeypatch):
    def gradient():
        model = opserve.compile(opserve.load(written(tmp_path, RECURRENCE, w=W)))
        return model.vjp(x=rows(4), wrt=["w", "h0"])[1](X[0], rows(4)).values()

    unrolled = gradient()
    monkeypatch.setattr("opserve.composites.control.flow._MOST_UNROLLED_STEPS", 0)
    assert_same(gradient(), unrolled)


def test_a_named_length_reaches_the_outputs(tmp_path):
    assert shapes_of(written(tmp_path, RECURRENCE, w=W), x=("T", 3)) == [(3,), ("T", 3)]
    assert shapes_of(written(tmp_path, SCAN, w=W), x=(3, "T")) == [(3,), (3, "T")]
    assert shapes_of(written(tmp_path, GROWING), x=("N",)) == [(None,), (None,)]


def test_a_loop_that_ends_on_its_data_may_carry_a_growing_value(tmp_path):
    path, inputs = written(tmp_path, GROWING), {"x": np.float32([1, 0.5]), "bound": np.array(100, "float32")}
    check(path, **inputs)
    assert_slopes(path, inputs, ["x"])


@pytest.mark.parametrize("count", [-1, 0, 2])
def test_a_count_that_is_an_input(tmp_path, count):
    check(written(tmp_path, COUNTED), count=np.array(count), x=X)


def test_an_endless_loop_that_grows_meets_the_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "memory", 100_000)
    with pytest.raises(opserve.TooLarge):
        opserve.compile(opserve.load(written(tmp_path, COUNTED)))(count=np.array(2**62), x=X)


def test_each_step_draws_anew_and_backward_draws_the_same(tmp_path):
    text = """g (float[3] x, int64 count) => (float[K, 3] all) {
        all = Loop(count) <body = b (int64 i, bool c) => (bool c, float[3] o) {
            r = RandomUniformLike(x)
            o = Mul(r, x)
        }>
    }"""
    model = opserve.compile(opserve.load(written(tmp_path, text)))
    y, backward = model.vjp(x=np.ones(3, "float32"), count=np.array(4), wrt=["x"], seed=1)
    assert len(np.unique(y)) == 12
    assert_same([backward(np.ones_like(y))["x"]], [y.sum(0)])


def test_the_first_scan_has_a_batch_and_lengths(tmp_path):
    text = """g (int64[2] lengths, float[2, 3] h0, float[2, 4, 3] x)
        => (float[2, 3] last, float[2, 4, 3] all) {
        last, all = Scan(lengths, h0, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[3] h, float[3] row) => (float[3] n, float[3] o) {
                n = Add(h, row)
                o = Mul(n, row)
            }>
    }"""
    check(written(tmp_path, text, opset=8), lengths=np.int64([4, 2]), h0=X, x=rows(8).reshape(2, 4, 3))
