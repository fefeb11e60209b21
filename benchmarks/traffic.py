"""Sessions, batches of unequal lengths and gRPC, each beside ONNX Runtime as its best user would serve it."""

import itertools
import re
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgpack
import numpy as np

import opserve
from benchmarks.common import WORK, heading, row
from benchmarks.sizes import MINILM, downloaded, runtime_for, sentence
from benchmarks.wire import MSGPACK, floats, scratch, tensor
from tests.servers import Process, Server, free_port, wait_for

ROUNDS, SECONDS = 3, 2
IN_TURN = """bodies = {{}}
for at = 1, {count} do
  file = io.open("{folder}/" .. at, "rb")
  bodies[at] = file:read("*a")
  file:close()
end
turn = 0
function request()
  turn = turn % #bodies + 1
  return wrk.format("POST", nil, {{["Content-Type"] = "application/msgpack"}}, bodies[turn])
end
"""


def peer(kind, path, folder):
    command = [sys.executable, "-m", "benchmarks.runtime_servers", kind, path, port := free_port()]
    process = Process(command, port, folder / "peer.log")

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    wait_for(is_listening)
    return process


def medians(*measures):
    return [*map(statistics.median, zip(*([x() for x in measures] for _ in range(ROUNDS)), strict=True))]


def sessions(options):
    from examples.generation import generate as example

    heading("distilgpt2, ms for a token", "Prompt", "A session over HTTP", "ONNX Runtime in process", "Ratio")
    if not example.FILE.exists():
        example.export()
    runtime = runtime_for(example.FILE)

    def timed(step, prompt):
        first = example.generate(step, prompt, 1)
        start, tokens = time.perf_counter(), example.generate(step, first, 32)
        found.add(tuple(tokens))
        return 1e3 * (time.perf_counter() - start) / 32

    def ours(prompt):
        with model.session(example.STATE, example.EMPTY) as session:
            return timed(session, prompt)

    def theirs(prompt):
        cache = dict(example.EMPTY)

        def step(ids):
            logits, *presents = runtime.run(None, {"ids": ids, **cache})
            cache.update(zip(cache, presents, strict=True))
            return logits

        return timed(step, prompt)

    with Server(scratch(), "--workers", 1, "--threads", 1) as server, server.client() as client:
        model = client.put_graph("decoder", opserve.load(example.FILE))
        for length in 8, 800:
            prompt, found = [*range(1000, 1000 + length)], set()
            own, other = medians(partial(ours, prompt), partial(theirs, prompt))
            assert len(found) == 1, "the tokens differ"
            row(length, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}")


def rate(server, path, callers, folder, seconds=SECONDS):
    command = [
        "wrk",
        "-t1",
        f"-c{callers}",
        f"-d{seconds}",
        "--timeout=60",
        "-s",
        folder / "turns.lua",
        server.url + path,
    ]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    server.http.post(
        path, content=(folder / "1").read_bytes(), headers=MSGPACK
    ).raise_for_status()  # now it is idle
    return float(re.search(r"Requests/sec:\s*(\S+)", report)[1])


def with_bodies(folder, calls):
    for at, inputs in enumerate(calls, 1):
        (folder / str(at)).write_bytes(msgpack.packb({"inputs": {k: tensor(x) for k, x in inputs.items()}}))
    (folder / "turns.lua").write_text(IN_TURN.format(count=len(calls), folder=folder))


def perceptron(*widths):
    graph = opserve.Graph()
    value = graph.input("data", ("N", widths[0]), "float32")
    for features, units in itertools.pairwise(widths):
        weight = graph.alloc_arg("weight", floats(units, features) / features**0.5)
        value = graph.add("relu", graph.add("FullyConnected", value, weight, num_hidden=units, no_bias=True))
    graph.outputs = [value]
    return graph


def batching(options):
    """Sentences have 5 to 60 tokens, and most are short, as queries are."""
    rng, path, folder, callers = np.random.default_rng(0), downloaded(MINILM), scratch(), (1, 2, 4, 16, 64)
    sentences = [sentence(rng, int(x)) for x in rng.lognormal(2.7, 0.5, 200).clip(5, 60)]
    work = {
        "MiniLM": (opserve.load(path), sentences, dict.fromkeys(sentences[0], 0)),
        "an MLP of 1.9 million weights": (perceptron(784, 1024, 1024, 10), [{"data": floats(1, 784)}], {}),
        "one of 1,300": (perceptron(16, 64, 4), [{"data": floats(1, 16)}], {}),
    }
    heading("The rate with batching ÷ without, on two workers", "Model", *(f"{x} callers" for x in callers))
    with Server(folder, "--workers", 2, "--threads", 1) as server, server.client() as client:
        ways = [partial(rate, server, f"/v1/graphs/{name}/forward") for name in ("batched", "alone")]
        for name, (graph, calls, pad) in reversed(work.items()):
            with_bodies(folder, calls)
            client.put_graph("alone", graph)
            client.put_graph("batched", graph, batch_size=32, pad=pad, samples=calls[:4] if pad else None)
            for way in ways:
                way(16, folder)
            rates = (
                medians(*(partial(way, count, folder, 1 + bool(pad)) for way in ways)) for count in callers
            )
            row(name, *(f"{batched / alone:.2f}" for batched, alone in rates))
        with peer("http", path, folder) as other:
            ours, theirs = medians(partial(ways[0], 16, folder), partial(rate, other, "/", 16, folder))
    heading("Sentences a second from 16 callers", "opserve", "FastAPI on ONNX Runtime", "Ratio")
    row(f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")


def over_grpc(options):
    import tritonclient.grpc as triton

    from benchmarks.onnx_models import MODELS, prepare

    def calls_a_second(port, name, x, want):
        def caller(end):
            with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
                data, count = triton.InferInput(name, x.shape, "FP32").set_data_from_numpy(x), 0
                while time.perf_counter() < end:
                    result, count = client.infer("model", [data]), count + 1
            got = result.as_numpy(result.get_response().outputs[0].name)
            np.testing.assert_allclose(got, want, atol=1e-3 * abs(want).max())
            return count

        with ThreadPoolExecutor(8) as pool:
            start = time.perf_counter()
            return sum(pool.map(caller, [start + SECONDS] * 8)) / (time.perf_counter() - start)

    prepare("trained_resnet50")
    opserve.save(perceptron(16, 64, 4), small := WORK / "small.onnx")
    heading(
        "tritonclient.grpc from 8 threads, calls a second",
        "Model",
        "opserve",
        "grpc.aio on ONNX Runtime",
        "Ratio",
    )
    for title, path, x, workers in (
        ("an MLP of 1,300 weights", small, floats(1, 16), 1),
        ("ResNet-50", MODELS / "trained_resnet50/model.onnx", floats(1, 3, 224, 224), 2),
    ):
        runtime, folder, port = runtime_for(path), scratch(), free_port()
        name = runtime.get_inputs()[0].name
        flags = "--model", f"model={path}", "--grpc-port", port, "--workers", workers, "--threads", 1
        with Server(folder, *flags), peer("grpc", path, folder) as other:
            want = runtime.run(None, {name: x})[0]
            ours, theirs = medians(*(partial(calls_a_second, at, name, x, want) for at in (port, other.port)))
        row(title, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}")
