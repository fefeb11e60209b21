"""Programs with loops and branches, on one thread: beside NumPy and Numba, and beside JAX's `scan`."""

import inspect
import os
import re
import runpy
import statistics
import tempfile
import time
import warnings
from functools import partial
from unittest import mock

import numpy as np

import opserve
from benchmarks.common import ROOT, heading, interleaved, row
from benchmarks.traced import several
from opserve.testing import tier_of

STEPS, ENSEMBLE = 1000, 1000


def best(*actions, seconds=0.2):
    """The least seconds of each, in turns."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append(interleaved(*actions, rounds=1))
    return np.min(rounds, 0)


def with_numba(function, arguments):
    """The same text, with every function of its file jitted. None if Numba refuses it."""
    import numba

    scope = runpy.run_path(function.__code__.co_filename)
    names = scope[function.__name__].__globals__
    names |= scope | {name: numba.njit(x) for name, x in scope.items() if inspect.isfunction(x)}
    try:
        with warnings.catch_warnings(action="ignore"):
            names[function.__name__](*arguments)
    except Exception:  # it refuses in many ways, an AssertionError among them
        return None
    return partial(names[function.__name__], *arguments)


def figures(function, inputs, kwargs):
    want = several(function(*inputs, **kwargs))
    operator = opserve.op(function, trace=True, outputs=[f"y{at}" for at in range(len(want))])
    model = opserve.compile(operator, kwargs=kwargs, threads=1)
    ours = partial(model, *inputs)
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, OPSERVE_CACHE_DIR=empty):
        (first,) = interleaved(lambda: (ours(), ours()), rounds=1)
    for got, right in zip(several(ours()), want, strict=True):
        np.testing.assert_allclose(got, right, atol=1e-7 * np.abs(right).max(), err_msg=function.__name__)
    numbas = with_numba(function, [*inputs, *kwargs.values()])
    own, numpys, *peer = best(*filter(None, (ours, partial(function, *inputs, **kwargs), numbas)))
    if not tier_of(operator, *inputs, **kwargs).compiled:
        return numpys, [numpys / own, peer and peer[0] / own, None, first]
    forward, gradient = best(ours, partial(model.grad, *inputs, out_grads=[*map(np.ones_like, want)]))
    return numpys, [numpys / own, peer and peer[0] / own, gradient / forward, first]


def programs(options):
    columns = "Our speed ÷ NumPy's", "÷ Numba's", "With gradient ÷ forward", "First two calls, s"
    heading("Programs with loops", "Program", "NumPy, ms", *columns)
    cases, rows = runpy.run_path(options.programs or ROOT / "tests/tracing/programs.py")["CASES"], []
    for function, (size, make) in cases.items():
        if re.search(options.only, function.__name__):
            seconds, own = figures(function, *make(np.random.default_rng(0), size))
            row(function.__name__, f"{1e3 * seconds:.1f}", *(f"{x:.2f}" if x else "–" for x in own))
            rows.append(own)
    for name, chosen in {
        "Compiled": [x for x in rows if x[2]],
        "By value": [x for x in rows if not x[2]],
    }.items():
        found = [[*filter(None, column)] for column in zip(*chosen, strict=True)]
        means = (f"{statistics.geometric_mean(x):.2f}" if x else "–" for x in found)
        row(f"{name} ({len(chosen)}), geometric mean", "", *means)


def advanced(state, rates, xp):
    """One Runge-Kutta step of predators and their prey."""

    def slope(state):
        prey, predators = state
        return xp.array([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])

    a = slope(state)
    b = slope(state + 0.005 * a)
    c = slope(state + 0.005 * b)
    return state + 0.01 / 6 * (a + 2 * b + 2 * c + slope(state + 0.01 * c))


def populations(rates):
    state, path = np.array([1.0, 0.5]), np.zeros((STEPS, 2))
    for step in range(STEPS):
        path[step] = state = advanced(state, rates, np)
    return path


def misfit(rates, counted):
    return np.sum((populations(rates) - counted) ** 2)


def beside_jax(options):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # before JAX starts, since it makes a thread for each
    import jax

    def scanned(rates):
        def step(state, _):
            return (advanced(state, rates, jax.numpy),) * 2

        return jax.lax.scan(step, jax.numpy.array([1.0, 0.5]), length=STEPS)[1]

    def scanned_misfit(rates, counted):
        return ((scanned(rates) - counted) ** 2).sum()

    rates = np.array([1.1, 0.9, 0.8, 1.2])
    counted, many = (
        populations(1.05 * rates),
        rates * np.random.default_rng(0).uniform(0.9, 1.1, (ENSEMBLE, 4)),
    )
    path, loss = (opserve.compile(opserve.op(x, trace=True), threads=1) for x in (populations, misfit))
    work = {
        "gradient": (
            lambda *xs: loss.grad(*xs, wrt=["rates"])[1][0],
            [jax.grad(scanned_misfit), jax.jacfwd(scanned_misfit)],
            (rates, counted),
        ),
        "Jacobian": (lambda x: path.jacobian(x)["output"]["rates"], [jax.jacfwd(scanned)], [rates]),
        "Hessian": (
            lambda *xs: loss.hessian(*xs, wrt=["rates"])["rates"]["rates"],
            [jax.hessian(scanned_misfit), jax.jacfwd(jax.jacfwd(scanned_misfit))],
            (rates, counted),
        ),
        f"an ensemble of {ENSEMBLE:,}": (
            partial(loss.map, shared=["counted"]),
            [jax.vmap(scanned_misfit, (0, None))],
            (many, counted),
        ),
    }
    heading(
        f"A model of {STEPS:,} steps, in float64",
        "Work",
        "opserve, ms",
        "JAX at its best",
        "Our speed ÷ JAX's",
    )
    with jax.enable_x64():
        for name, (ours, ways, inputs) in work.items():
            arrays = jax.device_put(inputs)
            peers = [partial(lambda f, xs: f(*xs).block_until_ready(), jax.jit(x), arrays) for x in ways]
            for peer in peers:
                np.testing.assert_allclose(ours(*inputs), peer(), rtol=1e-6, atol=1e-9, err_msg=name)
            own, *others = best(partial(ours, *inputs), *peers, seconds=1)
            row(name, f"{1e3 * own:.3f}", f"{1e3 * min(others):.3f}", f"{min(others) / own:.2f}")
    os.sched_setaffinity(0, cores)
