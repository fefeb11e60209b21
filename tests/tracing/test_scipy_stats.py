import numpy as np
import pytest
from scipy import special, stats

import opserve
from tests.tracing.compare import check_by_value, floats
from tests.tracing.scipy_cases import check_scipy, compiled, doubles

CONTINUOUS = {
    "norm": (), "cauchy": (), "laplace": (), "logistic": (), "gumbel_r": (), "uniform": (), "expon": (),
    "halfnorm": (), "halfcauchy": (), "rayleigh": (), "t": (2.5,), "lognorm": (2.5,), "weibull_min": (2.5,),
    "pareto": (2.5,), "gamma": (2.5,), "invgamma": (2.5,), "chi2": (2.5,), "beta": (2.5, 0.7),
}  # fmt: skip
DISCRETE = {"poisson": (2.5,), "binom": (7, 0.3), "bernoulli": (0.3,), "nbinom": (2.5, 0.3), "geom": (0.3,)}
EDGES = np.array([-np.inf, -30, -1, 0, 1e-9, 0.3, 0.5, 1, 2, 2.5, 7, 8, 30, np.inf, np.nan])


def families(names):
    usual = ("gamma", "binom")
    return pytest.mark.parametrize(
        "name", [pytest.param(x, marks=[] if x in usual else pytest.mark.sweep) for x in names]
    )


@families(CONTINUOUS | DISCRETE)
def test_a_family_in_and_outside_its_support(name):
    family, shapes = getattr(stats, name), (CONTINUOUS | DISCRETE)[name]
    methods = [
        "cdf",
        "sf",
        "logcdf",
        "logsf",
        *(["pmf", "logpmf"] if name in DISCRETE else ["pdf", "logpdf", "ppf", "isf"]),
    ]

    def function(x, sign):
        frozen = family(*[sign * shape for shape in shapes], **({} if name in DISCRETE else {"scale": sign}))
        return np.stack([getattr(frozen, method)(x) for method in methods])

    check_scipy(function, EDGES, np.array([[1.0], [-1.0]]), gradient=False)


@families(CONTINUOUS)
def test_a_densitys_derivatives(name):
    family, shapes = getattr(stats, name), CONTINUOUS[name]

    def function(x, p):
        density = family.logpdf(x, *[p[2] * shape for shape in shapes], loc=p[0], scale=p[1])
        return density + family.cdf(x, *shapes, p[0], p[1]) + family.ppf(x / 2, *shapes)

    check_scipy(function, doubles(3), np.array([-3 if name == "pareto" else 0.1, 2, 1.1]), second=True)


@families(DISCRETE)
def test_the_derivatives_of_a_probability(name):
    family, shapes, counts = getattr(stats, name), DISCRETE[name][:-1], np.array([0, 1, 3, 9])
    check_scipy(
        lambda p: (
            family.pmf(counts, *shapes, p)
            + family.cdf(k=counts, loc=0, **dict(zip(family.shapes.split(", "), (*shapes, p), strict=True)))
        ),
        0.4,
        second=True,
    )


def test_a_captured_distribution_and_float32():
    prior, joint = stats.gamma(2.0, scale=3), stats.multivariate_normal([0, 1, 2], [1, 2, 3])
    check_scipy(lambda x: (prior.logpdf(x), prior.sf(x - 1), joint.pdf(x), stats.entropy(x)), floats(2, 3))


def test_the_multivariate_normal():
    def function(x, mean, root):
        cov = root @ root.T + np.eye(3)
        normal = stats.multivariate_normal
        return normal.logpdf(x, mean, cov), normal(mean=mean, cov=cov[0, 0]).pdf(x[0]), normal.pdf(x[0], 0, 2)

    check_scipy(function, doubles(4, 3), doubles(3), doubles(3, 3), second=True)
    model, _ = compiled(lambda c: stats.multivariate_normal.logpdf([0, 0], cov=c), [np.eye(2)])
    with pytest.raises(opserve.OpserveError, match="definite"):
        model(x0=np.ones((2, 2)))


def test_a_derivative_that_has_no_formula_is_an_error():
    model, _ = compiled(lambda a: stats.gamma.cdf(1.0, a), [np.array(2.0)])
    with pytest.raises(opserve.OpserveError, match="none by its parameters"):
        model.vjp({"x0": np.array(2.0)})[1](np.array(1.0))


def test_special_functions():
    def function(x):
        orders = special.polygamma(0, x) + special.polygamma(2, x) + special.jv(2, x) + special.kv(0.5, x)
        return (
            orders,
            special.comb(5 * x, 2),
            special.factorial(x),
            special.lambertw(x).real,
            special.beta(x, 2),
        )

    check_scipy(function, doubles(3), second=True)


def test_a_generators_own_draws_have_the_reparameterized_gradient():
    def function(p):
        rng = np.random.default_rng(3)
        draws = [rng.normal(p[0], p), rng.uniform(p[0], p + 2), rng.lognormal(0, p[1], 3), rng.exponential(p)]
        return np.stack(draws) + rng.gumbel(p[0], p[1])

    check_by_value(function, doubles(3), reason="generator")
