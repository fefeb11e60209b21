"""Calls that once gave another caller's data, lost digits, or got past a limit."""

import contextlib
import fcntl
import multiprocessing
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgpack
import numpy as np
import pytest

import opserve
from tests.graphs import floats, network, scaled

MIB = 1 << 20
INHERITED = []  # a client, for forked processes


def one_node(op, *inputs, **kwargs):
    graph = opserve.Graph()
    graph.outputs = [graph.add(op, *(graph.input(*entry) for entry in inputs), **kwargs)]
    return graph


def peak_mib(server):
    texts = (Path(f"/proc/{process.pid}/status").read_text() for process in server.family)
    return sum(int(text.split("VmHWM:")[1].split()[0]) for text in texts) / 1024


@pytest.mark.parametrize(
    ("op", "calls", "wanted"),
    [
        ("repeated", ([[2, 10], [1, 11]], [[0, 20], [1, 21]]), ([[2, 10], [2, 10], [1, 11]], [[1, 21]])),
        ("trimmed", ([[1, 0]], [[0, 2]]), ([[1]], [[2]])),
    ],
)
def test_sizes_that_depend_on_the_data_are_not_batched(client, op, calls, wanted):
    client.op(op)(calls[0])
    with ThreadPoolExecutor(2) as pool:
        assert tuple(x.tolist() for x in pool.map(client.op(op), calls)) == wanted


def test_a_batch_whose_worker_dies_runs_again_from_its_requests(start):
    server = start("--workers", 1)
    fragile, calls = server.client().op("fragile"), [floats(100, 100), floats(100, 100, seed=1)]
    fragile(calls[0])
    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(list(pool.map(fragile, calls)), np.add(calls, 1))
    assert server.metric("worker_restarts_total") == 1


def wrong_echoes(first):
    return [
        value for value in range(first, first + 40) if INHERITED[0].op("identity")([value]).item() != value
    ]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_client_survives_a_fork(client):
    INHERITED[:] = [client]
    for _ in range(5):
        client.op("identity")([0])
        with multiprocessing.get_context("fork").Pool(4) as pool:
            assert pool.map_async(wrong_echoes, range(0, 4000, 1000), 1).get(60) == [[]] * 4


def test_numbers_beside_float64_keep_their_digits(client, server):
    wide = np.float64([1, 2])
    product, backward = client.op("broadcast_mul").vjp([0.1], wide)
    assert product.tolist() == [0.1, 0.2] and backward([0.1, 0])[0].tolist() == [0.1]
    assert client.op("broadcast_mul")([0.1], [1]).dtype == "float32"
    tensor = {"dtype": "float64", "shape": [1], "data": [1]}
    reply = server.post("/v1/ops/broadcast_mul/backward", inputs=[[0.1], tensor], out_grads=[[0.3]]).json()
    assert [grad["data"] for grad in reply["in_grads"]] == [[0.3], [0.1 * 0.3]]


