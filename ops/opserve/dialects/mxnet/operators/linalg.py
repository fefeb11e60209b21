"""Matrix products."""

import math
from typing import Literal, TypeAlias

from opserve.base.arrays import Array, namespace, widened
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.composites.derived import derived, each_other
from opserve.operators.shapes import Shape, merge, normalize_axis, require_rank, same, show

StorageType: TypeAlias = Literal["default", "csr", "row_sparse"] | None

_ALWAYS_DENSE = "The result is dense, whatever `forward_stype` says."


def _matmul(lhs: Array, rhs: Array, transpose_a: bool, transpose_b: bool, axis: int = -2) -> Array:
    """The product of stacks of matrices whose rows lie along `axis`, and whose columns along the last."""
    xp = namespace(lhs)

    def matrices(stack: Array, transpose: bool) -> Array:
        stack = widened(stack) if axis == -2 else xp.moveaxis(widened(stack), axis, -2)
        return stack.swapaxes(-1, -2) if transpose else stack

    result = matrices(lhs, transpose_a) @ matrices(rhs, transpose_b)
    return result if axis == -2 else xp.moveaxis(result, -2, axis)


def _matmul_shape(lhs: Shape, rhs: Shape, transpose_a: bool, transpose_b: bool, axis: int = -2) -> Shape:
    both = f"{show(lhs)} and {show(rhs)}"
    if len(lhs) != len(rhs) or len(lhs) < 2:
        raise ShapeMismatch(f"the operands must have the same number of dimensions, at least 2, got {both}")
    axis = normalize_axis(axis, len(lhs))
    if axis == len(lhs) - 1:
        raise InvalidInput(f"axis must not be the last, {axis}, which holds the columns")
    batch = merge(lhs[:axis] + lhs[axis + 1 : -1], rhs[:axis] + rhs[axis + 1 : -1])
    if batch is None:
        raise ShapeMismatch(f"the operands must have the same batch dimensions, got {both}")
    rows, lhs_inner = (lhs[-1], lhs[axis]) if transpose_a else (lhs[axis], lhs[-1])
    rhs_inner, columns = (rhs[-1], rhs[axis]) if transpose_b else (rhs[axis], rhs[-1])
    same(lhs_inner, rhs_inner, f"the inner dimensions of {both}")
    return (*batch[:axis], rows, *batch[axis:], columns)


def _matrix(operand: Array, sums_first: bool) -> Array:
    """For `dot`: the axis that is summed over, and all the others as one."""
    split = 1 if sums_first else -1
    return operand.reshape(math.prod(operand.shape[:split]), math.prod(operand.shape[split:]))


@derived("dot", reads=each_other("lhs", "rhs"), differs=_ALWAYS_DENSE)
def dot(
    lhs: Array,
    rhs: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: StorageType = None,
    output_shape: Shape,
) -> Array:
    """Sum products over the last axis of `lhs` and the first of `rhs`.

    Transposing an operand takes the axis at its other end; the remaining axes keep their order.
    """
    lhs, rhs = _matrix(lhs, transpose_a), _matrix(rhs, not transpose_b)
    return _matmul(lhs, rhs, transpose_a, transpose_b).reshape(output_shape)


@dot.register_shape
def _(lhs: Shape, rhs: Shape, *, transpose_a: bool, transpose_b: bool) -> Shape:
    require_rank(lhs, "lhs", at_least=1)
    require_rank(rhs, "rhs", at_least=1)
    rows, lhs_inner = (lhs[1:], lhs[0]) if transpose_a else (lhs[:-1], lhs[-1])
    rhs_inner, columns = (rhs[-1], rhs[:-1]) if transpose_b else (rhs[0], rhs[1:])
    same(lhs_inner, rhs_inner, f"the inner dimensions of {show(lhs)} and {show(rhs)}")
    return (*rows, *columns) or (1,)


@derived("batch_dot", reads=each_other("lhs", "rhs"), differs=_ALWAYS_DENSE)
def batch_dot(
    lhs: Array,
    rhs: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: StorageType = None,
) -> Array:
    """Multiply the matrices in the last two axes. The axes before them must match."""
    return _matmul(lhs, rhs, transpose_a, transpose_b)


@batch_dot.register_shape
def _(lhs: Shape, rhs: Shape, *, transpose_a: bool, transpose_b: bool) -> Shape:
    require_rank(lhs, "lhs", at_least=3)
    return _matmul_shape(lhs, rhs, transpose_a, transpose_b)


def _scaled(array: Array, factor: float) -> Array:
    return array if factor == 1 else factor * array


@derived("_linalg_gemm2", aliases=["linalg_gemm2"], reads=each_other("A", "B"))
def gemm2(
    A: Array,
    B: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    axis: int = -2,
) -> Array:
    """`alpha * A @ B`, for stacks of matrices whose rows lie along `axis`."""
    return _scaled(_matmul(A, B, transpose_a, transpose_b, axis), alpha)


@derived("_linalg_gemm", aliases=["linalg_gemm"], reads=each_other("A", "B"))
def gemm(
    A: Array,
    B: Array,
    C: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 1.0,
    axis: int = -2,
) -> Array:
    """`alpha * A @ B + beta * C`, for stacks of matrices whose rows lie along `axis`."""
    output = _scaled(_matmul(A, B, transpose_a, transpose_b, axis), alpha)
    if beta != 0:  # as in BLAS, C isn't read otherwise, so it may hold NaN
        output += _scaled(C, beta)
    return output


@gemm.register_shape
@gemm2.register_shape
def _(A: Shape, B: Shape, *, transpose_a: bool, transpose_b: bool, axis: int) -> dict[str, Shape]:
    return dict.fromkeys(["C", "output"], _matmul_shape(A, B, transpose_a, transpose_b, axis))
