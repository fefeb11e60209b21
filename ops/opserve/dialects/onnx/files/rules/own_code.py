"""An operator without a rule is written from its traits, its formula, or a trace of its own forward."""

from typing import Any

from opserve.base.errors import OpserveError
from opserve.dialects.onnx.files.lowering import OTHERS, RULES, emit, exports, no_form
from opserve.expr.functions import evaluate
from opserve.expr.nodes import PrimExpr, Undecidable, Var
from opserve.operators.builtin import Builtin
from opserve.operators.call import Call
from opserve.operators.formula import as_formula
from opserve.operators.own import Env
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.symbolic import numpy as np


def _formula(expression: PrimExpr, named: dict[str, Tensor], output: Any) -> Tensor:
    is_one_step = all(isinstance(x, Var) for x in getattr(expression, "operands", ()))
    dtype = np.promote_types(output.dtype, "float16" if is_one_step else "float32")  # float16 would overflow
    return np.broadcast_to(as_stand_in(evaluate(expression, named, StandIn.namespace, dtype)), output.shape)


def own_code(*inputs: Tensor, call: Call, outputs: Any) -> Any:
    is_floating = all(x.dtype.kind == "f" for x in (*inputs, *outputs) if x is not None)
    if len(outputs) == 1 and (call.traits.training_only or call.own.is_identity(call.env)):
        return inputs[0]
    if is_floating and (expression := as_formula(call)) is not None:
        return _formula(expression, dict(zip(call.inputs, inputs, strict=True)), outputs[0])
    # The trace of a primitive is that primitive.
    if not isinstance(call.own, Builtin) or "::" in call.operator.name or call.is_random:
        no_form(f"ONNX has no {call.operator.name.removeprefix('np::')}")
    env, count = Env(kwargs=call.kwargs, xp=np, output_shapes=[x.shape for x in outputs]), len(call.arguments)
    try:
        return call.own.forward(env, inputs[:count], inputs[count:])
    except Undecidable:
        raise
    except (OpserveError, TypeError, ValueError, AttributeError, IndexError):
        no_form("it has no ONNX form")


RULES[OTHERS] = own_code
exports("np::unfollowed")(lambda data, *others: data)


@exports("np::checked")
def checked(data: Tensor, is_right: Tensor) -> Tensor:
    """ONNX has no node that raises, but an index out of bounds is an error."""
    first = emit("Gather", np.zeros(1, "int64"), np.logical_not(is_right.all()).astype("int64"))
    return emit("Gather", data[None], first)
