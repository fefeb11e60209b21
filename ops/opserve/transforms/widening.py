"""A float16 model, computed in float32, for which there are kernels. Its results are float16 again."""

from dataclasses import replace

import numpy as np

from opserve.base.arrays import FLOAT32
from opserve.base.errors import OpserveError
from opserve.base.specs import Spec
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.program.form import Origin, Program, Step, Symbol
from opserve.program.routines import Routine
from opserve.program.verifier import transform
from opserve.tracing.expansion import Expanding

FLOAT16 = np.dtype("float16")


@transform
def widened(program: Program) -> Program:
    """For inference. Casts to float16 are left alone, as is traced NumPy, which must round as NumPy."""
    if program.states or all(x.dtype != FLOAT16 for step in program.steps for x in step.reads):
        return program
    steps, twins = list[Step](), dict[Symbol, Symbol]()

    def cast(source: Symbol, target: Symbol, origin: Origin | None) -> Symbol:
        steps.append(
            Step(Call(registry.builtins["np::cast"], {"dtype": target.dtype}), [source], [target], origin)
        )
        return target

    for step in program.steps:
        if not _may_widen(step):
            steps.append(step)
            continue
        for x in step.reads:
            if x.dtype == FLOAT16 and x not in twins:
                twins[x] = cast(x, Symbol(x.shape, FLOAT32), step.origin)
        twins |= {y: Symbol(y.shape, FLOAT32) for y in step.outputs if y.dtype == FLOAT16}
        inputs, outputs = (
            [x and twins.get(x, x) for x in step.inputs],
            [twins.get(y, y) for y in step.outputs],
        )
        steps.append(replace(step, inputs=inputs, outputs=outputs))
        for y in filter(twins.__contains__, step.outputs):
            cast(twins[y], y, step.origin)
    return replace(program, steps=steps).pruned()  # drops the casts back that nothing reads


def _wide(spec: Spec) -> Spec:
    return Spec(spec.shape, FLOAT32) if spec.dtype == FLOAT16 else spec


def _may_widen(step: Step) -> bool:
    """Whether it reads float16, and would give float32 for float16 if it read float32."""
    call, op = step.call, step.origin.op if step.origin else "Custom"
    if (
        op == "Custom"
        or op.startswith("np::")
        or isinstance(call.own, Expanding)
        or isinstance(call, Routine)
    ):
        return False
    if not step.is_pure or call.is_train or all(x.dtype != FLOAT16 for x in step.reads):
        return False
    try:
        return call.expect([spec and _wide(spec) for spec in step.input_specs]) == [*map(_wide, step.specs)]
    except OpserveError:
        return False
