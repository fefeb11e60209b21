"""How each primitive is compiled inside a loop. A rule gives None to leave a step to its reference."""

import math
from collections.abc import Callable

from opserve.expr.sizes import is_given, usual
from opserve.kernels.cpu.nests.arrays import (
    Array,
    Counting,
    each,
    is_small,
    plus,
    size_of,
)
from opserve.kernels.cpu.nests.elements import (
    as_index,
    cast,
    checked,
    elementwise,
    function_for,
)
from opserve.kernels.cpu.nests.numbers import (
    BOOL,
    INT64,
    Number,
    function_of,
)
from opserve.kernels.cpu.nests.places import (
    broadcast_to,
    concat,
    gather,
    reshape,
    scatter,
    sliced,
    transpose,
    update_slice,
)
from opserve.kernels.cpu.nests.reductions import arg_extreme, matmul, reduction, running
from opserve.kernels.cpu.nests.scope import Scope
from opserve.kernels.cpu.staging import Cell, Int
from opserve.primitives.elementwise import Elementwise
from opserve.program.form import Step

_FOR_BLAS = 48**3  # multiplications in a product of matrices


def count_to(scope: Scope, step: Step, *count: Array) -> Array:
    size = as_index(count[0].at(())) if count else scope.size(step.call.kwargs["count"])
    scope.frame.check(size >= 0, "a count must not be negative")
    return Counting((size,), (0, [1]))


def sizes(scope: Scope, step: Step) -> Array:
    values = [Number(Int.of(scope.size(x)).ir, INT64) for x in step.call.kwargs["values"]]
    return Array((len(values),), INT64, lambda index: values[index[0]])


def nonzero(scope: Scope, step: Step, data: Array) -> Array:
    """Each index is written, and kept by counting on."""
    rank, count = len(data.shape), Cell(Int.of(0))
    room = scope.room((rank, plus(size_of(data.shape), 1)), INT64)
    for index in each(data.shape):
        for axis, at in enumerate(index):
            room.put([axis, count.value], Number(Int.of(at).ir, INT64))
        count.value += data.at(index).to(BOOL).as_int()
    return room.reshaped((rank, count.value), None if rank == 1 else room.line)


_RULES: dict[str, Callable[..., Array]] = {
    "np::cast": cast,
    "np::checked": checked,
    **dict.fromkeys(("np::reshape", "np::expand_dims", "np::squeeze", "np::unfollowed"), reshape),
    "np::broadcast_to": broadcast_to,
    "transpose": transpose,
    "np::slice": sliced,
    "np::update_slice": update_slice,
    "np::gather": gather,
    "np::scatter": scatter,
    "Concat": concat,
    **{f"np::{name}": reduction for name in ("sum", "mean", "prod", "max", "min", "any", "all")},
    **dict.fromkeys(("np::argmax", "np::argmin"), arg_extreme),
    **dict.fromkeys(("np::cumsum", "np::cumprod", "np::accumulate"), running),
    "np::matmul": matmul,
    **dict.fromkeys(("np::count_to", "np::arange"), count_to),
    "np::sizes": sizes,
    "np::nonzero": nonzero,
}


def rule_for(step: Step) -> Callable[..., Array] | None:
    if isinstance(step.call.own, Elementwise):
        return elementwise if function_for(step) else None
    rule, data = _RULES.get(step.op), step.reads[0] if step.reads else None
    if step.op == "np::accumulate" and not function_of(step.call.kwargs["combine"], step.specs[0].dtype):
        return None
    is_extreme = step.op in ("np::max", "np::min", "np::argmax", "np::argmin") or step.call.kwargs.get(
        "combine"
    ) in ("maximum", "minimum")
    if (is_extreme and data.dtype.kind == "c") or (rule is sizes and not is_small(step.specs[0].shape)):  # type: ignore[union-attr]
        return None
    if rule is matmul and min(len(x.shape) for x in step.reads) > 1:
        counts = [usual(x) if is_given(x) else 48 for x in (*step.specs[0].shape[-2:], data.shape[-1])]  # type: ignore[union-attr]
        return None if min(counts) > 4 and math.prod(counts) > _FOR_BLAS else rule
    return rule
