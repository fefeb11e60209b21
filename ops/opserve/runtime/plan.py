"""A plan: a flat list of calls that computes one program, with its buffers placed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array, Precision
from opserve.base.limits import limits
from opserve.base.specs import byte_count
from opserve.expr.nodes import current_sizes
from opserve.expr.sizes import Evaluator
from opserve.kernels.cpu.launch import Batch, Launch
from opserve.kernels.cpu.threads import side_by_side
from opserve.kernels.cpu.views import aligned_empty
from opserve.operators.call import Context
from opserve.program.form import PAUSE, Program, Step, Symbol, last_uses
from opserve.program.nested import Block
from opserve.runtime.arena import Arena, place
from opserve.runtime.constants import Constants
from opserve.runtime.instructions import Import, InSlices, Instruction, Reference, Views
from opserve.runtime.lowering import Lowering
from opserve.runtime.rules import lower
from opserve.runtime.running import (
    Action,
    Run,
    Seconds,
    Spot,
    Spots,
    perform,
    run_batch,
    run_import,
    run_reference,
)


class _Uses(NamedTuple):
    reads: list[Symbol]
    outputs: list[Symbol]


class Plan:
    """Several threads may run one plan at once, each with an arena of its own.

    All that hangs on the sizes is in one list of numbers. With names, `at` works those out.
    """

    def __init__(
        self,
        program: Program,
        constants: Constants,
        threads: int,
        precision: Precision,
        outer: Views | None = None,
    ) -> None:
        program.check_memory(fuses=True)
        lowering = Lowering(program, constants, threads, precision, outer)
        result_views = lowering.run(lower)
        self.program, self._threads, self._results = program, threads, program.results
        instructions = lowering.instructions
        slices = {
            x.step: _Slices(x, constants, threads, precision)
            for _, x in instructions
            if isinstance(x, InSlices)
        }
        arena_size = place(buffer for buffer in lowering.buffers if not buffer.is_outside)
        owned_bytes = sum(view.address.owner.size for view in lowering.owned.values())
        self.sizes: Mapping[str, int] = {}
        self._numbers: Any = [arena_size, (arena_size + constants.folded_bytes, owned_bytes)]
        self._result_spots, self._borrowed = self._spots(result_views), lowering.borrowed
        self._owned = self._spots(lowering.owned)
        self._held = constants.held
        self.arrays = [array for held in self._held for array in held.charged]
        deaths = last_uses([_arrays_of(instruction) for _, instruction in instructions], self._results)
        needed = {*self._results, *itertools.chain(*deaths)}
        self._constants = {value: array for value, array in constants.items() if value in needed}
        # A primitive keeps nothing, so what it returns needs no copy unless it is a view or was given to it.
        makers = (x for x in lowering.steps if x.op.startswith("np::") or isinstance(x.call, Block))
        self._from_primitives = {
            x: type(step.call) is Block for step in makers for x in step.outputs if x in self._results
        }
        self._appended = lowering.appended  # a copy would have no room to grow
        self._inputs = {name: value for name, value in program.inputs.items() if value not in constants}
        self._pause: tuple[Step, Spots] | None = None
        self._calls = self._actions(
            [(*row, dead) for row, dead in zip(instructions, deaths, strict=True)], slices
        )
        if sizes := current_sizes.get():
            self._evaluator = Evaluator(tuple(self._numbers), sizes.parts)
            self._numbers = None
        else:
            limits.check_memory(max(self._numbers[1]))

    def at(self, sizes: Mapping[str, int]) -> "Plan":
        plan = object.__new__(Plan)
        vars(plan).update(vars(self), sizes=sizes, _numbers=self._evaluator(sizes))
        limits.check_memory(max(plan._numbers[1]))
        return plan

    def __getstate__(self) -> dict[str, Any]:
        """Only what runs. Its batches hold their weights."""
        return vars(self) | {"program": Program({}, [], []), "_held": [], "arrays": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._numbers:
            limits.check_memory(max(self._numbers[1]))

    @property
    def arena_size(self) -> int:
        return self._numbers[0]  # type: ignore[no-any-return]

    def _place_of(self, numbers: Any) -> int:
        self._numbers.append(numbers)
        return len(self._numbers) - 1

    def _spots(self, views: Views) -> Spots:
        spots = {}
        for value, view in views.items():
            buffer = view.address.owner
            layout = self._place_of((buffer.offset + view.address.byte_offset, view.shape, view.byte_strides))
            spots[value] = Spot(buffer if buffer.is_outside else None, view.dtype, layout)
        return spots

    def _actions(self, rows: Sequence[tuple[Any, ...]], slices: Mapping[Any, "_Slices"]) -> list[Action]:
        """Neighbouring launches become one batch."""
        calls = []
        for _, group in itertools.groupby(rows, lambda row: isinstance(row[1], Launch) or id(row)):
            whole = [*group]
            node, first, dead = whole[0]
            if isinstance(first, Launch):
                batch = Batch([launch for _, launch, _ in whole], self._threads)
                nodes = [(node, len([*run])) for node, run in itertools.groupby(row[0] for row in whole)]
                calls.append(
                    Action(node, "kernels", partial(run_batch, batch, nodes, self._place_of(batch.sizes)))
                )
            elif isinstance(first, Import):
                spot = self._spots({first.value: first.view})[first.value]
                calls.append(Action(node, "copy", partial(run_import, first.value, spot, dead)))
            elif isinstance(first, InSlices):
                calls.append(
                    Action(node, "slices", partial(slices[first.step].run, self._spots(first.views), dead))
                )
            elif first.step.op == PAUSE:
                self._pause = first.step, self._spots(first.views)
                calls.append(Action(node, "pause", partial(Run.drop, dead=dead)))
            else:
                limits.check_memory(byte_count(first.step.outputs))
                calls.append(
                    Action(
                        node, "reference", partial(run_reference, first.step, self._spots(first.views), dead)
                    )
                )
        return calls

    def run(
        self,
        arena: Arena,
        inputs: Mapping[str, Array],
        context: Context,
        profile: list[dict[str, Any]] | None = None,
    ) -> list[Array]:
        """The program's results, as arrays of their own. Each node's time is added to `profile`."""
        seconds: Seconds | None = None if profile is None else defaultdict(float)
        results = self.execute(arena, inputs, context, seconds)
        if profile is not None and seconds:
            profile += [node.timing(kind, total) for (node, kind), total in seconds.items() if node]
        return self._of_their_own(results, [*inputs.values()])

    def run_to_pause(
        self, arena: Arena, inputs: Mapping[str, Array], context: Context
    ) -> tuple[list[Array], Callable[[Sequence[Array]], list[Array]]]:
        """What the pause reads, and a function that runs the rest, once. The arena is in use until then."""
        assert self._pause is not None
        pause, spots = self._pause
        at = [call.kind for call in self._calls].index("pause")
        run = self._start(arena, inputs, context, None)
        perform(self._calls[:at], run)

        def resume(out_grads: Sequence[Array]) -> list[Array]:
            run.arrays.update(zip(pause.outputs, out_grads, strict=True))
            perform(self._calls[at:], run)
            return self._of_their_own(self._results_of(run), [*inputs.values(), *out_grads])

        return [np.array(run.array(value, spots), order="C") for value in pause.reads], resume

    def execute(
        self,
        arena: Arena,
        inputs: Mapping[str, Array],
        context: Context,
        seconds: Seconds | None,
    ) -> list[Array]:
        """The results, which may be views of the arena or of the inputs."""
        run = self._start(arena, inputs, context, seconds)
        perform(self._calls, run)
        return self._results_of(run)

    def _start(
        self, arena: Arena, inputs: Mapping[str, Array], context: Context, seconds: Seconds | None
    ) -> Run:
        arrays = self._constants | {value: inputs[name] for name, value in self._inputs.items()}
        outside = {
            buffer: np.require(arrays[value], requirements=("C", "A"))
            for value, buffer in self._borrowed.items()
        }
        outside |= {
            x.buffer: aligned_empty(self._numbers[x.layout][1], x.dtype)
            for x in self._owned.values()
            if x.buffer
        }
        return Run(arena, arrays, outside, self._numbers, context, seconds)

    def _results_of(self, run: Run) -> list[Array]:
        return [run.array(value, self._result_spots) for value in self._results]

    def _of_their_own(self, results: list[Array], given: Sequence[Array]) -> list[Array]:
        taken, owned = set(map(id, given)), {*self._owned, *self._appended}
        for index, (value, result) in enumerate(zip(self._results, results, strict=True)):
            is_new = (
                value in self._from_primitives
                and isinstance(result, np.ndarray)
                and (result.flags.owndata or (self._from_primitives[value] and _fills_its_block(result)))
                and result.flags.carray
                and not any(result is x for x in self._constants.values())
            )
            if value not in owned and not (is_new and id(result) not in taken):
                results[index] = np.array(result, order="C")
            owned.discard(value)
            taken.add(id(result))
        return results


def _fills_its_block(result: Array) -> bool:
    """A loop gives up the block of a result that someone holds. It may be larger, from an earlier run."""
    return bool(2 * result.nbytes >= result.base.nbytes)


class _Slices:
    """The plans of a `Sliced` step: one that each thread runs on its slices, and one for the images left."""

    def __init__(
        self, instruction: InSlices, constants: Constants, threads: int, precision: Precision
    ) -> None:
        self._instruction, self._threads, step = instruction, threads, instruction.step

        def plan(images: int, threads: int) -> Plan:
            program, twins = step.program(images)
            return Plan(
                program,
                constants,
                threads,
                precision,
                {twins[x]: view for x, view in instruction.views.items()},
            )

        left = step.outputs[0].shape[0] - step.count * step.size
        self._one, self._rest = plan(step.size, 1), plan(left, threads) if left else None
        instruction.scratch.size = max(
            threads * self._one.arena_size, self._rest.arena_size if self._rest else 0
        )

    def run(self, spots: Spots, dead: list[Symbol], run: Run) -> None:
        step, _, scratch = self._instruction
        inputs, outputs = ([run.array(x, spots) for x in values] for values in (step.reads, step.outputs))
        timings: list[tuple[Seconds, int]] = []

        def take(plan: Plan, at_once: int, images: slice, lane: int) -> None:
            arena = run.arena.part(scratch.offset + lane * plan.arena_size, plan.arena_size)
            seconds: Seconds | None = None if run.seconds is None else defaultdict(float)
            given = {str(place): array[images] for place, array in enumerate(inputs)}
            for output, result in zip(outputs, plan.execute(arena, given, run.context, seconds), strict=True):
                output[images] = result
            timings.append((seconds or {}, at_once))

        slices = [slice(index * step.size, (index + 1) * step.size) for index in range(step.count)]
        side_by_side(partial(take, self._one, self._threads), slices, self._threads)
        if self._rest:
            take(self._rest, 1, slice(slices[-1].stop, None), 0)
        for seconds, at_once in timings:
            for key, spent in seconds.items():
                run.seconds[key] += spent / at_once  # type: ignore[index]
        run.drop(dead)


def _arrays_of(instruction: Instruction) -> _Uses:
    """What it reads and writes outside the arena."""
    if isinstance(instruction, Reference | InSlices):
        step, views = instruction[:2]
        return _Uses([x for x in step.reads if x not in views], [x for x in step.outputs if x not in views])
    return _Uses([instruction.value] if isinstance(instruction, Import) else [], [])
