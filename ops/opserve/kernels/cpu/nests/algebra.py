"""Large products, solves and factorizations inside a loop, as calls of SciPy's BLAS and LAPACK.

Those read a matrix column by column, so what they are given is the transpose of ours.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import DType
from opserve.base.errors import TooLarge
from opserve.expr.sizes import usual
from opserve.kernels.cpu.nests.arrays import Array, Stored, on_stack, swapped
from opserve.kernels.cpu.nests.elements import scalar
from opserve.kernels.cpu.nests.numbers import INT64, Number, constant, function_of, where
from opserve.kernels.cpu.nests.reductions import reduced
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import VOID, Int, at_least, building
from opserve.program.form import Step

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_INT32 = np.dtype("int32")
_WORTH_BLAS = 24**3  # multiplications


def _boxed(number: Any) -> Stored:
    (room := on_stack((), number.dtype, 1)).put((), number)
    return room


def _call(scope: Scope, name: str, dtype: DType, *arguments: Any) -> Number:
    """Fortran takes everything by its address. Gives LAPACK's `info`, for which a place is added."""
    info = _boxed(constant(0, _INT32))

    def boxed(x: Any) -> Stored:
        if isinstance(x, int | Int):
            scope.frame.check(x < 2**31, "a matrix is too large", TooLarge)
            return _boxed(Number(Int.of(x).ir, INT64).to(_INT32))
        if isinstance(x, str):
            return _boxed(constant(ord(x), np.dtype("uint8")))
        return x if isinstance(x, Stored) else _boxed(constant(x, dtype))

    addresses = [boxed(x).address for x in (*arguments, *[info] * (name != "gemm"))]
    kind, builder = ir.FunctionType(VOID, [x.type for x in addresses]), building.get()
    address = scope.frame.routine(_PREFIXES[dtype.char] + name)
    builder.call(builder.inttoptr(address.ir, kind.as_pointer()), addresses)
    return info.at(())  # type: ignore[no-any-return]


def _pitch(matrix: Array) -> Int:
    return at_least(Int.of(matrix.shape[1]), 1)  # type: ignore[no-any-return]


def as_dtype(matrix: Array, dtype: DType) -> Array:
    if matrix.dtype == dtype:
        return matrix
    return Array(matrix.shape, dtype, lambda index: matrix.at(index).to(dtype), matrix.reads)


def product(scope: Scope, step: Step, lhs: Array, rhs: Array) -> Array:
    dtype, (rows, depth), columns = step.specs[0].dtype, lhs.shape, rhs.shape[1]
    scope.require_shape([depth], rhs.shape[:1])
    lhs, rhs = (scope.dense(as_dtype(x, dtype)) for x in (lhs, rhs))
    room = scope.room((rows, columns), dtype)
    operands = rhs, _pitch(rhs), lhs, _pitch(lhs)
    _call(scope, "gemm", dtype, "N", "N", columns, rows, depth, 1.0, *operands, 0.0, room, _pitch(room))
    scope.frame.spend(rows * columns * depth // 16)
    return room


def _factored(scope: Scope, step: Step, data: Array) -> tuple[Stored, Stored, Number]:
    side = data.shape[0]
    scope.require_shape([side], data.shape[1:])
    factors, pivots = scope.copied(swapped(data)), scope.room((side,), _INT32)
    scope.frame.spend(side * side * side // 16)
    return factors, pivots, _call(scope, "getrf", data.dtype, side, side, factors, _pitch(factors), pivots)


def solve(scope: Scope, step: Step, data: Array, right: Array) -> Array:
    dtype, (side, count) = step.specs[0].dtype, right.shape
    scope.require_shape([side], data.shape[:1])
    factors, pivots, info = _factored(scope, step, as_dtype(data, dtype))
    scope.frame.check(info.equals(0).as_condition(), "a matrix is singular")
    result, pitch = scope.copied(swapped(as_dtype(right, dtype))), _pitch(factors)
    _call(scope, "getrs", dtype, "N", side, count, factors, pitch, pivots, result, pitch)
    return swapped(result)


def substitute(scope: Scope, step: Step, data: Array, right: Array) -> Array:
    dtype, (side, count) = step.specs[0].dtype, right.shape
    scope.require_shape([side, side], data.shape)
    matrix, result = scope.dense(as_dtype(data, dtype)), scope.copied(swapped(as_dtype(right, dtype)))
    layout, pitch = ("U" if step.call.kwargs["lower"] else "L", "T", "N"), _pitch(matrix)
    info = _call(scope, "trtrs", dtype, *layout, side, count, matrix, pitch, result, pitch)
    scope.frame.check(info.equals(0).as_condition(), "a matrix is singular")
    scope.frame.spend(side * side * count // 16)
    return swapped(result)


def determinant(scope: Scope, step: Step, data: Array) -> Any:
    """Each exchange of rows turns its sign."""
    (factors, pivots, _), dtype = _factored(scope, step, data), data.dtype

    def joined(name: str, combine: Callable[..., Any], start: int) -> Array:
        def term(index: Any) -> Any:
            pivot = factors.at([*index, *index])
            stays = pivots.at(index).to(INT64).equals(Number((Int.of(index[0]) + 1).ir, INT64))
            return function_of(name, dtype)(abs(pivot) if name == "log" else where(stays, pivot, -pivot))  # type: ignore[misc]

        return scalar(reduced(scope, Array(pivots.shape, dtype, term), [0], combine, start, dtype).at(()))

    if step.op == "np::det":
        return joined("positive", operator.mul, 1)
    return [joined("sign", operator.mul, 1), joined("log", operator.add, 0)]


def cholesky(scope: Scope, step: Step, data: Array) -> Array:
    side, factor = data.shape[0], scope.copied(swapped(data))
    scope.require_shape([side], data.shape[1:])
    info = _call(scope, "potrf", data.dtype, "L", side, factor, _pitch(factor))
    scope.frame.check(info.equals(0).as_condition(), "a matrix isn't positive definite")
    scope.frame.spend(side * side * side // 16)

    def at(index: Any) -> Any:
        row, column = (Number(Int.of(x).ir, INT64) for x in index)
        return where(column <= row, factor.at(index[::-1]), 0)

    return Array(data.shape, data.dtype, at, dict.fromkeys(factor.reads))


_RULES: dict[str, Callable[..., Any]] = {
    "np::matmul": product,
    "np::solve": solve,
    "np::solve_triangular": substitute,
    "np::cholesky": cholesky,
    **dict.fromkeys(("np::det", "np::slogdet"), determinant),
}


def library_rule(step: Step) -> Callable[..., Any] | None:
    rule = _RULES.get(step.op)
    if not rule or any(len(x.shape) != 2 or x.spec.dtype.char not in _PREFIXES for x in step.reads):
        return None
    if rule is product:
        lhs, rhs = step.reads
        sizes = [*usual(lhs.shape), usual(rhs.shape[1])] if lhs.is_given and rhs.is_given else [0]
        return rule if min(sizes) > 4 and math.prod(sizes) > _WORTH_BLAS else None
    return None if rule is determinant and step.specs[0].dtype.kind == "c" else rule
