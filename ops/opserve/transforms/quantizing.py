"""Gradients pass straight through quantizing.

Integers have no gradient. So each tensor of codes gets a twin with the same numbers as floats, and whatever
converts the codes back reads that twin.
"""

from dataclasses import replace
from typing import Any

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.program.form import Program, Step, Symbol, new_step
from opserve.program.verifier import transform

# These make codes of codes, as does whatever only moves elements.
_CHOOSING = {"np::maximum", "np::minimum", "np::where", "np::max", "np::min", "relu", "clip", "Pooling"}
_SUMMING = {"np::add", "np::subtract", "np::sum", "np::matmul", "Convolution"}  # unless the sums wrap around


@transform
def straight_through(program: Program) -> Program:
    """A forward program with the same results, in which they can be differentiated through codes."""
    if not any(map(_quantizes, program.steps)):
        return program
    twins = _Twins()
    for step in program.steps:
        twins.add(step)
    return replace(program, steps=twins.steps).pruned()


def _quantizes(step: Step) -> bool:
    return step.call.trusted and step.call.kwargs.get("straight_through") is True


class _Twins:
    def __init__(self) -> None:
        self._twins: dict[Any, Symbol] = {}  # codes that are floats already are their own
        self.steps: list[Step] = []

    def add(self, step: Step) -> None:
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

    def _add_cast(self, step: Step) -> None:
        source, result = step.reads[0], step.outputs[0]
        old, new, twin = source.spec.dtype, result.spec.dtype, self._twins[source]
        if new.kind == "f":
            self.steps[-1], self._twins[result] = replace(step, inputs=[twin]), result
        elif new.kind in "iu" and old.kind == "f":
            self._twins[result] = self._apply(step, "np::trunc", twin, old, straight_through=True)
        elif new.kind in "iu" and new >= old:
            self._twins[result] = twin

    def _add_other(self, step: Step) -> None:
        dtype = step.specs[0].dtype
        is_wide = dtype.itemsize > 2
        if not (step.call.traits.moves or step.op in _CHOOSING or (step.op in _SUMMING and is_wide)):
            return
        if dtype.kind == "f":
            self._twins.update(zip(step.outputs, step.outputs, strict=True))
        elif dtype.kind in "iu":
            exact, inputs = FLOAT64 if is_wide else FLOAT32, list[Any](step.inputs)
            for at in _data_places(step):
                inputs[at] = self._apply(
                    step, "np::cast", self._twins.get(inputs[at], inputs[at]), exact, dtype=exact
                )
            self.steps.append(
                new_step(step.call, inputs, [Spec(x.shape, exact) for x in step.results], step.origin)
            )
            self._twins.update(zip(step.outputs, self.steps[-1].outputs, strict=True))

    def _apply(self, beside: Step, op: str, source: Symbol, gives: DType, /, **kwargs: Any) -> Symbol:
        call = Call(registry.builtins[op], kwargs)
        self.steps.append(new_step(call, [source], [Spec(source.shape, gives)], beside.origin))
        return self.steps[-1].outputs[0]


def _data_places(step: Step) -> list[int]:
    """Where a step has the inputs whose elements go into its results."""
    call = step.call
    pairs = zip(call.arguments[: call.traits.shapes_only_from], step.inputs, strict=False)
    return [at for at, (name, x) in enumerate(pairs) if x is not None and name not in call.without_gradient]
