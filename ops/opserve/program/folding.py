"""The values of a trace that are known before it runs: constants, and arithmetic on sizes.

Where a size has a name, contents are an object array of numbers and expressions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError
from opserve.base.specs import is_fixed
from opserve.expr.nodes import FloatImm, IntImm, PrimExpr
from opserve.operators.call import HOST, Context
from opserve.operators.own import Env
from opserve.operators.shapes import Hole
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Program, Step, Symbol, needed
from opserve.program.interpreter import Interpreted
from opserve.program.size_arithmetic import ON_SIZES, cast_size

_MOST_SIZES = 64  # elements of a tensor that might hold sizes
_REDUCED_BY = {"max": "maximum", "min": "minimum", "any": "logical_or", "all": "logical_and"}
# What these stop is left to be computed at run time, which raises again if the fault is real.
_UNKNOWABLE = (OpserveError, ArithmeticError, TypeError, ValueError)


def folded(
    steps: Sequence[Step], wanted: Sequence[Symbol], known: Mapping[Symbol, Array], context: Context = HOST
) -> list[Array]:
    """Compute some symbols from those that are known, within the memory limit."""
    steps, read = needed(steps, wanted, known)
    inputs = {str(at): symbol for at, symbol in enumerate(read & known.keys())}
    program = Program(inputs, steps, [*wanted])
    program.check_memory("for its constants")
    return Interpreted(program)({name: known[symbol] for name, symbol in inputs.items()}, context)


def contents_of(symbol: Symbol) -> Array | None:
    """What is known of a value. An element that isn't known is a hole; None if there are too many."""
    found: dict[Symbol, Array | None] = {}
    pending = [symbol]
    while pending:  # not recursion: chains may be very long
        top = pending[-1]
        source = top.source if top.contents is None and _is_worth_working_out(top) else None
        if source is None:
            found[pending.pop()] = _holes(top) if top.contents is None else top.contents
        elif lacking := [x for x in source.reads if x not in found]:
            pending += lacking
        elif pending.pop() not in found:
            results = _evaluate(source, [x and found[x] for x in source.inputs])
            for output, result in zip(source.results, results, strict=True):
                found[output] = result
                if output.is_known:
                    output.contents = result
    return found[symbol]


def is_plain(contents: Array | None) -> bool:
    return contents is not None and contents.dtype != object


def _is_small(symbol: Symbol) -> bool:
    shape: Any = symbol.shape
    return is_fixed(shape) and math.prod(shape) <= _MOST_SIZES


def _is_worth_working_out(symbol: Symbol) -> bool:
    return symbol.source is not None and symbol.source.is_pure and (symbol.is_known or _is_small(symbol))


def _holes(symbol: Symbol) -> Array | None:
    if not _is_small(symbol):
        return None
    shape: Any = symbol.shape
    return _objects([Hole(fillable=False) for _ in range(math.prod(shape))]).reshape(shape)


def _objects(items: Any) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array


def _evaluate(step: Step, inputs: list[Array | None]) -> list[Array | None]:
    given = [array for array, symbol in zip(inputs, step.inputs, strict=True) if symbol is not None]
    if all(map(is_plain, given)) and not step.expressions:
        return list(step.call.forward(inputs).outputs)
    if all(array is not None for array in given) and all(map(_is_small, step.outputs)):
        with suppress(*_UNKNOWABLE):
            if results := _on_expressions(step, inputs):
                return [_tidied(x, output) for x, output in zip(results, step.outputs, strict=True)]
    return [*map(_holes, step.outputs)]


def _on_expressions(step: Step, inputs: list[Any]) -> list[Any]:
    """No results at all for an operator that has no meaning on them."""
    call, name = step.call, step.call.operator.name.removeprefix("np::")
    if name == "sizes":
        return [_objects(call.kwargs["values"])]
    if name == "cast":
        return [_each(lambda x: cast_size(x, call.kwargs["dtype"]), inputs)]
    if isinstance(call.own, Elementwise) and name in ON_SIZES:
        return [_each(ON_SIZES[name], call.own.operands(call.env, inputs))]
    if name in _REDUCED_BY:
        combine = np.frompyfunc(ON_SIZES[_REDUCED_BY[name]], 2, 1, identity=None)
        return [combine.reduce(inputs[0].astype(object), call.kwargs["axis"])]
    if not (call.traits.moves or name in ("sum", "prod", "cumsum", "cumprod")) or step.expressions:
        return []
    data_count = {"gather": 1, "scatter": 2}.get(name, len(inputs))
    arrays = [x if place >= data_count else x.astype(object) for place, x in enumerate(inputs)]
    env = Env(kwargs=dict(call.kwargs), output_shapes=[symbol.shape for symbol in step.outputs])
    return list(call.operator.forward(env, arrays, []))


def _each(function: Callable[..., Any], operands: list[Any]) -> Array:
    def on_one(*numbers: Any) -> Any:
        with suppress(*_UNKNOWABLE):
            return function(*numbers)
        return Hole(fillable=False)

    arrays = [x.astype(object) if isinstance(x, np.ndarray) else _objects([x]).reshape(()) for x in operands]
    return _objects([on_one(*numbers) for numbers in np.broadcast(*arrays)])


def _tidied(result: Any, symbol: Symbol) -> Array:
    """A plain array, if no name is left in it."""
    items = result.ravel().tolist() if isinstance(result, np.ndarray) else [result]
    items = [x.value if isinstance(x, IntImm | FloatImm) else x for x in items]
    has_names = any(isinstance(x, PrimExpr) for x in items)
    return (_objects(items) if has_names else np.array(items, symbol.dtype)).reshape(symbol.shape)
