"""What a user's variable holds where a loop or a branch on values has left no ordinary value."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from opserve.base.arrays import DType
from opserve.base.specs import Spec
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import refuse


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
    """A list whose length depends on values. Its items are the rows of an array."""

    def __init__(self, items: list[Any], item: Spec) -> None:
        self.rows: Any = as_stand_in(np.zeros((0, *item.shape), item.dtype))
        self.last: Any = Unsure("is the last of a list that may be empty")
        self.is_growing = False  # if so, `rows` has only those of this turn of a loop
        self.kinds = _Kinds()
        for x in items:
            self.append(x)

    def append(self, item: Any) -> None:
        for array in item if isinstance(item, list | tuple) else [item]:
            if is_stand_in(array) and not array.is_scalar:
                array.freeze()  # the list would see a later write
        row, is_weak = as_stand_in(item), item.is_weak if is_stand_in(item) else not hasattr(item, "shape")
        self.kinds.seen.add((np.dtype(object) if isinstance(item, list | tuple) else row.dtype, is_weak))
        self.rows, self.last = np.concatenate([self.rows, row[None]]), item

    def extend(self, items: Any) -> "Grown":
        for item in items:
            self.append(item)
        return self

    __iadd__ = extend

    def array(self) -> StandIn:
        if self.is_growing:
            refuse("reading a list in the loop that appends to it", "only its last item can be read")
        return self.rows.copy()  # type: ignore[no-any-return]

    def __getitem__(self, key: Any) -> Any:
        if type(key) is int and key == -1 and not isinstance(self.last, Unsure):
            return self.last
        if isinstance(key, slice):
            refuse("a slice of a list that has grown in a loop", "make it an array first")
        return self.array().freeze()[key]

    def __len__(self) -> int:
        return len(self.array())

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array().freeze())

    def __eq__(self, other: object) -> NoReturn:
        refuse("comparing a list that has grown in a loop", "make it an array first")

    __hash__ = None  # type: ignore[assignment]
