"""Forward mode. No operator has a rule for it: it follows from backward.

Backward is a linear function of the outputs' gradients, and forward mode is its transpose. So it is traced,
with stand-ins for those gradients only, and the trace is then run backwards on the tangents. A composite or a
graph is taken one step at a time.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, shown
from opserve.base.errors import InvalidInput, ShapeMismatch, excerpt, unknown_name
from opserve.base.limits import limits
from opserve.base.progress import reporting
from opserve.base.specs import Spec, byte_count
from opserve.composites.base import Composite, inner_seed
from opserve.graph import steps
from opserve.graph.inference import blame
from opserve.graph.interpreter import Interpreter
from opserve.graph.program import Program, last_uses
from opserve.graph.quantizing import straight_through
from opserve.graph.runner import Runner
from opserve.operators import resources
from opserve.operators.base import EnvArguments
from opserve.operators.call import Call, Context, Forward
from opserve.operators.differences import Direction, inner, is_floating, parts_of, unit
from opserve.tracing.expansion import Expansion
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Symbol, Trace
from opserve.tracing.transposing import add, transposed
from opserve.wire.calling import Outcome

Tangents: TypeAlias = list[Array | None]  # one per output; None is zero


class _Expanded(NamedTuple):
    """A composite as steps, with what they run on."""

    program: Program
    parameters: Mapping[str, Array]
    inputs: Mapping[str, Array]  # named by their positions
    seed: int | None


class Linearized:
    """An operator at one point: its inputs, and what forward gave for them."""

    def __init__(self, call: Call, inputs: Sequence[Array], forward: Forward, stream: int = 0) -> None:
        self.call, self.inputs = call, call.guard(call.complete, inputs)
        # It will run again, and a plugin may reuse what it returned.
        self.outputs = forward.outputs if call.trusted else [*map(np.array, forward.outputs)]
        self.context = Context(forward.seed, stream=stream)
        self.saved = self.inputs  # for backward
        if forward.aux and call.own.backward_follows_forward:
            self.saved = [*self.inputs[: len(call.arguments)], *forward.aux]

    def jvp(self, tangents: Direction) -> list[Array | None]:
        """From a tangent per argument to one per output, which is None for an output that isn't floating."""
        self.call.guard(self._check, tangents)
        self.check_phases(self._moving([tangents]))
        (found,) = self.push([tangents])
        return _filled(found, self.outputs)

    def _check(self, tangents: Direction) -> None:
        names = self.call.inputs
        if len(tangents) > len(names):
            raise InvalidInput(
                f"takes {len(names)} tangent(s) ({', '.join(names[:20])}), got {len(tangents)}"
            )
        for name, tensor, tangent in zip(names, self.inputs, tangents, strict=False):
            _check_tangent(name, tensor, tangent)

    def check_phases(self, wrt: Sequence[str]) -> None:
        """Raises if the outputs depend on complex vectors' arbitrary phases, which only backward can tell."""
        if wrt and self._is_expanded:
            is_at_risk = _has_arbitrary_phases(self.call.guard(lambda: self._expanded).program)
        else:
            is_at_risk = self.call.traits.arbitrary_phases and _any_complex(self.outputs)
        if wrt and is_at_risk:
            self._backward(_random_gradients(self.outputs), wrt)

    def places(self, names: Sequence[str]) -> dict[str, int]:
        """Where these arguments are among the inputs. Raises if they have no gradient."""
        if self.call.dependency(names) is None:
            raise InvalidInput(f"{self.call.operator.name}: has no backward")
        wanted = set(names)
        return {name: at for at, name in enumerate(self.call.arguments) if name in wanted}

    def unit_gradients(self) -> Iterator[tuple[int, tuple[int, ...], complex, list[Array | None]]]:
        """For each real number of the outputs: its output, index and part, and gradients that pick it."""
        zeros = [np.zeros(y.shape, y.dtype) if is_floating(y) else None for y in self.outputs]
        for at, y in enumerate(self.outputs):
            for index, part in itertools.product(np.ndindex(y.shape), parts_of(y)) if is_floating(y) else ():
                yield at, index, part, [*zeros[:at], unit(y, index, part), *zeros[at + 1 :]]

    def _backward(self, out_grads: Sequence[Any], wrt: Sequence[str]) -> list[Array | None]:
        return self.call.run_backward(out_grads, self.saved, self.outputs, wrt, self.context).grads

    def is_loss_head(self, wrt: Sequence[str]) -> bool:
        """Its backward is that of a loss which it never computes, and so tells nothing of its outputs."""
        if self.call.labels:
            return True
        needed = self.call.dependency(wrt)
        if needed is None or needed.out_grads:
            return False
        return any(x is not None and x.any() for x in self._backward([], wrt))

    def _moving(self, directions: Sequence[Direction]) -> list[str]:
        """The arguments that have both a tangent and a gradient."""
        names = self.call.arguments
        given = {name for t in directions for name, x in zip(names, t, strict=False) if x is not None}
        return self.call.differentiable(self.inputs, list(given))

    def push(self, directions: Sequence[Direction]) -> list[Tangents]:
        """The outputs' tangents for each direction."""
        call, wrt = self.call, self._moving(directions)
        if not wrt or not any(map(is_floating, self.outputs)):
            return [[None] * len(self.outputs) for _ in directions]
        places = self.places(wrt)
        kept = set(places.values())
        directions = [
            [t[at] if at in kept and at < len(t) else None for at in range(len(self.inputs))]
            for t in directions
        ]
        with reporting(None), np.errstate(all="ignore"):
            if self._is_expanded:
                found = call.guard(self._through_expansion, directions)
            elif call.is_approximate:
                found = self._by_differences(directions)
            elif self.is_loss_head(wrt):
                found = self._of_loss_head(directions)
            elif (traced := self._traced_backward(wrt)) is not None:
                found = transposed(traced, [[t[at] for at in places.values()] for t in directions])
            elif self._is_affine(wrt):
                found = [self._by_forward(places, t) for t in directions]
            else:
                found = self._by_elements(wrt, directions)
        return [[*map(_like, tangents, self.outputs)] for tangents in found]

    @property
    def _is_expanded(self) -> bool:
        return isinstance(self.call.own, Composite) and self.call.own.differentiates_expansion

    @cached_property
    def _expanded(self) -> _Expanded:
        call, context = self.call, self.context
        assert isinstance(call.own, Composite)
        runner, inputs = call.own.runner_and_inputs(call.env, self.inputs)
        draws = [resources.acquire(kind, np, context.seed, context.stream) for kind in call.resources]
        seed = inner_seed(EnvArguments(resource=draws))
        with reporting(None):
            program = _whole_program(runner, inputs, None, call.is_train, seed)
        return _Expanded(program, runner.graph.parameters(), inputs, seed)

    def _through_expansion(self, directions: Sequence[Direction]) -> list[Tangents]:
        program, parameters, inputs, seed = self._expanded
        named = [{name: direction[int(name)] for name in inputs} for direction in directions]
        found = _through_steps(program, {**parameters, **inputs}, named, seed)
        return [tangents[: len(self.outputs)] for tangents in found]  # any states follow

    def _by_differences(self, directions: Sequence[Direction]) -> list[Tangents]:
        differences = self.call.guard(self.call.differences, self.inputs, self.context)
        return [self.call.guard(differences.along, direction) for direction in directions]

    def _of_loss_head(self, directions: Sequence[Direction]) -> list[Tangents]:
        """A built-in one knows its derivative. A plugin's is estimated, as its description says."""
        call, output = self.call, self.outputs[0]
        if not call.trusted:
            return self._by_differences(directions)
        return [
            [None if tangent is None else call.own.head_tangent(call.env, tangent, output)]
            for tangent, *_ in directions
        ]

    def _traced_backward(self, wrt: Sequence[str]) -> Expansion | None:
        """From the outputs' gradients to those of `wrt`; None if it can't be traced."""
        symbols = [Symbol(y.shape, y.dtype) if is_floating(y) else None for y in self.outputs]
        with suppress(Exception), Trace(self.call.is_train) as trace:
            grads = self._backward([symbol and StandIn.of_input(symbol) for symbol in symbols], wrt)
            wanted = (grad for name, grad in zip(self.call.arguments, grads, strict=True) if name in wrt)
            traced = Expansion.of(
                trace, symbols, [as_stand_in(0.0 if x is None else x).symbol for x in wanted]
            )
            if traced.is_static and all(equation.is_pure for equation in traced.equations):
                return traced
        return None

    def _is_affine(self, wrt: Sequence[str]) -> bool:
        """Whether it is affine in each argument, whose gradient then reads neither that nor an output."""
        reads = {name: self.call.dependency([name]) for name in wrt}
        return self.call.trusted and all(
            x and not x.outputs and name not in x.inputs for name, x in reads.items()
        )

    def _by_forward(self, places: dict[str, int], direction: Direction) -> Tangents:
        """An affine operator's tangents, f(t) - f(0). Inputs that are only added are zeroed, for accuracy."""
        call, specs = self.call, [Spec(y.shape, y.dtype) for y in self.outputs]
        totals: Tangents = [None] * len(specs)
        for name, at in places.items():
            if direction[at] is not None and (needed := call.dependency([name])):
                factors = {*needed.inputs, *call.without_gradient}
                base = [
                    np.array(x) if role in factors or not is_floating(x) else np.zeros_like(x)
                    for role, x in zip(call.inputs, self.inputs, strict=True)
                    if x is not None
                ]
                moved = [*base[:at], direction[at], *base[at + 1 :]]
                ends = zip(*(call.run(point, specs, self.context) for point in (moved, base)), strict=True)
                totals = [*map(add, totals, (a - b if is_floating(a) else None for a, b in ends))]
        return totals

    def _by_elements(self, wrt: Sequence[str], directions: Sequence[Direction]) -> list[Tangents]:
        """The last resort: one backward for each element of the outputs."""
        found: list[Any] = [
            [np.zeros(y.shape, y.dtype) if is_floating(y) else None for y in self.outputs] for _ in directions
        ]
        for at, index, part, out_grads in self.unit_gradients():
            grads = self._backward(out_grads, wrt)
            for tangents, direction in zip(found, directions, strict=True):
                tangents[at][index] += part * inner(direction, grads)
        return found


