"""A server among failing operators, clients and processes."""

import asyncio
import http.client
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import psutil
import pytest

import opserve
from opserve.wire.encoding import MSGPACK
from opserve_service.handlers.context import Context
from opserve_service.handlers.jobs import Job
from opserve_service.settings import Settings
from opserve_service.workers.main import Worker
from opserve_service.workers.process import WorkerProcess
from opserve_service.workers.shared import Slots
from tests.graphs import floats, network
from tests.servers import OPSERVE, wait_for
from tests.service.test_routes import tensor

pytestmark = pytest.mark.doors("serve", slow=["app"])

PATH = "/v1/ops/misbehave/forward"
EXIT_CODES = {"serve": 0, "app": -signal.SIGTERM}  # uvicorn raises the signal again
PLUGIN = "import opserve\n@opserve.op\ndef version(data):\n    return data * {}\n"


@pytest.fixture
def pool():
    with ThreadPoolExecutor(12) as threads:
        yield threads


def misbehave(server, value=1, **kwargs):
    return server.post(PATH, inputs=[[value]], kwargs=kwargs)


def occupy(server, pool, folder, **kwargs):
    """A call that has begun to run."""
    (mark := folder / "running").unlink(missing_ok=True)
    future = pool.submit(misbehave, server, mark=str(mark), **kwargs)
    wait_for(mark.exists)
    return future


def raw_request(server, body, sent=None):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/msgpack\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:sent])
    return connection


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_a_traceback_goes_to_the_log_under_the_requests_id(server):
    reply = misbehave(server, how="raise")
    assert reply.status_code == 500 and "Traceback" not in reply.text
    (event,) = (
        e for e in server.events if e.get("request_id") == reply.headers["x-request-id"] and "traceback" in e
    )
    assert "trouble.py" in event["traceback"]


def test_only_the_call_that_crashes_or_hangs_fails(start, door, pool, tmp_path):
    server = start("--workers", 1, "--timeout", 1.5)
    outcomes = {"segfault": "worker_died", "hang": "timeout"}
    if door == "serve":  # to a door, the others look like those two
        outcomes |= dict.fromkeys(("exit", "fork and crash"), "worker_died")
        outcomes |= {"memory": "plugin_failed", "hang in native code": "timeout"}
    for how, code in outcomes.items():
        server.client().op("crawl", steps=0)([1])  # whose own time-out ends with it
        before, failing = server.family[1:], occupy(server, pool, tmp_path, how=how, seconds=0.2)
        behind = [pool.submit(misbehave, server, value) for value in range(4)]
        assert server.http.get("/healthz").is_success and server.http.get("/v1/ops").is_success
        assert failing.result().json()["error"]["code"] == code
        assert [future.result().json()["outputs"][0]["data"] for future in behind] == [[0], [1], [2], [3]]
        wait_for(lambda before=before: are_gone(before))
    assert (
        server.metric("worker_restarts_total"),
        server.metric('worker_restarts_total{reason="timeout"}'),
    ) == (len(outcomes), [*outcomes.values()].count("timeout"))


@pytest.mark.slow
@pytest.mark.doors("serve")
def test_a_crash_among_pipelined_calls_fails_only_its_own(start, pool):
    server = start("--workers", 1)
    replies = list(
        pool.map(lambda i: misbehave(server, i, how="segfault" if i % 100 == 70 else ""), range(300))
    )
    assert [i for i, reply in enumerate(replies) if not reply.is_success] == [70, 170, 270]
    assert all(
        reply.json()["outputs"][0]["data"] == [i] for i, reply in enumerate(replies) if reply.is_success
    )


