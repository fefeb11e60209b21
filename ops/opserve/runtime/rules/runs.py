"""Runs of elementwise steps, for the kernels that compile them into themselves."""

from typing import NamedTuple

from opserve.base.arrays import FLOAT32
from opserve.expr.nodes import FLOAT, Var, size
from opserve.kernels.formulas import MAX_PARTS
from opserve.passes.fuse_elementwise import Chain
from opserve.program.form import Step, Symbol
from opserve.runtime.lowering import Lowering


class Run(NamedTuple):
    """Elementwise steps, whose `chain` leads from `first` to `last`."""

    first: Symbol
    last: Symbol
    steps: list[Step]
    chain: Chain


def runs_from(plan: Lowering, first: Symbol, most_steps: int) -> list[Run]:
    """Those that end in one value which alone is read afterwards, from the empty one to the longest."""
    chains = {first: Chain(Var("arg0", FLOAT), [first])}
    found, unread = [Run(first, first, [], chains[first])], {first: plan.all_readers(first)}
    steps: list[Step] = []
    while len(steps) < most_steps and all(unread.values()):
        step = min((readers[0] for readers in unread.values()), key=plan.position)
        formula = None if step in plan.absorbed else plan.formula(step)
        output = step.outputs[0]
        if not formula or formula.precision != FLOAT32 or plan.shape(output) != plan.shape(first):
            break
        chains[output] = Chain.link(
            formula.tree, {name: chains.get(x, x) for name, x in formula.operands.items()}
        )
        if size(chains[output].formula) > MAX_PARTS:
            break
        steps.append(step)
        unread = {x: rest for x, readers in unread.items() if (rest := [r for r in readers if r is not step])}
        unread[output] = plan.all_readers(output)
        if len(unread) == 1:
            found.append(Run(first, output, steps[:], chains[output]))
    return found
