"""A small call that an operator accepts: its example, completed by guesses that its shape rule allows."""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opserve.base.arrays import DTYPES, Array
from opserve.base.errors import InvalidInput, OpserveError
from opserve.base.specs import Spec, byte_count
from opserve.help.notes import example
from opserve.operators.base import Operator
from opserve.operators.call import Call
from opserve.operators.kwargs import REQUIRED, Kwarg

_SHAPES = ((2, 3), (3, 3), (3,), (2, 2, 3), (1, 2, 4, 4), (4,), (2,), (4, 4, 3), None)
_KWARG_VALUES = (2, 0.5, True, (2, 2), (2, 2, 2), "float32")
# Both signs; then for roots, logarithms and probabilities; then for what needs more than 1.
_NUMBERS = ((1, -2, 3, -4, 5, 6, -1), (0.1, 0.2, 0.7, 0.4, 0.5, 0.1, 0.9), (2, 3, 4, 5, 6, 7, 8))
_TEXTS = ("one two", "three")
_TEXT_NAME = re.compile(r"(^|_)(text|string|sentence|prompt|word|line|document)s?$")
_MOST_ELEMENTS = 10_000


def usual_kwargs(operator: Operator) -> dict[str, Any]:
    """The example's, and a guess for any other that is required."""
    required = {x.name: _guess(x) for x in operator.list_kwargs() or () if x.default is REQUIRED}
    return required | _example(operator)[1]


def example_inputs(operator: Operator) -> list[Any]:
    """The arrays or specs that its docstring's example is called with, if it has one."""
    return _example(operator)[0]


def sample_inputs(call: Call, shapes: Sequence[Any] = ()) -> list[Array | None]:
    """`shapes` fixes those of some inputs. Only built-ins are tried out, since a plugin may do anything."""
    unproven: list[Array] | None = None
    for inputs in _candidates(call, shapes):
        with suppress(OpserveError):
            # A traced function that fails on some sizes runs by value there, and so has no shapes.
            if any(x.shape is None for x in call.expect(inputs)) and not call.trusted:
                unproven = unproven or inputs
            elif not call.trusted or _is_large(call, inputs) or _is_finite(call, inputs):
                return list(inputs)
    return list(unproven or [None] * len(call.inputs))


def _is_large(call: Call, inputs: list[Array]) -> bool:
    return byte_count(call.expect(inputs)) > 8 * _MOST_ELEMENTS


def _is_finite(call: Call, inputs: list[Array]) -> bool:
    return all(np.isfinite(output).all() for output in call.forward(inputs).outputs)


def _candidates(call: Call, shapes: Sequence[Any] = ()) -> Iterator[list[Array]]:
    """Lists of inputs that the shape rule allows, best first."""
    written = example_inputs(call.operator)
    firsts = [[x.shape for x in written], [written[0].shape]] if written else []
    for first in [*firsts, *([shape] for shape in _SHAPES)]:
        wanted = [_at(shapes, place) or _at(first, place) for place in range(len(call.inputs))]
        try:
            inferred = call.infer(wanted, [x.dtype for x in written[: len(wanted)]]).inputs
        except OpserveError:
            continue
        fixed = [_completed(shape, wanted[0] or (2, 3)) for shape in inferred]
        if sum(map(math.prod, fixed)) <= _MOST_ELEMENTS:
            for numbers in _NUMBERS:
                yield [
                    _input(call, name, shape, _at(written, place), np.roll(numbers, -place))
                    for place, (name, shape) in enumerate(zip(call.inputs, fixed, strict=True))
                ]


def _completed(shape: Sequence[Any] | None, like: Sequence[int]) -> tuple[int, ...]:
    if shape is None:
        return tuple(like)
    usual = like if len(like) == len(shape) else [2] * len(shape)
    return tuple(dim if isinstance(dim, int) else size for dim, size in zip(shape, usual, strict=True))


def _at(items: Sequence[Any], place: int) -> Any:
    return items[place] if place < len(items) else None


def _input(call: Call, name: str, shape: tuple[int, ...], written: Any, numbers: Array) -> Array:
    if isinstance(written, np.ndarray):
        return np.resize(written, shape)
    if call.inputs.index(name) in call.texts or (_TEXT_NAME.search(name) and not call.trusted):
        return np.resize(np.array(_TEXTS, "T"), shape)
    if name in call.without_gradient or "label" in name or "indices" in name:
        numbers = np.array([1, 0] if call.trusted else [0])
    elif name in call.aux:
        numbers = np.ones(1)
    return np.resize(numbers, shape).astype("float32" if written is None else written.dtype)


def _guess(kwarg: Kwarg) -> Any:
    for value in (*_KWARG_VALUES, *kwarg.type.split("'")[1::2]):
        with suppress(InvalidInput):
            kwarg.parse(value)
            return value
    return "a"


def _example(operator: Operator) -> tuple[list[Any], dict[str, Any]]:
    """Its inputs and kwargs. One that isn't made of literals is for readers only."""
    try:
        call: Any = ast.parse(f"f({example(operator) or ''})", mode="eval").body
        return [*map(_written, call.args)], {x.arg: ast.literal_eval(x.value) for x in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError, KeyError):
        return [], {}


def _written(node: Any) -> Any:
    """A list has the values and a tuple the shape; either may stand in a dtype's name, as in int8([1])."""
    dtype = DTYPES[ast.unparse(node.func).removeprefix("np.")] if isinstance(node, ast.Call) else None
    value = ast.literal_eval(node if dtype is None else node.args[0])
    if isinstance(value, tuple):
        return Spec(value, np.dtype(dtype or "float32"))
    kind = np.array(value).dtype.kind
    return np.array(value, dtype or {"U": "T", "S": "O"}.get(kind, "float32"))
