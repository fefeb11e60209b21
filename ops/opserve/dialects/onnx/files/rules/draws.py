"""Rejection samplers, with all tries made at once: ONNX draws only uniform and normal numbers."""

from opserve.dialects.onnx.files.lowering import exports
from opserve.tracing.dispatch import Tensor
from opserve.tracing.draws import Draws
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

# Enough that all fail for fewer than one element in a billion.
_GAMMA_TRIES, _POISSON_TRIES = 8, 16
_SMALL_RATE, _MOST_COUNTED = 10, 48


def _first(tries: Tensor, fits: Tensor) -> Tensor:
    return np.take_along_axis(tries, fits.argmax(0, keepdims=True), 0)[0]


@exports("np::random_gamma")
def gamma(alpha: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, for `alpha + 1`. A power of a uniform draw takes the 1 off."""
    rng, alpha = Draws(), alpha.astype(float)
    normal, d = rng.standard_normal((_GAMMA_TRIES, *alpha.shape)), alpha + 2 / 3
    cubed = np.maximum(1 + normal / np.sqrt(9 * d), 1e-30) ** 3
    fits = np.log(rng.random(normal.shape)) < normal * normal / 2 + d * (1 - cubed + np.log(cubed))
    return np.where(alpha >= 0, d * _first(cubed, fits) * rng.random(alpha.shape) ** (1 / alpha), np.nan)


def _by_inversion(rate: Tensor) -> Tensor:
    counts = np.arange(_MOST_COUNTED, dtype=float)
    factorials = np.cumprod(np.maximum(counts, 1))
    chances = np.exp(-rate)[..., None] * rate[..., None] ** counts / factorials
    return (chances.cumsum(-1) <= Draws().random((*rate.shape, 1))).sum(-1)


def _by_rejection(rate: Tensor) -> Tensor:
    """Hörmann's transformed rejection."""
    rng, shape = Draws(), (_POISSON_TRIES, *rate.shape)
    u, b = rng.random(shape) - 0.5, 0.931 + 2.53 * np.sqrt(rate)
    margin, a = 0.5 - abs(u), 0.02483 * b - 0.059
    tries = np.floor((2 * a / margin + b) * u + rate + 0.43)
    counts = np.maximum(tries, 0)
    height = rng.random(shape) * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b)
    return _first(
        counts, (tries >= 0) & (np.log(height) <= counts * np.log(rate) - rate - apply("gammaln", counts + 1))
    )


@exports("np::random_poisson")
def poisson(rate: Tensor) -> Tensor:
    rate = rate.astype(float)
    small, large = np.clip(rate, 0, _SMALL_RATE), np.maximum(rate, _SMALL_RATE)
    drawn = np.where(rate < _SMALL_RATE, _by_inversion(small), _by_rejection(large))
    return np.where(rate >= 0, drawn, np.nan)