@pytest.mark.parametrize(
    ("declared", "numbers", "dtype"),
    [
        ("float64", [0.1], "float64"),
        ("float64", 0.1, "float64"),
        ("float64", [0.1] * 70_000, "float64"),
        ("int64", [2**53 + 1], "int64"),
        ("int32", [[1.0, 2]], "int32"),
        ("uint8", [1], "uint8"),
        (None, [True], "float32"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_numbers_take_the_dtype_that_a_graph_declares(client, declared, numbers, dtype):
    graph = one_node("_copy", ("x", None, declared))
    for model in opserve.compile(graph), client.put_graph("declared", graph):
        result = model(x=numbers)
        assert result.dtype == dtype and result.tolist() == numbers


def test_a_bare_gradient_takes_its_outputs_dtype(client, server):
    client.put_graph("wide", one_node("negative", ("x", None, "float64")))
    reply = server.post("/v1/graphs/wide/backward", inputs={"x": [1]}, out_grads=[[0.1]], wrt=["x"])
    assert reply.json()["grads"]["x"]["data"] == [-0.1]


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (floats(1, 3, 6, 6).astype("float64"), "input 'data' is float64, but the model takes float32"),
        (floats(1, 6, 6, 3), r"'data' of shape \(1, 6, 6, 3\) seems to have its channels last"),
        (floats(3, 6, 6), "lacks its batch axis"),
        (floats(6, 6, 3).astype("float64"), "channels last, and no batch axis.*is float64"),
        (floats(1, 5, 6, 6), r"the model can't take 'data' float32 \(1, 5, 6, 6\)"),
    ],
    ids=range(5),
)
def test_a_wrong_image_is_blamed_and_not_a_weight(image, message):
    with pytest.raises(opserve.InvalidInput, match=message):
        opserve.compile(network())(data=image)


def test_a_name_can_be_claimed_only_if_it_is_free(start):
    server = start()
    client, free = server.client(), {"If-None-Match": "*"}
    digest = client.put_graph("live", scaled(2), replace=False).digest
    with pytest.raises(opserve.DigestMismatch):
        client.put_graph("live", scaled(3), replace=False)
    request = {"passes": [{"name": "optimize"}], "save_as": "live"}
    assert server.http.post("/v1/graphs/live/passes", json=request, headers=free).status_code == 412
    assert client.graph("live").info().digest == digest


def test_a_pass_past_its_tolerance_stores_nothing(client):
    model, options = client.put_graph("tolerant", scaled(2)), {"shapes": {"data": (3,)}, "save_as": "shifted"}
    with pytest.raises(opserve.InvalidGraph, match="tolerance"):
        model.apply_passes(("scale_outputs", {"by": 1.01}), verify=1e-3, **options)
    assert "shifted" not in [entry.name for entry in client.list_graphs()]
    assert model.apply_passes(("scale_outputs", {"by": 1.01}), verify=0.02, **options).reports[0]["verify"]


def test_lists_keep_to_the_memory_limit(start):
    server = start("--max-memory-bytes", 128 * MIB)
    idle, count = peak_mib(server), 4 * MIB
    bodies = [
        ("json", b'{"inputs": [[' + b"[0]," * count + b"[0]]]}"),
        ("json", b'{"inputs": [[1]], "kwargs": {"axis": [' + b"{}," * count + b"{}]}}"),
        ("msgpack", b"\x81\xa6inputs\x91\xdd" + (2 * count).to_bytes(4) + b"\x91\x00" * 2 * count),
    ]
    for kind, body in bodies:
        headers = {"content-type": f"application/{kind}"}
        assert server.http.post("/v1/ops/sum/forward", content=body, headers=headers).status_code == 413
    assert peak_mib(server) - idle < 128
    large = {"dtype": "float32", "shape": [count], "data": bytes(4 * count)}
    body = msgpack.packb({"inputs": [large, [1]]})
    assert server.http.post("/v1/ops/broadcast_add/forward", content=body, headers=headers).is_success


def test_constants_keep_to_the_memory_limit(start):
    server = start("--max-memory-bytes", 128 * MIB)

    def model(reduced):
        graph = opserve.Graph()
        value = graph.input("x")
        for index in range(12):
            block = graph.add("_full", shape=(8 * MIB,), value=index)
            term = graph.add("max", block) if reduced else graph.add("take", block, value)
            value = graph.add("broadcast_add", value, term)
        graph.outputs = [value]
        return server.client().put_graph("g", graph)

    idle = peak_mib(server)
    assert model(reduced=True)(x=[1]) == [67]
    with pytest.raises(opserve.TooLarge, match="for its constants"):
        model(reduced=False)(x=[1])
    assert peak_mib(server) - idle < 256


def test_plans_share_their_constants(start):
    server, graph = start(), opserve.Graph()
    table = graph.add("exp", graph.add("_full", shape=(4 * MIB, 1), value=0))
    graph.outputs = [graph.add("take", table, graph.input("rows"))]
    model = server.client().put_graph("g", graph)
    model(rows=[0])
    before = peak_mib(server)
    assert [model(rows=[0] * count).sum() for count in range(2, 20)] == list(range(2, 20))
    assert peak_mib(server) - before < 48


@pytest.mark.sweep
def test_compiling_is_free_only_for_a_while(start, tmp_path):
    graph = opserve.Graph()
    value = graph.input("x")
    for op in np.random.default_rng(0).choice(["tanh", "sin", "erf", "sigmoid", "cos", "arctan"], 8000):
        value = graph.add(str(op), value)
    graph.outputs = [value]
    client = start("--timeout", 6, env={"OPSERVE_CACHE_DIR": str(tmp_path / "cache")}).client(timeout=90)
    model = client.put_graph("long", graph)  # which gives up planning it
    with pytest.raises(opserve.Timeout, match="the limit of 6 seconds"):
        model(x=np.ones(4096, "float32"))


@pytest.mark.slow
def test_a_stuck_writer_does_not_hang_the_others(start):
    server = start("--timeout", 2)
    with (server.store / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(opserve.Unavailable, match="lock"):
            server.client().put_graph("g", scaled(2))
    assert server.client().put_graph("g", scaled(2))(data=[1]) == [2]


@pytest.mark.parametrize(
    ("length", "status"), [("0" * 5000 + "17", b"200"), ("9" * 5000, b"400")], ids=["zeros", "nines"]
)
def test_a_content_length_of_thousands_of_digits(server, length, status):
    head = "POST /v1/ops/relu/forward HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with contextlib.closing(socket.create_connection(("127.0.0.1", server.port), 30)) as connection:
        connection.sendall(f'{head}Content-Length: {length}\r\n\r\n{{"inputs": [[1]]}}'.encode())
        assert connection.recv(100).split()[1] == status


def test_json_may_start_with_a_byte_order_mark(server):
    body, headers = '{"inputs": [[1]]}'.encode("utf-8-sig"), {"content-type": "application/json"}
    assert server.http.post("/v1/ops/relu/forward", content=body, headers=headers).is_success
