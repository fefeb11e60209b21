"""A list or a tuple under a subscript, which may be a traced number."""

from functools import reduce
from typing import Any

import numpy as np

from opserve.base.specs import Spec
from opserve.composites.control.following.kinds import Kind, joined, kind_of
from opserve.tracing.python.numbers import FEW, weak
from opserve.tracing.stand_in import as_stand_in, is_stand_in


def _is_traced_index(key: Any) -> bool:
    return is_stand_in(key) and key.known is None and not key.ndim and key.dtype.kind in "iu"


class Subscripted:
    """What it can't take is left to the list, which refuses a traced index."""

    def __init__(self, control: Any, items: Any) -> None:
        self._control, self._items = control, items

    def _kind(self, key: Any, *more: Any) -> Kind | None:
        """That of all items, if they are numbers and the key is a traced integer."""
        is_slice = type(key) is slice
        if not (any(map(_is_traced_index, (key.start, key.stop) if is_slice else [key])) and self._items):
            return None
        kind = reduce(joined, map(kind_of, (*self._items, *more)))
        if type(kind) is Kind and (is_slice or not kind.is_scalar):
            self._control.keep_in_array(self._items, Spec(kind.shape, kind.dtype))
        return kind if type(kind) is Kind else None

    def __getitem__(self, key: Any) -> Any:
        if not (kind := self._kind(key)):
            return self._items[key]
        if len(self._items) > FEW and any(map(is_stand_in, self._items)):
            self._control.keep_in_array(self._items, Spec((), kind.dtype))
        item = as_stand_in([*self._items]).astype(kind.dtype)[key]
        return weak(item) if kind.is_weak else item

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (kind := self._kind(key, value)):
            self._items[key] = value
            return
        if len(self._items) > FEW:
            self._control.keep_in_array(self._items, Spec((), kind.dtype))
        place = as_stand_in(np.arange(len(self._items)))[key]
        for at, old in enumerate(self._items):
            item = np.where(place == at, value, old).astype(kind.dtype)[()]
            self._items[at] = weak(item) if kind.is_weak else item

    def __delitem__(self, key: Any) -> None:
        del self._items[key]
