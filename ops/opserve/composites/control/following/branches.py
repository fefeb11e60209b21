"""Both sides of a branch, each in a region of its own, and then one value for all that either has changed."""

import itertools
from typing import Any

import numpy as np

from opserve.composites.control.following.bodies import as_graph, as_program, from_outside, links, pruned
from opserve.composites.control.following.kinds import (
    Kind,
    arrays_in,
    kind_of,
    rebuilt,
    symbol_as,
    tensors_in,
)
from opserve.composites.control.following.regions import UNSET, Slot
from opserve.operators.differences import is_floating
from opserve.operators.function import as_list
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Step, Symbol
from opserve.program.nested import Branch as NativeBranch
from opserve.program.nested import Nested
from opserve.tracing.dispatch import elementwise
from opserve.tracing.stand_in import StandIn, apply, is_stand_in
from opserve.tracing.trace import current_trace

_SMALL = 64  # elements, up to which both sides of a branch are simply computed
_HARMLESS = (
    "np::cast",
    "np::reshape",
    "np::squeeze",
    "np::expand_dims",
    "np::slice",
    "np::update_slice",
    "Concat",
)


class Branch:
    def __init__(self, frame: Any, test: StandIn, dead: set[Slot]) -> None:
        self._frame, self._test, self._dead = frame, test.symbol, dead
        self._arms: list[tuple[dict[Slot, Any], list[Step], set[int]]] = []
        self._region = frame.begin()

    def turn(self) -> None:
        self._end_arm()
        self._region = self._frame.begin()

    def _end_arm(self) -> None:
        for slot in self._dead:
            slot.set(UNSET)
        changes = self._region.changes()
        arrays = arrays_in(changes.values())
        shared = {id(x) for x in itertools.compress(arrays, self._region.freeze_shared(arrays))}
        # Their values are taken now, before what they are views of is put back.
        kept = {slot: _snapshot(x, shared) for slot, x in changes.items() if slot not in self._dead}
        self._arms.append((kept, self._frame.end(changes), shared))

    def join(self) -> None:
        self._end_arm()
        trace, slots = (
            current_trace(),
            [*dict.fromkeys(slot for changes, *_ in self._arms for slot in changes)],
        )
        sides = [
            [changes[slot] if slot in changes else slot.get() for slot in slots] for changes, *_ in self._arms
        ]
        kinds = [
            self._frame.kind(slot, *map(kind_of, pair)) for slot, *pair in zip(slots, *sides, strict=True)
        ]
        bodies, values = [], []
        for (changes, steps, _), side in zip(self._arms, sides, strict=True):
            for slot, value in zip(slots, side, strict=True):
                for array in () if slot in changes or is_stand_in(slot.holder) else arrays_in([value]):
                    array.freeze()  # on this path, the name still has it
            pairs = [x for pair in zip(kinds, side, strict=True) for x in tensors_in(*pair)]
            start = len(trace.steps)
            for step in steps:
                trace.adopt(step)
            outputs = [symbol_as(*pair) for pair in pairs]
            bodies.append((pruned(trace.cut(start), outputs), outputs))
            values.append([x for _, x in pairs])
        results = self._merged(bodies, [kind for kind, _ in pairs])
        for result, *options in zip(results, *values, strict=True):
            result.is_frozen = any(x.root.is_frozen for x in arrays_in(options))
        tensors = iter(results)
        for slot, kind in zip(slots, kinds, strict=True):
            slot.set(rebuilt(kind, tensors))
        for slot in self._dead:
            slot.set(UNSET)

    def _merged(self, bodies: list[tuple[list[Step], list[Symbol]]], kinds: list[Kind]) -> list[StandIn]:
        trace, ((first, firsts), (second, seconds)) = current_trace(), bodies
        same = {at: x for at, (x, y) in enumerate(zip(firsts, seconds, strict=True)) if x is y}
        if all(map(_is_harmless, (*first, *second))) and all(None not in kind.shape for kind in kinds):
            for step in (*first, *second):
                trace.adopt(step)
            pairs = zip(map(StandIn, firsts), map(StandIn, seconds), strict=True)
            chosen = [
                same.get(at) or elementwise("where", StandIn(self._test), *x).symbol
                for at, x in enumerate(pairs)
            ]
            return [kind.like(x) for kind, x in zip(kinds, chosen, strict=True)]
        if not kinds:
            return []
        read = dict.fromkeys(x for steps, outputs in bodies for x in from_outside(steps, outputs, ()))
        control, steps = trace.user.control, [*first, *second]
        # On its own, a branch runs the plan of either side, with all its kernels.
        if (control.rolling or any(isinstance(x.call, Nested) for x in steps)) and control.nests(steps):
            test, likes = Symbol(*self._test.spec), [kind.stand_in().symbol for kind in kinds]
            call = NativeBranch(
                [as_program(steps, [test, *read], outputs) for steps, outputs in bodies], likes
            )
            results = [*map(StandIn, trace.add(call, [self._test, *read], likes))]
        else:
            named = {f"outer{at}": x for at, x in enumerate(read)}
            graphs = {
                key: as_graph(steps, named, outputs)
                for key, (steps, outputs) in zip(("if_true", "if_false"), bodies, strict=True)
            }
            results = as_list(
                apply("np::branch", *map(StandIn, (self._test, *read)), captured=tuple(named), **graphs)
            )
        merged = [kind.stand_in(x.symbol) for kind, x in zip(kinds, results, strict=True)]
        ends = [x.symbol for x in merged]
        trace.user.spelled[ends[0].source] = [*first, *second, *links(ends, firsts, seconds)]
        return [
            kind.like(same[at]) if at in same and same[at].digest else x
            for at, (kind, x) in enumerate(zip(kinds, merged, strict=True))
        ]


def _snapshot(value: Any, shared: set[int]) -> Any:
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)([_snapshot(x, shared) for x in value])
    if not is_stand_in(value):
        return value
    twin = kind_of(value).like(value.symbol)
    twin.is_frozen = id(value) in shared
    return twin


def _is_harmless(step: Step) -> bool:
    """Whether it is cheap, can't fail, and passes on no NaN to the gradient where its result isn't used."""
    is_small = all(x.is_static and np.prod(x.shape) <= _SMALL for x in step.outputs)
    is_elementwise = isinstance(step.call.own, Elementwise) and step.op != "np::power"
    return is_small and (
        is_elementwise or step.op in _HARMLESS or (step.op == "np::power" and is_floating(step.outputs[0]))
    )
