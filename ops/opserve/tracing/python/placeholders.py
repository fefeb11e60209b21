"""What a user's variable holds where a loop or a branch on values has left no ordinary value."""

import copy
from collections.abc import Iterator
from itertools import count, takewhile
from typing import Any, NoReturn

import numpy as np

from opserve.base.arrays import DType
from opserve.base.errors import ShapeMismatch
from opserve.base.specs import Spec
from opserve.tracing.stand_in import StandIn, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse

_FURTHEST = 16  # items from the end of a list that a loop carries one by one
ALL = _FURTHEST + 1


class Unsure:
    """Reading it is refused."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def refuse(self, *_: Any) -> NoReturn:
        refuse(f"a value that {self._problem}", "give it one before the loop or the branch")

    __bool__ = __array__ = refuse


_NOT_AT_HAND = Unsure("is among the last of a list that may be shorter, or has been changed")


def _held_by(items: Any) -> list[Any]:
    return [items.rows] if type(items) is Grown else [*items]


class _Kinds:
    """What a list's items are. No path has its own."""

    def __init__(self) -> None:
        self.seen: set[tuple[DType, bool]] = set()  # dtypes, each with whether it is Python's
        self.containers: set[type | None] = set()
        self.lists: list[tuple[Any, list[Any]]] = []  # those among the items, each with what it held

    def note(self, item: Any, is_outermost: bool = True) -> None:
        if isinstance(item, list | Grown):
            self.lists.append((item, _held_by(item)))
        if type(item) is Grown:
            self.take(item.kinds)
        elif isinstance(item, list | tuple):
            for part in item:
                self.note(part, is_outermost=False)
        else:
            is_weak = item.is_weak if is_stand_in(item) else not hasattr(item, "shape")
            self.seen.add((as_stand_in(item).dtype, is_weak))
            if is_stand_in(item) and not item.is_scalar:
                item.end_draft()
                item.freeze()  # the list would see a later write
        if isinstance(item, list | tuple | Grown):
            self.containers.add(type(item) if is_outermost else list)
        elif is_outermost:
            self.containers.add(None)

    def take(self, other: "_Kinds") -> None:
        if other is not self:
            self.seen |= other.seen
            self.containers |= other.containers
            self.lists += other.lists

    def require_unchanged(self) -> None:
        if any([*map(id, _held_by(items))] != [*map(id, held)] for items, held in self.lists):
            refuse("a change to a list after it has been appended to another", "append it last")

    @property
    def are_pythons(self) -> bool:
        return all(is_weak for _, is_weak in self.seen)


