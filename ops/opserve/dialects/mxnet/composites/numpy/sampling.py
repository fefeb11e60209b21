"""Random draws. A parameter whose kwarg is None comes as an input."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.numpy.common import define, floating, numbered
from opserve.dialects.mxnet.operators.distributions import OTHER_NUMBERS
from opserve.operators.kwargs import Count
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, broadcast, product, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

Size = tuple[Count, ...] | None
_INPUTS = ["input1", "input2"]
_POSITIVE = {"scale", "shape", "a"}


def _family(
    name: str, doc: str, draw: Callable[..., Tensor], *parameters: str, is_numbered: bool = True
) -> None:
    """`draw` takes the generator, a shape and the parameters. In `_n` forms, `size` precedes theirs."""

    def forward(input1: Tensor, input2: Tensor, *, rng: Random, **kwargs: Any) -> Tensor:
        inputs, size = iter([input1, input2]), kwargs["size"]
        for key in _POSITIVE & {*parameters}:
            if kwargs[key] is not None and not kwargs[key] >= 0:
                raise InvalidInput(f"{key} must not be negative, got {kwargs[key]}")
        values = [as_stand_in(next(inputs) if kwargs[key] is None else kwargs[key]) for key in parameters]
        shape = broadcast(*(x.shape for x in values))
        if size is not None:
            shape = (*size, *shape) if name.endswith("_n") else size
        return draw(rng, shape, *(np.broadcast_to(floating(x), shape) for x in values)).astype(
            kwargs["dtype"]
        )

    default = {"scale": 1.0, "a": None}[parameters[0]] if len(parameters) == 1 else Parameter.empty
    kwargs: list[tuple[str, Any, Any]] = [(key, float | None, default) for key in parameters]
    kwargs += [("size", Size, None), ("dtype", DType, FLOAT32), ("rng", Random, Parameter.empty)]
    forward.__annotations__ = {key: kind for key, kind, _ in kwargs}
    forward.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD) for key in _INPUTS]
        + [Parameter(key, Parameter.KEYWORD_ONLY, default=default) for key, _, default in kwargs]
    )
    define(
        f"_npi_{name}",
        f"Draw from {doc}.",
        forward,
        arguments=lambda **given: _INPUTS[: sum(given[key] is None for key in parameters)],
        outputs=numbered(1) if is_numbered else ["output"],
        differs=OTHER_NUMBERS,
    )


def _unit(rng: Any, shape: Shape) -> Tensor:
    """Evenly from between 0 and 1, and never either."""
    return np.maximum(rng.random(shape), 2.0**-54)


def _exponential(rng: Any, shape: Shape) -> Tensor:
    return -np.log(_unit(rng, shape))


def _uniform(rng: Any, shape: Shape, low: Tensor, high: Tensor) -> Tensor:
    return low + (high - low) * rng.random(shape, FLOAT32)


def _normal(rng: Any, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
    return loc + scale * rng.standard_normal(shape, FLOAT32)


def _logistic(rng: Any, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
    unit = _unit(rng, shape)
    return loc + scale * np.log(unit / (1 - unit))


def _gamma(rng: Any, shape: Shape, alpha: Tensor, scale: Tensor) -> Tensor:
    return scale * apply("np::random_gamma", np.broadcast_to(as_stand_in(alpha), shape))


# fmt: off
for _form in "", "_n":
    _family(f"uniform{_form}", "`low` up to `high`, evenly", _uniform, "low", "high", is_numbered=False)
    _family(f"normal{_form}", "the normal distribution", _normal, "loc", "scale")
_family("logistic", "the logistic distribution", _logistic, "loc", "scale")
_family("gamma", "the gamma distribution", _gamma, "shape", "scale", is_numbered=False)
_family("gumbel", "the Gumbel distribution",
        lambda rng, shape, loc, scale: loc - scale * np.log(_exponential(rng, shape)), "loc", "scale")
_family("exponential", "the exponential distribution",
        lambda rng, shape, scale: scale * _exponential(rng, shape), "scale")
_family("rayleigh", "the Rayleigh distribution",
        lambda rng, shape, scale: scale * np.sqrt(2 * _exponential(rng, shape)), "scale")
_family("weibull", "the Weibull distribution", lambda rng, shape, a: _exponential(rng, shape) ** (1 / a), "a")
_family("pareto", "the Pareto distribution that starts at 0",
        lambda rng, shape, a: np.expm1(_exponential(rng, shape) / a), "a")
_family("powerd", "the power distribution on 0 to 1",
        lambda rng, shape, a: _unit(rng, shape) ** (1 / a), "a", is_numbered=False)
# fmt: on


@composite(
    "_npi_bernoulli",
    arguments=lambda prob, logit: ["input1"] if prob is None and logit is None else [],
    indices=["input1"],
    differs=OTHER_NUMBERS,
)
def bernoulli(
    input1: Tensor,
    *,
    prob: float | None,
    logit: float | None,
    size: Size = None,
    dtype: DType = FLOAT32,
    is_logit: bool,
    rng: Random,
) -> Tensor:
    """Draw 1 with a probability, which may be given as its logit, and otherwise 0."""
    given = as_stand_in(next(x for x in (input1, prob, logit) if x is not None)).astype(FLOAT64)
    chance = np.broadcast_to(1 / (1 + np.exp(-given)) if is_logit else given, size or given.shape)
    return (rng.random(chance.shape) < chance).astype(dtype)


@composite(
    "_npi_choice",
    arguments=lambda a, weighted: _INPUTS[: (a is None) + weighted],
    indices=_INPUTS,
    differs=OTHER_NUMBERS,
)
def choice(
    input1: Tensor,
    input2: Tensor,
    *,
    a: Count | None,
    size: Size,
    replace: bool = True,
    weighted: bool = False,
    rng: Random,
) -> Tensor:
    """Draw positions below `a`, or in the first input. If `weighted`, the last input has their weights."""
    if a is None:
        require_rank(input1.shape, "the input to choose from", 1)
    count, shape = input1.shape[0] if a is None else a, size or ()
    needed = product(shape)
    require(
        count >= (min(int(needed), 1) if replace else needed), "there are too few elements to choose from"
    )
    if replace and not weighted:
        return rng.integers(count, size=shape)
    weights = (input2 if a is None else input1).astype(FLOAT64).reshape(count) if weighted else 1.0
    if not replace:  # a race between exponential clocks
        return np.argsort(_exponential(rng, (count,)) / weights)[:needed].reshape(shape)
    return np.searchsorted(np.cumsum(weights)[:-1], rng.random(shape) * np.sum(weights), "right")


@composite(
    "_npi_multinomial",
    arguments=lambda pvals: ["data"] if pvals is None else [],
    indices=["data"],
    differs=OTHER_NUMBERS,
)
def multinomial(
    data: Tensor, *, n: Count, pvals: tuple[float, ...] | None = None, size: Size = None, rng: Random
) -> Tensor:
    """How often each outcome comes in `n` trials. The last has whatever probability the others leave."""
    chances = as_stand_in(data if pvals is None else pvals).astype(FLOAT64)
    require_rank(chances.shape, "pvals", 1)
    outcomes = np.searchsorted(chances.cumsum()[:-1], rng.random((*(size or ()), n, 1)), "right")
    return (outcomes == np.arange(chances.size)).sum(-2)
