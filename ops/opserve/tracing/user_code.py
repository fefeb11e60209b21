"""Tracing a user's function, and telling where and why it can't be traced."""

import pickle
import random
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput, OpserveError, PluginFailed, ShapeMismatch, TooLarge
from opserve.expr.nodes import Undecidable
from opserve.operators.purposes import purpose
from opserve.program.form import Symbol
from opserve.program.printing import printed
from opserve.tracing.decisions import enforcing, noting_decisions
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import definition_of, shown, users_line
from opserve.tracing.stand_in import Undeclared
from opserve.tracing.trace import TooLong, Untraceable

_SERIAL = re.compile(r"<Graph \d+")  # each body has a number of its own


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
            x.program and _SERIAL.sub("", printed(x.program))
            for x in (expansion, _attempted(function, attempt, inputs))
        )
        if first != second or before != between != global_draws():
            raise Untraceable(
                f"{definition_of(function)}: two traces of it differ, so it draws from np.random or keeps "
                "state, which would be frozen into constants; draw from a parameter `*, rng: opserve.Random`"
            )
    return expansion


def _attempted(
    function: Callable[..., Any], attempt: Callable[[], Expansion], inputs: Sequence[Any]
) -> Expansion:
    try:
        with noting_decisions() as decisions:
            expansion = attempt()
        return enforcing(expansion, decisions) if purpose.get() == "export" else expansion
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


def _is_callers_fault(error: Exception) -> bool:
    """Whether NumPy itself would fail as well: shapes don't fit, or the function turns its inputs down."""
    line = users_line(error)
    is_raised = line is not None and (line.line or "").startswith(("raise ", "assert "))
    return not _is_ours(error) and (is_raised or isinstance(error, ShapeMismatch | TooLarge))


def is_lasting(refusal: Exception) -> bool:
    """Whether larger inputs would be refused too. An error in the function itself may be for these alone."""
    return _is_ours(refusal.__cause__ or refusal)


def _is_ours(error: BaseException) -> bool:
    return any(isinstance(cause, Untraceable | Undecidable | TooLong) for cause in _causes(error))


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
