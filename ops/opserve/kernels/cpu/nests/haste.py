"""The chain rule's products as plain ones, which take a fifth of the instructions.

They differ only where 0 meets an infinity or NaN, and a plain one then gives NaN. If all that follows either
passes NaN on or drops the element, results without NaN are right.
"""

from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import Nested, spread_through, steps_in

_NAMES = (
    "times add subtract multiply negative conjugate real imag sum mean cumsum matmul gather slice "
    "update_slice reshape expand_dims squeeze broadcast_to windows overlap_add solve_triangular"
)
_PASS_NAN_ON = {"transpose", "Concat", *(f"np::{name}" for name in _NAMES.split())}


def in_doubt(program: Program) -> list[Symbol] | None:
    """The outputs that must be free of NaN. None if there are no such products, or that wouldn't tell."""
    steps = [step for step, _ in steps_in(program)]
    doubted = {step.outputs[0] for step in steps if step.op == "np::times"}
    spread_through(program, doubted)
    if not doubted or not all(doubted.isdisjoint(x.reads) or _passes_nan_on(x) for x in steps):
        return None
    return [x for x in program.outputs if x in doubted]


def _passes_nan_on(step: Step) -> bool:
    if step.op == "np::scatter":
        return step.call.kwargs["combine"] in ("set", "add")
    if step.op == "np::where":
        return bool(step.reads[0].spec.dtype.kind == "b")
    if step.op == "np::cast":
        return step.specs[0].dtype.kind in "fc"
    if step.op == "np::divide":  # a divisor's zero could have the other sign
        return step.call.kwargs["rhs"] is not None
    return step.op in _PASS_NAN_ON or isinstance(step.call, Nested)
