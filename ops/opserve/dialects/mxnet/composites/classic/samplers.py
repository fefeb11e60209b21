"""Random draws. `_random_*` has its parameters as kwargs, and `_sample_*` as tensors."""

import math
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, Literal, TypeAlias

from opserve.base.arrays import Namespace
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import TWO_OUTPUTS, require_floats, require_shape
from opserve.dialects.mxnet.operators.distributions import OTHER_NUMBERS, Deviation, FloatType
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.resources import Random
from opserve.operators.shapes import Shape, product, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

Sizes: TypeAlias = tuple[Count, ...] | None
# Takes a generator, and float64 parameters in the result's shape.
Sampler: TypeAlias = Callable[..., Tensor]


def _uniform(rng: Random, low: Tensor, high: Tensor) -> Tensor:
    return low + (high - low) * rng.random(low.shape)


def _normal(rng: Random, mu: Tensor, sigma: Tensor) -> Tensor:
    return mu + sigma * rng.standard_normal(mu.shape)


def _exponential(rng: Random, lam: Tensor) -> Tensor:
    return -np.log(1 - rng.random(lam.shape)) / lam


def _gamma(rng: Random, alpha: Tensor, beta: Tensor) -> Tensor:
    return beta * apply("np::random_gamma", alpha)


def _poisson(rng: Random, lam: Tensor) -> Tensor:
    return apply("np::random_poisson", lam)


def _negative_binomial(rng: Random, k: Tensor, p: Tensor) -> Tensor:
    return _poisson(rng, _gamma(rng, k, (1 - p) / p))


def _dispersed(rng: Random, mu: Tensor, alpha: Tensor) -> Tensor:
    spread = np.where(alpha == 0, 1, alpha)
    return _poisson(rng, np.where(alpha == 0, mu, _gamma(rng, 1 / spread, spread * mu)))


def _define(name: str, doc: str, body: Any, tensors: list[str], kwargs: list[Any], **options: Any) -> None:
    """Register a function under the signature that these names, and (name, type, default)s, make."""
    parameters = [Parameter(x, Parameter.POSITIONAL_OR_KEYWORD) for x in tensors]
    for key, kind, default in [*kwargs, ("rng", Random, Parameter.empty)]:
        parameters.append(Parameter(key, Parameter.KEYWORD_ONLY, annotation=kind, default=default))
    body.__doc__, body.__signature__ = doc, Signature(parameters)
    body.__annotations__ = {x.name: x.annotation for x in parameters if x.kind == x.KEYWORD_ONLY}
    composite(name, indices=tensors, withheld=tensors, differs=OTHER_NUMBERS, **options)(body)


def _with_tensors(name: str, about: str, sampler: Sampler, *names: str) -> None:
    def body(*parameters: Tensor, shape: Sizes, dtype: FloatType, rng: Random) -> Tensor:
        outer, inner = parameters[0].shape, shape or ()
        require_shape(parameters[-1], names[-1], outer)
        fixed = (apply("BlockGrad", x).astype(float).reshape(*outer, *[1] * len(inner)) for x in parameters)
        return sampler(rng, *(np.broadcast_to(x, (*outer, *inner)) for x in fixed)).astype(dtype or "float32")

    kwargs = [("shape", Sizes, ()), ("dtype", FloatType, None)]
    doc = f"For each element of the inputs, draw `shape` numbers from {about}."
    _define(f"_sample_{name}", doc, body, [*names], kwargs, aliases=[f"sample_{name}"])


def _with_kwargs(name: str, about: str, sampler: Sampler, *names: str) -> None:
    def drawn(rng: Random, shape: Shape, settings: dict[str, float]) -> Tensor:
        if settings.get("p", 1) == 0 or settings.get("p", 1) > 1:
            raise InvalidInput(f"p must be above 0 and at most 1, got {settings['p']}")
        return sampler(rng, *(np.broadcast_to(as_stand_in(np.float64(settings[x])), shape) for x in names))

    def body(*, shape: Sizes, dtype: FloatType, rng: Random, **settings: float) -> Tensor:
        return drawn(rng, shape or (1,), settings).astype(dtype or "float32")

    def like(data: Tensor, *, rng: Random, **settings: float) -> Tensor:
        require_floats(data=data)
        return drawn(rng, data.shape, settings).astype(data.dtype)

    own = [(x, Count, 1) if x == "k" else (x, Deviation, 1.0) for x in names]
    kwargs = [*own, ("shape", Sizes, None), ("dtype", FloatType, None)]
    _define(f"_random_{name}", f"Draw from {about}.", body, [], kwargs, aliases=[f"random_{name}"])
    _define(f"_random_{name}_like", f"`_random_{name}` in the data's shape and dtype.", like, ["data"], own)


