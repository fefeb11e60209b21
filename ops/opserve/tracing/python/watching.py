"""What one trace notices of a user's code: the arrays that it meets, its effects, and where values leave."""

from collections import deque
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from traceback import FrameSummary
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import ShapeMismatch
from opserve.operators.differences import is_floating
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Step, Symbol
from opserve.program.routines import Live
from opserve.tracing.functions.conversions import Joiner
from opserve.tracing.owners import (
    users_line,
)
from opserve.tracing.python import (
    effects,
    slicing,  # noqa: F401 (it registers itself)
)
from opserve.tracing.python.captures import Captures, is_live, promised
from opserve.tracing.python.libraries import (
    converted,
    undrafted,
)
from opserve.tracing.python.placeholders import Unsure
from opserve.tracing.stand_in import StandIn, is_stand_in
from opserve.tracing.trace import Trace, refuse

_COMPARING = ("np::less", "np::less_equal", "np::greater", "np::greater_equal", "np::sign")
GLOBAL_GENERATOR = np.random.rand.__self__  # type: ignore[attr-defined]


class Watching:
    """One trace of a user's code. Without `captures`, the trace is meant to freeze whatever the code sees."""

    def __init__(self, trace: Trace, captures: Captures | None, reads_live: bool = False) -> None:
        self._trace, self._captures, self._reads_live = trace, captures, reads_live
        self._captured = captures.found if captures else {}
        self._arrays: dict[int, tuple[Array, StandIn]] = {}  # those that were there before the code met them
        self._seeded: dict[int, Any] = {}  # generators that give the same draws in every run
        self.draws: FrameSummary | None = None  # where it has used another
        # If so, no one will run the trace. It shows nothing, and what it draws or searches for is unknown.
        self.only_shapes = False
        self.has_loss_layer = False
        self.is_strict = False  # whether np.errstate may raise
        self.escapes: dict[Symbol, tuple[FrameSummary | None, str]] = {}  # where each left, and for what
        self.comparisons: dict[Step, FrameSummary | None] = {}
        self.control: Any = None  # the hooks for loops and branches on values, if it may have those
        self.searching: list[Step] = []  # comparisons with the floating state of such a loop
        self.spelled: dict[
            Step | None, list[Step]
        ] = {}  # for each such step, how its values depend on others
        self.texts: list[StandIn] = []  # that have been written as text
        trace.user = self

    def seen(self, value: Any) -> Any:
        """Every array is a stand-in, since a traced value may yet be written into it."""
        if type(value) is Unsure:
            value.refuse()
        if StandIn.can_draft(value):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._stand_in_for(value)
            return self._arrays[id(value)][1]
        if id(value) in self._captured and effects.changes_when_read(value):
            self._effect(f"reading a captured {type(value).__name__}, which changes it,")
        for region in self.control.regions if self.control else ():
            region.note_use(value)
        return Joiner(value) if value is np.r_ or value is np.c_ else value

    def met(self, value: Any) -> StandIn | None:
        """The stand-in of an array that has reached a traced step by a way that isn't followed."""
        is_met = id(value) in self._arrays or id(value) in self._captured
        return self.seen(value) if is_met and StandIn.can_draft(value) else None

    def _stand_in_for(self, array: Array) -> StandIn:
        stand_in = self._drafted(array)
        if self.control and self.control.regions:  # it is older than they are, and they can't undo a draft
            stand_in.born = -1
            stand_in.end_draft()
        return stand_in

    def _drafted(self, array: Array) -> StandIn:
        if self._trace.on_values or not (self._captures and id(array) in self._captured):
            return StandIn.of_array(array)
        if self._reads_live and is_live(array):
            self._captures.read_live(array)
            return StandIn(self._trace.add(live := Live(array), [], live.specs)[0], array.flags.c_contiguous)
        if id(array) in promised:  # a copy for each trace would stay until the collector next runs
            (view := array.view()).flags.writeable = False
            return StandIn.of_array(view)
        return StandIn.of_array(array.copy("K"))

    def is_captured(self, value: Any) -> bool:
        return id(value) in self._captured

    def finish(self) -> None:
        """What it has written into captured arrays is an effect. On values, that is carried out."""
        for array, stand_in in self._arrays.values():
            if self._trace.on_values:
                if stand_in.draft is None and _has_changed(array, stand_in):
                    if any(x is not array and np.shares_memory(x, array) for x, _ in self._arrays.values()):
                        refuse(
                            "a write into one of two captured views of an array", "capture only their base"
                        )
                    array[...] = stand_in.plain()
            elif id(array) in self._captured and _has_changed(array, stand_in):
                self._effect("a write into a captured array")
        if self._captures and self._trace.on_values:
            self._captures.replace(lambda x: converted(x, lambda y: y.plain() if is_stand_in(y) else y))

    def left(self, value: Any, what: str) -> Any:
        """The value for code that can't be followed. Its gradient is lost there."""
        if not is_stand_in(value):
            return value
        if value.known is None:
            if not self._trace.on_values:
                refuse(what, "it isn't among the functions that the manual lists")
            self.escapes.setdefault(value.symbol, (users_line(), what))
        return value.plain()

    def _effect(self, what: str) -> None:
        if self._captures and not self._trace.on_values:
            refuse(what, "it would happen only once")

    def _refuse_repeating(self, what: str) -> None:
        if self.control and self.control.regions:
            refuse(f"{what} in a loop or a branch on values", "it would be used only once")

    def include(self, function: Any) -> None:
        """A traced operator that is found by its name has captures too."""
        if self._captures:
            self._captures.include(function)

    def note(self, step: Step) -> None:
        """A step is about to be recorded, whose results aren't known."""
        if step.call.is_loss_head:  # a flat plugin ignores its outputs' gradients too, but it reads nothing
            self.has_loss_layer |= step.call.trusted or any(step.call.dependency() or ())
        if step.op in _COMPARING and any(map(is_floating, step.reads)):
            self.comparisons[step] = users_line()
        if self.is_strict and isinstance(step.call.own, Elementwise):  # our own steps never raise for a NaN
            step.call.own.forward(step.call.env, [x.contents for x in step.reads], [])

    def is_unseeded(self, has_drawn: bool) -> bool:
        """Whether a change in the global generators means draws that the code hasn't seeded."""
        return has_drawn and id(GLOBAL_GENERATOR) not in self._seeded

    def trust(self, generator: Any) -> Any:
        return self._seeded.setdefault(id(generator), generator)

    def changing(self, target: Any) -> Any:
        if id(target) in self._captured:
            self._effect("a change to a captured object")
        if isinstance(target, Iterator):
            self._refuse_repeating("an iterator")
        return target

    def added_to(self, target: Any, value: Any) -> Any:
        if isinstance(target, list | dict | set | deque):
            self.changing(target)
        return value

    def told_apart(self, value: Any) -> Any:
        """`is True` and `case float()` would see the stand-in itself."""
        is_number = is_stand_in(value) and value.is_scalar
        return value.value("a `match` or an `is` on a traced number") if is_number else value

    undrafted = staticmethod(lambda value: converted(value, undrafted))

    @contextmanager
    def trying(self) -> Iterator[None]:
        """A compiled step raises too late for an `except`."""
        trace, count = self._trace, self._trace.unknown_count
        try:
            yield
        except ShapeMismatch:
            count = -1  # NumPy's own error has another class
            raise
        finally:
            if self._captures and not trace.on_values and trace.unknown_count > count:
                refuse("`try` around work on traced values", "what it catches depends on them")

    def counted(self, items: Any) -> Iterable[Any]:
        """A loop that would be too long to unroll is given up once that can be told."""
        if self._trace.on_values or not isinstance(items, Sized):
            return items  # type: ignore[no-any-return]
        return self._counted(items, len(items))

    def _counted(self, items: Any, count: int) -> Iterator[Any]:
        trace, before = self._trace, 0
        for number, item in enumerate(items):
            if number in (2, 10):  # the first may do more than the rest
                before = before or trace.unknown_count
                trace.check_length((trace.unknown_count - before) * (count - number) // 8)
            yield item


def unknown_like(value: Any) -> StandIn:
    result = StandIn.of_input(Symbol(np.shape(value), np.result_type(value)))
    result.is_scalar, result.is_weak = not isinstance(value, np.ndarray), type(value) in (int, float)
    return result


def _has_changed(array: Array, stand_in: StandIn) -> bool:
    if stand_in.draft is not None:
        return bool(stand_in.draft.tobytes() != array.tobytes())
    source = stand_in.symbol.source
    if source and isinstance(source.call, Live):
        return source.call.array is not array
    return source is not None or bool(stand_in.plain().tobytes() != array.tobytes())
