"""Numbers and lists without a dtype get the same one through every door, and keep their values."""

import json

import msgpack
import numpy as np
import pytest

import opserve
from opserve.base.arrays import DTYPES
from opserve.operators.function import FunctionOperator

TIMES = [1700000000, 1700000030]


def over_http(server, path, inputs, packed):
    """The first output. The body is written by Python's `json`, or by `msgpack`."""
    body = (msgpack.packb if packed else json.dumps)({"inputs": inputs})
    headers = {
        "content-type": f"application/{'msgpack' if packed else 'json'}",
        "accept": "application/msgpack",
    }
    reply = server.http.post(path, content=body, headers=headers)
    if reply.status_code == 422:
        raise opserve.InvalidInput(msgpack.unpackb(reply.content)["error"]["message"])
    tensor = msgpack.unpackb(reply.raise_for_status().content)["outputs"][0]
    return np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


def operator_doors(server, client, name):
    yield opserve.get_op(name)
    yield client.op(name)
    for packed in False, True:
        yield lambda *xs, packed=packed: over_http(server, f"/v1/ops/{name}/forward", xs, packed)


def graph_doors(server, client, graph):
    yield opserve.compile(graph)
    yield client.put_graph("bare", graph)
    for packed in False, True:
        yield lambda packed=packed, **xs: over_http(server, "/v1/graphs/bare/forward", xs, packed)


def echo_of(dtype):
    graph = opserve.Graph()
    graph.outputs = [graph.add("echo", graph.input("x", dtype=dtype))]
    return graph


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ([0.1, 2**24], "float32"),
        ([2**30, -(2.0**100)], "float32"),
        ([float("nan"), float("inf"), -float("inf")], "float32"),
        (True, "float32"),
        ([], "float32"),
        (TIMES, "float64"),
        ([[0.1], [-(2**24) - 1]], "float64"),
        (2**24 + 0.5, "float64"),
        ([1e300, float("nan")], "float64"),
    ],
)
def test_without_a_declared_dtype_large_values_are_not_rounded(server, client, numbers, dtype):
    for echo in operator_doors(server, client, "echo"):
        np.testing.assert_array_equal(echo(numbers), np.array(numbers, dtype), strict=True)
    for model in graph_doors(server, client, echo_of(None)):
        np.testing.assert_array_equal(model(x=numbers), np.array(numbers, dtype), strict=True)


def test_an_operators_bare_inputs_share_one_dtype(server, client):
    for subtract in operator_doors(server, client, "broadcast_sub"):
        np.testing.assert_array_equal(subtract(TIMES, [0.1]), np.float64(TIMES) - 0.1, strict=True)
    for subtract in opserve.get_op("broadcast_sub"), client.op("broadcast_sub"):
        assert subtract(TIMES, np.float32([0])).dtype == "float32"
        with pytest.raises(opserve.InvalidInput, match="too large for float32"):
            subtract([1e39], np.float32([0]))


