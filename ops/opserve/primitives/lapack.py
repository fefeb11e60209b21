"""Primitives that SciPy's LAPACK computes, on the host. Matrices are the last two axes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.batch import broadcasting
from opserve.operators.call import applied
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape, broadcast, require_rank, same
from opserve.primitives.elementwise import times
from opserve.primitives.factors import eigh_gradient, has_checks
from opserve.primitives.hosted import each_like_last, each_matrix, on_host, scipy_linalg, substituted
from opserve.primitives.matrices import identity, own_dtype, real_dtype, side_of, solution_shape, solved
from opserve.primitives.products import adjoint


def shifted(row: Array, by: Any) -> Array:
    """Moved towards the end of its last axis, with zeros coming in."""
    size = row.shape[-1]
    padded = np.pad(row, [(0, 0)] * (row.ndim - 1) + [(max(by, 0), max(-by, 0))])
    return padded[..., max(-by, 0) : max(-by, 0) + size]


def adjoint_bands(data: Array, above: int) -> Array:
    """The diagonals of the adjoint of a matrix that has `above` of them above its main one."""
    rows = [shifted(data[..., at, :], at - above) for at in range(data.shape[-2])]
    return np.conjugate(np.stack(rows[::-1], -2))


@on_host("solve_banded", maps=broadcasting)
def solve_banded(data: Array, right: Array, *, above: int, positive: bool = False) -> Array:
    """A solve with the matrix whose diagonals are the rows of `data`, of which `above` precede the main one.

    A `positive` one must be Hermitian and positive definite.
    """

    def solve(bands: Array, b: Array) -> Array:
        if positive:
            return scipy_linalg().solveh_banded(bands[: above + 1], b, check_finite=False)
        return scipy_linalg().solve_banded((len(bands) - above - 1, above), bands, b, check_finite=False)

    return each_like_last(solve, data, right)


@solve_banded.register_shape
def _(data: Shape, right: Shape) -> Shape:
    require_rank(data, "data", at_least=2)
    return solution_shape((*data[:-2], data[-1], data[-1]), right)


@solve_banded.register_backward
def _(grad: Array, data: Array, output: Array, right_shape: Any, *, above: int) -> list[Array]:
    count = data.shape[-2]
    right_grad = applied(solve_banded, adjoint_bands(data, above), grad, above=count - above - 1)
    rows = [(shifted(right_grad.mT, above - at) * adjoint(output)).sum(-2) for at in range(count)]
    return [sum_to_shape(-np.stack(rows, -2), data.shape), sum_to_shape(right_grad, right_shape)]


@on_host("solve_sylvester", maps=broadcasting)
def sylvester(data: Array, other: Array, right: Array) -> Array:
    """The matrices `x` for which `data @ x + x @ other` is `right`."""
    return each_like_last(scipy_linalg().solve_sylvester, data, other, right)


@sylvester.register_shape
def _(data: Shape, other: Shape, right: Shape) -> Shape:
    *batch, rows, columns = solution_shape(data, right)
    return (*broadcast(tuple(batch), other[:-2]), rows, same(columns, side_of(other), "the columns"))


@sylvester.register_backward
def _(grad: Array, data: Array, other: Array, output: Array, right_shape: Any) -> list[Array]:
    turned = applied(sylvester, adjoint(data), adjoint(other), grad)
    grads = -turned @ adjoint(output), -adjoint(output) @ turned, turned
    return [*map(sum_to_shape, grads, (data.shape, other.shape, right_shape))]


@on_host("pivot_order", dtypes=lambda pivots: np.dtype("int64"), shape="(..., n)->(..., n)")
def pivot_order(pivots: Array) -> Array:
    """The order that rows have once each in turn has changed places with the one that `pivots` names."""
    if pivots.dtype.kind not in "iu" or ((pivots < 0) | (pivots >= pivots.shape[-1])).any():
        raise InvalidInput("pivots must be the numbers of rows")
    orders = np.empty(pivots.shape, "int64")
    for place in np.ndindex(pivots.shape[:-1]):
        order = [*range(pivots.shape[-1])]
        for row, other in enumerate(pivots[place].tolist()):
            order[row], order[other] = order[other], order[row]
        orders[place] = order
    return orders


pivot_order.flat()


@on_host("lu_factor", outputs=["factors", "pivots"], dtypes=lambda data: [own_dtype(data), np.dtype("int32")])
def lu_factor(data: Array) -> list[Array]:
    """Both triangles of a square matrix's LU factors, without the lower one's ones, and LAPACK's pivots."""
    getrf = scipy_linalg().get_lapack_funcs("getrf", [data])
    like = [(data.shape[-2:], data.dtype), (data.shape[-1:], "int32")]
    return each_matrix(lambda a: getrf(a)[:2], data, like=like)


lu_factor.register_shape(lambda data: [data, (*data[:-2], side_of(data))])


