"""Steps that were cut out of a trace, as the graphs of `np::branch` and `np::loop`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opserve.base.specs import Spec
from opserve.composites.base import composite
from opserve.composites.control.flow import Loop, branch
from opserve.composites.subgraphs import draws, numbered_outputs
from opserve.expr.nodes import Var, variables
from opserve.expr.sizes import is_given
from opserve.graph.graph import Graph
from opserve.graph.splicing import add_expansion
from opserve.operators.differences import is_floating
from opserve.operators.registry import registry
from opserve.operators.resources import Random
from opserve.operators.solver import Hole, has_holes
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Program, Step, Symbol, needed
from opserve.program.nested import Loop as NativeLoop
from opserve.program.nested import body_of
from opserve.program.routines import Routine
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import Expansion
from opserve.tracing.python.barring import spelled_out
from opserve.tracing.stand_in import StandIn, as_stand_in, is_stand_in
from opserve.tracing.trace import current_trace, refuse
from opserve.transforms.bodies import called, traced_body

NAMES = tuple[str, ...]
_MOST_SPELLED = 4  # turns
_SMALL = 24  # elements
_HARMLESS = (
    "np::cast",
    "np::slice",
    "np::reshape",
    "np::expand_dims",
    "np::squeeze",
    "transpose",
    "np::matmul",
    "np::sum",
)
_NESTED = {"np::branch": "np::inner_branch", "np::loop": "np::inner_loop"}


# Inside a graph, these two find their outputs' shapes again, which the primitives must be told.
@composite(
    "np::inner_branch",
    active_outputs=lambda if_true: numbered_outputs(len(if_true.outputs)),
    random_when=lambda if_true, if_false, is_train: draws(if_true, if_false, is_train=is_train),
)
def inner_branch(*inputs: Tensor, if_true: Graph, if_false: Graph, captured: NAMES, rng: Random) -> Tensor:
    """`np::branch`, in the body of another."""
    return branch(inputs[0], if_true, if_false, dict(zip(captured, inputs[1:], strict=True)))


@composite(
    "np::inner_loop",
    active_outputs=lambda body: numbered_outputs(len(body.outputs)),
    random_when=lambda body, is_train: draws(body, is_train=is_train),
)
def inner_loop(
    *inputs: Tensor,
    body: Graph,
    carried: NAMES,
    sliced: NAMES,
    captured: NAMES,
    appended: NAMES,
    counter: str,
    is_conditional: bool,
    rng: Random,
) -> Tensor:
    """`np::loop`, in the body of another."""
    named = dict(zip((*carried, *sliced, *captured), inputs[1:], strict=True))
    first, rows, outer = ({name: named[name] for name in names} for names in (carried, sliced, captured))
    loop = Loop(body, first, rows, outer, inputs[0], counter, is_conditional, appended, may_unroll=False)
    finals, stacks = loop.run()
    return [*finals, *stacks]


def pruned(steps: Sequence[Step], outputs: Sequence[Symbol]) -> list[Step]:
    """A step that defines a size is kept for any that use it."""
    kept = needed(steps, outputs)[0]
    return needed(
        steps, [*outputs, *_holders(_sizes_used(kept), [x for step in steps for x in step.outputs])]
    )[0]


def _sizes_used(steps: Sequence[Step]) -> list[Var]:
    control = current_trace().user.control
    return [
        *dict.fromkeys(
            x
            for step in steps
            for size in step.expressions
            for x in sorted(variables(size), key=lambda x: (len(x.name), x.name))  # the same in each trace
            if not (control.is_native and is_given(x))
        )
    ]


def _holders(sizes: Sequence[Var], symbols: Sequence[Symbol]) -> list[Symbol]:
    found = (next((x for x in symbols if size.name in map(str, x.shape or ())), None) for size in sizes)
    return [x for x in found if x is not None]


def from_outside(steps: Sequence[Step], outputs: Iterable[Symbol], own: Iterable[Symbol]) -> list[Symbol]:
    """What the steps read of the trace around them, for its values or for its sizes."""
    inside, trace = {*own, *(x for step in steps for x in step.outputs)}, current_trace()
    read = [
        x for x in (*(x for step in steps for x in step.reads), *outputs) if x not in inside and not x.digest
    ]
    at_hand = {str(size) for x in (*read, *inside) for size in x.shape or ()}
    if lacking := [size for size in _sizes_used(steps) if size.name not in at_hand]:
        found = _holders(
            lacking, [*trace.user.control.inputs, *(x for step in trace.steps for x in step.outputs)]
        )
        if len(found) < len(lacking):
            refuse("a size that no array has, in a loop or a branch on values", "")
        read += found
    return [*dict.fromkeys(read)]


def as_graph(steps: Sequence[Step], inputs: Mapping[str, Symbol], outputs: Sequence[Symbol]) -> Graph:
    graph, trace = Graph(), current_trace()

    def nested(step: Step) -> Any:
        operator = registry.builtins[_NESTED[step.op]]
        return replace(step, call=trace.bind(operator, step.call.kwargs, len(step.inputs)))

    program = Program({}, [nested(step) if step.op in _NESTED else step for step in steps], [*outputs])
    graph.outputs = add_expansion(graph, Expansion([*inputs.values()], program), [*map(graph.input, inputs)])
    return graph


def as_program(steps: Sequence[Step], inputs: Sequence[Symbol], outputs: Sequence[Symbol]) -> Program:
    """With symbols of its own."""
    whole = body_of(inputs, [*steps], outputs)
    return traced_body(inputs, lambda *own: called(whole, own))


def native_loop(
    count: Any,
    steps: list[Step],
    number: Symbol,
    firsts: list[Symbol],
    entries: list[Symbol],
    outputs: list[Symbol],
    is_conditional: bool,
    appended: int,
) -> list[Symbol]:
    """The same results as `np::loop` has. The last entries are `appended`, and no turn reads them."""
    carried, trace = len(entries) - appended, current_trace()
    steps = _hoisted(steps, {number, *entries}, outputs)
    captured = from_outside(steps, outputs, [*entries, number])
    whole = body_of([number, *entries[:carried], *captured], steps, outputs)

    def turn(*inputs: Symbol) -> list[Any]:
        results = called(whole, inputs)
        return [*results[: len(entries)], *(StandIn(x)[None] for x in results[len(entries) :])]

    body = traced_body([number, *entries[:carried], *captured], turn)
    likes = [
        Spec(tuple(Hole(False) if has_holes(n) else n for n in x.shape), x.dtype) for x in entries[:carried]
    ]
    loop = NativeLoop(body, carried, is_conditional, None if is_stand_in(count) else count, likes)
    inputs = [as_stand_in(count).astype("int64").symbol, *firsts[:carried], *captured]
    return trace.add(loop, inputs, loop.likes)[:-1]


def _hoisted(steps: list[Step], changing: set[Symbol], outputs: Sequence[Symbol]) -> list[Step]:
    """Arithmetic that is the same in every turn is recorded before the loop. Gives the other steps."""
    same = []
    for step in steps:
        is_harmless = isinstance(step.call.own, Elementwise) or step.op in _HARMLESS
        if (
            is_harmless
            and changing.isdisjoint(step.reads)
            and not step.holes
            and all(x.is_sized for x in step.outputs)
        ):
            same.append(step)
        else:
            changing.update(step.outputs)
    # LLVM moves what is small, and a view costs nothing.
    large = [
        x
        for step in same
        if not step.call.traits.moves
        for x in step.outputs
        if not x.is_static or math.prod(x.shape) > _SMALL
    ]
    moved = needed(same, large)[0]
    for step in moved:
        current_trace().adopt(step)
    return [step for step in steps if step not in moved]


def links(ends: Sequence[Symbol], *sides: Sequence[Symbol]) -> list[Step]:
    """Steps that are never run. They say that each end is made of the values in its place."""
    link = Routine("link", len(sides), [Spec(None, None)], [])
    return [Step(link, sources, [end]) for end, *sources in zip(ends, *sides, strict=False)]


def spell_out_loop(
    steps: list[Step], firsts: list[Symbol], entries: list[Symbol], nexts: list[Symbol], ends: list[Symbol]
) -> None:
    """For those who ask which input has a part in what: some turns of the loop, as straight steps."""
    user, state = current_trace().user, {x for x in entries if is_floating(x)}
    turns = [*links(entries, firsts, nexts), *steps] * min(len(entries) + 1, _MOST_SPELLED)
    user.spelled[ends[0].source] = [*turns, *links(ends, nexts), *links(ends, firsts, nexts)]
    for step in spelled_out(steps):
        if not state.isdisjoint(step.reads):
            user.searching += [step] * (step in user.comparisons)
            state.update(x for x in step.outputs if x.dtype is None or is_floating(x))
