"""What a user's code decides about a size that is only a name. It becomes a condition, or is refused."""

import numbers
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.expr.algebra import apply as expression
from opserve.expr.integer import terms
from opserve.expr.nodes import PrimExpr, Undecidable, Var, on_hashed, on_unequal, variables
from opserve.expr.sizes import is_given
from opserve.operators.shapes import Dim
from opserve.operators.solver import current, has_holes, lower_bound
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import NEVER_FOLLOWED, OWN, owner_of_file
from opserve.tracing.stand_in import StandIn, apply, as_stand_in
from opserve.tracing.trace import Trace

# Each size, with a number that it was taken to differ from.
Decisions = list[tuple[PrimExpr, int]]

_decisions: ContextVar[Decisions | None] = ContextVar("decisions", default=None)


def is_exactly(size: Dim, number: int) -> bool:
    """For a function that treats one size apart. A name is taken to be another, which becomes a condition."""
    decisions = _decisions.get()
    if is_given(size) or decisions is None or lower_bound(size) > number:
        return size == number
    condition = size > number if lower_bound(size) == number else expression("!=", size, number)
    if has_holes(size) or not current.get().assume(condition):  # type: ignore[arg-type]
        raise Undecidable(f"whether {size} == {number} isn't known before it runs")
    decisions.append((size, number))  # type: ignore[arg-type]
    return False


def _is_users_question() -> bool:
    """Whether the user's line has asked a listener's question, directly or through a library."""
    frame: Any = sys._getframe(3)  # noqa: SLF001  (the caller of `__eq__` or `__hash__`)
    while frame and (owner := owner_of_file(frame.f_code.co_filename)) != OWN:
        if owner not in NEVER_FOLLOWED:
            return True
        frame = frame.f_back
    return False


def _is_product(size: PrimExpr) -> bool:
    return len(terms(size)) == 1 and all(isinstance(factor, Var) for factor in next(iter(terms(size))))


def _require_unequal(size: PrimExpr, other: Any) -> None:
    """The user's code may be told "no" only if their values differ."""
    if isinstance(other, np.ndarray):
        raise Undecidable(f"{size} is compared with an array")
    if not isinstance(other, PrimExpr | numbers.Real):
        return
    gap: Any = size - other
    is_whole = "int" in gap.dtype
    if not variables(gap) or (is_whole and max(lower_bound(gap), lower_bound(-gap)) > 0):
        return
    if not (is_whole and other == 0 and _is_product(size)):
        raise Undecidable(f"whether {size} == {other} isn't known before it runs")
    is_exactly(size, 0)  # a guard against empty input


def _refuse_key(size: PrimExpr) -> None:
    if variables(size) and _is_users_question():
        raise Undecidable(f"{size} isn't known before it runs, so it is no key, member of a set or text")


@contextmanager
def noting_decisions() -> Iterator[Decisions]:
    def listen(size: PrimExpr, other: Any) -> None:
        if _is_users_question():
            _require_unequal(size, other)

    decisions: Decisions = []
    tokens = on_unequal.set(listen), on_hashed.set(_refuse_key), _decisions.set(decisions)
    try:
        yield decisions
    finally:
        for token in tokens:
            token.var.reset(token)  # type: ignore[arg-type]


def enforcing(expansion: Expansion, decisions: Decisions) -> Expansion:
    """With results that fail at the sizes which it wasn't traced for, since a file is never traced again."""
    if not decisions or expansion.program is None:
        return expansion
    with Trace.extending(expansion.steps) as trace:
        results = [*map(StandIn, expansion.program.outputs)]
        for size, number in dict.fromkeys(decisions):
            holds, problem = as_stand_in(size) != number, f"{size} must not be {number}"
            results = [apply("np::checked", x, holds, problem=problem) for x in results]
        program = replace(expansion.program, steps=trace.steps, outputs=[x.symbol for x in results])
    return replace(expansion, program=program)
