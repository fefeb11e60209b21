"""Layers whose operands are converted codes become layers on the codes themselves.

Every dialect spells a quantized tensor as `(codes.astype(float) - zero) * scale`. So this one transform
serves them all, and derivatives, which are taken before it, need to know nothing of integers.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.base.specs import Spec
from opserve.operators.call import Call
from opserve.operators.registry import registry
from opserve.primitives.layers.integers import BYTES, INT32, MOST_DEPTH, MOST_TAPS
from opserve.program.form import Origin, Program, Step, Symbol, new_step
from opserve.program.verifier import transform

_LAYERS = ("np::matmul", "FullyConnected", "Convolution")
_CONVERSIONS = [
    ("np::subtract", [FLOAT64] * 2),
    ("np::subtract", [FLOAT32] * 2),
    ("np::multiply", [FLOAT32] * 2),
]


class _Coded(NamedTuple):
    """A value that is `(codes - zero) * scale`. Those two have the codes' rank, or else one element."""

    codes: Symbol
    zero: Symbol | None = None
    scale: Symbol | None = None
    split: int | None = None  # an axis of the value that is two of the codes: the blocks, and their elements

    def varies_only_along(self, *axes: int) -> bool:
        return _varies_only_along(self.zero, axes) and _varies_only_along(self.scale, axes)

    @property
    def is_whole(self) -> bool:
        """Whether the zero point is a code too."""
        return self.split is None and (self.zero is None or self.zero.dtype == self.codes.dtype)


def _varies_only_along(value: Symbol | None, axes: Collection[int]) -> bool:
    return value is None or all(size == 1 or axis in axes for axis, size in enumerate(value.shape))


def _adds_zeros(mode: str, pad_width: tuple[int, ...], constant_value: float) -> bool:
    return mode == "constant" and constant_value == 0 and not any(pad_width[:4])


def _number(number: int, dtype: Any) -> Symbol:
    digest = f"{number} in {dtype}".encode()
    return Symbol((), dtype, contents=np.array(number, dtype), is_known=True, digest=digest)


@transform
def narrowed(program: Program, parameters: Collection[str]) -> Program:
    """For the CPU's kernels, which need the weights to be constants."""
    if not any(step.op == "np::cast" and step.reads[0].dtype in BYTES for step in program.steps):
        return program
    narrower = _Narrower(
        {*program.constants, *(x for name, x in program.inputs.items() if name in parameters)}
    )
    for step in program.steps:
        narrower.add(step)
    return replace(program, steps=narrower.steps).pruned()


