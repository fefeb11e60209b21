"""Root finders have the derivatives of the root."""

import math

import numpy as np
import pytest
from scipy import optimize

import opserve
from tests.tracing.compare import check_by_value, traced
from tests.transforms.laws import Laws

P = np.array([2.0, 0.7])


def cubic(x, p):
    return x**3 + p[1] * x - p[0] if x > 0 else -p[0]


def system(x, p):
    return [x[0] ** 3 + x[1] - p[0], x[1] - np.sin(p[1] * x[0])]


class Cubic:
    def __init__(self, p):
        self.p = p

    def __call__(self, x):
        return cubic(x, self.p)


def bracketed(find):
    return lambda p: find(cubic, 0, 1 + p[0], args=(p,), xtol=1e-15)


CASES = {
    **{
        name: bracketed(getattr(optimize, name))
        for name in ("brentq", "brenth", "ridder", "bisect", "toms748")
    },
    "captured": lambda p: optimize.brentq(lambda x: cubic(x, p), 0, 3, full_output=True)[1].root,
    "newton": lambda p: optimize.newton(cubic, p[0], lambda x, p: 3 * x**2 + p[1], (p,)),
    "many": lambda p: optimize.newton(lambda x: x**3 - p, np.ones(2), tol=1e-13),
    "root_scalar": lambda p: optimize.root_scalar(cubic, (p,), bracket=[0, 3]).root,
    "with_slope": lambda p: optimize.root_scalar(lambda x: (x * x - p[0], 2 * x), x0=1.0, fprime=True).root,
    "fsolve": lambda p: optimize.fsolve(system, [1, 1], p, xtol=1e-12),
    "full_output": lambda p: optimize.fsolve(lambda x: system(x, p), p, full_output=True, xtol=1e-12)[0],
    "root": lambda p: optimize.root(system, [1, 1], (p,), tol=1e-12).x,
    "fixed_point": lambda p: optimize.fixed_point(lambda x: np.cos(x) / (p + 1), np.ones(2), xtol=1e-13),
    "an_object": lambda p: optimize.brentq(Cubic(p), 0, 3),
    "math": lambda p: optimize.newton(lambda x: x - p[1] * math.sin(x) - float(p[0]), p[0], tol=1e-13),
    "column": lambda p: optimize.newton(lambda x: x**3 - p[:, None], np.ones((2, 1)), tol=1e-13),
    "nested": lambda p: optimize.brentq(lambda y: optimize.brentq(cubic, 0, 9, ([y, p[1]],)) - p[0], 1, 20),
}


@pytest.mark.parametrize("name", CASES)
def test_a_root_has_two_derivatives(name):
    check_by_value(CASES[name], P, reason="scipy.optimize")
    Laws(traced(CASES[name]).outputs[0].node.bind(), [P]).hvp_is_the_slope_of_the_gradient()


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_the_value_is_scipys_and_the_slope_is_exact_at_any_scale(scale):
    def function(p):
        return optimize.brentq(lambda x: np.log(x) - p[0], scale / 9, scale * 9, xtol=scale * 1e-6)

    point = np.log([scale])
    root, backward = opserve.compile(traced(function)).vjp({"x0": point})
    assert root == function(point)
    np.testing.assert_allclose(backward(np.ones(()))["x0"], root, rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: optimize.fsolve(lambda x: x * x + p[0], 1.0, full_output=True)[0][0],
        lambda p: optimize.brentq(lambda x: np.sign(x - 1) * p[0], 0, 3),
    ],
)
def test_what_is_no_simple_root_has_no_gradient(function):
    model = opserve.compile(traced(function))
    assert model(x0=P) == function(P)
    with pytest.raises(opserve.OpserveError, match="there is no root"):
        model.vjp({"x0": P})[1](np.ones(()))


def test_a_bracket_without_a_root_is_scipys_error():
    with pytest.raises(opserve.OpserveError, match="different signs"):
        opserve.compile(traced(lambda p: optimize.brentq(cubic, 5, 6, (p,)))).vjp({"x0": P})