class Grown:
    """A list that grows, or is indexed, under the control of values. Its items are the rows of an array.

    A loop that only appends to it stacks the new rows. One that does more carries them all.
    """

    def __init__(self, items: list[Any], item: Spec, place: Any, reach: int) -> None:
        """`place` is where it is made. A loop reads so many of its last items; if `ALL`, it is carried."""
        self.rows: Any = as_stand_in(np.zeros((0, *item.shape), item.dtype))
        self.place, self.is_carried, self.kinds = place, reach == ALL, _Kinds()
        self.latest: tuple[Any, ...] = () if self.is_carried else (_NOT_AT_HAND,) * reach
        self.is_growing = False  # if so, `rows` has only those of this turn of a loop
        self.extend(items)
        if items and self.kinds.are_pythons:  # `[0] * n` may be for floats
            self.kinds.seen.add((self.rows.dtype, True))

    def array(self) -> StandIn:
        if self.is_growing:
            current_trace().user.control.reach_back(self.place, ALL)
        self.kinds.require_unchanged()
        if self.kinds.seen and np.result_type(*(x for x, _ in self.kinds.seen)) != self.rows.dtype:
            refuse("a line that makes lists of different dtypes", "use arrays")
        return self.rows.copy()  # type: ignore[no-any-return]

    def _item(self, rows: StandIn, at: Any) -> Any:
        """The item that one of its rows was made from."""
        kinds, row = self.kinds, rows[at]
        dtypes = {dtype for dtype, is_weak in kinds.seen if not is_weak or tuple in kinds.containers}
        if not dtypes <= {rows.dtype} or not (kinds.containers <= {None} or kinds.containers == {tuple}):
            refuse(
                "an item of a list of lists, or of several dtypes, that has grown in a loop", "use an array"
            )
        parts = [*row] if tuple in kinds.containers else [row]
        for part in parts:
            part.is_weak = part.is_scalar and kinds.are_pythons
        return tuple(parts) if tuple in kinds.containers else row

    def _with(self, rows: Any) -> "Grown":
        self.rows, self.latest = rows, (_NOT_AT_HAND,) * len(self.latest)
        return self

    def _rows_of(self, items: Any) -> Any:
        if type(items) is Grown:
            self.kinds.take(items.kinds)
            return items.array()
        are_plain = {*map(type, items)} in ({int}, {float})  # there may be very many
        for item in items[:1] if are_plain else items:
            self.kinds.note(item)
        return as_stand_in(np.array(items) if are_plain else items) if items else self.rows[:0]

    def _joined(self, before: Any, items: Any, *after: Any) -> Any:
        try:
            return np.concatenate([before, self._rows_of(items), *after])
        except (ShapeMismatch, ValueError):  # which a list wouldn't raise
            refuse("a list of items of several shapes, that has grown in a loop,", "use an array")

    def extend(self, items: Any) -> None:
        items = items if type(items) is Grown else [*items]
        self.rows = self._joined(self.rows, items)
        added = [_NOT_AT_HAND] * len(self.latest) if type(items) is Grown else items
        self.latest = (*self.latest, *added)[len(added) :]

    def append(self, item: Any) -> None:
        self.extend([item])

    def insert(self, at: Any, item: Any) -> None:
        rows = self.array()
        self._with(self._joined(rows[:at], [item], rows[at:]))

    def pop(self, at: Any = -1) -> Any:
        if type(at) is not int or at not in (0, -1):
            refuse("`pop` from the middle of a list that has grown in a loop", "use an array")
        rows = self.array()
        rows = apply("np::checked", rows, as_stand_in(rows.shape[0]) > 0, problem="pop from empty list")
        self._with((rows[:-1] if at else rows[1:]).copy())
        return self._item(rows.freeze(), at)

    def reverse(self) -> None:
        self._with(self.array()[::-1].copy())

    def copy(self) -> "Grown":
        return self[:]  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and -len(self.latest) <= key < 0 and not isinstance(self.latest[key], Unsure):
            return self.latest[key]
        if type(key) is int and -_FURTHEST <= key < -len(self.latest) and self.is_growing:
            current_trace().user.control.reach_back(self.place, -key)
        rows = self.array()
        if isinstance(key, slice):
            return Grown._with(copy.copy(self), rows[key].copy())
        _require_index(key)
        return self._item(rows.freeze(), key)

    def __setitem__(self, key: Any, item: Any) -> None:
        _require_index(key)
        rows, row = self.array(), self._joined(self.rows[:0], [item])[0]
        if row.dtype != rows.dtype:
            refuse("this write into a list in a loop or a branch on values", "use an array")
        rows[key] = row
        self._with(rows)

    def __iadd__(self, items: Any) -> Any:
        if isinstance(items, np.ndarray):  # NumPy adds them
            return NotImplemented
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Any:
        return self.copy().__iadd__(items) if type(items) in (list, Grown) else NotImplemented

    def __radd__(self, items: Any) -> Any:
        return self[:0] + items + self if type(items) is list else NotImplemented

    def __len__(self) -> int:
        return len(self.array())

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, takewhile(lambda at: at < len(self), count()))

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(list, name):
            refuse(f"`{name}` of a list that has grown in a loop", "make it an array first")
        raise AttributeError(name)

    def __eq__(self, other: object) -> NoReturn:
        refuse("comparing a list that has grown in a loop", "make it an array first")

    __hash__ = None  # type: ignore[assignment]


def _require_index(key: Any) -> None:
    if isinstance(key, slice | tuple | list) or np.ndim(key) or as_stand_in(key).dtype.kind not in "iu":
        refuse("this subscript of a list that has grown in a loop", "make it an array first")
