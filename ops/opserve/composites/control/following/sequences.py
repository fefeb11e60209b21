"""What a `for` goes over, as a count and a way to the item of a traced number."""

import itertools
import math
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
from opserve.tracing.trace import current_trace, refuse


class Indexed:
    """`count` is a number, a named size or a stand-in."""

    def __init__(self, count: Any, item: Callable[[Any], Any], is_range: bool = False) -> None:
        self.is_range = is_range
        self.lists: list[tuple[Any, Any]] = []  # those that it goes over, each with its `_state`
        self.count, self.item = plain(count) if isinstance(count, PrimExpr) else count, item

    def rest(self) -> "Indexed":
        return Indexed(self.count - 1, lambda number: self.item(number + 1))

    def require_unchanged(self) -> None:
        """Python would have seen what a loop does to the list that it goes over."""
        if any(_state(items) != before for items, before in self.lists):
            refuse("a loop that changes the list that it goes over", "go over a copy")

    def __len__(self) -> int:
        return int(self.count)

    def __iter__(self) -> Iterator[Any]:
        return map(self.item, range(self.count))


def _state(items: Any) -> Any:
    """The items of a grown list are read as they are at each turn."""
    return str(items.rows.shape[0]) if type(items) is Grown else [*map(id, items)]


def indexed(items: Any) -> Indexed | None:
    """None for what can only be unrolled."""
    found = _indexed(items)
    if found is not None and type(items) in (list, Grown):
        found.lists = [(items, _state(items))]
    return found


def _indexed(items: Any) -> Indexed | None:
    if isinstance(items, Indexed):
        return items
    if type(items) is range:
        return _range(items.start, items.stop, items.step)
    if type(items) is Grown:
        return Indexed(items.array().shape[0], items.__getitem__)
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
        return Indexed(count, lambda at: at, is_range=True)

    def item(at: Any) -> Any:
        """It lies between the bounds, so it needs no check for overflow."""
        if not is_stand_in(at):
            return _as_number(start) + at * step
        return weak(np.add(as_stand_in(start), at if step == 1 else np.multiply(at, step)))

    return Indexed(count, item, is_range=True)


def _enumerate(rows: Indexed, start: Any = 0) -> Indexed:
    return Indexed(rows.count, lambda at: (at + start, rows.item(at)))


def _zip(*columns: Indexed, strict: bool = False) -> Indexed | None:
    counts = [x.count for x in columns]
    if any(map(is_stand_in, counts)) or (strict and len({*map(str, counts)}) > 1):
        return None
    return Indexed(reduce(minimum, counts), lambda at: tuple(x.item(at) for x in columns))


def _reversed(rows: Indexed) -> Indexed:
    return Indexed(rows.count, lambda at: rows.item(_as_number(rows.count - 1) - at))


def _product(*columns: Indexed, repeat: int = 1) -> Indexed | None:
    columns *= repeat
    if any(is_stand_in(x.count) for x in columns):
        return None

    def item(at: Any) -> tuple[Any, ...]:
        found = []
        for column in columns[::-1]:
            at, place = (
                divmod(at, _as_number(column.count)) if is_stand_in(at) else divmod(at, int(column.count))
            )
            found.append(column.item(place))
        return tuple(found[::-1])

    return Indexed(math.prod(x.count for x in columns), item)


def _combinations(rows: Indexed, r: Any) -> Indexed | None:
    """Of pairs. Counted from the end, their first items have runs of 1, 2, 3 and so on."""
    if is_stand_in(rows.count) or type(r) is not int or r != 2:
        return None
    count = rows.count * (rows.count - 1) // 2

    def item(at: Any) -> tuple[Any, Any]:
        size, left = (_as_number(x) if is_stand_in(at) else int(x) for x in (rows.count, count - 1))
        left -= at
        root = weak(np.sqrt(8.0 * left + 1), int) if is_stand_in(at) else math.isqrt(8 * left + 1)
        run = (root - 1) // 2
        return rows.item(size - 2 - run), rows.item(size - 1 - left + run * (run + 1) // 2)

    return Indexed(count, item)


def _pairwise(rows: Indexed) -> Indexed | None:
    if is_stand_in(rows.count):
        return None
    return Indexed(maximum(rows.count - 1, 0), lambda at: (rows.item(at), rows.item(at + 1)))


def _ndindex(*shape: Any) -> Indexed | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    are_sizes = all(isinstance(x, PrimExpr) or (type(x) is int and x >= 0) for x in sizes)
    return _product(*map(_range, sizes)) if are_sizes else None


def _ndenumerate(array: Any) -> Indexed | None:
    places = _ndindex(array.shape) if is_stand_in(array) else None
    return None if places is None else Indexed(places.count, lambda at: (x := places.item(at), array[x]))


_ON_VALUES: dict[Any, Any] = {range: _range, np.ndindex: _ndindex, np.ndenumerate: _ndenumerate}
_ON_SEQUENCES: dict[Any, Any] = {
    enumerate: _enumerate,
    zip: _zip,
    reversed: _reversed,
    itertools.product: _product,
    itertools.pairwise: _pairwise,
    itertools.combinations: _combinations,
}


def _frozen(items: Any) -> bool:
    if is_stand_in(items):
        items.freeze()
    return is_stand_in(items) or type(items) in (range, tuple) or getattr(items, "is_range", False)


def _lazy_call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    if function in _ON_VALUES:
        found = _ON_VALUES[function](*arguments, **options)
    else:
        count = len(arguments) if function in (zip, itertools.product) else 1
        columns = [*map(indexed, arguments[:count])]
        are_indexed = columns and None not in columns
        if function.__module__ == "itertools":  # they read ahead, so nothing may change
            are_indexed = are_indexed and all(map(_frozen, arguments[:count]))
        found = _ON_SEQUENCES[function](*columns, *arguments[count:], **options) if are_indexed else None
        if found is not None:
            found.lists = [pair for column in columns for pair in column.lists]  # type: ignore[union-attr]
    if found is None and function is reversed and isinstance(arguments[0], Indexed):
        return reversed([*arguments[0]])
    return current_trace().user.call(function)(*arguments, **options) if found is None else found


def _users_call(function: Any, /, *arguments: Any, **options: Any) -> Any:
    if any(type(x) is Indexed for x in arguments):
        refuse("a function of your own that has the name of one of Python's iterators", "rename it")
    return current_trace().user.call(function)(*arguments, **options)


def lazy(function: Any) -> Any:
    is_builtin = any(function is x for x in (*_ON_VALUES, *_ON_SEQUENCES))
    return partial(_lazy_call if is_builtin else _users_call, function)
