"""SciPy's checks of values."""

from typing import Any

import numpy as np

from opserve.tracing.python.numbers import checked
from opserve.tracing.stand_in import as_stand_in


def demanded(value: Any, is_right: Any, problem: str) -> Any:
    """The value, or a ValueError: at once where that can be told, and else when the trace runs."""
    known = as_stand_in(is_right).known
    if known is None:
        return checked(value, is_right, f"ValueError: {problem}")
    if not np.all(known):
        raise ValueError(problem)
    return value
