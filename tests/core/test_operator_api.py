import contextlib
import operator
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve
from opserve.base.arrays import DType
from opserve.operators.call import Call
from opserve.operators.function import FunctionOperator
from opserve.operators.kwargs import Kwarg, to_text
from opserve.operators.registry import registry
from opserve.testing import check_op, strict
from tests.graphs import floats

KWARGS = [
    (int, "64", 64),
    (int, 3.0, 3),
    (float, "1e-3", 0.001),
    (bool, "true", True),
    (bool, "0", False),
    (tuple[int, ...], "(3, 3)", (3, 3)),
    (tuple[int, ...], "[3,3]", (3, 3)),
    (tuple[int, ...], "(3L,)", (3,)),
    (tuple[int, ...], "(-1)", (-1,)),
    (tuple[int | None, ...], "(None, 32)", (None, 32)),
    (tuple[str, ...], "a, b", ("a", "b")),
    (int | None, "None", None),
    (Literal["max", "avg"], "avg", "avg"),
    (DType, "float16", np.dtype("float16")),
]


@pytest.mark.parametrize(("annotation", "given", "parsed"), KWARGS)
def test_kwargs_are_read_from_text_and_written_back(annotation, given, parsed):
    kwarg = Kwarg.of("k", annotation)
    assert kwarg.parse(given) == kwarg.parse(to_text(parsed)) == parsed


@pytest.mark.parametrize(
    ("annotation", "given"), [(int, "1.5"), (int, True), (bool, "maybe"), (tuple[int, int], "(1,)"), (str, 3)]
)
def test_a_wrong_kwarg_is_named(annotation, given):
    with pytest.raises(opserve.InvalidInput, match="kwarg 'k' must be"):
        Kwarg.of("k", annotation).parse(given)


@pytest.mark.slow
@settings(max_examples=400)
@given(
    st.sampled_from(KWARGS),
    st.recursive(st.none() | st.floats() | st.integers() | st.text("(1,[]eL-.None ") | st.binary(), st.lists),
)
def test_any_kwarg_is_parsed_for_good_or_refused(case, value):
    kwarg = Kwarg.of("k", case[0])
    with contextlib.suppress(opserve.InvalidInput):
        assert repr(kwarg.parse(kwarg.parse(value))) == repr(kwarg.parse(value))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x, *, k: x, {}, "needs a type annotation"),
        (lambda x, k=3: x, {}, "put it after a"),
        (lambda x, **rest: x, {}, "hides the schema"),
        (lambda x: x, {"shape": "(n),(n)->(n)"}, "2 part"),
        (lambda x: x, {"shape": "(n)->(m)"}, "m is neither"),
        (lambda x: x, {"shape": "n->n"}, "must look like"),
        (lambda x: x, {"shpae": "(n)->(n)"}, "did you mean 'shape'"),
    ],
)
def test_a_wrong_signature_fails_when_registered(function, options, message):
    with pytest.raises(TypeError, match=message):
        opserve.op(name="wrong", **options)(function)
    assert "wrong" not in registry.plugins


def test_hooks_and_methods_are_checked_too():
    with pytest.raises(TypeError, match="no value named 'dat'; did you mean 'data'"):
        FunctionOperator(lambda data: data, "f").register_backward(lambda grad, dat: grad)
    with pytest.raises(TypeError, match=r"forward must take \(self, env, inputs, aux\)"):
        opserve.register("wrong")(type("Wrong", (opserve.Operator,), {"forward": lambda self, x: x}))


def test_a_signature_infers_both_ways_on_names():
    def windows(data, weight=None, *, size: int): ...

    call = Call(FunctionOperator(windows, "f", "(...,n),(size)->(...,(n-size)//2+1,?)"), {"size": "3"})
    assert str(call.infer([("B", "T")]).outputs) == "[(B, (T + 1) // 2 - 1, None)]"
    dense = Call(registry.find("soft_dense"), {"units": 4})
    assert dense.infer([(2, 3)]).inputs == dense.infer([(2, None), (None, 3)]).inputs == [(2, 3), (4, 3)]
    assert dense.infer([("N", "K"), (4, "M")]).constraints == ["M == K"]
    with pytest.raises(
        opserve.ShapeMismatch, match=r"soft_dense: weight must have shape \(4, 3\), got \(4, 2\)"
    ):
        dense.infer([(2, 3), (4, 2)])


