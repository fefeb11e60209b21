"""Gradients pass straight through quantizing.

Integers have no gradient. So each tensor of codes gets a twin with the same numbers as floats, and whatever
converts the codes back reads that twin.
"""

from dataclasses import replace
from typing import Any, cast

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec
from opserve.graph.nodes import Value
from opserve.graph.program import Program, needed
from opserve.graph.steps import Forward, Step
from opserve.operators.call import Call
from opserve.operators.registry import registry

# These make codes of codes, as does whatever only moves elements.
_CHOOSING = {"np::maximum", "np::minimum", "np::where", "np::max", "np::min", "relu", "clip", "Pooling"}
_SUMMING = {"np::add", "np::subtract", "np::sum", "np::matmul", "Convolution"}  # unless the sums wrap around


def straight_through(program: Program) -> Program:
    """A forward program with the same results, in which they can be differentiated through codes."""
    if not any(map(_quantizes, program.steps)):
        return program
    twins = _Twins(program)
    for step in cast(list[Forward], program.steps):
        twins.add(step)
    return replace(program, steps=needed(twins.steps, program.results)[0])


def _quantizes(step: Step) -> bool:
    return step.call.trusted and step.call.kwargs.get("straight_through") is True


class _Twins:
    def __init__(self, program: Program) -> None:
        self._specs = program.specs
        self._twins: dict[Value, Value] = {}  # codes that are floats already are their own
        self.steps: list[Step] = []

    def add(self, step: Forward) -> None:
        self.steps.append(step)
        if _quantizes(step):
            self._twins[step.outputs[0]] = step.outputs[0]
        elif step.op in ("np::branch", "np::loop") and any(
            self._twins.get(x, x) is not x for x in step.reads
        ):
            raise InvalidInput(
                "a gradient can't follow quantized integers into a branch or a loop; dequantize them first"
            )
        elif step.op != "Custom" and any(step.inputs[at] in self._twins for at in _data_places(step)):
            (self._add_cast if step.op == "np::cast" else self._add_other)(step)

    def _dtype(self, value: Value) -> DType:
        return cast(DType, self._specs[value].dtype)

    def _add_cast(self, step: Forward) -> None:
        source, result = step.reads[0], step.outputs[0]
        old, new, twin = self._dtype(source), self._dtype(result), self._twins[source]
        if new.kind == "f":
            step.take([twin])
            self._twins[result] = result
        elif new.kind in "iu" and old.kind == "f":
            self._twins[result] = self._apply("np::trunc", twin, old, straight_through=True)
        elif new.kind in "iu" and new >= old:
            self._twins[result] = twin

    def _add_other(self, step: Forward) -> None:
        dtype = self._dtype(step.outputs[0])
        is_wide = dtype.itemsize > 2
        if not (step.call.traits.moves or step.op in _CHOOSING or (step.op in _SUMMING and is_wide)):
            return
        if dtype.kind == "f":
            self._twins.update(zip(step.outputs, step.outputs, strict=True))
        elif dtype.kind in "iu":
            exact, inputs = FLOAT64 if is_wide else FLOAT32, list(step.inputs)
            for at in _data_places(step):
                value = cast(Value, inputs[at])
                inputs[at] = self._apply("np::cast", self._twins.get(value, value), exact, dtype=exact)
            outputs = [self._new_value(value, exact) for value in step.outputs]
            specs = [self._specs[value] for value in outputs]
            self.steps.append(replace(step, inputs=inputs, outputs=outputs, specs=specs))
            self._twins.update(zip(step.outputs, outputs, strict=True))

    def _new_value(self, like: Value, dtype: DType) -> Value:
        value = Value(like.node, like.index)
        self._specs[value] = Spec(self._specs[like].shape, dtype)
        return value

    def _apply(self, op: str, source: Value, gives: DType, /, **kwargs: Any) -> Value:
        result, call = self._new_value(source, gives), Call(registry.builtins[op], kwargs)
        self.steps.append(Forward(source.node, call, [source], [result], 0, [self._specs[result]]))
        return result


def _data_places(step: Forward) -> list[int]:
    """Where a step has the inputs whose elements go into its results."""
    call = step.call
    pairs = zip(call.arguments[: call.traits.shapes_only_from], step.inputs, strict=False)
    return [at for at, (name, x) in enumerate(pairs) if x is not None and name not in call.without_gradient]
