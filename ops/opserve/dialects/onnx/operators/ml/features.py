"""Operators that prepare numeric features, which lie along the last axis."""

import math
from typing import Literal

from opserve.base.arrays import Array
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.shapes import product, require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.taking import not_negative, take
from opserve.tracing.functions.views import with_rank
from opserve.tracing.symbolic import numpy as np


def _by_feature(x: Tensor, values: Array, name: str) -> Array:
    """One value for all features, or one for each."""
    if values.size == 1:
        return values.reshape(())
    require_rank(x.shape, "the input", at_least=1)
    same(x.shape[-1], values.size, f"the numbers of features and of items in {name}")
    return values.ravel()


@onnx_op("ai.onnx.ml::Scaler", own_dtype=True)
def scaler(x: Tensor, *, offset: Array | None = None, scale: Array | None = None) -> Tensor:
    x = x if x.dtype == "float64" else x.astype("float32", copy=False)
    x = x if offset is None else x - _by_feature(x, offset, "offset")
    return (x if scale is None else x * _by_feature(x, scale, "scale")).astype("float32", copy=False)


@onnx_op("ai.onnx.ml::Normalizer", own_dtype=True)
def normalizer(x: Tensor, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Tensor:
    x = x.astype("float32", copy=False)
    if norm == "MAX":
        size = x.max(-1, keepdims=True)
    else:
        size = (abs(x) if norm == "L1" else x * x).sum(-1, keepdims=True)
    size = np.where(size == 0, 1, size)
    return x / (np.sqrt(size) if norm == "L2" else size)


@onnx_op("ai.onnx.ml::Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return x > threshold


@onnx_op("ai.onnx.ml::Imputer")
def imputer(
    x: Tensor,
    *,
    imputed_value_floats: Array | None = None,
    imputed_value_int64s: Array | None = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if x.dtype.kind == "f":
        name, imputed, replaced = "imputed_value_floats", imputed_value_floats, replaced_value_float
    else:
        name, imputed, replaced = "imputed_value_int64s", imputed_value_int64s, replaced_value_int64
    require(imputed is not None, f"an input of {x.dtype} needs {name}")
    is_missing = np.isnan(x) if math.isnan(replaced) else x == replaced
    return np.where(is_missing, _by_feature(x, imputed, name).astype(x.dtype), x)


@onnx_op("ai.onnx.ml::ArrayFeatureExtractor", moves_text=True)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require_rank(x.shape, "the input", at_least=1)
    return take(with_rank(x, 2), not_negative(indices.ravel()), axis=-1)


@onnx_op("ai.onnx.ml::FeatureVectorizer", own_dtype=True)
def feature_vectorizer(first: Tensor, *others: Tensor, inputdimensions: tuple[int, ...]) -> Tensor:
    """Each input is cut to its number of features, or padded with zeros."""
    require(len(inputdimensions) == 1 + len(others), "inputdimensions needs a size for each input")
    require(min(inputdimensions) >= 0, "inputdimensions must not be negative")
    parts = []
    for x, size in zip((first, *others), inputdimensions, strict=True):
        x = with_rank(x, 2).astype("float32", copy=False)
        rows = x.reshape(x.shape[0], product(x.shape[1:]))
        if rows.shape[1] != size:
            rows = np.concatenate([rows, np.zeros_like(rows, shape=(x.shape[0], size))], 1)[:, :size]
        parts.append(rows)
    return np.concatenate(parts, 1)
