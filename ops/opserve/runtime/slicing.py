"""Taking a large batch through a run of layers a few images at a time, so that they stay in the cache."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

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
# These treat each image alone, and their other inputs are weights.
_PER_IMAGE = (*_LAYERS, "InstanceNorm", "UpSampling", "Pad")


def sliced(steps: list[Step], program: Program, constants: Constants) -> list[Step]:
    """The same results, from steps of which some stand once for each slice of the batch."""
    if program.grads:
        return steps  # backward would have every layer's whole output put together again
    last_readers = {value: step for step in steps for value in step.reads}
    results, rewritten = set(program.results), list[Step]()
    for batch, group in itertools.groupby(steps, lambda step: _batch_of(step, program, constants)):
        run: list[Any] = list(group)
        large = [index for index, step in enumerate(run) if batch > 1 and _gains(step, program, constants)]
        if len(large) > 1:
            # Up to the next layer, since what lies before that may be fused with the last large one.
            layers = (i for i in range(large[-1] + 1, len(run)) if run[i].op in _LAYERS)
            head = run[: next(layers, len(run))]
            inside = set(head)
            outputs = (step.outputs[0] for step in head)
            needed = [value for value in outputs if value in results or last_readers[value] not in inside]
            rewritten += _in_slices(head, batch, needed, program, constants)
            del run[: len(head)]
        rewritten += run
    return rewritten


def _batch_of(step: Step, program: Program, constants: Constants) -> int:
    """How many images a step takes, each on its own. 0 for any other step."""
    if not isinstance(step, Forward) or step.op == "Custom" or step.call.is_random or len(step.outputs) > 1:
        return 0
    if not all(map(program.is_static, [*step.inputs, *step.outputs])):
        return 0
    shape, kwargs = program.specs[step.outputs[0]].shape, step.call.kwargs
    varying = [value for value in step.reads if value not in constants]
    shapes = {value: program.specs[value].shape for value in step.reads}
    if (
        len(shape) < 3
        or not varying
        or any(len(shapes[x]) != len(shape) or shapes[x][0] != shape[0] for x in varying)
    ):
        return 0
    if step.op in _PER_IMAGE or (step.op == "BatchNorm" and kwargs["axis"] % len(shape)):
        is_alone = varying == step.reads[:1]
    elif step.op == "Concat":
        is_alone = varying == step.reads and kwargs["dim"] % len(shape) > 0
    else:
        fixed = [shapes[value] for value in step.reads if value in constants]
        is_elementwise = step.op == "LeakyReLU" or as_formula(step.call) is not None
        is_alone = is_elementwise and all(len(x) < len(shape) or x[0] == 1 for x in fixed)
    return int(shape[0]) if is_alone else 0


def _floats(step: Step, program: Program, constants: Constants) -> int:
    return sum(math.prod(program.specs[x].shape) for x in step.reads + step.outputs if x not in constants)


def _gains(step: Step, program: Program, constants: Constants) -> bool:
    """Whether it is a layer whose batch overflows the cache, and whose weights are cheap to read again."""
    floats, batch = _floats(step, program, constants), program.specs[step.outputs[0]].shape[0]
    weights = sum(constants[value].size for value in step.reads if value in constants)
    return step.op in _LAYERS and floats > 2 * CACHED_FLOATS and floats > 4 * batch * weights


def _in_slices(
    run: list[Forward], batch: int, needed: list[Value], program: Program, constants: Constants
) -> Iterator[Forward]:
    largest = max(_floats(step, program, constants) for step in run)
    size = max(batch * CACHED_FLOATS // largest, -(-batch // _MOST_SLICES))
    slices: list[dict[Any, Value]] = []
    for start in range(0, batch, size):
        end, parts = min(start + size, batch), dict[Any, Value]()
        for step in run:
            for value in dict.fromkeys(step.reads + step.outputs):
                if value in constants or value in parts:
                    continue
                parts[value], (shape, dtype) = program.new_value(value), program.specs[value]
                program.specs[parts[value]] = Spec((end - start, *shape[1:]), dtype)
                if value not in step.outputs:
                    yield _step(
                        step, "slice_axis", [value], parts[value], program, axis=0, begin=start, end=end
                    )
            inputs, output = [parts.get(value, value) for value in step.inputs], parts[step.outputs[0]]
            yield Forward(step.node, step.call, inputs, [output], step.stream, [program.specs[output]])
        slices.append(parts)
    for value in needed:
        yield _step(run[-1], "Concat", [parts[value] for parts in slices], value, program, dim=0)


def _step(
    beside: Step, op: str, inputs: list[Value], output: Value, program: Program, **kwargs: int
) -> Forward:
    call = Call(registry.builtins[op], kwargs, input_count=len(inputs))
    return Forward(beside.node, call, list(inputs), [output], 0, [program.specs[output]])
