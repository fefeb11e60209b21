"""What a user's variable holds where a loop or a branch on values has left no ordinary value."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from opserve.base.arrays import DType
from opserve.base.specs import Spec
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse

_FURTHEST = 16  # items from the end of a list that is growing


class Unsure:
    """Reading it is refused."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def refuse(self, *_: Any) -> NoReturn:
        refuse(f"a value that {self._problem}", "give it one before the loop or the branch")

    __bool__ = __array__ = refuse


class _Kinds:
    """The dtypes of a list's items, each with whether it is Python's. No path has its own."""

    def __init__(self) -> None:
        self.seen: set[tuple[DType, bool]] = set()


class Grown:
    """A list that grows, or is indexed, under the control of values. Its items are the rows of an array."""

    def __init__(self, items: list[Any], item: Spec, place: Any, reach: int) -> None:
        """`place` is where it is made. So many of its last items are at hand while it grows."""
        self.rows: Any = as_stand_in(np.zeros((0, *item.shape), item.dtype))
        self.place, self.latest = place, (Unsure("is among the last of a list that may be shorter"),) * reach
        self.is_growing = False  # if so, `rows` has only those of this turn of a loop
        self.kinds = _Kinds()
        if {*map(type, items)} in ({int}, {float}) and not item.shape:  # there may be very many
            self.rows = np.concatenate([self.rows, np.array(items)])
            self.latest = (*self.latest, *items)[-reach:]
            self.kinds.seen.add((self.rows.dtype, True))
        else:
            self.extend(items)

    def _noted(self, item: Any) -> Any:
        row, is_weak = as_stand_in(item), item.is_weak if is_stand_in(item) else not hasattr(item, "shape")
        self.kinds.seen.add((np.dtype(object) if isinstance(item, list | tuple) else row.dtype, is_weak))
        return row

    def append(self, item: Any) -> None:
        for array in item if isinstance(item, list | tuple) else [item]:
            if is_stand_in(array) and not array.is_scalar:
                array.freeze()  # the list would see a later write
        self.rows, self.latest = (
            np.concatenate([self.rows, self._noted(item)[None]]),
            (*self.latest[1:], item),
        )

    def extend(self, items: Any) -> "Grown":
        for item in items:
            self.append(item)
        return self

    __iadd__ = extend

    def array(self) -> StandIn:
        if self.is_growing:
            refuse(
                "reading a list in the loop that appends to it",
                "only its last items can be read, as in `[-2]`",
            )
        if self.kinds.seen and np.result_type(*(x for x, _ in self.kinds.seen)) not in (
            self.rows.dtype,
            object,
        ):
            refuse("a line that makes lists of different dtypes", "use arrays")
        return self.rows.copy()  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and -len(self.latest) <= key < 0 and not isinstance(self.latest[key], Unsure):
            return self.latest[key]
        if type(key) is int and -_FURTHEST <= key < -len(self.latest) and self.is_growing:
            current_trace().user.control.reach_back(self.place, -key)
        if isinstance(key, slice):
            refuse("a slice of a list that has grown in a loop", "make it an array first")
        item = self.array().freeze()[key]
        if item.is_scalar and all(is_weak for _, is_weak in self.kinds.seen):
            item.is_weak = True
        return item

    def __setitem__(self, key: Any, item: Any) -> None:
        row, dtype = self._noted(item), self.rows.dtype
        is_number = (
            not isinstance(key, slice | tuple) and not np.ndim(key) and self.rows.ndim == 1 and not row.ndim
        )
        if (
            self.is_growing
            or not is_number
            or dtype.char not in "dlD"
            or row.dtype.char not in (dtype.char, "l")
        ):
            refuse("this write into a list in a loop or a branch on values", "use an array")
        self.rows[key] = row
        if not all(isinstance(x, Unsure) for x in self.latest):
            self.latest = (Unsure("is the last of a list that has been written into"),) * len(self.latest)

    def __len__(self) -> int:
        return len(self.array())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array().freeze())

    def __eq__(self, other: object) -> NoReturn:
        refuse("comparing a list that has grown in a loop", "make it an array first")

    __hash__ = None  # type: ignore[assignment]
