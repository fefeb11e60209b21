"""Taking a large batch through layers a few images at a time, so that they stay in one core's cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from opserve.base.arrays import FLOAT32
from opserve.base.specs import Spec
from opserve.graph.nodes import Value
from opserve.graph.program import Program
from opserve.graph.steps import Forward, Step
from opserve.operators.own import WEIGHT_ROLES
from opserve.runtime.constants import Constants
from opserve.runtime.planner import formula_of

CACHED_FLOATS = 1 << 19  # of a layer's input and output together


@dataclass(eq=False)
class Sliced(Step):
    """Stands for a run of steps. Each thread takes slices of `size` images through them all, on its own."""

    steps: list[Forward]
    size: int
    count: int  # of slices, a multiple of the threads. Any images after them go through together.

    def program(self, whole: Program, images: int) -> Program:
        """The steps for so many images. Its inputs are named by their positions."""
        specs = {value: whole.specs[value] for step in self.steps for value in step.reads}
        for value in *self.reads, *(step.outputs[0] for step in self.steps):
            specs[value] = Spec((images, *whole.specs[value].shape[1:]), FLOAT32)
        steps: list[Step] = [replace(step, specs=[specs[step.outputs[0]]]) for step in self.steps]
        return Program({str(place): x for place, x in enumerate(self.reads)}, specs, self.outputs, steps)


def sliced(steps: list[Step], program: Program, constants: Constants, threads: int) -> list[Step]:
    """The steps, with a `Sliced` in place of each run that gains by it."""
    if program.grads:
        return steps  # backward would have every layer's whole output put together again
    if all(spec.shape[:1] in ((), (1,)) for spec in _layers_outputs(steps, program)):
        return steps
    slicer = _Slicer(steps, program, constants, threads)
    rewritten: list[Step] = []
    for batch, group in itertools.groupby(steps, slicer.batch_of):
        run = list(group)
        rewritten += slicer.rewrite(cast(list[Forward], run), batch) if batch >= max(threads, 2) else run
    return rewritten


def _layers_outputs(steps: list[Step], program: Program) -> list[Spec]:
    outputs = (step.outputs[0] for step in steps if step.call.traits.is_layer)
    return [program.specs[value] for value in outputs if program.is_static(value)]


def _keeps_images_apart(step: Forward, shapes: list[Any], rank: int, fixed: set[int]) -> bool:
    """Whether it can take some of the images alone. `fixed` are the positions of its constants."""
    call = step.call
    if call.own.keeps_rows(call.env, shapes):
        return fixed == {slot for slot, role in enumerate(call.inputs) if role in WEIGHT_ROLES}
    is_elementwise = formula_of(call) is not None
    return is_elementwise and all(len(shapes[slot]) < rank or shapes[slot][0] == 1 for slot in fixed)


class _Slicer:
    def __init__(self, steps: list[Step], program: Program, constants: Constants, threads: int) -> None:
        self._program, self._constants, self._threads = program, constants, threads
        self._results = set(program.results)
        self._last_readers = {value: step for step in steps for value in step.reads}

    def batch_of(self, step: Step) -> int:
        """How many images a step takes, each on its own. 0 for any other step."""
        if not isinstance(step, Forward) or step.op == "Custom" or step.call.is_random:
            return 0
        if len(step.outputs) > 1 or not all(map(self._is_plain, step.reads + step.outputs)):
            return 0
        output = self._shape(step.outputs[0])
        images = [self._shape(value) for value in step.reads if value not in self._constants]
        if len(output) < 3 or {(len(shape), shape[:1]) for shape in images} != {(len(output), output[:1])}:
            return 0
        shapes = [value and self._shape(value) for value in step.inputs]
        fixed = {slot for slot, value in enumerate(step.inputs) if value in self._constants}
        return output[0] if _keeps_images_apart(step, shapes, len(output), fixed) else 0

    def rewrite(self, run: list[Forward], batch: int) -> Sequence[Step]:
        """Neighbouring steps on one batch, in slices for as far as that gains anything."""
        large = [index for index, step in enumerate(run) if self._is_large_layer(step, batch)]
        if len(large) < 2:
            return run
        # Up to the next layer, since what lies before that may be fused with the last large one.
        end = next((i for i in range(large[-1] + 1, len(run)) if run[i].call.traits.is_layer), len(run))
        return [self._in_slices(run[:end], batch), *run[end:]]

    def _is_plain(self, value: Value) -> bool:
        shape, dtype = self._program.specs[value]
        return self._program.is_static(value) and dtype == FLOAT32 and 0 not in shape

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self._program.specs[value].shape  # type: ignore[no-any-return]

    def _floats(self, step: Step) -> int:
        return sum(math.prod(self._shape(x)) for x in step.reads + step.outputs if x not in self._constants)

    def _is_large_layer(self, step: Step, batch: int) -> bool:
        """Whether its batch overflows the cache, and its weights are cheap to read again for each image."""
        weights = sum(self._constants[value].size for value in step.reads if value in self._constants)
        return step.call.traits.is_layer and self._floats(step) > max(2 * CACHED_FLOATS, 4 * batch * weights)

    def _in_slices(self, run: list[Forward], batch: int) -> Sliced:
        cached = batch * CACHED_FLOATS // max(map(self._floats, run))
        size = max(1, min(cached, batch // self._threads))
        count = batch // (size * self._threads) * self._threads
        inside, made = set(run), dict.fromkeys(step.outputs[0] for step in run)
        read = dict.fromkeys(
            x for step in run for x in step.reads if x not in made and x not in self._constants
        )
        outputs = [x for x in made if x in self._results or self._last_readers[x] not in inside]
        return Sliced(run[0].node, run[0].call, [*read], outputs, run, size, count)
