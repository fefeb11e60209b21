"""Tracing a user's function: noticing impure draws, and telling where and why it can't be traced."""

import numbers
import pickle
import random
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput, OpserveError, PluginFailed, TooLarge
from opserve.expr.integer import terms
from opserve.expr.nodes import PrimExpr, Undecidable, Var, on_unequal, variables
from opserve.operators.shapes import require
from opserve.operators.solver import has_holes, lower_bound
from opserve.program.form import Symbol
from opserve.program.printing import printed
from opserve.tracing.expansion import Expansion
from opserve.tracing.stand_in import Undeclared
from opserve.tracing.symbolic import for_named_sizes, is_undispatched
from opserve.tracing.trace import Untraceable

_LIBRARIES = (
    Path(__file__).parents[1],
    *(Path(np.__file__).parents[1] / name for name in ("numpy", "scipy")),
    Path(sysconfig.get_path("stdlib")) / "copy.py",
)
_NOT_USERS = {"opserve", "numpy", "scipy", *sys.stdlib_module_names}


def trace_users_code(
    function: Callable[..., Any],
    attempt: Callable[[Callable[..., Any]], Expansion],
    inputs: Sequence[Symbol | None],
    is_first: bool,
) -> Expansion:
    """`attempt(code)` traces the function, or a copy of it. The first time, two traces are compared."""
    before = _global_draws()
    expansion = _traced(function, attempt, inputs)
    between = _global_draws()
    if is_first or before != between:
        again = _traced(function, attempt, inputs)
        first, second = (x.program and printed(x.program) for x in (expansion, again))
        if first != second or before != between != _global_draws():
            raise Untraceable(
                f"{definition_of(function)}: two traces of it differ, so it draws from np.random or keeps "
                "state, which would be frozen into constants; draw from a parameter `*, rng: opserve.Random`"
            )
    return expansion


def _traced(
    function: Callable[..., Any], attempt: Callable[..., Expansion], inputs: Sequence[Any]
) -> Expansion:
    token = on_unequal.set(_require_unequal)
    try:
        return _attempted(function, attempt, inputs)
    finally:
        on_unequal.reset(token)


def _require_unequal(size: PrimExpr, other: Any) -> None:
    """Where the user's own line has compared them, it may be told "no" only if their values differ."""
    asker = sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001  (the caller of `__eq__`)
    if asker.partition(".")[0] in _NOT_USERS or not isinstance(other, PrimExpr | numbers.Real):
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
    function: Callable[..., Any], attempt: Callable[..., Expansion], inputs: Sequence[Any]
) -> Expansion:
    try:
        expansion = attempt(function)
        if expansion.outputs is not None:
            return expansion
    except (Untraceable, TooLarge) as error:
        if not _undispatched_in(error):
            raise _located(error, function) from error
    except Exception as error:
        if not _is_about_sizes(error):
            raise _located(error, function) from error
    try:
        return attempt(for_named_sizes(function))
    except Exception as error:
        if all(symbol is None or symbol.is_static for symbol in inputs) or not _may_be_the_names(error):
            raise _located(error, function) from error
        if any(symbol is not None and (symbol.shape is None or symbol.dtype is None) for symbol in inputs):
            raise _located(error, function) from error
    return Expansion(list(inputs), None)


def _causes(error: BaseException | None) -> list[BaseException]:
    return [] if error is None else [error, *_causes(error.__cause__ or error.__context__)]


def _undispatched_in(error: BaseException) -> str | None:
    """The function of SciPy's that failed, if a copy of the user's code can call another in its place."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    places = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames)
    return next((name for module, name in places if is_undispatched(module, name)), None)


def _is_about_sizes(error: Exception) -> bool:
    """NumPy turns a name that it meets into an error of its own."""
    is_numpys = isinstance(error, TypeError | ValueError | AttributeError)
    return is_numpys or any(isinstance(cause, Undecidable) for cause in _causes(error))


def _may_be_the_names(error: Exception) -> bool:
    return isinstance(error, Undecidable) or not isinstance(error, InvalidInput | TooLarge)


def _located(error: BaseException, function: Callable[..., Any]) -> OpserveError:
    """The error as the caller is told it, with the user's own line."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
    place = definition_of(function)
    if frames:
        place = f"{frames[-1].filename}:{frames[-1].lineno} in {frames[-1].name}, `{frames[-1].line}`"
    error = next((cause for cause in _causes(error) if isinstance(cause, Untraceable)), error)
    if isinstance(error, Untraceable) and (name := _undispatched_in(error)):
        error = Untraceable(
            f"scipy.special.{name} is traced only if the operator's own module imports it, at its top"
        )
    elif isinstance(error, Undeclared):
        error = Untraceable(str(error))
    elif isinstance(error, Undecidable):
        error = Untraceable(f"a size can't be used as a number here: {error}; keep to whole-array operations")
    elif not isinstance(error, OpserveError):
        error = PluginFailed(f"{type(error).__name__}: {error}")
    elif frames and (frames[-1].line or "").startswith("raise "):
        return error  # the user's own words to the caller
    return type(error)(f"{place}: {error}")


def definition_of(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} in {code.co_name}" if code else repr(function)


def _is_library(filename: str) -> bool:
    return filename.startswith("<frozen") or any(map(Path(filename).is_relative_to, _LIBRARIES))


def _global_draws() -> Any:
    return pickle.dumps(np.random.get_state(legacy=False)), random.getstate()  # noqa: NPY002
