"""What the models share: rows of features going in, and scores and labels coming out."""

import math
from typing import Literal, TypeAlias

from opserve.base.arrays import STRING, Array
from opserve.base.tables import Table
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.text import texts_at
from opserve.operators.shapes import require, require_rank, same
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.functions.taking import take
from opserve.tracing.functions.views import with_rank
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

Transform: TypeAlias = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
_WINITZKI = 0.147


def as_rows(x: Tensor) -> Tensor:
    """A vector is one row."""
    require_rank(x.shape, "the input", 1, 2)
    return with_rank(x, 2)


def as_matrix(flat: Array, rows: int, name: str) -> Array:
    require(rows > 0 and flat.size > 0 and flat.size % rows == 0, f"{name} must fill {rows} row(s) equally")
    return flat.reshape(rows, -1).astype("float32")


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of erf's inverse, as in ONNX's reference and in ONNX Runtime."""
    x = 2 * p - 1
    log = np.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + log / 2
    return math.sqrt(2) * np.sign(x) * np.sqrt(np.sqrt(middle * middle - log / _WINITZKI) - middle)


def transformed(scores: Tensor, transform: Transform) -> Tensor:
    """As in ONNX Runtime, a lone column takes no transform but PROBIT."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return elementwise("expit", scores)
    if transform == "SOFTMAX":
        return apply("softmax", scores, axis=1)
    terms = np.where(abs(scores) > 1e-7, np.exp(scores - scores.max(1, keepdims=True)), 0)
    return terms / terms.sum(1, keepdims=True)


def both_classes(score: Tensor, transform: Transform, is_probability: bool) -> Tensor:
    """Two columns from the second class's, which is a probability or else a margin."""
    signed = score * np.array([-1, 1], score.dtype)
    if transform == "LOGISTIC":
        return transformed(signed, transform)
    pair = signed + np.array([1, 0], score.dtype) if is_probability else signed
    return transformed(pair, transform) if transform == "PROBIT" else pair


def labels_of(integers: Table | None, strings: Table | None) -> Table:
    labels = strings or integers
    require(bool(labels), "it needs class labels")
    assert labels is not None
    return labels


def best_of(scores: Tensor) -> Tensor:
    """Each row's `argmax`, or 0 with a NaN. Spelled so, it joins the kernels before it."""
    count = scores.shape[1]
    places = np.where(scores < scores.max(1, keepdims=True), count, np.arange(count, dtype=scores.dtype))
    return places.min(1).astype("int32")


def chosen(positions: Tensor, table: Table) -> Tensor:
    """The table's items at these positions, which may be booleans."""
    items = table.array.ravel()
    if items.dtype == STRING:
        return texts_at(positions, table)
    if np.array_equal(items, np.arange(len(items))):
        return positions.astype(items.dtype, copy=False)
    if positions.dtype == "bool":
        return np.where(positions, items[1], items[0])
    return take(as_stand_in(items), positions)


@onnx_op("ai.onnx.ml::ZipMap")
def zip_map(
    x: Tensor, *, classlabels_int64s: Table | None = None, classlabels_strings: Table | None = None
) -> Tensor:
    """Only tensors leave a graph, so the maps stay the rows of a matrix."""
    rows, labels = as_rows(x), labels_of(classlabels_int64s, classlabels_strings)
    same(rows.shape[1], len(labels), "the numbers of columns and of labels")
    return rows
