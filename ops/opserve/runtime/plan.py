"""A plan: a flat list of calls that computes one program, with its buffers placed."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from opserve.arrays import Array
from opserve.errors import OpserveError
from opserve.graph.nodes import Node, Value
from opserve.graph.program import Program, last_uses
from opserve.graph.steps import Context
from opserve.kernels.cpu.launch import Batch, Launch
from opserve.limits import limits
from opserve.runtime.arena import Arena, place
from opserve.runtime.constants import Constants
from opserve.runtime.lowering import Import, Instruction, Lowering, Reference
from opserve.runtime.rules import lower


class _Run(NamedTuple):
    arena: Arena
    arrays: dict[Value, Array]
    context: Context


class _Uses(NamedTuple):
    reads: list[Value]
    outputs: list[Value]


class _Call(NamedTuple):
    node: Node
    kind: str
    action: Callable[[_Run], None]


class Plan:
    """Several threads may run one plan at once, each with an arena of its own."""

    def __init__(self, program: Program, constants: Constants, threads: int) -> None:
        program.check_memory()
        lowering = Lowering(program, constants, threads)
        self._result_views = lowering.run(lower)
        self.program, self._threads, self._instructions = program, threads, lowering.instructions
        self._results = program.results
        self.arena_size = place(lowering.buffers)
        limits.check_memory(4 * self.arena_size)
        self._dead = last_uses(
            [_arrays_of(instruction) for _, instruction in self._instructions], self._results
        )
        needed = {*self._results, *itertools.chain(*self._dead)}
        self._constants = {value: array for value, array in constants.items() if value in needed}
        self._inputs = {name: value for name, value in program.variables.items() if value not in constants}
        self._calls = self._grouped(lambda node: None)

    @cached_property
    def _calls_by_node(self) -> list[_Call]:
        return self._grouped(lambda node: node)

    def _grouped(self, group_of: Callable[[Node], Any]) -> list[_Call]:
        """The instructions as calls. Neighbouring launches of one group become one batch."""
        calls = []
        rows = [
            (node, instruction, dead)
            for (node, instruction), dead in zip(self._instructions, self._dead, strict=True)
        ]
        for _, group in itertools.groupby(
            rows, lambda row: group_of(row[0]) if isinstance(row[1], Launch) else id(row)
        ):
            (node, first, dead), *rest = group
            if isinstance(first, Launch):
                launches: Any = [first, *(launch for _, launch, _ in rest)]
                calls.append(_Call(node, "kernel", partial(_run_batch, Batch(launches, self._threads))))
            elif isinstance(first, Import):
                calls.append(_Call(node, "copy", partial(_run_import, first, dead)))
            else:
                calls.append(_Call(node, "reference", partial(_run_reference, first, dead)))
        return calls

    def run(
        self,
        arena: Arena,
        inputs: Mapping[str, Array],
        out_grads: Sequence[Array],
        seed: int | None,
        profile: list[dict[str, Any]] | None = None,
    ) -> list[Array]:
        """The program's results, as arrays of their own. Each node's time is added to `profile`."""
        arrays = self._constants | {value: inputs[name] for name, value in self._inputs.items()}
        arrays.update(zip(self.program.out_grads, out_grads, strict=True))
        run = _Run(arena, arrays, Context(seed, np))
        seconds: dict[tuple[Node, str], float] = defaultdict(float)
        for node, kind, action in self._calls if profile is None else self._calls_by_node:
            start = time.perf_counter()
            try:
                action(run)
            except OpserveError as error:
                raise error.at(node._place) from error.__cause__
            if profile is not None:
                seconds[node, kind] += time.perf_counter() - start
        if profile is not None:
            profile += [node._timing(kind, total) for (node, kind), total in seconds.items()]
        views = self._result_views
        return [
            np.array(arena.array(views[value]) if value in views else arrays[value], order="C")
            for value in self._results
        ]


def _arrays_of(instruction: Instruction) -> _Uses:
    """What it reads and writes outside the arena."""
    if isinstance(instruction, Reference):
        step = instruction.step
        return _Uses([value for value in step.reads if value not in instruction.views], step.outputs)
    return _Uses([instruction.value] if isinstance(instruction, Import) else [], [])


def _run_batch(batch: Batch, run: _Run) -> None:
    batch.run(run.arena.address)


def _run_import(instruction: Import, dead: list[Value], run: _Run) -> None:
    np.copyto(run.arena.array(instruction.view), run.arrays[instruction.value], casting="unsafe")
    for value in dead:
        del run.arrays[value]


def _run_reference(instruction: Reference, dead: list[Value], run: _Run) -> None:
    step, views = instruction
    inputs = [
        value and (run.arena.array(views[value]) if value in views else run.arrays[value])
        for value in step.inputs
    ]
    for value, result in zip(step.outputs, step.run(inputs, run.context), strict=True):
        # A view of the arena would be overwritten, and a plugin may reuse what it returned.
        borrowed = not step.call.operator._trusted or np.may_share_memory(result, run.arena.floats)
        run.arrays[value] = result.copy(order="K") if borrowed else result
    for value in dead:
        del run.arrays[value]
