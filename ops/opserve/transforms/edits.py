"""Arrays that a body edits in place. Backward can have each version again, by undoing the writes."""

import math
from typing import Any, NamedTuple

from opserve.expr.sizes import is_given, usual
from opserve.operators.solver import Solver
from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import Branch, Loop, Nested
from opserve.tracing.stand_in import StandIn, apply
from opserve.tracing.trace import Trace

WRITES = ("np::scatter", "np::update_slice")
_SOME = 32  # for a size that only a run knows


def guessed(*sizes: Any) -> int:
    """Their product."""
    return math.prod(
        x if type(x) is int else max(usual(x), _SOME) if x is not None and is_given(x) else _SOME
        for x in sizes
    )


class Edit(NamedTuple):
    """A write, or a loop or a branch that makes some."""

    step: Step
    before: Symbol
    after: Symbol
    written: int  # elements, at a guess
    undoing: tuple[Step, ...] = ()  # of a write: one step takes what it overwrites, and one puts that back

    @property
    def bytes_written(self) -> int:
        return self.written * int(self.after.spec.dtype.itemsize)


class History(NamedTuple):
    last: Symbol
    edits: list[Edit]  # from the latest

    @property
    def first(self) -> Symbol:
        return self.edits[-1].before if self.edits else self.last

    @property
    def versions(self) -> list[Symbol]:
        return [self.last, *(edit.before for edit in self.edits)]

    @property
    def written(self) -> int:
        return sum(edit.written for edit in self.edits)


def history_of(body: Program, output: int) -> History:
    """As far back as it is made by edits."""
    history = History(body.outputs[output], [])
    for step in reversed(body.steps if history.last.is_given else ()):
        if history.first in step.outputs:
            if (edit := _edit(step, history.first)) is None or edit.before.spec != edit.after.spec:
                break
            history.edits.append(edit)
    return history


def edited_input(call: Nested, output: int) -> tuple[int, int] | None:
    """The input that an output is an edit of, if any is, and the elements written in a turn."""
    if isinstance(call, Loop) and (output >= call.carried or call.is_segment):
        return None
    histories = [history_of(body, output) for body in call.bodies]
    for at in [output + 1] if isinstance(call, Loop) else range(len(call.arguments)):
        if all(x.first is body.inputs[f"x{at}"] for x, body in zip(histories, call.bodies, strict=True)):
            return at, max(x.written for x in histories)
    return None


def _edit(step: Step, after: Symbol) -> Edit | None:
    if step.op in WRITES:
        undoing = _undoing(step)
        return Edit(step, step.reads[0], after, guessed(*undoing[0].outputs[0].shape), undoing)
    if isinstance(step.call, Loop | Branch) and (found := edited_input(step.call, step.outputs.index(after))):
        return Edit(step, step.reads[found[0]], after, found[1] * guessed(getattr(step.call, "turns", 1)))
    return None


def _undoing(write: Step) -> tuple[Step, Step]:
    kwargs = write.call.kwargs
    with Solver(), Trace.extending([]) as trace, trace.as_part_of(write):
        before, _, *indices = map(StandIn, write.reads)
        if write.op == "np::scatter":
            old, kwargs = (
                apply("np::gather", before, *indices, axis=kwargs["axis"]),
                {**kwargs, "combine": "set"},
            )
        else:
            old = apply("np::slice", before, **kwargs)
        apply(write.op, StandIn(write.outputs[0]), old, *indices, **kwargs)
    taking, putting = trace.steps
    return taking, Step(putting.call, putting.inputs, [write.reads[0]], write.origin)
