"""Derivatives of loops and branches. A body is transformed like any program, and wrapped in its step again.

In reverse mode a body is split in two. The first part also gives the values that the second will read, its
*residuals*, and a loop joins those of all its turns. Taking an element needs only its index for that, so an
array that a loop fills in place is never saved whole.
"""

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.expr.sizes import is_given, usual
from opserve.operators.differences import is_floating
from opserve.operators.shapes import Hole
from opserve.operators.solver import Solver, has_holes
from opserve.program.form import Program, Step, Symbol, needed
from opserve.program.nested import COUNT, Branch, Loop, Nested, body_of, for_outputs, trimmed
from opserve.program.routines import Report
from opserve.tracing.stand_in import METHODS, StandIn, apply, as_stand_in
from opserve.tracing.trace import Trace, current_trace
from opserve.transforms.chain import Jvp, Vjp, transformed
from opserve.transforms.opaque import zeros

_FREE = ("np::broadcast_to", "np::reshape", "np::expand_dims", "np::squeeze", "np::negative", "transpose")
# These take less time than saving their results does, if their operands are at hand.
_QUICK = tuple(f"np::{x}" for x in ("add", "subtract", "multiply", "square", "where", "less", "greater"))
_ON_PARTS = ("np::gather", "np::scatter", "np::slice", "np::update_slice")
_FEW = 4  # elements along an axis
_SOME = 32  # for a size that only a run knows
_FEWEST_TURNS = 8  # for which checkpoints save anything
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
# The values of the body that is being split which its backward has only if they are saved.
_fleeting = ContextVar[Collection[Symbol]]("fleeting", default=())


def traced_body(
    likes: Sequence[Any], function: Callable[..., Sequence[Any]], is_train: bool = False
) -> Program:
    inputs = [Symbol(x.shape, x.dtype) for x in likes]
    with Solver(), Trace.extending([], is_train) as trace:
        outputs = [x if type(x) is Symbol else as_stand_in(x).symbol for x in function(*inputs)]
    return body_of(inputs, trace.steps, outputs)


def called(body: Program, inputs: Sequence[Symbol | None]) -> list[Symbol]:
    given = {name: x for name, x in zip(body.inputs, inputs, strict=True) if x is not None}
    return current_trace().splice(body, given)


def recorded(call: Nested, inputs: Sequence[Symbol]) -> list[Symbol]:
    return current_trace().add(call, inputs, call.likes)


def _branching(condition: StandIn, first: Any, second: Any, *operands: Any) -> Any:
    """For a backward that chooses by values between two functions, whose results are alike."""
    if current_trace().on_values or condition.known is not None:
        return (first if condition else second)(*operands)
    inputs = [as_stand_in(x).symbol for x in (condition, *operands)]
    bodies = [traced_body(inputs, lambda _, *xs, f=f: [f(*map(StandIn, xs))]) for f in (first, second)]
    return StandIn(recorded(Branch(bodies, bodies[1].outputs), inputs)[0])


METHODS["branching"] = _branching


def _tensor(symbol: Symbol) -> Any:
    return StandIn(symbol)


def row(array: Symbol, at: Any) -> Any:
    return apply("np::gather", StandIn(array), as_stand_in(at))


def _moving(body: Program, inputs: Collection[int]) -> set[int]:
    """The outputs that depend differentiably on these inputs."""
    varying = {body.inputs[f"x{at}"] for at in inputs}
    for step in body.steps:
        places = [at for at, x in enumerate(step.inputs) if x in varying]
        if places and isinstance(step.call, Nested):
            varying.update(step.outputs[at] for at in _active(step.call, places)[1])
        elif places and step.call.differentiable(step.inputs, [step.call.inputs[at] for at in places]):
            varying.update(filter(is_floating, step.results))
    return {at for at, x in enumerate(body.outputs) if x in varying}


