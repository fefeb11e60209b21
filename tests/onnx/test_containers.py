"""Sequences and optionals inside a graph."""

import numpy as np
import pytest

import opserve
from opserve.execution.plan_cache import plan_cache_counts
from tests.onnx.models import check, runtimes, written
from tests.onnx.test_control import X, assert_slopes, shapes_of
from tests.tracing.compare import assert_same

EDITS = """g (float[N, 3] x, int64 at) => (float[A, 3] joined, float[B, 3] one, int64 count) {
    doubled = Concat<axis = 0>(x, x)
    squares = Mul(x, x)
    two = SequenceConstruct(x, doubled)
    three = SequenceInsert(two, squares, at)
    one = SequenceAt(three, at)
    rest = SequenceErase(three)
    joined = ConcatFromSequence<axis = 0>(rest)
    count = SequenceLength(rest)
}"""
APPENDING = """g (float[2, 3] x, int64 count) => (float[2, K, 3] y) {
    empty = SequenceEmpty()
    last, all = Loop(count, , x, empty) <body = b (int64 i, bool c, float[2, 3] v, seq(float[2, 3]) s)
        => (bool d, float[2, 3] n, seq(float[2, 3]) longer) {
        d = Identity(c)
        n = Tanh(v)
        longer = SequenceInsert(s, n)
    }>
    y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
}"""


def fixed(text, declaration):
    return text.replace(f", {declaration})", ")")


@pytest.mark.parametrize("at", [0, -2])
def test_editing_at_a_position_that_is_an_input(tmp_path, at):
    path = written(tmp_path, EDITS)
    check(path, x=X, at=np.array(at))
    model = opserve.compile(opserve.load(path))
    with pytest.raises(opserve.InvalidInput, match="out of range"):
        model(x=X, at=np.array(3))


def test_known_positions_give_named_shapes(tmp_path):
    path = written(tmp_path, fixed(EDITS, "int64 at"), at=np.array(1))
    check(path, x=X)
    assert shapes_of(path) == [("2 * N", 3), ("N", 3), ()]


@pytest.mark.parametrize("is_known", [True, False])
def test_appending_in_a_loop(tmp_path, is_known):
    count = {"count": np.array(3)}
    path = (
        written(tmp_path, fixed(APPENDING, "int64 count"), **count)
        if is_known
        else written(tmp_path, APPENDING)
    )
    inputs = {"x": X} | ({} if is_known else count)
    opserve.save(opserve.apply_pass("optimize", check(path, **inputs)), tmp_path / "optimized.onnx")
    assert_same(runtimes(tmp_path / "optimized.onnx", inputs), runtimes(path, inputs))
    assert_slopes(path, inputs, ["x"])


def test_a_growing_sequence_needs_no_plan_for_each_step(tmp_path):
    model = opserve.compile(opserve.load(written(tmp_path, APPENDING)))
    plan_cache_counts()
    assert model(x=X, count=np.array(100)).shape == (2, 100, 3)
    assert plan_cache_counts()[1] < 5


def test_unbinding_as_pytorch_writes_it(tmp_path):
    text = """g (float[2, 3] x, int64 at) => (float[2] y) <int64 one = {1}> {
        columns = SplitToSequence<axis = 1, keepdims = 0>(x, one)
        y = SequenceAt(columns, at)
    }"""
    check(written(tmp_path, text), x=X, at=np.array(2))


def test_mapping_over_sequences_and_a_tensor(tmp_path):
    text = """g (float[2, 200] x, float[200] shift) => (float[400] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        sums = SequenceMap(rows, rows, shift) <body = b (float[200] p, float[200] q, float[200] r)
            => (float[200] s) {
            m = Mul(p, q)
            s = Add(m, r)
        }>
        y = ConcatFromSequence<axis = 0>(sums)
    }"""
    check(
        written(tmp_path, text),
        x=np.arange(400, dtype="float32").reshape(2, 200),
        shift=np.zeros(200, "float32"),
    )


@pytest.mark.parametrize("c", [True, False])
def test_an_optional_from_a_branch(tmp_path, c):
    text = """g (float[2, 3] x, bool c) => (float[2, 3] y) {
        maybe = If(c) <then_branch = a () => (optional(float[2, 3]) o) { o = Optional(x) },
                       else_branch = b () => (optional(float[2, 3]) o) {
                           o = Optional<type: type_proto = float[2, 3]>()
                       }>
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = p () => (float[2, 3] u) { u = OptionalGetElement(maybe) },
                     else_branch = q () => (float[2, 3] u) { u = Neg(x) }>
    }"""
    check(written(tmp_path, text), x=X, c=np.array(c))


@pytest.mark.parametrize("name", ["empty", "all"])
def test_a_sequence_never_leaves_as_a_tensor(tmp_path, name):
    model = opserve.compile(opserve.load(written(tmp_path, APPENDING)))
    with pytest.raises(opserve.MissingOp, match="sequence"):
        model.run({"x": X, "count": np.array(2)}, outputs=[name])


def test_an_optional_input_is_supplied_as_a_tensor_and_is_no_output(tmp_path):
    text = """g (optional(float[2, 3]) x) => (float[2, 3] y, optional(float[2, 3]) same) {
        y = OptionalGetElement(x)
        same = Identity(x)
    }"""
    model = opserve.compile(opserve.load(written(tmp_path, text)))
    assert_same(model.run({"x": X}, outputs=["y"]).values(), [X])
    with pytest.raises(opserve.MissingOp, match="optional"):
        model(x=X)
