"""What shape inference learns on its way: the values of unknown dimensions, and constraints on names."""

import itertools
import math
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

from opserve.base.errors import ShapeMismatch
from opserve.base.limits import limits
from opserve.expr.algebra import apply, as_expr, substitute
from opserve.expr.integer import from_terms, terms
from opserve.expr.nodes import Apply, IntImm, PrimExpr, Var, variables
from opserve.expr.parser import parse_dimension
from opserve.expr.sizes import is_given

Dim: TypeAlias = int | PrimExpr
Shape: TypeAlias = tuple[Dim, ...]
PartialShape: TypeAlias = tuple[Dim | None, ...]  # as callers see it, with None for an unknown dimension

_serial = itertools.count()


class Hole(Var):
    """An unknown dimension. Rules compute with it as with a name, so that none has to handle None.

    A hole is filled by whatever it must equal, unless it depends on the data.
    """

    def __init__(self, fillable: bool = True) -> None:
        super().__init__(f"?{next(_serial)}")
        self.fillable = fillable

    def __reduce__(self) -> tuple[Any, ...]:
        return Hole, (self.fillable,)


def has_holes(dim: Dim) -> bool:
    return not isinstance(dim, int) and any(isinstance(name, Hole) for name in variables(dim))


def plain(dim: Dim) -> Dim:
    """An `int` wherever the dimension is one."""
    return dim.value if isinstance(dim, IntImm) else dim


def lower_bound(dim: Dim) -> float:
    """A number that `dim` is never below, given that no name is negative."""
    if isinstance(dim, int):
        return dim
    return _bounds(dim)[0]


def _bounds(dim: PrimExpr) -> tuple[float, float]:
    lowest = highest = 0.0
    for product, coefficient in terms(as_expr(dim)).items():
        low = high = float(coefficient)
        for factor in map(_factor_bounds, product):
            corners = [a and b and a * b for a in (low, high) for b in factor]  # 0 * inf is 0 here
            low, high = min(corners), max(corners)
        lowest, highest = lowest + low, highest + high
    return lowest, highest


def _factor_bounds(factor: PrimExpr) -> tuple[float, float]:
    if not isinstance(factor, Apply):
        return 0, math.inf
    left, right = map(_bounds, factor.operands)
    if factor.function in ("min", "max"):
        low, high = map(min if factor.function == "min" else max, left, right)
        return low, high
    if factor.function == "%" and right[0] >= 0:
        return 0, right[1] - 1
    return 0 if left[0] >= 0 and right[0] >= 0 else -math.inf, math.inf


