"""Triton's raw binary request: the body is the one input's bytes, and every output comes back as binary."""

import gzip
import json

import numpy as np
import pytest

import opserve

HEADER = "Inference-Header-Content-Length"
NUMBERS = np.arange(-3, 3, dtype="int16")

pytestmark = pytest.mark.doors("serve", slow=["app"])


def raw(server, model, body, query="", **headers):
    return server.http.post(
        f"/v2/models/{model}/infer{query}", content=body, headers={HEADER: "0", **headers}
    )


def outputs(reply):
    """The datatype and shape of each, and all their bytes."""
    length = int(reply.raise_for_status().headers[HEADER])
    listed = json.loads(reply.content[:length])["outputs"]
    assert sum(x["parameters"]["binary_data_size"] for x in listed) == len(reply.content) - length
    return [(x["datatype"], x["shape"]) for x in listed], reply.content[length:]


def store_copy(client, shape, dtype, **options):
    graph = opserve.Graph()
    graph.outputs = [
        graph.add("echo" if dtype in ("string", "bytes") else "np::negative", graph.input("x", shape, dtype))
    ]
    client.put_graph("raw", graph, **{"batch_size": 1, **options})


@pytest.mark.parametrize(
    ("declared", "batch_size", "shape"),
    [((2, 3), 1, [2, 3]), (("N", 2), 1, [3, 2]), ((1, "L", 3), 1, [1, 2, 3]), (("N", "L"), 4, [1, 6])],
)
def test_the_length_gives_the_one_free_size(server, client, declared, batch_size, shape):
    store_copy(client, declared, "int16", batch_size=batch_size)
    assert outputs(raw(server, "raw", NUMBERS.tobytes())) == ([("INT16", shape)], (-NUMBERS).tobytes())


@pytest.mark.parametrize(
    ("declared", "dtype", "body"), [((1,), "bytes", b"\xff\0"), (("N", 1), "string", "é".encode())]
)
def test_bytes_are_one_element_without_a_length(server, client, declared, dtype, body):
    store_copy(client, declared, dtype)
    assert outputs(raw(server, "raw", body)) == ([("BYTES", [1] * len(declared))], b"\2\0\0\0" + body)


def test_operators_take_it_as_their_metadata_says(server):
    body = gzip.compress(NUMBERS.astype("float32").tobytes())
    reply = raw(server, "clip", body, "?a_min=0&a_max=1", **{"content-encoding": "gzip"})
    assert outputs(reply) == ([("FP32", [6])], np.float32([0, 0, 0, 0, 1, 1]).tobytes())
    assert outputs(raw(server, "count_words", b"one two")) == ([("INT64", [1])], np.int64(2).tobytes())
    for model, body, problem in [
        ("count_words", b"\xff", "not UTF-8"),
        ("broadcast_add", bytes(4), "the model takes 2"),
        ("echo", bytes(4), "no declared datatype"),
    ]:
        assert (reply := raw(server, model, body)).status_code == 422 and problem in reply.json()["error"]


@pytest.mark.parametrize(
    ("declared", "dtype", "problem"),
    [
        (("N", 4), "int16", "12 bytes don't fit"),
        ((3,), "int16", "12 bytes don't fit"),
        (("N", "L"), "int16", "only one size"),
        ((2,), "bytes", "one element of BYTES"),
    ],
)
def test_a_shape_that_does_not_follow_is_refused(server, client, declared, dtype, problem):
    store_copy(client, declared, dtype)
    assert (reply := raw(server, "raw", NUMBERS.tobytes())).status_code == 422
    assert problem in reply.json()["error"]
