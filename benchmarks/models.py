"""Models in process, beside MXNet 1.9.1 with oneDNN and ONNX Runtime."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.common import MXNET_PYTHON, WORK, environment, heading, note, row

MODELS = WORK / "models"
ROUNDS = 5
# The length of the difference, relative to that of the answer. A rounding error that takes a ReLU's input
# across zero switches a whole path of the gradient: MXNet's and ours are each up to 1.6% from float64's.
AGREEMENT = {"infer": 1e-4, "train": 2 * 0.016}


class Engine:
    """It is stopped between its turns, so that its spinning threads take nothing from the next."""

    def __init__(self, name, model, batch, threads, mode="infer", **variables):
        self.name, self.mode = name, mode
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch) / "answer.npz"
            command = [
                MXNET_PYTHON if name == "mxnet" else sys.executable,
                Path(__file__).with_name("engine.py"),
            ]
            command += map(str, (name, MODELS / model, batch, threads, mode, result))
            started, pipes = (
                time.time(),
                {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE},
            )
            self.process = subprocess.Popen(
                command, env=environment(threads, **variables), text=True, **pipes
            )
            if not (line := self.process.stdout.readline()):
                raise RuntimeError(
                    f"{name} can't run {model}: {self.process.communicate()[1].strip()[-200:]}"
                )
            self.process.send_signal(signal.SIGSTOP)
            self.first_answer, self.peak = json.loads(line)["answered"] - started, json.loads(line)["peak"]
            self.answer = list(np.load(result).values())

    def time(self):
        self.process.send_signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        seconds = json.loads(self.process.stdout.readline())
        self.process.send_signal(signal.SIGSTOP)
        return seconds

    def agrees_with(self, truth):
        return [x.shape for x in truth] == [x.shape for x in self.answer] and all(
            np.linalg.norm(got - want) <= AGREEMENT[self.mode] * np.linalg.norm(want)
            for got, want in zip(self.answer, truth, strict=True)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def side_by_side(model, batch, threads, mode="infer"):
    """Each engine's median over interleaved rounds, once its answer has been checked."""
    with ExitStack() as stack:
        ours, mxnet = (
            stack.enter_context(Engine(name, model, batch, threads, mode)) for name in ("opserve", "mxnet")
        )
        engines, truth = [ours, mxnet], mxnet.answer
        if not ours.agrees_with(truth):
            with Engine("mxnet", model, batch, threads, mode, MXNET_SUBGRAPH_BACKEND="NONE") as unfused:
                truth = unfused.answer
            assert ours.agrees_with(truth), f"{model}: our answer isn't MXNet's"
            note(f"{model}: MXNet's default fusion changes its answer; ours is that of MXNet unfused")
        if mode == "infer" and (MODELS / model / f"batch{batch}.onnx").exists():
            try:
                onnx = stack.enter_context(Engine("onnxruntime", model, batch, threads))
                if not onnx.agrees_with(truth):
                    raise RuntimeError(f"{model}: ONNX Runtime's answer isn't MXNet's")
                engines.append(onnx)
            except RuntimeError as error:
                note(error)
        rounds = [[engine.time() for engine in engines] for _ in range(ROUNDS)]
        return {
            e.name: statistics.median(times)
            for e, times in zip(engines, zip(*rounds, strict=True), strict=True)
        }


def inference(names, settings):
    heading("Inference", "Model", "Batch", "Threads", "opserve, ms", "MXNet", "ONNX Runtime", "÷ the faster")
    ratios = []
    for model in names:
        for batch, threads in settings:
            try:
                times = side_by_side(model, batch, threads)
            except RuntimeError as error:
                note(error)
                continue
            ratios.append(
                times["opserve"] / min(seconds for name, seconds in times.items() if name != "opserve")
            )
            shown = [
                f"{1e3 * times[name]:.2f}" if name in times else ""
                for name in ("opserve", "mxnet", "onnxruntime")
            ]
            row(model, batch, threads, *shown, f"{ratios[-1]:.2f}")
    row("geometric mean", *[""] * 5, f"{statistics.geometric_mean(ratios):.2f}")


def beside_mxnet():
    heading("Training, memory and start", "Work", "opserve", "MXNet", "÷ MXNet")

    def compared(work, ours, theirs, digits=0):
        row(work, f"{ours:.{digits}f}", f"{theirs:.{digits}f}", f"{ours / theirs:.2f}")

    for threads in 1, 2:
        times = side_by_side("resnet18_v1", 8, threads, "train")
        compared(
            f"ResNet-18 forward and backward, batch 8, {threads} thread(s), ms",
            *(1e3 * t for t in times.values()),
        )
    starts = {"opserve": [], "mxnet": []}
    for name in [*starts] * 3:
        with Engine(name, "resnet50_v1", 1, 2) as engine:
            starts[name].append(engine)
    compared("ResNet-50 peak memory, MiB", *(runs[-1].peak / 1024 for runs in starts.values()))
    warm = [statistics.median(run.first_answer for run in runs) for runs in starts.values()]
    compared("Start to first ResNet-50 answer, warm cache, s", *warm, digits=2)
    with (
        tempfile.TemporaryDirectory() as empty,
        Engine("opserve", "resnet50_v1", 1, 2, OPSERVE_CACHE_DIR=empty) as cold,
    ):
        compared("The same with no kernel cache, s", cold.first_answer, warm[1], digits=2)


def prepare(more):
    zoo = [MXNET_PYTHON, Path(__file__).with_name("zoo.py"), MODELS, *filter(None, [more])]
    subprocess.run(zoo, check=True, stdout=sys.stderr, env=environment(os.cpu_count()))


def main(options):
    names = sorted(path.name for path in MODELS.iterdir() if re.search(options.only, path.name))
    inference(names, [(batch, threads) for batch in options.batch or (1, 8) for threads in (1, 2)])
