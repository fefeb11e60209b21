"""The server as shipped, driven by wrk: beside other servers, and as two replicas."""

import re
import shutil
import statistics
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgpack
import numpy as np

import opserve
from benchmarks.common import WORK, heading, interleaved, note, row
from benchmarks.models import MODELS
from tests.servers import DOORS, OPSERVE, Process, Server, free_port, nginx, wait_for

HERE = Path(__file__).parent
MSGPACK = {"content-type": "application/msgpack"}
ROUNDS, SECONDS = 5, 1
# opserve tells glibc to keep large freed blocks, and most of a large call is page faults without that.
# So that servers are compared and not allocators, every one is started with these.
RAISED_THRESHOLDS = {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
SCRIPT = """wrk.method = "POST"
wrk.headers["Content-Type"] = "application/msgpack"
wrk.body = io.open("{}", "rb"):read("*a")
"""


def tensor(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def scratch():
    shutil.rmtree(WORK / "wire", ignore_errors=True)
    (WORK / "wire").mkdir(parents=True)
    return WORK / "wire"


def rates(targets, message, expected, connections):
    """The median requests a second of each (server, path), over interleaved rounds, answers checked first."""
    body = msgpack.packb(message)
    (WORK / "body").write_bytes(body)
    (WORK / "post.lua").write_text(SCRIPT.format(WORK / "body"))
    for server, path in targets:
        (output,) = msgpack.unpackb(server.http.post(path, content=body, headers=MSGPACK).content)["outputs"]
        np.testing.assert_allclose(
            np.frombuffer(output["data"], "float32"), expected.ravel(), rtol=1e-4, atol=1e-4
        )

    def rate(server, path):
        seconds = SECONDS * (4 if len(body) > 1 << 24 else 1)
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}",
            "--timeout=60",
            "-s",
            WORK / "post.lua",
            server.url + path,
        ]
        server.http.post(path, content=body, headers=MSGPACK)  # it has been idle during the others' turns
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "Non-2xx" not in report, report
        server.http.post(path, content=body, headers=MSGPACK)  # its queue is empty once this is answered
        return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])

    return [
        statistics.median(own)
        for own in zip(*([rate(*t) for t in targets] for _ in range(ROUNDS)), strict=True)
    ]


def mosec(folder, env=None):
    port = free_port()
    flags = [
        "--address=127.0.0.1",
        f"--port={port}",
        f"--path={folder}/m{port}",
        "--timeout=60000",
        "--log-level=error",
    ]
    command = [sys.executable, HERE / "peers.py", *flags, f"--max-request-size={1 << 28}"]
    return Process(command, port, folder / f"mosec-{port}.log", env, "/")


def uvicorn(folder, *app):
    port = free_port()
    flags = ["--host=127.0.0.1", f"--port={port}", "--no-access-log", "--lifespan=off", f"--app-dir={HERE}"]
    command = [sys.executable, "-m", "uvicorn", *app, *flags]
    server = Process(command, port, folder / f"uvicorn-{port}.log", RAISED_THRESHOLDS)
    wait_for(lambda: "running on" in server.log.read_text())
    return server


def shown(rate):
    return f"{rate:,.{int(rate < 100)}f}"


def main(options):
    if not shutil.which("wrk"):
        return note("the wire benchmarks need wrk")
    columns = ["opserve serve", "mosec", "÷ mosec", "create_app()", "÷ mosec"]
    columns += ["FastAPI", "bare uvicorn", "mosec, default allocator"]
    heading("The wire, in requests a second", "Work", *columns)
    folder = scratch()
    with ExitStack() as stack:
        flags = "--plugin", HERE / "plugin.py", "--workers", 1
        ours, app = (
            stack.enter_context(Server(folder, *flags, env=RAISED_THRESHOLDS, command=command))
            for command in DOORS.values()
        )
        starts = [
            partial(mosec, folder, RAISED_THRESHOLDS),
            partial(uvicorn, folder, "peers:fastapi_app", "--factory"),
            partial(uvicorn, folder, "peers:bare_app"),
            partial(mosec, folder),
        ]
        peers = [(stack.enter_context(start()), "/inference") for start in starts]
        idle = ours.memory()
        for work, op, shape, connections in [
            ("16 floats, 16 connections, a plugin", "plugin_relu", (16,), 16),
            ("the same, built in", "relu", (16,), 16),
            ("1×3×224×224, 16 connections, a plugin", "plugin_relu", (1, 3, 224, 224), 16),
            ("64 MiB, one connection, a plugin", "plugin_relu", (1, 16, 1024, 1024), 1),
        ]:
            x, path = floats(*shape), f"/v1/ops/{op}/forward"
            own, through_app, theirs, *rest = rates(
                [(ours, path), (app, path), *peers], {"inputs": [tensor(x)]}, np.maximum(x, 0), connections
            )
            cells = [shown(own), shown(theirs), f"{own / theirs:.2f}"]
            row(work, *cells, shown(through_app), f"{through_app / theirs:.2f}", *map(shown, rest))
        above = (peak_memory(ours, x) - idle) / x.nbytes
        print(f"\nPeak PSS above idle during 64 MiB calls: {above:.1f} times the tensor.")
    return None


def peak_memory(server, x):
    with server.client() as client:
        calls = threading.Thread(target=lambda: [client.op("plugin_relu")(x).shape for _ in range(20)])
        calls.start()
        samples = [server.memory()]
        while calls.is_alive():
            samples.append(server.memory())
    return max(samples)


def client(options):
    heading("The client", "Tensor", "Client, ms", "httpx with the same bytes", "Ratio")
    with (
        Server(scratch(), "--plugin", HERE / "plugin.py", "--workers", 1) as server,
        server.client() as connection,
    ):
        for shape, rounds in ((16,), 2000), ((1, 3, 224, 224), 400), ((1, 16, 1024, 1024), 9):
            x, relu = floats(*shape), connection.op("plugin_relu")
            body = msgpack.packb({"inputs": [tensor(x)]})
            np.testing.assert_array_equal(relu(x), np.maximum(x, 0))
            ours, raw = interleaved(
                partial(relu, x),
                partial(server.http.post, "/v1/ops/plugin_relu/forward", content=body, headers=MSGPACK),
                rounds=rounds,
            )
            row("×".join(map(str, shape)), f"{1e3 * ours:.2f}", f"{1e3 * raw:.2f}", f"{ours / raw:.2f}")


def replicas(options):
    heading("ResNet-18 behind nginx, at 8 connections", "One replica, per second", "Two", "Ratio")
    model, folder = MODELS / "resnet18_v1", scratch()
    graph, x = opserve.load(model / "symbol.json", model / "model.params"), floats(1, 3, 224, 224)
    with ExitStack() as stack:
        pinned = [["taskset", "-c", core, *OPSERVE] for core in (0, 1)]
        servers = [stack.enter_context(Server(folder, command=command)) for command in pinned]
        stack.enter_context(servers[0].client()).put_graph("resnet", graph)
        (folder / "one").mkdir()
        fronts = [
            stack.enter_context(nginx(folder / "one", servers[0])),
            stack.enter_context(nginx(folder, *servers)),
        ]
        targets = [(front, "/v1/graphs/resnet/forward") for front in fronts]
        one, two = rates(targets, {"inputs": {"data": tensor(x)}}, opserve.compile(graph)(data=x), 8)
    row(f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}")