def _active(call: Nested, inputs: Collection[int]) -> tuple[list[int], list[int]]:
    """The inputs and the outputs that vary, with any carried that comes to after some turns."""
    if not isinstance(call, Loop):
        return sorted(inputs), sorted(set[int]().union(*(_moving(x, inputs) for x in call.bodies)))
    given, count = set(inputs), -1
    while len(given) > count:
        count, outputs = len(given), _moving(call.body, given)
        given |= {at + 1 for at in outputs if at < call.carried}
    return sorted(given), sorted(outputs | {at - 1 for at in given if at <= call.carried})


def pushed(step: Step, tangents: Sequence[Symbol | None]) -> dict[Symbol, Symbol]:
    """Record the step, with its tangents beside its values."""
    call: Any = step.call
    inputs, outputs = _active(call, [at for at, x in enumerate(tangents) if x])
    carried, count = getattr(call, "carried", 0), len(call.bodies[0].outputs)

    def beside(count: int, moving: list[int], carried: int) -> list[tuple[int, bool]]:
        """Each place, and whether it is its tangent's. Those that are carried come first."""
        return sorted(
            [(at, False) for at in range(count)] + [(at, True) for at in moving],
            key=lambda x: x[0] >= carried,
        )

    ins, outs = beside(len(step.inputs), inputs, carried + 1), beside(count, outputs, carried)
    bodies = []
    for body in call.bodies:
        both = transformed(body, (Jvp(tuple(f"x{at}" for at in inputs), tuple(f"t{at}" for at in inputs)),))
        symbols = [both.inputs[f"{'xt'[is_tangent]}{at}"] for at, is_tangent in ins]
        bodies.append(
            body_of(symbols, both.steps, [both.outputs[at + count * is_tangent] for at, is_tangent in outs])
        )
    likes = [step.outputs[at] for at, _ in outs]
    if isinstance(call, Loop):
        new: Nested = call.with_body(bodies[0], sum(at < carried for at, _ in outs), likes)
    else:
        new = Branch(bodies, likes)
    given = [
        tangents[at] or zeros(step.reads[at]) if is_tangent else step.reads[at] for at, is_tangent in ins
    ]
    results = [Symbol(*step.outputs[at].spec) if is_tangent else step.outputs[at] for at, is_tangent in outs]
    current_trace().adopt(Step(new, given, [*results, *step.outputs[count:]], step.origin))
    return {step.outputs[at]: x for (at, is_tangent), x in zip(outs, results, strict=True) if is_tangent}


class _Split(NamedTuple):
    forward: Program  # its outputs end in the residuals
    backward: Program  # from the body's inputs that stay the same, the residuals, and the seeds
    residuals: int
    holes: list[Hole]  # that backward must be told


def _split(
    body: Program, wrt: Sequence[int], seeded: Sequence[int], totals: Sequence[int], fixed: Collection[int]
) -> _Split:
    """The `totals` are inputs whose gradients so far are seeds too, to which shares are added in place."""
    given, count = [*body.inputs.values()], len(body.outputs)
    body = with_checkpoints(body, [given[at] for at in wrt])  # now, so that their steps count as forward's
    seeds = (*(f"g{at}" if at in seeded else None for at in range(count)), *(f"s{at}" for at in totals))
    whole = replace(body, outputs=[*body.outputs, *(given[at] for at in totals)])
    changing = [x for at, x in enumerate(given) if at not in fixed]
    token = _fleeting.set(fleeting := set(changing))
    for step in body.steps:
        fleeting.update(() if fleeting.isdisjoint(step.reads) else step.outputs)
    try:
        whole = transformed(whole, (Vjp(tuple(f"x{at}" for at in wrt), seeds),))
    finally:
        _fleeting.reset(token)
    grads, own = whole.outputs[len(seeds) :], {x for step in body.steps for x in step.outputs}
    forward = [step for step in whole.steps if not own.isdisjoint(step.outputs)]
    rest = [step for step in whole.steps if own.isdisjoint(step.outputs)]
    steps, residuals = _recomputing(forward, rest, grads, changing)
    inputs = [*given, *residuals, *(whole.inputs[name] for name in seeds if name)]
    named = {
        f"x{at}": Symbol(*x.spec) if at < len(given) and at not in fixed else x for at, x in enumerate(inputs)
    }
    backward, told = Program(named, steps, grads), {hole for at in fixed for hole in given[at].holes}
    holes = {*backward.open_holes, *(hole for x in residuals for hole in x.all_holes)} - told
    return _Split(
        body_of(given, forward, [*body.outputs, *residuals]), backward, len(residuals), sorted(holes, key=str)
    )


