"""The HTTP contract, with plain requests."""

import base64
from unittest.mock import ANY

import msgpack
import numpy as np
import pytest

from opserve.base.arrays import DTYPES
from opserve.dialects.mxnet.files.symbol import write_symbol
from tests.core.test_model_files import PARAMS, SYMBOL
from tests.graphs import floats, scaled

pytestmark = pytest.mark.doors("serve", "app")

MSGPACK, JSON = "application/msgpack", "application/json"
RELU = "/v1/ops/relu/forward"


def tensor(array):
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def packed(server, path, method="POST", **body):
    reply = server.http.request(method, path, content=msgpack.packb(body), headers={"content-type": MSGPACK})
    return msgpack.unpackb(reply.content)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (70_001,)])
def test_every_dtype_and_size_comes_back_as_it_went(server, dtype, shape):
    array, path = np.asarray(abs(floats(*shape)) * 30).astype(dtype), "/v1/ops/misbehave/forward"
    assert packed(server, path, inputs=[tensor(array)])["outputs"] == [tensor(array)]
    as_text = tensor(array) | {"data": base64.b64encode(array.tobytes()).decode()}
    (listed,) = server.post(path, inputs=[as_text]).json()["outputs"]
    reply = server.http.post(path, json={"inputs": [listed]}, headers={"accept": MSGPACK})
    assert msgpack.unpackb(reply.content)["outputs"] == [tensor(array)]


def test_json_has_nested_lists_and_names_for_what_is_not_finite(server):
    reply = server.post(
        "/v1/ops/_rdiv_scalar/forward", inputs=[[[0, "NaN"], [-0.0, "Infinity"]]], scalar=1, seed=None
    )
    assert reply.json()["outputs"] == [
        {"dtype": "float32", "shape": [2, 2], "data": ["Infinity", "NaN", "-Infinity", 0]}
    ]


@pytest.mark.parametrize(
    ("sent", "accept", "answered"),
    [
        (JSON, "*/*", JSON),
        (MSGPACK, "*/*", MSGPACK),
        (MSGPACK, JSON, JSON),
        (JSON, f"{JSON};q=0.2, {MSGPACK}", MSGPACK),
        ("text/csv", "*/*", JSON),
    ],
)
def test_the_reply_follows_accept_and_then_the_request(server, sent, accept, answered):
    reply = server.http.post(RELU, content=b"x", headers={"content-type": sent, "accept": accept})
    assert (reply.headers["content-type"], reply.status_code) == (
        answered,
        415 if sent == "text/csv" else 400 if sent == JSON else 422,
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "code", "message"),
    [
        ("ops/rellu/forward", {"inputs": [[1]]}, 404, "not_found", "did you mean 'relu'"),
        ("ops/relu/forward", {"inputs": [[1]], "extra": 1}, 422, "invalid_input", "unknown field `extra`"),
        ("ops/relu/forward", {"inputs": [[[1], [2, 3]]]}, 422, "invalid_input", "inputs[0]"),
        (
            "ops/relu/forward",
            {"inputs": [{"dtype": "int8", "shape": [1], "data": [300]}]},
            422,
            "invalid_input",
            "int8 holds",
        ),
        (
            "ops/relu/forward",
            {"inputs": [{"dtype": "int8", "shape": [2], "data": "AA=="}]},
            422,
            "invalid_input",
            "takes 2 bytes",
        ),
        ("ops/relu/forward", {"inputs": []}, 422, "invalid_input", "'data' is missing"),
        (
            "ops/softmax/forward",
            {"inputs": [{"dtype": "int8", "shape": [1], "data": [1]}]},
            422,
            "invalid_input",
            "floating-point",
        ),
        ("ops/dot/forward", {"inputs": [[1, 2], [1]]}, 422, "shape_mismatch", "dot"),
        (
            "ops/soft_dense/forward",
            {"inputs": [[[1]], [[1]]], "kwargs": [["units", "1"], ["limit", 0]]},
            422,
            "invalid_input",
            "limit must be positive",
        ),
        (
            "ops/jitter/backward",
            {"inputs": [[1]], "out_grads": [[1]], "scalar": 1},
            422,
            "invalid_input",
            "no backward",
        ),
        (
            "ops/Dropout/backward",
            {"inputs": [[1]], "out_grads": [[1]], "is_train": True},
            422,
            "invalid_input",
            "seed",
        ),
        (
            "ops/square/backward",
            {"inputs": [{"dtype": "float32", "shape": [1]}], "out_grads": [[1]]},
            422,
            "invalid_input",
            "needs the data",
        ),
        ("passes/optimise", {"graph": {}}, 404, "not_found", "'optimize'"),
        ("passes/optimize", {"graph": {"symbol": "{}"}}, 422, "invalid_graph", "`nodes`"),
        ("graphs/absent/forward", {"inputs": {}}, 404, "not_found", "'absent'"),
        ("nowhere", {}, 404, "not_found", "no route"),
        ("ops", {}, 405, "method_not_allowed", "GET"),
    ],
)
def test_errors_name_their_cause(server, path, body, status, code, message):
    reply = server.post(f"/v1/{path}", **body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code) and message in reply.json()[
        "error"
    ]["message"]


