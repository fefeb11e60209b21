"""/v2, through Triton's client."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from tests.graphs import assert_close, floats, network

http = pytest.importorskip("tritonclient.http")
utils = pytest.importorskip("tritonclient.utils")

pytestmark = pytest.mark.doors("serve", slow=["app"])

IMAGE = floats(2, 3, 60, 60)
EITHER_FORM = pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])


@pytest.fixture
def triton(server):
    with http.InferenceServerClient(f"127.0.0.1:{server.port}") as connection:
        yield connection


@pytest.fixture
def store(client):
    """Stores graphs for the length of a test."""
    names = set()

    def stored(name, graph, **batching):
        names.add(name)
        return client.put_graph(name, graph, **batching)

    yield stored
    for name in names:
        client.delete_graph(name)


def infer(triton, model, inputs, binary=True, outputs=(), **parameters):
    """The outputs by name."""
    tensors = [
        http.InferInput(name, x.shape, utils.np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for name, x in inputs.items()
    ]
    wanted = [http.InferRequestedOutput(name, binary) for name in outputs]
    result = triton.infer(model, tensors, outputs=wanted, parameters=parameters)
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def together(server, model, *requests):
    """Each request from a client of its own, at once. A failure is given in place of its outputs."""

    def call(inputs, options):
        with http.InferenceServerClient(f"127.0.0.1:{server.port}") as triton:
            return infer(triton, model, inputs, **options)

    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(call, *request) for request in requests]
    return [future.exception() or future.result() for future in futures]


def graph_of(op, dtype=None, shape=None, **kwargs):
    graph = opserve.Graph()
    results = graph.add(op, graph.input("x", shape, dtype), name="y", **kwargs)
    graph.outputs = list(results) if isinstance(results, tuple) else [results]
    return graph


def described(triton, model, **query):
    metadata = triton.get_model_metadata(model, query_params=query)
    return [
        [(x["name"], x["datatype"], x["shape"]) for x in metadata[side]] for side in ("inputs", "outputs")
    ]


def test_the_server(server, triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    assert server.http.get("/v2/").json() == triton.get_server_metadata()
    with pytest.raises(http.InferenceServerException, match=r"no model named 'soft_dens'.*'soft_dense'"):
        triton.get_model_metadata("soft_dens")


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, None), (True, "gzip"), (False, "deflate")]
)
def test_a_graph_runs(triton, store, binary, compression):
    store("triton", network())
    data = http.InferInput("data", IMAGE.shape, "FP32").set_data_from_numpy(IMAGE, binary_data=binary)
    expected = opserve.compile(network()).run({"data": IMAGE}, outputs=["relu_output", "softmax_output"])
    wanted = [
        http.InferRequestedOutput("relu_output", binary),
        http.InferRequestedOutput("softmax_output", not binary),
    ]
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = triton.infer("triton", [data], outputs=wanted, request_id="7", **options)
    assert_close(map(result.as_numpy, expected), expected.values())
    assert result.get_response()["id"] == "7"
    assert triton.infer("triton", [data], "1").as_numpy("softmax_output").shape == (2, 5)
    with pytest.raises(http.InferenceServerException, match=r"missing input.*'data'"):
        triton.infer("triton", [])


@EITHER_FORM
def test_an_operator_runs_with_the_parameters_as_kwargs(triton, binary):
    x, w = floats(2, 3), floats(4, 3, seed=1)
    (y,) = infer(
        triton, "soft_dense", {"weight": w, "data": x}, binary, ["output"], units=4, limit=0.5
    ).values()
    assert_close([y], [0.5 * np.tanh(2 * x @ w.T)])
    assert_close(infer(triton, "Concat", {"arg1": w, "arg0": x}, binary, dim=0).values(), [np.vstack([x, w])])
    assert_close(infer(triton, "sum", {"data": x}, binary, axis="(0, 1)").values(), [x.sum().reshape(1)])
    tallied = infer(triton, "tally", {"data": np.int8([3, 1, 3])}, binary, ["counts"])
    assert {name: counts.tolist() for name, counts in tallied.items()} == {"counts": [1, 2]}


def test_parameters_for_the_server_are_no_kwargs(triton):
    data = http.InferInput("data", [1], "FP32").set_data_from_numpy(np.float32([-1]))
    result = triton.infer("relu", [data], priority=1, timeout=1000, sequence_id=5)
    assert result.as_numpy("output") == [0]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["data", "weight"], {}, "kwarg 'units'.* is required"),
        (["data", "weight"], {"units": 2, "limt": 1}, "no kwarg named 'limt'"),
        (["data", "weights"], {"units": 2}, "no input named 'weights'.*'data', 'weight'"),
        (["weight"], {"units": 2}, "input 'data' is missing"),
        (["data", "weight"], {"units": 2, "outputs": ["y"]}, "no output named 'y'.*'output'"),
    ],
)
def test_a_wrong_call_of_an_operator(triton, inputs, options, message):
    with pytest.raises(http.InferenceServerException, match=message) as caught:
        infer(triton, "soft_dense", dict.fromkeys(inputs, floats(2, 2)), **options)
    assert caught.value.status() == "422"


def test_a_stored_graph_wins_over_an_operator(triton, client):
    client.put_graph("relu", graph_of("negative"))
    try:
        assert infer(triton, "relu", {"x": np.float32([2])}, unread=1) == {"y_output": [-2]}
        assert described(triton, "relu")[0] == [("x", "FP32", [-1])]
    finally:
        client.delete_graph("relu")
    assert infer(triton, "relu", {"data": np.float32([2])}) == {"output": [2]}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_numbers_that_json_lacks(triton, dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0.1], dtype)
    np.testing.assert_array_equal(infer(triton, "negative", {"data": x}, False, ["output"])["output"], -x)


def test_nan_in_a_string_stays(server):
    body = (
        r'{"id": "\\\" NaN", "inputs": [{"name": "data", "datatype": "FP32", "shape": [1], "data": [NaN]}]}'
    )
    assert server.http.post("/v2/models/relu/infer", content=body).json()["id"] == '\\" NaN'
    assert server.http.post("/v2/models/relu/infer", content=body[:-1]).status_code == 400


def test_a_graphs_metadata_has_true_dtypes(triton, store):
    for graph, outputs in [
        (network(), [("softmax_output", "FP32", [-1])]),
        (graph_of("smooth", "float64"), [("y_output", "FP64", [-1])]),
        (graph_of("_np_any"), [("y_output", "BOOL", [-1])]),
        (graph_of("padded_codes", "string", (3,)), [("y_output", "UINT8", [3, -1])]),
        (graph_of("tally"), [("y_values", "UNKNOWN", [-1]), ("y_counts", "UNKNOWN", [-1])]),
        (graph_of("np::negative", "complex64", ("N", 2)), [("y_output", "COMPLEX64", [-1, 2])]),
    ]:
        store("typed", graph)
        assert described(triton, "typed")[1] == outputs


def test_an_operators_metadata(triton):
    matrix = ("FP32", [-1, -1])
    assert described(triton, "soft_dense") == [
        [("data", *matrix), ("weight", *matrix)],
        [("output", *matrix)],
    ]
    assert described(triton, "soft_dense", units=4)[1] == [("output", "FP32", [-1, 4])]
    assert described(triton, "smooth") == [[("field", "FP32", [-1])], [("output", "FP32", [-1])]]
    assert described(triton, "padded_codes") == [[("text", "UNKNOWN", [-1])], [("output", "UINT8", [-1, -1])]]
    assert described(triton, "_random_randint")[1][0][1] == "UNKNOWN"
    assert described(triton, "_random_randint", low=0, high=9)[1][0][1] == "INT32"
    assert [name for name, *_ in described(triton, "Concat", num_args=2)[0]] == ["arg0", "arg1"]
    with pytest.raises(http.InferenceServerException, match="give 'num_args' in the query"):
        described(triton, "Concat")


def test_the_configuration(triton, store):
    store("configured", graph_of("type_names", "string", ("N",)), batch_size=8, batch_wait=0.25)
    assert triton.get_model_config("configured", "1") == {
        "name": "configured",
        "platform": "opserve",
        "max_batch_size": 0,
        "input": [{"name": "x", "data_type": "TYPE_STRING", "dims": [-1]}],
        "output": [{"name": "y_output", "data_type": "TYPE_STRING", "dims": [-1]}],
        "dynamic_batching": {"max_queue_delay_microseconds": 250_000},
        "parameters": {"batch_size": {"string_value": "8"}},
    }
    store("padded", graph_of("padded_codes", "string", ("N",)))
    assert triton.get_model_config("padded")["output"] == [
        {"name": "y_output", "data_type": "TYPE_UINT8", "dims": [-1, -1]}
    ]
    config = triton.get_model_config("tally")
    assert "dynamic_batching" not in config and config["output"][0]["data_type"] == "TYPE_INVALID"


def test_a_model_without_its_weights_or_operators_is_not_ready(server, triton, store):
    unweighted = network()
    unweighted.args, unweighted.aux = {}, {}
    store("whole", network())
    store("unweighted", unweighted)
    store("unknown", graph_of("relu"))
    symbol = server.http.get("/v1/graphs/unknown").json()["symbol"]
    symbol["nodes"][-1]["op"] = "nobody_has_this"
    server.http.delete("/v1/graphs/unknown")
    server.http.put("/v1/graphs/unknown", json={"symbol": symbol}).raise_for_status()
    index = {entry["name"]: entry for entry in triton.get_model_repository_index()}
    for name, reason in [
        ("whole", ""),
        ("soft_dense", ""),
        ("unweighted", "missing weights"),
        ("unknown", "missing operators"),
    ]:
        assert triton.is_model_ready(name) == triton.is_model_ready(name, "1") == (not reason)
        assert index[name]["state"] == ("UNAVAILABLE" if reason else "READY")
        assert index[name]["reason"].partition(":")[0] == reason
    assert triton.is_model_ready("relu")
    assert not triton.is_model_ready("absent") and not triton.is_model_ready("whole", "2")


def test_an_operators_calls_are_batched(server, triton):
    row = np.ones((1, 2), "float32")
    infer(triton, "scaled_in_fours", {"data": row})  # the server learns from it that this one batches
    before = server.metric("batch_size_count")
    one, two, other, bad = together(
        server,
        "scaled_in_fours",
        ({"data": row}, {}),
        ({"data": np.float32([[2, 3], [4, 5]])}, {"binary": False, "outputs": ["sums", "scaled"]}),
        ({"data": row}, {"by": 7}),
        ({"data": row[0]}, {}),
    )
    assert [[(name, x.tolist()) for name, x in result.items()] for result in (one, two, other)] == [
        [("scaled", [[1, 1]]), ("sums", [2])],
        [("sums", [5, 9]), ("scaled", [[2, 3], [4, 5]])],
        [("scaled", [[7, 7]]), ("sums", [2])],
    ]
    assert server.metric("batch_size_count") - before == 3
    assert bad.status() == "422"


def test_the_statistics_of_a_batched_graph(server, triton, store):
    def statistics():
        (found,) = triton.get_inference_statistics("counted", "1")["model_stats"]
        assert found in triton.get_inference_statistics()["model_stats"]
        counts = {name: figures["count"] for name, figures in found["inference_stats"].items()}
        return found, (found["inference_count"], found["execution_count"], counts["success"], counts["fail"])

    model = store("counted", graph_of("negative"), batch_size=2, batch_wait=1)
    assert statistics()[1] == (0, 0, 0, 0)
    began = time.time()
    with pytest.raises(http.InferenceServerException):
        triton.infer("counted", [])
    model(x=[[1]])
    infer(triton, "counted", {"x": floats(1, 2)})
    rows = [floats(1, 2, seed=seed) for seed in range(2)]
    results = together(server, "counted", *[({"x": row}, {}) for row in rows])
    assert_close([result["y_output"] for result in results], [-row for row in rows])
    found, counts = statistics()
    assert counts == (4, 3, 4, 1) and began <= found["last_inference"] / 1000 <= time.time()
    ns = {name: figures["ns"] for name, figures in found["inference_stats"].items()}
    assert ns["fail"] > 0 and 0 < ns["success"] < 2e9 * (time.time() - began)
    assert 0 < ns["compute_infer"] < ns["success"] + ns["fail"] > ns["queue"] > 0
    with pytest.raises(http.InferenceServerException, match="no model named"):
        triton.get_inference_statistics("absent")


@EITHER_FORM
def test_bytes_reach_an_operator_unless_its_graph_declares_strings(triton, store, binary):
    def names(model, name, output):
        result = infer(triton, model, {name: np.array(["né", ""], object)}, binary, [output])
        return [item.decode() if binary else item for item in result[output]]

    store("strings", graph_of("type_names", "string"))
    store("bytes", graph_of("type_names", "bytes"))
    assert names("strings", "x", "y_output") == ["str of 2", "str of 0"]
    assert (
        names("bytes", "x", "y_output")
        == names("type_names", "items", "output")
        == ["bytes of 3", "bytes of 0"]
    )


def test_bytes_that_are_not_text(triton, store):
    items = np.array([[b"\0\xff", b""], [b"ab", b"c" * 70_000]], object)
    assert infer(triton, "reversed_bytes", {"items": items})["output"].tolist() == [
        [b"\xff\0", b""],
        [b"ba", b"c" * 70_000],
    ]
    assert infer(triton, "reversed_bytes", {"items": items[:0]})["output"].shape == (0, 2)
    with pytest.raises(http.InferenceServerException, match="not UTF-8, so ask for it as binary"):
        infer(triton, "reversed_bytes", {"items": np.array(["é"], object)}, False, ["output"])
    store("strings", graph_of("type_names", "string"))
    with pytest.raises(http.InferenceServerException, match=r"input 'x'.* not UTF-8"):
        infer(triton, "strings", {"x": items[0]})


@pytest.mark.parametrize(
    ("shape", "data", "status"),
    [
        ([2, 1], [["ab"], ["c"]], 200),
        ([2], ["ab"], 422),
        ([1], [5], 422),
        ([1], b"\2\0\0\0ab", 200),
        ([1], b"\3\0\0\0ab", 422),
        ([1], b"\1\0\0\0ab", 422),
        ([2], b"\2\0\0\0ab\0\0", 422),
        ([2**40], b"\0\0\0\0", 422),
    ],
)
def test_bytes_must_fit_their_shape(server, shape, data, status):
    binary = data if isinstance(data, bytes) else b""
    content = {"parameters": {"binary_data_size": len(data)}} if binary else {"data": data}
    text = json.dumps(
        {"inputs": [{"name": "items", "datatype": "BYTES", "shape": shape, **content}]}
    ).encode()
    headers = {"Inference-Header-Content-Length": str(len(text))}
    reply = server.http.post("/v2/models/reversed_bytes/infer", content=text + binary, headers=headers)
    assert reply.status_code == status
    assert (
        reply.json()["outputs"][0]["data"][0] == "ba" if status == 200 else "'items'" in reply.json()["error"]
    )
