"""ONNX models in process, beside ONNX Runtime and OpenVINO."""

import re
import statistics
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.common import WORK, environment, heading, row
from benchmarks.turns import ENGINES, Engine, Turns, describe_peers, setting_names

MODELS = WORK / "onnx"
NAMES = ("opserve", "onnxruntime", "openvino")
PEERS = [ENGINES[name] for name in NAMES[1:]]


def prepare(*models):
    command = [sys.executable, "-m", "benchmarks.onnx_zoo", MODELS, *models]
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment(2))
    describe_peers()


def started(stack, names, model, *setting):
    return [stack.enter_context(Engine(name, MODELS / model, *setting)) for name in names]


def milliseconds(turns):
    return [f"{time:.1f}" for time in turns.milliseconds.values()]


def main(options):
    prepare()
    models = sorted(
        x.name
        for x in MODELS.iterdir()
        if re.search(options.only, x.name) and not re.search("int8|trained", x.name)
    )
    settings = [(batch, threads) for batch in options.batch or (1, 8) for threads in (1, 2)]
    columns = "÷ the faster", "Peak MiB", "ONNX Runtime's", "Ratio"
    heading("ONNX in float32, in ms", "Model", "Batch", "Threads", "opserve", *PEERS, *columns)
    ratios = {model: [] for model in models}
    for model in models:  # compiling its kernels, which happens once, would count towards its memory
        with Engine("opserve", MODELS / model, *settings[0]):
            pass
    for model, setting in ((model, setting) for model in models for setting in settings):
        with ExitStack() as stack:
            engines = ours, runtime, _ = started(stack, NAMES, model, *setting)
            for engine in engines:
                assert engine.agrees_with(runtime.answer), f"{model}: {engine.name} differs from ONNX Runtime"
            turns = Turns(engines)
        ratios[model].append(turns.ratio(ours, engines[1:]))
        memory = ours.peak >> 10, runtime.peak >> 10, f"{ours.peak / runtime.peak:.2f}"
        row(model, *setting, *milliseconds(turns), f"{ratios[model][-1]:.2f}", *memory)
    heading("Our time ÷ that of the faster peer", "Model", *setting_names(settings))
    ratios["Geometric mean"] = [*map(statistics.geometric_mean, zip(*ratios.values(), strict=True))]
    for name, own in ratios.items():
        row(name, *(f"{ratio:.2f}" for ratio in own))
