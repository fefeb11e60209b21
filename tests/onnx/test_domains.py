"""Which plugin runs an ONNX node: the one named DOMAIN::TYPE, or else the one named TYPE."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.operators.registry import registry
from tests.onnx.models import saved, written
from tests.tracing.compare import assert_same

X = np.float32([1, 2])
TWO_DOMAINS = """g (float[2] x) => (float[2] y, float[2] z) {
    y = example.Scale<by = 3.0>(x)
    z = local.Scale(x)
}"""
PLUGIN = """
import opserve

@opserve.op(name="example::Scale", shape="(n)->(n)")
def own(x, *, by: float = 2.0):
    return by * x

@opserve.op(name="Scale", shape="(n)->(n)")
def other(x):
    return -x
"""


@pytest.fixture
def define(monkeypatch):
    """Registers plugins that are gone after the test."""
    monkeypatch.setattr(registry, "plugins", dict(registry.plugins))
    monkeypatch.setattr(registry._origins, "_places", {})
    return lambda name, function, **options: opserve.op(name=name, **options)(function)


def scale(x, *, by: float = 2.0):
    return by * x


def run(path, **inputs):
    return list(opserve.compile(opserve.load(path), threads=1).run(inputs).values())


def test_a_plugin_with_a_domain_runs_only_that_domains_nodes(tmp_path, define):
    path = written(tmp_path, TWO_DOMAINS)
    assert opserve.load(path).missing_ops == ["example::Scale", "local::Scale"]
    define("example::Scale", scale)
    assert opserve.load(path).missing_ops == ["local::Scale"]
    define("Scale", lambda x: -x)
    assert_same(run(path, x=X), [3 * X, -X])
    assert_same(run(saved(opserve.load(path), tmp_path), x=X), [3 * X, -X])


def test_it_is_exported_as_a_node_of_its_domain(tmp_path, define):
    define("com.acme::Scale", scale, shape="(n)->(n)")
    graph = opserve.Graph()
    graph.outputs = [graph.add("com.acme::Scale", graph.input("x", (2,), "float32"), by=5)]
    (node,) = onnx.load(path := saved(graph, tmp_path)).graph.node
    assert (node.domain, node.op_type) == ("com.acme", "Scale")
    assert_same(run(path, x=X), [5 * X])


def test_an_edited_kwarg_is_exported(tmp_path, define):
    define("Scale", scale)
    graph = opserve.load(written(tmp_path, TWO_DOMAINS))
    for value in graph.outputs:
        value.node.kwargs["by"] = 7.0
    assert_same(run(saved(graph, tmp_path), x=X), [7 * X, 7 * X])


@pytest.mark.parametrize("name", ["RegexFullMatch", "ai.onnx::RegexFullMatch"])
def test_a_plugin_runs_a_standard_operator_that_we_lack_and_no_other(tmp_path, define, name):
    def matches(x, *, pattern: str):
        return x == pattern

    text = 'g (string[2] x) => (bool[2] y) { m = RegexFullMatch<pattern = "a">(x)  y = Not(m) }'
    path = written(tmp_path, text, 20)
    assert opserve.load(path).missing_ops == ["onnx::RegexFullMatch"]
    define(name, matches, dtypes="bool")
    define("Not", lambda x: x)
    assert run(saved(opserve.load(path), tmp_path), x=["a", "b"])[0].tolist() == [False, True]


def test_a_tensor_attribute_reaches_the_plugin(tmp_path, define):
    def shifted(x, *, by: tuple[float, ...] = (0,)):
        return x + np.float32(by)

    define("Shift", shifted)
    path = written(tmp_path, "g (float[2] x) => (float[2] y) { y = example.Shift<by = float[2] {5, 6}>(x) }")
    assert_same(run(saved(opserve.load(path), tmp_path), x=X), [np.float32([6, 8])])


@pytest.mark.parametrize(
    "name", ["np::scale", "onnx::Relu", "ai.onnx::Relu", "a::b::c", "::a", "a::", "a/b::c"]
)
def test_names_that_cant_be_a_plugins(define, name):
    with pytest.raises(TypeError, match="can't name"):
        define(name, scale)


def test_through_a_server_that_gets_the_plugins_later(tmp_path_factory, start):
    folder = tmp_path_factory.mktemp("domains")
    (folder / "scales.py").write_text(PLUGIN)
    gap = 'g (float[2] x) => (float[2] y) { y = example.Scale("", x) }'
    with start("--workers", 1, plugins=[]) as server, server.client() as client:
        client.put_graph("two", opserve.load(written(folder, TWO_DOMAINS)))
        client.put_graph("gap", opserve.load(written(folder, gap)))
    server = start("--workers", 1, plugins=["--plugin", folder / "scales.py"])
    with server.client() as client:
        assert client.graph("two").info().missing_ops == []
        assert_same(client.graph("two")(x=X), [3 * X, -X])
        assert client.graph("gap").info().missing_ops == ["example::Scale with an input left out"]
        assert_same([client.op("example::Scale", by=4)(X)], [4 * X])
        with pytest.raises(opserve.NotFound):
            client.op("local::Scale")(X)
        tensor = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}
        assert server.post("/v2/models/example::Scale/infer", inputs=[tensor]).json()["outputs"][0][
            "data"
        ] == [2, 4]
        assert "example::Scale" in [entry.name for entry in client.list_ops()]
