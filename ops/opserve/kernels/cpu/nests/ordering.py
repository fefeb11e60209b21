"""Searching and sorting inside a loop, in NumPy's order: NaN comes last."""

from typing import Any

from opserve.kernels.cpu.control import repeat_while
from opserve.kernels.cpu.nests.arrays import Array, Index, Registers, each, is_small, size_of
from opserve.kernels.cpu.nests.numbers import INT64, Number
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.nests.sweeps import ALONE
from opserve.kernels.cpu.staging import Cell, Condition, Int, where
from opserve.program.form import Step

_ORDERING = ("np::sort", "np::argsort", "np::searchsorted")
_SHORT = 128  # elements in a row, for which comparing all pairs is quicker than a call into Python


def is_ordering(step: Step) -> bool:
    dtypes = {x.spec.dtype for x in step.reads}
    is_plain = len(dtypes) == 1 and dtypes.pop().kind in "fiu"
    return step.op in _ORDERING and is_plain and not step.call.kwargs.get("kth")


def _precedes(x: Any, y: Any) -> Any:
    return (x < y) | (y.differs(y) & x.equals(x))


def search(scope: Scope, step: Step, table: Array, values: Array) -> Array:
    table, is_right = scope.settled(table), step.call.kwargs["side"] == "right"
    scope.frame.spend(size_of(values.shape) * 16)

    def one(index: Index) -> Number:
        sought, low, high = values.at(index), Cell(Int.of(0)), Cell(Int.of(table.shape[0]))
        for _ in repeat_while(lambda: low.value < high.value):
            entry = table.at([middle := (low.value + high.value) // 2])
            is_before = (~_precedes(sought, entry) if is_right else _precedes(entry, sought)).as_condition()
            low.value, high.value = (
                where(is_before, middle + 1, low.value),
                where(is_before, high.value, middle),
            )
        return Number(low.value.ir, INT64)

    result = Array(values.shape, INT64, one, {ALONE: None})
    return Registers(result) if is_small(result.shape) else scope.copied(result)


def is_short(scope: Scope, step: Step, data: Array) -> Condition:
    length = Int.of(data.shape[step.call.kwargs["axis"]])
    return (length <= _SHORT) & (length * size_of(data.shape) <= _SHORT**2)  # type: ignore[no-any-return]


def sort(scope: Scope, step: Step, data: Array) -> Array:
    """An element's place is the number of those that come before it. Counting them takes no branch."""
    axis, data = step.call.kwargs["axis"] % len(data.shape), scope.dense(data)
    room = scope.room(data.shape, step.specs[0].dtype)
    scope.frame.spend(size_of(data.shape) * data.shape[axis])
    for index in each(data.shape, is_outermost=False):
        before, after, place = index[:axis], index[axis + 1 :], Cell(Int.of(0))
        x, at = data.at(index), Number(Int.of(index[axis]).ir, INT64)
        for (other,) in each(data.shape[axis : axis + 1], is_outermost=False):
            y, is_earlier = data.at([*before, other, *after]), Number(Int.of(other).ir, INT64) < at
            place.value += (_precedes(y, x) | (is_earlier & ~_precedes(x, y))).as_int()
        room.put([*before, place.value, *after], x if step.op == "np::sort" else at)
    return room
