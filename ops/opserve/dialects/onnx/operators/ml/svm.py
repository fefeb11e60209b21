"""Support vector machines, laid out as LIBSVM has them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from opserve.base.arrays import Array
from opserve.base.limits import limits
from opserve.base.tables import Table
from opserve.dialects.onnx.operators.ml.linear import affine
from opserve.dialects.onnx.operators.ml.scores import (
    Transform,
    as_matrix,
    as_rows,
    best_of,
    both_classes,
    chosen,
    labels_of,
    transformed,
)
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.kwargs import Count
from opserve.operators.shapes import require
from opserve.tracing.dispatch import Tensor, elementwise
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

_LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True, kw_only=True)
class Kernel:
    kernel_type: Literal["LINEAR", "POLY", "RBF", "SIGMOID"] = "LINEAR"
    kernel_params: Array | None = None
    support_vectors: Array | None = None

    def of(self, x: Tensor, count: int) -> Tensor:
        """For each row and each of the support vectors."""
        require(self.support_vectors is not None, "it needs support_vectors")
        x = as_rows(x).astype("float32", copy=False)
        vectors = as_matrix(self.support_vectors, count, "support_vectors")
        gamma, offset, degree = (0, 0, 0) if self.kernel_params is None else self.kernel_params.tolist()
        if self.kernel_type == "RBF":  # in float32, the terms of a small distance would cancel
            x, vectors = x.astype("float64"), vectors.astype("float64")
            squares = (x * x).sum(1, keepdims=True) + (vectors * vectors).sum(1) - 2 * (x @ vectors.T)
            return np.exp(-gamma * squares.astype("float32"))
        if self.kernel_type == "LINEAR":
            return x @ vectors.T
        inner = gamma * (x @ vectors.T) + offset
        return inner**degree if self.kernel_type == "POLY" else np.tanh(inner)


@onnx_op("ai.onnx.ml::SVMRegressor", own_dtype=True)
def svm_regressor(
    x: Tensor,
    *,
    kernel: Kernel,
    coefficients: Array,
    rho: Array,
    n_supports: Count = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
) -> Tensor:
    score = affine(kernel.of(x, n_supports) if n_supports else x, coefficients, rho[:1], 1)
    return np.where(score > 0, np.float32(1), -1) if one_class else transformed(score, post_transform)


def _margins(kernels: Tensor, coefficients: Array, counts: Array, rho: Array) -> Tensor:
    """For each pair of classes. A class's vectors have a row of coefficients against each other class."""
    others, (first, second) = len(counts) - 1, np.triu_indices(len(counts), 1)
    weights = as_matrix(coefficients, others, "coefficients")
    require(weights.shape[1] == counts.sum(), "coefficients must have a column for each support vector")
    if others == 1:
        return kernels @ weights.T + rho
    spans = pairwise([0, *counts.cumsum().tolist()])
    shares = np.concatenate([kernels[:, start:end] @ weights[:, start:end].T for start, end in spans], 1)
    return shares[:, first * others + second - 1] + shares[:, second * others + first] + rho


def _by_opponent(of_firsts: Tensor, count: int) -> Tensor:
    """From what the first class of each pair gets of 1, what each class gets against each other one."""
    places, upper = np.zeros((count, count), "int64"), np.triu(np.ones((count, count), "float32"), 1)
    places[np.triu_indices(count, 1)] = range(of_firsts.shape[1])
    return of_firsts[:, places + places.T] * (upper - upper.T) + upper.T


def _coupled(chances: Tensor, count: int) -> Tensor:
    """The classes' probabilities that best fit those of the pairs, by Wu, Lin and Weng's second method."""
    against = _by_opponent(np.clip(chances, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY), count)
    diagonal = np.eye(count, dtype="float32") * (against * against).sum(1, keepdims=True)
    return apply("np::simplex_minimum", diagonal - against * against.mT, tolerance=0.005 / count)


@onnx_op("ai.onnx.ml::SVMClassifier", own_dtype=True)
def svm_classifier(
    x: Tensor,
    *,
    kernel: Kernel,
    coefficients: Array,
    rho: Array,
    vectors_per_class: Array | None = None,
    prob_a: Array | None = None,
    prob_b: Array | None = None,
    classlabels_ints: Table | None = None,
    classlabels_strings: Table | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    count = len(labels)
    if vectors_per_class is None or not vectors_per_class.any():  # a linear model for each class
        scores = affine(x, coefficients, rho[:1].repeat(count), count)
        best = best_of(scores)
        if count == 2:  # ONNX Runtime takes a high score of either class for the second's
            best = np.where(scores.max(1) >= 0.5 if coefficients.min() >= 0 else scores.max(1) > 0, 1, best)
        return chosen(best, labels), transformed(scores, post_transform)
    pairs = count * (count - 1) // 2
    limits.check_memory(16 * pairs)
    require(len(vectors_per_class) == count > 1, "vectors_per_class needs a count for each of the classes")
    require(vectors_per_class.min() >= 0, "vectors_per_class must not be negative")
    require(len(rho) == pairs, f"rho needs an item for each of the {pairs} pair(s) of classes")
    margins = _margins(kernel.of(x, int(vectors_per_class.sum())), coefficients, vectors_per_class, rho)
    wins = margins > 0
    best = ~wins[:, 0] if count == 2 else best_of(_by_opponent(wins.astype("float32"), count).sum(2))
    if prob_a is not None and prob_a.size:
        require(np.shape(prob_b) == prob_a.shape == (pairs,), "prob_a and prob_b must be as long as rho")
        scores = _coupled(elementwise("expit", -(margins * prob_a + prob_b)), count)
    elif count == 2:
        return chosen(best, labels), both_classes(margins, post_transform, post_transform != "NONE")
    else:
        scores = margins
    return chosen(best, labels), transformed(scores, post_transform)