def test_describing_and_inferring(server):
    assert server.http.post("/v1/ops/center/describe").json() == {
        "version": server.http.get("/v1/ops/center").json()["version"],
        "arguments": ["data"],
        "aux": ["mean"],
        "outputs": ["output"],
        "resources": [],
        "backward_dependency": {"out_grads": ["output"], "inputs": [], "outputs": []},
    }
    assert server.post(
        "/v1/ops/broadcast_add/infer_shape", shapes=[["N", None, 1], ["M", 2, "2*K"]]
    ).json() == {
        "inputs": [["N", None, 1], ["M", 2, "2 * K"]],
        "outputs": [["N", 2, "2 * K"]],
        "output_dtypes": ["float32"],
        "constraints": ["N == M"],
    }
    assert server.http.get("/v1/ops/soft_dense").json()["kwargs"] == [
        {"name": "units", "type": "int", "required": True, "default": None, "doc": ANY},
        {"name": "limit", "type": "float", "required": False, "default": 1.0, "doc": ANY},
    ]
    summary = "Distinct values, and how often each occurs."
    assert {"name": "tally", "summary": summary, "origin": "plugin"} in server.http.get("/v1/ops").json()[
        "ops"
    ]


def test_a_graph_as_a_form_or_as_params(server):
    form = server.http.put("/v1/graphs/form", files={"symbol": SYMBOL, "params": PARAMS}).json()
    assert form["inputs"] == [{"name": "data", "dtype": "float32", "shape": None}]
    assert packed(server, "/v1/graphs/form", "PUT", symbol=SYMBOL.decode(), params=PARAMS) == form
    assert len(server.http.get("/v1/graphs/form?params=true").json()["args"]) == 5
    swapped = server.http.put("/v1/graphs/form", files={"symbol": PARAMS, "params": SYMBOL})
    assert swapped.status_code == 422 and "swapped" in swapped.text


def test_a_formula_serves_graphs_and_cannot_change_under_them(server):
    def put(name, formula, arguments=("x",)):
        return server.http.put(
            f"/v1/ops/{name}", json={"arguments": arguments, "formula": formula, "kwargs": {"k": 2}}
        )

    symbol = write_symbol(scaled(1))
    symbol["nodes"][-1] |= {"op": "later", "inputs": [[0, 0, 0]]}
    assert server.http.put("/v1/graphs/uses", json={"symbol": symbol}).json()["missing_ops"] == ["later"]
    assert (
        server.post("/v1/graphs/uses/forward", inputs={"data": [3]}).json()["error"]["code"] == "missing_op"
    )
    assert "position 5" in put("later", "k * * x").text
    assert [put("later", "x * y", ["x", "y"]).status_code, put("later", "k * x").status_code] == [409, 200]
    assert server.post("/v1/graphs/uses/forward", inputs={"data": [3]}).json()["outputs"][0]["data"] == [6]
    statuses = [
        put("later", "k * x"),
        put("later", "k + x"),
        server.http.delete("/v1/ops/later"),
        put("relu", "x"),
        put("jitter", "x"),
    ]
    assert [reply.status_code for reply in statuses] == [200, 409, 409, 409, 409]
    assert [
        server.http.delete(f"/v1/{path}").status_code for path in ("graphs/uses", "ops/later", "ops/later")
    ] == [200, 200, 404]


def test_openapi_has_every_route_with_its_schema(server):
    document = server.http.get("/openapi.json").json()
    body = document["paths"]["/v1/ops/{op}/forward"]["post"]["requestBody"]["content"][MSGPACK]["schema"]
    schema = document["components"]["schemas"][body["$ref"].rpartition("/")[2]]
    assert schema["required"] == ["inputs"] and schema["additionalProperties"] is False
    assert {"/healthz", "/v1/graphs/{name}/backward", "/v2/models/{name}/infer"} <= document["paths"].keys()
