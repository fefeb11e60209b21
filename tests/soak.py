"""Mixed load on each door while its workers are killed: `make soak`, or `python -m tests.soak MINUTES`."""

import random
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgpack
import numpy as np
import psutil

import opserve
from tests.graphs import assert_close, floats, network, scaled
from tests.servers import DOORS, OPSERVE, ROOT, Server, address_of, wait_for

GROWTH_ALLOWED = 1.1
KINDS = [
    "small",
    "small",
    "large",
    "graph",
    "replace",
    "gradient",
    "progress",
    "leave",
    "session",
    "padded",
    "padded",
    "roll-out",
]
PAD = {"batch_size": 8, "pad": {"data": 0}}


def leave(port, draw):
    """Send a call with a large reply, or only part of it, and hang up."""
    body = msgpack.packb({"inputs": [[1] * 40_000], "kwargs": {"reps": 10}})
    head = "POST /v1/ops/tile/forward HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/msgpack"
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        connection.sendall(body[: draw.choice([None, -1])])


def row_sums(factor):
    graph = opserve.Graph()
    total = graph.add("sum", graph.input("data", ("N", "L"), "float32"), axis=1)
    graph.outputs = [graph.add("_mul_scalar", total, scalar=factor)]
    return graph


def log_of_sums():
    graph = opserve.Graph()
    present = graph.add("Concat", graph.input("past"), graph.input("new"), dim=0, name="present")
    graph.outputs = [graph.add("sum", present), present]
    return graph


def through_a_session(client, draw):
    """Some are left to expire."""
    session, total = client.graph("log").session({"past": "present_output"}, {"past": [0]}, idle_seconds=3), 0
    for _ in range(draw.randint(1, 20)):
        total += (count := draw.randint(1, 5000))
        assert session(new=np.ones(count, "float32")) == total
    if draw.random() < 0.8:
        session.close()


def over_grpc(server):
    """As `client.graph(name)(data=x)`."""
    import tritonclient.grpc as triton

    client = triton.InferenceServerClient(address_of(server))

    def call(name, x):
        try:
            result = client.infer(name, [triton.InferInput("data", x.shape, "FP32").set_data_from_numpy(x)])
        except triton.InferenceServerException as error:
            raise (opserve.WorkerDied(str(error)) if "during this call" in str(error) else error) from None
        return result.as_numpy(result.get_response().outputs[0].name)

    return call


def load(server, client, seed, end, door):
    """Raises on a wrong answer. A call may fail only because its worker was killed."""
    draw, counts, local = random.Random(seed), Counter(), opserve.compile(network(), threads=1)
    call = over_grpc(server) if door == "grpc" else lambda name, x: client.graph(name)(data=x)
    while time.monotonic() < end:
        kind, factor = draw.choice(KINDS), draw.randint(1, 99)
        try:
            if kind in ("small", "large"):
                x = np.full(16 if kind == "small" else draw.randint(10_000, 1_000_000), factor, "float32")
                assert np.array_equal(
                    call("misbehave", x) if door == "grpc" else client.op("misbehave")(x), x
                )
            elif kind == "graph":
                x = floats(1, 3, draw.randint(3, 40), draw.randint(3, 40), seed=factor)
                assert_close([call("net", x)], [local(data=x)])
            elif kind == "replace":
                assert client.put_graph(f"own{seed}", scaled(factor, 10_000))(data=[1]) == [factor]
            elif kind == "progress":
                seen = {}
                client.op("crawl", steps=factor).run([1], on_progress=seen.__setitem__)
                assert [*seen.items()][-1] == (factor, factor)
            elif kind == "session":
                through_a_session(client, draw)
            elif kind == "padded":  # either version may answer, but wholly
                x = np.full((draw.randint(1, 3), length := draw.randint(1, 300)), factor, "float32")
                assert {*call("sums", x) / (factor * length)} in ({1}, {2})
            elif kind == "roll-out":
                client.put_graph(*draw.choice([("sums", row_sums(1 + factor % 2)), ("log", log_of_sums())]))
            elif kind == "leave":
                leave(server.port, draw)
            else:
                assert client.op("square").vjp([factor])[1]([1]) == [2 * factor]
            counts["right"] += 1
        except opserve.WorkerDied:
            counts["worker died"] += 1
        except opserve.SessionLost:
            counts["session lost"] += 1
    return counts


def soak(door, minutes):
    end, memory, kills = time.monotonic() + 60 * minutes, [], 0
    flags = ["--plugin", ROOT / "tests" / "plugins", "--workers", 2, *["--grpc-port", 0] * (door == "grpc")]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, *flags, command=DOORS.get(door, OPSERVE)) as server,
        ThreadPoolExecutor() as pool,
    ):
        client = server.client(retries=5)
        client.put_graph("net", network())
        client.put_graph("sums", row_sums(1), **PAD)
        client.put_graph("log", log_of_sums())
        loads = [pool.submit(load, server, client, seed, end, door) for seed in range(4)]
        while time.monotonic() < end and not any(future.done() for future in loads):
            time.sleep(5)
            with suppress(psutil.NoSuchProcess):
                memory.append(server.memory())
                max(
                    server.workers, key=psutil.Process.create_time
                ).kill()  # the other lives on, to show any leak
                kills += 1
        counts = sum((future.result() for future in loads), Counter())
        wait_for(lambda: server.metric("queue_length") == server.metric("queue_bytes") == 0)
    quarter = len(memory) // 4
    early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
    print(f"{door}: {dict(counts)}, {kills} kills")
    print(f"PSS: {early / 2**20:.0f} MiB in the second quarter, {late / 2**20:.0f} in the last")
    assert late < GROWTH_ALLOWED * early and counts["worker died"] <= kills
    assert counts["session lost"] <= len(loads) * kills


def main(minutes=10):
    for door in (doors := [*DOORS, "grpc"]):
        soak(door, float(minutes) / len(doors))


if __name__ == "__main__":
    main(*sys.argv[1:])