class _Narrower:
    """It adds the steps that might be needed, and pruning then drops the others."""

    def __init__(self, constants: set[Symbol]) -> None:
        self.steps: list[Step] = []
        self._constants = constants
        self._coded: dict[Any, _Coded] = {}
        self._sums: dict[Symbol, Symbol] = {}  # values that are an integer layer's result, in another dtype
        self._paddings: dict[Symbol, Step] = {}  # by their results, those that add zeros around images
        self._origin: Origin | None = None

    def add(self, step: Step) -> None:
        self._origin = step.origin
        is_plain = step.is_pure and all(x.is_given and all(x.shape) for x in (*step.reads, *step.outputs))
        if is_plain and step.op in _LAYERS and self._layer(step):
            self.steps[-1] = replace(self.steps[-1], outputs=step.outputs)
            return
        if step.op == "np::cast" and (sums := self._sums.get(step.reads[0])):
            step = replace(step, inputs=[sums])
            if step.outputs[0].dtype in (INT32, FLOAT64):
                self._sums[step.outputs[0]] = sums
        self._append(step)
        if step.op == "Pad" and _adds_zeros(**step.call.kwargs):
            self._paddings[step.outputs[0]] = step
        if is_plain and len(step.outputs) == 1 and (coded := self._follow(step)):
            self._coded[step.outputs[0]] = coded

    def _append(self, step: Step) -> Symbol:
        self.steps.append(step)
        if step.is_pure and not step.expressions and self._constants.issuperset(step.reads):
            self._constants.update(step.outputs)
        return step.outputs[0] if step.outputs else None  # type: ignore[return-value]

    def _apply(self, op: str, inputs: Sequence[Symbol], gives: Spec, **kwargs: Any) -> Symbol:
        return self._append(new_step(Call(registry.builtins[op], kwargs), inputs, [gives], self._origin))

    def _reshaped(self, x: Symbol, shape: tuple[Any, ...]) -> Symbol:
        return x if x.shape == shape else self._apply("np::reshape", [x], Spec(shape, x.dtype), shape=shape)

    def _cast(self, x: Symbol, dtype: DType | None) -> Symbol:
        return self._apply("np::cast", [x], Spec(x.shape, dtype), dtype=dtype)

    def _follow(self, step: Step) -> _Coded | None:
        """What the step's result is in codes, if anything."""
        result, first = step.outputs[0], step.reads[0] if step.reads else None
        if result.dtype not in (FLOAT32, FLOAT64) or first is None:
            return None
        if step.op == "np::cast":
            return _Coded(first) if first.dtype in BYTES else None
        dtypes = [x.dtype for x in step.reads]
        if (step.op, dtypes) in _CONVERSIONS:
            for x, other in [step.reads, step.reads[::-1]][: 1 + (step.op == "np::multiply")]:
                coded = self._coded.get(x)
                if coded and coded.scale is None and coded.split is None and x.spec == result.spec:
                    return self._with_parameter(step.op, coded, other)
        is_move = step.call.traits.moves in ("view", "reshape") and len(step.reads) == 1
        return self._moved(self._coded[first], step) if is_move and first in self._coded else None

    def _with_parameter(self, op: str, coded: _Coded, parameter: Symbol) -> _Coded | None:
        own, shape = self._coded.get(parameter), parameter.shape
        shape = (
            () if _varies_only_along(parameter, ()) else (1,) * (len(coded.codes.shape) - len(shape)) + shape
        )
        if op == "np::multiply":
            return coded._replace(scale=self._reshaped(parameter, shape))
        zero = own.codes if own and own == _Coded(own.codes) else parameter
        return None if coded.zero else coded._replace(zero=self._reshaped(zero, shape))

    def _moved(self, coded: _Coded, step: Step) -> _Coded | None:
        old, new = step.reads[0].shape, step.outputs[0].shape
        if step.op == "transpose":
            axes = step.call.kwargs["axes"] or range(len(old))[::-1]
            return self._transposed(coded, [axis % len(old) for axis in axes])
        if coded.split is not None:
            return None
        if coded.varies_only_along() and step.call.own.options.get("accepts") == "anything":  # type: ignore[attr-defined]
            moved = new_step(step.call, [coded.codes], [Spec(new, coded.codes.dtype)], self._origin)
            return coded._replace(codes=self._append(moved))
        for axis in range(len(old) - 1)[::-1] if step.call.traits.moves == "reshape" else ():
            if new == (*old[:axis], old[axis] * old[axis + 1], *old[axis + 2 :]) and coded.varies_only_along(
                *range(axis + 1), *range(axis + 2, len(old))
            ):
                return coded._replace(split=axis)
        return None

    def _transposed(self, coded: _Coded, order: list[int]) -> _Coded:
        split = len(order) if coded.split is None else coded.split
        axes = tuple(x for axis in order for x in range(axis + (axis > split), axis + (axis >= split) + 1))

        def transposed(x: Any) -> Any:
            if x is None or not x.shape:
                return x
            return self._apply("transpose", [x], Spec(tuple(x.shape[at] for at in axes), x.dtype), axes=axes)

        codes, zero, scale = map(transposed, coded[:3])
        return _Coded(codes, zero, scale, None if coded.split is None else order.index(split))

    def _layer(self, step: Step) -> bool:
        """Whether steps have been added, of which the last gives the layer's result."""
        (data, weight, *bias), result, kwargs = step.reads, step.outputs[0], step.call.kwargs
        weights = self._coded.get(weight)
        if not weights or weight not in self._constants or data.dtype != weight.dtype:
            return False
        if step.op == "Convolution":
            value = self._convolution(data, weights, result, kwargs)
        elif len(weight.shape) != 2:
            return False
        else:
            if step.op == "np::matmul":
                weights = self._transposed(weights, [1, 0])
            elif kwargs["flatten"] and data.shape != (flat := (data.shape[0], weight.shape[1])):
                call = Call(registry.builtins["np::reshape"], {"shape": flat})
                self.add(flattening := new_step(call, [data], [Spec(flat, data.dtype)], step.origin))
                data = flattening.outputs[0]
            value = self._product(data, weights, result)
        if value and bias:
            self._sums.pop(result, None)
            axis = 1 if step.op == "Convolution" else -1
            self._apply("np::add", [value, self._along(bias[0], axis, result)], result.spec)
        return value is not None

    def _along(self, vector: Symbol, axis: int, like: Symbol) -> Symbol:
        trailing = len(like.shape) - 1 - axis % len(like.shape)
        return self._reshaped(vector, (vector.shape[0], *[1] * trailing)) if vector.shape else vector

    def _convolution(self, data: Symbol, weights: _Coded, result: Symbol, kwargs: Any) -> Symbol | None:
        window = {name: kwargs[name] for name in ("kernel", "stride", "dilate", "num_group")}
        margins = np.zeros((len(data.shape) - 2, 2), int) + np.reshape(kwargs["pad"] or 0, (-1, 1))
        if padding := self._paddings.get(data):  # as exporters spell margins that are uneven
            data, margins = (
                padding.reads[0],
                margins + np.reshape(padding.call.kwargs["pad_width"][4:], (-1, 2)),
            )
        window["before"], window["after"] = map(tuple, margins.T.tolist())
        coded, is_planar = (
            self._coded.get(data),
            len(margins) <= 2 and kwargs["layout"] in (None, "NCW", "NCHW"),
        )
        if not (coded and is_planar and coded.varies_only_along() and np.prod(kwargs["kernel"]) <= MOST_TAPS):
            return None
        return self._in_integers("np::integer_convolution", coded, weights, result, 1, **window)

    def _product(self, data: Symbol, weights: _Coded, result: Symbol) -> Symbol | None:
        coded, rows = self._coded.get(data), range(len(data.shape) - 1)
        if coded and _varies_only_along(coded.zero, ()) and coded.varies_only_along(*rows):
            return self._in_integers("np::integer_product", coded, weights, result, -1) or self._by_blocks(
                data, weights, result
            )
        return self._by_blocks(data, weights, result)

    def _in_integers(
        self, op: str, data: _Coded, weights: _Coded, result: Symbol, axis: int, **kwargs: Any
    ) -> Symbol | None:
        if not (data.is_whole and weights.is_whole and weights.varies_only_along(0)):
            return None
        if np.prod(weights.codes.shape[1:]) > MOST_DEPTH:
            return None
        inputs = [
            x
            for side in (data, weights)
            for x in (side.codes, side.zero or self._constant(0, side.codes.dtype))
        ]
        sums = self._apply(op, inputs, Spec(result.shape, INT32), **kwargs)
        value, scale = (
            self._cast(sums, result.dtype),
            weights.scale and self._along(weights.scale, axis, result),
        )
        if scale and data.scale and not data.scale.shape:
            scale = self._apply("np::multiply", [data.scale, scale], scale.spec)
        elif data.scale:
            value = self._apply("np::multiply", [value, data.scale], result.spec)
        if not (scale or data.scale):
            self._sums[result] = sums
        return self._apply("np::multiply", [value, scale], result.spec) if scale else value

    def _constant(self, number: int, dtype: Any) -> Symbol:
        self._constants.add(symbol := _number(number, dtype))
        return symbol

    def _by_blocks(self, data: Symbol, weights: _Coded, result: Symbol) -> Symbol | None:
        if weights.split is None and weights.varies_only_along(0):  # each filter is one block
            parts = (x and self._reshaped(x, x.shape and (x.shape[0], 1, x.shape[1])) for x in weights[:3])
            weights = _Coded(*parts, 1)  # type: ignore[arg-type, call-arg]
        if weights.split != 1 or not weights.scale or result.dtype != FLOAT32:
            return None
        _, count, size = weights.codes.shape
        if count * size > MOST_DEPTH or (count > 1 and size % 8):
            return None
        coded, shape = self._coded.get(data), (*data.shape[:-1], count, size)
        if (
            coded
            and coded.scale
            and not coded.zero
            and coded.codes.spec == (shape, BYTES[0])
            and coded.split is not None
        ):
            inputs = [coded.codes, coded.scale]
        else:
            inputs = [self._reshaped(data, shape), self._constant(1, FLOAT32)]
        zero = weights.zero or self._constant(0, FLOAT32)
        return self._apply("np::block_product", [*inputs, weights.codes, zero, weights.scale], result.spec)
