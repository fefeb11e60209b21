"""Calls that transforms and planners make. No operator is registered for them, and no file holds one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.arrays import FLOAT64, Array
from opserve.base.progress import Progress
from opserve.base.specs import Spec
from opserve.operators.base import EnvArguments
from opserve.operators.call import Call, Context
from opserve.operators.own import OwnOperator
from opserve.program.form import PAUSE, Program, Step, Symbol, needed

REPORT = "progress"


class _Unregistered(OwnOperator):
    def __init__(self, name: str, input_count: int, output_count: int) -> None:
        self.name, self._counts = name, (input_count, output_count)

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return [f"x{place}" for place in range(self._counts[0])]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return [f"y{place}" for place in range(self._counts[1])]

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str]:
        return out_grads + inputs


class Routine(Call):
    """It is made for inputs of certain specs, and gives `specs`. A subclass defines `run`."""

    body: Program | None = None
    reason = ""  # why nothing faster stands here

    def __init__(self, name: str, input_count: int, specs: Sequence[Spec], around: Sequence[Call]) -> None:
        """It is as trusted, as random and as fit for a device as the calls that it runs."""
        operator = _Unregistered(name, input_count, max(len(specs), 1))
        operator.trusted = all(call.trusted for call in around)
        operator.device_arrays = all(call.operator.device_arrays for call in around)
        super().__init__(operator, {}, is_train=any(call.is_train for call in around))
        self.op, self.specs, self.outputs = name, list(specs), self.outputs[: len(specs)]
        self.is_all_ours = all(call.is_all_ours for call in around)
        self.is_random = any(call.is_random for call in around)

    def expect(self, inputs: Sequence[Any], is_alone: bool = True) -> list[Spec]:
        return self.specs

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        raise NotImplementedError


class Live(Routine):
    """An array that a user's function has captured, as it is at each run."""

    def __init__(self, array: Array) -> None:
        super().__init__("captured", 0, [Spec(array.shape, array.dtype)], [])
        self.array, self.trusted = array, False  # so that it is never folded

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        return [context.xp.asarray(self.array)]


class Report(Routine):
    """A call of `Progress`, on two float64 numbers. A total that isn't known is NaN."""

    def __init__(self) -> None:
        super().__init__(REPORT, 2, [Spec((), FLOAT64)], [])
        self.trusted, self.has_effect = False, True

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        report(*map(float, inputs))
        return [inputs[0]]

    def differentiable(self, inputs: Sequence[Any], wrt: Sequence[str] | None = None) -> list[str]:
        return []


def report(done: float, total: float) -> None:
    done, total = (int(x) if x.is_integer() else x for x in (done, total))
    Progress()(done, None if math.isnan(total) else total)


def with_live_inputs(program: Program) -> tuple[Program, dict[str, Array]]:
    """The program with inputs in place of its `Live` steps, which spares a copy, and the arrays for them."""
    live = {f"\0captured {at}": x for at, x in enumerate(program.steps) if isinstance(x.call, Live)}
    if not live:
        return program, {}
    inputs = program.inputs | {name: step.outputs[0] for name, step in live.items()}
    steps = [step for step in program.steps if not isinstance(step.call, Live)]
    arrays = {name: step.call.array for name, step in live.items()}  # type: ignore[attr-defined]
    return Program(inputs, steps, program.outputs, program.states), arrays


def paused(program: Program, handed_out: Sequence[Symbol], brought: Mapping[str, Symbol]) -> Program:
    """The program with a step at which the caller takes some values, and later brings some of the inputs."""
    first, _ = needed(program.steps, handed_out)
    call = Routine(PAUSE, len(handed_out), [x.spec for x in brought.values()], [])
    call.trusted, call.has_effect, early = False, True, set(first)  # so that it is neither folded nor fused
    steps = [
        *first,
        Step(call, handed_out, [*brought.values()]),
        *(x for x in program.steps if x not in early),
    ]
    inputs = {name: x for name, x in program.inputs.items() if name not in brought}
    return Program(inputs, steps, program.outputs, program.states)
