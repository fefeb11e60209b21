"""Which plugin runs an ONNX node: the one named DOMAIN::TYPE, or else the one named TYPE."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.api.models import read_model
from opserve.base.arrays import Array
from opserve.dialects.mxnet.files.symbol import write_symbol
from opserve.dialects.onnx.operators.operator import OnnxOperator
from opserve.operators.registry import registry
from tests.onnx.models import check, needing, runtimes, saved, written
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


@pytest.mark.parametrize("name", ["ImageDecoder", "ai.onnx::ImageDecoder"])
def test_a_plugin_runs_a_standard_operator_that_we_lack_and_no_other(tmp_path, define, name):
    def matches(x, *, pixel_format: str):
        return x == pixel_format

    text = 'g (string[2] x) => (bool[2] y) { m = ImageDecoder<pixel_format = "a">(x)  y = Not(m) }'
    path = written(tmp_path, text, 20)
    assert opserve.load(path).missing_ops == ["onnx::ImageDecoder"]
    define(name, matches, dtypes="bool")
    define("Not", lambda x: x)
    opserve.save(opserve.load(path), tmp_path / "saved.onnx")
    assert run(tmp_path / "saved.onnx", x=["a", "b"])[0].tolist() == [False, True]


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


MICROSOFT = "g (float[N] x) => (float[N] y) { y = com.microsoft.FastGelu%s(x) }"
GELU = np.float32([0.841192, 1.954598])


def test_a_built_in_of_another_domain_is_run_and_saved_as_it_came(tmp_path):
    graph = check(written(tmp_path, MICROSOFT % ""), x=X)
    assert graph.outputs[0].node.op == "com.microsoft::FastGelu"
    model = onnx.load(saved(needing(graph, 21), tmp_path))
    assert (model.graph.node[0].domain, model.graph.node[0].op_type) == ("com.microsoft", "FastGelu")
    assert {x.domain: x.version for x in model.opset_import}["com.microsoft"] == 1


def test_only_a_plugin_of_its_full_name_takes_a_built_ins_nodes(tmp_path, define):
    path = written(tmp_path, MICROSOFT % "")
    stored = write_symbol(opserve.load(path))
    define("FastGelu", lambda x: -x)
    assert_same(run(path, x=X), [GELU])
    with pytest.warns(UserWarning, match="shadows"):
        define("com.microsoft::FastGelu", scale)
    assert_same(run(saved(opserve.load(path), tmp_path), x=X), [2 * X])
    assert_same([opserve.compile(read_model(stored))(x=X)], [GELU])


def test_an_attribute_that_we_lack_is_refused_by_name(tmp_path, define):
    path = written(tmp_path, MICROSOFT % "<by = 3.0>")
    graph = read_model(write_symbol(opserve.load(path)))
    assert graph.missing_ops == ["com.microsoft::FastGelu with the attribute by"]
    assert onnx.load(saved(graph, tmp_path)).graph.node == onnx.load(path).graph.node
    define("FastGelu", scale)
    assert_same(run(path, x=X), [3 * X])


@pytest.mark.parametrize("op_type", ["FastGelu", "com.microsoft::FastGelu"])
def test_a_graph_that_was_stored_before_we_had_its_operator_runs(tmp_path, monkeypatch, op_type):
    with monkeypatch.context() as earlier:
        earlier.delitem(registry.builtins, "com.microsoft::FastGelu")
        stored = write_symbol(opserve.load(written(tmp_path, MICROSOFT % "")))
    stored["nodes"][1]["attrs"]["op_type"] = op_type
    graph = read_model(stored)
    assert_same([opserve.compile(graph)(x=X)], [GELU])
    assert_same(runtimes(saved(graph, tmp_path), {"x": X}), [GELU])


def test_lists_and_tensors_of_any_size_are_stored_and_saved_as_they_came(tmp_path, monkeypatch):
    def lookup(
        x,
        *,
        many: Array,
        table: Array,
        words: Array,
        none: Array | None = None,
        few: tuple[str, ...],
        no: tuple[float, ...],
    ):
        return x * many[-1] + table.sum() + len(words[1]) + none.size + len(few)

    monkeypatch.setitem(registry.builtins, "example::Look", OnnxOperator(lookup, "example::Look", {}))
    model = onnx.load(written(tmp_path, "g (float[2] x) => (float[2] y) { y = example.Look(x) }"))
    attributes = [
        onnx.helper.make_attribute("many", [np.inf, *np.arange(300_001.0)]),
        onnx.helper.make_attribute("table", onnx.numpy_helper.from_array(np.eye(3))),
        onnx.helper.make_attribute("words", ["a, b", "é'"]),
        onnx.helper.make_attribute("none", [], attr_type=onnx.AttributeProto.FLOATS),
        onnx.helper.make_attribute("few", ["a, b"]),
        onnx.helper.make_attribute("no", [], attr_type=onnx.AttributeProto.FLOATS),
    ]
    model.graph.node[0].attribute.extend(attributes)
    onnx.save(model, tmp_path / "model.onnx")
    graph = read_model(write_symbol(opserve.load(tmp_path / "model.onnx")))
    assert_same([opserve.compile(graph)(x=X)], [300_000 * X + 6])
    assert list(onnx.load(saved(graph, tmp_path)).graph.node[0].attribute) == attributes


def test_a_stored_input_of_text_is_taken_once_its_readers_take_text(tmp_path, monkeypatch):
    def count(x):
        return np.ones_like(x, "float32")

    def define(**options):
        operator = OnnxOperator(count, "example::Count", {"own_dtype": True, **options})
        monkeypatch.setitem(registry.builtins, "example::Count", operator)

    define()
    graph = opserve.load(written(tmp_path, "g (string[N] x) => (float[N] y) { y = example.Count(x) }"))
    assert read_model(write_symbol(graph)).missing_ops == ["an input of string"]
    define(takes_text=True)
    graph = read_model(write_symbol(graph))
    assert opserve.compile(graph)(x=["a", "b"]).tolist() == [1, 1]
    assert [x.name for x in onnx.load(saved(graph, tmp_path)).graph.input] == ["x"]
