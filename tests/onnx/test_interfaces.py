"""A model's inputs and weights, whatever their types, stay what they were when it is exported."""

import numpy as np
import onnx
import pytest

import opserve
from opserve.dialects.mxnet.files.symbol import read_symbol, write_symbol
from tests.onnx.models import runtimes, saved, written
from tests.tracing.compare import assert_same

X = np.float32([-1, -2, 3, 4])
DEFAULTS = """g (float[N] x, float[M] w, int64[2] shape = {2, 2}, float idle = {7})
    => (float[A, B] y) { twice = Add(w, w)  s = Add(x, twice)  y = Reshape(s, shape) }"""
OTHERS = {"w": np.float32([5]), "shape": np.int64([1, 4]), "idle": np.array(0, "float32")}


def as_stored(graph):
    again = read_symbol(write_symbol(graph))
    again.args |= graph.args
    return again


def with_python_after(graph):
    graph.outputs = [graph.trace(lambda y: y.T.T * 1, graph.outputs[0])]
    return graph


def spliced(graph):
    outer = opserve.Graph()
    outer.outputs = list(outer.add_graph(graph).values())
    return outer


def optimized(graph):
    return opserve.apply_pass("optimize", graph)


@pytest.mark.parametrize("edit", [as_stored, with_python_after, optimized])
def test_callers_may_replace_a_default(tmp_path, edit):
    graph = edit(opserve.load(path := written(tmp_path, DEFAULTS, w=X)))
    model, again = opserve.compile(graph, threads=1), saved(graph, tmp_path)
    for inputs in {"x": X}, {"x": X, **OTHERS}:
        assert_same(model.run(inputs).values(), runtimes(path, inputs))
        assert_same(runtimes(again, inputs), runtimes(path, inputs))
    with pytest.raises(opserve.InvalidInput, match="'w' is float64, but the model takes float32"):
        model(x=X, w=np.ones(4))


def test_before_ir_4_an_initializer_is_a_constant(tmp_path):
    model = onnx.load(path := written(tmp_path, DEFAULTS, 8, w=X))
    model.ir_version = 3
    onnx.save(model, path)
    assert [x.name for x in onnx.load(saved(opserve.load(path), tmp_path)).graph.input] == ["x"]


@pytest.mark.parametrize("edit", [as_stored, spliced, optimized])
@pytest.mark.parametrize(
    "text",
    [
        "g (bfloat16[4] x) => (float[4] y) { y = Cast<to = 1>(x) }",
        "g (string[4] x) => (string[4] y) { y = Identity(x) }",
        "g (seq(float[4]) x) => (int64 y) { y = SequenceLength(x) }",
        "g (optional(seq(float[4])) x) => (bool y) { y = OptionalHasElement(x) }",
        "g (bfloat16[1] x = {16256}) => (float[1] y) { y = Cast<to = 1>(x) }",
    ],
)
def test_an_input_of_a_type_that_we_lack(tmp_path, text, edit):
    path = written(tmp_path, text, 21)
    before, after = (onnx.load(x).graph for x in (path, saved(edit(opserve.load(path)), tmp_path)))
    assert (after.input, after.initializer) == (before.input, before.initializer)
    assert edit is spliced or after.output == before.output


@pytest.mark.parametrize("edit", [as_stored, spliced])
@pytest.mark.parametrize(
    ("text", "x"),
    [
        ("g (seq(float[4]) x) => (float[4] y) { y = ConcatFromSequence<axis = 0>(x) }", [X]),
        ("g (float[4] x) => (float[4] y) { h = Cast<to = 16>(x)  y = Cast<to = 1>(h) }", X),
        ("g (float[N, 4] x) => (float[4] y) { y = Squeeze(x) }", X[None]),
    ],
)
def test_python_after_a_model_whose_shapes_only_its_file_knows(tmp_path, text, x, edit):
    graph = edit(opserve.load(written(tmp_path, text, 13)))
    graph.outputs = [graph.trace(np.negative, graph.outputs[0])]
    assert_same(runtimes(saved(graph, tmp_path), {"x": x}), [-X])


def of_type(number, name):
    return onnx.numpy_helper.from_array(X.astype(onnx.helper.tensor_dtype_to_np_dtype(number)), name)


def with_external_data(model, path):
    options = {"size_threshold": 0, "convert_attribute": True, "location": "weights"}
    onnx.save(model, path, save_as_external_data=True, **options)
    return path


