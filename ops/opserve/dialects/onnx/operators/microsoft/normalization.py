"""Normalizing, with the residual sum or the embeddings before it."""

from typing import Literal

from opserve.dialects.onnx.operators.activations import swish
from opserve.dialects.onnx.operators.microsoft.activations import biased
from opserve.dialects.onnx.operators.microsoft.layers import from_channels_last, to_channels_last
from opserve.dialects.onnx.operators.normalization import (
    group_normalization,
    layer_normalization,
    rms_normalization,
    widened,
)
from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.dialects.onnx.operators.quantization import dequantize_linear
from opserve.operators.function import as_list
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import normalize_axis
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.taking import not_negative
from opserve.tracing.symbolic import numpy as np

_EPSILON, _BERTS_EPSILON = 9.999999747378752e-06, 9.999999960041972e-13  # as float32, which attributes are


@onnx_op("SimplifiedLayerNormalization", own_dtype=True)  # ONNX Runtime writes it in the standard domain
def simplified_layer_normalization(
    X: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> list[Tensor]:
    axes = tuple(range(normalize_axis(axis, X.ndim), X.ndim))
    inverse = 1 / np.sqrt(np.square(widened(X)).mean(axes, keepdims=True) + epsilon)
    y = rms_normalization(X, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, inverse.astype(element_type(stash_type), copy=False)]


def _normalized(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return as_list(layer_normalization(x, gamma, beta, epsilon=epsilon))[0]


@onnx_op("com.microsoft::SkipLayerNormalization")
def skip_layer_normalization(
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor = None,
    bias: Tensor = None,
    *,
    epsilon: float = _BERTS_EPSILON,
) -> list[Tensor]:
    total = biased(input, bias) + skip  # in this order, the layer before absorbs both
    _, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=3)
    return [_normalized(total, gamma, beta, epsilon), *statistics, total]


@onnx_op("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    input: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor = None, *, epsilon: float = _BERTS_EPSILON
) -> list[Tensor]:
    total = biased(input, bias) + skip
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [y, np.zeros_like(inverse), inverse, total]


def _normalized_embeddings(
    rows: list[Tensor], gamma: Tensor, beta: Tensor, mask: Tensor, epsilon: float
) -> list[Tensor]:
    """With the length of each sequence, and the embeddings' sum."""
    total: Tensor = sum(rows[1:], rows[0])
    lengths = np.zeros(total.shape[:1], "int32") if mask is None else (mask == 1).sum(1).astype("int32")
    return [_normalized(total, gamma, beta, epsilon), lengths, total]


@onnx_op("com.microsoft::EmbedLayerNormalization", own_dtype=True)
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor = None,
    word_embedding: Tensor = None,
    position_embedding: Tensor = None,
    segment_embedding: Tensor = None,
    gamma: Tensor = None,
    beta: Tensor = None,
    mask: Tensor = None,
    position_ids: Tensor = None,
    *,
    epsilon: float = _BERTS_EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    positions = np.arange(input_ids.shape[1]) if position_ids is None else position_ids
    lookups = [(word_embedding, input_ids), (position_embedding, positions), (segment_embedding, segment_ids)]
    rows = [table[not_negative(ids)] for table, ids in lookups if ids is not None]
    return _normalized_embeddings(rows, gamma, beta, mask, epsilon)


@onnx_op("com.microsoft::QEmbedLayerNormalization", own_dtype=True)
def quantized_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor = None,
    word_embedding: Tensor = None,
    position_embedding: Tensor = None,
    segment_embedding: Tensor = None,
    gamma: Tensor = None,
    beta: Tensor = None,
    mask: Tensor = None,
    *scales_then_zero_points: Tensor,
    epsilon: float = _BERTS_EPSILON,
) -> list[Tensor]:
    tables = word_embedding, position_embedding, segment_embedding
    indices = input_ids, np.arange(input_ids.shape[1]), segment_ids
    codes = [
        None if ids is None else table[not_negative(ids)] for table, ids in zip(tables, indices, strict=True)
    ]
    parts = zip([*codes, gamma, beta], scales_then_zero_points[:5], scales_then_zero_points[5:], strict=True)
    *rows, gamma, beta = (dequantize_linear(*part) for part in parts if part[0] is not None)
    return _normalized_embeddings(rows, gamma, beta, mask, epsilon)[:2]


@onnx_op("com.microsoft::GroupNorm")
def group_norm(
    X: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: Literal[0, 1],
    groups: Positive,
    channels_last: int = 1,
    epsilon: float = _EPSILON,
) -> Tensor:
    x = from_channels_last(X, channels_last)
    y = group_normalization(x, gamma, beta, num_groups=groups, epsilon=epsilon, opset=21)
    return to_channels_last(swish(y) if activation else y, channels_last)
