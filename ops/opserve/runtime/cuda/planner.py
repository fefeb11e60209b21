"""Turning a program into device calls: our kernels where a rule applies, and references elsewhere."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from opserve.base.arrays import FLOAT32, Array
from opserve.operators.call import Context
from opserve.passes.fuse_elementwise import Chain
from opserve.primitives.layers.windows import Window
from opserve.program.form import Origin, Program, Step, Symbol
from opserve.runtime.constants import Constants
from opserve.runtime.cuda import kernels
from opserve.runtime.cuda.driver import Driver
from opserve.runtime.planner import Planner, parse, plane_of, pooling_plane


class DeviceCall(NamedTuple):
    origin: Origin | None
    kind: str  # "kernel", "view", "reference", or "host" for a plugin that gets copies
    reads: list[Symbol]
    outputs: list[Symbol]
    run: Callable[[Sequence[Array], Context], Sequence[Array]]


class GpuPlanner(Planner):
    def __init__(self, program: Program, constants: Constants, driver: Driver) -> None:
        super().__init__(program, constants, constants.fold(program, driver.xp))
        self.driver = driver
        self.calls: list[DeviceCall] = []
        for step in self.steps:
            self.origin = step.origin
            if not (self._fits(step) and self._lower(step)):
                self._reference(step)

    def _fits(self, step: Step) -> bool:
        if step.changes_state or not self.suits_kernels(step):
            return False
        return all(math.prod(self.shape(v)) < kernels.MAX_ELEMENTS for v in (*step.reads, *step.outputs))

    def _lower(self, step: Step) -> bool:
        rules = {
            "Convolution": self._convolution,
            "FullyConnected": self._fully_connected,
            "Pooling": self._pooling,
            "softmax": self._softmax,
            "LayerNorm": self._normalization,
            "InstanceNorm": self._normalization,
            "Concat": self._concat,
        }
        if step.op in rules:
            return rules[step.op](step)
        chain = self.chain(step)
        if chain is not None:
            self.defer(step.outputs[0], chain)
        return chain is not None

    def _add(self, kind: str, reads: Sequence[Symbol], outputs: list[Symbol], run: Any) -> None:
        for value in reads:
            self.materialize(value)
        self.calls.append(DeviceCall(self.origin, kind, list(reads), outputs, run))

    def _kernel(
        self, function: Callable[..., Array], settings: Sequence[Any], reads: Sequence[Symbol], output: Symbol
    ) -> None:
        bound = partial(function, self.driver, *settings)
        self._add("kernel", reads, [output], lambda arrays, _: [bound(*arrays)])

    def _reference(self, step: Step) -> None:
        def run(arrays: Sequence[Array], context: Context) -> Sequence[Array]:
            given = iter(arrays)
            return step.run([value and next(given) for value in step.inputs], context)

        # These call no library and read nothing back, and so may be part of a CUDA graph.
        is_view = step.call.traits.moves in ("reshape", "view")
        kind = "view" if is_view else "reference" if step.call.operator.device_arrays else "host"
        self._add(kind, step.reads, step.outputs, run)

    def materialize(self, value: Symbol) -> None:
        if (chain := self.deferred.pop(value, None)) is not None:
            names = [f"arg{index}" for index in range(len(chain.inputs))]
            self._kernel(kernels.formula, (self.shape(value), chain.formula, names), chain.inputs, value)

    def _then(self, step: Step, kernel: Any, settings: Any, reads: Any, formula: str, axis: int) -> bool:
        """A kernel, then a formula of its result `x` and the step's other inputs, which lie along an axis."""
        output, vectors = step.outputs[0], step.reads[len(reads) :]
        raw = Symbol(*output.spec) if vectors else output
        self._kernel(kernel, settings, reads, raw)
        operands: dict[str, Symbol | Chain] = {"x": raw}
        for name, vector in zip("ab", vectors, strict=False):
            shape = (
                *self.shape(vector),
                *[1] * (len(self.shape(output)) - 1 - axis % len(self.shape(output))),
            )
            operands[name] = aligned = Symbol(shape, vector.dtype)
            self._add("view", [vector], [aligned], lambda arrays, _, shape=shape: [arrays[0].reshape(shape)])
        if vectors:
            self.defer(output, Chain.link(parse(formula, tuple(operands)), operands))
        return True

    def _convolution(self, step: Step) -> bool:
        kwargs, data, shape = step.call.kwargs, self.shape(step.inputs[0]), self.shape(step.outputs[0])
        window = Window.of_convolution(data, **kwargs)
        slides = plane_of(window)
        if slides is None or data[1] * math.prod(window.kernel + window.positions) >= kernels.MAX_ELEMENTS:
            return False
        if any(
            slide.positions * slide.stride + slide.kernel * slide.dilation >= kernels.MAX_ELEMENTS
            for slide in slides
        ):
            return False
        return self._then(
            step, kernels.convolution, (shape, slides, kwargs["num_group"]), step.reads[:2], "x + a", 1
        )

    def _fully_connected(self, step: Step) -> bool:
        return self._then(
            step, kernels.fully_connected, [self.shape(step.outputs[0])], step.reads[:2], "x + a", -1
        )

    def _pooling(self, step: Step) -> bool:
        kwargs, kind = step.call.kwargs, step.call.kwargs["pool_type"]
        slides = pooling_plane(self.shape(step.inputs[0]), kwargs)
        if slides is None or any(slide.kernel * slide.stride >= 1 << 15 for slide in slides):
            return False
        kind = "avg with padding" if kind == "avg" and kwargs["count_include_pad"] is not False else kind
        self._kernel(
            kernels.pooling, (self.shape(step.outputs[0]), slides, kind), step.reads, step.outputs[0]
        )
        return True

    def _softmax(self, step: Step) -> bool:
        kwargs, shape = step.call.kwargs, self.shape(step.inputs[0])
        if (
            kwargs["use_length"]
            or kwargs["temperature"] not in (None, 1)
            or kwargs["axis"] not in (-1, len(shape) - 1)
        ):
            return False
        self._kernel(kernels.over_rows, ("softmax", math.prod(shape[-1:]), ()), step.reads, step.outputs[0])
        return True

    def _normalization(self, step: Step) -> bool:
        kwargs, shape = step.call.kwargs, self.shape(step.inputs[0])
        length, axis = (shape[-1], -1) if step.op == "LayerNorm" else (math.prod(shape[2:]), 1)
        if len(step.outputs) > 1 or kwargs.get("axis", -1) not in (-1, len(shape) - 1):
            return False
        return self._then(
            step,
            kernels.over_rows,
            ("standardize", length, [kwargs["eps"]]),
            step.reads[:1],
            "x * a + b",
            axis,
        )

    def _concat(self, step: Step) -> bool:
        """By slices, since CuPy's own concatenation may upload a table, which a capture forbids."""
        shape = self.shape(step.outputs[0])
        axis = step.call.kwargs["dim"] % len(shape)

        def join(driver: Driver, *parts: Array) -> Array:
            result, start = driver.xp.empty(shape, FLOAT32), 0
            for part in parts:
                result[(*[slice(None)] * axis, slice(start, start := start + part.shape[axis]))] = part
            return result

        self._kernel(join, (), step.reads, step.outputs[0])
        return True
