"""The rows of a `map`, several at once: each value that differs between rows has a lane for each.

A time step is mostly a chain of operations that wait for each other, so a vector of rows takes hardly longer
than one row. It needs all rows to take the same path, through the same places.
"""

import math
from typing import Any

from llvmlite import ir

from opserve.expr.sizes import usual
from opserve.kernels.cpu.nests.numbers import INT64, Number, minimum
from opserve.kernels.cpu.nests.steps import rule_for
from opserve.kernels.cpu.staging import I64, Int
from opserve.kernels.cpu.target import LANES
from opserve.program.form import Step, Symbol
from opserve.program.nested import Loop, Nested, spread_through, steps_in

_MOST_BYTES = 256 << 20  # of all lanes' values
_MOST_ELEMENTS = 256  # of a step in a loop; a larger one fills vectors by itself
_MOVING = ("np::gather", "np::scatter", "np::slice", "np::update_slice", "np::broadcast_to")


def lanes_for(loop: Loop) -> dict[Symbol, int]:
    """Empty if its rows must be taken one by one."""
    spread_through(loop.body, wide := {loop.body.inputs["x0"]})
    rows = LANES if loop.turns is None else usual(loop.turns)
    lanes = min(LANES, 1 << (rows - 1).bit_length())
    steps = [pair for pair in steps_in(loop.body) if not wide.isdisjoint(pair[0].reads)]
    size = sum(_elements(x) * x.spec.dtype.itemsize for step, _ in steps for x in step.outputs)
    fits = lanes > 1 and size * lanes <= _MOST_BYTES and all(_takes_lanes(*pair, wide) for pair in steps)
    return dict.fromkeys(wide, lanes) if fits else {}


def _elements(symbol: Symbol) -> Any:
    return math.prod(usual(symbol.shape)) if symbol.is_given else _MOST_ELEMENTS


def _takes_lanes(step: Step, is_repeated: bool, wide: set[Symbol]) -> bool:
    if isinstance(step.call, Nested):
        is_conditional = getattr(step.call, "is_conditional", False)
        return step.reads[0] not in wide and not (is_conditional and step.outputs[0] in wide)
    if step.op == "np::gather" and step.reads[0] not in wide:
        return all(not x.shape for x in step.reads[1:])
    indices = {"np::gather": step.reads[1:], "np::scatter": step.reads[2:]}.get(step.op, ())
    is_large = is_repeated and step.op not in _MOVING and _elements(step.outputs[0]) > _MOST_ELEMENTS
    return (
        bool(rule_for(step))
        and step.op not in ("np::count_to", "np::nonzero")
        and wide.isdisjoint(indices)
        and not is_large
    )


def row_numbers(first: Int, end: Int, lanes: int) -> Number:
    """Spare lanes take the last row again, so they can fail only where it does."""
    steps = Number(ir.VectorType(I64, lanes)([*range(lanes)]), INT64)
    return minimum(steps + Number(first.ir, INT64), Number((end - 1).ir, INT64))  # type: ignore[no-any-return]