def graph_jvp(
    runner: Runner,
    inputs: Mapping[str, Array],
    tangents: Mapping[str, Array],
    is_train: bool,
    outputs: Sequence[str] | None,
    forward: Outcome,
) -> list[Array | None]:
    """The tangents of the outputs that forward gave. Those of parameters may be given too."""
    tensors = {**runner.graph.parameters(), **inputs}
    for name, tangent in tangents.items():
        if name not in tensors:
            raise InvalidInput(f"tangents: {unknown_name('input or parameter', name, tensors)}")
        _check_tangent(excerpt(name), tensors[name], tangent)
    varying = {name: tensors[name] for name in (*inputs, *tangents)}  # no trace may take these as constants
    with reporting(None):
        program = _whole_program(runner, varying, outputs, is_train, forward.seed)
        wrt = [name for name in tangents if is_floating(tensors[name])]
        if wrt and _has_arbitrary_phases(program):  # backward raises if the outputs depend on them
            runner.execute(
                varying, outputs, is_train, forward.seed, (_random_gradients(forward.outputs), wrt)
            )
        return _filled(_through_steps(program, tensors, [tangents], forward.seed)[0], forward.outputs)


def _whole_program(
    runner: Runner,
    inputs: Mapping[str, Array],
    outputs: Sequence[str] | None,
    is_train: bool,
    seed: int | None,
) -> Program:
    """The graph's steps through all stages. Where sizes depend on values, earlier stages run first."""
    stage, backend = runner.first_stage(inputs, outputs, is_train, None, lambda _: None).stage, Interpreter()
    while not stage.is_last:
        results = backend.run(
            backend.plan(stage.program(), runner.graph.parameters()), inputs, (), seed, None
        )
        inputs, stage = {**inputs, **dict(zip(stage.handed_on, results, strict=True))}, stage.after(results)
    return straight_through(stage.whole())