@lu_factor.register_backward
def _(grads: Sequence[Array], factors: Array, pivots: Array) -> Array:
    lower, upper = np.tril(factors, -1) + identity(factors), np.triu(factors)
    middle = np.tril(adjoint(lower) @ np.tril(grads[0], -1), -1) + np.triu(np.triu(grads[0]) @ adjoint(upper))
    swapped = substituted(adjoint(lower), adjoint(substituted(upper, adjoint(middle), False)), False)
    return np.take_along_axis(swapped, np.argsort(applied(pivot_order, pivots))[..., None], -2)


@on_host("matrix_function", shape="(..., n, n)->(..., n, n)")
def matrix_function(data: Array, *, function: Literal["expm", "sqrtm", "logm"]) -> Array:
    """The exponential, the principal square root or the principal logarithm of a matrix."""
    if function == "expm":  # it takes stacks, and keeps real matrices real
        return scipy_linalg().expm(data)

    def of_one(matrix: Array) -> Array:
        result = getattr(scipy_linalg(), function)(matrix)
        noise = np.finfo(data.dtype).eps ** 0.5 * abs(result).max()
        if data.dtype.kind == "f" and abs(result.imag).max() > noise:
            raise InvalidInput(f"{function} of this real matrix is complex; make the matrix complex first")
        return result.real if data.dtype.kind == "f" else result

    return each_like_last(of_one, data)


@matrix_function.register_backward
def _(grad: Array, data: Array, output: Array, *, function: str) -> Array:
    if function == "sqrtm":
        return applied(sylvester, adjoint(output), adjoint(output), grad)
    # The function of [[A, E], [0, A]] has its derivative at A, in the direction E, as its upper right block.
    side, turned = data.shape[-1], adjoint(data)
    rows = np.concatenate([turned, grad], -1), np.concatenate([np.zeros_like(turned), turned], -1)
    whole = applied(matrix_function, np.concatenate(rows, -2), function=function)
    return whole[..., :side, side:]


@on_host(
    "eigh_by_driver",
    outputs=["values", "vectors"],
    dtypes=lambda data: [real_dtype(data), data],
    traits=Traits(arbitrary_phases=True),
    whole_gradient=has_checks,
)
def eigh_by_driver(
    data: Array, *, upper: bool, driver: Literal["ev", "evd", "evr", "evx"], subset: tuple[int, ...] = ()
) -> list[Array]:
    """`np::eigh` with one LAPACK driver's signs, which may differ when it is asked for a `subset` alone."""

    def of_one(matrix: Array) -> Any:
        options = {"lower": not upper, "driver": driver, "check_finite": False}
        values, vectors = scipy_linalg().eigh(matrix, **options)
        if subset:
            part = slice(subset[0], subset[1] + 1)
            values[part], vectors[:, part] = scipy_linalg().eigh(matrix, subset_by_index=subset, **options)
        return values, vectors

    return each_matrix(of_one, data, like=[(data.shape[-1:], data.real.dtype), (data.shape[-2:], data.dtype)])


eigh_by_driver.register_shape(lambda data: [(*data[:-2], side_of(data)), data])
eigh_by_driver.register_backward(eigh_gradient)


def _complex_dtype(data: DType | None) -> Any:
    return None if own_dtype(data) is None else np.result_type(data, 1j)


@on_host("eig", outputs=["values", "vectors"], dtypes=lambda data: [_complex_dtype(data)] * 2)
def eig(data: Array) -> list[Array]:
    """Complex eigenvalues and right eigenvectors. A vector has length 1 and a real largest element."""
    dtype = _complex_dtype(data.dtype)
    return each_matrix(np.linalg.eig, data, like=[(data.shape[-1:], dtype), (data.shape[-2:], dtype)])


eig.register_shape(lambda data: [(*data[:-2], side_of(data)), data])


@eig.register_backward
def _(grads: Sequence[Array], data: Array, values: Array, vectors: Array, *, xp: Namespace) -> Array:
    ones, turned = identity(vectors), adjoint(vectors)
    # A vector keeps its length, and its largest element stays real.
    anchors = xp.argmax(xp.where(vectors.imag == 0, abs(vectors.real), 0), -2, keepdims=True)
    is_anchor = xp.arange(data.shape[-1])[:, None] == anchors
    along = (xp.conjugate(grads[1]) * vectors).sum(-2, keepdims=True)
    phase = xp.where(is_anchor, along.imag, 0) / xp.where(is_anchor, vectors.real, 1)
    coupling = turned @ (grads[1] - along.real * vectors + 1j * phase)
    gaps = xp.conjugate(values[..., None, :] - values[..., :, None])
    middle = times(coupling, (1 - ones) / (gaps + ones)) + grads[0][..., None] * ones
    result = solved(turned, middle @ turned)
    return result if data.dtype.kind == "c" else result.real