@pytest.mark.slow
def test_when_no_worker_can_start(start, tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN.format(1))
    server = start("--workers", 1, plugins=["--plugin", plugin])
    plugin.write_text("raise RuntimeError('no licence')")
    server.workers[0].kill()
    wait_for(lambda: "no licence" in server.http.get("/readyz").text)
    refused = server.post("/v1/ops/version/forward", inputs=[[1]])
    assert (refused.status_code, refused.headers["retry-after"], server.http.get("/healthz").status_code) == (
        503,
        "1",
        200,
    )
    wait_for(lambda: [event["retry_in"] for event in server.events if "retry_in" in event][:2] == [0.25, 0.5])
    plugin.write_text(PLUGIN.format(22))
    wait_for(lambda: server.http.get("/readyz").is_success)


def test_two_plugins_of_one_name_stop_start_up(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(PLUGIN.format(1))
    command = [*OPSERVE, "serve", "--port=0", f"--store={tmp_path}/store", f"--plugin={tmp_path}"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert run.returncode == 1 and "two plugins define an operator 'version'" in run.stderr.splitlines()[-1]


def test_overload_is_refused_and_the_client_retries(start, pool, tmp_path):
    server = start("--workers", 1, "--max-queue", 2, "--max-queue-bytes", "1MiB")
    running = occupy(server, pool, tmp_path, seconds=2)
    large = pool.submit(server.client().op("misbehave"), floats(200_000))
    wait_for(lambda: server.metric("queue_length") == 2)
    with pytest.raises(opserve.Overloaded, match="bytes held"):
        server.client().op("misbehave")(floats(200_000))
    small = pool.submit(misbehave, server)
    wait_for(lambda: server.metric("queue_length") == 3)
    refused = misbehave(server)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert server.client(retries=5).op("misbehave")([7]) == [7]
    assert running.result().is_success and small.result().is_success and large.result().size == 200_000


@pytest.mark.slow
def test_a_client_that_leaves_or_stalls_costs_nothing(start, door, pool, tmp_path):
    server = start("--workers", 1, "--client-timeout", 0.5)
    running, mark = occupy(server, pool, tmp_path, seconds=2), tmp_path / "ran"
    with raw_request(
        server, msgpack.packb({"inputs": [tensor(floats(99_999))], "kwargs": {"mark": str(mark)}})
    ):
        wait_for(lambda: server.metric("queue_length") == 2)
    wait_for(lambda: server.metric("queue_length") < 2)
    assert running.result().is_success and misbehave(server).is_success and not mark.exists()

    body = msgpack.packb({"inputs": [tensor(floats(8 << 20))]})
    with raw_request(server, body, sent=1 << 20) as uploading, raw_request(server, body):
        assert uploading.recv(100).startswith(b"HTTP/1.1 408")
        wait_for(lambda: any(event["event"] == "client stalled" for event in server.events))
        assert server.metric("queue_bytes") == 0
        if door == "serve":  # uvicorn's own connection waits for the client
            server.process.terminate()
            assert server.process.wait(10) == 0


def test_a_request_without_a_body_may_wait_too(server, pool, tmp_path):
    running = occupy(server, pool, tmp_path, seconds=0.3)
    assert server.http.get("/v1/graphs/absent").status_code == 404 and running.result().is_success


def test_a_slow_reader_gets_its_own_bytes(server, client):
    own = np.full(2 << 20, 1, "float32")
    with (
        raw_request(server, msgpack.packb({"inputs": [tensor(own)]})) as connection,
        connection.makefile("rb") as reply,
    ):
        assert reply.readline().startswith(b"HTTP/1.1 200")
        length = int(http.client.parse_headers(reply)["content-length"])
        parts = []
        for other in range(2, 18):
            assert (client.op("misbehave")(own * other) == other).all()
            parts.append(reply.read(min(length // 16 + 1, length - sum(map(len, parts)))))
    assert msgpack.unpackb(b"".join(parts))["outputs"] == [tensor(own)]


def test_sigterm_lets_calls_finish_and_sigkill_leaves_no_orphan(start, door, pool, tmp_path):
    server = start("--workers", 2)
    running, family = occupy(server, pool, tmp_path, seconds=1), server.family
    for process in [family[0], *server.workers]:  # as a service manager does
        process.send_signal(signal.SIGTERM)
    assert running.result().is_success and server.process.wait(20) == EXIT_CODES[door]
    wait_for(lambda: are_gone(family), 5)

    server = start("--workers", 2)
    occupy(server, pool, tmp_path, how="spawn and hang")
    family = wait_for(lambda: any(member.name() == "sleep" for member in server.family) and server.family)
    server.process.kill()
    wait_for(lambda: are_gone(family), 5)


@pytest.mark.doors("serve")
def test_large_tensors_need_no_room_in_dev_shm(start):
    small = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("can't make a mount namespace here")
    data = floats(20 << 20)
    assert np.array_equal(start(command=[*small, *OPSERVE]).client().op("misbehave")(data), data)


@pytest.mark.doors("serve")
def test_a_reload_fails_no_call_and_a_broken_file_changes_nothing(start, tmp_path):
    (plugin := tmp_path / "plugins" / "plugin.py").parent.mkdir()
    plugin.write_text(PLUGIN.format(1))
    server = start("--reload", plugins=["--plugin", plugin])
    version = server.client().op("version")
    time.sleep(0.5)  # for the watcher to begin
    plugin.write_text("def broken(:")
    wait_for(
        lambda: version([1]) == [1] and any("reload failed" in event["event"] for event in server.events)
    )
    plugin.write_text(PLUGIN.format(2))
    wait_for(lambda: version([1]) == [2])
    wait_for(lambda: len(server.workers) == 1)


@pytest.mark.slow
@pytest.mark.doors("serve")
def test_compiling_is_not_held_against_a_call(start, tmp_path):
    server = start("--timeout", 0.5, env={"OPSERVE_CACHE_DIR": str(tmp_path / "empty")})
    assert server.client().put_graph("net", network())(data=floats(1, 3, 8, 8)).shape == (1, 5)
    assert any((tmp_path / "empty" / "kernels").iterdir())


@pytest.mark.slow
def test_a_reply_that_cannot_be_sent_fails_only_its_own_call(start, pool):
    server = start("--workers", 1)
    (worker,), process = server.workers, server.family[0]
    tile, other = server.client().op("tile", reps=4), server.client().op("negative")
    worker.suspend()
    outgrows_its_slot = pool.submit(tile, floats(10_000))
    wait_for(lambda: server.metric("queue_length") == 1)
    behind = pool.submit(other, [1])
    wait_for(lambda: server.metric("queue_length") == 2)
    limit = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (3, limit[1]))  # mapping memory takes a descriptor
    worker.resume()
    try:
        assert isinstance(outgrows_its_slot.exception(30), opserve.OpserveError)
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limit)
    assert behind.result(30) == [-1] and server.workers == [worker]
    assert (server.metric("queue_length"), server.metric("queue_bytes")) == (0, 0)


def test_a_call_that_was_sent_ahead_keeps_its_body_for_a_second_run(tmp_path, monkeypatch):
    body, slots = msgpack.packb({"inputs": [tensor(floats(10_000))]}), Slots(1 << 20)
    start = (1 - len(body)) % 4  # which leaves the tensor unaligned
    (slot := slots.take()).reserve(start + len(body))[start : start + len(body)] = body
    job = Job("forward_op", "sum", "id", MSGPACK, MSGPACK, {}, shared=slot.holding(start, len(body)))

    async def send_behind_another():
        process = WorkerProcess(None)
        process.bundles.append("another")
        process.send("ours", [job])

    monkeypatch.setattr(WorkerProcess, "_flush", lambda _: None)
    asyncio.run(send_behind_another())
    ours, theirs = socket.socketpair()
    with ours, theirs:
        worker, sent = Worker(theirs), []
        worker.send = sent.append
        worker.answer(Context(Settings(store=str(tmp_path)), "cpu"), [job])
        worker.incoming.close()
    assert sent[0].answers[0].status == 200 and job.body == body
    slots.give_back(slot)
    slots.close_idle()
