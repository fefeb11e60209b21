"""Attention over padded batches, with its own projection or without. A mask only lowers scores."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.attention import joined_heads, split_heads
from opserve.dialects.onnx.operators.microsoft.activations import biased
from opserve.dialects.onnx.operators.microsoft.quantized import matmul_integer_to_float
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Dim, Shape, exact_quotient, require, require_rank, same
from opserve.operators.solver import plain
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


def scaled_scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Scaled after the product, where the attention kernel does it."""
    return (widened(queries) @ widened(keys).mT) * (scale or 1 / math.sqrt(int(queries.shape[3])))


def split_along(x: Tensor, sizes: list[Dim]) -> list[Tensor]:
    """Along the last axis."""
    ends = [plain(sum(sizes[:count])) for count in range(len(sizes) + 1)]
    same(x.shape[-1], ends[-1], "the width and that of the queries, keys and values together")
    return [x[..., start:end] for start, end in pairwise(ends)]


def _is_kept(mask: Tensor, scores: Shape, past: Dim) -> Tensor:
    """From a flag for each key or each pair, or from where the sequences end and perhaps where they start."""
    (batch, _, time, total), keys = scores, np.arange(scores[3])
    require_rank(mask.shape, "the mask", 1, 2, 3, 4)
    if mask.ndim == 4:  # made for the longest sequence
        return mask[:, :, past : past + time, :total] > 0
    if mask.ndim > 1:
        return (mask[:, None] if mask.ndim == 3 else mask[:, None, None]) > 0
    bounds = mask[:, None, None, None]
    if mask.shape[0] == plain(2 * batch):
        return (keys < bounds[:batch]) & (keys >= bounds[batch:])
    if mask.shape[0] != plain(
        3 * batch + 2
    ):  # that form has the lengths, and then offsets that follow from them
        same(mask.shape[0], batch, "the mask's length and the batch")
    return keys < bounds[:batch]


@dataclass(kw_only=True)
class _Heads:
    """The attributes that the three share, and what they do with them."""

    num_heads: Positive
    mask_filter_value: float = -10000.0
    scale: float = 0.0
    unidirectional: int = 0

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        """The result, all keys, all values, and the scores. `past` has earlier keys and values, or none."""
        q, k, v = (split_heads(x, self.num_heads) for x in (q, k, v))
        if past:
            k, v = (np.concatenate(pair, 2) for pair in zip(past, (k, v), strict=True))
        scores, earlier = scaled_scores(q, k, self.scale), past[0].shape[2] if past else 0
        if mask is not None:
            lowered = np.where(_is_kept(mask, scores.shape, earlier), 0.0, self.mask_filter_value)
            bias = biased(lowered.astype(scores.dtype), bias)
        if self.unidirectional:
            own = np.arange(q.shape[2])[:, None]
            # As in ONNX Runtime, the last query sees all keys, also where there are more of those.
            is_visible = (np.arange(k.shape[2]) <= own + earlier) | (own + 1 >= q.shape[2])
            seen = np.zeros((), scores.dtype) if bias is None else bias
            bias = np.where(is_visible, seen, np.finfo(scores.dtype).min)
        scores = biased(scores, bias)
        y = apply("softmax", scores, axis=-1) @ widened(v)
        return [x.astype(q.dtype, copy=False) for x in (joined_heads(y), k, v, scores)]

    def attend_packed(
        self,
        packed: Tensor,
        sizes: tuple[int, ...],
        mask: Tensor,
        bias: Tensor,
        past: Tensor,
        output_count: int,
    ) -> list[Tensor]:
        """Keys and values are stacked, in `past` and in the second result."""
        require(len(sizes) in (0, 3), "qkv_hidden_sizes must have three sizes")
        q, k, v = split_along(packed, [*sizes] or [exact_quotient(packed.shape[-1], 3, "the width")] * 3)
        y, k, v, _ = self.attend(q, k, v, mask, bias, [] if past is None else [past[0], past[1]])
        return [y, np.stack([k, v])] if output_count > 1 else [y]


@onnx_op("com.microsoft::Attention")
def attention(
    input: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    mask_index: Tensor = None,
    past: Tensor = None,
    attention_bias: Tensor = None,
    *,
    heads: _Heads,
    qkv_hidden_sizes: tuple[int, ...] = (),
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> list[Tensor]:
    packed = biased(input @ weights, bias)
    return heads.attend_packed(packed, qkv_hidden_sizes, mask_index, attention_bias, past, output_count)


@onnx_op("com.microsoft::QAttention", own_dtype=True)
def quantized_attention(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor = None,
    input_zero_point: Tensor = None,
    weight_zero_point: Tensor = None,
    past: Tensor = None,
    *,
    heads: _Heads,
    do_rotary: Literal[0] = 0,
    past_present_share_buffer: Literal[0] = 0,
    output_count: int,
) -> list[Tensor]:
    packed = matmul_integer_to_float(
        input, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias
    )
    return heads.attend_packed(packed, (), mask_index, None, past, output_count)


@onnx_op("com.microsoft::MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor = None,
    value: Tensor = None,
    bias: Tensor = None,
    key_padding_mask: Tensor = None,
    attention_bias: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    *,
    heads: _Heads,
) -> list[Tensor]:
    parts = [part for x in (query, key, value) if x is not None for part in _unpacked(x)]
    require(len(parts) == 3, "it needs a query, a key and a value")
    if bias is not None:
        widths = [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in parts]
        # Keys and values that come split into heads are from an earlier call, which added their bias.
        parts = [
            x + own if x.ndim == 3 else x for x, own in zip(parts, split_along(bias, widths), strict=True)
        ]
    q, k, v = parts
    return heads.attend(
        q, k, v, key_padding_mask, attention_bias, [] if past_key is None else [past_key, past_value]
    )


def _unpacked(x: Tensor) -> list[Tensor]:
    """Two or three of the inputs may come as one, of (batch, time, heads, 2 or 3, size)."""
    return (
        [joined_heads(x[:, :, :, at].swapaxes(1, 2)) for at in range(int(x.shape[3]))] if x.ndim == 5 else [x]
    )
