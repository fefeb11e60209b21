"""From a call of NumPy's, or of an operator, to what stands for it in a trace."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve.base.errors import ShapeMismatch
from opserve.operators.base import Operator
from opserve.primitives.ufuncs import SPECIAL, UFUNCS
from opserve.tracing.expansion import Expanding
from opserve.tracing.stand_in import (
    FUNCTIONS,
    METHODS,
    StandIn,
    apply,
    as_stand_in,
    detached,
    is_number,
    is_stand_in,
    refuse_function,
)
from opserve.tracing.trace import current_trace, following, refuse

Tensor: TypeAlias = Any  # a stand-in, or whatever NumPy takes for an array
F = TypeVar("F", bound=Callable[..., Any])

# What `reduce`, `accumulate` and `at` of some ufuncs are; the functions' modules add to it.
UFUNC_METHODS: dict[tuple[Any, str], Callable[..., Any]] = {}


def implements(
    *functions: Any, method: str | None = None, view: bool = False, keeps_order: bool = False
) -> Callable[[F], F]:
    """Make a function stand for some of NumPy's, and for a method of arrays.

    Its parameters must have NumPy's names and order. An `out` is filled here, so it takes that only to keep
    the order. Results get memory of their own, unless it is a `view`. With `keeps_order`, NumPy gives C's
    order where all inputs have it.
    """

    def decorate(implementation: F) -> F:
        signature = inspect.signature(implementation)
        name = f"np.{functions[0].__name__}" if functions else f".{method}"
        out_place = list(signature.parameters).index("out") if "out" in signature.parameters else None

        @functools.wraps(implementation)
        def call(*arguments: Any, **options: Any) -> Any:
            out = options.pop("out", None)
            if out_place is not None and len(arguments) > out_place:
                out = arguments[out_place]
            try:
                signature.bind(*arguments, **options)
            except TypeError as error:
                refuse(f"this call of {name} ({error})", f"it may take {', '.join(signature.parameters)}")
            result = implementation(*arguments, **options)
            if out is not None:
                return _fill(out, result)
            return result if view else _fresh(result, keeps_order and _are_ordered(arguments))

        FUNCTIONS.update(dict.fromkeys(functions, call))
        if method:
            METHODS[method] = call
        return implementation

    return decorate


def _fresh(result: Any, is_ordered: bool) -> Any:
    if is_stand_in(result):
        return detached(result, is_ordered)
    if isinstance(result, list | tuple):
        items = [_fresh(item, is_ordered) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result


def _arrays_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _arrays_in(value)
        elif isinstance(value, np.ndarray):
            yield value


def _are_ordered(values: Sequence[Any]) -> bool:
    return all(x.is_ordered if is_stand_in(x) else x.flags.c_contiguous for x in _arrays_in(values))


def _fill(out: Any, result: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    out = user.seen(out) if (user := following()) else out
    if not is_stand_in(out):
        refuse("writing a traced value into a plain array", "start from np.zeros_like(x, shape=...)")
    given, wanted = result.symbol.dtype, out.symbol.dtype
    if given is not None and wanted is not None and not np.can_cast(given, wanted, casting):
        raise TypeError(f"a result of {given} can't be written into {wanted} under the rule {casting!r}")
    out[...] = result if where is True else np.where(where, result, out)
    return out


def elementwise(name: str, *operands: Any) -> Any:
    """Record a row of `UFUNCS`. Python's numbers stay numbers."""
    if all(map(is_number, operands)):
        operands = (as_stand_in(operands[0]), *operands[1:])
    if any(is_stand_in(x) and x.is_weak for x in operands):
        operands = _beside_each_other(name, operands)
    if name == "multiply" and _is_one(*operands):
        return detached(operands[1], _are_ordered(operands))
    named = dict(zip(UFUNCS[name].operands, operands, strict=True))
    numbers = {role: x for role, x in named.items() if is_number(x) and role != "condition"}
    result = apply(f"np::{name}", *(x for role, x in named.items() if role not in numbers), **numbers)
    result.is_ordered |= _are_ordered(operands)
    return result