def _through_steps(
    program: Program,
    tensors: Mapping[str, Array],
    directions: Sequence[Mapping[str, Array]],
    seed: int | None,
) -> list[Tangents]:
    """Values and tangents go through a program together, and each is dropped after its last use."""
    zeros = [None] * len(directions)
    live: dict[Any, Sequence[Any]] = {None: [None, *zeros]}  # a value, then its tangent in each direction
    live |= {value: [symbol.contents, *zeros] for value, symbol in program.constants.items()}
    live |= {
        value: [tensors[name], *(t.get(name) for t in directions)]
        for name, value in program.variables.items()
    }
    given, held, rows = set(live), 0, range(1 + len(directions))
    for step, dead in zip(program.steps, last_uses(program.steps, program.outputs), strict=True):
        assert isinstance(step, steps.Forward)
        inputs, *tangents = ([live[value][row] for value in step.inputs] for row in rows)
        with blame(step.node):
            held += len(rows) * byte_count(program.specs_of(step.outputs))
            limits.check_memory(held, "for its tangents")
            results, count = step.run(inputs, Context(seed)), len(step.results)
            forward = Forward([*results[:count]], [*results[count:]], seed)
            point = Linearized(step.call, inputs, forward, step.stream)
            live.update(
                zip(step.results, zip(point.outputs, *point.push(tangents), strict=True), strict=True)
            )
        live.update(
            (value, [state, *zeros])
            for value, state in zip(step.outputs[count:], results[count:], strict=True)
        )
        held -= len(rows) * byte_count([program.specs[value] for value in dead if value not in given])
        for value in dead:
            del live[value]
    return [[live[value][row] for value in program.outputs] for row in rows[1:]]


