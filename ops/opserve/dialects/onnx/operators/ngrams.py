"""Counting the n-grams of integer tokens."""

from itertools import pairwise
from typing import Literal

from opserve.base.limits import limits
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.dialects.onnx.operators.shapes import INTS
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import maximum, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import arange, positions
from opserve.tracing.functions.taking import take
from opserve.tracing.functions.views import with_rank
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


def _places(keys: Tensor, table: Tensor) -> Tensor:
    """Where each key is in a sorted table. One that is absent gets the place past its end."""
    found = np.searchsorted(table, keys)
    return np.where(take(table, found, mode="clip") == keys, found, len(table))


def _columns_of(tokens: Tensor, stride: int, grams: Tensor, columns: Tensor, spare: int) -> Tensor:
    """The output's column for the n-gram at each position. Prefixes are numbered, a token at a time."""
    vocabulary = np.unique(grams)
    starts = arange(maximum(tokens.shape[1] - stride * (grams.shape[1] - 1), 0))
    words, base, found, known = _places(tokens, vocabulary), len(vocabulary) + 1, 0, 0
    for step, listed in enumerate(np.searchsorted(vocabulary, grams).T):
        prefixes, known = np.unique(known * base + listed, return_inverse=True)
        found = _places(found * base + words[:, starts + step * stride], prefixes)
    table = np.full(len(prefixes) + 1, spare)
    table[known] = columns
    return take(table, found)


@onnx_op("TfIdfVectorizer", own_dtype=True)
def tf_idf(
    x: Tensor,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: Positive,
    max_gram_length: Positive,
    max_skip_count: Count,
    ngram_counts: tuple[Count, ...],
    ngram_indexes: tuple[Count, ...],
    pool_int64s: INTS,
    weights: tuple[float, ...] = (),
) -> Tensor:
    require_rank(x.shape, "the input", 1, 2)
    limits.check_count(max_skip_count, "skips")
    tokens, width, first = with_rank(x, 2).astype("int64"), max(ngram_indexes) + 1, 0
    limits.check_memory(4 * width)
    counts = np.zeros_like(tokens, "float32", shape=(tokens.shape[0], width + 1))
    for length, (begin, end) in enumerate(pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = np.array(pool_int64s[begin:end], "int64").reshape(-1, length)
        columns, first = ngram_indexes[first : first + len(grams)], first + len(grams)
        require(len(columns) == len(grams), "each n-gram needs one of ngram_indexes")
        if columns and min_gram_length <= length <= max_gram_length:
            for stride in range(1, 2 + (max_skip_count if length > 1 else 0)):
                key = positions(tokens.shape[0], 0, 2), _columns_of(tokens, stride, grams, columns, width)
                counts = apply("np::scatter", counts, as_stand_in(np.float32(1)), *key, combine="add")
    counts = counts[:, :-1] if x.ndim == 2 else counts[0, :-1]
    counts = np.minimum(counts, 1) if mode == "IDF" else counts
    if not weights or mode == "TF":
        return counts
    by_column = np.zeros(width, "float32")
    by_column[list(ngram_indexes)] = weights
    if (by_column[list(ngram_indexes)] != np.float32(weights)).any():
        unsupported("a column whose n-grams have different weights")
    return counts * by_column
