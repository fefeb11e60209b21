"""Strings and bytes: on the wire, in operators, in graphs and in the store."""

import base64
import zlib

import msgpack
import numpy as np
import onnx
import pytest

import opserve
from opserve.base.limits import limits
from tests.tracing.compare import on_stand_in_gpu

STRING = np.dtypes.StringDType()
LINES = ["one two", "", "naïve 日本語 🙂\0", "NaN"]
BLOBS = [b"\0\xff\0\0", b"", b"plain"]


def same(got, items, dtype):
    assert got.dtype == dtype and got.tolist() == items


@pytest.mark.parametrize(
    ("given", "items", "dtype"),
    [
        (LINES, LINES, STRING),
        (["NaN"], ["NaN"], STRING),
        ("alone", "alone", STRING),
        (np.array([["a", "bc"], ["d", "e"]]).T, [["a", "d"], ["bc", "e"]], STRING),
        (np.array(LINES, object), LINES, STRING),
        (np.array([], STRING), [], STRING),
        (BLOBS, BLOBS, object),
        (b"\0", b"\0", object),
        (np.array([b"a", b"bc"]), [b"a", b"bc"], object),
    ],
)
def test_text_comes_back_as_it_went(client, given, items, dtype):
    same(client.op("echo")(given), items, dtype)
    same(opserve.get_op("echo")(given), items, dtype)


def test_operators_on_text(client):
    same(client.op("count_words")(["one two", "three"]), [2, 1], "int64")
    same(client.op("count_words")([]), [], "int64")
    same(client.op("unzip_text")([zlib.compress(x.encode()) for x in LINES]), LINES, STRING)
    assert client.op("unzip_text").infer_shape((3,), dtypes=["bytes"]).output_dtypes == [STRING]
    y, backward = client.op("words_times").vjp(["a b c", "d"], [2.0, 5.0])
    assert y.tolist() == [6, 5] and backward([1, 1])[0] is None and backward([1, 1])[1].tolist() == [3, 1]


def test_the_wire(server):
    def echoed(tensor):
        return server.post("/v1/ops/echo/forward", inputs=[tensor]).json()["outputs"][0]

    strings = {"dtype": "string", "shape": [2, 2], "data": LINES}
    blobs = {"dtype": "bytes", "shape": [3], "data": [base64.b64encode(x).decode() for x in BLOBS]}
    assert echoed(strings) == echoed([LINES[:2], LINES[2:]]) == strings and echoed(blobs) == blobs
    assert echoed(["NaN", 1])["dtype"] == echoed(["NaN"])["dtype"] == "float32"
    tensors = [strings, blobs | {"data": BLOBS}]
    for tensor in tensors:
        body, headers = msgpack.packb({"inputs": [tensor]}), {"content-type": "application/msgpack"}
        reply = server.http.post("/v1/ops/echo/forward", content=body, headers=headers)
        assert msgpack.unpackb(reply.content)["outputs"] == [tensor]


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        ({"dtype": "string", "shape": [2], "data": ["a"]}, "takes 2 items, got 1"),
        ({"dtype": "string", "shape": [1], "data": [1]}, "1 is not a value of string"),
        ({"dtype": "string", "shape": [1], "data": "YQ=="}, "must be a flat list"),
        ({"dtype": "bytes", "shape": [1], "data": ["!"]}, "isn't base64"),
        (["a", 1], "1 is not a value of string"),
        ([["a"], ["b", "c"]], "equally long"),
    ],
)
def test_bad_text_is_refused(server, tensor, problem):
    reply = server.post("/v1/ops/echo/forward", inputs=[tensor])
    assert reply.status_code == 422 and problem in reply.json()["error"]["message"]


@pytest.mark.parametrize("given", [[["a"]], [[b"a"]]])
@pytest.mark.parametrize("name", ["relu", "_copy", "np::exp", "_np_sum", "traced_double", "plain_tanh"])
def test_a_numeric_operator_says_so(client, name, given):
    with pytest.raises(
        opserve.InvalidInput, match=rf"has the dtype {'string' if given == [['a']] else 'bytes'}"
    ):
        client.op(name)(given)


def test_a_surrogate_is_refused():
    with pytest.raises(opserve.InvalidInput, match="UTF-8"):
        opserve.get_op("echo")(["\ud800"])


@pytest.mark.slow
def test_text_counts_by_its_length(start, monkeypatch):
    client = start("--max-call-bytes", "64KiB").client()
    assert len(client.op("repeat_text", times=30_000)("é").item()) == 30_000
    with pytest.raises(opserve.TooLarge, match="80,0"):
        client.op("repeat_text", times=40_000)("é")
    monkeypatch.setattr(limits, "memory", 1000)
    with pytest.raises(opserve.TooLarge):
        opserve.get_op("repeat_text")("é", times=600)


