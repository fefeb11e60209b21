"""An operator as a formula. composites/formulas.py has the operators that are made from one."""

import keyword
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opserve.base.arrays import FLOAT32, Array, DType
from opserve.base.errors import InvalidInput, TooLarge, excerpt
from opserve.expr.algebra import substitute
from opserve.expr.functions import evaluate
from opserve.expr.nodes import PrimExpr, variables
from opserve.expr.parser import parse_formula
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.batch import Batch, broadcasting
from opserve.operators.call import Call
from opserve.operators.own import OwnOperator
from opserve.operators.shapes import broadcast_if_known

MAX_NAMES = 32

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
GRAD, OUTPUT = "output_grad", "output"
# Fields of a call or of a node, which a kwarg of the same name would be mistaken for.
_RESERVED_KWARGS = ("op_type", "is_train", "seed")


class Formula:
    """A checked formula of some arguments and numeric kwargs."""

    def __init__(self, text: str, arguments: Sequence[str], kwargs: Sequence[str] = ()) -> None:
        names = [*arguments, *kwargs]
        if len(names) > MAX_NAMES:
            raise TooLarge(f"a formula has {len(names):,} arguments and kwargs; the limit is {MAX_NAMES}")
        if not arguments:
            raise InvalidInput("a formula needs at least one argument")
        for name in names:
            reserved = name in (GRAD, OUTPUT) or (name in kwargs and name in _RESERVED_KWARGS)
            if not _IDENTIFIER.fullmatch(name) or keyword.iskeyword(name) or name[:2] == "__" or reserved:
                raise InvalidInput(f"{excerpt(name)} can't name an argument or a kwarg")
            if names.count(name) > 1:
                raise InvalidInput(f"the name {name!r} is used twice")
        self.arguments, self.names, self.value = list(arguments), names, parse_formula(text, names)


def working_dtype(dtype: DType) -> DType:
    """Intermediate results would overflow float16."""
    return FLOAT32 if dtype.itemsize < 4 else dtype


class FormulaOperator(OwnOperator):
    device_arrays = trusted = True

    def formula(self, env: EnvArguments) -> Formula:
        raise NotImplementedError

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        return broadcasting(batch)

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return self.formula(env).arguments

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        return shapes, [broadcast_if_known(shapes)]

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        known = [dtype for dtype in dtypes if dtype is not None]
        if any(dtype.kind != "f" or dtype != known[0] for dtype in known):
            raise InvalidInput(
                f"its inputs must share a floating-point dtype, got {', '.join(map(str, known))}"
            )
        return known[:1] or [None]

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        formula = self.formula(env)
        values = {**env.kwargs, **dict(zip(formula.arguments, inputs, strict=True))}
        result = evaluate(formula.value, values, env.xp, working_dtype(inputs[0].dtype))
        return [env.xp.broadcast_to(result, env.output_shapes[0])]


_parse = lru_cache(maxsize=1024)(parse_formula)


def as_formula(call: Call) -> PrimExpr | None:
    """An elementwise call as an expression of its inputs' names. Inputs broadcast as in NumPy."""
    if isinstance(call.operator, FormulaOperator):
        formula = call.operator.formula(call.env).value
    elif text := call.own.formula_text(call.env):
        formula = _parse(text, (*call.inputs, *call.kwargs))
    else:
        return None
    used = {variable.name for variable in variables(formula)} - set(call.inputs)
    return substitute(formula, {name: float(call.kwargs[name]) for name in used})
