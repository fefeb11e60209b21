"""Products, norms and factorizations."""

from typing import Any, Literal

from opserve.base.arrays import FLOAT64
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.numpy.common import RIGHT_GRADIENT, Ints, floating, numbered, promoted
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import normalize_axes, require, require_rank
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

Triangle = Literal["L", "U"]
_FLATTENED, _FROBENIUS, _NUCLEAR = -2, 1, 2  # values of the norm's `flag`


@composite("_np_dot")
def dot(a: Tensor, b: Tensor) -> Tensor:
    """Sum products over the last axis of `a` and the last but one of `b`."""
    return np.dot(*promoted(a, b))


@composite("_npi_matmul", differs=RIGHT_GRADIENT, outputs=["out"])
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Products of matrices, whose leading dimensions are broadcast."""
    return np.matmul(*promoted(a, b))


@composite("_npi_tensordot")
def tensordot(a: Tensor, b: Tensor, *, a_axes_summed: Ints, b_axes_summed: Ints) -> Tensor:
    """Sum products over pairs of axes."""
    return np.tensordot(*promoted(a, b), (a_axes_summed, b_axes_summed))


@composite("_npi_tensordot_int_axes")
def tensordot_of_ends(a: Tensor, b: Tensor, *, axes: Count) -> Tensor:
    """Sum products over the last axes of `a` and the first of `b`."""
    return np.tensordot(*promoted(a, b), axes if a.ndim and b.ndim else 0)


@composite("_npi_einsum")
def einsum(*data: Tensor, subscripts: str = "", optimize: int = 0) -> Tensor:
    """Sums of products, in Einstein's notation."""
    operands = promoted(*data)
    return np.einsum(subscripts, *operands).astype(operands[0].dtype)


@composite("_npi_norm", differs=RIGHT_GRADIENT, outputs=numbered(1))
def norm(
    data: Tensor, *, ord: float = 2.0, axis: Ints | None = None, keepdims: bool = False, flag: int = -1
) -> Tensor:
    """The norm of order `ord` of vectors, or over two axes that of matrices.

    `flag` is 1 for the Frobenius norm, 2 for the nuclear one, and -2 for that of the flattened data.
    """
    axes, values = normalize_axes(axis, data.ndim), floating(data, FLOAT64)
    if flag in (_FLATTENED, _FROBENIUS) or len(axes) != 2:
        found = np.linalg.vector_norm(values, axis=axes, keepdims=keepdims, ord=ord)
    else:
        found = np.linalg.norm(values, "nuc" if flag == _NUCLEAR else ord, axes, keepdims)
    return found.astype(data.dtype)


def _leading_signs(rows: Tensor) -> Tensor:
    """MXNet makes the largest element of each singular vector and eigenvector positive."""
    if rows.shape[-1] == 0:
        return rows.sum(-1, keepdims=True)
    return np.sign(np.take_along_axis(rows, abs(rows).argmax(-1, keepdims=True), -1))


@composite("_npi_svd", outputs=numbered(3))
def svd(A: Tensor) -> Any:
    """The left vectors, singular values and right vectors of matrices that are no taller than wide."""
    require_rank(A.shape, "A", at_least=2)
    require(A.shape[-2] <= A.shape[-1], "A must not have more rows than columns")
    left, values, right = np.linalg.svd(A, full_matrices=False)
    signs = _leading_signs(right)
    return left * signs.mT, values, right * signs


@composite("_npi_eigh", outputs=numbered(2))
def eigh(A: Tensor, *, UPLO: Triangle = "L") -> Any:
    """The eigenvalues in rising order, and the eigenvectors as columns, of symmetric matrices."""
    values, vectors = np.linalg.eigh(A, UPLO)
    return values, vectors * _leading_signs(vectors.mT).mT


@composite("_npi_eigvalsh")
def eigvalsh(A: Tensor, *, UPLO: Triangle = "L") -> Tensor:
    """The eigenvalues of symmetric matrices, in rising order."""
    return np.linalg.eigvalsh(A, UPLO)


@composite("_npi_cholesky")
def cholesky(A: Tensor) -> Tensor:
    """The lower triangular `L` for which `L @ L.T` is `A`."""
    return np.linalg.cholesky(A)


@composite("_linalg_inverse", aliases=["linalg_inverse", "_npi_inv"])
def inverse(A: Tensor) -> Tensor:
    """The inverses of matrices."""
    return np.linalg.inv(A)


@composite("_npi_det", outputs=numbered(1))
def det(A: Tensor) -> Tensor:
    """The determinants of matrices. That of one matrix is 0-d."""
    return np.linalg.det(A)


@composite("_npi_slogdet", outputs=numbered(2))
def slogdet(A: Tensor) -> Any:
    """The signs of determinants, and the logarithms of their magnitudes. Those of one matrix are 0-d."""
    return np.linalg.slogdet(A)


@composite("_npi_solve")
def solve(A: Tensor, B: Tensor) -> Tensor:
    """The `X` for which `A @ X` is `B`. With a dimension less than `A`, `B` holds vectors."""
    if B.ndim == A.ndim - 1:
        return np.linalg.solve(A, B[..., None])[..., 0]
    return np.linalg.solve(A, B)


@composite("_npi_tensorsolve")
def tensorsolve(a: Tensor, b: Tensor, *, a_axes: Ints | None = ()) -> Tensor:
    """The `x` for which `tensordot(a, x, x.ndim)` is `b`, once `a_axes` are moved to the end."""
    moved = a_axes or ()
    return np.linalg.tensorsolve(np.moveaxis(a, moved, range(-len(moved), 0)), b)


@composite("_npi_tensorinv")
def tensorinv(a: Tensor, *, ind: Positive = 2) -> Tensor:
    """The inverse under `tensordot` over `ind` axes."""
    return np.linalg.tensorinv(a, ind)


@composite("_npi_pinv", indices=["rcond"])
def pinv(A: Tensor, rcond: Tensor, *, hermitian: bool = False) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` times the largest count as 0."""
    return np.linalg.pinv(A, rcond, hermitian)


@composite("_npi_pinv_scalar_rcond")
def pinv_by_number(A: Tensor, *, rcond: float = 1e-15, hermitian: bool = False) -> Tensor:
    """`_npi_pinv`, where `rcond` is a kwarg."""
    return np.linalg.pinv(A, rcond, hermitian)
