"""Reverse and forward mode.

Both rest on one fact about each call: its *pullback*, a small program from its outputs' gradients to its
inputs'. That is its own backward, traced. `vjp` strings pullbacks together from the last step to the first.
A pullback is linear in the gradients, so its own `vjp` is the call's *pushforward*, and `jvp` strings those
together from the first step to the last. What either makes is an ordinary program, so they compose.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opserve.base.errors import InvalidInput
from opserve.operators.differences import is_floating
from opserve.operators.solver import Solver
from opserve.program.form import Program, Step, Symbol, blame
from opserve.program.nested import Nested
from opserve.program.verifier import transform
from opserve.tracing.stand_in import StandIn, apply
from opserve.tracing.trace import Trace, current_trace
from opserve.transforms import nested, rules
from opserve.transforms.chain import Jvp, Vjp, applied
from opserve.transforms.opaque import zeros
from opserve.transforms.withheld import require_gradients


@transform
def vjp(program: Program, wrt: Sequence[str], seeds: Sequence[str | None]) -> Program:
    """The gradients of `wrt` follow the outputs. `seeds` names new inputs, for the outputs' gradients."""
    require_gradients(program, wrt)
    program = nested.with_checkpoints(program, [program.inputs[name] for name in wrt])
    inputs, reached, totals = dict(program.inputs), set(program.outputs), dict[Symbol, Symbol]()
    states = _States(program)
    with Solver(), Trace.extending(program.steps) as trace:
        for output, name in zip(program.outputs, seeds, strict=True):
            if name is not None:
                inputs[name] = Symbol(*output.spec)
                if is_floating(output):
                    totals[output] = _added(totals.get(output), inputs[name])
        for step, names in reversed([*_varying_steps(program, wrt)]):
            if reached.isdisjoint(step.results):
                continue
            with blame(step.origin), trace.as_part_of(step):
                sources = [step.inputs[step.call.arguments.index(name)] for name in names]
                reached.update(filter(None, sources))
                given = [totals.pop(y, None) for y in step.results]
                shares: Sequence[tuple[Symbol | None, Symbol]]
                if isinstance(step.call, Nested):
                    shares = nested.pulled(step, [*map(step.call.arguments.index, names)], given, totals)
                else:
                    shares = [*zip(sources, _pulled(step, names, given, states), strict=False)]
                for source, share in shares:
                    if source and not _is_zero(share):
                        totals[source] = _added(totals.get(source), share)
        grads = [totals.get(inputs[name]) or zeros(inputs[name]) for name in wrt]
    return Program(inputs, trace.steps, [*program.outputs, *grads], states.in_the_end()).pruned()


@transform
def jvp(program: Program, wrt: Sequence[str], tangents: Sequence[str]) -> Program:
    """The outputs' tangents follow them. `tangents` names new inputs, for those of `wrt`."""
    require_gradients(program, wrt)
    new = {name: Symbol(*program.inputs[of].spec) for of, name in zip(wrt, tangents, strict=True)}
    moving = {program.inputs[of]: new[name] for of, name in zip(wrt, tangents, strict=True)}
    with Solver(), Trace.extending([]) as trace:
        for step in program.pruned().steps:
            if (names := _varying_arguments(step, moving)) and isinstance(step.call, Nested):
                with blame(step.origin), trace.as_part_of(step):
                    moving |= nested.pushed(step, [*map(moving.get, step.reads)])
                continue
            trace.adopt(step)
            if names:
                with blame(step.origin), trace.as_part_of(step):
                    given = [moving[step.inputs[step.call.arguments.index(name)]] for name in names]  # type: ignore[index]
                    found = trace.splice(rules.pushforward(step, names), rules.operands(step, given))
                pairs = zip(step.results, found, strict=True)
                moving.update((y, t) for y, t in pairs if is_floating(y) and not _is_zero(t))
        pushed = [moving.get(y) or zeros(y) for y in program.outputs]
    outputs = [*program.outputs, *pushed]
    return replace(program, inputs=program.inputs | new, steps=trace.steps, outputs=outputs).pruned()


