"""The expression tree. Nodes are immutable, and equal when they have the same structure."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, cached_property
from typing import Any, TypeAlias, TypeVar

from opserve.base.errors import InvalidInput, TooLarge

MAX_DEPTH = 150
MAX_SIZE = 20_000
INT, FLOAT, BOOL = "int64", "float64", "bool"

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
_PRECEDENCE = dict.fromkeys(COMPARISONS, 0) | {"+": 1, "-": 1, "*": 2, "/": 2, "//": 2, "%": 2, "**": 4}
_NEGATION, _ATOM = 3, 5

Operand: TypeAlias = "Expr | int | float"
T = TypeVar("T")


class Undecidable(InvalidInput):
    """Code needed a number, or a yes or no, from an expression that has names in it."""


# `==` compares structure. A user's code means the values by it, so while that runs, this hears of each "no".
on_unequal: ContextVar[Callable[[PrimExpr, object], None] | None] = ContextVar("on_unequal", default=None)
# The same for each hash, by which a set or a dict says "no" without comparing; and for text.
on_hashed: ContextVar[Callable[[PrimExpr], None] | None] = ContextVar("on_hashed", default=None)
current_sizes: ContextVar[Any] = ContextVar("sizes", default=None)  # of the call that is being planned


@cache
def _apply() -> Callable[..., PrimExpr]:
    from opserve.expr.algebra import apply  # algebra builds the nodes of this module

    return apply


def _operator(symbol: str, reflected: bool = False) -> Callable[[Expr, Operand], PrimExpr]:
    def method(self: Expr, other: Operand) -> PrimExpr:
        if type(other) is not int and not isinstance(other, Expr | numbers.Real):
            return NotImplemented  # type: ignore[no-any-return]
        result = _apply()(symbol, other, self) if reflected else _apply()(symbol, self, other)
        is_decided = symbol in COMPARISONS and (sizes := current_sizes.get()) and sizes.covers(result)
        return bool(result) if is_decided else result  # type: ignore[return-value]

    return method


class Expr:
    """The base of all expressions. Python's arithmetic and ordering operators build larger ones."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the reflected operator

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __pow__, __rpow__ = _operator("**"), _operator("**", reflected=True)
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")

    def __neg__(self) -> PrimExpr:
        return -1 * self

    def __bool__(self) -> bool:
        if (sizes := current_sizes.get()) and sizes.covers(self):
            return sizes.holds(self)  # type: ignore[no-any-return]
        raise Undecidable(f"whether {self} holds depends on its names")

    def __index__(self) -> int:
        if (sizes := current_sizes.get()) and sizes.covers(self):
            sizes.refuse(self)
        raise Undecidable(f"{self} is not a fixed integer")


class PrimExpr(Expr):
    """An expression with a dtype."""

    dtype: str
    _key: Any
    _hash: int
    _depth = _size = 1
    _precedence = _ATOM
    _variables: frozenset[Var] = frozenset()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, PrimExpr):
            is_equal = self is other or (self._hash == other._hash and self._key == other._key)
        else:
            is_equal = isinstance(self, IntImm | FloatImm) and self.value == other
        if is_equal:
            return True
        if (
            (sizes := current_sizes.get())
            and self._hash != getattr(other, "_hash", None)
            and sizes.covers(self)
        ):
            return sizes.are_equal(self, other)  # type: ignore[no-any-return]
        if listener := on_unequal.get():
            listener(self, other)
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """A hash is good for one process only."""
        fields = vars(self)
        return type(self), tuple(
            fields[x] for x in ("value", "name", "function", "operands", "dtype") if x in fields
        )

    def __hash__(self) -> int:
        if listener := on_hashed.get():
            listener(self)
        return self._hash


