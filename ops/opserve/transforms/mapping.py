"""`mapped`: a program for one row, as a program for many.

A step whose operator has a rule becomes a step or two on all the rows. Any other is run for each row.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import is_text
from opserve.base.errors import note_fallback
from opserve.operators.batch import Batch, folded_into_rows, leading
from opserve.operators.solver import Solver
from opserve.program.form import Program, Step, Symbol, blame, new_step
from opserve.program.nested import COUNT, Loop, Nested, can_nest
from opserve.program.verifier import transform
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace, current_trace
from opserve.transforms.bodies import called, recorded, row, traced_body
from opserve.transforms.chain import Map, applied
from opserve.transforms.opaque import Deferred, Pullback, Rows


@transform
def mapped(program: Program, names: Sequence[str], count: int, draws_alike: bool = False) -> Program:
    """These inputs, and all results, get a leading axis. Row r draws with the run's seed plus r."""
    rows = {x: Symbol((count, *x.shape), x.dtype) for x in map(program.inputs.__getitem__, names)}
    inputs = {name: rows.get(x, x) for name, x in program.inputs.items()}
    with Solver(), Trace.extending([]) as trace:
        if is_in_loop := _needs_row_loop(program := program.pruned(), rows):
            rows |= {
                x: y for x, y in zip(program.results, _in_row_loop(program, rows, count), strict=True) if y
            }
        for step in () if is_in_loop else program.steps:
            if rows.keys().isdisjoint(step.reads) and (draws_alike or not step.call.is_random):
                trace.adopt(step)
                continue
            with blame(step.origin), trace.as_part_of(step):
                tensors = [x and StandIn.of_input(rows.get(x, x)) for x in step.inputs]
                batch = Batch(step.call, count, tensors, [x in rows for x in step.inputs], step.specs)
                results = _at_once(step, batch, draws_alike) or _row_by_row(step, batch, draws_alike)
            rows.update(zip(step.outputs, (as_stand_in(x).symbol for x in results), strict=True))

        def stacked(symbol: Symbol) -> Symbol:
            if symbol not in rows and is_text(symbol.dtype):  # which no built-in takes
                same = Symbol(*symbol.spec)
                return Rows(Program({"x": same}, [], [same]), [], count, True).record([symbol])[0]
            return rows.get(symbol) or np.broadcast_to(StandIn(symbol), (count, *symbol.shape)).symbol  # type: ignore[attr-defined]

        outputs, states = [*map(stacked, program.outputs)], {k: stacked(x) for k, x in program.states.items()}
    return Program(inputs, trace.steps, outputs, states).pruned()


applied.register(Map, lambda link, program: mapped(program, link.names, link.count, link.draws_alike))


def _needs_row_loop(program: Program, mapped: Collection[Symbol]) -> bool:
    """Whether a loop or a branch depends on the rows. All that does is then compiled with it."""
    varying, steps = set(mapped), []
    for step in program.steps:
        if not varying.isdisjoint(step.reads):
            varying.update(step.outputs)
            steps.append(step)
    return any(isinstance(step.call, Nested) for step in steps) and can_nest(steps) and not program.is_random


def _symbols(tensors: Sequence[Any]) -> list[Symbol | None]:
    return [None if x is None else x.symbol for x in tensors]


def _at_once(step: Step, batch: Batch, draws_alike: bool) -> Sequence[Any] | None:
    call = step.call
    if isinstance(call, Deferred):
        count = len(call.call.inputs)
        if any(batch.is_mapped[:count]) or (call.is_random and not draws_alike):
            return None
        added = batch._replace(inputs=batch.inputs[count:], is_mapped=batch.is_mapped[count:])
        inputs = [*batch.inputs[:count], *added.whole()]
        return [*map(StandIn, call.for_rows(batch.count).record(_symbols(inputs)))]
    if call.is_random or step.changes_state or not call.trusted:
        return None
    if isinstance(call, Pullback):
        return _backward_at_once(call, batch)
    results = call.guard(call.own.on_batch, call.env, batch)
    return [results] if isinstance(results, StandIn) else results


