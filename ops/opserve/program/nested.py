"""Steps whose bodies are programs: a loop and a branch.

A body has an input for each of its step's, in order. Its sizes may be holes, each of which is known from the
first value that has it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from opserve.base.arrays import Array, to_host
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.expr.sizes import filled
from opserve.operators.call import Context
from opserve.operators.shapes import Dim, Hole
from opserve.operators.solver import has_holes
from opserve.program.form import Program, Step, Symbol
from opserve.program.interpreter import Interpreted
from opserve.program.routines import Routine

_DTYPES = "?bBhHiIlLqQfdFD"
COUNT = Spec((), np.dtype("int64"))


def body_of(inputs: Sequence[Symbol], steps: list[Step], outputs: Sequence[Symbol]) -> Program:
    return Program({f"x{at}": x for at, x in enumerate(inputs)}, steps, [*outputs]).pruned()


def can_nest(steps: Sequence[Step]) -> bool:
    """Whether they may be a body: our own, with no draws, on the usual dtypes and known ranks."""
    symbols = (x for step in steps for x in (*step.reads, *step.outputs))
    return all(x.call.is_all_ours and not (x.call.is_random or x.changes_state) for x in steps) and all(
        x.shape is not None and None not in x.shape and x.dtype is not None and x.dtype.char in _DTYPES
        for x in symbols
    )


class Nested(Routine):
    def __init__(self, name: str, bodies: Sequence[Program], likes: Sequence[Any]) -> None:
        self.bodies, self.likes = tuple(bodies), [Spec(x.shape, x.dtype) for x in likes]
        specs = [Symbol(*x).known_spec for x in self.likes]
        calls = [step.call for body in bodies for step in body.steps]
        super().__init__(name, len(bodies[0].inputs), specs, calls)
        self.trusted = self.operator.device_arrays = False  # never folded: it may take long
        self.has_effect = any(call.has_effect for call in calls)

    @cached_property
    def _interpreted(self) -> list[Interpreted]:
        return [*map(Interpreted, self.bodies)]

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        results = self._on_host([*map(to_host, inputs)], context._replace(xp=np))
        return [*map(context.xp.asarray, results)]

    def _on_host(self, inputs: list[Array], context: Context) -> list[Array]:
        raise NotImplementedError

    def giving(self, places: Collection[int]) -> tuple["Nested", list[int], list[int]]:
        """One that does only what these outputs need, and where its inputs and outputs are among ours."""
        raise NotImplementedError


class Block(Nested):
    """A body that is run once. Planners make it."""

    def __init__(self, body: Program) -> None:
        super().__init__("block", [body], body.outputs)

    def _on_host(self, inputs: list[Array], context: Context) -> list[Array]:
        return self._interpreted[0](dict(zip(self.arguments, inputs, strict=True)), context)


class Branch(Nested):
    """The first body if the first input is true, and else the second."""

    def __init__(self, bodies: Sequence[Program], likes: Sequence[Any]) -> None:
        super().__init__("branch", bodies, likes)

    def _on_host(self, inputs: list[Array], context: Context) -> list[Array]:
        return self._interpreted[not inputs[0]](dict(zip(self.arguments, inputs, strict=True)), context)

    def giving(self, places: Collection[int]) -> tuple[Nested, list[int], list[int]]:
        outputs = sorted(places)
        bodies = [_giving(body, outputs) for body in self.bodies]
        inputs = sorted({0}.union(*map(_read_by, bodies)))
        return (
            Branch([_taking(x, inputs) for x in bodies], [self.likes[at] for at in outputs]),
            inputs,
            outputs,
        )


class Loop(Nested):
    """At most as many turns as the first input says, for which the body gets the turn's number.

    The next inputs are `carried`: the body's first outputs are their next values. Its other outputs are
    pieces, which are joined along their first axes. The step's last output counts the turns taken.
    """

    body: Program
    is_segment = False  # of a longer loop; if so, backward runs it again in place of keeping its residuals
    is_over_rows = False  # whether its turns are the rows of a `map`, and may be taken several at once

    def __init__(
        self, body: Program, carried: int, is_conditional: bool, turns: Dim | None, likes: Sequence[Any]
    ) -> None:
        """`is_conditional` ends it once the first carried is false. `likes` are of at least the carried."""
        self.body, self.carried, self.is_conditional = body, carried, is_conditional
        self.turns = None if is_conditional or turns is None or has_holes(turns) else turns
        joined = [Spec((self._length(x.shape[0]), *x.shape[1:]), x.dtype) for x in body.outputs[len(likes) :]]
        super().__init__("loop", [body], [*likes, *joined, COUNT])

    def _length(self, piece: Dim) -> Dim:
        return Hole(fillable=False) if self.turns is None or has_holes(piece) else self.turns * piece

    def with_body(self, body: Program, carried: int, likes: Sequence[Any]) -> "Loop":
        loop = Loop(body, carried, self.is_conditional, self.turns, likes)
        loop.is_segment, loop.is_over_rows = self.is_segment, self.is_over_rows and not carried
        return loop

    def _on_host(self, inputs: list[Array], context: Context) -> list[Array]:
        carried, captured, turns, held = inputs[1 : 1 + self.carried], inputs[1 + self.carried :], 0, 0
        pieces = [
            [np.empty((0, *filled(x.shape[1:], context.sizes)), x.dtype)]
            for x in self.body.outputs[self.carried :]
        ]
        while turns < inputs[0] and (not self.is_conditional or carried[0]):
            given = zip(self.arguments, [np.array(turns, COUNT.dtype), *carried, *captured], strict=True)
            results = self._interpreted[0](dict(given), context)
            carried, turns = results[: self.carried], turns + 1
            for earlier, piece in zip(pieces, results[self.carried :], strict=True):
                earlier.append(piece)
                limits.check_memory(held := held + 2 * piece.nbytes + 128, "for its turns' results")
        return [*carried, *map(np.concatenate, pieces), np.array(turns, COUNT.dtype)]

    def giving(self, places: Collection[int]) -> tuple[Nested, list[int], list[int]]:
        count = len(self.body.outputs)
        wanted, outputs = {*places, *[0] * self.is_conditional} - {count}, None
        while outputs != sorted(wanted):
            body = _giving(self.body, outputs := sorted(wanted))
            wanted |= {at - 1 for at in _read_by(body) if 0 < at <= self.carried}
        carried = [at + 1 for at in outputs if at < self.carried]
        inputs = sorted({0, *carried, *_read_by(body)})
        loop = self.with_body(_taking(body, inputs), len(carried), [self.likes[at] for at in outputs])
        return loop, inputs, [*outputs, count]


def _giving(body: Program, outputs: Sequence[int]) -> Program:
    return trimmed(replace(body, outputs=[body.outputs[at] for at in outputs]))


def _read_by(body: Program) -> set[int]:
    """An input may be there only to tell a size."""
    read, holes = {*body.outputs, *(x for step in body.steps for x in step.reads)}, body.open_holes
    return {at for at, x in enumerate(body.inputs.values()) if x in read or not holes.isdisjoint(x.holes)}


def _taking(body: Program, inputs: Sequence[int]) -> Program:
    return body_of([body.inputs[f"x{at}"] for at in inputs], body.steps, body.outputs)


def steps_in(body: Program, is_repeated: bool = False) -> Iterator[tuple[Step, bool]]:
    for step in body.steps:
        yield step, is_repeated
        for inner in getattr(step.call, "bodies", ()):
            yield from steps_in(inner, is_repeated or isinstance(step.call, Loop))


def spread_through(body: Program, marked: set[Symbol]) -> None:
    """Mark all that is made from what is marked, in any turn of any inner loop."""
    count = 0
    while len(marked) > count:
        count = len(marked)
        _spread(body, marked)


def _spread(body: Program, marked: set[Symbol]) -> None:
    for step in body.steps:
        if not isinstance(step.call, Nested):
            marked.update(() if marked.isdisjoint(step.reads) else step.outputs)
            continue
        for inner in step.call.bodies:
            inputs = [*inner.inputs.values()]
            carried = inputs[1 : 1 + getattr(step.call, "carried", 0)]
            marked.update(x for x, given in zip(inputs, step.reads, strict=True) if given in marked)
            _spread(inner, marked)
            for sources, targets in (
                (inner.outputs, carried),
                (inner.outputs, step.outputs),
                (carried, step.outputs),
            ):
                marked.update(y for x, y in zip(sources, targets, strict=False) if x in marked)


def for_outputs(step: Step, wanted: Collection[Symbol]) -> Step:
    """A loop or a branch that does only what these of its outputs need."""
    assert isinstance(step.call, Nested)
    call, inputs, outputs = step.call.giving([at for at, x in enumerate(step.outputs) if x in wanted])
    return Step(call, [step.inputs[at] for at in inputs], [step.outputs[at] for at in outputs], step.origin)


def trimmed(program: Program) -> Program:
    """Pruned, also inside its loops and branches."""
    if not any(isinstance(step.call, Nested) for step in program.steps):
        return program.pruned()
    steps, read, holes = list[Step](), set(program.results), set[Any]()
    for step in reversed(program.pruned().steps):
        if isinstance(step.call, Nested):
            step = for_outputs(step, {x for x in step.outputs if x in read or not holes.isdisjoint(x.holes)})
        steps.append(step)
        read.update(step.reads)
        holes.update(step.holes)
    return replace(program, steps=steps[::-1]).pruned()
