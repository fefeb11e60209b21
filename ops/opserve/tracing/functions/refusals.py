"""NumPy's errors that depend on values."""

from typing import Any

from opserve.tracing.dispatch import Tensor
from opserve.tracing.owners import shown, users_line
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.trace import current_trace, following


def unless(is_wrong: Tensor, value: Tensor, problem: str, kind: type[Exception] = ValueError) -> Any:
    """The value, or NumPy's error if any element `is_wrong`. Built-in operators have their own rules."""
    if not following():
        return value
    is_wrong = as_stand_in(is_wrong)
    if is_wrong.known is None and not current_trace().on_values:
        problem = f"{shown(users_line())}: {kind.__name__}: {problem}"
        return apply("np::checked", value, ~is_wrong.any(), problem=problem)
    if is_wrong.plain().any():
        raise kind(problem)
    return value