def _backward_at_once(call: Pullback, batch: Batch) -> Sequence[Any] | None:
    """If a layer takes each of its images on its own, so does the gradient of its data."""
    forward, (_, is_mapped, _) = call.primal, call.parts(batch.is_mapped)
    if getattr(forward.call.own, "options", {}).get("maps") is leading:  # as then its backward does
        data, likes = (
            [Symbol((batch.count, *x.shape), x.dtype) for x in xs] for xs in (forward.reads, forward.results)
        )
        whole = Pullback(new_step(forward.call, data, likes, None), call.wrt)
        return [*map(StandIn, current_trace().add(whole, _symbols(batch.whole()), whole.specs))]
    shapes = [None if x is None else x.shape for x in forward.inputs]
    if call.wrt != forward.call.arguments[:1] or any(is_mapped[1:]):
        return None
    if not forward.call.own.keeps_rows(forward.call.env, shapes):
        return None

    def backward(*tensors: Any) -> list[StandIn]:
        data, *likes = (
            Symbol((batch.count * x.shape[0], *x.shape[1:]), x.dtype)
            for x in (forward.reads[0], *forward.results)
        )
        joined = Pullback(new_step(forward.call, [data, *forward.inputs[1:]], likes, None), call.wrt)
        return [*map(StandIn, current_trace().add(joined, _symbols(tensors), joined.specs))]

    count = len(forward.results)
    is_weight = [count < at < count + len(forward.inputs) for at in range(len(batch.inputs))]
    return folded_into_rows(batch, is_weight, backward)


def _row_by_row(step: Step, batch: Batch, draws_alike: bool) -> Sequence[StandIn]:
    call = step.call
    once = new_step(
        call, [x and Symbol(*x.spec) for x in step.inputs], step.results, step.origin, step.stream
    )
    inputs = {f"x{at}": x for at, x in enumerate(once.inputs) if x is not None}
    names = [f"x{at}" for at, is_mapped in enumerate(batch.is_mapped) if is_mapped]
    rows = Rows(Program(inputs, [once], once.outputs), names, batch.count, draws_alike)
    rows.reason = "each row has its own draws" if call.is_random else "it has no rule for many rows"
    if call.trusted:
        note_fallback(f"{call.operator.name} is run for each row", rows.reason)
    return [*map(StandIn, rows.record([x.symbol for x in batch.inputs if x is not None]))]


def _in_row_loop(program: Program, rows: dict[Symbol, Symbol], count: Any) -> list[Symbol | None]:
    """Record all that depends on some inputs as a loop over their rows. Gives the results that do."""
    varying, inside, trace = set(rows), [], current_trace()
    for step in program.steps:
        if varying.isdisjoint(step.reads) and not any(
            not step.holes.isdisjoint(x.holes) for x in varying if step.holes
        ):
            trace.adopt(step)
        else:
            inside.append(step)
            varying.update(step.outputs)
    results = [x for x in dict.fromkeys(program.results) if x in varying]
    inner = Program({}, inside, results)
    earlier = [*program.inputs.values(), *(x for step in trace.steps for x in step.outputs)]
    read = {x for step in inside for x in step.reads}
    outer = [
        x for x in earlier if x not in varying and (x in read or not inner.open_holes.isdisjoint(x.holes))
    ]
    inner.inputs = {f"x{at}": x for at, x in enumerate([*rows, *outer])}

    def one(at: Symbol, *inputs: Symbol) -> list[Any]:
        own = [row(x, StandIn(at)).symbol for x in inputs[: len(rows)]]
        return [StandIn(x)[None] for x in called(inner, [*own, *inputs[len(rows) :]])]

    loop = Loop(traced_body([COUNT, *rows.values(), *outer], one), 0, False, count, [])
    loop.is_over_rows = True
    stacks = dict(
        zip(results, recorded(loop, [as_stand_in(count).symbol, *rows.values(), *outer]), strict=False)
    )
    return [*map(stacks.get, program.results)]
