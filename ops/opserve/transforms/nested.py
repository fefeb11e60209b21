"""Derivatives of loops and branches. A body is transformed like any program, and wrapped in its step again.

In reverse mode a body is split in two. The first part also gives the values that the second will read, its
*residuals*, and a loop joins those of all its turns. An array that a loop edits in place isn't saved whole:
the parts that are read are, or else those that are overwritten.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from opserve.base.specs import Spec
from opserve.operators.differences import is_floating
from opserve.operators.shapes import Hole
from opserve.operators.solver import has_holes
from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import COUNT, Branch, Loop, Nested, body_of
from opserve.tracing.stand_in import StandIn, apply, as_stand_in
from opserve.tracing.trace import current_trace
from opserve.transforms import checkpoints
from opserve.transforms.bodies import called, recorded, row, tensor, traced_body
from opserve.transforms.chain import Jvp, Vjp, transformed
from opserve.transforms.edits import History, edited_input, guessed, history_of
from opserve.transforms.opaque import zeros
from opserve.transforms.residuals import Undoable, divided

_ON_PARTS = ("np::gather", "np::scatter", "np::slice", "np::update_slice")
_FEW = 4  # elements along an axis


class _Around(NamedTuple):
    """The body that is being split, as the pullbacks of its loops and branches see it."""

    prices: dict[Symbol, int]  # the elements that must be saved in each turn for backward to have a value
    edits: dict[Symbol, Symbol]  # each version of an array whose edits may be undone, with the one before
    restored: dict[Symbol, Symbol]  # those earlier ones, as the pullbacks give them back


_NOTHING = _Around({}, {}, {})
_around = ContextVar("around", default=_NOTHING)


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
    # From the body's inputs that stay the same, the residuals, the seeds, and the outputs that are undone.
    # It gives the gradients, and the inputs that those outputs were.
    backward: Program
    residuals: int
    holes: list[Hole]  # that backward must be told
    undone: list[int]


def _split(
    body: Program,
    wrt: Sequence[int],
    seeded: Sequence[int],
    totals: Sequence[int],
    fixed: Collection[int],
    edited: Mapping[int, tuple[int, float, bool]],
) -> _Split:
    """The `totals` are inputs whose gradients so far are seeds too, to which shares are added in place.

    `edited` has outputs, each with the input that it is an edit of and the rest of an `Undoable`.
    """
    given, count = [*body.inputs.values()], len(body.outputs)
    body = with_checkpoints(body, [given[at] for at in wrt])  # now, so that their steps count as forward's
    seeds = (*(f"g{at}" if at in seeded else None for at in range(count)), *(f"s{at}" for at in totals))
    whole = replace(body, outputs=[*body.outputs, *(given[at] for at in totals)])
    changing = [x for at, x in enumerate(given) if at not in fixed]
    arrays = {at: Undoable(history_of(body, at), *x[1:]) for at, x in edited.items()}
    token = _around.set(around := _seen_from_inside(body, changing, [x.history for x in arrays.values()]))
    try:
        whole = transformed(whole, (Vjp(tuple(f"x{at}" for at in wrt), seeds),))
    finally:
        _around.reset(token)
    grads, own = whole.outputs[len(seeds) :], {x for step in body.steps for x in step.outputs}
    forward = [step for step in whole.steps if not own.isdisjoint(step.outputs)]
    rest = Program({}, [step for step in whole.steps if own.isdisjoint(step.outputs)], grads)
    forward, steps, residuals, undone = divided(forward, rest, changing, [*arrays.values()], around.restored)
    inputs = [*given, *residuals, *(whole.inputs[x] for x in seeds if x), *(x.history.last for x in undone)]
    named = {
        f"x{at}": Symbol(*x.spec) if at < len(given) and at not in fixed else x for at, x in enumerate(inputs)
    }
    backward = Program(named, steps, [*grads, *(x.history.first for x in undone)])
    holes = {*backward.open_holes, *(hole for x in residuals for hole in x.all_holes)}
    return _Split(
        body_of(given, forward, [*body.outputs, *residuals]),
        backward,
        len(residuals),
        sorted(holes.difference(hole for at in fixed for hole in given[at].holes), key=str),
        [at for at, x in arrays.items() if x in undone],
    )


def _seen_from_inside(body: Program, changing: Sequence[Symbol], histories: Sequence[History]) -> _Around:
    prices = {x: guessed(*x.shape) for x in changing}
    for step in body.steps:
        prices |= {} if prices.keys().isdisjoint(step.reads) else {x: guessed(*x.shape) for x in step.outputs}
    prices |= {x: min(prices[x], history.written) for history in histories for x in history.versions}
    return _Around(prices, {x.after: x.before for history in histories for x in history.edits}, {})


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


def _elements_read(call: Nested, place: int) -> float:
    """Of an input. It is infinite if a step needs the array as a whole."""

    def read_by(step: Step, at: int) -> float:
        if isinstance(step.call, Nested):
            return _elements_read(step.call, at)
        if at or step.op not in _ON_PARTS:
            return math.inf
        return guessed(*step.outputs[0].shape) if step.op in ("np::gather", "np::slice") else 0

    return max(guessed(getattr(call, "turns", 1)), 1) * sum(
        read_by(step, at)
        for body in call.bodies
        for step in body.steps
        for at, x in enumerate(step.reads)
        if x is body.inputs[f"x{place}"]
    )


def _is_large(value: Symbol) -> bool:
    return value.is_given and any(type(size) is not int or size > _FEW for size in value.shape)


def _edited(step: Step, wrt: Collection[int], around: _Around) -> dict[int, tuple[int, float, bool]]:
    """The outputs whose edits its pullback may undo, as `_split` takes them."""
    call: Any = step.call
    edited = {}
    for at, x in enumerate(step.outputs):
        is_wanted = x in around.edits
        if not (is_wanted or (isinstance(call, Loop) and _is_large(x))):
            continue
        if (found := edited_input(call, at)) and found[0] in wrt and (found[1] or is_wanted):
            price = (
                0 if is_wanted else around.prices.get(x, 0) * x.spec.dtype.itemsize / guessed(call.turns or 1)
            )
            edited[at] = found[0], price, is_wanted
    return edited


def _noted(step: Step, undone: Sequence[int], firsts: Sequence[Symbol]) -> None:
    around = _around.get()
    for at, first in zip(undone, firsts, strict=True):
        if step.outputs[at] in around.edits:
            around.restored[around.edits[step.outputs[at]]] = first


def _read_again(step: Step, places: Iterable[int], around: _Around) -> list[int]:
    """The inputs that backward is given. Of any other, the parts that were read are saved, or else a loop
    around this step would save all of it in each turn."""

    def is_read_sparsely(at: int) -> bool:
        x = step.reads[at]
        return _is_large(x) and _elements_read(step.call, at) < around.prices.get(x, 0)  # type: ignore[arg-type]

    return [at for at in places if not is_read_sparsely(at)]


def _pulled_branch(
    step: Step, wrt: list[int], outputs: list[int], grads: list[Any], sums: dict[int, Symbol]
) -> list[Symbol]:
    """Each side gives zeros for the other's residuals, or nothing where their sizes are open."""
    call: Any = step.call
    seeded, count = [at for at in outputs if grads[at]], len(step.outputs)
    edited = _edited(step, wrt, around := _around.get())
    fixed = {*_read_again(step, range(len(step.reads)), around)}.difference(at for at, *_ in edited.values())
    sides = [_split(body, wrt, seeded, [*sums], fixed, edited) for body in call.bodies]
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
    seeds = [*(grads[at] for at in seeded), *sums.values(), *(step.outputs[at] for at in edited)]

    def backward(side: _Split, first: int) -> Program:
        def function(*inputs: Symbol) -> list[Symbol]:
            own = inputs[len(step.inputs) + first :]
            for hole, size in zip(side.holes, own[side.residuals :], strict=False):
                _define(hole, StandIn(size))
            return called(
                side.backward, [*inputs[: len(step.inputs)], *own[: side.residuals], *inputs[-len(seeds) :]]
            )

        own_seeds = [*map(_as_on_its_side, seeds, (side.forward.outputs[at] for at in seeded))]
        likes = [*side.forward.inputs.values(), *residuals, *own_seeds, *seeds[len(seeded) :]]
        return traced_body(likes, function)

    bodies = [*map(backward, sides, (0, len(saved[0])))]
    like_results = [*(step.reads[at] for at in wrt), *(step.outputs[at] for at in edited)]
    results = recorded(Branch(bodies, like_results), [*step.reads, *residuals, *seeds])
    _noted(step, [*edited], results[len(wrt) :])
    return results[: len(wrt)]


