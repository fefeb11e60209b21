"""Traced NumPy functions beside NumPy itself and `jax.jit`, in float32, on one core."""

import inspect
import os
import re
import runpy
import statistics
import types
from functools import partial
from pathlib import Path

import numpy as np

import opserve
from benchmarks.common import heading, interleaved, note, row

ROWS = 1 << 16


def several(result):
    return list(result) if isinstance(result, tuple) else [result]


def samples(function):
    rng, entries = np.random.default_rng(0), inspect.signature(function).parameters.items()
    shapes = {name: [ROWS if x == "N" else x for x in entry.default] for name, entry in entries}
    return {name: rng.uniform(0.5, 1.5, shape).astype("float32") for name, shape in shapes.items()}


def compiled(function, inputs):
    graph = opserve.Graph()
    graph.outputs = several(
        graph.trace(function, *(graph.input(n, x.shape, x.dtype) for n, x in inputs.items()))
    )
    return opserve.compile(graph, threads=1)


def jitted(function, inputs, transform=lambda twin: twin):
    """With only its imports changed, and its inputs already JAX's arrays. None if JAX can't trace it so."""
    import jax
    import jax.scipy.special

    scope = function.__globals__ | {"np": jax.numpy, "special": jax.scipy.special}
    twin, arrays = jax.jit(transform(types.FunctionType(function.__code__, scope))), jax.device_put(inputs)
    try:
        twin(**arrays)
    except TypeError as error:
        if "immutable" not in str(error):
            raise
        return note(f"JAX can't trace {function.__name__}: {str(error)[:80]}")
    return lambda: jax.block_until_ready(twin(**arrays))


def speeds(function):
    """Ours and, if it can, JAX's, as multiples of NumPy's."""
    inputs = samples(function)
    engines = list(filter(None, (partial(compiled(function, inputs), **inputs), jitted(function, inputs))))
    exact = several(function(**{name: x.astype("float64") for name, x in inputs.items()}))
    for engine in engines:
        for got, want in zip(several(engine()), exact, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-3 * np.abs(want).max(), err_msg=function.__name__)
    numpys, *times = interleaved(lambda: function(**inputs), *engines)
    return numpys, [numpys / seconds for seconds in times]


def function_files(options):
    """Each file's name and functions. While they are taken, this process has one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # before JAX starts, since it makes a thread for each
    for path in filter(None, (Path(__file__).with_name("functions.py"), options.functions)):
        functions = filter(inspect.isfunction, runpy.run_path(str(path)).values())
        yield Path(path).name, [x for x in functions if re.search(options.only, x.__name__)]
    os.sched_setaffinity(0, cores)


def main(options):
    for name, functions in function_files(options):
        heading(f"{name}, as multiples of NumPy's speed", "Function", "NumPy, ms", "opserve", "jax.jit")
        found = []
        for function in functions:
            seconds, own = speeds(function)
            found.append(own)
            row(function.__name__, f"{1e3 * seconds:.1f}", *[*(f"{x:.2f}" for x in own), "–"][:2])
        both = zip(*(own for own in found if len(own) > 1), strict=True)
        row("Geometric mean", "", f"{statistics.geometric_mean(own[0] for own in found):.2f}", "")
        row("The same, where JAX ran", "", *(f"{statistics.geometric_mean(x):.2f}" for x in both))
