"""The small steps around a loop join it in one function, which spares their kernels and their calls."""

import itertools
import math
from dataclasses import replace

from opserve.expr.sizes import usual
from opserve.kernels.cpu.nests.arrays import is_small
from opserve.kernels.cpu.nests.steps import rule_for
from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import Block, Nested, body_of, can_nest

_LIGHT = 1 << 14  # elements; a larger step has a kernel, and its threads


def in_blocks(program: Program, is_native: bool = True) -> Program:
    """A step that must be told a size goes into a block too, with a value that has the size."""
    if not any(isinstance(step.call, Nested) or step.holes for step in program.steps):
        return program
    tellers = {hole: x for x in program.inputs.values() for hole in x.holes}
    last_reads = {x: step for step in program.steps for x in step.reads} | dict.fromkeys(program.results)
    steps: list[Step] = []
    for joins, group in itertools.groupby(
        program.steps, lambda x: bool(x.holes) or (is_native and _joins(x))
    ):
        run = [*group]
        made = [x for step in run for x in step.outputs]
        if joins and any(isinstance(step.call, Nested) or step.holes for step in run):
            own, inside = set(made), set(run)
            holes = {hole for step in run for x in (*step.reads, *step.outputs) for hole in x.all_holes}
            holes.update(*(step.holes for step in run))
            read = [x for step in run for x in step.reads if x not in own and not _is_literal(x)]
            inputs = [*dict.fromkeys([*read, *(x for hole, x in tellers.items() if hole in holes)])]
            outputs = [x for x in made if x.holes or (x in last_reads and last_reads[x] not in inside)]
            if outputs:
                run = [Step(Block(body_of(inputs, run, outputs)), inputs, outputs, run[-1].origin)]
        tellers = {hole: x for x in made for hole in x.holes} | tellers
        steps += run
    return replace(program, steps=steps)


def _is_literal(symbol: Symbol) -> bool:
    return symbol.digest is not None and is_small(symbol.shape)


def _joins(step: Step) -> bool:
    if isinstance(step.call, Nested):
        return not getattr(step.call, "is_over_rows", False)  # its rows are shared among threads
    symbols = (*step.reads, *step.outputs)
    is_light = step.call.traits.moves or all(
        x.is_given and math.prod(usual(x.shape)) <= _LIGHT for x in symbols
    )
    return bool(is_light) and can_nest([step]) and bool(rule_for(step))
