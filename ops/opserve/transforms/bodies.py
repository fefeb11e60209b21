"""Tracing the body of a loop or a branch, and recording the step that has it."""

from collections.abc import Callable, Sequence
from typing import Any

from opserve.operators.solver import Solver
from opserve.program.form import Program, Symbol
from opserve.program.nested import Branch, Nested, body_of
from opserve.tracing.stand_in import METHODS, StandIn, apply, as_stand_in
from opserve.tracing.trace import Trace, current_trace


def traced_body(
    likes: Sequence[Any], function: Callable[..., Sequence[Any]], is_train: bool = False
) -> Program:
    inputs = [Symbol(x.shape, x.dtype) for x in likes]
    with Solver(), Trace.extending([], is_train) as trace:
        outputs = [x if type(x) is Symbol else as_stand_in(x).symbol for x in function(*inputs)]
    return body_of(inputs, trace.steps, outputs)


def called(body: Program, inputs: Sequence[Symbol | None]) -> list[Symbol]:
    given = {name: x for name, x in zip(body.inputs, inputs, strict=True) if x is not None}
    return current_trace().splice(body, given)


def recorded(call: Nested, inputs: Sequence[Symbol]) -> list[Symbol]:
    return current_trace().add(call, inputs, call.likes)


def _branching(condition: StandIn, first: Any, second: Any, *operands: Any) -> Any:
    """For a backward that chooses by values between two functions, whose results are alike."""
    if current_trace().on_values or condition.known is not None:
        return (first if condition else second)(*operands)
    inputs = [as_stand_in(x).symbol for x in (condition, *operands)]
    bodies = [traced_body(inputs, lambda _, *xs, f=f: [f(*map(StandIn, xs))]) for f in (first, second)]
    return StandIn(recorded(Branch(bodies, bodies[1].outputs), inputs)[0])


METHODS["branching"] = _branching


def tensor(symbol: Symbol) -> Any:
    return StandIn(symbol)


def row(array: Symbol, at: Any) -> Any:
    return apply("np::gather", StandIn(array), as_stand_in(at))
