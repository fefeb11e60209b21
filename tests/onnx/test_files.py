"""ONNX files as they arrive, whole or not, and as they leave."""

import io
import pickle
import random
import zipfile

import numpy as np
import onnx
import onnx.parser
import pytest

import opserve
from opserve.dialects.mxnet.files.symbol import read_symbol, write_symbol
from opserve.dialects.onnx.files import writing
from tests.onnx.models import check, runtimes, written
from tests.onnx.test_control import NESTED, RECURRENCE, W, X
from tests.tracing.compare import assert_same, floats

DENSE = """g (float[batch, 3] x) => (float[batch, 400] y) {
    [first] inner = MatMul(x, w)
    half = Constant<value = float {0.5}>()
    [second] y = Mul(inner, half)
}"""
WEIGHT = floats(3, 400).astype("float32")


@pytest.fixture
def path(tmp_path):
    return written(tmp_path, DENSE, w=WEIGHT)


def with_data_at(path, location):
    model = onnx.load(path)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def test_names_dimensions_and_metadata_come_back(path, tmp_path):
    model = onnx.load(path)
    model.producer_name, model.doc_string, model.model_version = "maker", "what it does", 7
    onnx.helper.set_model_props(model, {"labels": "cat, dög"})
    onnx.save(model, path)
    graph = opserve.load(path)
    assert [node.op for node in graph.nodes if not node.is_variable] == ["onnx::MatMul", "onnx::Mul"]
    compiled = opserve.compile(graph)
    assert str(compiled.infer_shape({}).outputs[0][0]) == "batch"
    assert_same(compiled.run({"x": X}, outputs=["inner"]).values(), [X @ WEIGHT])
    sent = read_symbol(write_symbol(graph))
    sent.args |= graph.args
    opserve.save(sent, tmp_path / "again.onnx")
    again = onnx.load(tmp_path / "again.onnx")
    for field in "producer_name", "doc_string", "model_version", "metadata_props":
        assert getattr(again, field) == getattr(model, field)
    assert (again.graph.input, again.graph.output) == (model.graph.input, model.graph.output)
    assert {x.output[0]: x.op_type for x in again.graph.node} == {
        x.output[0]: x.op_type for x in model.graph.node
    }


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"version https://git-lfs.example/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda data: zipped(), "torch.onnx.export"),
        (lambda data: pickle.dumps({}), "pickle"),
        (lambda data: b"\n<!DOCTYPE html>", "web page"),
        (lambda data: b"just some words", "not ONNX"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(opserve.InvalidGraph, match=message):
        opserve.load(path)


def test_external_data_is_read_from_the_models_folder_alone(tmp_path):
    (inside := tmp_path / "model").mkdir()
    for data in tmp_path / "outside", inside / "weights":
        data.write_bytes(WEIGHT.tobytes())
    (inside / "link").symlink_to(tmp_path / "outside")
    (inside / "short").write_bytes(WEIGHT.tobytes()[:-1])
    graph = opserve.load(with_data_at(written(inside, DENSE, w=WEIGHT), "weights"))
    assert_same([graph.args["w"]], [WEIGHT])
    refusals = {
        "../outside": "outside",
        str(tmp_path / "outside"): "outside",
        "link": "link out of",
        "absent": "'absent' isn't in",
        "short": "cut short",
    }
    for location, message in refusals.items():
        with pytest.raises(opserve.InvalidGraph, match=message):
            opserve.load(with_data_at(written(inside, DENSE, w=WEIGHT), location))


def test_a_model_too_large_for_one_file_gets_external_data(path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 1000)
    check(path, x=X)
    assert (
        path.with_name("saved.onnx").stat().st_size < 1000 < path.with_name("saved.onnx.data").stat().st_size
    )
    assert_same([opserve.load(path.with_name("saved.onnx")).args["w"]], [WEIGHT])


def with_functions(folder, *bodies):
    """The graph calls f0."""
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    functions = "".join(f"{head} f{place} (a) => (b) {{ {body} }}" for place, body in enumerate(bodies))
    return written(folder, "g (float[2, 3] x) => (float[2, 3] y) { y = local.f0(x) }" + functions)


def test_functions_are_inlined_within_limits(tmp_path):
    check(with_functions(tmp_path, "c = local.f1(a)  b = local.f1(c)", "b = Add(a, a)"), x=X)
    with pytest.raises(opserve.InvalidGraph, match="calls itself"):
        opserve.load(with_functions(tmp_path, "b = local.f1(a)", "b = local.f0(a)"))
    doubling = [f"c = local.f{place + 1}(a)  b = local.f{place + 1}(c)" for place in range(40)]
    with pytest.raises(opserve.OpserveError, match="nodes"):
        opserve.load(with_functions(tmp_path, *doubling, "b = Neg(a)"))


def test_deep_nesting_is_refused(tmp_path):
    body = "y0 = Neg(x)"
    for depth in range(1, 25):
        other = f"else_branch = e () => (float z{depth}) {{ z{depth} = Abs(x) }}"
        body = f"y{depth} = If(c) <then_branch = t () => (float y{depth - 1}) {{ {body} }}, {other}>"
    with pytest.raises(opserve.InvalidGraph, match="deep"):
        opserve.load(written(tmp_path, f"g (float x, bool c) => (float y24) {{ {body} }}"))


def test_a_model_runs_up_to_a_missing_operator_and_is_written_whole(tmp_path):
    text = """g (float[2, 3] x) => (float[2, 3] y) {
        before = Relu(x)
        text = Cast<to = 8>(before)
        odd = example.Unheard<level = 3>(before)
        y = Neg(odd)
    }"""
    graph = opserve.load(written(tmp_path, text))
    model = opserve.compile(graph)
    assert_same(model.run({"x": X}, outputs=["before"]).values(), [np.maximum(X, 0)])
    with pytest.raises(opserve.MissingOp, match="Unheard"):
        model(x=X)
    opserve.save(graph, tmp_path / "again.onnx")
    assert (
        onnx.load(tmp_path / "again.onnx").graph.node[1] == onnx.load(tmp_path / "model.onnx").graph.node[2]
    )


def test_a_node_of_another_domain_runs_the_plugin_of_its_name(tmp_path):
    text = """g (float[N, 3] x) => (float[N, 3] y) {
        dense = example.soft_dense<units = 3, limit = 2.0>(x, w)
        y = Neg(dense)
    }"""
    y, backward = opserve.compile(opserve.load(written(tmp_path, text, w=W))).vjp({"x": X})
    squashed = np.tanh(X @ W.T / 2)
    assert_same([y, backward(np.ones_like(y))["x"]], [-2 * squashed, (squashed**2 - 1) @ W])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "inputs"), [(DENSE, {"x": X}), (NESTED, {"x": X, "c": np.array(True)}), (RECURRENCE, {"x": X})]
)
def test_a_damaged_file_gives_an_answer_or_one_of_our_errors(tmp_path, text, inputs):
    path, rng = written(tmp_path, text, w=W), random.Random(0)
    whole, ends = path.read_bytes(), set()
    assert runtimes(path, inputs)
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 3, 7, 127, 255, rng.randrange(256)])
        path.write_bytes(data)
        try:
            graph = opserve.load(path)
            opserve.save(opserve.apply_pass("optimize", graph), tmp_path / "saved.onnx")
            opserve.compile(graph, threads=1).run(inputs)
            ends.add(200)
        except opserve.OpserveError as error:
            assert error.status < 500, repr(error)
            ends.add(error.status)
    assert {200, 422} <= ends


@pytest.mark.parametrize(
    ("name", "start", "message"), [("m.onnx.gz", b"\x1f\x8b", "gzip"), ("m.pt", b"\x80\x02", "pickle")]
)
def test_another_format_is_named_under_its_own_suffix(tmp_path, name, start, message):
    (tmp_path / name).write_bytes(start + bytes(40))
    with pytest.raises(opserve.InvalidGraph, match=message):
        opserve.load(tmp_path / name)
