"""Counting the n-grams of tokens, which are integers or strings."""

from itertools import pairwise
from typing import Literal

from opserve.base.arrays import Array
from opserve.base.limits import limits
from opserve.base.tables import Table, remembered
from opserve.dialects.onnx.operators.operator import onnx_op, unsupported
from opserve.dialects.onnx.operators.text import holds_text
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import maximum, require, require_rank
from opserve.primitives.text import find_text
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.creation import arange, positions
from opserve.tracing.functions.taking import take
from opserve.tracing.functions.views import with_rank
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


def places_in(keys: Tensor, table: Tensor) -> Tensor:
    """Where each key is in a sorted table. One that is absent gets the place past its end."""
    found = np.searchsorted(table, keys)
    return np.where(take(table, found, mode="clip") == keys, found, len(table))


def _columns_of(tokens: Tensor, stride: int, grams: Tensor, columns: Tensor, spare: int) -> Tensor:
    """The output's column for the n-gram at each position. Prefixes are numbered, a token at a time."""
    vocabulary = np.unique(grams)
    starts = arange(maximum(tokens.shape[1] - stride * (grams.shape[1] - 1), 0))
    words, base, found, known = places_in(tokens, vocabulary), len(vocabulary) + 1, 0, 0
    for step, listed in enumerate(np.searchsorted(vocabulary, grams).T):
        prefixes, known = np.unique(known * base + listed, return_inverse=True)
        found = places_in(found * base + words[:, starts + step * stride], prefixes)
    table = np.full(len(prefixes) + 1, spare)
    table[known] = columns
    return take(table, found)


@remembered
def _numbered(*, strings: Table) -> Array:
    return find_text(strings.array, keys=strings)


@onnx_op("TfIdfVectorizer", own_dtype=True, takes_text=True)
def tf_idf(
    x: Tensor,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: Positive,
    max_gram_length: Positive,
    max_skip_count: Count,
    ngram_counts: tuple[Count, ...],
    ngram_indexes: Array,
    pool_int64s: Array | None = None,
    pool_strings: Table | None = None,
    weights: Array | None = None,
) -> Tensor:
    require_rank(x.shape, "the input", 1, 2)
    limits.check_count(max_skip_count, "skips")
    require(ngram_indexes.min() >= 0, "ngram_indexes must not be negative")
    pool: Array = pool_int64s
    if holds_text(x) and pool_strings:  # a string's number is its first place in the pool
        x, pool = find_text(x, keys=pool_strings), _numbered(strings=pool_strings)
    require(pool is not None and not holds_text(x), "it needs a pool of its input's type")
    tokens, width, first = with_rank(x, 2).astype("int64"), int(ngram_indexes.max()) + 1, 0
    limits.check_memory(4 * width)
    counts = np.zeros_like(tokens, "float32", shape=(tokens.shape[0], width + 1))
    for length, (begin, end) in enumerate(pairwise([*ngram_counts, len(pool)]), 1):
        grams = np.array(pool[begin:end], "int64").reshape(-1, length)
        columns, first = ngram_indexes[first : first + len(grams)], first + len(grams)
        require(len(columns) == len(grams), "each n-gram needs one of ngram_indexes")
        if len(columns) and min_gram_length <= length <= max_gram_length:
            for stride in range(1, 2 + (max_skip_count if length > 1 else 0)):
                key = positions(tokens.shape[0], 0, 2), _columns_of(tokens, stride, grams, columns, width)
                counts = apply("np::scatter", counts, as_stand_in(np.float32(1)), *key, combine="add")
    counts = counts[:, :-1] if x.ndim == 2 else counts[0, :-1]
    counts = np.minimum(counts, 1) if mode == "IDF" else counts
    if weights is None or not weights.size or mode == "TF":
        return counts
    by_column = np.zeros(width, "float32")
    by_column[ngram_indexes] = weights
    if (by_column[ngram_indexes] != np.float32(weights)).any():
        unsupported("a column whose n-grams have different weights")
    return counts * by_column
