"""A call's pullback and its pushforward, as programs. They are made once for each call and specs.

Their inputs are `d0`, `d1`... (the outputs' gradients, or the arguments' tangents), the call's own inputs
`x0`, `x1`..., and its outputs `y0`, `y1`... Each reads only those that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.base.budget import Cache, Cost
from opserve.base.errors import InvalidInput, TooLarge, note_fallback
from opserve.expr.nodes import Undecidable, current_sizes
from opserve.operators.call import Call
from opserve.operators.differences import is_floating
from opserve.operators.solver import Solver
from opserve.program.form import Program, Step, Symbol, new_step
from opserve.program.routines import Routine
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace, Untraceable, current_trace
from opserve.transforms.chain import Jvp, Pick, Vjp, gradients_alone, transformed
from opserve.transforms.opaque import Deferred, Differenced, Pullback, Rows, zeros

_MOST_STEPS = 1000  # in a traced backward; one that unrolls a longer loop is quicker as it is

_made = Cache[Program](lambda x: Cost(2048 * len(x.steps), [c.contents for c in x.constants]), 4096)

_Rule = Callable[[Step, list[str], list[Any]], Sequence[Any]]


def operands(step: Step, given: Sequence[Symbol]) -> dict[str, Symbol]:
    groups = {"d": given, "x": step.inputs, "y": step.results}
    return {f"{key}{at}": x for key, group in groups.items() for at, x in enumerate(group) if x is not None}


def sees_later_states(call: Call) -> bool:
    """MXNet gave backward the states as forward left them. A traced operator starts again from the first."""
    return bool(call.aux) and call.own.inner_names(call.env) is None


def pullback(step: Step, wrt: list[str]) -> Program:
    """It gives a gradient for each of `wrt`, and then any states that backward may change."""
    return _program(_pull, step, wrt, step.results)


def pushforward(step: Step, wrt: list[str]) -> Program:
    """It gives a tangent for each output."""
    return _program(_push, step, wrt, _arguments(step, wrt))


def _arguments(step: Step, names: Sequence[str]) -> list[Any]:
    return [step.inputs[step.call.arguments.index(name)] for name in names]


def _program(rule: _Rule, step: Step, wrt: list[str], given: Sequence[Symbol]) -> Program:
    key = (
        (sizes := current_sizes.get()) and sizes.serial,
        rule,
        step.call,
        step.input_specs,
        *step.specs,
        *wrt,
    )
    return _made.get(key) or _made.put(key, _recorded(rule, step, wrt, given))


def _recorded(rule: _Rule, step: Step, wrt: list[str], given: Sequence[Symbol], **options: Any) -> Program:
    """On symbols of its own, lest two inputs that are the same here be taken for one everywhere."""
    outputs, given = ([Symbol(*x.spec) for x in xs] for xs in (step.results, given))
    own = Step(step.call, [x and Symbol(*x.spec) for x in step.inputs], outputs)
    with Solver(), Trace.extending([], step.call.is_train, **options) as trace:
        results = [x if type(x) is Symbol else as_stand_in(x).symbol for x in rule(own, wrt, [*given])]
        if trace.refusal:
            raise trace.refusal
    return Program(operands(own, given), trace.steps, results).pruned()


def _pull(step: Step, wrt: list[str], grads: list[Symbol]) -> Sequence[Symbol]:
    call = step.call
    if isinstance(call, Rows):
        return _pull_rows(step, call, wrt, grads)
    if isinstance(call, Pullback):
        return _pull_again(step, call, wrt, grads)
    if isinstance(call, Deferred) or call.own.inner_names(call.env) is not None:
        return Deferred.of(step).vjp(step, wrt, grads)
    reason = ""
    if call.trusted and not (
        isinstance(call, Routine) or call.own.keeps_gradient_whole(call.env, step.input_specs)
    ):
        traced, reason = _traced_backward(step, wrt)
        if traced:
            return current_trace().splice(traced, operands(step, grads))
        note_fallback(f"the gradient of {call.operator.name} isn't compiled", reason)
    return Pullback(step, wrt, reason).record(step, grads)


def _traced_backward(step: Step, wrt: list[str]) -> tuple[Program | None, str]:
    """A built-in's backward as a program, or why it has none."""

    def backward(step: Step, wrt: list[str], grads: list[Symbol]) -> Sequence[Any]:
        return Pullback(step, wrt).on_stand_ins(
            [x and StandIn.of_input(x) for x in (*grads, *step.inputs, *step.results)]
        )

    if step.call.is_random:
        return None, "it draws its numbers again"
    symbols = (*step.reads, *step.results)
    has_names = all(x.is_given for x in symbols) and not all(x.is_static for x in symbols)
    try:
        program = _recorded(backward, step, wrt, step.results, most_steps=_MOST_STEPS)
    except (Untraceable, Undecidable, InvalidInput, TooLarge) as error:
        if has_names and isinstance(error, Undecidable):
            raise  # it is asked again, with numbers
        return None, str(error)
    if all(x.is_sized for x in symbols) and not all(
        x.is_sized for step in program.steps for x in step.outputs
    ):
        return None, "some of its sizes depend on values"
    return program, ""


