"""Whole programs, unchanged, have NumPy's result and the derivatives that differences give."""

import functools
import itertools

import numpy as np
import pytest

import opserve
from tests.tracing.compare import several
from tests.tracing.programs import CASES

SIZE = 4
serial = itertools.count()
SLOW_TO_COMPILE = "nerve_voltage", "reactor_yield"
each_program = pytest.mark.parametrize(
    "program",
    [
        pytest.param(x, id=x.__name__, marks=[pytest.mark.sweep] * (x.__name__ in SLOW_TO_COMPILE))
        for x in CASES
    ],
)


def drawn(program, seed):
    """Its inputs, the program with its kwargs, and the same as a compiled operator."""
    inputs, kwargs = CASES[program][1](np.random.default_rng(seed), SIZE)
    plain = functools.partial(program, **kwargs)
    outputs = [f"out{place}" for place in range(len(several(plain(*inputs))))]
    operator = opserve.op(program, name=f"{program.__name__}{next(serial)}", trace=True, outputs=outputs)
    return inputs, plain, opserve.compile(operator, kwargs=kwargs, threads=1)


def random_like(arrays, seed, scale=1.0):
    random = np.random.default_rng(seed)
    return [scale * random.standard_normal(np.shape(x)) for x in arrays]


def differences(function, inputs, steps):
    up, down = (function(*(x + sign * dx for x, dx in zip(inputs, steps, strict=True))) for sign in (1, -1))
    return [(a - b) / 2 for a, b in zip(several(up), several(down), strict=True)]


def assert_close(got, want):
    for ours, right in zip(several(got), map(np.asarray, several(want)), strict=True):
        np.testing.assert_allclose(ours, right, rtol=0, atol=1e-9 * np.abs(right).max(), strict=True)


@each_program
def test_the_result_is_numpys_on_inputs_that_take_other_paths(program):
    _, plain, model = drawn(program, 0)
    for seed in range(3):
        inputs, _ = CASES[program][1](np.random.default_rng(seed), SIZE)
        assert_close(model(*inputs), plain(*inputs))


@each_program
def test_the_gradient_is_that_of_differences(program):
    inputs, plain, model = drawn(program, 1)
    weights = random_like(several(plain(*inputs)), 2)
    grads = several(model.grad(*inputs, out_grads=weights)[1])
    for place, step in enumerate(random_like(inputs, 3, 1e-6)):
        steps = [step if other == place else 0 for other in range(len(inputs))]
        want = sum(map(np.vdot, differences(plain, inputs, steps), weights))
        assert np.vdot(grads[place], step) == pytest.approx(want, rel=1e-4, abs=1e-11), f"input {place}"


@pytest.mark.sweep
@each_program
def test_hvp_is_the_difference_of_gradients(program):
    inputs, plain, model = drawn(program, 4)
    weights, steps = random_like(several(plain(*inputs)), 5), random_like(inputs, 6, 1e-6)
    want = np.concatenate(differences(lambda *x: model.grad(*x, out_grads=weights)[1], inputs, steps), None)
    got = np.concatenate(several(model.hvp(inputs, steps, out_grads=weights)), None)
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max() + 1e-11)


@pytest.mark.sweep
@each_program
def test_map_is_a_call_for_each_row(program):
    _, plain, model = drawn(program, 0)
    rows = [CASES[program][1](np.random.default_rng(seed), SIZE)[0] for seed in range(4)]
    want = [*map(np.stack, zip(*(several(plain(*x)) for x in rows), strict=True))]
    assert_close(model.map(*map(np.stack, zip(*rows, strict=True))), want)
