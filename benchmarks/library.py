"""The traced NumPy and SciPy functions, one at a time, beside their originals, on one core."""

import ast
import functools
import itertools
import re
import runpy
import statistics
import time
import warnings
from pathlib import Path

import numpy as np

import opserve
from benchmarks.common import WORK, heading, row

PRELUDE = """import numpy as np
from scipy import fft, integrate, interpolate, linalg, ndimage, signal, special, stats
from scipy.spatial import distance

DENOMINATOR, SECTIONS = signal.butter(4, 0.2)[1], signal.butter(6, 0.2, output="sos")
"""
SMALL, LARGE = 128, 1 << 20
LONGEST = 0.006  # seconds of the original; a slower function gets fewer elements, to keep the run short

_names = (f"library{count}" for count in itertools.count())


def calls(only):
    for line in Path(__file__).with_name("library_calls.txt").read_text().splitlines()[1:]:
        parts = [x.split(",") if at % 2 else [x] for at, x in enumerate(re.split("[{}]", line))]
        yield from (text for x in itertools.product(*parts) if re.search(only, text := "".join(x)))


@functools.lru_cache(maxsize=64)
def sample(name, size, extra, dtype):
    """About `size` elements, with `extra` more along the axis whose length varies."""
    rng, side = np.random.default_rng(ord(name)), int(size**0.5) + extra
    shapes = {"m": (size // 64 + extra, 64), "p": (size // 3 + extra, 3), "g": (side, side), "k": 9}
    if name == "i":
        return rng.integers(0, min(size, 1000), size + extra)
    if name in "st":  # rising: as long as x, and a short table
        return np.linspace(0, 1, size + extra if name == "s" else 100, dtype=dtype)
    if name == "a":  # positive definite
        root = rng.normal(size=(side, side))
        return (root @ root.T / side + np.eye(side)).astype(dtype)
    return rng.uniform(0.05, 0.95, shapes.get(name, size + extra)).astype(dtype)


def defined(text):
    """The function and its parameters. Tracing reads its source, so that is a file."""
    names = sorted({x.id for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Name) and len(x.id) == 1})
    path = WORK / "library" / f"{text.encode().hex()[-200:]}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{PRELUDE}def call({', '.join(names)}):\n    return {text}\n")
    return runpy.run_path(str(path))["call"], names


def seconds(function, inputs):
    start = time.perf_counter()
    function(*inputs)
    return time.perf_counter() - start


def compiled(function, inputs):
    result = function(*inputs)
    outputs = [f"result{at}" for at in range(len(result) if isinstance(result, tuple | list) else 1)]
    return opserve.compile(opserve.op(trace=True, outputs=outputs, name=next(_names))(function), threads=1)


def speed(function, model, streams):
    """Ours as a multiple of the original's. The first call makes the plan."""
    ratios = [seconds(function, inputs) / seconds(model, inputs) for inputs in streams]
    return statistics.median(ratios[1:])


def speeds(text, dtype, longest=LONGEST):
    """Large, large with a new length in each call, and small."""
    function, names = defined(text)

    def inputs(size, extra=0):
        return [sample(name, size, extra, dtype) for name in names]

    function(*inputs(size := LARGE >> 6))
    while size < LARGE and 4 * seconds(function, inputs(size)) < longest:
        size *= 4
    model = compiled(function, inputs(size))
    repeated = speed(function, model, [inputs(size)] * 6)
    changing = speed(function, model, [inputs(size, extra) for extra in range(1, 7)])
    return repeated, changing, speed(function, model, [inputs(SMALL * 32 if "m" in names else SMALL)] * 6)


def main(options):
    columns = "Large", "Large, a new length in each call", "Small"
    with warnings.catch_warnings(action="ignore"):
        found = {text: speeds(text, options.dtype) for text in calls(options.only)}
    heading(f"{len(found)} calls in {options.dtype}, as multiples of the original's speed", "Call", *columns)
    row("Geometric mean", *(f"{statistics.geometric_mean(x):.2f}" for x in zip(*found.values(), strict=True)))
    for text in sorted(found, key=lambda text: min(found[text][:2]))[:10]:
        row(f"`{text}`", *(f"{x:.2f}" for x in found[text]))
