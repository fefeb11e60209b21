"""A constant sparse matrix beside a traced vector or matrix. It is never made dense."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.stand_in import FUNCTIONS, apply, as_stand_in
from opserve.tracing.trace import current_trace, refuse


def _compressed(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Its values, columns and rows' starts. The values are its own array, so a change is seen."""
    if matrix.format in ("lil", "dok"):
        if not current_trace().on_values:
            refuse(f"a sparse matrix in the format {matrix.format}", "convert it with .tocsr()")
        matrix = matrix.tocsr()
    if matrix.format in ("csr", "csc"):
        return as_stand_in(matrix.data), matrix.indices, matrix.indptr
    numbered = matrix.copy()
    numbered.data = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
    entries = numbered.tocoo()
    order = np.argsort(entries.row, kind="stable")
    starts = np.searchsorted(entries.row[order], np.arange(matrix.shape[0] + 1))
    return as_stand_in(matrix.data).ravel()[entries.data[order] - 1], entries.col[order], starts


def _product(matrix: Any, x: Tensor, transposed: bool = False, inverted: bool = False) -> Tensor:
    x = as_stand_in(x)
    if not sparse.issparse(matrix) or matrix.ndim != 2 or x.ndim not in (1, 2):
        refuse("this use of a sparse matrix", "multiply a constant one by a vector or a matrix")
    is_by_columns, (values, *places) = matrix.format == "csc", _compressed(matrix)
    dtype = np.result_type(matrix.dtype, x.dtype, "float32" if inverted else bool)
    if dtype == "float16":
        refuse("a sparse product in float16", "convert to float32")
    result = apply(
        "np::sparse_product",
        (x if x.ndim == 2 else x[:, None]).astype(dtype),
        values.astype(dtype),
        *places,
        shape=tuple(map(int, matrix.shape[::-1] if is_by_columns else matrix.shape)),
        transposed=transposed != is_by_columns,
        inverted=inverted,
    )
    return result if x.ndim == 2 else result[:, 0]


def _from_the_right(matrix: Any, x: Tensor) -> Tensor:
    return _product(matrix, as_stand_in(x).T, transposed=True).T


_METHODS: list[tuple[type, str, Callable[..., Tensor]]] = [
    *((cls, name, _product) for cls in (sparse.sparray, sparse.spmatrix) for name in ("__matmul__", "dot")),
    *((cls, "__rmatmul__", _from_the_right) for cls in (sparse.sparray, sparse.spmatrix)),
    # An array's `*` is elementwise, and gives a sparse array.
    (sparse.spmatrix, "__mul__", _product),
    (sparse.spmatrix, "__rmul__", _from_the_right),
]
FUNCTIONS.update({(cls, name): method for cls, name, method in _METHODS})


@implements(linalg.spsolve)
def spsolve(A: Any, b: Tensor, permc_spec: Any = None, use_umfpack: bool = True) -> Tensor:
    result = _product(A, b, inverted=True)
    return result[:, 0] if result.shape[1:] == (1,) else result