def _beside_each_other(name: str, operands: Sequence[Any]) -> tuple[Any, ...]:
    """What stands for one of Python's numbers takes the dtype of the arrays beside it."""
    first = int(name == "where")
    values = operands[first:]
    typed = [as_stand_in(x).dtype for x in values if not (is_number(x) or (is_stand_in(x) and x.is_weak))]

    def adapted(x: Any) -> Any:
        if not (typed and is_stand_in(x) and x.is_weak):
            return x
        return x.astype(np.result_type(*typed, x.dtype.type(1).item()), copy=False)

    return (*operands[:first], *map(adapted, values))


def _is_one(factor: Any, other: Any) -> bool:
    """A derivative's rule is asked for its slope with a gradient of 1, which then costs nothing."""
    is_plain = type(factor) is np.ndarray and factor.shape == () and factor.dtype.kind == "f"
    return is_plain and is_stand_in(other) and factor.dtype == other.symbol.dtype and bool(factor == 1)


@functools.cache
def _row_of(ufunc: np.ufunc) -> str | None:
    name = ufunc.__name__
    if name not in UFUNCS:
        return None
    home = importlib.import_module("scipy.special") if name in SPECIAL else np
    return name if getattr(home, name) is ufunc else None


def record_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name = f"np.{ufunc.__name__}" if hasattr(np, ufunc.__name__) else ufunc.__name__
    if method == "outer":
        first, second = map(as_stand_in, inputs)
        return record_ufunc(ufunc, "__call__", first[(..., *[None] * second.ndim)], second, **options)
    count = ufunc.nin if method == "__call__" else len(inputs)
    inputs, outs = inputs[:count], options.pop("out", inputs[count:])
    outs = outs if isinstance(outs, tuple) else (outs,)
    if method != "__call__" or ufunc in FUNCTIONS:
        function = FUNCTIONS.get(ufunc) if method == "__call__" else UFUNC_METHODS.get((ufunc, method))
        if function is None or len(outs) > 1:
            refuse_function(name if method == "__call__" else f"{name}.{method}")
        result = function(*inputs, **options)
        return _fill(outs[0], result) if outs else result
    if (row := _row_of(ufunc)) is None:
        refuse_function(name)
    dtype, where, casting = (
        options.pop(*x) for x in (("dtype", None), ("where", True), ("casting", "same_kind"))
    )
    if options or (where is not True and not outs):
        refuse(
            f"the option {min(options, default='where')}= of {name}",
            "it may take out, dtype, and where with out",
        )
    if dtype is not None and np.dtype(dtype).kind != "b":
        inputs = tuple(as_stand_in(x).astype(dtype) for x in inputs)
    result = elementwise(row, *inputs)
    return _fill(outs[0], result, where, casting) if outs else result


def call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy itself works on drafts and, in a trace on values, raises its own error for shapes that clash."""
    if user := following():
        result = user.on_drafts(getattr(ufunc, method), None, *inputs, **options)
        if result is not NotImplemented:
            return result
    try:
        return record_ufunc(ufunc, method, *inputs, **options)
    except ShapeMismatch:
        if not (user and current_trace().on_values):
            raise
    return user.call(ufunc if method == "__call__" else getattr(ufunc, method))(*inputs, **options)


def _record_call(operator: Operator, inputs: Sequence[Any], kwargs: Mapping[str, Any], is_train: Any) -> Any:
    trace = current_trace()
    if is_train not in (None, trace.is_train):
        refuse(f"calling {operator.name} in another mode than the caller's", "leave is_train out")
    call = trace.bind(operator, kwargs, len(inputs))
    tensors = [None if x is None else as_stand_in(x) for x in inputs]
    if isinstance(call.own, Expanding) and call.own.inlines(call.env):
        own = [
            None if x is None else detached(x, is_ordered=True) for x in call.guard(call.complete, tensors)
        ]
        return [*map(detached, call.guard(call.own.run_body, call.env, own))]
    return [*map(StandIn, trace.record(call, [None if x is None else x.symbol for x in tensors]))]


METHODS.update(call_ufunc=call_ufunc, record_call=_record_call)
