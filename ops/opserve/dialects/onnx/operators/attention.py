"""Attention, with softmax and without, and the other parts of a language model's layer."""

import math
from typing import Literal

from opserve.base.arrays import widened
from opserve.base.errors import InvalidGraph
from opserve.composites.control.flow import scan
from opserve.dialects.onnx.operators.activations import swish
from opserve.dialects.onnx.operators.convolution import Convolving, conv
from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim, exact_quotient, require, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """As (batch, heads, time, size), from that or from (batch, time, heads × size)."""
    require_rank(x.shape, "a tensor of heads", 3, 4)
    if x.ndim == 4:
        return x
    if not heads:
        raise InvalidGraph("an input of 3 dimensions needs its number of heads")
    return x.reshape(*x.shape[:2], heads, exact_quotient(x.shape[2], heads, "the width")).swapaxes(1, 2)


def joined_heads(x: Tensor) -> Tensor:
    batch, heads, time, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * size)


def _grouped_product(left: Tensor, right: Tensor) -> Tensor:
    """Neighbouring heads on the left share one on the right, which isn't copied for each."""
    (batch, heads, time, size), shared = left.shape, right.shape[1]
    rows = exact_quotient(heads, shared, "the query's heads") * time
    return (left.reshape(batch, shared, rows, size) @ right).reshape(batch, heads, time, right.shape[3])


def _mask_as_bias(mask: Tensor, like: Tensor) -> Tensor:
    """Keys past its end are hidden."""
    bias = (np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask).astype(like.dtype, copy=False)
    lacking = like.shape[-1] - bias.shape[-1] if bias.ndim else 0
    if not isinstance(lacking, int) or lacking:
        require(lacking >= 0, "the mask is longer than the keys")
        bias = np.concatenate([bias, np.full((*bias.shape[:-1], lacking), -np.inf, like.dtype)], -1)
    return bias


def _visible_keys(scores: Tensor, past: Dim, counts: Tensor, left: int, right: int) -> list[Tensor]:
    """Conditions on a key. A query sees so many keys to either side of its own position, or all for -1."""
    time, keys = scores.shape[2], np.arange(scores.shape[3])
    counts = None if counts is None else counts.reshape(-1, 1, 1, 1)
    own = np.add(np.arange(time)[:, None], past if counts is None else counts - time)
    return [
        *([] if counts is None else [keys < counts]),
        *([] if left < 0 else [own - keys <= left]),
        *([] if right < 0 else [keys - own <= right]),
    ]


@onnx_op("Attention")
def attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    attn_mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    nonpad_kv_seqlen: Tensor = None,
    *,
    is_causal: int = 0,
    kv_num_heads: Positive | None = None,
    left_window_size: int = -1,
    q_num_heads: Positive | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> list[Tensor]:
    queries, keys, values = map(split_heads, (Q, K, V), (q_num_heads, kv_num_heads, kv_num_heads))
    if (past_key is None) != (past_value is None) or not (past_key is None or nonpad_kv_seqlen is None):
        raise InvalidGraph("past_key and past_value go together, and without nonpad_kv_seqlen")
    if past_key is not None:
        keys, values = np.concatenate([past_key, keys], 2), np.concatenate([past_value, values], 2)
    scale = 1 / math.sqrt(int(queries.shape[3])) if scale is None else scale
    scores = _grouped_product(widened(queries) * scale, widened(keys).mT)
    capped = softcap * np.tanh(scores / softcap) if softcap > 0 else scores

    bias = None if attn_mask is None else _mask_as_bias(attn_mask, scores)
    past, right = 0 if past_key is None else past_key.shape[2], 0 if is_causal else right_window_size
    for is_visible in _visible_keys(scores, past, nonpad_kv_seqlen, left_window_size, right):
        bias = np.where(is_visible, np.zeros((), scores.dtype) if bias is None else bias, -np.inf)
    logits = biased = capped if bias is None else capped + bias
    sees_nothing = None
    if attn_mask is not None or nonpad_kv_seqlen is not None or left_window_size >= 0:
        sees_nothing = np.all(np.atleast_1d(bias) == -np.inf, axis=-1, keepdims=True)
        logits = capped + np.where(sees_nothing, 0, bias)
    precision = scores.dtype if softmax_precision is None else element_type(softmax_precision)
    weights = apply("softmax", logits.astype(precision, copy=False), axis=-1).astype(scores.dtype, copy=False)
    weights = weights if sees_nothing is None else np.where(sees_nothing, 0, weights)

    y = _grouped_product(weights, values.astype(scores.dtype, copy=False))
    shown = [scores, capped, biased, weights][qk_matmul_output_mode]
    return [joined_heads(y) if Q.ndim == 3 else y, keys, values, shown.astype(Q.dtype, copy=False)]


