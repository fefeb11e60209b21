"""What a rewritten function asks at each branch and loop; `tracing/python/statements.py` rewrites it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType, SimpleNamespace
from typing import Any

import numpy as np

from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.base.specs import Spec, is_fixed
from opserve.composites.control.flow import ENDLESS
from opserve.composites.control.following.branches import Branch
from opserve.composites.control.following.kinds import Fixed, joined
from opserve.composites.control.following.lists import Subscripted
from opserve.composites.control.following.loops import Rolling
from opserve.composites.control.following.regions import Region, Slot
from opserve.composites.control.following.sequences import indexed, lazy
from opserve.expr.nodes import PrimExpr
from opserve.operators.purposes import purpose
from opserve.operators.solver import has_holes
from opserve.program.form import Step, Symbol
from opserve.program.nested import can_nest
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import shown, users_line
from opserve.tracing.python.libraries import converted
from opserve.tracing.python.numbers import FEW, checked, weak
from opserve.tracing.python.placeholders import Grown
from opserve.tracing.python.statements import DRAINING, RESULT
from opserve.tracing.stand_in import apply, as_stand_in, is_stand_in
from opserve.tracing.trace import TooLong, Untraceable, current_trace, refuse

_MOST_UNROLLED = 3  # turns


@dataclass
class Lessons:
    """What one attempt at a trace has found out for the next."""

    unrolled: set[Any] = field(default_factory=set)  # loops, by their lines, that can't be rolled
    grown: dict[Any, Spec] = field(default_factory=dict)  # lists, by where they are made, with their items
    reaches: dict[Any, int] = field(default_factory=dict)  # how far from their ends those are read, if past 1
    needs_graphs: bool = False  # whether a body has a step that no program's body may have

    def __len__(self) -> int:
        return len(self.unrolled) + len(self.grown) + sum(self.reaches.values()) + self.needs_graphs


def truth(value: Any) -> Any:
    """A bool, or a stand-in for one."""
    value = value.array().shape[0] if type(value) is Grown else value
    if isinstance(value, PrimExpr):
        return weak(as_stand_in(value) != 0)
    if not is_stand_in(value) or value.known is not None:
        return bool(value)
    return weak(value if value.dtype == bool else value != 0)


class Control:
    """The hooks of one trace."""

    truth, lazy = staticmethod(truth), staticmethod(lazy)

    def __init__(self, inputs: Sequence[Symbol | None], lessons: Lessons) -> None:
        self.inputs, self.lessons = [*filter(None, inputs)], lessons
        self.is_native = purpose.get() in ("run", "derive") and not lessons.needs_graphs
        self.failure = SimpleNamespace(code=0)  # which of `_errors` has been raised first, from 1
        self.is_failing = False  # while an error's message is made, which can't show traced values
        self.regions: list[Region] = []
        self.rolling: list[Any] = []  # the lines of the loops that are being traced
        self._errors: dict[tuple[str, bool], int] = {}
        self._lists: dict[int, tuple[list[Any], Any]] = {}

    def frame(self, holder: Any) -> "Frame":
        return Frame(self, dict(zip(holder.__code__.co_freevars, holder.__closure__, strict=True)))

    def are_few(self, items: Any, *callees: Any) -> bool:
        """A short comprehension stays a list of its items, which may be sizes, or differ in kind."""
        if not all(any(x is y for y in (map, *DRAINING)) for x in callees):  # the user's, of the same name
            return True
        return (rows := indexed(items)) is None or (isinstance(rows.count, int) and rows.count <= FEW)

    def comparable(self, value: Any) -> Any:
        """For `==`, which a size answers at once, and so can't if it depends on values."""
        return weak(as_stand_in(value)) if isinstance(value, PrimExpr) and has_holes(value) else value

    def identical(self, first: Any, second: Any) -> bool:
        """For `is`. Where paths join, one stand-in takes the place of several arrays."""
        if is_stand_in(first) and is_stand_in(second) and first is not second:
            refuse("`is` between arrays, beside a loop or a branch on values,", "keep a flag")
        return first is second

    def negation(self, value: Any) -> Any:
        return weak(np.logical_not(value)) if is_stand_in(value := truth(value)) else not value

    def choose(self, test: Any, first: Any, second: Any) -> Any:
        frame = Frame(self, {"": (result := CellType(None))}, first, second)
        if frame.then(test, ()):
            result.cell_contents = first()
        if frame.otherwise():
            result.cell_contents = second()
        frame.join()
        return current_trace().user.seen(result.cell_contents)

    def both(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.choose(first, second, lambda: first)

    def either(self, first: Any, second: Callable[[], Any]) -> Any:
        return self.choose(first, lambda: first, second)

    def fail(self, make: Callable[[], Any]) -> None:
        """On a path that may not be taken, the error is noted, and raised if a run comes that way."""
        if not self.regions:
            raise make()
        self.is_failing = True  # a call that comes this way is run again by value, for the whole message
        error, self.is_failing = make(), False
        error = error() if isinstance(error, type) else error
        is_callers = isinstance(error, InvalidInput)
        problem = str(error) if is_callers else f"{shown(users_line())}: {type(error).__name__}: {error}"
        number, code = (
            self._errors.setdefault((problem, is_callers), len(self._errors) + 1),
            self.failure.code,
        )
        self.failure.code = weak(np.where(code == 0, number, code)) if is_stand_in(code) else code or number

    def nests(self, steps: Sequence[Step]) -> bool:
        """Whether a body is to be a program. If one can't be, the next attempt makes graphs of all."""
        if self.is_native and not can_nest(steps):
            self.lessons.needs_graphs = True
            self.rolling.clear()
            refuse("a loop or a branch around a plugin, a draw or float16", "")
        if not self.is_native and self.rolling and purpose.get() == "run":
            self.rolling.clear()
            refuse("a loop around a plugin, a draw or float16", "a call runs it as it is")
        return self.is_native

    def checked(self, outputs: list[Any]) -> list[Any]:
        """The outputs, which can't be had after a `raise`."""
        for (problem, is_callers), code in self._errors.items():
            is_right = as_stand_in(self.failure.code) != code
            outputs = [
                apply("np::checked", y, is_right, problem=problem, is_callers=is_callers) for y in outputs
            ]
        return outputs

    def as_arrays(self, value: Any) -> Any:
        """With an array for each list that has grown."""
        return converted(value, self._as_array) if self.lessons.grown else value

    def _as_array(self, value: Any) -> Any:
        """An empty list has no dtype or item shape, so a call that returns one is run again by value."""
        if type(value) is not Grown:
            return value
        rows = value.array()
        is_like_empty = rows.ndim == 1 and rows.dtype == float
        if is_like_empty or not has_holes(rows.shape[0]) or self.regions or not self.is_native:
            return rows
        return checked(rows, as_stand_in(rows.shape[0]) > 0, "the list is empty")

    def subscripted(self, items: Any) -> Any:
        return Subscripted(self, items) if type(items) in (list, tuple) else items

    def new_list(self, items: Any, place: Any) -> Any:
        place = (getattr(users_line(), "filename", None), place)
        if type(items) is list and place in self.lessons.grown:
            return Grown(items, self.lessons.grown[place], place, self.lessons.reaches.get(place, 1))
        self._lists[id(items)] = items, place
        return items

    def reach_back(self, place: Any, count: int) -> None:
        """The next attempt carries so many of this list's last items, or `ALL`."""
        self.lessons.reaches[place] = count
        self.rolling.clear()
        refuse("reading a list in the loop that appends to it", "")

    def keep_in_array(self, items: list[Any], item: Spec) -> None:
        """The next attempt makes this list a `Grown` of such items from the start."""
        if id(items) in self._lists and is_fixed(item.shape):
            self.lessons.grown[self._lists[id(items)][1]] = item
            self.rolling.clear()
        refuse(
            "this list, which changes its length or is indexed in a loop or a branch on values,",
            "begin it as [], and append arrays of one shape, or use an array",
        )


class Frame:
    """One call of a rewritten function."""

    def __init__(self, control: Control, cells: dict[str, CellType], *others: Any) -> None:
        self.control, self.cells, self.roots = control, cells, [*cells.values(), *others]
        self._branches: list[Any] = []

    def slots(self, names: Sequence[str]) -> set[Slot]:
        return {Slot(self.cells[name]) for name in names if name in self.cells}

    def begin(self) -> Region:
        self.control.regions.append(region := Region(self.roots))
        return region

    def end(self, changes: Any) -> list[Step]:
        return self.control.regions.pop().end(changes)

    def kind(self, slot: Slot, first: Any, second: Any) -> Any:
        """The two kinds joined. Before a `return`, there is no result to differ."""
        if slot in self.slots([RESULT]):
            first, second = (
                y if type(x) is Fixed and x.value is None else x
                for x, y in ((first, second), (second, first))
            )
        return joined(first, second)

    def then(self, test: Any, dead: Sequence[str]) -> bool:
        test = truth(test)
        self._branches.append(Branch(self, test, self.slots(dead)) if is_stand_in(test) else test)
        return bool(self._branches[-1])

    def otherwise(self) -> bool:
        if isinstance(branch := self._branches[-1], Branch):
            branch.turn()
        return branch is not True

    def join(self) -> None:
        if isinstance(branch := self._branches.pop(), Branch):
            branch.join()

    def result(self, has_returned: Any) -> Any:
        value = Slot(self.cells[RESULT]).get()
        if is_stand_in(truth(has_returned)) and value is not None:
            refuse("a function that returns a value on some paths only", "end it with a `return`")
        return current_trace().user.seen(value)

    def each(self, items: Any, stop: str, dead: Sequence[str]) -> Iterator[Any]:
        place, flag, rows = self._place(), Slot(self.cells[stop]), indexed(items)
        is_counted = rows is None or isinstance(rows.count, int)
        if rows is None or (
            is_counted and (rows.count <= _MOST_UNROLLED or place in self.control.lessons.unrolled)
        ):
            for item in current_trace().user.counted(items):
                if self.then(self.control.negation(flag.get()), dead):
                    yield item
                self.otherwise()
                self.join()
                if flag.get() is True:
                    break
            if rows is items:
                rows.require_unchanged()
            return
        rest = rows
        if is_counted:  # the first turn settles most types
            yield rows.item(0)
            rest = rows.rest()
        self.control.rolling.append(place if is_counted else None)
        if flag.get() is not True:
            yield from Rolling(self, rest.count, lambda: self.control.negation(flag.get()), dead).turns(
                lambda x: [rest.item(x)]
            )
        rows.require_unchanged()
        self.control.rolling.pop()

    def whilst(self, test: str, stop: str, dead: Sequence[str]) -> Iterator[bool]:
        """False is for the test, and True for the body."""
        flags = [Slot(self.cells[name]) for name in (test, stop)]

        def goes_on() -> Any:
            return self.control.both(self.control.negation(flags[1].get()), flags[0].get)

        yield False
        start = current_trace().unknown_count
        while (going := goes_on()) is True and (
            current_trace().unknown_count == start or self._is_unrolled()
        ):
            yield from (True, False)
        if going is not False:
            self.control.rolling.append(self._place() if going is True else None)
            yield from Rolling(self, ENDLESS, goes_on, dead).turns(lambda _: (True, False))
            self.control.rolling.pop()

    def _place(self) -> Any:
        line = users_line()
        return line and (line.filename, line.lineno)

    def _is_unrolled(self) -> bool:
        return self._place() in self.control.lessons.unrolled


def _closed(expansion: Expansion) -> Expansion:
    """A region puts back only what it can see. For shapes alone, a draw comes from nowhere too."""
    if (program := expansion.program) and purpose.get() != "infer":
        made = {*program.inputs.values(), *program.constants, *(x for y in program.steps for x in y.outputs)}
        if not made.issuperset([*program.outputs, *(x for step in program.steps for x in step.reads)]):
            refuse("a value that leaves a loop or a branch through a library's object", "use a variable")
    return expansion


def attempts(attempt: Callable[[Control], Any], inputs: Sequence[Symbol | None], lessons: Lessons) -> Any:
    """Try again for as long as a failure teaches something."""
    first: Exception | None = None
    while True:
        control, known = Control(inputs, lessons), len(lessons)
        try:
            return _closed(attempt(control))
        except Exception as error:
            if not isinstance(error, TooLong) and (
                loops := [x for x in control.rolling if x and x not in lessons.unrolled]
            ):
                lessons.unrolled.add(loops[-1])
                first = first or error
            if len(lessons) == known and isinstance(error, ShapeMismatch) and control.regions:
                raise Untraceable(f"an error on a path that may not be taken: {error}") from error
            if len(lessons) == known:
                raise (first if first and isinstance(error, TooLong) else error) from error.__cause__
