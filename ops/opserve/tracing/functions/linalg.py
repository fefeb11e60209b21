"""`np.linalg`, apart from its products."""

import math
import operator
from typing import Any

import numpy as np

from opserve.base.errors import ShapeMismatch
from opserve.operators.shapes import maximum, normalize_axes, product, require_rank, show
from opserve.primitives.matrices import side_of
from opserve.tracing.dispatch import Tensor, implements
from opserve.tracing.functions.creation import arange
from opserve.tracing.functions.elements import promoted
from opserve.tracing.functions.products import conjugated
from opserve.tracing.functions.views import as_sizes, broadcast_to, moveaxis
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.trace import current_trace, refuse

# NumPy's named tuples, which it doesn't export.
_RESULTS: dict[str, Any] = {
    name: type(getattr(np.linalg, name)(np.eye(1))) for name in ("slogdet", "eig", "eigh", "svd", "qr")
}


def _factors(name: str, a: Tensor, **kwargs: Any) -> Any:
    return _RESULTS[name](*apply(f"np::{name}", inexact(a), **kwargs))


def inexact(x: Tensor) -> Tensor:
    x = as_stand_in(x)
    return x if x.dtype.kind in "fc" else x.astype(float)


def identity_like(a: Tensor) -> Tensor:
    places = arange(side_of(a.shape))
    return (places[:, None] == places).astype(a.dtype)


def adjoint(a: Tensor) -> Tensor:
    return conjugated(a).mT


def mirrored(a: Tensor) -> Tensor:
    """The Hermitian matrices that have these lower triangles."""
    below = np.tril(a, -1)
    return below + adjoint(below) + a.real * identity_like(a)


def _squared(x: Tensor) -> Tensor:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _root(total: Tensor, ord: Any = 2) -> Tensor:
    """Its slope at 0 is infinite, where a norm's gradient is taken to be 0."""
    root = np.sqrt(total) if ord == 2 else total ** (1 / float(ord))
    return np.where(total == 0, 0, root) if ord > 0 else root


@implements(np.linalg.vector_norm, keeps_order=True)
def vector_norm(x: Tensor, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    x, over = inexact(x), {"axis": axis, "keepdims": keepdims}
    if isinstance(ord, str):
        raise ValueError(f"vectors have no norm of order {ord!r}")
    if ord in (2, None):
        return _root(_squared(x).sum(**over))
    sizes = abs(x)
    if ord in (math.inf, -math.inf):
        return sizes.max(**over, initial=0) if ord > 0 else sizes.min(**over)
    if ord in (0, 1):
        return (sizes if ord else (sizes != 0).astype(sizes.dtype)).sum(**over)
    return _root((sizes ** float(ord)).sum(**over), ord)


@implements(np.linalg.norm, keeps_order=True)
def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    x = inexact(x)
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = normalize_axes(None if axis is None else as_sizes(axis), x.ndim)
    if len(axes) not in (1, 2):
        raise ShapeMismatch(f"a norm is over one axis or two, got {len(axes)} of {show(x.shape)}")
    if len(axes) == 1 or ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord if len(axes) == 1 else 2)
    matrices = moveaxis(x, axes, (-2, -1))
    if ord not in ("nuc", 2, -2, 1, -1, math.inf, -math.inf):
        raise ValueError(f"matrices have no norm of order {ord!r}")
    parts = svdvals(matrices) if ord in ("nuc", 2, -2) else abs(matrices).sum(-2 if ord in (1, -1) else -1)
    result = parts.sum(-1) if ord == "nuc" else parts.max(-1) if ord > 0 else parts.min(-1)
    return np.expand_dims(result, axes) if keepdims else result


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Tensor, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.solve, keeps_order=True)
def solve(a: Tensor, b: Tensor) -> Tensor:
    a, b = promoted(inexact(a), inexact(b))
    return apply("np::solve", a, b[:, None])[..., 0] if b.ndim == 1 else apply("np::solve", a, b)


@implements(np.linalg.inv, keeps_order=True)
def inv(a: Tensor) -> Tensor:
    return solve(a, identity_like(a))


