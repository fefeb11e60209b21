"""What planning needs to know on any device: which steps remain, and which of them may be fused."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType
from opserve.expr.nodes import PrimExpr, size
from opserve.expr.parser import parse_formula
from opserve.kernels.formulas import MAX_PARTS
from opserve.operators.formula import MAX_NAMES, as_formula
from opserve.passes.fuse_elementwise import Chain
from opserve.primitives.layers.batch_norm import batchnorm_affine
from opserve.primitives.layers.normalization import along
from opserve.primitives.layers.pooling import is_quick_to_walk
from opserve.primitives.layers.windows import Slide, Window
from opserve.program.form import Origin, Program, Step, Symbol
from opserve.runtime.constants import Constants

parse = lru_cache(maxsize=256)(parse_formula)
formula_of = lru_cache(maxsize=1024)(as_formula)
BOOL = np.dtype(bool)


class Formula(NamedTuple):
    """What an elementwise step computes, from which values, and in which dtype."""

    tree: PrimExpr
    operands: dict[str, Symbol]
    precision: DType = FLOAT32


def plane_of(window: Window) -> tuple[Slide, Slide] | None:
    """A window as kernels take it: channels first, with two axes, of which the first may be one row."""
    if window.channels_last or len(window.slides) > 2:
        return None
    return (Slide(1, 1, 0, 1), *window.slides)[-2], window.slides[-1]


def pooling_plane(shape: tuple[int, ...], kwargs: Mapping[str, Any]) -> tuple[Slide, Slide] | None:
    """The same for a maximum, a sum or an average, of which no window lies wholly in the padding."""
    slides = plane_of(Window.of_pooling(shape, **kwargs))
    if slides is None or kwargs["pool_type"] == "lp" or not is_quick_to_walk(slides):
        return None
    return slides if all(max(slide.before, slide.after) < slide.kernel for slide in slides) else None


class Planner:
    origin: Origin | None  # of the step that is being planned

    def __init__(self, program: Program, constants: Constants, steps: list[Step]) -> None:
        self.program, self.constants, self.steps = program, constants, steps
        self.absorbed: set[Step] = set()  # fused into an earlier step's kernel
        # Elementwise values that are computed only if their consumer doesn't fuse them.
        self.deferred: dict[Symbol, Chain] = {}
        self.precisions: dict[Symbol, DType] = {}  # of their arithmetic, if not float32
        self._suitable = set(filter(self._is_suitable, self.steps))
        self._results = set(program.results)
        self._consumers: dict[Symbol, list[Step]] = defaultdict(list)
        for step in self.steps:
            for value in step.reads:
                self._consumers[value].append(step)

    def shape(self, value: Symbol | None) -> tuple[int, ...]:
        assert value is not None
        return value.shape  # type: ignore[no-any-return]

    def dtype(self, value: Symbol | None) -> DType:
        assert value is not None and value.dtype is not None
        return value.dtype

    def suits_kernels(self, step: Step) -> bool:
        return step in self._suitable

    def _is_suitable(self, step: Step) -> bool:
        """Kernels are for our own operators, on float32 tensors of known sizes that aren't empty."""
        call = step.call
        # Kernels read a condition or a length as float32, and compare it with zero or with a count. That
        # keeps an integer's meaning, but not a float64's: 1e-60 would be false, and 2.999999999 would be 3.
        indices = {
            value
            for name, value in zip(call.inputs, step.inputs, strict=False)
            if name in call.without_gradient and value is not None and value.dtype != "float64"
        }
        return call.trusted and all(
            value.is_given and (value.dtype == FLOAT32 or (value in indices)) and all(self.shape(value))
            for value in (*step.reads, *step.outputs)
        )

    def all_readers(self, value: Symbol) -> list[Step]:
        """The steps that read a value, in order. None at all for a result, which must be kept regardless."""
        return [] if value in self._results else self._consumers[value]

    def only_consumer(self, value: Symbol) -> Step | None:
        """The step that alone reads a value, if it could be fused with the value's own."""
        steps = set(self._consumers[value])
        step = steps.pop() if len(steps) == 1 and value not in self._results else None
        return step if step and step not in self.absorbed and self.suits_kernels(step) else None

    def defer(self, value: Symbol, chain: Chain) -> None:
        """Compute a formula, unless its consumers may yet take it in."""
        for source in chain.inputs:
            self.materialize(source)
        self.deferred[value] = chain
        if not self._may_wait(value):
            self.materialize(value)

    def _may_wait(self, value: Symbol) -> bool:
        return self.only_consumer(value) is not None

    def materialize(self, value: Symbol) -> None:
        """Have a value where this device's kernels can read it, computing it if it was deferred."""
        raise NotImplementedError

    def constant(self, array: Array) -> Symbol:
        value = Symbol(array.shape, FLOAT32)
        self.constants[value] = array.astype(FLOAT32)
        return value

    def affine(self, step: Step) -> tuple[int, Array, Array] | None:
        """For a BatchNorm on its moving statistics: its axis, scale and shift."""
        if step.op not in ("BatchNorm", "_contrib_SyncBatchNorm") or len(step.outputs) > 1:
            return None
        parameters, kwargs = step.reads[1:], step.call.kwargs
        if not all(value in self.constants for value in parameters):
            return None
        arrays = [self.constants[value] for value in parameters]
        affine = self.constants.derive(step.call, parameters, lambda: batchnorm_affine(kwargs, *arrays))
        return kwargs.get("axis", 1) % len(self.shape(step.inputs[0])), *affine

    def formula(self, step: Step) -> Formula | None:
        """With shapes and constants known, more steps are formulas than say so themselves."""
        if not 0 < len(step.reads) <= MAX_NAMES or len(step.outputs) > 1:
            return None
        data, rank = step.reads[0], len(self.shape(step.reads[0]))
        if affine := self.affine(step):
            scale, shift = (self.constant(along(vector, affine[0], rank)) for vector in affine[1:])
            names = {"x": data, "scale": scale, "shift": shift}
            return Formula(parse("x * scale + shift", tuple(names)), names)
        if step.op == "LeakyReLU" and len(step.reads) == 2:
            gamma = self.constants.get(step.reads[1])
            if gamma is not None and gamma.ndim == 1 and rank > 1:
                slope = self.constant(along(gamma, 1, rank))
                names = {"x": data, "slope": slope}
                return Formula(parse("where(x > 0, x, x * slope)", tuple(names)), names)
        operands = dict(zip(step.call.inputs, step.reads, strict=False))
        if step.op == "where" and self.shape(data) == self.shape(step.outputs[0]):
            return Formula(parse("where({}, {}, {})".format(*operands), tuple(operands)), operands)
        tree = formula_of(step.call)
        return None if tree is None or size(tree) > MAX_PARTS else Formula(tree, operands)

    def chain(self, step: Step) -> Chain | None:
        """An elementwise step as a formula, which takes in the deferred values that it reads."""
        if (formula := self.formula(step)) is None:
            return None
        # An operand that is broadcast is computed on its own, lest that be repeated for every element.
        shape = self.shape(step.outputs[0])
        inner = {
            name: self.deferred[value]
            for name, value in formula.operands.items()
            if self.shape(value) == shape and self.can_take_in(value, formula.precision)
        }
        self.precisions[step.outputs[0]] = formula.precision
        return Chain.extend(formula.tree, formula.operands, inner)

    def can_take_in(self, value: Symbol, precision: DType) -> bool:
        """Whether a loop of this precision may compute a value on its way, and would skip no rounding."""
        if value not in self.deferred or self.precision(value) != precision:
            return False
        dtype = self.dtype(value)
        return dtype in (precision, BOOL) or (precision == FLOAT32 and dtype.kind in "iu")

    def precision(self, value: Symbol) -> DType:
        return self.precisions.get(value, FLOAT32)
