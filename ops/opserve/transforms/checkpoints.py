"""A loop as two, one in the other. Backward runs the inner one again, so only its first values and its own
residuals are held."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.expr.sizes import is_given, usual
from opserve.operators.differences import is_floating
from opserve.operators.registry import registry
from opserve.operators.shapes import Hole
from opserve.operators.solver import Solver, has_holes
from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import COUNT, Loop, Nested, steps_in
from opserve.tracing.stand_in import as_stand_in
from opserve.tracing.trace import Trace
from opserve.transforms.bodies import called, recorded, tensor, traced_body
from opserve.transforms.edits import guessed
from opserve.transforms.residuals import is_quick

_FEWEST_TURNS = 8  # for which checkpoints save anything
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_CACHED = 8 << 20  # bytes of residuals, past which they go through main memory
_STREAMED = 2048  # bytes in a turn, from which that takes longer than the turn's scalar steps
_WORK_PER_SAVED = 12  # quick values that are computed while one goes there and back
_OPEN_TURNS = 1000  # that a loop is taken to have, if values end it
_FEW = 32  # elements

# What a loop would save in each turn, for the gradients of these of its inputs.
Residuals: TypeAlias = Callable[[Step, list[int]], Sequence[Symbol]]


def with_checkpoints(program: Program, wrt: Collection[Symbol], residuals_of: Residuals) -> Program:
    """For each loop whose residuals would pass the memory limit, or take longer to store than to compute."""
    varying, steps = set(wrt), []
    for step in program.steps:
        places = [at for at, x in enumerate(step.inputs) if x in varying and is_floating(x)]
        varying.update(step.outputs if places else ())
        is_loop = places and isinstance(step.call, Loop)
        length = _segment_length(step, partial(residuals_of, step, places)) if is_loop else None
        steps += [step] if length is None else _in_segments(step, length)
    if steps == program.steps:
        return program
    return with_checkpoints(replace(program, steps=steps), wrt, residuals_of)


def _turns_of(loop: Loop) -> Any:
    """None if it gets no checkpoints."""
    if not loop.is_conditional:
        return loop.turns
    calls = loop, *(x.call for x in loop.body.steps)
    return None if any(getattr(x, "is_segment", False) for x in calls) else _OPEN_TURNS


def _quick_work(loop: Loop) -> list[Symbol] | None:
    """The arrays that a turn computes, if that is so quick that running it twice may be worth a cache."""
    steps = loop.body.steps
    if loop.turns is None or loop.is_over_rows or any(isinstance(x.call, Nested) for x in steps):
        return None
    computed = [x for x in steps if not x.call.traits.moves and guessed(*x.outputs[0].shape) >= _FEW]
    return [x.outputs[0] for x in computed] if all(map(is_quick, computed)) else None


def _segment_length(step: Step, residuals: Callable[[], Sequence[Symbol]]) -> int | None:
    loop: Any = step.call
    body, turns, room = loop.body, _turns_of(loop), min(limits.memory, _MEMORY // 2) // 2
    pairs = zip([*body.inputs.values()][1 : 1 + loop.carried], step.reads[1:], strict=False)
    starts = [b for x, y in pairs for a, b in zip(x.shape, y.shape, strict=True) if has_holes(a)]
    if turns is None or not all(map(is_given, [turns, *starts])):
        return None
    unknown = max(starts, key=usual, default=0)  # a size that changes is taken to stay as it starts

    def size_of(symbols: Sequence[Symbol]) -> Any:
        shapes = ([unknown if has_holes(size) else size for size in x.shape] for x in symbols)
        return sum(math.prod(shape) * x.spec.dtype.itemsize for x, shape in zip(symbols, shapes, strict=True))

    steps, work = [x for x, _ in steps_in(body)], _quick_work(loop)
    most = room if work is None else min(room, _CACHED)
    values = [*body.inputs.values(), *(y for x in steps for y in x.outputs)]
    if not any(isinstance(x.call, Loop) for x in steps) and not turns * size_of(values) > most:
        return None  # a quick look, lest each loop be split twice
    each = size_of(residuals())
    if usual(each) < max(_STREAMED, usual(size_of(work or [])) / _WORK_PER_SAVED):
        most = room
    if not turns * each > most or turns < _FEWEST_TURNS:
        return None
    turns, each, state = usual(turns), max(usual(each), 1), usual(size_of(body.outputs[: loop.carried]))
    return max(2, min(round(math.sqrt(turns * state / each)), turns // 2, room // each // 2 + 1))


def _with_new_holes(symbols: Sequence[Symbol]) -> list[Spec]:
    return [Spec(tuple(Hole(False) if has_holes(n) else n for n in x.shape), x.dtype) for x in symbols]


def _in_segments(step: Step, length: int) -> list[Step]:
    loop: Any = step.call
    carried, inputs = loop.carried, [*loop.body.inputs.values()]
    states, captured = inputs[1 : 1 + carried], inputs[1 + carried :]

    def turn(number: Symbol, *rest: Symbol) -> list[Symbol]:
        return called(loop.body, [(tensor(number) + tensor(rest[-1])).symbol, *rest[:-1]])

    body = traced_body([*inputs, COUNT], turn)
    inner = Loop(body, carried, loop.is_conditional, None, _with_new_holes(states))
    inner.is_segment = True

    def segment(number: Symbol, *rest: Symbol) -> list[Any]:
        first = tensor(number) * length
        turns = np.minimum(tensor(rest[-1]) - first, length)
        *results, taken = recorded(inner, [turns.symbol, *rest[:-1], first.symbol])
        return [*results, tensor(taken)[None]]

    body = traced_body([COUNT, *_with_new_holes(states), *captured, COUNT], segment)
    count = None if loop.turns is None else (loop.turns + length - 1) // length
    outer = Loop(body, carried, loop.is_conditional, count, step.outputs[:carried])
    *joined, taken, own_count = (Symbol(*spec) for spec in outer.likes[carried:])
    joined = [x if y.is_given else y for x, y in zip(joined, step.outputs[carried:-1], strict=True)]
    with Solver(), Trace.extending([]) as trace, trace.as_part_of(step):
        most = -(-tensor(step.reads[0]) // length) if count is None else as_stand_in(count)
        results = [*step.outputs[:carried], *joined, taken, own_count]
        trace.adopt(Step(outer, [most.symbol, *step.reads[1:], step.reads[0]], results, step.origin))
        for x, y in zip([*joined, tensor(taken).sum().symbol], step.outputs[carried:], strict=True):
            if x is not y:  # it gets the shape that was known
                same = trace.bind(registry.builtins["np::reshape"], {"shape": y.shape}, 1)
                trace.adopt(Step(same, [x], [y], step.origin))
    return trace.steps
