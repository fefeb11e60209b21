"""The operators of sparse models. Every tensor is dense here, whatever MXNet would store it as."""

from typing import Literal

from opserve.composites.base import composite
from opserve.operators.registry import registry
from opserve.operators.shapes import require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np


@composite("cast_storage", differs="The result is dense, whatever `stype` says.")
def cast_storage(data: Tensor, *, stype: Literal["default", "csr", "row_sparse"]) -> Tensor:
    """The data, unchanged."""
    return data


@composite("_sparse_retain", aliases=["sparse_retain"], indices=["indices"])
def sparse_retain(data: Tensor, indices: Tensor) -> Tensor:
    """The rows that `indices` names, in their places, with zeros for the others."""
    require_rank(data.shape, "data", at_least=1)
    count, rows = data.shape[0], indices.ravel().astype("int64")
    is_kept = np.zeros_like(rows, "float32", shape=(count + 1,))  # the last stands for rows that there aren't
    is_kept[np.where((rows >= 0) & (rows < count), rows, count)] = 1
    return np.where(is_kept[:-1].reshape(count, *[1] * (data.ndim - 1)) > 0, data, 0)


@composite("_square_sum")
def square_sum(
    data: Tensor, *, axis: tuple[int, ...] | None = None, keepdims: bool = False, exclude: bool = False
) -> Tensor:
    """The sum of the squares, over the axes that `sum` would reduce."""
    return apply("sum", apply("square", data), axis=axis, keepdims=keepdims, exclude=exclude)


@composite("_contrib_getnnz", differs="A zero never counts. In MXNet, one that is stored does.")
def getnnz(data: Tensor, *, axis: int | None = None) -> Tensor:
    """How many elements of a matrix aren't zero, in all or along an axis."""
    return np.atleast_1d((data != 0).sum(axis, dtype="int64"))


registry.add_builtin(registry.builtins["Embedding"], ["_contrib_SparseEmbedding"])