def _has_arbitrary_phases(program: Program) -> bool:
    return any(
        step.call.traits.arbitrary_phases and _any_complex(program.specs_of(step.outputs))
        for step in program.steps
        if isinstance(step, steps.Forward)
    )


def _any_complex(tensors: Sequence[Any]) -> bool:
    return any(x.dtype is not None and x.dtype.kind == "c" for x in tensors)


def _random_gradients(outputs: Sequence[Array]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [
        np.asarray(sum(part * rng.standard_normal(y.shape) for part in parts_of(y)), y.dtype)
        if is_floating(y)
        else np.zeros_like(y)
        for y in outputs
    ]


def _check_tangent(name: str, tensor: Array | None, tangent: Array | None) -> None:
    if tangent is None:
        return
    if tensor is None:
        raise InvalidInput(f"{name} has a tangent, but is absent")
    if tangent.shape != tensor.shape:
        raise ShapeMismatch(f"the tangent of {name} must have shape {tensor.shape}, got {tangent.shape}")
    if is_floating(tensor) and tangent.dtype != tensor.dtype:
        raise InvalidInput(f"the tangent of {name} must be {tensor.dtype}, got {shown(tangent.dtype)}")


def _filled(tangents: Tangents, outputs: Sequence[Array]) -> list[Array | None]:
    """The tangents, with zeros for a floating output that has none, and None for any other output."""
    pairs = zip(tangents, outputs, strict=True)
    return [_like(np.zeros(y.shape, y.dtype) if t is None else t, y) for t, y in pairs]


def _like(tangent: Array | None, output: Array) -> Array | None:
    return np.asarray(tangent, output.dtype) if tangent is not None and is_floating(output) else None
