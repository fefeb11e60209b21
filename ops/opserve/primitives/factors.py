"""Primitives that factor matrices."""

import importlib
from collections.abc import Sequence

import numpy as np

from opserve.base.arrays import Array, Namespace, is_recorded, namespace
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, minimum, require_rank
from opserve.primitives.elementwise import times
from opserve.primitives.hosted import substituted
from opserve.primitives.matrices import identity, own_dtype, real_dtype, side_of
from opserve.primitives.products import adjoint


def _diagonal(matrices: Array) -> Array:
    return matrices.diagonal(0, -2, -1)


def _lower_half(matrices: Array) -> Array:
    """The lower triangle, with half of the diagonal's real part."""
    return namespace(matrices).tril(matrices, -1) + matrices.real * identity(matrices) / 2


def _folded(grad: Array) -> Array:
    """The gradient of a Hermitian matrix, of which only the lower triangle is read."""
    return _lower_half(grad + adjoint(grad))


def _turning(coupling: Array, values: Array) -> Array:
    """The share of vectors that turn towards each other. It isn't finite where their values are equal."""
    gaps = values[..., None, :] - values[..., :, None]
    return times(coupling - adjoint(coupling), (1 - identity(gaps)) / (gaps + identity(gaps)))


def has_checks(data: Spec, **kwargs: bool) -> bool:
    """The gradients of complex vectors, and of those that complete a basis, look at their values.

    Forward mode traces them, without the checks.
    """
    rows, columns = map(str, data.shape[-2:])
    is_completed = kwargs.get("complete") or kwargs.get("full_matrices")
    return data.dtype.kind == "c" or bool(is_completed and rows != columns)


def _require_any_phase(*couplings: Array) -> None:
    if couplings[0].dtype.kind == "c" and not is_recorded(couplings[0]):
        slack = np.finfo(couplings[0].dtype).eps ** 0.5 * max(float(abs(x).max()) for x in couplings)
        if (abs(_diagonal(sum(couplings)).imag) > slack).any():
            raise InvalidInput(
                "there is no gradient: the result depends on complex vectors' arbitrary phases"
            )


def _leading(grad: Array, count: int) -> Array:
    """The gradient of the columns that the matrix decides."""
    if is_recorded(grad):  # the other columns get tangents of NaN
        spare = grad[..., count:]
        return grad[..., :count] + np.nan * spare.sum() if spare.size else grad
    if (grad[..., count:] != 0).any():
        raise InvalidInput("the vectors that complete a basis have no gradient; use the reduced factors")
    return grad[..., :count]


@builtin("np::cholesky", shape="(..., n, n)->(..., n, n)", accepts="anything", maps=leading, dtypes=own_dtype)
def cholesky(data: Array, *, by_scipy: bool = False, xp: Namespace) -> Array:
    """The lower triangular factor of a positive definite matrix, of which the lower triangle is read.

    SciPy copies less than NumPy does, and stays in single precision.
    """
    problem = InvalidInput("a matrix isn't positive definite")
    try:
        if by_scipy and xp is np and data.ndim == 2:
            return importlib.import_module("scipy.linalg").cholesky(data, lower=True, check_finite=False)
        factor = xp.linalg.cholesky(data)
    except np.linalg.LinAlgError:
        raise problem from None
    if xp is not np and not (_diagonal(factor).real > 0).all():  # CuPy doesn't raise
        raise problem
    return factor


@cholesky.register_backward
def _(grad: Array, output: Array) -> Array:
    upper = adjoint(output)
    half = substituted(upper, _lower_half(upper @ grad), lower=False)
    return _folded(substituted(upper, adjoint(half), lower=False))


@builtin(
    "np::eigh",
    outputs=["values", "vectors"],
    accepts="anything",
    maps=leading,
    dtypes=lambda data: [real_dtype(data), data],
    traits=Traits(arbitrary_phases=True),
    whole_gradient=has_checks,
)
def eigh(data: Array, *, upper: bool = False, xp: Namespace) -> list[Array]:
    """The rising eigenvalues and the eigenvectors of a Hermitian matrix, of which one triangle is read."""
    return list(xp.linalg.eigh(data, "U" if upper else "L"))


