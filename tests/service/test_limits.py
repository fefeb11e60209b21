"""Limits, access, batching and metrics."""

import re
import shutil
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve
from opserve_client import Client
from tests.graphs import floats, network, scaled
from tests.servers import OPSERVE, wait_for

pytestmark = pytest.mark.doors("serve", "app")


def chain(length):
    nodes = [{"op": "null", "name": "x", "inputs": []}]
    nodes += [
        {"op": "_plus_scalar", "name": f"n{i}", "attrs": {"scalar": "1"}, "inputs": [[i, 0]]}
        for i in range(length)
    ]
    return {"symbol": {"nodes": nodes, "heads": [[length, 0]]}}


@pytest.mark.parametrize(
    ("op", "inputs", "kwargs"),
    [
        ("_zeros", [], {"shape": [1 << 20] * 2}),
        ("_ones", [], {"shape": [1 << 27]}),
        ("tile", [[1]], {"reps": [1 << 40]}),
        ("broadcast_add", [[[1]] * 40_000, [1] * 40_000], {}),
        ("Concat", [[1]], {"num_args": 10**9}),
        ("relu", [{"dtype": "int8", "shape": [1] * 40, "data": [1]}], {}),
    ],
)
def test_a_small_call_cannot_ask_for_too_much(server, op, inputs, kwargs):
    reply = server.post(f"/v1/ops/{op}/forward", inputs=inputs, kwargs=kwargs)
    assert reply.status_code == (422 if op == "Concat" else 413), reply.text


def test_limits_can_be_set_and_hold_in_graphs(start, door):
    flags = ["--max-call-bytes", "64KiB", "--max-memory-bytes", "1MiB", "--max-nodes", 50]
    if door == "app":
        flags += ["--max-graph-bytes", "1MiB", "--max-rank", 2]
    server = start(*flags, env={"OPSERVE_MAX_GRAPH_BYTES": "1MiB", "OPSERVE_MAX_RANK": "2"})
    client, graph = server.client(), opserve.Graph()
    graph.outputs = [graph.add("sum", graph.add("tile", graph.input("x"), reps=1 << 20, name="wide"))]
    assert client.put_graph("fits", scaled(1, 100_000))(data=[1]) == [1]
    attempts = {
        "3 dimensions": lambda: client.op("relu")([[[1]]]),
        "the body has": lambda: client.op("relu")(floats(20_000)),
        "the limit is 1,048,576": lambda: client.put_graph("large", scaled(1, 300_000)),
        "node 'wide'.*working memory": lambda: client.put_graph("greedy", graph)(x=[1]),
        "the reply would have": lambda: client.op("_zeros", shape=20_000)(),
    }
    for message, attempt in attempts.items():
        with pytest.raises(opserve.TooLarge, match=message):
            attempt()
    headers = {"content-type": "application/json"}
    bodies = [iter([b" " * 9999] * 9), b'{"kwargs": {"a":' + b"[" * 30_000]
    assert [
        server.http.post("/v1/ops/relu/forward", content=body, headers=headers).status_code for body in bodies
    ] == [413, 413]
    assert server.http.put("/v1/graphs/long", json=chain(50)).status_code == 413


@pytest.mark.sweep
@pytest.mark.doors("serve")
def test_a_chain_of_50000_nodes(start):
    server = start("--timeout", 300)
    server.http.timeout = 300
    assert server.http.put("/v1/graphs/long", json=chain(50_000)).is_success
    assert server.post("/v1/graphs/long/forward", inputs={"x": [0]}).json()["outputs"][0]["data"] == [50_000]


def test_keys(start):
    server = start(env={"OPSERVE_API_KEY": "read", "OPSERVE_WRITE_KEY": "write"})
    statuses = {
        path: server.http.get(path).status_code
        for path in ("/", "/healthz", "/readyz", "/metrics", "/openapi.json", "/v1/ops", "/v2")
    }
    assert [path for path, status in statuses.items() if status != 401] == ["/", "/healthz", "/readyz"]
    with pytest.raises(opserve.Unauthorized):
        server.client(api_key="wrong").list_ops()
    server.client(api_key="write").put_graph("model", scaled(2))
    reader = server.client(api_key="read")
    assert reader.graph("model")(data=[1]) == [2]
    for change in (
        lambda: reader.delete_graph("model"),
        lambda: reader.define_op("f", ["x"], "x"),
        lambda: reader.graph("model").apply_passes(save_as="b"),
    ):
        with pytest.raises(opserve.Forbidden):
            change()
    assert "OPSERVE_API_KEY" not in server.workers[0].environ()


