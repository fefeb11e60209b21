"""One run of a plan: its memory, and what each kind of instruction does to it."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError
from opserve.kernels.cpu.launch import Batch
from opserve.kernels.cpu.views import Buffer
from opserve.operators.call import Context
from opserve.program.form import Origin, Symbol
from opserve.runtime.arena import Arena
from opserve.runtime.instructions import Import, Reference, Views

Seconds: TypeAlias = dict[tuple[Origin | None, str], float]  # by node and kind of call


class Run(NamedTuple):
    arena: Arena
    arrays: dict[Symbol, Array]
    outside: dict[Buffer, Array]
    context: Context
    seconds: Seconds | None  # if it is profiled

    def array(self, value: Symbol, views: Views) -> Array:
        return self.arena.array(views[value], self.outside) if value in views else self.arrays[value]

    def drop(self, dead: list[Symbol]) -> None:
        for value in dead:
            del self.arrays[value]


class Action(NamedTuple):
    node: Origin | None
    kind: str
    do: Callable[[Run], None]


def perform(actions: Sequence[Action], run: Run) -> None:
    for node, kind, do in actions:
        if kind == "slices":  # their own plans name and time the nodes
            do(run)
            continue
        start = time.perf_counter()
        try:
            do(run)
        except OpserveError as error:
            raise (error.at(node.place) if node else error) from error.__cause__
        if run.seconds is not None:
            run.seconds[node, kind] += time.perf_counter() - start


def run_batch(batch: Batch, run: Run) -> None:
    batch.run(run.arena.address, run.outside)


def run_import(instruction: Import, dead: list[Symbol], run: Run) -> None:
    np.copyto(run.arena.array(instruction.view, {}), run.arrays[instruction.value])
    run.drop(dead)


def run_reference(instruction: Reference, dead: list[Symbol], run: Run) -> None:
    step, views = instruction
    inputs = [value and run.array(value, views) for value in step.inputs]
    reused = [run.arena.memory, *run.outside.values()]
    for value, result in zip(step.outputs, step.run(inputs, run.context), strict=True):
        # A view of the arena would be overwritten, and a plugin may reuse what it returned.
        borrowed = not step.call.trusted or any(np.may_share_memory(result, x) for x in reused)
        run.arrays[value] = result.copy(order="K") if borrowed else result
    run.drop(dead)
