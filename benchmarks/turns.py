"""Engines in processes of their own, which take turns."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np

from benchmarks.common import MXNET_PYTHON, environment, note
from opserve.kernels.cpu.target import TARGET

ENGINES = {"opserve": "opserve", "mxnet": "MXNet", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
ROUNDS, FEWEST_ROUNDS, SECONDS_FOR_ROUNDS = 21, 5, 5  # slow work gets fewer rounds
# A rounding error that takes a ReLU's input across zero switches a whole path of the gradient: MXNet's and
# ours are each up to 1.6% from float64's.
AGREEMENT = {"infer": 1e-4, "train": 2 * 0.016}
TIMESTAMP = r"(\d{4}-\d\d-\d\d |\[)?\d\d:\d\d:\d\d[.\d]*\]? "


@cache
def note_once(text):
    note(text)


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
            command += map(str, (name, model, batch, threads, mode, result))
            started, log = time.time(), Path(scratch) / "log"
            with log.open("w") as errors:
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
                self.process = subprocess.Popen(
                    command, env=environment(threads, **variables), text=True, **pipes
                )
            if not (line := self.process.stdout.readline()):
                self.process.communicate()
                raise RuntimeError(f"{name} can't run {model.name}: {log.read_text().strip()[-200:]}")
            for warning in log.read_text().splitlines():  # it may say that the engine isn't at its best
                note_once(f"{name}: {re.sub(TIMESTAMP, '', warning)}")
            self.process.send_signal(signal.SIGSTOP)
            answered, self.first_run, self.peak = json.loads(line).values()
            self.first_answer = answered - started
            self.answer = list(np.load(result).values())

    def time(self):
        self.process.send_signal(signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        seconds = json.loads(self.process.stdout.readline())
        self.process.send_signal(signal.SIGSTOP)
        return seconds

    def error_from(self, truth):
        """The length of the difference, relative to that of the answer, in the worst output."""
        if [x.shape for x in truth] != [x.shape for x in self.answer]:
            return np.inf
        pairs = zip(self.answer, truth, strict=True)
        return np.max([np.linalg.norm(got - want) / (np.linalg.norm(want) or 1e-30) for got, want in pairs])

    def agrees_with(self, truth):
        return self.error_from(truth) <= AGREEMENT[self.mode]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


class Turns:
    """Short turns, round after round, so that a spell in which the machine is slow hits all alike."""

    def __init__(self, engines, seconds=SECONDS_FOR_ROUNDS):
        rounds, end = [], time.monotonic() + seconds
        while len(rounds) < (ROUNDS if time.monotonic() < end else FEWEST_ROUNDS):
            rounds.append([engine.time() for engine in engines])
        self._times = dict(zip(engines, np.transpose(rounds), strict=True))
        self.milliseconds = {engine: 1e3 * np.median(own) for engine, own in self._times.items()}

    def ratio(self, ours, peers):
        """The median, over the rounds, of our time ÷ a peer's; for the peer that does best."""
        return max(np.median(self._times[ours] / self._times[peer]) for peer in peers)


def setting_names(settings):
    return [f"Batch {batch}, {threads} thread{'s' * (threads > 1)}" for batch, threads in settings]


@cache
def describe_peers():
    versions = (f"{ENGINES[name]} {metadata.version(name)}" for name in ("onnxruntime", "openvino"))
    print(f"\nPeers: MXNet 1.9.1, {', '.join(versions)}. Kernels for {TARGET.cpu}; {os.cpu_count()} cores.")
