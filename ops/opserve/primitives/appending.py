"""Appending rows in time that doesn't grow with those that there are, as for a decoder's cache."""

import threading
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opserve.base.arrays import Array, Namespace
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.base.limits import limits
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Shape, merge, require_rank, show

APPEND = "np::append"
_GROWTH = 1.5

# Arrays with rows to spare, by the id and the length of the one view that may go on in each.
_rooms: WeakValueDictionary[tuple[int, int], Array] = WeakValueDictionary()
_claiming = threading.Lock()


def _room_after(data: Array, length: int) -> Array | None:
    with _claiming:
        room = _rooms.pop((id(data.base), len(data)), None)
    is_its_start = room is not None and room[: len(data)].__array_interface__ == data.__array_interface__
    return room if is_its_start and len(room) >= length else None


@builtin(APPEND, accepts="anything")
def append(data: Array, rows: Array, *, xp: Namespace) -> Array:
    """The data, and then more rows. Where the data is an earlier result, only the new rows are written."""
    if data.dtype != rows.dtype:
        raise InvalidInput(f"rows of {rows.dtype} can't follow rows of {data.dtype}")
    if xp is not np:
        return xp.concatenate([data, rows])
    length = len(data) + len(rows)
    if (room := _room_after(data, length)) is None:
        limits.check_memory(int(_GROWTH * (data.nbytes + rows.nbytes)))
        room = np.empty((int(_GROWTH * length), *data.shape[1:]), data.dtype)
        room[: len(data)] = data
    room[len(data) : length] = rows
    _rooms[id(room), length] = room
    return room[:length]


@append.register_shape
def _(data: Shape, rows: Shape) -> Any:
    require_rank(data, "data", at_least=1)
    if not rows or (rest := merge(data[1:], rows[1:])) is None:
        raise ShapeMismatch(f"the rows of {show(rows)} can't follow those of {show(data)}")
    return (data[0] + rows[0], *rest)


append.register_backward(lambda grad, data_shape: [grad[: data_shape[0]], grad[data_shape[0] :]])
