"""`mx.random` and `mx.nd.random`. A parameter is a number, or an array with `shape` draws per element."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.mxnet.array import NDArray, deliver, invoke
from opserve.mxnet.calls import stream

__all__ = [
    "exponential", "gamma", "generalized_negative_binomial", "multinomial", "negative_binomial", "normal",
    "poisson", "randint", "randn", "seed", "shuffle", "uniform",
]  # fmt: skip


def seed(seed_state: int, ctx: Any = "all") -> None:
    stream.seed(seed_state % 2**32)


def _dims(shape: Any) -> tuple[int, ...]:
    return () if shape is None else tuple(np.atleast_1d(shape).tolist())


def _draw(sample: Callable[..., Array], parameters: list[Any], shape: Any, dtype: Any, out: Any) -> Any:
    first, dims = parameters[0], _dims(shape)
    if isinstance(first, NDArray):
        parameters = [np.asarray(x).reshape(first.shape + (1,) * len(dims)) for x in parameters]
        dims = first.shape + dims
    elif out is not None:
        dims = dims or out.shape
    dtype = dtype or ("float32" if out is None else out.dtype)
    return deliver([sample(*parameters, dims or (1,)).astype(dtype)], out)


def uniform(
    low: Any = 0,
    high: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    if isinstance(low, NDArray):
        return _draw(stream.uniform, [low, high], shape, dtype, out)
    # The built-in takes care that rounding never reaches `high`.
    return invoke("_random_uniform", low, high, _dims(shape) or None, dtype=dtype, out=out)


def normal(
    loc: Any = 0,
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return _draw(stream.normal, [loc, scale], shape, dtype, out)


def randn(
    *shape: int,
    loc: Any = 0,
    scale: Any = 1,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return normal(loc, scale, shape, dtype, ctx, out)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return _draw(stream.randint, [low, high], shape, dtype or ("int32" if out is None else None), out)


def poisson(
    lam: Any = 1, shape: Any = None, dtype: Any = None, ctx: Any = None, out: Any = None, name: Any = None
) -> Any:
    return _draw(stream.poisson, [lam], shape, dtype, out)


def exponential(
    scale: Any = 1, shape: Any = None, dtype: Any = None, ctx: Any = None, out: Any = None, name: Any = None
) -> Any:
    return _draw(stream.exponential, [scale], shape, dtype, out)


def gamma(
    alpha: Any = 1,
    beta: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return _draw(stream.gamma, [alpha, beta], shape, dtype, out)


def negative_binomial(
    k: Any = 1,
    p: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return _draw(stream.negative_binomial, [k, p], shape, dtype, out)


def generalized_negative_binomial(
    mu: Any = 1,
    alpha: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    def sample(mu: Any, alpha: Any, dims: tuple[int, ...]) -> Array:
        spread = np.where(alpha > 0, alpha, 1)  # without any, it is Poisson's
        return stream.poisson(np.where(alpha > 0, stream.gamma(1 / spread, mu * spread, dims), mu))

    return _draw(sample, [mu, alpha], shape, dtype, out)


def multinomial(
    data: NDArray,
    shape: Any = None,
    get_prob: bool = False,
    out: Any = None,
    dtype: Any = "int32",
    name: Any = None,
) -> Any:
    """Positions along the last axis, which holds probabilities; with `get_prob`, their logarithms too."""
    rows, dims = data.asnumpy().reshape(-1, data.shape[-1]), _dims(shape)
    drawn = np.array([np.searchsorted(row.cumsum(), stream.random(dims), "right") for row in rows])
    drawn = np.minimum(drawn, rows.shape[1] - 1).reshape(len(rows), -1)
    results = [drawn.astype(dtype), *([np.log(np.take_along_axis(rows, drawn, 1))] if get_prob else [])]
    return deliver([x.reshape(data.shape[:-1] + dims) for x in results], out)


def shuffle(data: NDArray, out: Any = None, name: Any = None) -> Any:
    return deliver([stream.permutation(data.asnumpy())], out)


def uniform_like(data: NDArray, *arguments: Any, **kwargs: Any) -> Any:
    return invoke("_random_uniform_like", data, *arguments, **kwargs)


def normal_like(data: NDArray, *arguments: Any, **kwargs: Any) -> Any:
    return invoke("_random_normal_like", data, *arguments, **kwargs)
