"""Taking a large batch through a run of layers a few images at a time, so that they stay in the cache."""

import itertools
import math
from collections.abc import Iterator
from typing import cast

from opserve.graph.nodes import Value
from opserve.graph.program import Program
from opserve.graph.steps import Forward, Step
from opserve.operators.call import Call
from opserve.operators.formula import as_formula
from opserve.operators.registry import registry
from opserve.operators.specs import Spec
from opserve.runtime.constants import Constants

CACHED_FLOATS = 1 << 19  # of a layer's input and output together
_MOST_SLICES = 32  # each lengthens the plan
_LAYERS = ("Convolution", "Deconvolution", "Pooling")


def sliced(steps: list[Step], program: Program, constants: Constants) -> list[Step]:
    """The same results, from steps of which some stand once for each slice of the batch."""
    if program.grads:
        return steps  # backward would have every layer's whole output put together again
    slicer = _Slicer(steps, program, constants)
    rewritten: list[Step] = []
    for batch, group in itertools.groupby(steps, slicer.batch_of):
        run = list(group)
        rewritten += slicer.rewrite(cast(list[Forward], run), batch) if batch > 1 else run
    return rewritten


def _keeps_images_apart(step: Forward, rank: int, fixed: dict[int, tuple[int, ...]]) -> bool:
    """Whether it can take some of the images alone. `fixed` has its constants' shapes, by position."""
    kwargs = step.call.kwargs
    has_only_weights = list(fixed) == list(range(1, len(step.reads)))
    match step.op:
        case "Convolution" | "Deconvolution" | "Pooling" | "InstanceNorm" | "Pad":
            return has_only_weights
        case "BatchNorm":
            return has_only_weights and kwargs["axis"] % rank != 0
        case "UpSampling":
            return has_only_weights if kwargs["sample_type"] == "bilinear" else not fixed
        case "Concat":
            return not fixed and kwargs["dim"] % rank != 0
        case "LeakyReLU":  # a vector of slopes lies along the channels, and any others start with the batch
            return all(len(shape) <= 1 or shape[0] == 1 for shape in fixed.values())
    is_elementwise = as_formula(step.call) is not None
    return is_elementwise and all(len(shape) < rank or shape[0] == 1 for shape in fixed.values())


class _Slicer:
    def __init__(self, steps: list[Step], program: Program, constants: Constants) -> None:
        self._program, self._constants = program, constants
        self._results = set(program.results)
        self._last_readers = {value: step for step in steps for value in step.reads}

    def batch_of(self, step: Step) -> int:
        """How many images a step takes, each on its own. 0 for any other step."""
        if not isinstance(step, Forward) or step.op == "Custom" or step.call.is_random:
            return 0
        if len(step.outputs) > 1 or not all(map(self._program.is_static, step.reads + step.outputs)):
            return 0
        output = self._shape(step.outputs[0])
        images = [self._shape(value) for value in step.reads if value not in self._constants]
        if len(output) < 3 or {(len(shape), shape[:1]) for shape in images} != {(len(output), output[:1])}:
            return 0
        fixed = {slot: self._shape(x) for slot, x in enumerate(step.reads) if x in self._constants}
        return output[0] if _keeps_images_apart(step, len(output), fixed) else 0

    def rewrite(self, run: list[Forward], batch: int) -> list[Forward]:
        """Neighbouring steps on one batch, in slices for as far as that gains anything."""
        large = [index for index, step in enumerate(run) if self._is_large_layer(step, batch)]
        if len(large) < 2:
            return run
        # Up to the next layer, since what lies before that may be fused with the last large one.
        end = next((i for i in range(large[-1] + 1, len(run)) if run[i].op in _LAYERS), len(run))
        return [*self._in_slices(run[:end], batch), *run[end:]]

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self._program.specs[value].shape  # type: ignore[no-any-return]

    def _floats(self, step: Step) -> int:
        return sum(math.prod(self._shape(x)) for x in step.reads + step.outputs if x not in self._constants)

    def _is_large_layer(self, step: Step, batch: int) -> bool:
        """Whether its batch overflows the cache, and its weights are cheap to read again for each image."""
        weights = sum(self._constants[value].size for value in step.reads if value in self._constants)
        return step.op in _LAYERS and self._floats(step) > max(2 * CACHED_FLOATS, 4 * batch * weights)

    def _in_slices(self, run: list[Forward], batch: int) -> Iterator[Forward]:
        """The run for each slice, then a Concat for each of its values that is needed afterwards."""
        size = max(batch * CACHED_FLOATS // max(map(self._floats, run)), math.ceil(batch / _MOST_SLICES))
        slices: list[dict[Value, Value]] = []
        for begin in range(0, batch, size):
            slices.append({})
            yield from self._on_slice(run, begin, min(begin + size, batch), slices[-1])
        inside = set(run)
        for value in (step.outputs[0] for step in run):
            if value in self._results or self._last_readers[value] not in inside:
                yield self._step(run[-1], "Concat", [parts[value] for parts in slices], value, dim=0)

    def _on_slice(
        self, run: list[Forward], begin: int, end: int, parts: dict[Value, Value]
    ) -> Iterator[Forward]:
        """The run on some of the images. `parts` is filled with what stands for each of its values."""
        specs = self._program.specs

        def new_part(whole: Value) -> Value:
            parts[whole] = part = self._program.new_value(whole)
            specs[part] = Spec((end - begin, *self._shape(whole)[1:]), specs[whole].dtype)
            return part

        for step in run:
            for value in step.reads:
                if value not in self._constants and value not in parts:
                    part = new_part(value)
                    yield self._step(step, "slice_axis", [value], part, axis=0, begin=begin, end=end)
            inputs = [value and parts.get(value, value) for value in step.inputs]
            output = new_part(step.outputs[0])
            yield Forward(step.node, step.call, inputs, [output], step.stream, [specs[output]])

    def _step(self, beside: Step, op: str, inputs: list[Value], output: Value, **kwargs: int) -> Forward:
        call = Call(registry.builtins[op], kwargs, input_count=len(inputs))
        return Forward(beside.node, call, list(inputs), [output], 0, [self._program.specs[output]])
