"""A model's own functions, as ONNX's IR describes them."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.base.limits import limits
from tests.onnx.models import check, runtimes, saved, written
from tests.tracing.compare import assert_same, floats

X = floats(2, 2, 3, low=-1.5)


def with_functions(folder, nodes, *functions, opset=18, own_opset=18):
    head = f'<domain: "local", opset_import: ["": {own_opset}, "local": 1, "other": 3]>'
    graph = f"g (float[2, 2, 3] x) => (float[2, 2, 3] y) {{ {nodes} }}"
    return written(folder, graph + "".join(head + text for text in functions), opset)


def answers(path, want):
    graph = opserve.load(path)
    assert_same([opserve.compile(graph, threads=1)(x=X)], [want])
    assert_same(runtimes(saved(graph, path.parent), {"x": X}), [want])


LEAKY = "leaky<a: float = 0.5>(x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }"
BRANCHING = """f<a: float = 0.25>(x) => (y) {
    yes = Constant<value = bool {1}>()
    y = If(yes) <
        then_branch = t () => (float[2, 2, 3] z) { z = local.leaky<a: float = @a>(x) },
        else_branch = e () => (float[2, 2, 3] z) { z = Neg(x) }>
}"""


@pytest.mark.parametrize(
    ("call", "function", "slope"),
    [
        ("local.leaky", "", 0.5),
        ("local.leaky<a = 2.0>", "", 2),
        ("local.f", "f<a>(x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }", 0.01),
        ("local.f", "f<b>(x) => (y) { y = local.leaky<a: float = @b>(x) }", 0.5),
        ("local.f", "f<b: float = 3.0>(x) => (y) { y = local.leaky<a: float = @b>(x) }", 3),
        ("local.f", BRANCHING, 0.25),
    ],
)
def test_an_attribute_is_the_calls_or_the_default_or_left_out(tmp_path, call, function, slope):
    path = with_functions(tmp_path, f"y = {call}(x)", LEAKY, *filter(None, [function]))
    answers(path, np.where(X > 0, X, slope * X))


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


@pytest.mark.parametrize(("opset", "own_opset"), [(11, 18), (18, 11)])
def test_a_function_has_its_own_operator_set(tmp_path, opset, own_opset):
    nodes, function = "s = local.f(x)  t = Softmax(x)  y = Sub(s, t)", "f(x) => (y) { y = Softmax(x) }"
    path = with_functions(tmp_path, nodes, function, opset=opset, own_opset=own_opset)
    answers(path, np.sign(own_opset - opset).item() * (softmax(X, 2) - softmax(X, (1, 2))))


def test_only_a_function_may_import_a_domain(tmp_path):
    path = with_functions(tmp_path, "y = local.f(x)", "f(x) => (y) { s = Softmax(x)  y = other.Unheard(s) }")
    model = onnx.load(path)
    del model.opset_import[0]
    onnx.save(model, path)
    graph = opserve.load(path)
    assert_same(opserve.compile(graph).run({"x": X}, outputs=["s__1"]).values(), [softmax(X, 2)])
    again = onnx.load(saved(graph, tmp_path))
    assert {("", 18), ("other", 3)} <= {(x.domain, x.version) for x in again.opset_import}
    assert not any(node.metadata_props for node in again.graph.node)


def test_optional_inputs_unused_outputs_and_names_that_clash(tmp_path):
    function = "f(x, low, high) => (unused, y) { t = Clip(x, low, high)  unused = Abs(t)  y = Neg(t) }"
    nodes = (
        't__1 = ReduceMean<keepdims = 0>(x)  u, t = local.f(x, "", t__1)  v, w = local.f(t)  y = Add(w, t__1)'
    )
    check(with_functions(tmp_path, nodes, function), x=X)


def test_an_output_that_is_an_input(tmp_path):
    answers(with_functions(tmp_path, "n = Neg(x)  y = local.f(n)", "f(x) => (x) { unused = Abs(x) }"), -X)


def test_a_graph_that_is_an_attribute_reads_its_callers_values(tmp_path):
    function = """f<g>(x) => (y) {
        t = Abs(x)
        yes = Constant<value = bool {1}>()
        z = If(yes) <then_branch: graph = @g, else_branch: graph = @g>
        y = Add(z, t)
    }"""
    nodes = "t = Neg(x)  y = local.f<g = b () => (float[2, 2, 3] o) { o = local.leaky(t) }>(x)"
    answers(with_functions(tmp_path, nodes, function, LEAKY), np.where(X < 0, -X, -X / 2) + abs(X))


def test_copies_of_a_functions_constants_are_held_to_the_limit_on_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "memory", 100_000)
    heavy = f"f0(x) => (y) {{ y = Constant<value_floats = {[0.5] * 1000}>() }}"
    doubling = [f"f{n + 1}(x) => (y) {{ t = local.f{n}(x)  y = local.f{n}(t) }}" for n in range(8)]
    with pytest.raises(opserve.TooLarge, match="to inline its functions"):
        opserve.load(with_functions(tmp_path, "y = local.f8(x)", heavy, *doubling))