def tokenizer_and_model(folder):
    """Text goes to a plugin, whose width depends on the values, and from there to ONNX's nodes."""
    table = np.random.default_rng(0).random((50, 4), "float32")
    source = """<ir_version: 8, opset_import: ["": 13]>
    model (int64[N, L] ids, float[50, 4] table) => (float[N, 4] pooled) {
        rows = Gather(table, ids)
        pooled = ReduceMax<axes = [1], keepdims = 0>(rows)
    }"""
    onnx.save(onnx.parser.parse_model(source), folder / "model.onnx")
    graph = opserve.Graph()
    ids = graph.add("hash_words", graph.input("text", ("N",), "string"), buckets=50)
    inputs = {"ids": ids, "table": graph.alloc_arg("table", table)}
    graph.outputs = [graph.add_graph(opserve.load(folder / "model.onnx"), inputs)["pooled"]]
    return graph, lambda lines: table[opserve.get_op("hash_words")(lines, buckets=50)].max(axis=1)


def test_a_tokenizer_feeds_a_model(client, server, tmp_path):
    graph, expected = tokenizer_and_model(tmp_path)
    opserve.save(graph, tmp_path / "whole.onnx")
    opserve.save(graph, tmp_path / "whole.json", tmp_path / "whole.params")
    saved = (
        opserve.load(tmp_path / "whole.onnx"),
        opserve.load(tmp_path / "whole.json", tmp_path / "whole.params"),
    )
    stored = client.put_graph("sentences", graph)
    assert [(x.name, x.dtype) for x in stored.info().inputs] == [("text", "string")]
    optimized = stored.apply_passes("optimize", save_as="sentences_optimized")
    for model in stored, optimized, on_stand_in_gpu(graph), *map(opserve.compile, (graph, *saved)):
        for lines in ["a b c", "d"], ["e", "f g"], ["NaN"]:
            np.testing.assert_array_equal(model(text=lines), expected(lines))
        assert model.vjp(text=["a"], wrt=["table"])[1](np.ones((1, 4), "float32"))["table"].sum() == 4
        with pytest.raises(opserve.InvalidInput, match="is bytes, but the model takes string"):
            model(text=[b"a"])
    reply = server.post("/v1/graphs/sentences/forward", inputs={"text": ["NaN"]}).json()
    np.testing.assert_array_equal(np.float32(reply["outputs"][0]["data"]), expected(["NaN"])[0])


def test_text_parameters_and_outputs(client):
    graph = opserve.Graph()
    words, blobs = graph.alloc_arg("words", LINES), graph.alloc_arg("blobs", BLOBS)
    graph.outputs = [
        graph.add("look_up", graph.input("text", dtype="string"), words),
        graph.add("echo", blobs),
    ]
    stored = client.put_graph("vocabulary", graph)
    for model in (
        stored,
        opserve.compile(stored.download()),
        opserve.compile(client.apply_pass("optimize", graph)),
    ):
        places, echoed = model(text=["NaN", ""])
        assert places.tolist() == [3, 1]
        same(echoed, BLOBS, object)


def test_a_node_may_read_the_shape_of_text(tmp_path):
    graph = opserve.Graph()
    graph.outputs = [
        graph.trace(np.zeros_like, graph.add("hash_words", graph.input("text", ("N",), "string"), buckets=9))
    ]
    opserve.save(graph, tmp_path / "zeros.onnx")
    for model in graph, opserve.load(tmp_path / "zeros.onnx"):
        assert opserve.compile(model)(text=["a b"]).tolist() == [[0, 0]]


def test_a_numeric_node_says_so():
    for op in "relu", "np::exp", "_np_sum":
        graph = opserve.Graph()
        graph.outputs = [graph.add(op, graph.input("data"))]
        with pytest.raises(opserve.InvalidInput, match="string"):
            opserve.compile(graph)(data=["a"])


@pytest.mark.parametrize(("lines", "empty"), [(["a b"], ""), ([b"a b"], b"")])
def test_the_gradient_of_a_graphs_text_is_empty_text(client, lines, empty):
    graph = opserve.Graph()
    graph.outputs = [graph.add("words_times", graph.input("text"), graph.input("weight"))]
    for model in client.put_graph("weighted_words", graph), opserve.compile(graph):
        grads = model.vjp(text=lines, weight=[3])[1]([1])
        assert {name: grad.tolist() for name, grad in grads.items()} == {"text": [empty], "weight": [2]}