@implements(np.linalg.matrix_power)
def matrix_power(a: Tensor, n: int) -> Tensor:
    side_of(a.shape)
    if (n := operator.index(n)) <= 0:
        return matrix_power(inv(a), -n) if n else broadcast_to(identity_like(a), a.shape)
    if n == 1:
        return a
    even = matrix_power(a @ a, n // 2)
    return even @ a if n % 2 else even


@implements(np.linalg.cholesky, keeps_order=True)
def cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    return adjoint(cholesky(adjoint(a))) if upper else apply("np::cholesky", inexact(a))


@implements(np.linalg.eigh, keeps_order=True)
def eigh(a: Tensor, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    return _factors("eigh", a, upper=UPLO.upper() == "U")


def value_of(x: Tensor) -> Any:
    """Its contents, if they can be had, for a decision that has no gradient. Otherwise None."""
    return x.plain() if current_trace().on_values else x.known


@implements(np.linalg.eig)
def eig(a: Tensor) -> Any:
    values, vectors = apply("np::eig", a := inexact(a))
    if a.dtype.kind == "f":
        if (known := value_of(values)) is None:
            refuse(
                "eig of a real matrix, whose dtype depends on values,", "make the matrix complex, or use eigh"
            )
        if not known.imag.any():
            values, vectors = values.real, vectors.real
    return _RESULTS["eig"](values, vectors)


implements(np.linalg.eigvals)(lambda a: eig(a).eigenvalues)


@implements(np.linalg.svd, keeps_order=True)
def svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    factors = _factors("svd", a, full_matrices=bool(full_matrices and compute_uv))
    return factors if compute_uv else factors.S


@implements(np.linalg.svdvals, keeps_order=True)
def svdvals(x: Tensor) -> Tensor:
    return svd(x, compute_uv=False)


@implements(np.linalg.qr)
def qr(a: Tensor, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        refuse(f"np.linalg.qr's mode {mode!r}", 'use "reduced", "complete" or "r"')
    factors = _factors("qr", a, complete=mode == "complete")
    return factors.R if mode == "r" else factors


implements(np.linalg.det, keeps_order=True)(lambda a: apply("np::det", inexact(a)))
implements(np.linalg.slogdet, keeps_order=True)(lambda a: _factors("slogdet", a))
implements(np.linalg.eigvalsh, keeps_order=True)(lambda a, UPLO="L": eigh(a, UPLO).eigenvalues)


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_stand_in(a), as_stand_in(b)
    return solve(a.reshape(b.size, -1), b.ravel()).reshape(a.shape[b.ndim :])


@implements(np.linalg.tensorinv)
def tensorinv(a: Tensor, ind: int = 2) -> Tensor:
    if ind < 1:
        raise ValueError(f"ind must be positive, got {ind}")
    return inv(a.reshape(product(a.shape[ind:]), -1)).reshape(*a.shape[ind:], *a.shape[:ind])


def _noise(a: Tensor) -> Any:
    """The share of the largest singular value that rounding alone may give another."""
    require_rank(a.shape, "a", at_least=2)
    return maximum(*a.shape[-2:]) * float(np.finfo(a.dtype).eps)


@implements(np.linalg.pinv, keeps_order=True)
def pinv(a: Tensor, rcond: Any = None, hermitian: bool = False, *, rtol: Any = 1e-15) -> Tensor:
    a = mirrored(inexact(a)) if hermitian else inexact(a)
    return apply("np::pinv", a, rcond if rcond is not None else _noise(a) if rtol is None else rtol)


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    if A.ndim < 2:
        return (A != 0).any().astype(int)
    values = svdvals(mirrored(A) if hermitian else A)
    if tol is None:
        tol = values.max(-1) * (_noise(inexact(A)) if rtol is None else rtol)
    return (values > as_stand_in(tol)[..., None]).sum(-1)


@implements(np.linalg.cond)
def cond(x: Tensor, p: Any = None) -> Tensor:
    if p not in (None, 2, -2):
        return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    largest, smallest = svdvals(x)[..., 0], svdvals(x)[..., -1]
    return np.where(largest == 0, math.inf, smallest / largest if p == -2 else largest / smallest)


def _least_squares(a: Tensor, b: Tensor, rcond: Any) -> Tensor:
    a, b = promoted(a, b)
    return apply("np::lstsq", a, b[:, None], rcond)[:, 0] if b.ndim == 1 else apply("np::lstsq", a, b, rcond)


@implements(np.linalg.lstsq)
def lstsq(a: Tensor, b: Tensor, rcond: Any = None) -> tuple[Tensor, ...]:
    a, b = promoted(inexact(a), inexact(b))
    require_rank(a.shape, "a", 2)
    require_rank(b.shape, "b", 1, 2)
    dtype, real = a.dtype, np.finfo(a.dtype).dtype
    a, b = (x.astype(np.result_type(dtype, "float64")) for x in (a, b))
    if rcond is None or rcond < 0:
        rcond = _noise(a) if rcond is None else np.finfo(float).eps / 2
    solution, rank = _least_squares(a, b, rcond), matrix_rank(a, rtol=rcond)
    errors = _squared(b - a @ solution).sum(0).ravel()
    has_residuals = (rank == a.shape[1]) & (rank < a.shape[0])
    residuals = errors[broadcast_to(has_residuals, errors.shape)]
    return solution.astype(dtype), residuals.astype(real), rank.astype("int32"), svdvals(a).astype(real)


@implements(np.polyfit)
def polyfit(x: Tensor, y: Tensor, deg: int, rcond: Any = None, *, w: Tensor = None) -> Tensor:
    x, y = inexact(x), inexact(y)
    require_rank(x.shape, "x", 1)
    if deg < 0:
        raise ValueError(f"deg can't be negative, got {deg}")
    powers = np.stack([x.astype(np.result_type(x.dtype, float)) ** power for power in range(deg, -1, -1)], 1)
    if w is not None:
        powers, y = powers * as_stand_in(w)[:, None], (y.T * w).T
    scales = vector_norm(powers, axis=0)
    rcond = x.shape[0] * float(np.finfo(x.dtype).eps) if rcond is None else rcond
    return (_least_squares(powers / scales, y, rcond).T / scales).T
