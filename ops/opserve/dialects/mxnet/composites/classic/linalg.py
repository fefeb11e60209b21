"""Factorizations, triangles and diagonals of the matrices in the last two axes."""

import math
from typing import Any

from opserve.base.errors import ShapeMismatch
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import TWO_OUTPUTS, Decorator, require_floats, zeros
from opserve.operators.shapes import Dim, merge, require, require_rank, same, show
from opserve.primitives.matrices import side_of
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

_READS_A_TRIANGLE = "Only the triangle that is read has a gradient; MXNet spreads it over both."


def _linalg(name: str, **options: Any) -> Decorator:
    return composite(f"_linalg_{name}", aliases=[f"linalg_{name}"], **options)


def _matrices(A: Tensor) -> Tensor:
    require_floats(A=A)
    require_rank(A.shape, "A", at_least=2)
    return A


def _square(A: Tensor) -> Tensor:
    side_of(_matrices(A).shape)
    return A


@_linalg("potrf", differs=_READS_A_TRIANGLE)
def potrf(A: Tensor, *, lower: bool = True) -> Tensor:
    """The Cholesky factor of a positive definite matrix."""
    return np.linalg.cholesky(_square(A), upper=not lower)


@_linalg("potri")
def potri(A: Tensor, *, lower: bool = True) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is `A`."""
    inverse = np.linalg.inv(np.tril(_square(A) if lower else _square(A).mT))
    return inverse.mT @ inverse


def _triangle(A: Tensor, B: Tensor, transpose: bool, rightside: bool, lower: bool) -> Tensor:
    require_floats(A=A, B=B)
    require_rank(B.shape, "B", _square(A).ndim)
    if merge(A.shape[:-1], (*B.shape[:-2], B.shape[-1 if rightside else -2])) is None:
        raise ShapeMismatch(f"A and B don't fit each other, got {show(A.shape)} and {show(B.shape)}")
    triangle = np.tril(A) if lower else np.triu(A)
    return triangle.mT if transpose else triangle


@_linalg("trmm")
def trmm(
    A: Tensor,
    B: Tensor,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Tensor:
    """`alpha * A @ B` for a triangular `A`, which `rightside` puts last."""
    triangle = _triangle(A, B, transpose, rightside, lower)
    return alpha * (B @ triangle if rightside else triangle @ B)


@_linalg("trsm")
def trsm(
    A: Tensor,
    B: Tensor,
    *,
    transpose: bool = False,
    rightside: bool = False,
    lower: bool = True,
    alpha: float = 1.0,
) -> Tensor:
    """The `X` for which `A @ X` is `alpha * B`, for a triangular `A`, which `rightside` puts last."""
    triangle = _triangle(A, B, transpose, rightside, lower)
    return alpha * (np.linalg.solve(triangle.mT, B.mT).mT if rightside else np.linalg.solve(triangle, B))


@_linalg("syrk")
def syrk(A: Tensor, *, transpose: bool = False, alpha: float = 1.0) -> Tensor:
    """`alpha * A @ A.T`, or with `transpose`, `alpha * A.T @ A`."""
    rows = _matrices(A).mT if transpose else _matrices(A)
    return alpha * (rows @ rows.mT)


@_linalg("gelqf", outputs=TWO_OUTPUTS)
def gelqf(A: Tensor) -> Any:
    """Orthonormal rows `Q` and a lower triangle `L` for which `L @ Q` is `A`."""
    rows, columns = _matrices(A).shape[-2:]
    require(columns >= rows, f"A can't have more rows than columns, got {show(A.shape)}")
    return [factor.mT for factor in np.linalg.qr(A.mT)]


@composite("_linalg_syevd", outputs=TWO_OUTPUTS, differs=_READS_A_TRIANGLE)
def syevd(A: Tensor) -> Any:
    """A symmetric matrix's eigenvectors, as rows whose largest element is positive, and its eigenvalues."""
    require(_square(A).shape[-1] >= 1, "A can't be empty")
    values, vectors = np.linalg.eigh(A)
    largest = np.take_along_axis(vectors, abs(vectors).argmax(-2, keepdims=True), -2)
    return (vectors * np.sign(largest)).mT, values