def _recomputing(
    forward: list[Step], backward: list[Step], grads: list[Symbol], changing: list[Symbol]
) -> tuple[list[Step], list[Symbol]]:
    """Backward's steps, after those of forward that it takes again, and the residuals that are left."""
    backward = trimmed(Program({}, backward, grads)).steps  # or a branch would seem to read all its inputs
    saved, again = dict.fromkeys(changing), dict[Step, Step]()
    for step in forward:
        is_fixed = saved.keys().isdisjoint(step.reads) and not isinstance(step.call, Nested | Report)
        if is_fixed or step.op in _FREE or getattr(step.call, "is_segment", False):
            again[step] = step
        if not is_fixed or step.holes:
            saved |= dict.fromkeys(step.outputs)

    def split() -> tuple[list[Step], set[Symbol], list[Symbol]]:
        steps, read = needed([*(again[x] for x in forward if x in again), *backward], grads)
        made = {x for step in steps for x in step.outputs}
        return steps, read, [x for x in saved if x in read and x not in made]

    _, read, _ = split()
    at_hand = set(read)
    for step in (x for x in forward if x not in again):
        lean = for_outputs(step, read) if isinstance(step.call, Branch) and not step.call.has_effect else step
        if (step.op in _QUICK or lean is not step) and all(
            x in at_hand or x not in saved for x in lean.reads
        ):
            again[step] = lean
            at_hand.update(lean.outputs)
    steps, _, residuals = split()
    return steps, residuals


def _define(hole: Hole, size: Any) -> None:
    trace = current_trace()
    call = apply("np::count_to", as_stand_in(size)).symbol.source.call
    trace.adopt(Step(call, [as_stand_in(size).symbol], [Symbol((hole,), COUNT.dtype)]))


def pulled(
    step: Step, wrt: list[int], grads: list[Symbol | None], totals: dict[Symbol, Symbol]
) -> list[tuple[Symbol, Symbol]]:
    """Have the step save its residuals, and record its pullback. Gives shares that are yet to be added to the
    totals; some it takes out of them, to add to itself."""
    call: Any = step.call
    inputs, outputs = _active(call, wrt)
    if not any(grads[at] for at in outputs):
        return []
    firsts = {
        x: at
        for at, x in reversed([*enumerate(step.reads)])
        if at in inputs and at > getattr(call, "carried", 0)
    }
    sums = {at: totals.pop(x) for x, at in firsts.items() if x in totals}
    rule = _pulled_loop if isinstance(call, Loop) else _pulled_branch
    shares = rule(step, inputs, outputs, grads, sums)
    return [(step.reads[at], share) for at, share in zip(inputs, shares, strict=True) if at in wrt]


def _in_place_of(step: Step, call: Nested, more: int) -> list[Symbol]:
    """Put a call with more outputs where the step was recorded, and give those."""
    count, steps = len(step.call.bodies[0].outputs), current_trace().steps  # type: ignore[attr-defined]
    added = [Symbol(*spec) for spec in call.likes[count : count + more]]
    outputs = [*step.outputs[:count], *added, *step.outputs[count:]]
    steps[steps.index(step)] = Step(call, step.inputs, outputs, step.origin)
    return added


