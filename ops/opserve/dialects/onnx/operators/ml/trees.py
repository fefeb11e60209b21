"""Ensembles of decision trees."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from opserve.base.arrays import Array
from opserve.base.tables import Table, remembered
from opserve.dialects.onnx.operators.ml.forests import Trees, of_listed_nodes, of_numbered_nodes
from opserve.dialects.onnx.operators.ml.scores import (
    Transform,
    as_rows,
    best_of,
    both_classes,
    chosen,
    labels_of,
    transformed,
)
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import require
from opserve.primitives.trees import NEUTRAL, Combine
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

# In the order of their numbers, in TreeEnsemble.
_COMBINES: dict[str, Combine] = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}


def _scores(x: Tensor, trees: Trees, aggregate: str) -> Tensor:
    rows, count = (
        as_rows(x).astype("float64" if x.dtype == "float64" else "float32", copy=False),
        trees.feature_count,
    )
    require(rows.shape[1] >= count, f"the trees read {count} feature(s), and the input has {rows.shape[1]}")
    if trees.is_mirrored:
        rows = np.concatenate([rows[:, :count], -rows[:, :count]], 1)
    scores = apply("np::trees", rows, **trees.kwargs)
    if aggregate in ("MIN", "MAX"):  # a target that no leaf named is 0
        return np.where(scores == NEUTRAL[_COMBINES[aggregate]], 0, scores)
    return scores / len(trees.kwargs["roots"]) if aggregate == "AVERAGE" else scores


@dataclass(frozen=True, kw_only=True)
class Nodes:
    """What the regressor and the classifier share. An attribute `_as_tensor` may hold float64."""

    nodes_treeids: Table
    nodes_nodeids: Table
    nodes_featureids: Table
    nodes_modes: Table
    nodes_truenodeids: Table
    nodes_falsenodeids: Table
    nodes_values: Table | None = None
    nodes_values_as_tensor: Table | None = None
    nodes_missing_value_tracks_true: Table | None = None
    nodes_hitrates: Table | None = None
    nodes_hitrates_as_tensor: Table | None = None
    base_values: Table | None = None
    base_values_as_tensor: Table | None = None
    post_transform: Transform = "NONE"

    def trees_with(self, **leaves: Any) -> Trees:
        return of_numbered_nodes(
            nodes_treeids=self.nodes_treeids,
            nodes_nodeids=self.nodes_nodeids,
            nodes_featureids=self.nodes_featureids,
            nodes_modes=self.nodes_modes,
            nodes_values=self.nodes_values_as_tensor or self.nodes_values,
            nodes_truenodeids=self.nodes_truenodeids,
            nodes_falsenodeids=self.nodes_falsenodeids,
            nodes_missing_value_tracks_true=self.nodes_missing_value_tracks_true,
            **leaves,
        )

    def base(self, like: Tensor) -> Array:
        table = self.base_values_as_tensor or self.base_values
        return np.array(table.array.ravel() if table else [], like.dtype)


def _with_base(scores: Tensor, base: Array) -> Tensor:
    require(len(base) in (0, scores.shape[1]), f"base_values must have {scores.shape[1]} item(s)")
    return scores + base if base.any() else scores


@dataclass(frozen=True, kw_only=True)
class Regressor(Nodes):
    target_treeids: Table
    target_nodeids: Table
    target_ids: Table
    target_weights: Table | None = None
    target_weights_as_tensor: Table | None = None
    n_targets: Positive
    aggregate_function: Literal["AVERAGE", "SUM", "MIN", "MAX"] = "SUM"

    def trees(self) -> Trees:
        return self.trees_with(
            treeids=self.target_treeids,
            nodeids=self.target_nodeids,
            ids=self.target_ids,
            weights=self.target_weights_as_tensor or self.target_weights,
            size=self.n_targets,
            combine=_COMBINES[self.aggregate_function],
        )


@onnx_op(
    "ai.onnx.ml::TreeEnsembleRegressor", own_dtype=True, check=lambda **given: Regressor(**given).trees()
)
def tree_ensemble_regressor(x: Tensor, *, model: Regressor) -> Tensor:
    scores = _scores(x, model.trees(), model.aggregate_function)
    return transformed(_with_base(scores, model.base(scores)), model.post_transform).astype(
        "float32", copy=False
    )


@remembered
def _survey(*, ids: Table, weights: Table) -> tuple[frozenset[int], bool]:
    """The classes that have weights, and whether none of those is negative."""
    return frozenset(np.unique(ids.array).tolist()), bool((weights.array >= 0).all())


@dataclass(frozen=True, kw_only=True)
class Classifier(Nodes):
    class_treeids: Table
    class_nodeids: Table
    class_ids: Table
    class_weights: Table | None = None
    class_weights_as_tensor: Table | None = None
    classlabels_int64s: Table | None = None
    classlabels_strings: Table | None = None

    @property
    def labels(self) -> Table:
        return labels_of(self.classlabels_int64s, self.classlabels_strings)

    @property
    def weights(self) -> Any:
        return self.class_weights_as_tensor or self.class_weights

    def trees(self) -> Trees:
        return self.trees_with(
            treeids=self.class_treeids,
            nodeids=self.class_nodeids,
            ids=self.class_ids,
            weights=self.weights,
            size=len(self.labels),
            combine="add",
        )


def _of_two_classes(sums: Tensor, model: Classifier) -> tuple[Tensor, Tensor]:
    """Whether the second class wins, and the scores. ONNX leaves this open, so ONNX Runtime is the rule.

    Most exporters give weights to the first class alone, and mean the second's probability or, if any is
    negative, its margin.
    """
    classes, are_positive = _survey(ids=model.class_ids, weights=model.weights)
    base, is_probability = model.base(sums), are_positive and len(classes) == 1
    require(len(base) <= 2, "base_values must have one or two items")
    threshold, first = 0.5 if is_probability else 0, _with_base(sums[:, :1], base[:1])
    if 1 not in classes and len(base) < 2:
        return first[:, 0] > threshold, both_classes(first, model.post_transform, is_probability)
    if 1 not in classes:
        second, columns = first, [first, sums[:, 1:]]
    elif len(base) < 2:
        second, columns = sums[:, 1:], [first, sums[:, 1:]]
    else:
        second = sums[:, :1] + base[1:]
        columns = [-second, second]
    scores = np.concatenate(columns, 1)
    scores = scores if 0 in classes else scores * np.array([0, 1], sums.dtype)
    return second[:, 0] > threshold, transformed(scores, model.post_transform)


@onnx_op(
    "ai.onnx.ml::TreeEnsembleClassifier", own_dtype=True, check=lambda **given: Classifier(**given).trees()
)
def tree_ensemble_classifier(x: Tensor, *, model: Classifier) -> tuple[Tensor, Tensor]:
    sums = _scores(x, model.trees(), "SUM")
    if len(model.labels) == 2:
        best, scores = _of_two_classes(sums, model)
    else:
        sums = _with_base(sums, model.base(sums))
        best, scores = best_of(sums), transformed(sums, model.post_transform)
    return chosen(best, model.labels), scores.astype("float32", copy=False)


@dataclass(frozen=True, kw_only=True)
class Ensemble:
    tree_roots: Table
    nodes_featureids: Table
    nodes_modes: Table
    nodes_splits: Table
    nodes_truenodeids: Table
    nodes_trueleafs: Table
    nodes_falsenodeids: Table
    nodes_falseleafs: Table
    nodes_missing_value_tracks_true: Table | None = None
    membership_values: Table | None = None
    leaf_targetids: Table
    leaf_weights: Table
    n_targets: Positive
    nodes_hitrates: Table | None = None
    aggregate_function: Literal[0, 1, 2, 3] = 1
    post_transform: Literal[0, 1, 2, 3, 4] = 0

    @property
    def aggregate(self) -> str:
        return [*_COMBINES][self.aggregate_function]

    def trees(self) -> Trees:
        others = ("nodes_hitrates", "aggregate_function", "post_transform")
        layout = {name: x for name, x in vars(self).items() if name not in others}
        return of_listed_nodes(**layout, combine=_COMBINES[self.aggregate])


@onnx_op("ai.onnx.ml::TreeEnsemble", check=lambda **given: Ensemble(**given).trees())
def tree_ensemble(x: Tensor, *, model: Ensemble) -> Tensor:
    return transformed(_scores(x, model.trees(), model.aggregate), get_args(Transform)[model.post_transform])
