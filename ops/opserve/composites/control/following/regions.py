"""What a stretch of a user's code changes, so that it can be traced, cut out, and undone."""

from __future__ import annotations

import gc
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from opserve.base.specs import Spec
from opserve.composites.control.following.kinds import (
    arrays_in,
)
from opserve.program.form import Step
from opserve.program.routines import Live
from opserve.tracing.owners import NEVER_FOLLOWED, STANDARD, USER, owner_of_class
from opserve.tracing.python.placeholders import Grown, Unsure
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse

UNSET = Unsure("may not have been set")


class Slot:
    """A variable, an item or an attribute. Or, with no key, the contents of an array."""

    def __init__(self, holder: Any, key: Any = None) -> None:
        self.holder, self.key = holder, key

    def __hash__(self) -> int:
        return hash((id(self.holder), self.key))

    def __eq__(self, other: Any) -> bool:
        return self.holder is other.holder and self.key == other.key

    def get(self) -> Any:
        if isinstance(self.holder, CellType):
            return UNSET if self.holder == CellType() else self.holder.cell_contents
        if is_stand_in(self.holder):
            return StandIn.of_input(self.holder.symbol)
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif is_stand_in(self.holder):
            self.holder.assign(value)
        else:
            self.holder[self.key] = value


class Region:
    """Begins now. `end` takes its steps out of the trace, and puts back all that it has changed."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._trace = trace = current_trace()
        for draft in [*trace.drafts.values()]:  # what NumPy itself does to one couldn't be undone
            draft.end_draft()
        trace.drafts.clear()
        self.reached = _reached([*roots, vars(trace.user.control.failure)])
        self._before = {slot: slot.get() for x in self.reached.values() for slot in _slots_of(x)}
        self._states = [(x, state) for x in self.reached.values() if (state := _state_of(x)) is not None]
        self._iterators = {key for key, x in self.reached.items() if hasattr(type(x), "__next__")}
        self._start, self._born, self._outer_journal = len(trace.steps), next(trace.clock), trace.journal
        self._journal: dict[int, Any] = {}
        trace.journal = self._journal

    def note_use(self, value: Any) -> None:
        """Nothing can see whether an iterator has moved on, or put it back."""
        if self._iterators and not self._iterators.isdisjoint(_reached([value])):
            refuse("an iterator that goes on in a loop or a branch on values", "count, or index an array")

    def is_older(self, stand_in: StandIn) -> bool:
        return stand_in.born < self._born

    def holders(self) -> Counter[int]:
        """How many slots now hold each array, or a view of it."""
        return Counter(id(x.root) for x in arrays_in(slot.get() for slot in self._before))

    def freeze_shared(self, values: Sequence[Any], own: Sequence[StandIn] = ()) -> list[bool]:
        """Whether each is an array that something else may hold too. Those can no longer be written."""
        holders = self.holders()

        def is_shared(x: StandIn) -> bool:
            is_outer = self.is_older(x.root) and not any(x is y for y in own)
            return holders[id(x.root)] > 1 or x.root.is_frozen or is_outer

        return [bool(arrays_in([x])) and is_shared(x) and x.freeze() is x for x in values]

    def changes(self) -> dict[Slot, Any]:
        """Each slot that has changed, with what it holds now."""
        for container, before in self._states:
            if isinstance(container, list) and len(container) != len(before):
                last = as_stand_in(container[-1] if container else self._before[Slot(container, 0)])
                self._trace.user.control.keep_in_array(container, Spec(last.shape, last.dtype))
            if _state_of(container) != before:
                kind = type(container).__name__
                refuse(f"this change to a {kind}, in a loop or a branch on values,", "use a list or an array")
        found = {slot: now for slot, before in self._before.items() if (now := slot.get()) is not before}
        written = (x for x, _ in [*self._journal.values()] if self.is_older(x) and x.root is x)
        return found | {Slot(x): Slot(x).get() for x in written}

    def end(self, changes: Iterable[Slot]) -> list[Step]:
        trace = self._trace
        for slot in changes:
            if not is_stand_in(slot.holder):
                slot.set(self._before[slot])
        for stand_in, state in self._journal.values():
            if self.is_older(stand_in):
                vars(stand_in).update(state)
        steps, trace.journal = trace.cut(self._start), self._outer_journal
        for step in steps:
            if isinstance(step.call, Live):  # its stand-in is kept for later
                trace.adopt(step)
        return [step for step in steps if not isinstance(step.call, Live)]


def _reached(pending: list[Any]) -> dict[int, Any]:
    """What is captured is watched otherwise."""
    found, user = dict[int, Any](), current_trace().user
    while pending:
        if id(value := pending.pop()) not in found and not user.is_captured(value):
            found[id(value)] = value
            pending += [*(slot.get() for slot in _slots_of(value)), *_parts_of(value)]
    return found


def _parts_of(value: Any) -> Iterable[Any]:
    """Apart from its slots."""
    kind: Any = type(value)
    if issubclass(kind, tuple | set | deque):
        return value  # type: ignore[no-any-return]
    if kind is FunctionType:
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value))
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if owner_of_class(value) == USER else ()
    owner = owner_of_class(kind)
    if (
        kind in (SimpleNamespace, Grown)
        or owner not in NEVER_FOLLOWED
        or "scipy.sparse" in str(kind.__module__)
    ):
        if getattr(kind, "__slots__", None):
            refuse(f"a {kind.__name__}, which has __slots__, beside a loop or a branch on values", "")
        return [getattr(value, "__dict__", None), kind]
    return gc.get_referents(value) if owner == STANDARD and callable(value) else ()  # as a method's object


def _slots_of(value: Any) -> list[Slot]:
    kind = type(value)
    if issubclass(kind, dict | list):
        return [Slot(value, key) for key in (value if issubclass(kind, dict) else range(len(value)))]
    return [Slot(value)] if kind is CellType else []


def _state_of(value: Any) -> Any:
    """What may change in it, apart from its slots, and couldn't be carried."""
    kind = type(value)
    if issubclass(kind, list):
        return range(len(value))
    if issubclass(kind, dict | set | deque):
        return [*map(id, value)]
    if issubclass(kind, type) and owner_of_class(value) == USER:
        return [*map(id, vars(value).values())]
    if issubclass(kind, np.ndarray):
        return value.tobytes()
    return bytes(value) if kind in (bytearray, memoryview) else None
