"""Probability densities, and the likelihood of a Hawkes process."""

import math
from typing import Any

from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import Decorator, require_floats, require_shape, whole
from opserve.operators.shapes import require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


def _density(name: str) -> Decorator:
    return composite(f"_random_pdf_{name}", aliases=[f"random_pdf_{name}"])


def _aligned(sample: Tensor, **parameters: Tensor) -> list[Tensor]:
    """The parameters, whose shape the sample's starts with, ready to broadcast against it."""
    require_floats(sample=sample, **parameters)
    rank = max(x.ndim for x in parameters.values())
    for name, x in parameters.items():
        require_shape(x, name, sample.shape[:rank])
    return [x.reshape(*x.shape, *[1] * (sample.ndim - rank)) for x in parameters.values()]


def _result(logarithm: Tensor, is_log: bool) -> Tensor:
    return logarithm if is_log else np.exp(logarithm)


def _gammaln(x: Tensor) -> Tensor:
    return apply("gammaln", x)


@_density("uniform")
def uniform(sample: Tensor, low: Tensor, high: Tensor, *, is_log: bool = False) -> Tensor:
    """The density `1 / (high - low)`, wherever the samples lie."""
    low, high = _aligned(sample, low=low, high=high)
    return _result(np.zeros_like(sample) - np.log(high - low), is_log)


@_density("normal")
def normal(sample: Tensor, mu: Tensor, sigma: Tensor, *, is_log: bool = False) -> Tensor:
    """The density at the samples of the normal distribution with mean `mu` and deviation `sigma`."""
    mu, sigma = _aligned(sample, mu=mu, sigma=sigma)
    return _result(-(((sample - mu) / sigma) ** 2) / 2 - np.log(sigma * math.sqrt(2 * math.pi)), is_log)


@_density("exponential")
def exponential(sample: Tensor, lam: Tensor, *, is_log: bool = False) -> Tensor:
    """The density at the samples of the exponential distribution with the rate `lam`."""
    (lam,) = _aligned(sample, lam=lam)
    return _result(np.log(lam) - lam * sample, is_log)


@_density("gamma")
def gamma(sample: Tensor, alpha: Tensor, beta: Tensor, *, is_log: bool = False) -> Tensor:
    """The density at the samples of the gamma distribution with the shape `alpha` and the rate `beta`."""
    alpha, beta = _aligned(sample, alpha=alpha, beta=beta)
    return _result(
        alpha * np.log(beta) + (alpha - 1) * np.log(sample) - beta * sample - _gammaln(alpha), is_log
    )


@_density("poisson")
def poisson(sample: Tensor, lam: Tensor, *, is_log: bool = False) -> Tensor:
    """The chance of each count under the Poisson distribution with the mean `lam`."""
    (lam,) = _aligned(sample, lam=lam)
    return _result(sample * np.log(lam) - lam - _gammaln(sample + 1), is_log)


def _log_negative_binomial(count: Tensor, k: Tensor, p: Tensor) -> Tensor:
    orders = _gammaln(count + k) - _gammaln(count + 1) - _gammaln(k)
    return orders + k * np.log(p) + count * np.log(1 - p)


@_density("negative_binomial")
def negative_binomial(sample: Tensor, k: Tensor, p: Tensor, *, is_log: bool = False) -> Tensor:
    """The chance of each count of failures before `k` successes of chance `p`."""
    return _result(_log_negative_binomial(sample, *_aligned(sample, k=k, p=p)), is_log)


@_density("generalized_negative_binomial")
def dispersed(sample: Tensor, mu: Tensor, alpha: Tensor, *, is_log: bool = False) -> Tensor:
    """The chance of each count under the negative binomial with the mean `mu` and dispersion `alpha`."""
    mu, alpha = _aligned(sample, mu=mu, alpha=alpha)
    return _result(_log_negative_binomial(sample, 1 / alpha, 1 / (1 + mu * alpha)), is_log)


@_density("dirichlet")
def dirichlet(sample: Tensor, alpha: Tensor, *, is_log: bool = False) -> Tensor:
    """The Dirichlet distribution's density at samples that, like `alpha`, lie along the last axis."""
    require_floats(sample=sample, alpha=alpha)
    require_rank(sample.shape, "sample", at_least=max(alpha.ndim, 1))
    require_shape(alpha, "alpha", (*sample.shape[: max(alpha.ndim, 1) - 1], sample.shape[-1]))
    alpha = np.expand_dims(alpha, tuple(range(alpha.ndim - 1, sample.ndim - 1)))
    terms = (alpha - 1) * np.log(sample) - _gammaln(alpha)
    return np.atleast_1d(_result(terms.sum(-1) + _gammaln(alpha.sum(-1)), is_log))


@composite("_contrib_hawkesll", outputs=["output", "out_state"], indices=["marks", "valid_length"])
def hawkes(
    lda: Tensor,
    alpha: Tensor,
    beta: Tensor,
    state: Tensor,
    lags: Tensor,
    marks: Tensor,
    valid_length: Tensor,
    max_time: Tensor,
) -> Any:
    """The log likelihood of marked events under self-exciting processes, and their states at `max_time`."""
    require_floats(lda=lda, alpha=alpha, beta=beta, state=state, lags=lags, max_time=max_time)
    require_rank(lda.shape, "lda", 2)
    require_rank(lags.shape, "lags", 2)
    (batch, kinds), length = lda.shape, lags.shape[1]
    for shape, tensors in [
        ((kinds,), {"alpha": alpha, "beta": beta}),
        ((batch, kinds), {"state": state}),
        ((batch, length), {"lags": lags, "marks": marks}),
        ((batch,), {"valid_length": valid_length, "max_time": max_time}),
    ]:
        for name, tensor in tensors.items():
            require_shape(tensor, name, shape)
    steps = np.arange(length)
    is_valid = steps < valid_length[:, None]
    marks, times = whole(np.where(is_valid, marks, 0)), np.where(is_valid, lags, 0).cumsum(1)
    decay = beta[marks]

    excites = (marks[..., None] == marks[:, None]) & (steps[:, None] > steps)  # (batch, later, earlier)
    gaps = np.where(excites, times[..., None] - times[:, None], 0)
    excitement = np.take_along_axis(state, marks, 1) * np.exp(-decay * times)
    excitement = excitement + (excites * np.exp(-decay[..., None] * gaps)).sum(2)
    intensity = np.take_along_axis(lda, marks, 1) + alpha[marks] * decay * excitement

    end = max_time[:, None]
    events = (is_valid[..., None] & (marks[..., None] == np.arange(kinds))).astype(lda.dtype)
    last_state = state * np.exp(-beta * end) + (events * np.exp(-decay * (end - times))[..., None]).sum(1)
    expected = lda * end + alpha * (state + events.sum(1) - last_state)
    return np.log(np.where(is_valid, intensity, 1)).sum(1) - expected.sum(1), last_state
