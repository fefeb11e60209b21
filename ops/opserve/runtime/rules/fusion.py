"""What follows a layer and can be done in its kernel: BatchNorm, a residual sum, an activation."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.expr.nodes import Apply, FloatImm, PrimExpr, Var
from opserve.kernels.cpu.epilogue import Epilogue
from opserve.kernels.cpu.views import View
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import Lowering


@dataclass
class Fused:
    """A layer with constant weights, and the steps after it that it has absorbed."""

    output: Symbol
    weight: Array
    scale: Array
    bias: Array
    sources: list[Symbol]  # the constants that these three come from
    epilogue: Epilogue = field(default_factory=Epilogue)
    key: tuple[Any, ...] = ()

    @classmethod
    def of(cls, plan: Lowering, step: Step, axis: int) -> "Fused | None":
        """`axis` is that of the layer's output channels."""
        sources = step.reads[1:]
        if not all(value in plan.constants for value in sources):
            return None
        weight, *bias = (plan.constants[value] for value in sources)
        shape = plan.shape(step.outputs[0])
        ones = np.ones(shape[axis], "float32")
        fused = cls(step.outputs[0], weight, ones, bias[0] if bias else 0 * ones, sources, key=_key(step))
        for absorb in fused._bias, fused._batchnorm, fused._residual, fused._activation, fused._ceiling:
            following = plan.only_consumer(fused.output)
            if following is None or plan.shape(following.outputs[0]) != shape:
                break
            if absorb(plan, following, axis % len(shape)):
                plan.absorbed.add(following)
                fused.output = following.outputs[0]
        return fused

    def _addend(self, plan: Lowering, step: Step) -> Symbol | None:
        """What the step adds to the output."""
        others = [value for value in step.reads if value is not self.output]
        match _tree(plan, step):
            case Apply(function="+", operands=(Var(), Var())) if len(step.reads) == 2 and len(others) == 1:
                return others[0]
        return None

    def _bias(self, plan: Lowering, step: Step, axis: int) -> bool:
        addend, trailing = self._addend(plan, step), len(plan.shape(self.output)) - 1 - axis
        if addend is None or addend not in plan.constants:
            return False
        bias = plan.constants[addend]
        if bias.size != len(self.bias) or bias.shape[-1 - trailing :] != (bias.size, *[1] * trailing):
            return False
        self.bias, self.sources, self.key = (
            self.bias + bias.ravel(),
            [*self.sources, addend],
            (*self.key, "+"),
        )
        return True

    def _batchnorm(self, plan: Lowering, step: Step, axis: int) -> bool:
        affine = plan.affine(step)
        if affine is None or affine[0] != axis:
            return False
        self.scale, self.bias = affine[1].astype("float32"), self.bias * affine[1] + affine[2]
        self.sources, self.key = self.sources + step.reads[1:], (*self.key, *_key(step))
        return True

    def _residual(self, plan: Lowering, step: Step, axis: int) -> bool:
        addend = self._addend(plan, step)
        if not plan.is_ready(addend) or plan.shape(addend) != plan.shape(self.output):
            return False
        self.epilogue = replace(self.epilogue, residual=plan.view(addend))
        return True

    def _activation(self, plan: Lowering, step: Step, axis: int) -> bool:
        changes: dict[str, Any] = {}
        slope = None
        if step.op == "LeakyReLU" and step.call.kwargs["act_type"] == "leaky":
            slope = np.float32(step.call.kwargs["slope"])
        elif step.op == "LeakyReLU" and len(step.reads) == 2 and step.reads[1] in plan.constants:
            slope = plan.constants[step.reads[1]]
            if axis != 1 or slope.ndim != 1:
                return False
        if slope is not None:
            changes["slope"] = View.of(slope * np.ones_like(self.scale))
        elif step.op == "clip" and step.call.kwargs["a_min"] <= step.call.kwargs["a_max"]:
            changes = {"low": step.call.kwargs["a_min"], "high": step.call.kwargs["a_max"]}
        elif (low := _bound(plan, step, "max")) is not None:
            changes = {"low": low}
        self.epilogue = replace(self.epilogue, **changes)
        return bool(changes)

    def _ceiling(self, plan: Lowering, step: Step, axis: int) -> bool:
        if (high := _bound(plan, step, "min")) is not None:
            self.epilogue = replace(self.epilogue, high=min(high, self.epilogue.high))
        return high is not None


def _key(step: Step) -> tuple[Any, ...]:
    """The same for a step of any plan, though an expansion makes new calls for each."""
    return step.op, repr(step.call.kwargs)


def _tree(plan: Lowering, step: Step) -> PrimExpr | None:
    formula = plan.formula(step)
    return formula and formula.tree


def _bound(plan: Lowering, step: Step, function: str) -> float | None:
    """The number in `max(x, number)` or `min(x, number)`."""
    match _tree(plan, step):
        case Apply(function=name, operands=(FloatImm(value=bound), Var()) | (Var(), FloatImm(value=bound))):
            return bound if name == function and bound == bound else None
    return None
