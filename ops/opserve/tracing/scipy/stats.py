"""The densities and distribution functions of `scipy.stats`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from opserve.operators.shapes import require, same
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.scipy.checks import demanded
from opserve.tracing.stand_in import FUNCTIONS, as_stand_in, detached
from opserve.tracing.trace import following, refuse

_LOG_TWO_PI = math.log(2 * math.pi)
_Formula = Callable[..., Any]


def _positive(*shapes: Tensor) -> Any:
    return functools.reduce(np.logical_and, (x > 0 for x in shapes), True)


class Family:
    """Formulas in the standard variable and the shapes, which need only hold within the support.

    `ends` is the support, or a function that gives it. `is_open` leaves them out of the density's.
    A family that is symmetric about 0 needs no `sf`, `logsf` or `isf`.
    """

    def __init__(
        self, logpdf: _Formula, cdf: _Formula, sf: _Formula | None = None, ppf: _Formula | None = None,
        ends: Any = (-np.inf, np.inf), valid: _Formula = _positive, is_open: bool = False, **exact: _Formula,
    ) -> None:  # fmt: skip
        self.ends, self.valid, self.is_open = ends if callable(ends) else lambda *_: ends, valid, is_open
        own: dict[str, Any] = {"logpdf": logpdf, "cdf": cdf, "sf": sf, "ppf": ppf}
        own["pdf"] = lambda *x: np.exp(logpdf(*x))
        own["logcdf"] = lambda *x: _logarithm(cdf(*x), own["sf"](*x))
        own["logsf"] = lambda *x: _logarithm(own["sf"](*x), cdf(*x))
        own["isf"] = ppf and (lambda q, *shapes: ppf(1 - q, *shapes))
        if sf is None:
            own["sf"] = lambda x, *shapes: cdf(-x, *shapes)
            own["logsf"] = lambda x, *shapes: own["logcdf"](-x, *shapes)
            own["isf"] = ppf and (lambda q, *shapes: -ppf(q, *shapes))
        own |= exact
        self.formulas = own


def _logarithm(share: Tensor, rest: Tensor) -> Tensor:
    return np.where(share < 0.5, np.log(share), np.log1p(-rest))


def _student(x: Tensor, df: Tensor) -> Tensor:
    df = np.minimum(df.astype(float), 1e100)
    return -special.betaln(df / 2, 0.5) - np.log(df) / 2 - (df + 1) / 2 * np.log1p(x * x / df)


def _logistic(x: Tensor) -> Tensor:
    below = np.where(x > 0, -x, x)  # `abs` would have no second derivative at 0
    return below - 2 * np.log1p(np.exp(below))


def _binomial(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    ways = special.gammaln(n + 1) - (special.gammaln(k + 1) + special.gammaln(n - k + 1))
    return ways + special.xlogy(k, p) + special.xlog1py(n - k, -p)


def _whole(x: Tensor) -> Tensor:
    """By way of an integer, so that no derivative by it is asked for."""
    return np.floor(np.where(np.isfinite(x), x, 0).clip(-(2.0**62), 2.0**62)).astype(int).astype(float)


def _is_chance(p: Tensor) -> Tensor:
    return (p >= 0) & (p <= 1)


_HALF_LINE = (0, np.inf)

# fmt: off
_FAMILIES = {
    "norm": Family(lambda x: -(x * x + _LOG_TWO_PI) / 2, special.ndtr, None, special.ndtri,
                   logcdf=special.log_ndtr),
    "t": Family(_student, lambda x, df: special.stdtr(df, x), None, lambda q, df: special.stdtrit(df, q)),
    "cauchy": Family(lambda x: -math.log(math.pi) - 2 * np.log(np.hypot(1, x)),
                     lambda x: np.arctan2(1, -x) / math.pi, None,
                     lambda q: np.where(abs(q - 0.5) < 0.25, np.tan(math.pi * (q - 0.5)),
                                        -1 / np.tan(math.pi * (q - np.rint(q))))),
    "laplace": Family(lambda x: np.log(0.5 * np.exp(-abs(x))),
                      lambda x: np.where(x > 0, 1 - np.exp(-x) / 2, np.exp(x) / 2), None,
                      lambda q: np.where(q > 0.5, -np.log(2 * (1 - q)), np.log(2 * q))),
    "logistic": Family(_logistic, special.expit, None, special.logit, logcdf=special.log_expit),
    "gumbel_r": Family(lambda x: -x - np.exp(-x), lambda x: np.exp(-np.exp(-x)),
                       lambda x: -np.expm1(-np.exp(-x)), lambda q: -np.log(-np.log(q)),
                       logcdf=lambda x: -np.exp(-x), isf=lambda q: -np.log(-np.log1p(-q))),
    "uniform": Family(np.zeros_like, lambda x: x, lambda x: 1 - x, lambda q: q, (0, 1)),
    "expon": Family(np.negative, lambda x: -np.expm1(-x), lambda x: np.exp(-x), lambda q: -np.log1p(-q),
                    _HALF_LINE, logsf=np.negative, isf=lambda q: -np.log(q)),
    "halfnorm": Family(lambda x: (math.log(2 / math.pi) - x * x) / 2, lambda x: special.erf(x / math.sqrt(2)),
                       lambda x: 2 * special.ndtr(-x), lambda q: special.ndtri((1 + q) / 2), _HALF_LINE,
                       isf=lambda q: -special.ndtri(q / 2)),
    "halfcauchy": Family(lambda x: math.log(2 / math.pi) - np.log1p(x * x),
                         lambda x: 2 / math.pi * np.arctan(x), lambda x: 2 / math.pi * np.arctan2(1, x),
                         lambda q: np.tan(math.pi / 2 * q), _HALF_LINE,
                         isf=lambda q: 1 / np.tan(math.pi / 2 * q)),
    "rayleigh": Family(lambda x: np.log(x) - x * x / 2, lambda x: -np.expm1(-x * x / 2),
                       lambda x: np.exp(-x * x / 2), lambda q: np.sqrt(-2 * np.log1p(-q)), _HALF_LINE,
                       is_open=True, logsf=lambda x: -x * x / 2, isf=lambda q: np.sqrt(-2 * np.log(q))),
    "lognorm": Family(lambda x, s: -np.log(x) ** 2 / (2 * s**2) - np.log(s * x) - _LOG_TWO_PI / 2,
                      lambda x, s: special.ndtr(np.log(x) / s), lambda x, s: special.ndtr(-np.log(x) / s),
                      lambda q, s: np.exp(s * special.ndtri(q)), _HALF_LINE, is_open=True,
                      logcdf=lambda x, s: special.log_ndtr(np.log(x) / s),
                      logsf=lambda x, s: special.log_ndtr(-np.log(x) / s),
                      isf=lambda q, s: np.exp(-s * special.ndtri(q))),
    "weibull_min": Family(lambda x, c: np.log(c) + special.xlogy(c - 1, x) - x**c,
                          lambda x, c: -np.expm1(-x**c), lambda x, c: np.exp(-x**c),
                          lambda q, c: (-np.log1p(-q)) ** (1 / c), _HALF_LINE,
                          logsf=lambda x, c: -x**c, isf=lambda q, c: (-np.log(q)) ** (1 / c)),
    "pareto": Family(lambda x, b: np.log(b) - (b + 1) * np.log(x), lambda x, b: 1 - x**-b, lambda x, b: x**-b,
                     lambda q, b: (1 - q) ** (-1 / b), (1, np.inf), isf=lambda q, b: q ** (-1 / b)),
    "gamma": Family(lambda x, a: special.xlogy(a - 1, x) - x - special.gammaln(a),
                    lambda x, a: special.gammainc(a, x), lambda x, a: special.gammaincc(a, x),
                    lambda q, a: special.gammaincinv(a, q), _HALF_LINE,
                    isf=lambda q, a: special.gammainccinv(a, q)),
    "invgamma": Family(lambda x, a: -(a + 1) * np.log(x) - special.gammaln(a) - 1 / x,
                       lambda x, a: special.gammaincc(a, 1 / x), lambda x, a: special.gammainc(a, 1 / x),
                       lambda q, a: 1 / special.gammainccinv(a, q), _HALF_LINE, is_open=True,
                       isf=lambda q, a: 1 / special.gammaincinv(a, q)),
    "chi2": Family(lambda x, df: special.xlogy(df / 2 - 1, x) - x / 2 - special.gammaln(df / 2)
                   - np.log(2) * df / 2,
                   lambda x, df: special.gammainc(df / 2, x / 2),
                   lambda x, df: special.gammaincc(df / 2, x / 2),
                   lambda q, df: 2 * special.gammaincinv(df / 2, q), _HALF_LINE,
                   isf=lambda q, df: 2 * special.gammainccinv(df / 2, q)),
    "beta": Family(lambda x, a, b: special.xlog1py(b - 1, -x) + special.xlogy(a - 1, x)
                   - special.betaln(a, b),
                   lambda x, a, b: special.betainc(a, b, x), lambda x, a, b: special.betaincc(a, b, x),
                   lambda q, a, b: special.betaincinv(a, b, q), (0, 1)),
    "poisson": Family(lambda k, mu: special.xlogy(k, mu) - special.gammaln(k + 1) - mu,
                      lambda k, mu: special.gammaincc(k + 1, mu), lambda k, mu: special.gammainc(k + 1, mu),
                      None, _HALF_LINE, lambda mu: mu >= 0),
    "binom": Family(lambda k, n, p: _binomial(k, _whole(n), p),
                    lambda k, n, p: special.betaincc(k + 1, _whole(n) - k, p),
                    lambda k, n, p: special.betainc(k + 1, _whole(n) - k, p), None, lambda n, p: (0, n),
                    lambda n, p: (n >= 0) & (n == np.floor(n)) & _is_chance(p)),
    "bernoulli": Family(lambda k, p: special.xlogy(k, p) + special.xlog1py(1 - k, -p), lambda k, p: 1 - p,
                        lambda k, p: p, None, (0, 1), _is_chance,
                        pdf=lambda k, p: np.where(k == 1, p, 1 - p)),
    "nbinom": Family(lambda k, n, p: special.gammaln(n + k) - special.gammaln(k + 1)
                     - special.gammaln(n) + n * np.log(p) + special.xlog1py(k, -p),
                     lambda k, n, p: special.betainc(n, k + 1, p),
                     lambda k, n, p: special.betaincc(n, k + 1, p),
                     None, _HALF_LINE, lambda n, p: (n > 0) & (p > 0) & (p <= 1)),
    "geom": Family(lambda k, p: special.xlog1py(k - 1, -p) + np.log(p),
                   lambda k, p: -np.expm1(np.log1p(-p) * k), lambda k, p: np.exp(np.log1p(-p) * k), None,
                   (1, np.inf), lambda p: (p > 0) & (p <= 1), logsf=lambda k, p: np.log1p(-p) * k),
}
# What each function is below the support, and above it.
_OUTSIDE = {"pdf": (0, 0), "logpdf": (-np.inf, -np.inf), "cdf": (0, 1), "logcdf": (-np.inf, 0), "sf": (1, 0),
            "logsf": (0, -np.inf)}
# fmt: on
_BY_CLASS = {type(getattr(stats, name)): family for name, family in _FAMILIES.items()}


def _floating(value: Tensor) -> Tensor:
    tensor = detached(value)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(float)


def _arguments(distribution: Any, first: str, arguments: Any, options: Any) -> list[Tensor]:
    """The variable, the shapes, the location and the scale."""
    is_discrete = isinstance(distribution, stats.rv_discrete)
    parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [first, *(distribution.shapes or "").replace(",", " ").split()]
    placing = [parameter("loc", default=0), parameter("scale", default=1)][: 2 - is_discrete]
    bound = inspect.Signature([*map(parameter, names), *placing]).bind(*arguments, **options)
    bound.apply_defaults()
    return [*map(_floating, (*bound.args, *[1] * is_discrete))]


def _evaluate(method: str, distribution: Any, /, *arguments: Any, **options: Any) -> Tensor:
    name, family = method.replace("pmf", "pdf"), _BY_CLASS.get(type(distribution))
    if family is None or (formula := family.formulas[name]) is None:
        refuse(f"{distribution.name}.{method}", "it isn't among the functions that the manual lists")
    is_discrete, is_quantile = isinstance(distribution, stats.rv_discrete), name not in _OUTSIDE
    first = "q" if is_quantile else "k" if is_discrete else "x"
    x, *shapes, loc, scale = _arguments(distribution, first, arguments, options)
    low, high = family.ends(*shapes)
    is_valid = family.valid(*shapes) & (scale > 0)
    if is_quantile:
        at_0, at_1 = (low, high) if name == "ppf" else (high, low)
        standard = np.where(x == 0, at_0, np.where(x == 1, at_1, formula(x, *shapes)))
        return np.where(is_valid & _is_chance(x), standard * scale + loc, np.nan).astype(float)
    x = ((x - loc) / scale).astype(float)
    counted = np.floor if name.endswith("pdf") else _whole
    value, (below, above) = formula(counted(x) if is_discrete else x, *shapes), _OUTSIDE[name]
    is_closed = name.endswith("pdf") and not family.is_open
    if name.endswith("pdf"):
        value = value / scale if name == "pdf" else value - np.log(scale)
        value = np.where(x == np.floor(x), value, below) if is_discrete else value
    value = np.where(x < low if is_closed or is_discrete else x <= low, below, value)
    value = np.where(x > high if is_closed else x >= high, above, value)
    if is_discrete and name == "logcdf":  # SciPy's is 0 past the end, whatever the shapes
        is_valid = is_valid | (x >= high)
    return np.where(is_valid & ~np.isnan(x), value, np.nan).astype(float)


class Frozen:
    """A distribution with traced parameters. Its methods are the distribution's own, with those added."""

    def __init__(self, distribution: Any, /, *arguments: Any, **options: Any) -> None:
        self.dist, self.args, self.kwds = distribution, arguments, options

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(getattr(self.dist, name, None)):
            refuse(f"the attribute {name} of a frozen distribution", "use its parameters themselves")
        method = following().call(getattr(self.dist, name))
        return lambda *first, **more: method(*first, *self.args, **self.kwds, **more)

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        return following().call(self.dist.rvs)(*self.args, **self.kwds, size=size, random_state=random_state)


