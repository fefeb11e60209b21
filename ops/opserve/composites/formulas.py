"""The formula operators. Their gradients, and what those read, come from the `vjp` of a traced formula.

A formula takes each element on its own. So it is traced and differentiated once, for single numbers, and
the steps of that program then serve for arrays of any shapes.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType, is_recorded, sum_to_shape
from opserve.expr.functions import FUNCTIONS, evaluate
from opserve.operators.base import EnvArguments, Shapes
from opserve.operators.formula import GRAD, OUTPUT, Formula, FormulaOperator, working_dtype
from opserve.operators.kwargs import REQUIRED, Kwarg, Positive
from opserve.operators.registry import registry
from opserve.operators.shapes import Hole, same
from opserve.operators.solver import Solver
from opserve.program.form import Program, Symbol, last_uses
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace
from opserve.transforms.chain import gradients_alone, transformed

# At a tie the first operand gets the whole gradient, where NumPy's would give each a half.
_TRACED = FUNCTIONS | {
    "min": lambda x, y: np.where((x <= y) | np.isnan(x), x, y),
    "max": lambda x, y: np.where((x >= y) | np.isnan(x), x, y),
}


@lru_cache(maxsize=256)
def _pullback(formula: Formula, dtype: DType) -> Program:
    inputs = {name: Symbol((), dtype) for name in formula.names}
    with Solver(), Trace.extending([]) as trace:
        numbers = {name: StandIn.of_input(x) for name, x in inputs.items()}
        output = as_stand_in(evaluate(formula.value, numbers, StandIn.namespace, dtype, _TRACED)).symbol
    program = transformed(Program(inputs, trace.steps, [output]), gradients_alone(formula.arguments, [GRAD]))
    # The output is worth keeping only if it spares keeping an input, as with exp or sqrt.
    return min(program.given({}), program.given({OUTPUT: output}), key=lambda found: len(found.inputs))


@lru_cache(maxsize=256)
def _gradients(formula: Formula, dtype: DType, *wrt: str) -> tuple[Program, list[list[Symbol]]]:
    """The part of the pullback that gives these, and what is done with after each of its steps."""
    whole = _pullback(formula, dtype)
    part = replace(whole, outputs=[whole.outputs[formula.arguments.index(name)] for name in wrt]).given({})
    return part, last_uses(part.steps, part.outputs)


class Differentiated(FormulaOperator):
    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str]:
        read = _gradients(self.formula(env), FLOAT32, *env.wrt)[0].inputs
        return [name for name in out_grads + inputs + outputs if name in read]

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        formula, xp, dtype = self.formula(env), env.xp, working_dtype(outputs[0].dtype)
        program, done_with = _gradients(formula, dtype, *env.wrt)
        tensors = zip([*formula.arguments, GRAD, OUTPUT], [*inputs, *out_grads, *outputs], strict=True)
        given = {**env.kwargs, **dict(tensors)}
        values = {x: xp.asarray(x.contents) for x in program.constants}
        values |= {x: xp.asarray(given[name], dtype) for name, x in program.inputs.items()}
        is_traced = any(map(is_recorded, values.values()))
        for step, dead in zip(program.steps, done_with, strict=True):
            call, operands = step.call, [values[x] for x in step.reads]
            if is_traced:
                values[step.outputs[0]] = call.own(*operands, **call.kwargs)
            else:  # not by `call.run`, which would hold the result to the shape of one number
                (values[step.outputs[0]],) = call.own.forward(call.env, operands, ())
            for symbol in dead:
                del values[symbol]
        grads = {
            name: sum_to_shape(xp.broadcast_to(values[share], outputs[0].shape), given[name].shape)
            for name, share in zip(env.wrt, program.outputs, strict=True)
        }
        return [*map(grads.get, formula.arguments)]


class DefinedOperator(Differentiated):
    """A formula that a client has given a name."""

    def __init__(self, name: str, arguments: Sequence[str], text: str, kwargs: Mapping[str, float | None]):
        self._formula = Formula(text, arguments, list(kwargs))
        self._kwargs = [
            Kwarg.of(key, float, REQUIRED if value is None else value) for key, value in kwargs.items()
        ]
        self.name, self.__doc__ = name, f"{name}({', '.join(arguments)}) = {' '.join(text.split())}"
        self.version = hashlib.sha256(repr((self.__doc__, sorted(kwargs.items()))).encode()).hexdigest()[:12]

    def formula(self, env: EnvArguments) -> Formula:
        return self._formula

    def list_kwargs(self) -> Sequence[Kwarg]:
        return self._kwargs


@lru_cache(maxsize=1024)
def _formula(text: str, count: int) -> Formula:
    return Formula(text, [f"arg{index}" for index in range(count)])


class Fused(Differentiated):
    """Evaluate `formula` on the broadcast inputs, which it calls arg0, arg1 and so on. Not in MXNet."""

    name = "_formula"

    def list_kwargs(self) -> Sequence[Kwarg]:
        return [Kwarg.of("formula", str), Kwarg.of("num_args", Positive)]

    def count_inputs(self, kwargs: Mapping[str, Any], count: int) -> Mapping[str, Any]:
        return {"num_args": count, **kwargs}

    def formula(self, env: EnvArguments) -> Formula:
        return _formula(env.kwargs["formula"], env.kwargs["num_args"])

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        # The same-shape operators that were fused may be what sizes a `_zeros` upstream.
        (output,) = super().infer_shape(env, shapes)[1]
        for shape in shapes if output else ():
            for dim, size in zip(reversed(shape or ()), reversed(output or ()), strict=False):
                if isinstance(dim, Hole) and dim.fillable:
                    same(dim, size, "broadcast dimensions")
        return shapes, [output]


registry.add_builtin(Fused())
