"""Where plans run, and with how many threads."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Protocol, get_args

import numpy as np

from opserve.base.arrays import Array, Precision
from opserve.base.disk_cache import release
from opserve.base.errors import InvalidInput, excerpt
from opserve.base.system import available_cores
from opserve.composites.traced import TracedOperator
from opserve.execution.engine import Engine
from opserve.execution.runner import Backend, Resume
from opserve.expr.nodes import current_sizes
from opserve.kernels.cpu.compiler import TOOLCHAIN
from opserve.kernels.cpu.elementwise import apply_formula
from opserve.kernels.cpu.formats import HAS_BFLOAT16
from opserve.kernels.cpu.launch import Batch
from opserve.kernels.cpu.views import View, aligned_empty
from opserve.kernels.formulas import compilable_formula
from opserve.operators.call import Call, Context, Forward
from opserve.program.form import Program
from opserve.program.nested import trimmed
from opserve.runtime.arena import Arena
from opserve.runtime.blocks import in_blocks
from opserve.runtime.constants import Constants, Shared
from opserve.runtime.cuda import driver
from opserve.runtime.cuda.device import Gpu
from opserve.runtime.plan import Plan
from opserve.transforms.narrowing import narrowed
from opserve.transforms.widening import widened

_WORTH_A_KERNEL = 4096  # elements; below this, NumPy is done before a launch is set up
_MOST_IDLE_AFTER_PAUSES = 4  # threads bound how many runs go on at once, but not how many wait


class Device(Backend, Protocol):
    """It also runs an operator alone."""

    engine: Engine
    precision: Precision  # that it has, which is float32 if the processor lacks the one asked for

    def forward(self, call: Call, inputs: Sequence[Array], seed: int | None) -> Forward: ...

    def backward(self, call: Call, *request: Any) -> list[Array | None]: ...

    def check_health(self) -> None:
        """Raise if the device can no longer be used by this process."""


class Cpu:
    takes_names = True
    # Arenas that no run is using. All graphs share them, so memory follows the largest plan.
    _idle: list[Arena] = []  # noqa: RUF012

    def __init__(self, threads: int, precision: Precision = "float32") -> None:
        self.precision: Precision = precision if HAS_BFLOAT16 else "float32"
        self._threads, self.identity = threads, f"{TOOLCHAIN} {threads} {self.precision}"
        self._shared, self.engine = Shared("cpu"), Engine(partial(Cpu, threads, precision))

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> Plan:
        program = in_blocks(widened(trimmed(program)))
        with sizes.by_spelling() if (sizes := current_sizes.get()) else nullcontext():
            program = narrowed(program, parameters)
            constants = Constants(program, parameters, self._shared)
            plan = Plan(program, constants, self._threads, self.precision)
        for array in constants.values():  # most have been packed, and aren't read again
            release(array)
        return plan

    def run(
        self,
        plan: Plan,
        inputs: Mapping[str, Array],
        seed: int | None,
        profile: Any,
    ) -> list[Array]:
        arena = self._arena_for(plan)
        try:
            return plan.run(arena, inputs, Context(seed, np, self.engine, 0, plan.sizes), profile)
        finally:
            self._idle.append(arena)

    def run_to_pause(
        self, plan: Plan, inputs: Mapping[str, Array], seed: int | None
    ) -> tuple[list[Array], Resume]:
        arena = self._arena_for(plan)  # if the rest never runs, it is freed with `resume`
        results, rest = plan.run_to_pause(arena, inputs, Context(seed, np, self.engine, 0, plan.sizes))

        def resume(out_grads: Sequence[Array]) -> list[Array]:
            try:
                return rest(out_grads)
            finally:
                if len(self._idle) < _MOST_IDLE_AFTER_PAUSES:
                    self._idle.append(arena)

        return results, resume

    def _arena_for(self, plan: Plan) -> Arena:
        with suppress(IndexError):
            if (arena := self._idle.pop()).memory.size >= plan.arena_size:
                return arena
            del arena  # before the larger one is made
        return Arena.of_size(plan.arena_size)

    def forward(self, call: Call, inputs: Sequence[Array], seed: int | None) -> Forward:
        """One operator alone. A formula on large float32 tensors runs as its fused loop."""
        if isinstance(call.own, TracedOperator) and call.own.is_its_trace(call, inputs):
            execute = self.engine.for_call(call, expands=True).execute
            return Forward(
                call.guard(execute, dict(zip(call.inputs, inputs, strict=True))).outputs, None, None
            )
        formula = compilable_formula(call, inputs)
        if formula is None or math.prod(shape := call.expect(inputs)[0].shape) < _WORTH_A_KERNEL:
            return call.forward(inputs, seed, np, self.engine)
        output, operands = aligned_empty(shape), dict(zip(call.inputs, map(View.of, inputs), strict=True))
        Batch([*apply_formula(formula, operands, View.of(output), self._threads)], self._threads).run()
        return Forward([output], None, None)

    def backward(self, call: Call, *request: Any) -> list[Array | None]:
        return call.backward(*request, engine=self.engine)  # type: ignore[misc]

    def check_health(self) -> None:
        pass


def open_device(name: str, threads: int | None = None, precision: Precision = "float32") -> Device:
    if precision not in get_args(Precision):
        raise InvalidInput(f"precision must be float32 or bfloat16, got {excerpt(precision)}")
    if threads is not None and threads < 1:
        raise InvalidInput(f"threads must be at least 1, got {threads}")
    if name == "cpu":
        return Cpu(threads or available_cores(), precision)
    if found := re.fullmatch(r"cuda(?::(\d{1,3}))?", name):
        return Gpu(driver.open_driver(int(found[1] or 0)))
    raise InvalidInput(f"device must be cpu, cuda or cuda:N, got {excerpt(name)}")