@pytest.mark.parametrize("edit", [as_stored, spliced, optimized])
def test_external_weights_of_a_type_that_we_lack(tmp_path, edit):
    text = """g (float[4] x, bool c) => (float[4] y) {
        k = Constant<value = float {0}>()
        a = Cast<to = 1>(k)
        b = DequantizeLinear(w, half)
        e = If(c) <then_branch = t () => (float[4] o) { o = Cast<to = 1>(v) },
                   else_branch = f () => (float[4] o) { o = Neg(x) }>
        y = Sum(x, a, b, e)
    }"""
    model = onnx.load(path := written(tmp_path, text, 21, half=np.float32(0.5)))
    model.graph.initializer.append(of_type(onnx.TensorProto.INT4, "w"))
    model.graph.node[0].attribute[0].t.CopyFrom(of_type(onnx.TensorProto.BFLOAT16, "k"))
    model.graph.node[3].attribute[0].g.initializer.append(of_type(onnx.TensorProto.BFLOAT16, "v"))
    again = saved(edit(opserve.load(with_external_data(model, path))), tmp_path)
    assert_same(runtimes(again, {"x": X, "c": np.array(True)}), [3.5 * X])
    assert "w" in [x.name for x in onnx.load(again).graph.initializer]


def test_a_sparse_weight_of_a_type_that_we_lack(tmp_path):
    text = "g () => (float[9] y) { w = Constant<value = float {0}>()  y = Cast<to = 1>(w) }"
    model = onnx.load(path := written(tmp_path, text))
    places = onnx.numpy_helper.from_array(np.int64([0, 2, 4, 8]))
    sparse = onnx.helper.make_sparse_tensor(of_type(onnx.TensorProto.BFLOAT16, "w"), places, [9])
    model.graph.node[0].attribute[0].CopyFrom(onnx.helper.make_attribute("sparse_value", sparse))
    onnx.save(model, path)
    assert onnx.load(saved(opserve.load(path), tmp_path)).graph.node[0].attribute[0].sparse_tensor == sparse


def test_a_missing_operator_keeps_its_version_data_and_what_its_graph_reads(tmp_path):
    text = """g (float[4] x) => (float[4] y) {
        n = Neg(w)
        y = example.Unheard<table = float {0}, body = b () => (float[4] o) { o = Add(x, n) }>(x)
    }"""
    model = onnx.load(path := written(tmp_path, text, w=X))
    model.opset_import[1].version = 4
    model.graph.node[1].attribute[0].t.CopyFrom(table := of_type(onnx.TensorProto.FLOAT, "table"))
    graph = spliced(optimized(opserve.load(with_external_data(model, path))))
    again = onnx.load(saved(graph, tmp_path))
    assert ("example", 4) in [(x.domain, x.version) for x in again.opset_import]
    assert again.graph.node[-1].attribute[0].t == table
    (folded,) = again.graph.initializer
    assert again.graph.node[-1].attribute[1].g.node[0].input == ["x", folded.name]


def test_external_data_must_be_as_long_as_its_tensor(tmp_path):
    model = onnx.load(path := written(tmp_path, "g () => (float[4] y) { y = Add(v, w) }", v=X, w=X))
    model = onnx.load(with_external_data(model, path), load_external_data=False)
    model.graph.initializer[0].external_data[-1].value = "8"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(opserve.InvalidGraph, match="needs 16 bytes, and its length is 8"):
        opserve.load(path)


def test_dimensions_whose_names_differ_only_in_signs_are_two(tmp_path):
    model = onnx.load(path := written(tmp_path, "g (float[A, B] x) => (float[A, B] y) { y = Neg(x) }"))
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ["n+1", "n-1"], strict=True):
        dim.dim_param = name
    onnx.save(model, path)
    graph = opserve.load(path)
    graph.outputs = [graph.trace(lambda y: y / y.shape[1], graph.outputs[0])]
    assert_same(runtimes(saved(graph, tmp_path), {"x": X[None]}), [-X[None] / 4])


def test_a_server_takes_another_value_for_a_default(tmp_path, server, client):
    model = client.put_graph("defaults", opserve.load(path := written(tmp_path, DEFAULTS, w=X)))
    assert [x.name for x in model.info().inputs] == ["x"]
    want = runtimes(path, {"x": X, **OTHERS})
    assert_same(model.run({"x": X, **OTHERS}).values(), want)
    tensors = [
        {"name": name, "datatype": "FP32", "shape": list(x.shape), "data": x.tolist()}
        for name, x in {"x": X, "w": OTHERS["w"]}.items()
    ]
    (output,) = server.post("/v2/models/defaults/infer", inputs=tensors).json()["outputs"]
    assert output["data"] == want[0].ravel().tolist()
    path.write_bytes(server.http.get("/v1/graphs/defaults/file", params={"format": "onnx"}).content)
    assert_same(runtimes(path, {"x": X, **OTHERS}), want)
    server.http.delete("/v1/graphs/defaults").raise_for_status()