applied.register(Vjp, lambda link, program: vjp(program, link.wrt, link.seeds))
applied.register(Jvp, lambda link, program: jvp(program, link.wrt, link.tangents))


def _varying_arguments(step: Step, varying: "set[Symbol] | dict[Symbol, Symbol]") -> list[str]:
    """Those through which the step's results depend differentiably on the symbols."""
    names = [name for name, x in zip(step.call.arguments, step.inputs, strict=False) if x in varying]
    return (
        step.call.differentiable(step.inputs, names) if names and any(map(is_floating, step.results)) else []
    )


def _varying_steps(program: Program, wrt: Sequence[str]) -> Iterator[tuple[Step, list[str]]]:
    varying = {program.inputs[name] for name in wrt}
    for step in program.steps:
        if names := _varying_arguments(step, varying):
            varying.update(step.results)
            yield step, names


def _pulled(step: Step, wrt: list[str], grads: list[Symbol | None], states: "_States") -> Sequence[Symbol]:
    """The shares of the step's arguments. A loss head has some even where nothing comes from above."""
    call = step.call
    if (needed := call.dependency(wrt)) is None:
        raise InvalidInput(f"{call.operator.name} has no backward, and a gradient must pass through it")
    if needed.out_grads and not any(grads):
        return []
    given = [grad or zeros(y) for grad, y in zip(grads, step.results, strict=True)]
    seen = states.seen_by_backward(step) if rules.sees_later_states(call) else step
    shares = current_trace().splice(rules.pullback(step, wrt), rules.operands(seen, given))
    states.update(step, shares[len(wrt) :])
    return shares


class _States:
    """A plugin's backward may change its auxiliary states. Nodes that share one change it in turn."""

    def __init__(self, program: Program) -> None:
        self._finals, self._changed = program.states, dict[Symbol, Symbol]()
        self._successors = {
            before: after
            for step in program.steps
            if step.changes_state
            for before, after in zip(reversed(step.inputs), reversed(self._left_by(step)), strict=False)
        }

    @staticmethod
    def _left_by(step: Step) -> Sequence[Symbol]:
        return step.outputs[len(step.results) :] or step.reads[len(step.reads) - len(step.call.aux) :]

    def _final(self, state: Symbol) -> Symbol:
        while state in self._successors:
            state = self._successors[state]
        return state

    def seen_by_backward(self, step: Step) -> Step:
        finals = map(self._final, self._left_by(step))
        inputs = [*step.inputs[: len(step.call.arguments)], *(self._changed.get(x, x) for x in finals)]
        return Step(step.call, inputs, step.outputs)

    def update(self, step: Step, states: Sequence[Symbol]) -> None:
        self._changed.update(zip(map(self._final, self._left_by(step)), states, strict=False))

    def in_the_end(self) -> dict[str, Symbol]:
        return {name: self._changed.get(state, state) for name, state in self._finals.items()}


def _is_zero(symbol: Symbol) -> bool:
    while symbol.source is not None and symbol.source.op in ("np::broadcast_to", "np::reshape", "np::cast"):
        symbol = symbol.source.reads[0]
    return symbol.digest is not None and not symbol.contents.any()  # type: ignore[union-attr]


def _placing(share: Symbol) -> Step | None:
    """The step that has put a few values among zeros to make the share, as an index's gradient does."""
    step = share.source
    is_placing = step and (
        step.op == "np::update_slice" or (step.op == "np::scatter" and step.call.kwargs["combine"] == "add")
    )
    return step if step and is_placing and _is_zero(step.reads[0]) else None


def _added(total: Symbol | None, share: Symbol) -> Symbol:
    """An index's share is added where it belongs, so its zeros are never made. Planners do that in place."""
    if total is None:
        return share
    if _placing(total) and not _placing(share):
        total, share = share, total
    whole: Any = StandIn(total)
    if (step := _placing(share)) is None:
        return (whole + StandIn(share)).symbol  # type: ignore[no-any-return]
    values, *indices = map(StandIn, step.reads[1:])
    if step.op == "np::update_slice":
        values = apply("np::slice", whole, **step.call.kwargs) + values
    return apply(step.op, whole, values, *indices, **step.call.kwargs).symbol  # type: ignore[no-any-return]
