"""`scipy.linalg`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from opserve.operators.shapes import maximum, require_rank
from opserve.primitives.lapack import adjoint_bands
from opserve.primitives.matrices import side_of
from opserve.tracing.dispatch import F, Tensor, implements
from opserve.tracing.functions import linalg as dense
from opserve.tracing.functions.creation import full
from opserve.tracing.functions.elements import promoted
from opserve.tracing.functions.linalg import adjoint, identity_like, mirrored, value_of
from opserve.tracing.functions.products import conjugated
from opserve.tracing.python.numbers import checked, weak
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.trace import current_trace, refuse

_HINTS = ("check_finite", "overwrite_a", "overwrite_b", "overwrite_ab", "lwork")
_NOT_FINITE = "array must not contain infs or NaNs"


def _operands(values: list[Any], must_be_finite: bool) -> list[Tensor]:
    """In the dtype that LAPACK would get them in."""
    arrays = [*map(as_stand_in, values)]
    if any(x.dtype.itemsize < 4 for x in arrays):
        refuse("scipy.linalg on a dtype of fewer than 32 bits", "convert it to float32 or float64")
    arrays = promoted(*map(dense.inexact, arrays))
    if not must_be_finite:
        return arrays
    if current_trace().on_values:
        if not all(np.isfinite(x.plain()).all() for x in arrays):
            raise ValueError(_NOT_FINITE)
        return arrays
    return [checked(x, np.isfinite(x).all(), f"ValueError: {_NOT_FINITE}") for x in arrays]


def _covers(real: Any, *arrays: str) -> Callable[[F], F]:
    """Stand for a function with SciPy's own signature. An option that the body doesn't name is refused."""
    signature = inspect.signature(real)

    def decorate(body: F) -> F:
        taken = inspect.signature(body).parameters

        @implements(real)
        def call(*arguments: Any, **options: Any) -> Any:
            given = signature.bind(*arguments, **options).arguments
            for name in given.keys() - {*taken, *_HINTS}:
                if given[name] is not (usual := signature.parameters[name].default) and given[name] != usual:
                    refuse(f"the option {name}= of scipy.linalg.{real.__name__}", "leave it out")
            for pair in "c_and_lower", "lu_and_piv":  # a factor comes with something else
                if pair in given:
                    given["a"], given[pair] = given[pair]
            names = [name for name in arrays if given.get(name) is not None]
            must_be_finite = given.get("check_finite", "check_finite" in signature.parameters)
            given.update(zip(names, _operands([given[x] for x in names], must_be_finite), strict=True))
            return body(**{name: x for name, x in given.items() if name in taken})

        return body

    return decorate


def _by_columns(solve: Callable[[Tensor], Tensor], b: Tensor) -> Tensor:
    return solve(b[:, None])[..., 0] if b.ndim == 1 else solve(b)


def _symmetric(a: Tensor, lower: bool) -> Tensor:
    return np.tril(a) + np.tril(a, -1).mT if lower else _symmetric(a.mT, True)


_STRUCTURES: dict[Any, Callable[[Tensor, bool], Tensor]] = {
    **dict.fromkeys([None, "gen", "general", "banded"], lambda a, lower: a),
    **dict.fromkeys(["sym", "symmetric"], _symmetric),
    **dict.fromkeys(["her", "hermitian"], lambda a, lower: mirrored(a if lower else adjoint(a))),
    "diagonal": lambda a, lower: np.tril(np.triu(a)),
    "tridiagonal": lambda a, lower: np.tril(np.triu(a, -1), 1),
    "upper triangular": lambda a, lower: np.triu(a),
    "lower triangular": lambda a, lower: np.tril(a),
}


@_covers(linalg.solve, "a", "b")
def solve(
    a: Tensor, b: Tensor, lower: bool = False, assume_a: Any = None, transposed: bool = False
) -> Tensor:
    a, b = np.atleast_2d(a), np.atleast_1d(b)
    if transposed and a.dtype.kind == "c":
        refuse("a transposed solve with a complex matrix", "SciPy has none")
    if assume_a in ("pos", "positive definite"):
        return cho_solve(cholesky(a, lower), lower, b)
    if assume_a not in _STRUCTURES:
        raise ValueError(f"{assume_a} is not a recognized matrix structure")
    a = _STRUCTURES[assume_a](a, lower)
    return dense.solve(a.mT if transposed else a, b)


@_covers(linalg.inv, "a")
def inv(a: Tensor, assume_a: Any = None, lower: bool = False) -> Tensor:
    return solve(a, identity_like(a), lower, assume_a)


@_covers(linalg.solve_triangular, "a", "b")
def solve_triangular(
    a: Tensor, b: Tensor, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    if unit_diagonal:
        a = np.where(identity_like(a) == 1, 1, a)
    if trans not in (0, "N"):
        a, lower = adjoint(a) if trans in (2, "C") else a.mT, not lower
    return _by_columns(lambda x: apply("np::solve_triangular", a, x, lower=bool(lower)), b)


@_covers(linalg.solve_banded, "ab", "b")
def solve_banded(l_and_u: Any, ab: Tensor, b: Tensor) -> Tensor:
    below, above = map(int, l_and_u)
    if below + above + 1 != ab.shape[-2]:
        raise ValueError(f"l+u+1 ({below + above + 1}) does not equal ab.shape[0] ({ab.shape[-2]})")
    return _by_columns(lambda x: apply("np::solve_banded", ab, x, above=above), b)


@_covers(linalg.solveh_banded, "ab", "b")
def solveh_banded(ab: Tensor, b: Tensor, lower: bool = False) -> Tensor:
    width = int(ab.shape[-2]) - 1
    upper = adjoint_bands(ab, 0) if lower else ab
    parts = upper[..., :-1, :], upper[..., -1:, :].real, adjoint_bands(upper, width)[..., 1:, :]
    bands = np.concatenate(parts, -2)
    return _by_columns(lambda x: apply("np::solve_banded", bands, x, above=width, positive=True), b)


@_covers(linalg.cholesky, "a")
def cholesky(a: Tensor, lower: bool = False) -> Tensor:
    a = np.atleast_2d(a)
    return apply("np::cholesky", a, by_scipy=True) if lower else adjoint(cholesky(adjoint(a), True))


@implements(linalg.cho_factor)
def cho_factor(a: Tensor, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """The other triangle keeps what the matrix has there."""
    a = np.atleast_2d(_operands([a], check_finite)[0])
    require_rank(a.shape, "a", 2)
    return cholesky(a, lower) + (np.triu(a, 1) if lower else np.tril(a, -1)), lower


@_covers(linalg.cho_solve, "a", "b")
def cho_solve(a: Tensor, c_and_lower: bool, b: Tensor) -> Tensor:
    factor = a if c_and_lower else adjoint(a)
    return _by_columns(lambda x: solve_triangular(factor, solve_triangular(factor, x, 0, True), 2, True), b)


@_covers(linalg.lu_factor, "a")
def lu_factor(a: Tensor) -> Any:
    if a.shape[-2] != a.shape[-1]:
        refuse("the LU factors of a matrix that isn't square", "use its QR factors")
    return apply("np::lu_factor", a)


@_covers(linalg.lu_solve, "a", "b")
def lu_solve(a: Tensor, lu_and_piv: Tensor, b: Tensor, trans: int = 0) -> Tensor:
    require_rank(a.shape, "lu", 2)
    require_rank(b.shape, "b", 1, 2)
    if b.shape[0] != a.shape[0]:
        raise ValueError(f"Shapes of lu {a.shape} and b {b.shape} are incompatible")
    order = apply("np::pivot_order", lu_and_piv)
    if trans:
        return solve_triangular(a, solve_triangular(a, b, trans), trans, True, True)[np.argsort(order)]
    return solve_triangular(a, solve_triangular(a, b[order], 0, True, True))


@_covers(linalg.lu, "a")
def lu(a: Tensor, permute_l: bool = False, p_indices: bool = False) -> Any:
    (factors, pivots), ones = lu_factor(a), identity_like(a)
    places = np.argsort(apply("np::pivot_order", pivots))
    lower, upper = np.tril(factors, -1) + ones, np.triu(factors)
    if permute_l:
        return np.take_along_axis(lower, places[..., None], -2), upper
    return places.astype("int32") if p_indices else ones.real[places], lower, upper


@_covers(linalg.qr, "a")
def qr(a: Tensor, mode: str = "full") -> Any:
    if mode not in ("full", "economic", "r"):
        refuse(f"scipy.linalg.qr's mode {mode!r}", 'use "full", "economic" or "r"')
    return tuple(dense.qr(a, "reduced" if mode == "economic" else "complete"))[mode == "r" :]


@_covers(linalg.svd, "a")
def svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return tuple(dense.svd(a, full_matrices)) if compute_uv else dense.svdvals(a)


_covers(linalg.svdvals, "a")(lambda a: dense.svdvals(a))
_covers(linalg.det, "a")(lambda a: np.linalg.det(a.astype(np.result_type(a.dtype, "float64"))))


@implements(linalg.norm)
def norm(
    a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    (x,) = _operands([a], check_finite)
    result = dense.norm(x, ord, axis, keepdims)
    by_blas = (x.ndim == 1 and ord in (None, 2)) and axis is None and not keepdims
    return weak(result) if by_blas and as_stand_in(a).dtype.kind in "fc" else result


@_covers(linalg.lstsq, "a", "b")
def lstsq(a: Tensor, b: Tensor, cond: Any = None) -> Any:
    x, residuals, rank, values = dense.lstsq(a, b, float(np.finfo(a.dtype).eps) if cond is None else cond)
    if a.shape[0] <= a.shape[1] or ((rank := value_of(rank)) is not None and rank < a.shape[1]):
        return x, np.zeros(0, a.dtype), weak(as_stand_in(rank)), values
    if rank is None:
        refuse("scipy.linalg.lstsq, whose residuals' shape depends on the rank,", "use np.linalg.lstsq")
    return x, residuals[0] if b.ndim == 1 else residuals, int(rank), values


@_covers(linalg.pinv, "a")
def pinv(a: Tensor, atol: Any = None, rtol: Any = None, return_rank: bool = False) -> Any:
    share = maximum(*a.shape[-2:]) * float(np.finfo(a.dtype).eps) if rtol is None else rtol
    if atol:
        share = share + atol / dense.svdvals(a)[..., 0]
    inverse = dense.pinv(a, share)
    return (inverse, dense.matrix_rank(a, rtol=share)) if return_rank else inverse


_covers(linalg.expm, "A")(lambda A: apply("np::matrix_function", np.atleast_2d(A), function="expm"))


def _principal(real: Any) -> None:
    @_covers(real, "A")
    def function(A: Tensor) -> Tensor:
        if (matrix := value_of(A)) is not None:
            A = A.astype(real(matrix).dtype)
        elif A.dtype != "complex128":
            refuse(f"scipy.linalg.{real.__name__}, whose dtype depends on values,", "pass it complex128")
        return apply("np::matrix_function", A, function=real.__name__)


_principal(linalg.sqrtm)
_principal(linalg.logm)


@_covers(linalg.eigvals, "a", "b")
def eigvals(a: Tensor, b: Tensor = None) -> Tensor:
    if b is None:
        return apply("np::eig", a)[0]
    if value_of(a) is None or value_of(b) is None:
        refuse("the order of generalized eigenvalues", "use eigh, or eigvals(solve(b, a))")
    values, wanted = eigvals(dense.solve(b, a)), linalg.eigvals(a.plain(), b.plain())
    order = abs(wanted[:, None] - values.plain()).argmin(1)
    if len({*order}) < len(order) or not np.allclose(values.plain()[order], wanted):
        refuse("generalized eigenvalues that are repeated, or nearly infinite,", "use eigh")
    return wanted + (values[order] - values.plain()[order])


@_covers(linalg.eig, "a", "b")
def eig(a: Tensor, b: Tensor = None, right: bool = True) -> Any:
    if not right:
        return eigvals(a, b)
    if b is not None:
        refuse("scipy.linalg.eig's generalized eigenvectors", "use eigh, or eig(solve(b, a))")
    values, vectors = dense.eig(a)
    return values.astype(np.result_type(a.dtype, 1j)), vectors


@_covers(linalg.eigh, "a", "b")
def eigh(
    a: Tensor,
    b: Tensor = None,
    lower: bool = True,
    eigvals_only: bool = False,
    type: int = 1,
    subset_by_index: Any = None,
    driver: Any = None,
) -> Any:
    """The generalized problem is reduced to the ordinary one as LAPACK does it, so that the signs agree."""
    subset = () if subset_by_index is None else tuple(map(int, subset_by_index))
    if type not in (1, 2, 3) or (subset and not 0 <= subset[0] <= subset[1] < a.shape[-1]):
        raise ValueError(f"there is no problem of type {type}, or it has no eigenvalues {subset}")
    if driver and driver.startswith("g") == (b is None):
        raise ValueError(f"the driver {driver!r} doesn't solve this problem")
    driver = "evr" if b is None and not driver else "e" + (driver or ("gvx" if subset else "gvd"))[1:]
    if b is not None:
        a, factor = _STRUCTURES["her"](a, lower), dense.cholesky(b if lower else adjoint(b))
        if type == 1:
            a = solve_triangular(factor, adjoint(solve_triangular(factor, a, 0, True)), 0, True)
        else:
            a = adjoint(factor) @ a @ factor
    if eigvals_only:
        values, vectors = dense.eigh(a, "L" if lower else "U")
    else:
        values, vectors = apply("np::eigh_by_driver", a, upper=not lower, driver=driver, subset=subset)
    if subset:
        values, vectors = (x[..., subset[0] : subset[1] + 1] for x in (values, vectors))
    if b is not None and not eigvals_only:
        vectors = factor @ vectors if type == 3 else solve_triangular(factor, vectors, 2, True)
    return values if eigvals_only else (values, vectors)


_covers(linalg.eigvalsh, "a", "b")(
    lambda a, b=None, lower=True, type=1, subset_by_index=None, driver=None: eigh(
        a, b, lower, True, type, subset_by_index, driver
    )
)


@_covers(linalg.solve_sylvester, "a", "b", "q")
def solve_sylvester(a: Tensor, b: Tensor, q: Tensor) -> Tensor:
    return apply("np::solve_sylvester", a, b, q)


_covers(linalg.solve_continuous_lyapunov, "a", "q")(lambda a, q: solve_sylvester(a, adjoint(a), q))


@_covers(linalg.solve_discrete_lyapunov, "a", "q")
def solve_discrete_lyapunov(a: Tensor, q: Tensor, method: Any = None) -> Tensor:
    require_rank(a.shape, "a", 2)
    method = (method or ("direct" if side_of(a.shape) < 10 else "bilinear")).lower()
    if method == "direct":
        pairs = np.kron(a, np.conjugate(a))
        return dense.solve(identity_like(pairs) - pairs, q.ravel()).reshape(q.shape)
    if method != "bilinear":
        raise ValueError(f"Unknown solver {method}")
    # The Cayley transform makes it a continuous equation.
    inverse = dense.inv(a + identity_like(a))
    cayley = identity_like(a) - 2 * inverse
    return solve_sylvester(cayley, adjoint(cayley), -2 * inverse @ q @ adjoint(inverse))


def _vector(x: Tensor) -> Tensor:
    if (x := as_stand_in(x)).ndim > 1:
        refuse("a batch of structured matrices", "build one at a time")
    return x.ravel()


def _antidiagonals(column: Tensor, last_row: Tensor) -> Tensor:
    """The matrix that is constant along them. The corner is the column's."""
    whole = np.concatenate([column, last_row[1:]])
    if 0 in (column.size, last_row.size):
        return full((column.size, last_row.size), 0, whole.dtype)
    return apply("np::windows", whole, width=last_row.size, axis=0)


