"""Operators made from formulas, whose gradients and backward dependencies are derived."""

import hashlib
import keyword
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from opserve.base.arrays import FLOAT32, Array, sum_to_shape
from opserve.base.errors import InvalidInput, TooLarge, excerpt
from opserve.expr.algebra import substitute
from opserve.expr.calculus import evaluate, gradients
from opserve.expr.nodes import FLOAT, PrimExpr, Var, variables
from opserve.expr.parser import parse_formula
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.batch import Batch, broadcasting
from opserve.operators.call import Call
from opserve.operators.kwargs import REQUIRED, Kwarg
from opserve.operators.own import OwnOperator
from opserve.operators.shapes import broadcast

MAX_NAMES = 32

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_GRAD, _OUTPUT = "output_grad", "output"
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
            reserved = name in (_GRAD, _OUTPUT) or (name in kwargs and name in _RESERVED_KWARGS)
            if not _IDENTIFIER.fullmatch(name) or keyword.iskeyword(name) or name[:2] == "__" or reserved:
                raise InvalidInput(f"{excerpt(name)} can't name an argument or a kwarg")
            if names.count(name) > 1:
                raise InvalidInput(f"the name {name!r} is used twice")
        self.text, self.arguments = text, list(arguments)
        self.value = parse_formula(text, names)

    @cached_property
    def gradients(self) -> dict[str, PrimExpr]:
        wrt = [Var(name, FLOAT) for name in self.arguments]
        # The output is worth keeping only if it spares keeping an input, as with exp or sqrt.
        choices = [
            gradients(self.value, wrt, Var(_GRAD, FLOAT), out) for out in (self.value, Var(_OUTPUT, FLOAT))
        ]
        best = min(choices, key=lambda found: len(frozenset().union(*map(variables, found))))
        return dict(zip(self.arguments, best, strict=True))


class FormulaOperator(OwnOperator):
    device_arrays = trusted = True

    def formula(self, env: EnvArguments) -> Formula:
        raise NotImplementedError

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        return broadcasting(batch)

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return self.formula(env).arguments

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        known = [shape for shape in shapes if shape is not None]
        return shapes, [broadcast(*known) if len(known) == len(shapes) else None]

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        known = [dtype for dtype in dtypes if dtype is not None]
        if any(dtype.kind != "f" or dtype != known[0] for dtype in known):
            raise InvalidInput(
                f"its inputs must share a floating-point dtype, got {', '.join(map(str, known))}"
            )
        return known[:1] or [None]

    def _compute(self, env: EnvArguments, formulas: list[PrimExpr], tensors: Mapping[str, Array]) -> Array:
        dtype = next(iter(tensors.values())).dtype
        wide = FLOAT32 if dtype.itemsize < 4 else dtype  # intermediate results would overflow float16
        return evaluate(formulas, {**env.kwargs, **tensors}, env.xp, wide)

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        formula = self.formula(env)
        (result,) = self._compute(env, [formula.value], dict(zip(formula.arguments, inputs, strict=True)))
        return [env.xp.broadcast_to(result, env.output_shapes[0])]

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str]:
        derived = self.formula(env).gradients
        used = {variable.name for name in env.wrt for variable in variables(derived[name])}
        return [name for name in out_grads + inputs + outputs if name in used]

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        formula = self.formula(env)
        tensors = dict(
            zip([*formula.arguments, _GRAD, _OUTPUT], [*inputs, *out_grads, *outputs], strict=True)
        )
        results = self._compute(env, [formula.gradients[name] for name in env.wrt], tensors)
        grads = {
            name: sum_to_shape(env.xp.broadcast_to(result, outputs[0].shape), tensors[name].shape)
            for name, result in zip(env.wrt, results, strict=True)
        }
        return [grads.get(name) for name in formula.arguments]


class DefinedOperator(FormulaOperator):
    """A formula that a client has given a name."""

    def __init__(self, name: str, arguments: Sequence[str], text: str, kwargs: Mapping[str, float | None]):
        self._formula = Formula(text, arguments, list(kwargs))
        _ = self._formula.gradients  # so that one which grows too large is refused now
        self._kwargs = [
            Kwarg.of(key, float, REQUIRED if value is None else value) for key, value in kwargs.items()
        ]
        self.name, self.__doc__ = name, f"{name}({', '.join(arguments)}) = {' '.join(text.split())}"
        self.version = hashlib.sha256(repr((self.__doc__, sorted(kwargs.items()))).encode()).hexdigest()[:12]

    def formula(self, env: EnvArguments) -> Formula:
        return self._formula

    def list_kwargs(self) -> Sequence[Kwarg]:
        return self._kwargs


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
