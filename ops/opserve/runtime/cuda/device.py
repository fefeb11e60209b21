"""A graph or an operator on a GPU. Weights stay there; only a call's inputs and results cross."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from opserve.base.arrays import Array, Precision, is_text
from opserve.base.errors import TooLarge
from opserve.execution.engine import Engine
from opserve.kernels.formulas import compilable_formula
from opserve.operators.call import Call, Context, Forward
from opserve.program.form import Program, Symbol, blame, last_uses
from opserve.program.nested import trimmed
from opserve.runtime.blocks import in_blocks
from opserve.runtime.constants import Constants, Shared
from opserve.runtime.cuda import kernels
from opserve.runtime.cuda.driver import Driver
from opserve.runtime.cuda.planner import GpuPlanner

_MOST_CAPTURED = 4  # each holds its working memory


class GpuPlan:
    def __init__(self, program: Program, constants: Constants, driver: Driver, engine: Engine) -> None:
        program.check_memory()
        self.program, self._driver, self._engine = program, driver, engine
        self._calls = GpuPlanner(program, constants, driver).calls
        self._held = constants.held
        self.arrays = [array for held in self._held for array in held.charged]
        self._dead = last_uses(self._calls, program.results)
        needed = {*program.results, *(value for call in self._calls for value in call.reads)}
        self._constants = {value: array for value, array in constants.items() if value in needed}
        self.inputs = {name: value for name, value in program.inputs.items() if value not in constants}
        self.is_capturable = all(call.kind in ("kernel", "view") for call in self._calls)
        self.is_capturable &= not any(is_text(value.dtype) for value in self.inputs.values())
        self.runs = 0
        self.captured: tuple[list[Array], Callable[[], list[Array]]] | None = None

    def execute(self, inputs: Sequence[Array], seed: int | None = None, profile: Any = None) -> list[Array]:
        """`inputs` are device arrays."""
        supplied = zip(self.inputs.values(), inputs, strict=True)
        arrays: dict[Symbol, Array] = self._constants | dict(supplied)
        context = Context(seed, self._driver.xp, self._engine)
        for call, dead in zip(self._calls, self._dead, strict=True):
            start = time.perf_counter()
            with blame(call.origin):
                arrays.update(
                    zip(call.outputs, call.run([arrays[v] for v in call.reads], context), strict=True)
                )
            for value in dead:
                del arrays[value]
            if profile is not None and call.origin:
                self._driver.synchronize()
                profile.append(call.origin.timing(call.kind, time.perf_counter() - start))
        return [arrays[value] for value in self.program.results]


class Gpu:
    takes_names, identity = False, None  # a captured run has its sizes
    precision: Precision = "float32"
    _lock = threading.RLock()  # there is one stream, and a captured plan has one set of buffers
    _captured: list["weakref.ref[GpuPlan]"] = []  # noqa: RUF012  (oldest first)

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._weights: dict[str, Array] = {}
        self._shared, self.engine = Shared(driver), Engine(partial(Gpu, driver))

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Running out of memory fails this call alone, and frees what can be made again."""
        with self._lock, self._driver.active():
            try:
                yield
            except (MemoryError, TooLarge) as error:
                self._release_captures(keep=0)
                self._driver.free_unused()
                if isinstance(error, TooLarge):
                    raise
                raise TooLarge(f"the GPU is out of memory: {error}") from None

    def _release_captures(self, keep: int) -> None:
        while len(self._captured) > keep:
            if plan := self._captured.pop(0)():
                plan.captured, plan.runs = None, 0

    def _uploaded(self, tensors: Sequence[Any]) -> list[Any]:
        """Text stays on the host."""
        return [
            self._driver.upload(x) if isinstance(x, np.ndarray) and not is_text(x.dtype) else x
            for x in tensors
        ]

    def _downloaded(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            x if x is None else x.copy() if is_text(x.dtype) else self._driver.download(x) for x in arrays
        ]

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> GpuPlan:
        program = in_blocks(trimmed(program), is_native=False)
        with self._working():
            used = [name for name in program.inputs if name in parameters]
            self._weights |= {
                name: self._uploaded([parameters[name]])[0] for name in used if name not in self._weights
            }
            constants = Constants(
                program,
                {name: self._weights[name] for name in used},
                self._shared,
                lambda x: self._uploaded([x])[0],
            )
            return GpuPlan(program, constants, self._driver, self.engine)

    def run(
        self,
        plan: GpuPlan,
        inputs: Mapping[str, Array],
        seed: int | None,
        profile: Any,
    ) -> list[Array]:
        tensors = [inputs[name] for name in plan.inputs]
        with self._working():
            plan.runs += 1
            if (
                profile is not None or not plan.is_capturable or plan.runs == 1
            ):  # a size seen once isn't worth it
                return self._downloaded(plan.execute(self._uploaded(tensors), seed, profile))
            if plan.captured is None:
                self._release_captures(keep=_MOST_CAPTURED - 1)
                fixed = self._uploaded(tensors)
                plan.captured = (fixed, self._driver.capture(lambda: plan.execute(fixed)))
                self._captured.append(weakref.ref(plan))
            fixed, replay = plan.captured
            for tensor, place in zip(tensors, fixed, strict=True):
                self._driver.upload(tensor, place)
            return self._downloaded(replay())

    def forward(self, call: Call, inputs: Sequence[Array], seed: int | None) -> Forward:
        if not call.operator.device_arrays:
            return call.forward(inputs, seed, np, self.engine)
        shape, formula = call.expect(inputs)[0].shape, compilable_formula(call, inputs)
        with self._working():
            arrays = self._uploaded(inputs)
            if formula is not None and 0 < math.prod(shape) < kernels.MAX_ELEMENTS:
                result = Forward(
                    [kernels.formula(self._driver, shape, formula, call.inputs, *arrays)], None, None
                )
            else:
                result = call.forward(arrays, seed, self._driver.xp)
            return Forward(
                self._downloaded(result.outputs), result.aux and self._downloaded(result.aux), result.seed
            )

    def backward(self, call: Call, *request: Any) -> list[Array | None]:
        if not call.operator.device_arrays:
            return call.backward(*request, engine=self.engine)  # type: ignore[misc]
        *groups, wrt, seed = request
        with self._working():
            out_grads, inputs, outputs = (group and self._uploaded(group) for group in groups)
            return self._downloaded(call.backward(out_grads, inputs, outputs, wrt, seed, xp=self._driver.xp))

    def check_health(self) -> None:
        with self._working():
            self._driver.synchronize()
