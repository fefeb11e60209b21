"""What an operator's author calls: `op`, `get_op` and `constant`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from opserve.base.errors import unknown_name
from opserve.composites.traced import TracedOperator
from opserve.operators.call import call_operator
from opserve.operators.function import FunctionOperator
from opserve.operators.own import OwnOperator
from opserve.operators.registry import registry
from opserve.program.routines import Live
from opserve.tracing.python.captures import promised
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import is_tracing


class OpOptions(TypedDict, total=False):
    name: str
    shape: str
    outputs: str | Sequence[str]
    dtypes: Any
    trace: bool
    version: str
    device_arrays: bool
    batch_size: int
    batch_wait: float
    timeout: float
    gradient: Literal["finite_differences"]


@overload
def op(function: Callable[..., Any], /) -> FunctionOperator: ...
@overload
def op(**options: Unpack[OpOptions]) -> Callable[[Callable[..., Any]], FunctionOperator]: ...
def op(function: Callable[..., Any] | None = None, /, **options: Unpack[OpOptions]) -> Any:
    """Register a function as an operator. Its signature is the schema.

    With `trace=True`, its shape rule, gradient and kernels follow from the NumPy code in its body.
    """
    if function is not None and not callable(function):
        raise TypeError(f"op takes its options by keyword, as in op(name={function!r})")
    for key in options.keys() - OpOptions.__annotations__:
        raise TypeError(unknown_name("option of op", key, OpOptions.__annotations__))

    def decorate(function: Callable[..., Any]) -> FunctionOperator:
        given: dict[str, Any] = {"name": function.__name__, **options}
        definition = {key: given.pop(key) for key in ("name", "shape", "outputs", "dtypes") if key in given}
        if (gradient := given.pop("gradient", None)) is not None:
            if gradient != "finite_differences" or given.get("trace"):
                problem = "gradient may only be 'finite_differences', and only without trace=True"
                raise TypeError(f"operator {definition['name']!r}: {problem}")
            given["finite_differences"] = True
        given["call_timeout"] = given.pop("timeout", None)
        kind = TracedOperator if given.pop("trace", False) else FunctionOperator
        operator = kind(function, **definition)
        vars(operator).update(given)  # the rest are attributes of every Operator
        registry.add_plugin(operator, function)
        return operator

    return decorate if function is None else decorate(function)


def get_op(name: str) -> Callable[..., Any]:
    """A built-in or a plugin, to call on arrays or, in a traced function, on stand-ins."""
    operator = registry.find(name)
    return operator if isinstance(operator, OwnOperator) else partial(call_operator, operator)


def constant(array: Any) -> Any:
    """The array, with a promise that it won't change, so that a traced function may fold and pack it."""
    source = array.symbol.source if is_stand_in(array) else None
    if source and isinstance(source.call, Live):
        return StandIn.of_array(source.call.array)
    if type(array) is np.ndarray:
        promised[id(array)] = array
    return as_stand_in(array) if is_tracing() else array
