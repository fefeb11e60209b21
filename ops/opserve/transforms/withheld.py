"""MXNet gives some arguments no gradient, though the outputs vary with them."""

from collections.abc import Sequence

from opserve.operators.builtin import refuse_withheld, withheld
from opserve.operators.call import Call
from opserve.program.form import Program, Step, Symbol, blame


def _owner(step: Step) -> Call:
    """A composite withholds a gradient with a BlockGrad, which stands for it once it is inlined."""
    return (step.origin and step.op == "BlockGrad" and step.origin.call) or step.call


def require_gradients(program: Program, wrt: Sequence[str]) -> None:
    """Refuse a variable that would get zeros because it reaches the outputs through such arguments alone."""
    if not any(withheld(_owner(step)) for step in program.steps):
        return
    reached = set(program.outputs)
    blocked: dict[Symbol | None, tuple[Step, Sequence[str]]] = {}
    for step in reversed(program.steps):
        is_reached = not reached.isdisjoint(step.outputs)
        culprit = next((blocked[value] for value in step.outputs if value in blocked), None)
        owner = _owner(step)
        for name, value in zip(step.call.arguments, step.inputs, strict=False):
            if is_reached and withheld(owner) and (owner is not step.call or name in withheld(owner)):
                blocked[value] = step, withheld(owner) if owner is not step.call else [name]
            elif value is not None and name not in step.call.without_gradient:
                reached.update([value] * is_reached)
                blocked.update({value: culprit} if culprit else {})
    for value in map(program.inputs.get, wrt):
        if value in blocked and value not in reached:
            step, names = blocked[value]
            with blame(step.origin):
                refuse_withheld(_owner(step), names)
