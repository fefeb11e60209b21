"""Tracing a user's function, and telling where and why it can't be traced."""

import numbers
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput, OpserveError, PluginFailed, ShapeMismatch, TooLarge
from opserve.expr.integer import terms
from opserve.expr.nodes import PrimExpr, Undecidable, Var, on_unequal, variables
from opserve.operators.shapes import require
from opserve.operators.solver import has_holes, lower_bound
from opserve.program.form import Symbol
from opserve.program.printing import printed
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import NEVER_FOLLOWED, definition_of, owner_of_file, shown, users_line
from opserve.tracing.stand_in import Undeclared
from opserve.tracing.trace import TooLong, Untraceable


def trace_users_code(
    function: Callable[..., Any],
    attempt: Callable[[], Expansion],
    inputs: Sequence[Symbol | None],
    is_first: bool,
) -> Expansion:
    """Raises `Untraceable` unless the fault is the caller's. The first time, two traces are compared."""
    before = global_draws()
    expansion = _attempted(function, attempt, inputs)
    between = global_draws()
    if is_first or before != between:
        first, second = (
            x.program and printed(x.program) for x in (expansion, _attempted(function, attempt, inputs))
        )
        if first != second or before != between != global_draws():
            raise Untraceable(
                f"{definition_of(function)}: two traces of it differ, so it draws from np.random or keeps "
                "state, which would be frozen into constants; draw from a parameter `*, rng: opserve.Random`"
            )
    return expansion


def _require_unequal(size: PrimExpr, other: Any) -> None:
    """Where the user's own line has compared them, it may be told "no" only if their values differ."""
    asker = sys._getframe(2).f_code.co_filename  # noqa: SLF001  (the caller of `__eq__`)
    if owner_of_file(asker) in NEVER_FOLLOWED or not isinstance(other, PrimExpr | numbers.Real):
        return
    gap: Any = size - other
    is_whole = "int" in gap.dtype
    if not variables(gap) or (is_whole and max(lower_bound(gap), lower_bound(-gap)) > 0):
        return
    if is_whole and other == 0 and not has_holes(size) and _is_product(size):
        require(size >= 1, f"{size} must not be 0")  # a guard against empty input
    else:
        raise Undecidable(f"whether {size} == {other} isn't known before it runs")


def _is_product(size: PrimExpr) -> bool:
    return len(terms(size)) == 1 and all(isinstance(factor, Var) for factor in next(iter(terms(size))))


def _attempted(
    function: Callable[..., Any], attempt: Callable[[], Expansion], inputs: Sequence[Any]
) -> Expansion:
    token = on_unequal.set(_require_unequal)
    try:
        return attempt()
    except Exception as error:
        given = [symbol for symbol in inputs if symbol is not None]
        has_names = not all(x.is_static for x in given) and all(None not in x.spec for x in given)
        is_callers = _is_callers_fault(error)
        if has_names and not (
            isinstance(error, Untraceable) or (is_callers and isinstance(error, OpserveError))
        ):
            return Expansion(list(inputs), None)  # with numbers for its sizes, it may do
        told = located(error, function)
        raise (told if is_callers or isinstance(told, TooLong) else Untraceable(str(told))) from error
    finally:
        on_unequal.reset(token)


def _is_callers_fault(error: Exception) -> bool:
    """Whether NumPy itself would fail as well: shapes don't fit, or the function has turned its inputs down."""
    line = users_line(error)
    is_raised = line is not None and (line.line or "").startswith(("raise ", "assert "))
    is_ours = any(isinstance(cause, Untraceable | Undecidable | TooLong) for cause in _causes(error))
    return not is_ours and (is_raised or isinstance(error, ShapeMismatch | TooLarge))


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__ or error.__context__)]


def located(error: BaseException, function: Callable[..., Any]) -> OpserveError:
    """The error as the caller is told it, with the user's own line."""
    error = next((cause for cause in _causes(error) if isinstance(cause, Untraceable)), error)
    line = getattr(error, "line", None) or users_line(error)
    if isinstance(error, Undeclared):
        error = Untraceable(str(error))
    elif isinstance(error, Undecidable):
        error = Untraceable(f"a size can't be used as a number here: {error}; keep to whole-array operations")
    elif not isinstance(error, OpserveError):
        error = PluginFailed(f"{type(error).__name__}: {error}")
    elif line and (line.line or "").startswith("raise ") and isinstance(error, InvalidInput):
        return error  # the user's own words to the caller
    return type(error)(f"{shown(line) if line else definition_of(function)}: {error}")


def global_draws() -> Any:
    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002
