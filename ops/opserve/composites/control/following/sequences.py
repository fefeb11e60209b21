"""What a `for` goes over, as a count and a way to the item of a traced number."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import maximum, minimum
from opserve.operators.solver import plain
from opserve.tracing.python.numbers import FEW, weak
from opserve.tracing.python.placeholders import Grown
from opserve.tracing.stand_in import as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace


class Indexed:
    """`count` is a number, a named size or a stand-in."""

    def __init__(self, count: Any, item: Callable[[Any], Any]) -> None:
        self.count, self.item = plain(count) if isinstance(count, PrimExpr) else count, item

    def rest(self) -> "Indexed":
        return Indexed(self.count - 1, lambda number: self.item(number + 1))

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


def indexed(items: Any) -> Indexed | None:
    """None for what can only be unrolled."""
    if isinstance(items, Indexed):
        return items
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if type(items) is Grown:
        items = items.array().freeze()
    if is_stand_in(items) and items.ndim:
        return Indexed(items.shape[0], items.__getitem__)
    if type(items) in (list, tuple) and {*map(type, items)} in ({int}, {float}):
        table = as_stand_in(np.array(items))
        return Indexed(len(items), lambda at: weak(table[at]) if is_stand_in(at) else items[at])
    if (
        type(items) is list
        and len(items) > FEW
        and {*map(type, items)} == {tuple}
        and len({*map(len, items)}) == 1
    ):
        columns: list[Any] = [*map(indexed, zip(*items, strict=True))]
        return _zip(*columns) if columns and None not in columns else None
    return None


def _as_number(value: Any) -> Any:
    """Named sizes and stand-ins don't mix by themselves."""
    return weak(as_stand_in(value)) if isinstance(value, PrimExpr) or is_stand_in(value) else value


def _range(*bounds: Any) -> Indexed:
    known: list[Any] = [
        int(x) if isinstance(x, np.integer) or (is_stand_in(x) and x.known is not None) else x for x in bounds
    ]
    start, stop, step = (0, *known, 1) if len(known) == 1 else (*known, 1)[:3]
    if any(is_stand_in(x) and x.dtype.kind not in "iu" for x in known) or float in map(type, known):
        raise TypeError("range takes integers")
    if any(map(is_stand_in, known)):
        start, stop = _as_number(start), _as_number(stop)
        count = weak(np.maximum(-((start - stop) // range(0, 0, step).step), 0))
    else:
        count = maximum(
            (stop - start + step - 1) // step if step > 0 else (start - stop - step - 1) // -step, 0
        )
    if type(start) is int and (start, step) == (0, 1):
        return Indexed(count, lambda at: at)

    def item(at: Any) -> Any:
        """It lies between the bounds, so it needs no check for overflow."""
        if not is_stand_in(at):
            return _as_number(start) + at * step
        return weak(np.add(as_stand_in(start), at if step == 1 else np.multiply(at, step)))

    return Indexed(count, item)


def _enumerate(rows: Indexed, start: Any = 0) -> Indexed:
    return Indexed(rows.count, lambda at: (at + start, rows.item(at)))


def _zip(*columns: Indexed, strict: bool = False) -> Indexed | None:
    counts = [x.count for x in columns]
    if any(map(is_stand_in, counts)) or (strict and len({*map(str, counts)}) > 1):
        return None
    return Indexed(reduce(minimum, counts), lambda at: tuple(x.item(at) for x in columns))


def _reversed(rows: Indexed) -> Indexed:
    return Indexed(rows.count, lambda at: rows.item(_as_number(rows.count - 1) - at))


def _lazy_call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    if function is range:
        return _range(*arguments)
    count = len(arguments) if function is zip else 1
    columns = [*map(indexed, arguments[:count])]
    lazy_function: Any = {enumerate: _enumerate, zip: _zip, reversed: _reversed}[function]
    found = (
        lazy_function(*columns, *arguments[count:], **options) if columns and None not in columns else None
    )
    if found is None and function is reversed and isinstance(arguments[0], Indexed):
        return reversed([*arguments[0]])
    return function(*arguments, **options) if found is None else found


def lazy(function: Any) -> Any:
    is_builtin = any(function is x for x in (range, enumerate, zip, reversed))
    return partial(_lazy_call, function) if is_builtin else current_trace().user.call(function)