_with_tensors("uniform", "`low` to `high`, evenly", _uniform, "low", "high")
_with_tensors(
    "normal", "the normal distribution with mean `mu` and deviation `sigma`", _normal, "mu", "sigma"
)
# fmt: off
for _form in _with_tensors, _with_kwargs:
    _form("exponential", "the exponential distribution with the rate `lam`", _exponential, "lam")
    _form("gamma", "the gamma distribution with the shape `alpha` and scale `beta`", _gamma, "alpha", "beta")
    _form("poisson", "the Poisson distribution with the mean `lam`", _poisson, "lam")
    _form("negative_binomial", "the counts of failures before `k` successes of chance `p`",
          _negative_binomial, "k", "p")
    _form("generalized_negative_binomial", "the negative binomial with mean `mu` and dispersion `alpha`",
          _dispersed, "mu", "alpha")
# fmt: on


@composite("_random_randint", aliases=["random_randint", "_npi_random_randint"], differs=OTHER_NUMBERS)
def randint(
    *, low: int, high: int, shape: Sizes = None, dtype: Literal["int32", "int64"] | None = None, rng: Random
) -> Tensor:
    """Draw integers evenly from `low` up to, but not including, `high`."""
    bounds = np.iinfo(dtype or "int32")
    if not bounds.min <= low < high <= bounds.max + 1 or high - low > 2**53:
        raise InvalidInput(f"low must be 1 to 2**53 below high, within {bounds.dtype}; got {low} and {high}")
    return ((rng.random(shape or (1,)) * (high - low)).astype("int64") + low).astype(bounds.dtype)


@composite(
    "_sample_multinomial",
    aliases=["sample_multinomial"],
    active_outputs=lambda get_prob: TWO_OUTPUTS if get_prob else ["output"],
    differs=OTHER_NUMBERS,
)
def multinomial(
    data: Tensor,
    *,
    shape: Sizes = (),
    get_prob: bool = False,
    dtype: Literal["uint8", "int32", "float16", "float32", "float64"] = "int32",
    rng: Random,
) -> Any:
    """Draw `shape` outcomes by the chances along the last axis. `get_prob` adds their log chances."""
    require_floats(data=data)
    require_rank(data.shape, "data", at_least=1)
    *outer, outcomes = data.shape
    require(outcomes >= 1, "data needs at least one outcome")
    if most := {"uint8": 2**8, "float16": 2**11, "float32": 2**24}.get(dtype):
        require(outcomes <= most, f"{dtype} can't number more than {most:,} outcomes")
    edges = data[..., None, :-1].astype(float).cumsum(-1)
    drawn = (edges <= rng.random((*outer, product(shape or ()), 1))).sum(-1)
    results = [drawn.astype(dtype), *([np.log(np.take_along_axis(data, drawn, -1))] if get_prob else [])]
    return [x.reshape((*outer, *(shape or ())) or (1,)) for x in results]


@composite("_shuffle", aliases=["shuffle", "_npi_shuffle"], differs=OTHER_NUMBERS)
def shuffle(data: Tensor, *, rng: Random) -> Tensor:
    """The data in a random order along the first axis."""
    require_rank(data.shape, "data", at_least=1)
    return data[np.argsort(rng.random(data.shape[:1]))]


@builtin("_sample_unique_zipfian", outputs=TWO_OUTPUTS, dtypes=lambda: "int64", differs=OTHER_NUMBERS)
def unique_zipfian(
    *, range_max: Positive, shape: tuple[Positive, Positive], rng: Random, xp: Namespace
) -> Any:
    """Rows of distinct log-uniform integers below `range_max`, and how many draws each row took."""
    rows, count = shape
    classes, tries = xp.empty(shape, "int64"), xp.empty(rows, "int64")
    for row in range(rows):
        drawn = firsts = xp.empty(0, "int64")
        while firsts.size < count:
            limits.check_memory(64 * (drawn.size + count))
            more = xp.rint(xp.exp(rng.random(drawn.size + count) * math.log(range_max))).astype("int64")
            drawn = xp.concatenate([drawn, (more - 1) % range_max])
            firsts = xp.sort(xp.unique(drawn, return_index=True)[1])[:count]
        classes[row], tries[row] = drawn[firsts], firsts[-1] + 1
    return classes, tries


@unique_zipfian.register_shape
def _(*, range_max: int, shape: tuple[int, int]) -> list[Shape]:
    if not shape[1] <= range_max <= 2**53:
        raise InvalidInput(f"range_max must be from a row's length, {shape[1]}, to 2**53; got {range_max}")
    return [shape, shape[:1]]