def _pull_again(step: Step, call: Pullback, wrt: list[str], grads: list[Symbol]) -> Sequence[Symbol]:
    """The gradient of a backward that stayed whole."""
    forward, moving = call.forward_at(step), call.renamed(wrt)
    if _has_own_tangents(forward.call):
        # It is g = J(x)' u. So u gets J c, and by the Hessian's symmetry, x gets that of u . J c.
        inputs = [name for name in moving if name[0] == "x"]
        results = _second_order(forward, call.wrt, grads, inputs, [None] * len(forward.results), step)
        found = dict(zip([*(f"d{at}" for at in range(len(forward.results))), *inputs], results, strict=True))
        return [found.get(name) or zeros(x) for name, x in zip(moving, _arguments(step, wrt), strict=True)]
    if forward.call.trusted and (traced := _traced_backward(forward, call.wrt)[0]):
        seeds = tuple(f"c{at}" for at in range(len(grads)))
        given = operands(forward, call.gradients_at(step)) | dict(zip(seeds, grads, strict=True))
        return current_trace().splice(transformed(traced, gradients_alone(moving, seeds)), given)
    return Deferred.of(step).vjp(step, wrt, grads)


def _has_own_tangents(call: Call) -> bool:
    return not call.is_loss_head and call.own.tangent_rule(call.env) is not None


def _second_order(
    forward: Step,
    along: Sequence[str],
    direction: Sequence[Symbol],
    wrt: Sequence[str],
    more: Sequence[Symbol | None],
    backward: Step,
) -> list[Symbol]:
    """A call's tangents, then the gradient of `more . outputs + u . tangents`, where `backward` reads u."""
    assert isinstance(backward.call, Pullback)
    own = new_step(forward.call, [x and Symbol(*x.spec) for x in forward.inputs], forward.results, None)
    count, given = len(own.outputs), operands(forward, [])
    tangents = {f"t{at}": x for at, x in enumerate(direction)}
    weights = [*more, *backward.call.gradients_at(backward)]
    seeds = [f"w{at}" if weight else None for at, weight in enumerate(weights)]
    chain = (
        Jvp(tuple(f"x{own.call.arguments.index(name)}" for name in along), tuple(tangents)),
        Vjp(tuple(wrt), tuple(seeds)),
        Pick(range(count, 2 * count + len(wrt))),
    )
    inputs = {name: x for name, x in operands(own, []).items() if name[0] == "x"}
    given |= tangents | {name: x for name, x in zip(seeds, weights, strict=True) if name and x}
    return current_trace().splice(transformed(Program(inputs, [own], own.outputs), chain), given)


def _pull_rows(step: Step, call: Rows, wrt: list[str], grads: list[Symbol]) -> Sequence[Symbol]:
    seeds = [f"g{len(step.inputs) + at}" for at in range(len(grads))]
    names = [[*call.body.inputs][call.arguments.index(name)] for name in wrt]
    body = transformed(call.body, gradients_alone(names, seeds))
    shares = Rows(body, {*call.mapped, *seeds}, call.count, call.draws_alike).record([*step.reads, *grads])
    return [
        x if name in call.mapped else np.sum(StandIn(x), 0).symbol
        for name, x in zip(names, shares, strict=True)
    ]


def _push(step: Step, wrt: list[str], tangents: list[Symbol]) -> Sequence[Any]:
    call = step.call
    if call.dependency(wrt) is None:
        raise InvalidInput(f"{call.operator.name} has no backward, and a derivative must pass through it")
    if rule := call.own.tangent_rule(call.env):
        given = dict(zip(wrt, tangents, strict=True))
        tensors = (step.inputs, step.results, [*map(given.get, call.arguments)])
        return rule(*([x and StandIn.of_input(x) for x in xs] for xs in tensors))
    if call.is_approximate or call.is_loss_head:
        return Differenced(step, wrt).record([*step.reads, *tangents])
    if isinstance(call, Pullback) and _has_own_tangents(call.primal.call):
        # Of g = J(x)' u, that is J' du, plus the gradient of u . J dx.
        forward, moving = call.forward_at(step), dict(zip(call.renamed(wrt), tangents, strict=True))
        along = {forward.call.arguments[int(name[1:])]: x for name, x in moving.items() if name[0] == "x"}
        more = [moving.get(f"d{at}") for at in range(len(forward.results))]
        names = [f"x{forward.call.arguments.index(name)}" for name in call.wrt]
        return _second_order(forward, [*along], [*along.values()], names, more, step)[len(more) :]
    if isinstance(call, Deferred) or call.own.inner_names(call.env) is not None:
        return Deferred.of(step).jvp(step, wrt, tangents)
    # The pullback is linear in the gradients, so any will do to transpose it at.
    linear, names = pullback(step, wrt), [f"d{at}" for at in range(len(step.results))]
    seeds = {f"t{at}": x for at, x in enumerate(tangents)}
    linear = replace(linear, outputs=linear.outputs[: len(wrt)])
    ones = [np.ones_like(StandIn(y)).symbol if is_floating(y) else zeros(y) for y in step.results]  # type: ignore[attr-defined]
    return current_trace().splice(
        transformed(linear, gradients_alone(names, [*seeds])), operands(step, ones) | seeds
    )