def _isolate(excess: PrimExpr) -> tuple[PrimExpr, int]:
    """Restate `excess >= 0` as `subject >= minimum`, with divisions undone: H >= 5, not (H + 1) // 2 >= 3."""
    polynomial = dict(terms(excess))
    minimum = -polynomial.pop((), 0)
    common = math.gcd(*polynomial.values()) or 1
    subject = from_terms({product: coefficient // common for product, coefficient in polynomial.items()})
    minimum = -(-minimum // common)
    match subject:
        case Apply(function="//", operands=(dividend, IntImm(value=divisor))):
            return _isolate(dividend - minimum * divisor)
        case Apply(
            function="neg", operands=(Apply(function="//", operands=(dividend, IntImm(value=divisor))),)
        ):
            return _isolate((1 - minimum) * divisor - 1 - dividend)
    return subject, minimum


def _is_negated(subject: PrimExpr) -> bool:
    return all(coefficient < 0 for coefficient in terms(subject).values())


def _spelled(constraint: Any) -> str:
    """A product of sizes, as after a flattening, is written as one: (H - 3) * (W - 3) == 16."""
    left, right = constraint.operands
    polynomial = terms(left)
    top = max(polynomial, key=len, default=())
    if (
        constraint.function != "=="
        or len(top) < 2
        or not isinstance(right, IntImm)
        or right.value % polynomial[top]
    ):
        return str(constraint)
    scale = polynomial[top]
    factors = [x + polynomial.get((*top[:at], *top[at + 1 :]), 0) // scale for at, x in enumerate(top)]
    if terms(as_expr(scale * math.prod(factors))) != polynomial:
        return str(constraint)
    return (
        " * ".join(str(x) if isinstance(x, Var) else f"({x})" for x in factors)
        + f" == {right.value // scale}"
    )


class Solver:
    """Inside `with Solver():`, the helpers of `shapes` report here.

    Two names that are broadcast together are taken to be equal, unless it, or one around it, `is_cautious`.
    """

    def __init__(self, is_cautious: bool = False) -> None:
        outer = current.get(None)
        self.is_cautious: bool = is_cautious or (outer is not None and outer.is_cautious)
        self.filled: dict[str, Dim] = {}
        self._equalities: dict[PrimExpr, None] = {}
        self._minima: dict[PrimExpr, int] = {}
        self._pinned: dict[str, int] = {}  # names that a constraint sets to a number

    def __enter__(self) -> Self:
        self._token = current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        current.reset(self._token)

    @property
    def constraints(self) -> list[str]:
        bounds = [
            -part <= -least if _is_negated(part) else part >= least for part, least in self._minima.items()
        ]
        pins = [f"{name} == {value}" for name, value in self._pinned.items()]
        open_ones = (
            c for c in [*self._equalities, *bounds] if not isinstance(substitute(c, self._pinned), IntImm)
        )
        return [*pins, *map(_spelled, open_ones)]

    def resolve(self, dim: Dim) -> Dim:
        while not isinstance(dim, int) and any(name.name in self.filled for name in variables(dim)):
            dim = plain(substitute(dim, self.filled))
        return plain(dim)

    def least(self, dim: Dim) -> float:
        """`lower_bound`, given also the least values that the constraints allow for names."""
        raised = {x.name: x + low for x, low in self._minima.items() if isinstance(x, Var)}
        bound = lower_bound(dim)
        return bound if isinstance(dim, int) else max(bound, lower_bound(substitute(dim, raised)))

    def take(self, shape: Sequence[Any] | None, fillable: bool = True) -> Shape | None:
        """A shape from outside, whose dimensions may be text or None."""
        if shape is None:
            return None
        limits.check_rank(len(shape))
        dims = tuple(dim if type(dim) is int else self._take_dim(dim, fillable) for dim in shape)
        if any(type(dim) is int and dim < 0 for dim in dims):
            raise ShapeMismatch(f"the shape {dims} has a negative dimension")
        return dims

    def _take_dim(self, dim: Any, fillable: bool) -> Dim:
        if dim is None:
            return Hole(fillable)
        if isinstance(dim, str):
            return plain(parse_dimension(dim))
        return self.resolve(dim) if isinstance(dim, PrimExpr) else int(dim.__index__())

    def give(self, shape: Shape | None) -> PartialShape | None:
        """A shape for the outside, with None for what is still unknown."""
        if shape is None:
            return None
        return tuple(None if has_holes(dim) else dim for dim in map(self.resolve, shape))

    def unify(self, left: Dim, right: Dim) -> Dim | None:
        """Note that two dimensions are equal, and give the better known. None if they can't be."""
        left, right = self.resolve(left), self.resolve(right)
        if left == right:
            return left
        for hole, other in (right, left), (left, right):
            if isinstance(hole, Hole) and hole.fillable and hole not in variables(as_expr(other)):
                self.filled[hole.name] = other
                return other
        if isinstance(left, int):
            left, right = right, left
        if not self.assume(apply("==", left, right)):
            return None
        return right if isinstance(right, int) or (has_holes(left) and not has_holes(right)) else left

    def assume(self, condition: PrimExpr) -> bool:
        """Note a comparison as a constraint. False if it can't hold."""
        if is_given(condition):
            return bool(condition)
        if self._contradicts(condition):
            return False
        if not isinstance(condition, Apply) or has_holes(condition):
            return True
        left, right = condition.operands
        if condition.function in ("==", "!="):
            if apply(condition.function, right, left) not in self._equalities:
                self._equalities[condition] = None
            if condition.function == "==" and isinstance(left, Var) and isinstance(right, IntImm):
                self._pinned[left.name] = right.value
                earlier = [*self._equalities, *(part >= least for part, least in self._minima.items())]
                return not any(map(self._contradicts, earlier))
            return True
        excess = left - right if ">" in condition.function else right - left
        subject, minimum = _isolate(excess if "=" in condition.function else excess - 1)
        if minimum > max(lower_bound(subject), self._minima.get(subject, -math.inf)):
            self._minima[subject] = minimum
        return True

    def _contradicts(self, condition: PrimExpr) -> bool:
        return (substitute(condition, self._pinned) if self._pinned else condition) == 0


current: ContextVar[Solver] = ContextVar("solver")
