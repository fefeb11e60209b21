"""The losses of classifiers."""

from typing import Literal, TypeAlias

from opserve.base.arrays import widened
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.operators.shapes import merge, require, show, with_dim
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.taking import not_negative
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

Reduction: TypeAlias = Literal["none", "sum", "mean"]


@onnx_op("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    logs: Tensor,
    target: Tensor,
    weight: Tensor = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    wanted = with_dim(logs.shape, 1)
    require(
        merge(target.shape, wanted) is not None,
        f"the labels must be {show(wanted)}, got {show(target.shape)}",
    )
    counts = np.ones_like(target, bool) if ignore_index is None else target != ignore_index
    labels, logs = not_negative(np.where(counts, target, 0)), widened(logs)
    weights = counts.astype(logs.dtype) * (1 if weight is None else weight[labels])
    losses = weights * np.where(counts, -np.take_along_axis(logs, labels[:, None], 1)[:, 0], 0)
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


@onnx_op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> list[Tensor]:
    logs = apply("log_softmax", widened(scores), axis=1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return [loss, logs.astype(scores.dtype)]