def _of_frozen(method: str, frozen: Any, *arguments: Any, **options: Any) -> Tensor:
    return _evaluate(method, frozen.dist, *arguments, *frozen.args, **options, **frozen.kwds)


for _kind, _example, _density in (
    (stats.rv_continuous, stats.norm(), "pdf"),
    (stats.rv_discrete, stats.poisson(1), "pmf"),
):
    FUNCTIONS[_kind, "__call__"] = FUNCTIONS[_kind, "freeze"] = Frozen
    for _name in _density, f"log{_density}", "cdf", "logcdf", "sf", "logsf", "ppf", "isf":
        FUNCTIONS[_kind, _name] = functools.partial(_evaluate, _name)
        FUNCTIONS[type(_example), _name] = functools.partial(_of_frozen, _name)


def _normal_logpdf(x: Tensor, mean: Tensor = None, cov: Tensor = 1, allow_singular: bool = False) -> Tensor:
    if allow_singular or isinstance(cov, stats.Covariance):
        refuse("a covariance that is an object, or may be singular", "give a definite matrix")
    x, cov = as_stand_in(x).astype(float), as_stand_in(cov).astype(float)
    mean = as_stand_in(np.zeros(cov.shape[0] if cov.ndim == 2 else 1) if mean is None else mean)
    require(mean.ndim < 2 and cov.ndim < 3, "the mean must be a vector, and the covariance a matrix")
    size = int(mean.size)
    cov = cov if cov.ndim == 2 else cov * np.eye(size)
    for length in cov.shape:
        same(length, size, "the sizes of the covariance and the mean")
    cov = np.tril(cov) + np.tril(cov, -1).T  # SciPy reads the lower triangle
    spectrum = np.linalg.eigvalsh(cov)
    is_definite = spectrum[0] > 1e6 * np.finfo(float).eps * spectrum[-1]
    root = np.linalg.cholesky(demanded(cov, is_definite, "the covariance must be positive definite"))
    x = x[..., None] if x.ndim == 0 or (x.ndim == 1 and size == 1) else x
    distances = np.square((x - mean) @ np.linalg.inv(root).T).sum(-1)
    logs = -(size * _LOG_TWO_PI + distances) / 2 - np.log(np.diagonal(root)).sum()
    return logs.reshape([length for length in logs.shape if length != 1])


_normal, _frozen_normal = type(stats.multivariate_normal), type(stats.multivariate_normal())
FUNCTIONS[_normal, "__call__"] = Frozen
FUNCTIONS[_normal, "logpdf"] = lambda _, *given, **options: _normal_logpdf(*given, **options)
FUNCTIONS[_frozen_normal, "logpdf"] = lambda self, x: _normal_logpdf(
    x, self.mean, self.cov, self.allow_singular
)
for _kind in _normal, _frozen_normal:
    FUNCTIONS[_kind, "pdf"] = lambda *x, _log=FUNCTIONS[_kind, "logpdf"], **y: np.exp(_log(*x, **y))


@implements(stats.entropy)
def entropy(pk: Tensor, qk: Tensor = None, base: Any = None, axis: int = 0) -> Tensor:
    require(base is None or bool(base > 0), "the base must be positive")
    given = np.broadcast_arrays(*(as_stand_in(x) for x in (pk, qk) if x is not None))
    shares = [x / x.sum(axis, keepdims=True) for x in given]
    nats = (special.entr if qk is None else special.rel_entr)(*shares).sum(axis)
    return nats if base is None else nats / math.log(base)