def test_a_graphs_undeclared_inputs_share_one_dtype(server, client):
    graph = opserve.Graph()
    graph.outputs = [graph.add("broadcast_sub", graph.input("a"), graph.input("b"))]
    for model in graph_doors(server, client, graph):
        np.testing.assert_array_equal(model(a=TIMES, b=[0.1]), np.float64(TIMES) - 0.1, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_declared_dtype_is_taken_to_its_limits(server, client, dtype):
    kind = np.dtype(dtype).kind
    if kind in "fc":
        numbers = [0.1, float(np.finfo(dtype).max), float("nan")]
    else:
        numbers = [True, False] if kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 1.0]
    for model in graph_doors(server, client, echo_of(dtype)):
        for given in numbers, numbers[0], []:
            np.testing.assert_array_equal(model(x=given), np.array(given, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "numbers", "problem"),
    [
        ("bool", [2], "bool holds 0 to 1"),
        ("uint8", [0, 256], "uint8 holds 0 to 255"),
        ("uint64", [-1, 2**63], "uint64 holds 0"),
        ("int64", [2.0**63], "int64 holds"),
        ("int32", [1, 1.5], "1.5 is not a value of int32"),
        ("int8", [float("nan")], "nan is not a value of int8"),
        ("float16", [70000], "too large for float16"),
        ("float32", [-1e39], "too large for float32"),
        ("complex64", [1e39], "too large for complex64"),
        ("float32", [1, None], "None is not a value"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(server, client, dtype, numbers, problem):
    for model in graph_doors(server, client, echo_of(dtype)):
        with pytest.raises(opserve.InvalidInput, match=f"input.*'x'.*{problem}"):
            model(x=numbers)
    if dtype != "complex64":
        tensor = {"shape": [len(numbers)], "data": numbers}
        with pytest.raises(opserve.InvalidInput, match=problem):
            over_http(server, "/v1/ops/echo/forward", [tensor | {"dtype": dtype}], packed=False)
        tensor |= {"name": "data", "datatype": dtype.upper().replace("FLOAT", "FP")}
        reply = server.http.post("/v2/models/echo/infer", content=json.dumps({"inputs": [tensor]}))
        assert reply.status_code == 422 and problem in reply.json()["error"]


def test_the_client_sends_an_integer_past_64_bits(client):
    assert client.put_graph("bare", echo_of("float64"))(x=[10**30, 1]).tolist() == [1e30, 1]


@pytest.mark.parametrize("constant", [np.uint8([100]), np.array([True]), np.int64([1])])
def test_an_integer_constant_does_not_choose_an_inputs_dtype(server, client, constant):
    graph = opserve.Graph()
    graph.outputs = [graph.add("np::add", graph.input("x"), graph.alloc_arg("offset", constant))]
    assert client.put_graph("bare", graph).info().inputs[0].dtype == "float32"


@pytest.mark.parametrize(
    ("shape", "data", "fits"),
    [
        ([3, 2], [1, 2, 3, 4, 5, 6], True),
        ([3, 2], [[1, 2], [3, 4], [5, 6]], True),
        ([2, 0, 3], [[], []], True),
        ([3, 2], [[1, 2, 3], [4, 5, 6]], False),
        ([6], [[1, 2, 3], [4, 5, 6]], False),
        ([1, 2, 2], [[1, 2], [3, 4]], False),
        ([2, 2], [[1], [2, 3, 4]], False),
        ([0], [[], []], False),
    ],
)
def test_nested_data_must_have_its_declared_shape(server, shape, data, fits):
    words = json.loads(json.dumps(data), parse_int=str)
    replies = [
        server.post("/v1/ops/echo/forward", inputs=[{"dtype": "int32", "shape": shape, "data": data}]),
        *(
            server.post("/v2/models/echo/infer", inputs=[{"name": "data", "shape": shape, **content}])
            for content in ({"datatype": "INT32", "data": data}, {"datatype": "BYTES", "data": words})
        ),
    ]
    assert [reply.status_code for reply in replies] == [200 if fits else 422] * 3


@pytest.mark.parametrize(
    ("data", "fits"),
    [([1, 2, 3, 4, 5, 6], True), ([[1, 2], [3, 4], [5, 6]], True), ([[1, 3, 5], [2, 4, 6]], False)],
)
def test_complex_data_is_pairs(server, data, fits):
    reply = server.post("/v1/ops/echo/forward", inputs=[{"dtype": "complex64", "shape": [3], "data": data}])
    assert reply.json()["outputs"][0]["data"] == [1, 2, 3, 4, 5, 6] if fits else reply.status_code == 422


def test_any_byte_but_zero_is_true(server):
    tensor = {"dtype": "bool", "shape": [3], "data": bytes([0, 2, 255])}
    assert over_http(server, "/v1/ops/echo/forward", [tensor], packed=True).tobytes() == bytes([0, 1, 1])


@pytest.mark.parametrize(
    ("body", "status", "problem"),
    [
        ('{"inputs": [["a", NaN]]}', 422, "nan is not a value of string"),
        ('{"inputs": [[NaN, 1e999]]}', 422, "1e999 is too large"),
        ('{"inputs": [[NaN]], "seeds": 1}', 422, "seeds"),
        ('{"inputs": [[NaN, "\\ud800"]]}', 400, "not application/json"),
        ('{"inputs": [[NaN,]]}', 400, "not application/json"),
    ],
)
def test_a_body_with_pythons_nan_is_checked_as_any_other(server, body, status, problem):
    reply = server.http.post(
        "/v1/ops/echo/forward", content=body, headers={"content-type": "application/json"}
    )
    assert reply.status_code == status and problem in reply.json()["error"]["message"]


def test_a_result_does_not_wrap_to_its_declared_dtype():
    narrow = FunctionOperator(lambda data: data, "narrow", dtypes="int8")
    np.testing.assert_array_equal(narrow(np.int64([-128, 127])), np.int8([-128, 127]), strict=True)
    with pytest.raises(opserve.PluginFailed, match="don't fit int8"):
        narrow(np.int64([128]))


@pytest.mark.parametrize(("declared", "dtype"), [(None, "float64"), ("uint32", "uint32")])
def test_a_long_list_from_the_client_gets_the_dtype_of_a_short_one(client, declared, dtype):
    numbers = TIMES * 40_000
    result = client.put_graph("bare", echo_of(declared))(x=numbers)
    np.testing.assert_array_equal(result, np.array(numbers, dtype), strict=True)