@pytest.mark.doors("serve")
def test_the_host_header_and_other_addresses(server, tmp_path):
    statuses = [
        server.http.get("/v1/graphs", headers={"host": host}).status_code
        for host in ("localhost:1", "[::1]:80", "example.test")
    ]
    assert statuses == [200, 200, 403]
    run = subprocess.run(
        [*OPSERVE, "serve", "--host=0.0.0.0", f"--store={tmp_path}"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert run.returncode == 1 and "OPSERVE_API_KEY" in run.stderr


@pytest.mark.doors("serve")
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(start, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    options = [
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=localhost",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(
        ["openssl", "req", "-x509", *options, "-out", certificate, "-keyout", key],
        check=True,
        capture_output=True,
    )
    server = start("--ssl-certfile", certificate, "--ssl-keyfile", key, ready_path=None)
    wait_for(lambda: any(event["event"] == "ready" for event in server.events))
    with Client(
        f"https://127.0.0.1:{server.port}", verify=ssl.create_default_context(cafile=certificate)
    ) as client:
        assert client.op("relu")([-1]) == [0]
        assert np.array_equal(client.op("negative")(large := floats(5_000_001)), -large)
        server.process.terminate()
        assert server.process.wait(20) == 0  # though the client keeps its connection


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(*call) for call in calls]
    return [future.exception() or future.result() for future in futures]


@pytest.mark.doors("serve")
def test_only_alike_calls_are_batched_and_a_bad_one_fails_alone(start):
    server = start("--workers", 1)
    client, row = server.client(), np.ones((1, 9000), "float32")
    double, triple = client.op("batched"), client.op("batched", by=3)
    double(row)
    results = together((double, row), (double, 2 * row), (triple, row), (double, row[:, :5]))
    assert [np.unique(scaled).tolist() for scaled in results] == [[2], [4], [3], [2]]
    assert (server.metric("batch_size_sum"), server.metric("batch_size_count")) == (5, 4)
    for poison, error in (np.nan, opserve.InvalidInput), (np.inf, opserve.WorkerDied):
        first, bad, last = together((double, row), (double, poison * row), (double, 3 * row))
        assert isinstance(bad, error) and (first[0] == 2).all() and (last[0] == 6).all()
    pairwise = client.op("pairwise")
    pairwise([[1]], [[1]])
    assert together((pairwise, [[2]], [[3]]), (pairwise, [[4]], [[5]])) == [[[6]], [[20]]]


@pytest.mark.doors("serve", slow=["app"])
def test_a_batched_graph_and_the_metrics(start):
    server = start("--workers", 1)
    model, images = (
        server.client().put_graph("net", network(), batch_size=4, batch_wait=1),
        [floats(1, 3, 6, 6, seed=i) for i in range(4)],
    )
    model(data=images[0])
    results = together(*[(lambda image: model(data=image), image) for image in images])
    np.testing.assert_allclose(
        np.concatenate(results), opserve.compile(network())(data=np.concatenate(images)), rtol=1e-5
    )
    server.post("/v1/ops/a_callers_name/forward", inputs=[])
    assert (server.metric("batch_size_sum"), server.metric("batch_size_count")) == (5, 2)
    assert server.metric('requests_total{route="forward_graph",status="200"}') == 5
    assert (
        server.metric('plan_cache_total{result="miss"}') == 2
        and "a_callers_name" not in server.http.get("/metrics").text
    )


def test_metrics_by_operator_and_graph(server, client):
    def read(kind, name):
        series = "calls", "call_errors", "call_queue_seconds", "call_work_seconds"
        return np.array([server.metric(f'{x}_total{{kind="{kind}",name="{name}"}}') for x in series])

    before, slow = read("operator", "misbehave"), client.op("misbehave", seconds=0.5)
    together((slow, [1]), (slow, [1]), (client.op("misbehave", how="raise"), [1]))
    calls, errors, queued, worked = read("operator", "misbehave") - before
    assert (calls, errors) == (3, 1) and queued > 0 and worked >= 1

    client.put_graph("counted", scaled(2))(data=[1])
    assert server.post("/v2/models/counted/infer", inputs=[]).status_code == 422
    assert read("graph", "counted")[:2].tolist() == [2, 1]
    client.delete_graph("counted")
    for path in "/v1/ops/made_up/forward", "/v1/graphs/made_up/forward", "/v2/models/made_up/infer":
        server.post(path, wrong="field")
    assert not re.search('"counted"|made_up', server.http.get("/metrics").text)
