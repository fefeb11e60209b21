"""A float16 model, computed in float32, for which there are kernels. Its results are float16 again."""

from dataclasses import replace

import numpy as np

from opserve.base.arrays import FLOAT32, DType
from opserve.base.errors import OpserveError
from opserve.base.specs import Spec
from opserve.graph.nodes import Value
from opserve.graph.program import Program, needed
from opserve.graph.steps import Forward, Step
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.tracing.expansion import Expanding

FLOAT16 = np.dtype("float16")


def widened(program: Program) -> Program:
    """Training is left alone. So are casts to float16, and traced NumPy, which must round as NumPy does."""
    if program.out_grads or program.states or all(x.dtype != FLOAT16 for x in program.specs.values()):
        return program
    program, steps = replace(program, specs=dict(program.specs), steps=[]), program.steps
    twins: dict[Value, Value] = {}

    def new_twin(value: Value) -> Value:
        twins[value] = twin = program.new_value(value)
        program.specs[twin] = _wide(program.specs[value])
        return twin

    def add_cast(step: Step, source: Value, target: Value) -> None:
        spec = program.specs[target]
        program.steps.append(Forward(step.node, _cast_to(spec.dtype), [source], [target], 0, [spec]))

    for step in steps:
        if not (isinstance(step, Forward) and _may_widen(step, program)):
            program.steps.append(step)
            continue
        for value in step.reads:
            if program.specs[value].dtype == FLOAT16 and value not in twins:
                add_cast(step, value, new_twin(value))
        outputs = [new_twin(x) if program.specs[x].dtype == FLOAT16 else x for x in step.outputs]
        inputs = [value and twins.get(value, value) for value in step.inputs]
        program.steps.append(replace(step, inputs=inputs, outputs=outputs, specs=[*map(_wide, step.specs)]))
        for value in step.outputs:
            if value in twins:
                add_cast(step, twins[value], value)
    program.steps = needed(program.steps, program.results)[0]  # drops the casts back that nothing reads
    return program


def _cast_to(dtype: DType | None) -> Call:
    return Call(registry.builtins["np::cast"], {"dtype": dtype})


def _wide(spec: Spec) -> Spec:
    return Spec(spec.shape, FLOAT32) if spec.dtype == FLOAT16 else spec


def _may_widen(step: Forward, program: Program) -> bool:
    """Whether it reads float16, and would give float32 for float16 if it read float32."""
    call, specs = step.call, program.specs_of(step.inputs)
    if step.node.op == "Custom" or step.node.op.startswith("np::") or isinstance(call.own, Expanding):
        return False
    if not call.trusted or call.is_train or call.is_random or step.is_sized_by_data:
        return False
    if all(spec is None or spec.dtype != FLOAT16 for spec in specs):
        return False
    try:
        return call.expect([spec and _wide(spec) for spec in specs]) == [*map(_wide, step.specs)]
    except OpserveError:
        return False