@_linalg("det", outputs=TWO_OUTPUTS[:1])
def det(A: Tensor) -> Tensor:
    """The determinant."""
    return np.atleast_1d(np.linalg.det(_square(A)))


@_linalg("slogdet", outputs=TWO_OUTPUTS)
def slogdet(A: Tensor) -> Any:
    """The determinant's sign, and the logarithm of its magnitude."""
    return [np.atleast_1d(x) for x in np.linalg.slogdet(_square(A))]


@_linalg("sumlogdiag")
def sumlogdiag(A: Tensor) -> Tensor:
    """The sum of the logarithms of the diagonal."""
    return np.atleast_1d(np.log(np.diagonal(_square(A), 0, -2, -1)).sum(-1))


def _require_offset(A: Tensor, offset: int) -> None:
    require(_square(A).shape[-1] > abs(offset), f"offset {offset} lies outside A, of shape {show(A.shape)}")


@_linalg("extractdiag")
def extractdiag(A: Tensor, *, offset: int = 0) -> Tensor:
    """The diagonal that lies `offset` above the main one."""
    _require_offset(A, offset)
    return np.diagonal(A, offset, -2, -1)


def _placed(A: Tensor, side: Dim, rows: Tensor, columns: Tensor) -> Tensor:
    matrices = zeros((*A.shape[:-1], side, side), A.dtype)
    matrices[..., rows, columns] = A
    return matrices


def _length(A: Tensor) -> Any:
    require_floats(A=A)
    require_rank(A.shape, "A", at_least=1)
    return A.shape[-1]


@_linalg("makediag")
def makediag(A: Tensor, *, offset: int = 0) -> Tensor:
    """Square matrices that have the last axis as the diagonal `offset` above the main one."""
    steps = np.arange(_length(A))
    return _placed(A, _length(A) + abs(offset), steps + max(-offset, 0), steps + max(offset, 0))


def _triangle_places(side: int, offset: int, lower: bool) -> tuple[Tensor, Tensor]:
    is_lower = offset < 0 or (offset == 0 and lower)
    rows, columns = np.tril_indices(side - abs(offset))[:: 1 if is_lower else -1]
    return rows + max(-offset, 0), columns + max(offset, 0)


@_linalg("extracttrian")
def extracttrian(A: Tensor, *, offset: int = 0, lower: bool = True) -> Tensor:
    """A lower triangle by rows, or an upper one by columns. An `offset` moves it, and its sign says which."""
    _require_offset(A, offset)
    return A[..., *_triangle_places(int(A.shape[-1]), offset, lower)]


@_linalg("maketrian")
def maketrian(A: Tensor, *, offset: int = 0, lower: bool = True) -> Tensor:
    """The square matrices of which `_linalg_extracttrian` would give `A`, with zeros elsewhere."""
    count = math.isqrt(2 * int(_length(A)))
    same(_length(A), count * (count + 1) // 2, "A's last dimension and the size of a triangle")
    return _placed(A, count + abs(offset), *_triangle_places(count + abs(offset), offset, lower))


@composite("khatri_rao", arguments=lambda num_args: [f"arg{place}" for place in range(num_args)])
def khatri_rao(*args: Tensor) -> Tensor:
    """The Kronecker product of the matrices' first columns, of their second columns, and so on."""
    require_floats(**{f"arg{place}": matrix for place, matrix in enumerate(args)})
    for matrix in args:
        require_rank(matrix.shape, "each input", 2)
        columns = same(matrix.shape[1], args[0].shape[1], "the inputs' numbers of columns")
    result = args[0]
    for matrix in args[1:]:
        result = (result[:, None] * matrix).reshape(result.shape[0] * matrix.shape[0], columns)
    return result
