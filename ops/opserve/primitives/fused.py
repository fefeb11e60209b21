"""`_formula`: a fused chain of elementwise operators, which carries its own text."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from opserve.operators.base import EnvArguments, Shapes
from opserve.operators.formula import Formula, FormulaOperator
from opserve.operators.kwargs import Kwarg, Positive
from opserve.operators.registry import registry
from opserve.operators.shapes import Hole, same


@lru_cache(maxsize=1024)
def _formula(text: str, count: int) -> Formula:
    return Formula(text, [f"arg{index}" for index in range(count)])


class Fused(FormulaOperator):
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
