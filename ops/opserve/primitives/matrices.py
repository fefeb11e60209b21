"""Primitives that solve with matrices. These are the last two axes, of single or double precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, is_recorded, namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.batch import Batch, broadcasting, leading
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.shapes import Dim, Shape, broadcast, require_rank, same, show
from opserve.primitives.products import adjoint
from opserve.primitives.slopes import product_of_others


def own_dtype(data: DType | None) -> DType | None:
    if data is not None and data.char not in "fdFD":
        raise InvalidInput(f"matrices must be float32, float64, complex64 or complex128, got {data}")
    return data


def real_dtype(data: DType | None) -> Any:
    return None if own_dtype(data) is None else np.empty(0, data).real.dtype


def side_of(data: Shape) -> Dim:
    require_rank(data, "data", at_least=2)
    return same(data[-2], data[-1], f"the sides of the matrices in {show(data)}")


def identity(like: Array) -> Array:
    side, xp = like.shape[-1], namespace(like)
    if is_recorded(like):  # NumPy doesn't dispatch `eye`, and the side may be a name
        return np.triu(np.tril(np.ones_like(like.real, shape=(side, side))))
    return xp.eye(side, dtype=like.real.dtype)


def solved(matrices: Array, right: Array) -> Array:
    if is_recorded(matrices) or is_recorded(right):
        return np.linalg.solve(matrices, right)
    xp, problem = namespace(matrices), InvalidInput("a matrix is singular")
    if xp is not np:  # CuPy doesn't broadcast
        batch = np.broadcast_shapes(matrices.shape[:-2], right.shape[:-2])
        matrices, right = (xp.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (matrices, right))
    try:
        result = xp.linalg.solve(matrices, right)
    except np.linalg.LinAlgError:
        raise problem from None
    # Nor does it raise.
    if xp is not np and not _is_finite(result) and _is_finite(matrices) and _is_finite(right):
        raise problem
    return result


def _is_finite(data: Array) -> bool:
    return bool(np.isfinite(data).all())


def _inverse_adjoint(matrices: Array) -> Array:
    return solved(adjoint(matrices), identity(matrices).astype(matrices.dtype))


@builtin("np::solve", maps=broadcasting, accepts="anything", dtypes=own_dtype)
def solve(data: Array, right: Array) -> Array:
    """The matrices `x` for which `data @ x` is `right`. Leading axes broadcast. Singular ones are refused."""
    return solved(data, right)


@solve.register_shape
def solution_shape(data: Shape, right: Shape) -> Shape:
    require_rank(right, "right", at_least=2)
    side = same(side_of(data), right[-2], f"the rows of {show(data)} and {show(right)}")
    return (*broadcast(data[:-2], right[:-2]), side, right[-1])


@solve.register_backward
def _(grad: Array, data: Array, output: Array, right_shape: tuple[int, ...]) -> list[Array]:
    right_grad = solved(adjoint(data), grad)
    return [sum_to_shape(-right_grad @ adjoint(output), data.shape), sum_to_shape(right_grad, right_shape)]


@builtin("np::det", maps=leading, shape="(..., n, n)->(...)", accepts="anything", dtypes=own_dtype)
def det(data: Array, *, xp: Namespace) -> Array:
    """The determinant."""
    return xp.linalg.det(data)


def _by_inverse(grad: Array, data: Array, output: Array) -> Array:
    return (grad * output.conj())[..., None, None] * _inverse_adjoint(data)


def _by_cofactors(grad: Array, data: Array, output: Array) -> Array:
    u, s, vh = namespace(data).linalg.svd(data)
    others = product_of_others(s, (s.ndim - 1,))
    return (
        (grad * namespace(data).linalg.det(u @ vh).conj())[..., None, None] * (u * others[..., None, :]) @ vh
    )


@det.register_backward
def _(grad: Array, data: Array, output: Array) -> Array:
    """A singular matrix has no inverse, but it has cofactors."""
    if is_recorded(is_singular := (output == 0).any()):
        return is_singular.branching(_by_cofactors, _by_inverse, grad, data, output)
    return (_by_cofactors if is_singular else _by_inverse)(grad, data, output)


@builtin(
    "np::slogdet",
    maps=leading,
    outputs=["sign", "logabsdet"],
    accepts="anything",
    dtypes=lambda data: [data, real_dtype(data)],
)
def slogdet(data: Array, *, xp: Namespace) -> list[Array]:
    """The determinant's sign, and the logarithm of its absolute value."""
    return list(xp.linalg.slogdet(data))


@slogdet.register_shape
def _(data: Shape) -> list[Shape]:
    side_of(data)
    return [data[:-2], data[:-2]]


@slogdet.register_backward
def _(grads: Sequence[Array], data: Array, sign: Array) -> Array:
    factor = grads[1] + 1j * (sign.conj() * grads[0]).imag if data.dtype.kind == "c" else grads[1]
    return factor[..., None, None] * _inverse_adjoint(data)


@builtin("np::pinv", accepts="anything", indices=["rcond"], dtypes=own_dtype)
def pinv(data: Array, rcond: Array, *, xp: Namespace) -> Array:
    """The pseudo-inverse. Singular values up to `rcond` times the largest count as 0."""
    return xp.linalg.pinv(data, rcond)


@pinv.register_shape
def _(data: Shape) -> Shape:
    require_rank(data, "data", at_least=2)
    return (*data[:-2], data[-1], data[-2])


pinv.register_map(lambda batch: batch.apply(batch.whole()[0], batch.padded(1, batch.rank() - 2)))


@pinv.gradient("data")
def _pinv_gradient(grad: Array, data: Array, output: Array) -> Array:
    """Among matrices of the same rank. No product here has the longer side twice."""
    if data.shape[-2] < data.shape[-1]:
        return adjoint(_tall_pinv_gradient(adjoint(grad), adjoint(data), adjoint(output)))
    return _tall_pinv_gradient(grad, data, output)


def _tall_pinv_gradient(grad: Array, data: Array, inverse: Array) -> Array:
    turned = adjoint(inverse)
    left, right = adjoint(grad) @ (inverse @ turned), turned @ (inverse @ adjoint(grad))
    return left - data @ (inverse @ left) + right - right @ (inverse @ data) - turned @ (grad @ turned)


@builtin("np::lstsq", accepts="anything", indices=["rcond"], dtypes=own_dtype)
def lstsq(data: Array, right: Array, rcond: Array, *, xp: Namespace) -> Array:
    """`np::pinv` of one matrix, times `right`."""
    if xp is np and 0 < rcond < 1:  # LAPACK would replace any other
        return np.linalg.lstsq(data, right, float(rcond))[0]
    return xp.linalg.pinv(data, rcond) @ right


@lstsq.register_shape
def _(data: Shape, right: Shape, rcond: Shape) -> Shape:
    for name, shape, rank in ("data", data, 2), ("right", right, 2), ("rcond", rcond, 0):
        require_rank(shape, name, rank)
    same(data[0], right[0], f"the rows of {show(data)} and {show(right)}")
    return data[1], right[1]


@lstsq.register_backward
def _(grad: Array, data: Array, right: Array, rcond: Array) -> list[Array]:
    inverse = applied(pinv, data, rcond)
    return [_pinv_gradient(grad @ adjoint(right), data, inverse), adjoint(inverse) @ grad]


@lstsq.register_map
def _(batch: Batch) -> Array:
    data, right, rcond = batch.inputs
    return np.linalg.pinv(batch.whole()[0] if batch.is_mapped[2] else data, rcond) @ right
