"""Streams of calls whose sizes never repeat, each in a new process, beside ONNX Runtime on one thread."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.common import WORK, environment, heading, row
from benchmarks.engine import peak_kib

LEAST_START = 0.25  # seconds; importing NumPy and a client takes about that long


def sentence(rng, length, rows=1):
    ids = rng.integers(1000, 30000, (rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def speech(rng, length):
    noiseless = np.float32([0, 1, 0])
    return {
        "input": rng.integers(14, 60, (1, length)),
        "input_lengths": np.array([length]),
        "scales": noiseless,
    }


MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
STREAMS = {
    "MiniLM, 5 to 150 tokens": (MINILM, sentence, range(5, 151)),
    "MiniLM, 2 to 9 rows": (MINILM, lambda rng, size: sentence(rng, size, 2 + size % 8), range(8, 56)),
    "Piper, 15 to 60 phonemes": (PIPER, speech, range(15, 61, 3)),
}


def downloaded(model):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(*model)


def runtime_for(path, threads=1):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def opened(engine, path):
    """A function from inputs to the first output. The engine may be a server's URL."""
    if engine == "onnxruntime":
        session = runtime_for(path)
        return lambda inputs: session.run(None, inputs)[0]
    import opserve

    if engine == "opserve":
        model = opserve.compile(opserve.load(path), threads=1)
    else:
        from opserve_client import Client

        model = Client(engine).graph("stream")
    return lambda inputs: next(iter(model.run(inputs).values()))


def stream(name, engine, path, count):
    (_, make, sizes), rng = STREAMS[name], np.random.default_rng(0)
    first, *later = [make(rng, size) for size in rng.permutation(sizes)][: int(count)]
    start = time.perf_counter()
    run = opened(engine, path)
    sums, ready = [float(abs(run(first)).sum())], time.perf_counter()
    sums += [float(abs(run(inputs)).sum()) for inputs in later]
    print(json.dumps([sums, time.perf_counter() - ready, peak_kib(), ready - start]))


def ratios(name, folder):
    from tests.servers import Server

    def measured(engine, count=1000):
        command = [sys.executable, "-m", "benchmarks.sizes", name, engine, path, str(count)]
        return json.loads(subprocess.check_output(command, env=environment(1, **cache)))

    path, cache = downloaded(STREAMS[name][0]), {"OPSERVE_CACHE_DIR": f"{folder}/cache"}
    cold, _, ours, theirs = (
        measured("opserve", 1),
        measured("opserve", 8),
        *map(measured, ("opserve", "onnxruntime")),
    )
    with Server(folder, "--model", f"stream={path}", "--workers", 1, "--threads", 1, env=cache) as server:
        served = measured(server.url)
    for found in ours, served:
        np.testing.assert_allclose(found[0], theirs[0], rtol=5e-3)
    start = max(theirs[3], LEAST_START)
    return ours[1] / theirs[1], served[1] / theirs[1], ours[2] / theirs[2], ours[3] / start, cold[3] / start


def main(options):
    from tests.servers import Server

    columns = "Later calls", "The same over HTTP", "Peak memory", "To the first answer", "With an empty cache"
    heading("A new size in every call: ours ÷ ONNX Runtime's", "Stream", *columns)
    rows = []
    WORK.mkdir(parents=True, exist_ok=True)
    for name in STREAMS:
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            rows.append(ratios(name, folder))
        row(name, *(f"{x:.2f}" for x in rows[-1]))
    row("Geometric mean", *(f"{statistics.geometric_mean(x):.2f}" for x in zip(*rows, strict=True)))
    heading("A server with MiniLM", "Workers", "Proportional set size, MiB")
    for workers in 1, 4:
        flags = "--model", f"stream={downloaded(MINILM)}", "--workers", workers, "--threads", 1
        with tempfile.TemporaryDirectory(dir=WORK) as folder, Server(folder, *flags) as server:
            model, rng = server.client().graph("stream"), np.random.default_rng(0)
            with ThreadPoolExecutor(8) as pool:
                [*pool.map(model.run, [sentence(rng, length) for length in range(5, 70)])]
            row(workers, server.memory() >> 20)


if __name__ == "__main__":
    stream(*sys.argv[1:])
