"""Time and memory at a usual size and at ten times that, each on a fresh server."""

import time
from pathlib import Path

import numpy as np

import opserve
from benchmarks.common import heading, row
from benchmarks.wire import scratch
from tests.servers import Server


def tensor_call(mebibytes):
    data = np.ones(mebibytes << 18, "float32")
    return lambda client: client.op("negative")(data)[-1] == -1


def long_chain(nodes):
    graph = opserve.Graph()
    value = graph.input("x")
    for _ in range(nodes):
        value = graph.add("_plus_scalar", value, scalar=1)
    graph.outputs = [value]
    return lambda client: client.put_graph("chain", graph)(x=[0]) == [nodes]


def peak_kib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def measured(work):
    """Seconds, and the growth of the worker's peak memory in MiB."""
    with Server(scratch(), "--workers", 1, "--timeout", 300) as server, server.client() as client:
        assert long_chain(100)(client)  # loads the compiler
        Path(f"/proc/{server.workers[0].pid}/clear_refs").write_text("5")  # the peak starts again from here
        before, start = peak_kib(server.workers[0]), time.perf_counter()
        assert work(client)
        return time.perf_counter() - start, (peak_kib(server.workers[0]) - before) / 1024


def main(options):
    heading("Ten times the size", "Work", "Seconds", "Ratio", "Worker's memory, MiB", "Ratio")
    for title, work, size in (
        ("One call of 24 and of 240 MiB", tensor_call, 24),
        ("Storing and first running a chain of 5,000 and of 50,000 nodes", long_chain, 5000),
    ):
        pairs = zip(measured(work(size)), measured(work(10 * size)), strict=True)
        row(title, *(cell for a, b in pairs for cell in (f"{a:.3g}, {b:.3g}", f"{b / a:.1f}")))
