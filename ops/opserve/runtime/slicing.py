"""Taking a large batch through layers a few images at a time, so that they stay in one core's cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opserve.base.arrays import FLOAT32
from opserve.operators.own import WEIGHT_ROLES
from opserve.program.form import Program, Step, Symbol
from opserve.program.routines import Routine
from opserve.runtime.constants import Constants
from opserve.runtime.planner import formula_of

CACHED_FLOATS = 1 << 19  # of a layer's input and output together


class Sliced(Step):
    """Stands for a run of steps. Each thread takes slices of `size` images through them all, on its own."""

    def __init__(
        self, steps: list[Step], inputs: list[Symbol], outputs: list[Symbol], size: int, count: int
    ) -> None:
        """The `count` of slices is a multiple of the threads. Any images after them go through together."""
        call = Routine("slices", len(inputs), [x.spec for x in outputs], [])
        super().__init__(call, inputs, outputs, steps[0].origin)
        self.steps, self.size, self.count = steps, size, count

    def program(self, images: int) -> tuple[Program, dict[Symbol, Symbol]]:
        """The steps for so many images, and its symbols for ours. Its inputs are named by their positions."""
        ours = (*self.reads, *(step.outputs[0] for step in self.steps))
        twins = {x: Symbol((images, *x.shape[1:]), FLOAT32) for x in ours}
        steps = [
            replace(
                step, inputs=[x and twins.get(x, x) for x in step.inputs], outputs=[twins[step.outputs[0]]]
            )
            for step in self.steps
        ]
        inputs = {str(place): twins[x] for place, x in enumerate(self.reads)}
        return Program(inputs, steps, [*map(twins.__getitem__, self.outputs)]), twins


def sliced(steps: list[Step], program: Program, constants: Constants, threads: int) -> list[Step]:
    """The steps, with a `Sliced` in place of each run that gains by it."""
    if any(isinstance(step.call, Routine) for step in steps):
        return steps  # backward would have every layer's whole output put together again
    layers = (step.outputs[0] for step in steps if step.call.traits.is_layer)
    if all(x.shape[:1] in ((), (1,)) for x in layers if x.is_static):
        return steps
    slicer = _Slicer(steps, program, constants, threads)
    rewritten: list[Step] = []
    for batch, group in itertools.groupby(steps, slicer.batch_of):
        run = list(group)
        rewritten += slicer.rewrite(run, batch) if batch >= max(threads, 2) else run
    return rewritten


def _keeps_images_apart(step: Step, shapes: list[Any], rank: int, fixed: set[int]) -> bool:
    """Whether it can take some of the images alone. `fixed` are the positions of its constants."""
    call = step.call
    if call.own.keeps_rows(call.env, shapes):
        return fixed == {slot for slot, role in enumerate(call.inputs) if role in WEIGHT_ROLES}
    is_elementwise = formula_of(call) is not None
    return is_elementwise and all(len(shapes[slot]) < rank or shapes[slot][0] == 1 for slot in fixed)


class _Slicer:
    def __init__(self, steps: list[Step], program: Program, constants: Constants, threads: int) -> None:
        self._constants, self._threads = constants, threads
        self._results = set(program.results)
        self._last_readers = {value: step for step in steps for value in step.reads}

    def batch_of(self, step: Step) -> int:
        """How many images a step takes, each on its own. 0 for any other step."""
        if step.op == "Custom" or step.call.is_random:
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

    def rewrite(self, run: list[Step], batch: int) -> Sequence[Step]:
        """Neighbouring steps on one batch, in slices for as far as that gains anything."""
        large = [index for index, step in enumerate(run) if self._is_large_layer(step, batch)]
        if len(large) < 2:
            return run
        # Up to the next layer, since what lies before that may be fused with the last large one.
        end = next((i for i in range(large[-1] + 1, len(run)) if run[i].call.traits.is_layer), len(run))
        return [self._in_slices(run[:end], batch), *run[end:]]

    def _is_plain(self, value: Symbol) -> bool:
        shape, dtype = value.spec
        return value.is_static and dtype == FLOAT32 and 0 not in shape

    def _shape(self, value: Symbol) -> tuple[int, ...]:
        return value.shape  # type: ignore[no-any-return]

    def _floats(self, step: Step) -> int:
        return sum(math.prod(self._shape(x)) for x in step.reads + step.outputs if x not in self._constants)

    def _is_large_layer(self, step: Step, batch: int) -> bool:
        """Whether its batch overflows the cache, and its weights are cheap to read again for each image."""
        weights = sum(self._constants[value].size for value in step.reads if value in self._constants)
        return step.call.traits.is_layer and self._floats(step) > max(2 * CACHED_FLOATS, 4 * batch * weights)

    def _in_slices(self, run: list[Step], batch: int) -> Sliced:
        cached = batch * CACHED_FLOATS // max(map(self._floats, run))
        size = max(1, min(cached, batch // self._threads))
        count = batch // (size * self._threads) * self._threads
        inside, made = set(run), dict.fromkeys(step.outputs[0] for step in run)
        read = dict.fromkeys(
            x for step in run for x in step.reads if x not in made and x not in self._constants
        )
        outputs = [x for x in made if x in self._results or self._last_readers[x] not in inside]
        return Sliced(run, [*read], outputs, size, count)
