"""What is sure of a variable that has come by one of several paths."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import DType
from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import Hole
from opserve.operators.solver import has_holes
from opserve.program.form import Symbol
from opserve.tracing.python.numbers import example
from opserve.tracing.python.placeholders import Unsure
from opserve.tracing.stand_in import StandIn, as_stand_in, is_number, is_stand_in

UNSURE = Unsure("has another type or shape on each path")


class Kind(NamedTuple):
    """What is sure of a value on all paths. None is a size that differs."""

    shape: tuple[Any, ...]
    dtype: DType
    is_scalar: bool
    is_weak: bool

    def stand_in(self, symbol: Symbol | None = None) -> StandIn:
        symbol = symbol or Symbol(None, None)
        symbol.shape = tuple(Hole(fillable=False) if size is None else size for size in self.shape)
        symbol.dtype = self.dtype
        return self.like(symbol)

    def like(self, symbol: Symbol) -> StandIn:
        result = StandIn(symbol)
        result.is_scalar, result.is_weak, result.is_ordered = (
            self.is_scalar,
            self.is_weak,
            len(self.shape) < 2,
        )
        result.is_compact = False  # it may have been a view on one path
        return result


class Fixed(NamedTuple):
    """A value that is no tensor, and is the same on all paths."""

    value: Any


class Several(NamedTuple):
    """A tuple."""

    make: Any
    items: list[Any]


def kind_of(value: Any) -> Any:
    if is_stand_in(value):
        return Kind(value.shape, value.dtype, value.is_scalar, value.is_weak)
    if is_number(value) or isinstance(value, np.number | np.bool_):
        is_boolean = isinstance(value, PrimExpr) and value.dtype == "bool"
        return Kind((), np.result_type(is_boolean or example(value)), True, is_number(value))
    if isinstance(value, tuple):
        return Several(getattr(type(value), "_make", tuple), [*map(kind_of, value)])
    return Fixed(value)


def _joined_size(first: Any, second: Any) -> Any:
    """A body learns a hole only from an input that has just that as a size."""
    is_derived = not isinstance(first, Hole | None) and has_holes(first)
    return first if str(first) == str(second) and not is_derived else None


def joined(first: Any, second: Any) -> Any:
    """The kind of what may be either."""
    if type(first) is type(second) is Kind and first.is_scalar == second.is_scalar:
        strong = {x.dtype for x in (first, second) if not x.is_weak}
        dtype = np.result_type(*(x.dtype.type(1).item() if x.is_weak else x.dtype for x in (first, second)))
        is_alike = (first.dtype == bool) == (second.dtype == bool) and len(first.shape) == len(second.shape)
        if is_alike and strong <= {dtype}:
            shape = tuple(map(_joined_size, first.shape, second.shape))
            return Kind(shape, dtype, first.is_scalar, not strong)
    if type(first) is type(second) is Several and (first.make, len(first.items)) == (
        second.make,
        len(second.items),
    ):
        return Several(first.make, [*map(joined, first.items, second.items)])
    if type(first) is type(second) is Fixed:
        a, b = first.value, second.value
        if a is b or (type(a) is type(b) is str and a == b):
            return first
    return Fixed(UNSURE)


def are_same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is Several:
        return len(first.items) == len(second.items) and all(map(are_same, first.items, second.items))
    if type(first) is type(second) is Fixed:
        return first.value is second.value
    return type(first) is type(second) and str(first) == str(second)


def tensors_in(kind: Any, value: Any) -> list[tuple[Kind, Any]]:
    if type(kind) is Several:
        items = value if isinstance(value, tuple) else [value] * len(kind.items)
        return [x for pair in zip(kind.items, items, strict=True) for x in tensors_in(*pair)]
    return [(kind, value)] if type(kind) is Kind else []


def symbol_as(kind: Kind, value: Any) -> Symbol:
    """Zeros stand for a result that hasn't been returned yet."""
    if value is None:
        value = np.zeros([size if isinstance(size, int) else 0 for size in kind.shape], kind.dtype)
    return as_stand_in(value).astype(kind.dtype, copy=False).symbol  # type: ignore[no-any-return]


def rebuilt(kind: Any, tensors: Iterator[Any]) -> Any:
    if type(kind) is Several:
        return kind.make([rebuilt(item, tensors) for item in kind.items])
    return next(tensors) if type(kind) is Kind else kind.value


def arrays_in(values: Iterable[Any]) -> list[StandIn]:
    found = (
        arrays_in(x) if isinstance(x, tuple) else [x] * (is_stand_in(x) and not x.is_scalar) for x in values
    )
    return [x for arrays in found for x in arrays]
