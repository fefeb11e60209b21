"""The vocabulary of shape rules. Each helper takes `int` and symbolic dimensions alike."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import cast

from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.expr.algebra import apply
from opserve.expr.nodes import Apply, PrimExpr
from opserve.expr.sizes import is_given
from opserve.operators.solver import Dim, Hole, Shape, Solver, current, has_holes, lower_bound, plain

__all__ = ["Dim", "Hole", "Shape"]


def _solver() -> Solver:
    # Forward code shares helpers with rules. Its dimensions are numbers, which leave nothing to record.
    return current.get(None) or Solver()


def show(shape: Sequence[Dim | None]) -> str:
    dims = ["?" if dim is None or has_holes(dim) else str(dim) for dim in shape]
    return f"({', '.join(dims)}{',' if len(dims) == 1 else ''})"


def require(condition: bool | PrimExpr, problem: str) -> None:
    """Fail with `problem` unless the comparison holds. On names, it becomes a constraint.

    Only `<`, `<=`, `>` and `>=` work on names; for equality there is `same`.
    """
    if not (_solver().assume(condition) if isinstance(condition, PrimExpr) else condition):
        raise ShapeMismatch(problem)


def same(left: Dim, right: Dim, what: str) -> Dim:
    """The one value of two dimensions that must agree. `what` names both, for the message."""
    dim = left if left == right else _solver().unify(left, right)
    if dim is None:
        raise ShapeMismatch(f"{what} must be equal, got {left} and {right}")
    return dim


def merge(left: Shape, right: Shape) -> Shape | None:
    """The one value of two shapes that must agree, or None if they can't."""
    if left == right:
        return left
    if len(left) != len(right):
        return None
    dims = tuple(map(_solver().unify, left, right))
    return None if None in dims else cast(Shape, dims)


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. A name is not taken to be 1."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            merged = _broadcast_dims(result[axis], dim)
            if merged is None:
                raise ShapeMismatch(f"shapes {' and '.join(map(show, shapes))} can't be broadcast together")
            result[axis] = merged
    return tuple(result)


def broadcast_if_known(shapes: Sequence[Shape | None]) -> Shape | None:
    known = [shape for shape in shapes if shape is not None]
    return broadcast(*known) if len(known) == len(shapes) else None


def _broadcast_dims(left: Dim, right: Dim) -> Dim | None:
    if type(left) is int and left == 1:  # first, since any other question would become a guard
        return right
    if (type(right) is int and right == 1) or left == right or right == 1:
        return left
    if left == 1:
        return right
    either_may_be_one = _solver().is_cautious and isinstance(left, PrimExpr) and isinstance(right, PrimExpr)
    if has_holes(left) or has_holes(right):  # a hole may yet be 1, so it stays unfilled
        known = (dim for dim in (left, right) if not has_holes(dim) and not either_may_be_one)
        return next(known, Hole(fillable=False))
    if either_may_be_one:
        return _largest(left, right)
    return _solver().unify(left, right)


def _largest(*dims: Dim) -> Dim:
    """The maximum, written the same way whatever the order and repetition of the sizes."""
    parts = {part for dim in dims for part in _operands("max", dim)}
    kept = (part for part in parts if parts.isdisjoint(_operands("min", part) - {part}))
    return functools.reduce(maximum, sorted(kept, key=str))


def _operands(function: str, dim: Dim) -> set[Dim]:
    if isinstance(dim, Apply) and dim.function == function:
        return {part for operand in dim.operands for part in _operands(function, operand)}
    return {plain(dim)}


def require_rank(shape: Shape, name: str, *allowed: int, at_least: int | None = None) -> None:
    if len(shape) not in allowed and (at_least is None or len(shape) < at_least):
        wanted = " or ".join(map(str, allowed)) or f"at least {at_least}"
        raise ShapeMismatch(f"{name} must have {wanted} dimension(s), got shape {show(shape)}")


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidInput(f"{name} {axis} is out of range for {rank} dimension(s)")
    return axis % rank


def normalize_axes(axes: Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Each counted from the front. None stands for all."""
    found = tuple(range(rank)) if axes is None else tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(found)) < len(found):
        raise InvalidInput(f"each axis may be named once, got {found[:40]} for {rank} dimension(s)")
    return found


def with_dim(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """The shape with any number of dimensions in place of the one at a normalized axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def product(dims: Iterable[Dim]) -> Dim:
    return plain(math.prod(dims))


def exact_quotient(dividend: Dim, divisor: Dim, what: str) -> Dim:
    """`dividend // divisor`, where nothing may be left over. `what` names the dividend."""
    if divisor == 0 or _solver().unify(dividend % divisor, 0) is None:
        raise ShapeMismatch(f"{what} must be a multiple of {divisor}, got {dividend}")
    return plain(dividend // divisor)


def least(dim: Dim) -> float:
    """A number that the dimension is never below, under the constraints so far."""
    return _solver().least(dim)


def minimum(left: Dim, right: Dim) -> Dim:
    if is_given(left) and is_given(right):  # a guard is cheaper than all that would follow from not knowing
        return plain(right if left >= right else left)
    if lower_bound(left - right) >= 0:
        return plain(right)
    return plain(left if lower_bound(right - left) >= 0 else apply("min", left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    if is_given(left) and is_given(right):
        return plain(left if left >= right else right)
    if lower_bound(left - right) >= 0:
        return plain(left)
    return plain(right if lower_bound(right - left) >= 0 else apply("max", left, right))


def may_be_zero(dim: Dim) -> bool:
    return dim == 0 or not is_given(dim)


def is_negative(index: Dim) -> bool:
    """Whether an index counts from the end. If that depends on names, it becomes a constraint."""
    if lower_bound(index) >= 0 or is_given(index):
        return lower_bound(index) < 0 and bool(index < 0)
    counts_back = lower_bound(-index) >= 0
    require(index < 0 if counts_back else index >= 0, f"the sign of the index {index} isn't known")
    return counts_back


def slice_length(size: Dim, begin: Dim | None, end: Dim | None, step: int | None) -> Dim:
    """`len(range(size)[begin:end:step])`."""
    step = step or 1
    is_unsigned = (x is not None and max(lower_bound(x), lower_bound(-1 - x)) < 0 for x in (begin, end))
    if _solver().is_cautious and any(is_unsigned):  # such as N - 5, which may count from either end
        return Hole(fillable=False)
    from_end = [bound is not None and is_negative(bound) != (step < 0) for bound in (begin, end)]
    if step < 0:  # the same as walking forwards through the mirror image
        begin, end = (None if bound is None else -1 - bound for bound in (begin, end))
    begin = 0 if begin is None else begin
    stop = size if end is None else (size + end if from_end[1] else minimum(size, end))
    span = minimum(stop, stop - size - begin) if from_end[0] else stop - begin
    return plain((maximum(span, 0) + abs(step) - 1) // abs(step))
