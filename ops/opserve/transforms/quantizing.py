"""Gradients pass straight through quantizing.

Integers have no gradient. So each tensor of codes gets a twin with the same numbers as floats, and whatever
converts the codes back reads that twin.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.specs import Spec
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.program.form import Program, Step, Symbol, new_step
from opserve.program.verifier import transform

# These make codes of codes, as does whatever only moves elements.
_CHOOSING = {"np::maximum", "np::minimum", "np::where", "np::max", "np::min", "relu", "clip", "Pooling"}
_SUMMING = {"np::add", "np::subtract", "np::sum", "np::matmul", "Convolution"}  # unless the sums wrap around
_WITH_BODIES = ("np::branch", "np::loop")


@transform
def straight_through(program: Program) -> Program:
    """A forward program with the same results, in which they can be differentiated through codes."""
    if not any(
        _quantizes(x) or (x.op in _WITH_BODIES and _places_of_codes(x.results)) for x in program.steps
    ):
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
        elif step.op in _WITH_BODIES:
            self._add_control(step)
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

    def _add_control(self, step: Step) -> None:
        """The same step, with floats for any integers that may be codes. Its bodies have twins in turn."""
        given = {at for at, x in enumerate(step.inputs) if at and self._twins.get(x, x) is not x}
        count = len(step.call.kwargs.get("carried", ()))
        made = {*_places_of_codes(step.results), *(at - 1 for at in given if at <= count)}
        if not (given or made):
            return
        operator: Any = step.call.own
        carried = {at + 1 for at in made if at < count}
        inputs = [
            self._apply(step, "np::cast", self._twins.get(x, x), FLOAT64, dtype=FLOAT64)
            if at in given | carried
            else x
            for at, x in enumerate(step.reads)
        ]
        call = operator.on_floats(step.call, {at: step.reads[at].dtype for at in given | carried}, made)
        likes = [Spec(x.shape, FLOAT64 if at in made else x.dtype) for at, x in enumerate(step.results)]
        self.steps.append(twin := new_step(call, inputs, likes, step.origin, step.stream))
        self._twins.update((step.results[at], twin.results[at]) for at in made)
        if given:  # its own results must pass their gradients on to the twins
            self.steps.remove(step)
            kept = [
                x if at in made else y
                for at, (x, y) in enumerate(zip(twin.results, step.results, strict=True))
            ]
            self.steps[-1] = replace(twin, outputs=kept)
            for at in made:
                call = Call(registry.builtins["np::cast"], {"dtype": step.results[at].dtype})
                self.steps.append(Step(call, [kept[at]], [step.results[at]], step.origin))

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


def _places_of_codes(symbols: Sequence[Symbol]) -> list[int]:
    dtypes = (x.dtype for x in symbols)
    return [at for at, x in enumerate(dtypes) if x is not None and x.kind in "iu" and x.itemsize <= 4]


def _data_places(step: Step) -> list[int]:
    """Where a step has the inputs whose elements go into its results."""
    call = step.call
    pairs = zip(call.arguments[: call.traits.shapes_only_from], step.inputs, strict=False)
    return [at for at, (name, x) in enumerate(pairs) if x is not None and name not in call.without_gradient]
