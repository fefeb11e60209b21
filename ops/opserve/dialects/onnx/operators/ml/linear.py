"""Linear models."""

from opserve.base.arrays import Array
from opserve.base.tables import Table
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
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import require
from opserve.tracing.dispatch import Tensor


def affine(x: Tensor, coefficients: Array, intercepts: Array | None, count: int) -> Tensor:
    product = as_rows(x).astype("float32", copy=False) @ as_matrix(coefficients, count, "coefficients").T
    if intercepts is None or not intercepts.size:
        return product
    require(intercepts.size == count, f"it needs {count} intercept(s), and has {intercepts.size}")
    return product + intercepts.astype("float32")


@onnx_op("ai.onnx.ml::LinearRegressor", own_dtype=True)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Array,
    intercepts: Array | None = None,
    targets: Positive = 1,
    post_transform: Transform = "NONE",
) -> Tensor:
    return transformed(affine(x, coefficients, intercepts, targets), post_transform)


@onnx_op("ai.onnx.ml::LinearClassifier", own_dtype=True)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Array,
    intercepts: Array | None = None,
    classlabels_ints: Table | None = None,
    classlabels_strings: Table | None = None,
    multi_class: int = 0,  # says how it was trained, and changes nothing
    post_transform: Transform = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    count = len(labels) if intercepts is None or not intercepts.size else intercepts.size
    scores = affine(x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        return chosen(scores[:, 0] > 0, labels), both_classes(scores, post_transform, is_probability=True)
    require(count == len(labels), f"it has {count} intercept(s) for {len(labels)} classes")
    return chosen(best_of(scores), labels), transformed(scores, post_transform)