eigh.register_shape(lambda data: [(*data[:-2], side_of(data)), data])


@eigh.register_backward
def eigh_gradient(grads: Sequence[Array], values: Array, vectors: Array, *, upper: bool) -> Array:
    coupling = adjoint(vectors) @ grads[1]
    _require_any_phase(coupling)
    middle = _turning(coupling, values) / 2 + grads[0][..., None] * identity(vectors)
    lower = _folded(vectors @ middle @ adjoint(vectors))
    return adjoint(lower) if upper else lower


@builtin(
    "np::svd",
    outputs=["u", "s", "vh"],
    accepts="anything",
    maps=leading,
    dtypes=lambda data: [data, real_dtype(data), data],
    traits=Traits(arbitrary_phases=True),
    whole_gradient=has_checks,
)
def svd(data: Array, *, full_matrices: bool = False, xp: Namespace) -> list[Array]:
    """The singular value decomposition, `(u * s) @ vh`, with falling values."""
    return list(xp.linalg.svd(data, full_matrices))


@svd.register_shape
def _(data: Shape, *, full_matrices: bool) -> list[Shape]:
    require_rank(data, "data", at_least=2)
    *batch, rows, columns = data
    count = minimum(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    return [(*batch, rows, left), (*batch, count), (*batch, right, columns)]


@svd.register_backward
def _(grads: Sequence[Array], u: Array, s: Array, vh: Array) -> Array:
    def over_values(x: Array) -> Array:
        return times(x, 1 / s[..., None, :])

    count = s.shape[-1]
    u, v = u[..., :count], adjoint(vh)[..., :count]
    u_grad, v_grad = _leading(grads[0], count), _leading(adjoint(grads[2]), count)
    left, right = adjoint(u) @ u_grad, adjoint(v) @ v_grad
    _require_any_phase(left, right)
    middle = _turning(left, s * s) * s[..., None, :] + s[..., None] * _turning(right, s * s)
    middle = middle + (grads[1][..., None] + over_values(left - left.real)) * identity(middle)
    result = u @ middle @ adjoint(v)
    if u.shape[-2] > count:
        result = result + over_values(u_grad - u @ left) @ adjoint(v)
    if v.shape[-2] > count:
        result = result + u @ adjoint(over_values(v_grad - v @ right))
    return result


@builtin(
    "np::qr",
    whole_gradient=has_checks,
    outputs=["q", "r"],
    accepts="anything",
    maps=leading,
    dtypes=own_dtype,
)
def qr(data: Array, *, complete: bool = False, xp: Namespace) -> list[Array]:
    """Orthonormal columns and an upper triangle whose product is the matrix. If `complete`, `q` is square."""
    return list(xp.linalg.qr(data, "complete" if complete else "reduced"))


@qr.register_shape
def _(data: Shape, *, complete: bool) -> list[Shape]:
    require_rank(data, "data", at_least=2)
    *batch, rows, columns = data
    count = rows if complete else minimum(rows, columns)
    return [(*batch, rows, count), (*batch, count, columns)]


@qr.register_backward
def _(grads: Sequence[Array], data: Array, q: Array, r: Array, *, xp: Namespace) -> Array:
    count = min(data.shape[-2:])
    q, square, r_grad = q[..., :count], r[..., :count, :count], grads[1][..., :count, :]
    spare_grad = r_grad[..., count:]  # the columns of a wide matrix that have no say in `q`
    q_grad = _leading(grads[0], count) + data[..., count:] @ adjoint(spare_grad)
    half = _lower_half(square @ adjoint(r_grad[..., :count]) - adjoint(q_grad) @ q)
    leading = adjoint(substituted(square, adjoint(q_grad + q @ (half + adjoint(half))), lower=False))
    return xp.concatenate([leading, q @ spare_grad], -1)
