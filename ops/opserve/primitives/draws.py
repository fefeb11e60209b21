"""Primitives that draw from distributions which no formula of uniform numbers gives."""

from opserve.base.arrays import Array, Namespace
from opserve.operators.builtin import builtin
from opserve.operators.resources import Random

_LARGEST_RATE = 1e18  # that generators take. Past it, the deviation is a billionth of the mean


@builtin(
    "np::random_gamma", shape="(...)->(...)", indices=["alpha"], withheld=["alpha"], dtypes=lambda: "float64"
)
def random_gamma(alpha: Array, *, rng: Random, xp: Namespace) -> Array:
    """A draw for each element, from the gamma distribution of that shape and scale 1. NaN if it has none."""
    is_valid = (alpha >= 0) & xp.isfinite(alpha)
    drawn = rng.standard_gamma(xp.where(is_valid, alpha, 1).astype("float64"), size=alpha.shape)
    return xp.where(is_valid, drawn, xp.nan)


@builtin("np::random_poisson", shape="(...)->(...)", indices=["rate"], dtypes=lambda: "float64")
def random_poisson(rate: Array, *, rng: Random, xp: Namespace) -> Array:
    """A draw for each element, from the Poisson distribution of that mean. NaN if it has none."""
    rate = rate.astype("float64")
    is_usual = (rate >= 0) & (rate <= _LARGEST_RATE)
    drawn = rng.poisson(xp.where(is_usual, rate, 0), size=rate.shape)
    return xp.where(is_usual, drawn, xp.where(rate > 0, rate, xp.nan))
