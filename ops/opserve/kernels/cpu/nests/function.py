"""A loop or a branch as one function: its bodies, what they carry, and the steps that are left to NumPy."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opserve.base.arrays import Array as HostArray
from opserve.base.arrays import DType
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.kernels.cpu.control import either, repeat_while
from opserve.kernels.cpu.nests.algebra import library_rule
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Counting,
    Registers,
    Stored,
    is_small,
    plus,
)
from opserve.kernels.cpu.nests.carrying import Home, Pile, move
from opserve.kernels.cpu.nests.elements import scalar
from opserve.kernels.cpu.nests.frame import DONE, FAILURE, FIRST_ROW, HASTY, TOTAL, Frame, Memory
from opserve.kernels.cpu.nests.gufuncs import decomposition, gufunc_rule, is_ordinary
from opserve.kernels.cpu.nests.haste import in_doubt
from opserve.kernels.cpu.nests.numbers import INT64, Number, constant
from opserve.kernels.cpu.nests.ordering import is_ordering, is_short, search, sort
from opserve.kernels.cpu.nests.reductions import added_up
from opserve.kernels.cpu.nests.rows import lanes_for, row_numbers
from opserve.kernels.cpu.nests.scalars import scalar_rule
from opserve.kernels.cpu.nests.scope import Scope, stored_in
from opserve.kernels.cpu.nests.sliding import sliding_rule
from opserve.kernels.cpu.nests.steps import rule_for
from opserve.kernels.cpu.nests.sweeps import with_sums_left_open
from opserve.kernels.cpu.staging import I64, Cell, Int, at_least, at_most, building
from opserve.operators.function import as_list
from opserve.operators.shapes import Hole
from opserve.operators.solver import has_holes
from opserve.program.form import Program, Step, Symbol, last_uses
from opserve.program.nested import Block, Branch, Loop, Nested
from opserve.program.routines import REPORT

_TURNS_AT_ONCE = 4096  # of a light loop, between two looks at its fuel


class Described(NamedTuple):
    """Where the words of an array begin: its address, and then its sizes."""

    place: int
    rank: int
    dtype: DType


class Delegated(NamedTuple):
    """A request to run a step's reference. The caller puts each result into its slot, and describes it."""

    step: Step
    inputs: list[Described | None]
    outputs: list[tuple[int, Described]]
    sizes: dict[str, int]  # the word of each name in its kwargs