@onnx_op("RotaryEmbedding")
def rotary_embedding(
    X: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor = None,
    *,
    interleaved: int = 0,
    num_heads: Count = 0,
    rotary_embedding_dim: Count = 0,
) -> Tensor:
    x = split_heads(widened(X), num_heads)
    width = rotary_embedding_dim or x.shape[3]
    half = same(
        exact_quotient(width, 2, "the rotated width"), cos_cache.shape[-1], "the pairs and the angles"
    )
    caches = (
        (cos_cache, sin_cache) if position_ids is None else (cos_cache[position_ids], sin_cache[position_ids])
    )
    cos, sin = (widened(cache)[..., None, :, :] for cache in caches)
    a, b = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else (x[..., :half], x[..., half:width])
    parts = [cos * a - sin * b, sin * a + cos * b]
    parts = [np.stack(parts, -1).reshape(*x.shape[:3], width)] if interleaved else parts
    y = np.concatenate(parts if width == x.shape[3] else [*parts, x[..., width:]], -1)
    return joined_heads(y) if X.ndim == 3 else y


@onnx_op("LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor = None,
    decay: Tensor = None,
    beta: Tensor = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: Positive,
    q_num_heads: Positive,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: Count = 0,
    output_count: int,
) -> list[Tensor]:
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise InvalidGraph(
            "a gated update_rule takes decay, a delta one takes beta, and no other takes either"
        )
    if v_num_heads and q_num_heads != kv_num_heads:
        raise InvalidGraph("with v_num_heads, q_num_heads and kv_num_heads must be equal")
    heads = v_num_heads or kv_num_heads
    q, k, v = map(split_heads, map(widened, (query, key, value)), (q_num_heads, kv_num_heads, heads))
    q = q * (scale or 1 / math.sqrt(int(q.shape[3])))
    if heads != kv_num_heads:
        q, k = (np.repeat(x, exact_quotient(heads, kv_num_heads, "v_num_heads"), 1) for x in (q, k))
    gates = {}
    if decay is not None:
        gates["kept"] = np.exp(split_heads(widened(decay), heads)).mT
    if beta is not None:
        gates["rate"] = widened(beta).mT[:, :, None]

    def step(state: Tensor, q: Tensor, k: Tensor, v: Tensor, *own_gates: Tensor) -> list[Tensor]:
        own = {name: gate[..., None] for name, gate in zip(gates, own_gates, strict=True)}
        q, k, v = (x[:, :, None] for x in (q, k, v))
        state = state * own["kept"] if "kept" in own else state
        state = state + k.mT * (own["rate"] * (v - k @ state) if "rate" in own else v)
        return [state, _grouped_product(q, state)[:, :, 0], *([state] if output_count > 2 else [])]

    first = np.zeros((q.shape[0], heads, k.shape[3], v.shape[3]), q.dtype)
    first = first if past_state is None else np.broadcast_to(past_state.astype(q.dtype), first.shape)
    rows = [*(np.moveaxis(x, 2, 0) for x in (q, k, v)), *(np.moveaxis(x, 3, 0) for x in gates.values())]
    (last,), (y, *states) = scan(step, [first], rows)
    dtype = (query if past_state is None else past_state).dtype
    kept = [last, *(x.swapaxes(0, 1) for x in states)]
    return [joined_heads(np.moveaxis(y, 0, 2)), *(x.astype(dtype, copy=False) for x in kept)]


@onnx_op("CausalConvWithState")
def causal_conv_with_state(
    input: Tensor,
    weight: Tensor,
    bias: Tensor = None,
    past_state: Tensor = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: Positive = 1,
) -> list[Tensor]:
    batch, channels, length = input.shape
    history = (weight.shape[2] - 1) * dilation
    past = np.zeros((batch, channels, history), input.dtype) if past_state is None else past_state
    same(past.shape[2], history, "the state's length and the kernel's reach")
    if length == 0:
        return [input, past]
    whole = np.concatenate([past, input], 2)
    bias = None if bias is None else widened(bias)
    window = Convolving(dilations=(dilation,), group=int(weight.shape[0]))
    y = conv(widened(whole), widened(weight), bias, window=window)
    return [y if activation == "none" else swish(y), whole[:, :, length:]]
