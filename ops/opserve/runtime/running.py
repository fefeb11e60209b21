"""One run of a plan: its memory, and what each kind of instruction does to it."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType
from opserve.base.errors import OpserveError
from opserve.kernels.cpu.launch import Batch
from opserve.kernels.cpu.views import Buffer
from opserve.operators.call import Context
from opserve.program.form import Origin, Step, Symbol
from opserve.runtime.arena import Arena

Seconds: TypeAlias = dict[tuple[Origin | None, str], float]  # by node and kind of call


class Spot(NamedTuple):
    """Where a value lies, as an array. Its offset, shape and strides are among a run's numbers."""

    buffer: Buffer | None  # if it is outside the arena
    dtype: DType
    layout: int


Spots: TypeAlias = Mapping[Symbol, Spot]


class Run(NamedTuple):
    arena: Arena
    arrays: dict[Symbol, Array]
    outside: dict[Buffer, Array]
    numbers: Sequence[Any]  # all that hangs on the sizes
    context: Context
    seconds: Seconds | None  # if it is profiled

    def at(self, spot: Spot) -> Array:
        offset, shape, strides = self.numbers[spot.layout]
        memory = self.arena.memory if spot.buffer is None else self.outside[spot.buffer]
        return np.ndarray(shape, spot.dtype, memory, offset, strides)

    def array(self, value: Symbol, spots: Spots) -> Array:
        return self.at(spots[value]) if value in spots else self.arrays[value]

    def drop(self, dead: list[Symbol]) -> None:
        for value in dead:
            del self.arrays[value]


class Action(NamedTuple):
    node: Origin | None
    kind: str
    do: Callable[[Run], None]


def perform(actions: Sequence[Action], run: Run) -> None:
    for node, kind, do in actions:
        if kind in ("kernels", "slices"):  # these name and time the nodes themselves
            do(run)
            continue
        start = time.perf_counter()
        try:
            do(run)
        except OpserveError as error:
            raise (error.at(node.place) if node else error) from error.__cause__
        if run.seconds is not None:
            run.seconds[node, kind] += time.perf_counter() - start


def run_batch(batch: Batch, nodes: Sequence[tuple[Origin | None, int]], sizes: int, run: Run) -> None:
    """`nodes` tells how many of the launches in turn are whose."""
    if run.seconds is None:
        return batch.run(run.arena.address, run.outside, run.numbers[sizes])
    end = 0
    for node, count in nodes:
        start = time.perf_counter()
        batch.run(run.arena.address, run.outside, run.numbers[sizes], range(end, end := end + count))
        run.seconds[node, "kernel"] += time.perf_counter() - start
    return None


def run_import(value: Symbol, spot: Spot, dead: list[Symbol], run: Run) -> None:
    if spot.buffer is None:
        np.copyto(run.at(spot), run.arrays[value])
    else:
        run.outside[spot.buffer] = np.ascontiguousarray(run.arrays[value])
    run.drop(dead)


def run_reference(step: Step, spots: Spots, dead: list[Symbol], run: Run) -> None:
    inputs = [value and run.array(value, spots) for value in step.inputs]
    reused = [run.arena.memory, *run.outside.values()]
    for value, result in zip(step.outputs, step.run(inputs, run.context), strict=True):
        # A view of the arena would be overwritten, and a plugin may reuse what it returned.
        borrowed = not step.call.trusted or any(np.may_share_memory(result, x) for x in reused)
        run.arrays[value] = result.copy(order="K") if borrowed else result
    run.drop(dead)