def _guessed(*sizes: Any) -> int:
    """Their product."""
    return math.prod(
        x if type(x) is int else max(usual(x), _SOME) if x is not None and is_given(x) else _SOME
        for x in sizes
    )


def _elements_read(call: Nested, place: int) -> float:
    """Of an input. It is infinite if a step needs the array as a whole."""

    def read_by(step: Step, at: int) -> float:
        if isinstance(step.call, Nested):
            return _elements_read(step.call, at)
        if at or step.op not in _ON_PARTS:
            return math.inf
        return _guessed(*step.outputs[0].shape) if step.op in ("np::gather", "np::slice") else 0

    return max(_guessed(getattr(call, "turns", 1)), 1) * sum(
        read_by(step, at)
        for body in call.bodies
        for step in body.steps
        for at, x in enumerate(step.reads)
        if x is body.inputs[f"x{place}"]
    )


def _read_again(step: Step, places: Iterable[int]) -> list[int]:
    """The inputs that backward is given. Of any other, the parts that were read are saved, or else a loop
    around this step would save all of it in each turn."""

    def is_read_sparsely(at: int) -> bool:
        x = step.reads[at]
        is_large = x.is_given and any(type(size) is not int or size > _FEW for size in x.shape)
        return is_large and x in _fleeting.get() and _elements_read(step.call, at) < _guessed(*x.shape)  # type: ignore[arg-type]

    return [at for at in places if not is_read_sparsely(at)]


def _pulled_branch(
    step: Step, wrt: list[int], outputs: list[int], grads: list[Any], sums: dict[int, Symbol]
) -> list[Symbol]:
    """Each side gives zeros for the other's residuals, or nothing where their sizes are open."""
    call: Any = step.call
    seeded, count = [at for at in outputs if grads[at]], len(step.outputs)
    fixed = _read_again(step, range(len(step.reads)))
    sides = [_split(body, wrt, seeded, [*sums], fixed) for body in call.bodies]
    saved: list[list[Any]] = [[*side.forward.outputs[count:], *[COUNT] * len(side.holes)] for side in sides]

    def forward(side: _Split) -> Program:
        def function(*inputs: Symbol) -> list[Any]:
            results = called(side.forward, inputs)
            own = [*results[count:], *map(as_stand_in, side.holes)]
            blanks = [
                [zeros(Symbol(tuple(0 if has_holes(n) else n for n in x.shape), x.dtype)) for x in xs]
                for xs in saved
            ]
            return [
                *results[:count],
                *(
                    x
                    for other, blank in zip(sides, blanks, strict=True)
                    for x in (own if other is side else blank)
                ),
            ]

        return traced_body([*side.forward.inputs.values()], function)

    likes = [
        Spec(tuple(Hole(False) if has_holes(n) else n for n in x.shape), x.dtype) for xs in saved for x in xs
    ]
    residuals = _in_place_of(step, Branch([*map(forward, sides)], [*step.outputs, *likes]), len(likes))
    seeds = [*(grads[at] for at in seeded), *sums.values()]

    def backward(side: _Split, first: int) -> Program:
        def function(*inputs: Symbol) -> list[Symbol]:
            own = inputs[len(step.inputs) + first :]
            for hole, size in zip(side.holes, own[side.residuals :], strict=False):
                _define(hole, StandIn(size))
            return called(
                side.backward, [*inputs[: len(step.inputs)], *own[: side.residuals], *inputs[-len(seeds) :]]
            )

        return traced_body([*side.forward.inputs.values(), *residuals, *seeds], function)

    bodies = [*map(backward, sides, (0, len(saved[0])))]
    return recorded(Branch(bodies, [step.reads[at] for at in wrt]), [*step.reads, *residuals, *seeds])


