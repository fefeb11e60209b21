"""Filling in the sizes of a trace that depend on values, as earlier stages tell them."""

from typing import Any

from opserve.base.errors import ShapeMismatch
from opserve.base.specs import Spec, fits
from opserve.expr.algebra import substitute
from opserve.expr.nodes import FloatImm, IntImm, PrimExpr, Var
from opserve.expr.sizes import is_given
from opserve.operators.call import Call
from opserve.operators.shapes import show
from opserve.program.form import Step, Symbol, blame, new_step


class Sizing:
    """Copies steps, and learns the sizes as it goes. `twins` has each symbol's copy."""

    def __init__(self, sizes: dict[str, int], twins: dict[Any, Symbol]) -> None:
        self.sizes, self.twins = sizes, twins
        self._kinds: dict[Any, tuple[Call, list[Spec]] | None] = {}  # layers that repeat are sized once
        self._numbers: dict[PrimExpr, Any] = {}

    def learn(self, symbol: Symbol, twin: Symbol) -> None:
        self.twins[symbol] = twin
        for size, number in zip(symbol.shape or (), twin.shape or (), strict=False):
            if isinstance(size, Var) and not is_given(size) and number is not None:
                self.sizes.setdefault(size.name, number)

    def filled(self, item: Any) -> Any:
        """A shape or a kwarg in numbers, with None for those that aren't known yet."""
        if isinstance(item, tuple):
            return tuple(map(self.filled, item))
        if not isinstance(item, PrimExpr):
            return item
        if self._numbers.get(item) is None:
            result = substitute(item, self.sizes)
            if isinstance(result, IntImm | FloatImm):
                self._numbers[item] = result.value
            else:
                self._numbers[item] = result if is_given(result) else None
        return self._numbers[item]

    def copy(self, step: Step) -> Step | None:
        """None if what it reads has no sizes yet. A constant is its own twin."""
        inputs = [x and self.twins.get(x, x if x.source is None else None) for x in step.inputs]
        if sum(x is not None and x.is_given for x in inputs) < len(step.reads):
            return None
        kind = (step.call, *[x and x.spec for x in inputs], *step.specs)
        if (found := self._kinds.get(kind)) is None:
            with blame(step.origin):
                found = self._kinds[kind] = self._sized(step, inputs)
            if found is None:
                return None
        twin = new_step(found[0], inputs, found[1], step.origin, step.stream)
        for pair in zip(step.outputs, twin.outputs, strict=True):
            self.learn(*pair)
        return twin

    def _sized(self, step: Step, inputs: list[Symbol | None]) -> tuple[Call, list[Spec]] | None:
        call = step.call
        if expressions := step.expressions:
            if None in self.filled(tuple(expressions)):
                return None
            kwargs = {name: self.filled(value) for name, value in call.kwargs.items()}
            call = Call(call.operator, kwargs, is_train=call.is_train, input_count=len(call.inputs))
        # Kernels take their addresses from these shapes, so the operator's own rule has the last word.
        specs = []
        for traced, ruled in zip(step.results, call.expect(inputs, is_alone=False), strict=True):
            shape = self.filled(traced.shape)
            if shape is not None and ruled.shape is not None:
                merged = tuple(a if b is None else b for a, b in zip(shape, ruled.shape, strict=False))
                if not (fits(merged, shape) and fits(merged, ruled.shape)):
                    raise ShapeMismatch(f"{call.operator.name} gives {show(ruled.shape)}, not {show(shape)}")
                shape = merged
            dtype = traced.dtype if ruled.dtype is None else ruled.dtype
            specs.append(Spec(ruled.shape if shape is None else shape, dtype))
        return call, specs