@implements(linalg.toeplitz)
def toeplitz(c: Tensor, r: Tensor = None) -> Tensor:
    c = _vector(c)
    r = conjugated(c) if r is None else _vector(r)
    return _antidiagonals(c[::-1], r)[::-1]


@implements(linalg.hankel)
def hankel(c: Tensor, r: Tensor = None) -> Tensor:
    c = _vector(c)
    return _antidiagonals(c, np.zeros_like(c) if r is None else _vector(r))


@implements(linalg.circulant)
def circulant(c: Tensor) -> Tensor:
    return toeplitz(c, np.roll(_vector(c)[::-1], 1))


@implements(linalg.block_diag)
def block_diag(*arrs: Tensor) -> Tensor:
    blocks = promoted(*(np.atleast_2d(as_stand_in(x)) for x in arrs))
    if any(x.ndim > 2 for x in blocks):
        refuse("a batch of structured matrices", "build one at a time")
    widths = [x.shape[1] for x in blocks]
    rows = [np.pad(x, [(0, 0), (sum(widths[:at]), sum(widths[at + 1 :]))]) for at, x in enumerate(blocks)]
    return np.concatenate(rows)


@implements(linalg.khatri_rao)
def khatri_rao(a: Tensor, b: Tensor) -> Tensor:
    a, b = as_stand_in(a), as_stand_in(b)
    if (a.ndim, b.ndim) != (2, 2) or a.shape[1] != b.shape[1]:
        refuse("khatri_rao of anything but two matrices with as many columns", "pass such matrices")
    return (a[:, None] * b).reshape(a.shape[0] * b.shape[0], a.shape[1])