def _as_on_its_side(seed: Symbol, output: Symbol) -> Spec:
    """A run may have told the seed's sizes, which are then those of the side that it took."""
    sizes = (
        own if not has_holes(own) else told if has_holes(told) else Hole(False)
        for told, own in zip(seed.shape, output.shape, strict=True)
    )
    return Spec(tuple(sizes), seed.dtype)


def _split_loop(step: Step, wrt: list[int], seeded: list[int], around: _Around) -> _Split:
    loop: Any = step.call
    fixed = {0, *_read_again(step, range(loop.carried + 1, len(step.inputs)), around)}
    return _split(
        loop.body, wrt, seeded, [at for at in wrt if at > loop.carried], fixed, _edited(step, wrt, around)
    )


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
    split = _split_loop(step, wrt, seeded, _around.get())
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
    lasts = [step.outputs[at] for at in split.undone]
    ends = [as_stand_in(joined[at][0].shape[0]).symbol for at in ragged]
    fixed = [step.outputs[-1], *step.reads[carried + 1 :], *(x for x, _ in joined), *stacks[len(residuals) :]]

    def backward(back: Symbol, *inputs: Symbol) -> list[Any]:
        given = iter(inputs)
        totals, versions, places, (turns,), outer, wholes, sizes = (
            [next(given) for _ in range(length)]
            for length in (len(wrt), len(lasts), len(ragged), 1, len(captured), len(joined), len(holes))
        )
        turn, starts = tensor(turns) - 1 - tensor(back), dict[int, Any]()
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
                else starts.setdefault(at, tensor(places[ragged.index(at)]) - length)
            )
            parts.append(
                apply(
                    "np::reshape", row(whole, start + apply("np::arange", count=length)), shape=like.shape
                ).symbol
            )
        split_at = sum(at <= carried for at in wrt)
        seeds = [*totals[:split_at], *parts[len(residuals) :], *totals[split_at:]]
        given_inputs = [turn.symbol, *[None] * carried, *outer, *parts[: len(residuals)], *seeds, *versions]
        return [*called(split.backward, given_inputs), *starts.values()]

    likes = [body.outputs[at - 1] if at <= carried else body.inputs[f"x{at}"] for at in wrt]
    outer = [body.inputs[f"x{at}"] for at in captured]
    back = traced_body([COUNT, *likes, *lasts, *ends, COUNT, *outer, *fixed[1 + len(outer) :]], backward)
    likes = [*(step.reads[at] for at in wrt), *lasts, *ends]
    reverse = Loop(back, len(likes), False, loop.turns, likes)
    results = recorded(reverse, [step.outputs[-1], *moving, *lasts, *ends, *fixed])
    _noted(step, split.undone, results[len(wrt) :][: len(lasts)])
    return results[: len(wrt)]


def with_checkpoints(program: Program, wrt: Collection[Symbol]) -> Program:
    def residuals_of(step: Step, places: list[int]) -> list[Symbol]:
        loop: Any = step.call
        return _split_loop(step, *_active(loop, places), _NOTHING).forward.outputs[len(loop.body.outputs) :]

    return checkpoints.with_checkpoints(program, wrt, residuals_of)