def _pulled_loop(
    step: Step, wrt: list[int], outputs: list[int], grads: list[Any], sums: dict[int, Symbol]
) -> list[Symbol]:
    """A second loop takes the turns from the last. It carries gradients, and its places in ragged stacks."""
    loop: Any = step.call
    body, carried, count = loop.body, loop.carried, len(loop.body.outputs)
    seeded, captured = (
        [at for at in outputs if at < carried or grads[at]],
        range(carried + 1, len(step.inputs)),
    )
    split = _split(body, wrt, seeded, [at for at in wrt if at > carried], {0, *_read_again(step, captured)})
    residuals, pieces = split.forward.outputs[count:], [at for at in seeded if at >= carried]
    holes = sorted({*split.holes, *(hole for at in pieces for hole in body.outputs[at].all_holes)}, key=str)

    def forward(*inputs: Symbol) -> list[Any]:
        results = called(split.forward, inputs)
        own = [StandIn(x).ravel() if x.all_holes else StandIn(x)[None] for x in results[count:]]
        return [*results[:count], *own, *(as_stand_in(hole)[None] for hole in holes)]

    saving = loop.with_body(traced_body([*body.inputs.values()], forward), carried, step.outputs[:count])
    stacks = _in_place_of(step, saving, len(residuals) + len(holes))
    # Each with the shape of a turn's part of it.
    joined = [*zip(stacks, residuals, strict=False), *((grads[at], body.outputs[at]) for at in pieces)]
    ragged = [at for at, (_, like) in enumerate(joined) if like.all_holes]
    moving = [
        grads[at - 1] or zeros(step.outputs[at - 1])
        if at <= carried
        else sums.get(at) or zeros(step.reads[at])
        for at in wrt
    ]
    ends = [as_stand_in(joined[at][0].shape[0]).symbol for at in ragged]
    fixed = [step.outputs[-1], *step.reads[carried + 1 :], *(x for x, _ in joined), *stacks[len(residuals) :]]

    def backward(back: Symbol, *inputs: Symbol) -> list[Any]:
        given = iter(inputs)
        totals, places, (turns,), outer, wholes, sizes = (
            [next(given) for _ in range(length)]
            for length in (len(wrt), len(ragged), 1, len(captured), len(joined), len(holes))
        )
        turn, starts = _tensor(turns) - 1 - _tensor(back), dict[int, Any]()
        for hole, stack in zip(holes, sizes, strict=True):
            _define(hole, row(stack, turn))
        parts = []
        for at, (whole, (_, like)) in enumerate(zip(wholes, joined, strict=True)):
            if at < len(residuals) and at not in ragged:
                parts.append(row(whole, turn).symbol)
                continue
            length = math.prod(like.shape) if at < len(residuals) else like.shape[0]
            start = (
                turn * length
                if at not in ragged
                else starts.setdefault(at, _tensor(places[ragged.index(at)]) - length)
            )
            parts.append(
                apply(
                    "np::reshape", row(whole, start + apply("np::arange", count=length)), shape=like.shape
                ).symbol
            )
        split_at = sum(at <= carried for at in wrt)
        seeds = [*totals[:split_at], *parts[len(residuals) :], *totals[split_at:]]
        given_inputs = [turn.symbol, *[None] * carried, *outer, *parts[: len(residuals)], *seeds]
        return [*called(split.backward, given_inputs), *starts.values()]

    likes = [body.outputs[at - 1] if at <= carried else body.inputs[f"x{at}"] for at in wrt]
    outer = [body.inputs[f"x{at}"] for at in captured]
    back = traced_body([COUNT, *likes, *ends, COUNT, *outer, *fixed[1 + len(outer) :]], backward)
    reverse = Loop(back, len(wrt) + len(ends), False, loop.turns, [*(step.reads[at] for at in wrt), *ends])
    return recorded(reverse, [step.outputs[-1], *moving, *ends, *fixed])[: len(wrt)]


