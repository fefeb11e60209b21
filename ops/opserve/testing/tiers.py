"""Whether a traced function is compiled whole or runs by value, and why."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opserve.base.arrays import FLOAT32
from opserve.base.errors import InvalidInput, OpserveError
from opserve.base.specs import Spec
from opserve.composites.traced import TracedOperator, why_by_value
from opserve.expr.algebra import as_expr, substitute
from opserve.graph.sizing import suitable_sizes
from opserve.help.samples import example_inputs
from opserve.operators.base import DTypes
from opserve.operators.call import Call

GUESSED_SHAPES = ((4, 3), (3,), (2, 4, 3), (2, 3, 6, 6), (3, 3))
_USUAL_SIZE = 3


class Tier(NamedTuple):
    compiled: bool
    reason: str | None = None  # if it isn't, the line that decided it

    def __str__(self) -> str:
        return "compiled" if self.compiled else f"runs by value: {self.reason}"


def tier_on(call: Call, inputs: Sequence[Any]) -> Tier | None:
    """For tensors or specs. None unless the operator is traced."""
    if not isinstance(call.own, TracedOperator):
        return None
    reason = why_by_value(call, call.guard(call.complete, inputs))
    return Tier(not reason, reason or None)


def tier_at(call: Call, shapes: Sequence[Any] | None = None, dtypes: DTypes = ()) -> Tier | None:
    """For shapes as `infer_shape` takes them. Without any, for its example, or the best of a few guesses."""
    if not isinstance(call.own, TracedOperator):
        return None
    if shapes is not None:
        return tier_on(call, _specs(call, shapes, dtypes))
    example = example_inputs(call.operator)
    guesses = [[x.shape for x in example]] if example else [[x] for x in (*GUESSED_SHAPES, ())]
    found = []
    for guess in guesses:
        try:
            tier = tier_on(call, _specs(call, guess, dtypes or [x.dtype for x in example], guess[0]))
        except OpserveError:
            continue  # the function turns these shapes down
        if tier and tier.compiled:
            return tier
        found.append(tier)
    # A guess that doesn't fit ends in one of Python's errors, which says nothing about the function.
    return next((x for x in found if "Error: " not in str(x)), None)


def _specs(call: Call, shapes: Sequence[Any], dtypes: DTypes, usual: Any = None) -> list[Spec | None]:
    """Every call is traced with numbers for its sizes, so a name or an unknown size gets a small one."""
    inferred = call.infer(shapes, dtypes)
    sizes = suitable_sizes(inferred.inputs, inferred.constraints, _USUAL_SIZE)
    dtypes = call.padded(dtypes, call.inputs)
    floating = next((x for x in dtypes if x is not None and x.kind == "f"), FLOAT32)
    specs: list[Spec | None] = []
    for name, shape, dtype in zip(call.inputs, inferred.inputs, dtypes, strict=True):
        if shape is None and name in call.optional:
            specs.append(None)
            continue
        if (shape := usual if shape is None else shape) is None:
            raise InvalidInput(f"`shapes` has none for the input {name!r}")
        dims = (_USUAL_SIZE if x is None else int(substitute(as_expr(x), sizes)) for x in shape)
        specs.append(Spec(tuple(dims), floating if dtype is None else dtype))
    return specs