def test_variadic_inputs_state_and_scratch():
    def total(*parts, is_train, space: opserve.TempSpace):
        scratch = space.empty(parts[0].shape)
        scratch[...] = sum(parts) + is_train
        return scratch

    operator = FunctionOperator(total, "total", "(n)->(n)")
    first, second = operator([1], [2], [3]), operator([1], is_train=True)
    assert (first.tolist(), second.tolist()) == ([6], [2])

    def count(data, calls: opserve.Aux):
        calls += 1
        return data

    calls = np.zeros(1)
    assert Call(FunctionOperator(count, "count"), {}).forward([floats(2), calls]).aux == [[1]] and calls == [
        0
    ]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ("count", r"returned 2 result"),
        ("shape", r"must have shape \(2,\), got \(1,\)"),
        ("dtype", "must be float32, got int32"),
        ("text", "must be float32, got string"),
        ("write", "read-only"),
    ],
)
def test_what_a_plugin_does_is_checked_here_and_on_a_server(client, how, message):
    data = floats(2)
    for call in (
        lambda: registry.find("misbehave")(data, how=how),
        lambda: client.op("misbehave", how=how)(data),
    ):
        with pytest.raises(opserve.PluginFailed, match=f"misbehave: .*{message}"):
            call()
    np.testing.assert_array_equal(data, floats(2))


def test_a_plugin_shadows_a_builtin_except_in_graphs(monkeypatch):
    monkeypatch.setattr(registry, "plugins", {})
    with pytest.warns(UserWarning, match="shadows a built-in"):
        opserve.op(name="negative", shape="(...)->(...)")(lambda data: data + 1)
    graph = opserve.Graph()
    x = graph.input("x")
    graph.outputs = [graph.add("negative", x), graph.add("Custom", x, op_type="negative")]
    assert registry.find("negative")([2]) == [3] and opserve.compile(graph)(x=[2]) == ([-2], [3])


def test_check_op_finds_faults():
    check_op("soft_dense", floats(2, 3), floats(4, 3), units=4)
    square = FunctionOperator(lambda x: x * x, "square", "(...)->(...)")
    square.register_backward(lambda grad, x: grad * x)
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(square, floats(3))
    mixing = FunctionOperator(lambda x: x + np.ones(3), "mixing", "(n)->(n)")
    mixing.device_arrays = True
    with pytest.raises(opserve.PluginFailed, match="host array"):
        check_op(mixing, floats(3))


@pytest.mark.parametrize(
    "misuse",
    [
        np.asarray,
        np.maximum.reduce,
        np.linalg.vector_norm,
        lambda x: x + np.ones(2),
        lambda x: operator.add(x, [1, 2]),
        lambda x: np.insert(x, 0, 1),
        lambda x: x.max(initial=0),
        lambda x: np.clip(x, min=0),
        lambda x: np.where(True, x, 0),
        lambda x: np.subtract.at(x, [0], 1),
        lambda x: x.set(np.ones(2, "float32")),
        lambda x: strict.special.jv(0, x),
        lambda x: strict.random.default_rng(0).normal(),
    ],
)
def test_the_stand_in_refuses_what_cupy_does(misuse):
    with pytest.raises((TypeError, AttributeError)):
        misuse(strict.ones(2))


def test_the_stand_in_is_as_inexact_as_cupy():
    assert np.fmod(strict.asarray([2**53 + 1]), 2).tolist() == [0]
    assert (strict.asarray([1e10], "float32") % 3).tolist() == [0]
    assert np.add.reduceat(strict.asarray([1e9, 1, 1], "float32"), strict.arange(3)).tolist() == [1e9, 0, 0]


def test_a_class_may_have_a_timeout_of_its_own():
    @opserve.register("asks_elsewhere")
    class AsksElsewhere(opserve.Operator):
        timeout = (3, 27)  # for its own connections

        def forward(self, env, inputs, aux):
            return inputs

    assert opserve.get_op("asks_elsewhere")(np.ones(2)).tolist() == [1, 1]