class Nest:
    """Emits the function for one step, and keeps what its caller must know."""

    def __init__(self, step: Step, may_hasten: bool) -> None:
        self._step, self._may_hasten = step, may_hasten
        self.inputs: list[Described] = []
        self.constants: list[tuple[Described, HostArray]] = []
        self.outputs: list[Described] = []
        self.sizes: dict[str, int] = {}  # the word of each name that the plan gives a number

    def emit(self, words: ir.Value, _: ir.Value) -> None:
        step = self._step
        self.frame = frame = Frame(words)
        self._given, self._constants = frame.memory(), dict[Any, Described]()
        self.sizes = {name.name: frame.reserve(1) for name in sorted(_names_in(step), key=str)}
        if isinstance(step.call, Block):
            program, inputs = step.call.bodies[0], [*step.call.bodies[0].inputs.values()]
        else:  # some of its rows
            inputs, outputs = [Symbol(*x.spec) for x in step.reads], [*map(_of_any_length, step.outputs)]
            program = Program({}, [Step(step.call, inputs, outputs)], outputs)
        scope = Scope(frame, program, {Var(name): frame[place] for name, place in self.sizes.items()})
        self.inputs = [self._described(x) for x in inputs]
        for symbol, described in zip(inputs, self.inputs, strict=True):
            scope.define(symbol, self._read(self._given, described, symbol))
        doubted = in_doubt(program) if self._may_hasten else None
        frame.is_hasty, values = doubted is not None, list[Stored]()
        for value in self._body(scope):
            is_own = scope.is_ours(value) and value.memory.slot is not None  # type: ignore[attr-defined]
            room: Any = value if is_own else scope.copied(value, frame.new_slot())
            scope.owned.discard(room.memory)
            values.append(room)
        for value in (
            x for x, symbol in zip(values, program.outputs, strict=True) if symbol in (doubted or ())
        ):
            total = added_up(scope, value)
            with building.get().if_then(total.differs(total).ir, likely=False):
                frame[FAILURE] = HASTY
        self.outputs = [*map(self._written, values)]
        scope.sweeps.finish()
        frame.finish()

    def _described(self, like: Any) -> Described:
        return Described(self.frame.reserve(1 + len(like.shape)), len(like.shape), like.dtype)

    def _written(self, value: Stored) -> Described:
        described = self._described(value)
        for at, word in enumerate([Int(building.get().ptrtoint(value.address, I64)), *value.shape]):
            self.frame[described.place + at] = word
        return described

    def _read(self, memory: Memory, described: Described, like: Any) -> Stored:
        shape = tuple(
            x if type(x) is int else self.frame[described.place + 1 + at] for at, x in enumerate(like.shape)
        )
        return stored_in(memory, self.frame[described.place], shape, like.dtype)

    def _constant(self, symbol: Symbol) -> Array:
        array: Any = symbol.contents
        if (
            array.dtype == INT64
            and array.ndim == 1 < array.size
            and array.min() >= 0
            and len({*np.diff(array).tolist()}) == 1
        ):
            return Counting(array.shape, (int(array[0]), [int(array[1] - array[0])]))
        if is_small(array.shape):
            return Registers(
                Array(array.shape, array.dtype, lambda index: constant(array[tuple(index)], array.dtype))
            )
        if symbol.digest not in self._constants:
            self.constants.append((self._constants.setdefault(symbol.digest, self._described(array)), array))
        return self._read(self._given, self._constants[symbol.digest], array)

    def _body(self, scope: Scope) -> list[Array]:
        program = scope.program
        scope.values.update((x, self._constant(x)) for x in program.constants)
        for symbol in [x for x in scope.values if not scope.uses[x]]:
            del scope.values[symbol]
        steps = with_sums_left_open(program.steps)
        for step, dying in zip(steps, last_uses(steps, program.outputs), strict=True):
            scope.dying, scope.lanes = dying, max(map(scope.lanes_of, step.outputs), default=1)
            rule = self._rule(step, scope.lanes)
            results = as_list(rule(scope, step, *map(scope.values.__getitem__, step.reads)))
            for symbol, result in zip(step.outputs, results, strict=True):
                scope.define(symbol, result)
            for symbol in dying:
                del scope.values[symbol]
        scope.dying = ()
        return [scope.values[x] for x in program.outputs]

    def _rule(self, step: Step, lanes: int) -> Callable[..., Any]:
        if isinstance(step.call, Nested):
            return self._loop if isinstance(step.call, Loop) else self._branch
        if step.op == REPORT:
            return self._reported
        if is_ordering(step):
            return search if step.op == "np::searchsorted" else partial(self._either, is_short, sort)
        for_one_row = lanes == 1 and (
            library_rule(step) or gufunc_rule(step) or sliding_rule(step) or scalar_rule(step)
        )
        if for_one_row is decomposition:
            return partial(self._either, is_ordinary, decomposition)
        return for_one_row or rule_for(step) or self._delegated

    def _reported(self, scope: Scope, step: Step, *counts: Array) -> Array:
        """The caller passes the latest on, whenever it is asked for anything."""
        for place, count in zip((DONE, TOTAL), counts, strict=True):
            self.frame[place] = Int(building.get().bitcast(count.at(()).ir, I64))
        return counts[0]

    def _either(self, suits: Any, rule: Any, scope: Scope, step: Step, *reads: Array) -> list[Array]:
        """Inputs that don't suit the rule are left to NumPy."""
        homes = [Home(scope, x) for x in step.outputs]
        holds = suits(scope, step, *reads)
        scope.sweeps.finish()
        for is_ours in either(holds):
            move(scope, as_list((rule if is_ours else self._delegated)(scope, step, *reads)), homes)
        return [home.value(scope) for home in homes]

    def _delegated(self, scope: Scope, step: Step, *_reads: Array) -> list[Array]:
        frame, names = self.frame, {x for x in scope.sizes if x in step.holes or not has_holes(x)}
        sizes = {name.name: frame.reserve(1) for name in sorted(names, key=str)}
        for name in names:
            frame[sizes[name.name]] = scope.sizes[name]
        inputs = [None if x is None else self._written(scope.dense(scope.values[x])) for x in step.inputs]
        outputs = [(frame.new_slot(), self._described(x)) for x in step.outputs]
        frame.ask(Delegated(step, inputs, [(memory.slot, x) for memory, x in outputs], sizes))  # type: ignore[misc]
        scope.owned.update(memory for memory, _ in outputs)
        return [self._read(*pair, x) for pair, x in zip(outputs, step.outputs, strict=True)]

    def _inner(
        self,
        scope: Scope,
        body: Program,
        inputs: Sequence[Array],
        owned: Collection[Memory],
        wide: Mapping[Symbol, int] = {},
    ) -> Scope:
        inner = Scope(self.frame, body, scope.sizes, owned, wide or scope.wide)
        for symbol, value in zip(body.inputs.values(), inputs, strict=True):
            inner.define(symbol, value)
        return inner

    def _branch(self, scope: Scope, step: Step, *_reads: Array) -> list[Array]:
        call: Any = step.call
        for symbol in step.reads:
            scope.lanes = scope.lanes_of(symbol)
            scope.values[symbol] = scope.settled(scope.values[symbol])
        inputs = [scope.values[x] for x in step.reads]
        lasting = {
            memory for x, value in scope.values.items() if x not in scope.dying for memory in value.reads
        }
        owned = {
            memory for x in inputs for memory in x.reads if memory in scope.owned and memory not in lasting
        }
        homes = [Home(scope, x) for x in step.outputs]
        for is_true in either(inputs[0].at([0] * len(inputs[0].shape)).as_condition()):
            inner = self._inner(scope, call.bodies[not is_true], inputs, owned)
            move(inner, self._body(inner), homes)
        return [home.value(scope) for home in homes]

    def _loop(self, scope: Scope, step: Step, *_reads: Array) -> list[Array]:
        call: Any = step.call
        body, carried, frame = call.body, call.carried, self.frame
        count = at_least(scope.values[step.reads[0]].at(()).as_int(), 0)
        wide = lanes_for(call) if call.is_over_rows and not scope.wide else {}
        rows = wide.get(body.inputs["x0"], 1)  # in a turn
        offset = frame[FIRST_ROW] if call is self._step.call else 0
        homes = [Home(scope, x) for x in [*body.inputs.values()][1 : 1 + carried]]
        for symbol in step.reads[1 + carried :]:
            scope.lanes = scope.lanes_of(symbol)
            scope.values[symbol] = scope.settled(scope.values[symbol])
        for at, home in enumerate(homes, 1):
            scope.lanes, symbol = home.lanes, step.reads[at]
            home.begin(
                scope, scope.values[symbol] if home.is_small else scope.writable(symbol, step.reads[at + 1 :])
            )
        captured = [scope.values[x] for x in step.reads[1 + carried :]]
        piles = [Pile(scope, x, None if call.is_conditional else count) for x in body.outputs[carried:]]
        turn, is_light = Cell(Int.of(0)), _is_light(body)

        def goes_on(end: Int) -> Any:
            return (
                (turn.value < end) & homes[0].value(scope).at(()).as_condition()
                if call.is_conditional
                else turn.value < end
            )

        for _ in repeat_while(lambda: goes_on(count)):
            first = turn.value
            end = first + at_most(count - first, _TURNS_AT_ONCE)
            for _ in repeat_while(lambda: goes_on(end)) if is_light else [None]:  # noqa: B023
                at = Int.of(plus(turn.value, offset))
                number = row_numbers(at, count + offset, rows) if wide else Number(at.ir, INT64)
                inputs = [scalar(number), *(home.value(scope) for home in homes), *captured]
                inner = self._inner(scope, body, inputs, [home.memory for home in homes if home.memory], wide)
                results = self._body(inner)
                for pile, piece in zip(piles, results[carried:], strict=True):
                    if wide:
                        pile.add_rows(inner, piece, rows, count)
                    else:
                        pile.add(inner, piece)
                move(inner, results[:carried], homes)
                turn.value = at_most(turn.value + rows, count) if wide else plus(turn.value, 1)
            frame.spend((turn.value - first) * (len(body.steps) + 1))
            frame.breathe()
        return [
            *(x.value(scope) for x in homes),
            *(x.value(scope) for x in piles),
            scalar(Number(turn.value.ir, INT64)),
        ]


def _of_any_length(like: Symbol) -> Symbol:
    return Symbol(like.shape and (Hole(fillable=False), *like.shape[1:]), like.dtype)


def _is_light(body: Program) -> bool:
    """Whether a turn takes no loop of its own."""
    in_place = ("np::scatter", "np::update_slice", "np::checked")
    return all(
        all(map(_is_light, step.call.bodies))
        if isinstance(step.call, Branch)
        else not isinstance(step.call, Loop)
        and (step.op == REPORT or bool(rule_for(step)))
        and all(
            is_small(x.shape)
            for x in (
                step.reads[1:]
                if step.op in in_place
                else step.outputs
                if step.op in ("np::gather", "np::slice")
                else [*step.reads, *step.outputs]
            )
        )
        for step in body.steps
    )


def _names_in(step: Step) -> set[Var]:
    sizes = [*step.expressions, *(size for x in (*step.reads, *step.outputs) for size in x.shape)]
    inner = (x for body in getattr(step.call, "bodies", ()) for x in body.steps)
    own = {
        name
        for size in sizes
        if isinstance(size, PrimExpr)
        for name in variables(size)
        if not has_holes(name)
    }
    return own.union(*map(_names_in, inner))
