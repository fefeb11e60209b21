"""The product of matrices, and that of polynomials."""

from typing import Any, Literal

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, sum_to_shape, unguarded, widened
from opserve.operators.batch import Batch, broadcasting
from opserve.operators.builtin import builtin
from opserve.operators.call import applied
from opserve.operators.shapes import Shape, broadcast, maximum, minimum, require, require_rank, same, show

_TERMS_AT_ONCE = 1 << 22


def _promoted(lhs: DType | None, rhs: DType | None) -> Any:
    return None if lhs is None or rhs is None else np.result_type(lhs, rhs)


@builtin("np::matmul", accepts="anything", mixed=["lhs", "rhs"], dtypes=_promoted)
def matmul(lhs: Array, rhs: Array) -> Array:
    """`lhs @ rhs`. Leading axes broadcast, and either side may be a vector."""
    dtype = np.result_type(lhs.dtype, rhs.dtype)
    return widened(lhs.astype(dtype, copy=False)) @ widened(rhs.astype(dtype, copy=False))


@matmul.register_shape
def _(lhs: Shape, rhs: Shape) -> list[Shape]:
    require_rank(lhs, "lhs", at_least=1)
    require_rank(rhs, "rhs", at_least=1)
    same(lhs[-1], rhs[-min(len(rhs), 2)], f"the inner sizes of {show(lhs)} @ {show(rhs)}")
    return [(*broadcast(lhs[:-2], rhs[:-2]), *lhs[-2:-1], *(rhs[-1:] if len(rhs) > 1 else ()))]


@matmul.register_map
def _(batch: Batch) -> Array:
    """Where one side is the same matrix for all rows, they are all one product."""
    lhs, rhs = batch.inputs
    if not batch.is_mapped[1] and rhs.ndim <= 2:
        return lhs @ rhs
    if not batch.is_mapped[0] and lhs.ndim <= 2 and batch.rank(1) == 1:
        return rhs @ lhs.T
    matrices = [
        lhs[..., None, :] if batch.rank(0) == 1 else lhs,
        rhs[..., None] if batch.rank(1) == 1 else rhs,
    ]
    return batch.like_outputs(broadcasting(batch._replace(inputs=matrices)))


def _as_matrices(grad: Array, lhs_rank: int, rhs_rank: int) -> Array:
    """The gradient with the axes that a vector's product has dropped."""
    grad = grad[..., None] if rhs_rank == 1 else grad
    return widened(grad[..., None, :] if lhs_rank == 1 else grad)


def adjoint(matrices: Array) -> Array:
    return widened(matrices.conj() if matrices.dtype.kind == "c" else matrices).swapaxes(-1, -2)


@matmul.gradient("lhs")
def _(grad: Array, rhs: Array, lhs_shape: tuple[int, ...]) -> Array:
    right = rhs[:, None] if rhs.ndim == 1 else rhs
    return sum_to_shape(_as_matrices(grad, len(lhs_shape), rhs.ndim) @ adjoint(right), lhs_shape)


@matmul.gradient("rhs")
def _(grad: Array, lhs: Array, rhs_shape: tuple[int, ...]) -> Array:
    left, grad = lhs[None] if lhs.ndim == 1 else lhs, _as_matrices(grad, lhs.ndim, len(rhs_shape))
    if len(rhs_shape) <= 2 < left.ndim and left.size and grad.size:  # one product, in place of a sum of many
        left, grad = left.reshape(-1, left.shape[-1]), grad.reshape(-1, grad.shape[-1])
    matrix_shape = (*rhs_shape, 1) if len(rhs_shape) == 1 else rhs_shape
    return sum_to_shape(adjoint(left) @ grad, matrix_shape).reshape(rhs_shape)


def _convolved(lhs: Array, rhs: Array, mode: str, xp: Namespace) -> Array:
    """CuPy's own takes floats through an FFT, which spreads a NaN and loses small values."""
    if xp is np or lhs.dtype.kind not in "fc":
        return xp.convolve(unguarded(lhs), unguarded(rhs), mode)
    signal, taps = (lhs, rhs) if lhs.size >= rhs.size else (rhs, lhs)
    margin = taps.size - 1 if mode == "full" else 0
    count, parts = signal.size - taps.size + 1 + 2 * margin, []
    step = max(1, _TERMS_AT_ONCE // taps.size)
    for start in range(0, count, step):
        places = xp.arange(start, min(start + step, count))[:, None] + (taps.size - 1 - margin)
        places = places - xp.arange(taps.size)
        inside = places.clip(0, signal.size - 1)
        # Padding with zeros would multiply them by any infinite tap.
        parts.append(xp.where(places == inside, signal[inside] * taps, 0).sum(axis=1))
    return xp.concatenate(parts)


@builtin("np::convolve", accepts="anything")
def convolve(lhs: Array, rhs: Array, *, mode: Literal["full", "valid"] = "full", xp: Namespace) -> Array:
    """The convolution of two vectors: wherever they overlap, or only where one covers the other."""
    return _convolved(widened(lhs), widened(rhs), mode, xp)


@convolve.register_shape
def _(lhs: Shape, rhs: Shape, *, mode: str) -> Shape:
    for name, shape in ("lhs", lhs), ("rhs", rhs):
        require_rank(shape, name, 1)
        require(shape[0] >= 1, f"{name} can't be empty")
    longer, shorter = maximum(lhs[0], rhs[0]), minimum(lhs[0], rhs[0])
    return (lhs[0] + rhs[0] - 1 if mode == "full" else longer - shorter + 1,)


def _correlated(grad: Array, other: Array, size: int, xp: Namespace) -> Array:
    """The gradient of an operand of this size."""
    left_out = (size + other.size - 1 - grad.size) // 2
    return applied(convolve, xp.pad(grad, left_out), other[::-1].conj(), mode="valid")


convolve.gradient("lhs")(lambda grad, rhs, lhs_shape, *, xp: _correlated(grad, rhs, lhs_shape[0], xp))
convolve.gradient("rhs")(lambda grad, lhs, rhs_shape, *, xp: _correlated(grad, lhs, rhs_shape[0], xp))
