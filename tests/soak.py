"""Mixed load while workers are killed: `make soak`, or `python -m tests.soak MINUTES`."""

import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil

import opserve
from tests.graphs import assert_close, floats, network, scaled
from tests.servers import ROOT, Server

GROWTH_ALLOWED = 1.1


def load(client, seed, end):
    """Raises on a wrong answer. A call may fail only because its worker was killed."""
    draw, counts, local = random.Random(seed), Counter(), opserve.compile(network(), threads=1)
    while time.monotonic() < end:
        kind, factor = (
            draw.choice(["small", "small", "large", "graph", "replace", "gradient"]),
            draw.randint(1, 99),
        )
        try:
            if kind in ("small", "large"):
                x = np.full(16 if kind == "small" else draw.randint(10_000, 1_000_000), factor, "float32")
                assert np.array_equal(client.op("misbehave")(x), x)
            elif kind == "graph":
                x = floats(1, 3, draw.randint(3, 40), draw.randint(3, 40), seed=factor)
                assert_close([client.graph("net")(data=x)], [local(data=x)])
            elif kind == "replace":
                assert client.put_graph(f"own{seed}", scaled(factor, 10_000))(data=[1]) == [factor]
            else:
                assert client.op("square").vjp([factor])[1]([1]) == [2 * factor]
            counts["right"] += 1
        except opserve.WorkerDied:
            counts["worker died"] += 1
    return counts


def main(minutes=10):
    end, memory, kills = time.monotonic() + 60 * float(minutes), [], 0
    flags = ["--plugin", ROOT / "tests" / "plugins", "--workers", 2]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, *flags) as server,
        ThreadPoolExecutor() as pool,
    ):
        client = server.client(retries=5)
        client.put_graph("net", network())
        loads = [pool.submit(load, client, seed, end) for seed in range(4)]
        while time.monotonic() < end and not any(future.done() for future in loads):
            time.sleep(5)
            with suppress(psutil.NoSuchProcess):
                memory.append(server.memory())
                max(
                    server.workers, key=psutil.Process.create_time
                ).kill()  # the other lives on, to show any leak
                kills += 1
        counts = sum((future.result() for future in loads), Counter())
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    print(f"{dict(counts)}, {kills} kills")
    print(f"PSS: {early / 2**20:.0f} MiB in the second quarter, {late / 2**20:.0f} in the last")
    assert late < GROWTH_ALLOWED * early and counts["worker died"] <= kills


if __name__ == "__main__":
    main(*sys.argv[1:])