def with_checkpoints(program: Program, wrt: Collection[Symbol]) -> Program:
    """With two loops, one in the other, for any whose residuals would pass the memory limit.

    Backward runs the inner one again, so only its first values and its own residuals are held.
    """
    varying, steps = set(wrt), []
    for step in program.steps:
        places = [at for at, x in enumerate(step.inputs) if x in varying and is_floating(x)]
        varying.update(step.outputs if places else ())
        length = _segment_length(step.call, places) if places and isinstance(step.call, Loop) else None
        steps += [step] if length is None else _in_segments(step, length)
    return (
        program if len(steps) == len(program.steps) else with_checkpoints(replace(program, steps=steps), wrt)
    )


def _bytes(symbols: Sequence[Symbol]) -> Any:
    return sum(math.prod(x.shape) * x.spec.dtype.itemsize for x in symbols if x.is_given)


def _segment_length(loop: Loop, places: list[int]) -> int | None:
    body, room, count = loop.body, min(limits.memory, _MEMORY // 2) // 2, len(loop.body.outputs)
    if (
        loop.turns is None
        or loop.is_segment
        or not all(x.is_given for x in body.outputs)
        or not is_given(loop.turns)
    ):
        return None
    if not _may_pass(body, loop.turns, room) or loop.turns < _FEWEST_TURNS:
        return None
    wrt, outputs = _active(loop, places)
    fixed = {0, *range(loop.carried + 1, len(body.inputs))}
    split = _split(body, wrt, outputs, [at for at in wrt if at > loop.carried], fixed)
    each = _bytes(split.forward.outputs[count:])
    if not loop.turns * each > room:
        return None
    best = math.sqrt(usual(loop.turns) * usual(_bytes(body.outputs[: loop.carried])) / max(usual(each), 1))
    return max(2, min(round(best), usual(loop.turns) // 2, room // max(usual(each), 1) // 2 + 1))


def _may_pass(body: Program, turns: Any, room: int) -> bool:
    """A quick look, lest each loop be split twice."""
    values = [*body.inputs.values(), *(x for step in body.steps for x in step.outputs)]
    return any(isinstance(x.call, Nested) for x in body.steps) or bool(turns * _bytes(values) > room)


def _in_segments(step: Step, length: int) -> list[Step]:
    loop: Any = step.call
    carried, segments = loop.carried, loop.turns // length

    def some(first: Any, turns: Any, inputs: Sequence[Symbol], is_segment: bool) -> list[Symbol]:
        def turn(number: Symbol, *rest: Symbol) -> list[Symbol]:
            return called(loop.body, [(_tensor(number) + _tensor(rest[-1])).symbol, *rest[:-1]])

        inner = Loop(
            traced_body([*loop.body.inputs.values(), COUNT], turn),
            carried,
            False,
            turns,
            step.outputs[:carried],
        )
        inner.is_segment = is_segment
        return recorded(inner, [as_stand_in(turns).symbol, *inputs, as_stand_in(first).symbol])[:-1]

    body = traced_body(
        [*loop.body.inputs.values()], lambda at, *rest: some(_tensor(at) * length, length, rest, True)
    )
    with Solver(), Trace.extending([]) as trace, trace.as_part_of(step):
        most = recorded(
            Loop(body, carried, False, segments, step.outputs[:carried]),
            [as_stand_in(segments).symbol, *step.reads[1:]],
        )
        last = some(
            segments * length, loop.turns % length, [*most[:carried], *step.reads[carried + 1 :]], False
        )
        pieces = [
            apply("Concat", StandIn(x), StandIn(y), dim=0).symbol
            for x, y in zip(most[carried:], last[carried:], strict=False)
        ]
        same = apply("np::reshape", as_stand_in(0), shape=()).symbol.source.call
        copies = [
            Step(trace.bind(same.operator, {"shape": y.shape}, 1), [x], [y], step.origin)
            for x, y in zip([*last[:carried], *pieces, step.reads[0]], step.outputs, strict=True)
        ]
    return [*trace.steps, *copies]


def in_row_loop(program: Program, rows: dict[Symbol, Symbol], count: Any) -> list[Symbol | None]:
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
