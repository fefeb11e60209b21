"""A primitive for a constant sparse matrix, which SciPy computes on the host."""

import importlib
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput
from opserve.operators.batch import Batch
from opserve.operators.call import applied
from opserve.operators.shapes import Shape, require_rank, same
from opserve.primitives.hosted import on_host


def _map(batch: Batch) -> Any:
    """The rows of the map become more columns."""
    if any(batch.is_mapped[1:]):
        return None
    data = np.moveaxis(batch.inputs[0], 0, -1)
    result = batch.apply(data.reshape(data.shape[0], data.shape[1] * batch.count), *batch.inputs[1:])
    return np.moveaxis(result.reshape(result.shape[0], *data.shape[1:]), -1, 0)


@on_host(
    "sparse_product", indices=["columns", "starts"], withheld=["values"], maps=_map, dtypes=lambda data: data
)
def sparse_product(
    data: Array,
    values: Array,
    columns: Array,
    starts: Array,
    *,
    shape: tuple[int, ...],
    transposed: bool = False,
    inverted: bool = False,
) -> Array:
    """A matrix of this shape in compressed rows, or its transpose, or the inverse of either, times `data`."""
    try:
        matrix = importlib.import_module("scipy.sparse").csr_array(
            (values, columns, starts), shape, copy=inverted
        )
        matrix.check_format()  # SciPy's loops trust the indices
        matrix = matrix.T if transposed else matrix
        if inverted:
            return importlib.import_module("scipy.sparse.linalg").splu(matrix.tocsc()).solve(data)
    except (ValueError, RuntimeError) as error:
        raise InvalidInput(f"the sparse matrix: {error}") from None
    return matrix @ data


@sparse_product.register_shape
def _(data: Shape, *, shape: tuple[int, ...], transposed: bool) -> Shape:
    require_rank(data, "data", 2)
    require_rank(shape, "the sparse matrix", 2)
    rows, inner = shape[::-1] if transposed else shape
    same(inner, data[0], "the sparse matrix's columns and the data's rows")
    return rows, data[1]


@sparse_product.gradient("data")
def _(
    grad: Array, values: Array, columns: Array, starts: Array, *, shape: Any, transposed: bool, inverted: bool
) -> Array:
    options = {"shape": shape, "transposed": not transposed, "inverted": inverted}
    return applied(sparse_product, grad, np.conjugate(values), columns, starts, **options)
