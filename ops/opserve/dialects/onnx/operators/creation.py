"""Operators that make tensors: ranges, identities and random draws.

Draws follow the run's seed, as those of all operators do. A node's own `seed` has no say.
"""

from collections.abc import Mapping
from typing import Any

from opserve.base.arrays import DType, widened
from opserve.dialects.onnx.operators.operator import ELEMENT_NUMBERS, element_type, onnx_op
from opserve.dialects.onnx.operators.shapes import INTS, size_of
from opserve.operators.kwargs import Count
from opserve.operators.shapes import maximum, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.draws import Draws
from opserve.tracing.expansion import known_number, values_of
from opserve.tracing.functions.creation import eye
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


def _dtype_or_own(dtype: int | None, like: Tensor) -> DType:
    own: DType = like.dtype
    return own if dtype is None else element_type(dtype)


@onnx_op("Range")
def arange(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    is_floating = start.dtype.kind == "f"
    working = (
        element_type(stash_type) if start.dtype == "float16" else start.dtype if is_floating else "int64"
    )
    start, limit, delta = (x.reshape(()).astype(working) for x in (start, limit, delta))
    require(known_number(delta) != 0, "delta must not be 0")
    count = np.ceil((limit - start).astype(float) / delta) if is_floating else -((start - limit) // delta)
    return (
        start + apply("np::arange", count=maximum(size_of(count.astype("int64")), 0)).astype(working) * delta
    )


@onnx_op("EyeLike", own_dtype=True)
def eye_like(like: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require_rank(like.shape, "the input", 2)
    return eye(like.shape[0], like.shape[1], k, _dtype_or_own(dtype, like))


def _drawn_as(dtype: DType) -> DType:
    return np.promote_types(dtype, "float32")  # type: ignore[no-any-return]


@onnx_op("RandomUniform")
def random_uniform(
    *, shape: INTS, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None, rng: Draws
) -> Tensor:
    wanted = element_type(dtype)
    return (low + (high - low) * rng.random(shape, _drawn_as(wanted))).astype(wanted)


@onnx_op("RandomNormal")
def random_normal(
    *,
    shape: INTS,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng: Draws,
) -> Tensor:
    wanted = element_type(dtype)
    return (mean + scale * rng.standard_normal(shape, _drawn_as(wanted))).astype(wanted)


@onnx_op("RandomUniformLike", own_dtype=True)
def random_uniform_like(
    like: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    rng: Draws,
) -> Tensor:
    number = dtype or ELEMENT_NUMBERS[like.dtype]
    return random_uniform(shape=like.shape, dtype=number, low=low, high=high, rng=rng)


@onnx_op("RandomNormalLike", own_dtype=True)
def random_normal_like(
    like: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng: Draws,
) -> Tensor:
    number = dtype or ELEMENT_NUMBERS[like.dtype]
    return random_normal(shape=like.shape, dtype=number, mean=mean, scale=scale, rng=rng)


@onnx_op("Bernoulli", own_dtype=True)
def bernoulli(chances: Tensor, *, dtype: int | None = None, seed: float | None = None, rng: Draws) -> Tensor:
    return (rng.random(chances.shape) < chances).astype(_dtype_or_own(dtype, chances))


@onnx_op("Multinomial", own_dtype=True)
def multinomial(
    logits: Tensor, *, dtype: int = 6, sample_size: Count = 1, seed: float | None = None, rng: Draws
) -> Tensor:
    require_rank(logits.shape, "the input", 2)
    totals = apply("softmax", logits.astype(float)).cumsum(1)[:, None]
    draws = rng.random((logits.shape[0], sample_size, 1)) * totals[..., -1:]
    return (totals[..., :-1] <= draws).sum(-1).astype(element_type(dtype))


def _has_training_mode(kwargs: Mapping[str, Any]) -> bool:
    return bool((kwargs["input_count"] or 0) + len(kwargs["absent"]) > 2)


@onnx_op("Dropout", was_attribute={"ratio": float}, random_when=_has_training_mode)
def dropout(
    data: Tensor,
    ratio: Any = None,
    training_mode: Tensor = None,
    *,
    seed: int | None = None,
    opset: int,
    rng: Draws,
) -> list[Tensor]:
    if training_mode is None or not values_of(training_mode).item():
        return [data, np.ones_like(data, bool if opset >= 10 else None)]
    share = 0.5 if ratio is None else values_of(ratio).item()
    require(0 <= share < 1, f"ratio must be at least 0 and below 1, got {share}")
    kept = rng.random(data.shape, "float32") >= share
    scaled = widened(data) * kept
    return [scaled / (1 - (share if ratio is None else np.asarray(ratio, scaled.dtype).reshape(()))), kept]
