"""A language model's attention: grouped queries over a cache in which each sequence has its own length."""

from typing import Literal

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators import attention as standard
from opserve.dialects.onnx.operators.attention import joined_heads, split_heads
from opserve.dialects.onnx.operators.microsoft.attention import scaled_scores, split_along
from opserve.dialects.onnx.operators.normalization import rms_normalization
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim, exact_quotient, maximum, require, same
from opserve.operators.solver import has_holes
from opserve.program.folding import contents_of
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import positions
from opserve.tracing.functions.taking import not_negative
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


@onnx_op("com.microsoft::RotaryEmbedding")
def rotary_embedding(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: Count = 0,
    rotary_embedding_dim: Count = 0,
    scale: float = 1.0,
) -> Tensor:
    """One position stands for the first of every sequence."""
    if scale != 1:
        unsupported("a scale other than 1")
    if position_ids.ndim < 2:
        position_ids = position_ids.reshape(1, 1) + np.arange(input.shape[-2])
    if input.ndim == 3 and not num_heads:
        num_heads = int(exact_quotient(input.shape[2], 2 * cos_cache.shape[1], "the width"))
    options = {
        "interleaved": interleaved,
        "num_heads": num_heads,
        "rotary_embedding_dim": rotary_embedding_dim,
    }
    return standard.rotary_embedding(input, cos_cache, sin_cache, not_negative(position_ids), **options)


def _cache_length(total: Tensor, past: Dim, new: Dim) -> Dim:
    """A cache with room to spare keeps its length. Asking for an unknown total would cost a plan for each."""
    known = contents_of(total.symbol)
    return past + new if known is None or has_holes(known.item()) else maximum(known.item(), past)


def _cached(past: Tensor, new: Tensor, starts: Tensor, total: Tensor) -> Tensor:
    """Each sequence's own past, then its new rows, then zeros. `starts` has four axes."""
    if past is None:
        return new
    batch, heads, time, _ = new.shape
    length = _cache_length(total, past.shape[2], time)
    require(length <= past.shape[2] + time, "total_sequence_length is more than the past and the new keys")
    kept = np.where(positions(length, 2, 4) < starts, np.concatenate([past, new], 2)[:, :, :length], 0)
    places = positions(batch, 0, 3), positions(heads, 1, 3), starts[..., 0] + positions(time, 2, 3)
    return apply("np::scatter", kept, new, *places, combine="set")


def _by_group(x: Tensor, heads: int, groups: int, time: Dim) -> Tensor:
    """The heads that share their keys as rows of one matrix, so that the keys aren't copied for each."""
    if x.shape[1] == 1:
        heads, groups = heads // groups, 1
    batch, size = x.shape[0], x.shape[3]
    return np.broadcast_to(x, (batch, heads, time, size)).reshape(batch, groups, heads // groups * time, size)


def _shares(scores: Tensor, sinks: Tensor) -> Tensor:
    """A sink is one more score, whose share goes to no key."""
    if sinks is None:
        return apply("softmax", scores, axis=-1)
    return _shares(np.concatenate([scores, np.zeros_like(scores[..., :1]) + sinks], 3), None)[..., :-1]


@onnx_op("com.microsoft::GroupQueryAttention")
def group_query_attention(
    query: Tensor,
    key: Tensor = None,
    value: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    seqlens_k: Tensor = None,
    total_sequence_length: Tensor = None,
    cos_cache: Tensor = None,
    sin_cache: Tensor = None,
    position_ids: Tensor = None,
    attention_bias: Tensor = None,
    head_sink: Tensor = None,
    k_scale: Tensor = None,
    v_scale: Tensor = None,
    q_norm_weight: Tensor = None,
    k_norm_weight: Tensor = None,
    *,
    num_heads: Positive,
    kv_num_heads: Positive,
    causal: Literal[0, 1] = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 9.999999974752427e-07,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    qk_output: Literal[0] = 0,
    sliding_window_cache: Literal[0] = 0,
) -> list[Tensor]:
    if k_scale is not None or v_scale is not None:
        unsupported("a quantized cache")
    exact_quotient(num_heads, kv_num_heads, "num_heads")
    (batch, time, width), heads = query.shape, (num_heads, kv_num_heads, kv_num_heads)
    if key is None:
        size = exact_quotient(width, sum(heads), "the packed width")
        query, key, value = split_along(query, [count * size for count in heads])
    same(key.shape[1], time, "the numbers of keys and of queries")
    q, k, v = map(split_heads, (query, key, value), heads)
    if q_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=qk_norm_epsilon)
        k = rms_normalization(k, k_norm_weight, epsilon=qk_norm_epsilon)

    ends = seqlens_k.reshape(batch, 1, 1, 1).astype("int64") + 1
    starts = np.maximum(ends - time, 0)  # a prompt that is shorter than the batch's is padded at its end
    own = starts + positions(time, 2, 4)
    if do_rotary:
        turns = own[:, 0, :, 0]
        if position_ids is not None:  # a first prompt counts on from the first of them
            given = not_negative(position_ids[:, :time])
            turns = np.where(total_sequence_length.reshape(()) > time, given, given[:1, :1] + turns)
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos_cache.shape[1]}
        q, k = (standard.rotary_embedding(x, cos_cache, sin_cache, turns, **options) for x in (q, k))
    k = _cached(past_key, k.astype(query.dtype, copy=False), starts, total_sequence_length)
    v = _cached(past_value, v, starts, total_sequence_length)

    def grouped(x: Tensor) -> Tensor:
        return _by_group(x, num_heads, kv_num_heads, time)

    scores, keys = scaled_scores(grouped(q), k, scale), np.arange(k.shape[2])
    scores = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    last = np.minimum(grouped(own), ends - 1) if causal else ends - 1
    first = None if local_window_size < 0 else grouped(own) + 1 - local_window_size
    is_visible = keys <= last if first is None else (keys <= last) & (keys >= np.minimum(first, last))
    bias = np.zeros((), scores.dtype)
    if attention_bias is not None:  # it ends with the longest sequence, and the cache may go on
        spare = np.zeros((*attention_bias.shape[:3], k.shape[2]), attention_bias.dtype)
        bias = grouped(widened(np.concatenate([attention_bias, spare], 3)[..., : k.shape[2]]))
    sinks = 0 if smooth_softmax == 1 else None
    sinks = sinks if head_sink is None else grouped(widened(head_sink).reshape(1, num_heads, 1, 1))
    y = _shares(scores + np.where(is_visible, bias, -np.inf), sinks) @ widened(v)
    y = y if first is None else np.where(first <= last, y, 0)  # a window may hold nothing but padding
    return [joined_heads(y.reshape(batch, num_heads, time, v.shape[3])), k, v]