class IntImm(PrimExpr):
    """An integer literal. It equals, and can stand in for, the `int` of its value."""

    def __init__(self, value: int, dtype: str = INT) -> None:
        if abs(value) >= 2**63:
            raise TooLarge("an integer in an expression needs more than 64 bits")
        self.value, self.dtype = int(value), dtype
        self._key, self._hash = (INT, self.value), hash(self.value)
        self._precedence = _NEGATION if value < 0 else _ATOM

    def __repr__(self) -> str:
        return str(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return self.value


class FloatImm(PrimExpr):
    """A floating-point literal."""

    def __init__(self, value: float, dtype: str = FLOAT) -> None:
        self.value, self.dtype = float(value), dtype
        self._key, self._hash = (FLOAT, self.value.hex()), hash(self.value)
        self._precedence = _NEGATION if math.copysign(1, value) < 0 else _ATOM

    def __repr__(self) -> str:
        # Written so that they parse back: `inf` and `nan` would read as names.
        return repr(self.value).replace("inf", "1e999").replace("nan", "(0.0 / 0.0)")

    def __float__(self) -> float:
        return self.value


class Var(PrimExpr):
    """A name that stands for a number: by default an integer, as a dimension is."""

    def __init__(self, name: str, dtype: str = INT) -> None:
        self.name, self.dtype = name, dtype
        self._key = (name, dtype)
        self._hash = hash(self._key)
        self._variables = frozenset([self])

    def __repr__(self) -> str:
        if listener := on_hashed.get():
            listener(self)
        return self.name


class Apply(PrimExpr):
    """An operator or function with its operands. `algebra.apply` makes these, simplified."""

    def __init__(self, function: str, operands: tuple[PrimExpr, ...], dtype: str) -> None:
        self.function, self.operands, self.dtype = function, operands, dtype
        self._key = (function, operands)
        self._hash = hash(self._key)
        self._depth = 1 + max(operand._depth for operand in operands)
        self._size = 1 + sum(operand._size for operand in operands)
        if self._depth > MAX_DEPTH or self._size > MAX_SIZE:
            raise TooLarge(f"an expression grew past {MAX_DEPTH} levels or {MAX_SIZE:,} parts")
        self._variables = frozenset().union(*(operand._variables for operand in operands))
        self._precedence = _NEGATION if function == "neg" else _PRECEDENCE.get(function, _ATOM)

    def __repr__(self) -> str:
        if listener := on_hashed.get():
            listener(self)
        return self._text

    @cached_property
    def _text(self) -> str:
        rank = self._precedence
        if rank == _ATOM:
            return f"{self.function}({', '.join(map(str, self.operands))})"
        if rank == _NEGATION:
            return f"-{_bracketed(self.operands[0], rank + 1)}"
        left, right = self.operands
        # `(a // b) * c` needs no brackets, but reads better with them.
        mixed = isinstance(left, Apply) and left.function in ("//", "%")
        groups_left = self.function not in ("**", *COMPARISONS) and not (mixed and rank == left._precedence)
        return f"{_bracketed(left, rank + (not groups_left))} {self.function} {_bracketed(right, rank + 1)}"


def _bracketed(operand: PrimExpr, precedence: int) -> str:
    return str(operand) if operand._precedence >= precedence else f"({operand})"


def variables(expr: PrimExpr) -> frozenset[Var]:
    return expr._variables


def size(expr: PrimExpr) -> int:
    """How many parts the expression has when written out."""
    return expr._size


def depth(expr: PrimExpr) -> int:
    return expr._depth


def fold(
    expr: PrimExpr,
    leaf: Callable[[PrimExpr], T],
    combine: Callable[..., T],
    known: dict[PrimExpr, T] | None = None,
) -> T:
    """Reduce a tree from its leaves up, by `combine(function, *results)`. Equal parts are done once."""
    done = {} if known is None else known

    def visit(part: PrimExpr) -> T:
        if part not in done:
            if isinstance(part, Apply):
                done[part] = combine(part.function, *map(visit, part.operands))
            else:
                done[part] = leaf(part)
        return done[part]

    return visit(expr)


def parts(expr: PrimExpr) -> list[PrimExpr]:
    """Each of its distinct parts, from the leaves up."""
    found: dict[PrimExpr, None] = {}
    fold(expr, lambda leaf: None, lambda *_: None, found)
    return [*found]


def spliced(formula: PrimExpr, parts: Mapping[str, PrimExpr]) -> PrimExpr:
    """A floating-point formula with names replaced. Nothing is simplified, not even `x + 0`."""
    return fold(
        formula,
        lambda leaf: parts.get(leaf.name, leaf) if isinstance(leaf, Var) else leaf,
        lambda function, *operands: Apply(function, operands, FLOAT),
    )
