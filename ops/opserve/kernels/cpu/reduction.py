"""The sum, the largest or the smallest of a formula over any axes, with no temporary for the formula.

The kernel reduces one loop. Several reduced loops, or a very long one, go through partial results.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.expr.nodes import FLOAT, PrimExpr, Var, size
from opserve.expr.sizes import usual
from opserve.kernels.cpu.control import loop, share, vector_loop
from opserve.kernels.cpu.conversion import PRECISIONS, as_stored
from opserve.kernels.cpu.elementary import maximum, minimum
from opserve.kernels.cpu.elementwise import Body, Operand, Row, are_steady, load, merged_loops, store
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Cell, Doubles, Staged, at_least, at_most, first_lanes, where
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import View
from opserve.operators.solver import plain

Kind: TypeAlias = Literal["sum", "max", "min"]

_KINDS: dict[str, tuple[Callable[..., Staged], float]] = {
    "sum": (operator.add, 0.0),
    "max": (maximum, -math.inf),
    "min": (minimum, math.inf),
}
_KEPT_LOOPS = 3
_PIECE = 256  # results that are taken together
_BLOCK_ROWS = 64  # that vectors across results walk down, which are still in cache for the next vector
_BLOCK_LENGTH = 1 << 15  # of a longer row, so that threads can share it
_X = Var("x", FLOAT)


class _Reduction(NamedTuple):
    """Strides and sizes are for the kept loops, and then the reduced one."""

    kind: str
    body: Body
    sources: tuple[Operand, ...]
    target: Operand
    shape: tuple[Staged, ...]
    divisor: Staged

    def start(self) -> Cell:
        """Sums are kept in float64, in which they don't drift."""
        precision = Doubles if self.kind == "sum" else PRECISIONS[self.body.precision or "f"]
        return Cell(precision.of(_KINDS[self.kind][1]))

    def include(self, total: Cell, values: Staged, count: Staged = None) -> None:
        before = total.value
        after = _KINDS[self.kind][0](before, values.to(type(before)))
        total.value = after if count is None else where(first_lanes(count), after, before)

    def finish(self, total: Staged) -> Staged:
        return as_stored(
            total / self.divisor.to_doubles() if self.kind == "sum" else total, self.target.dtype
        )


def _reduce(task: Staged, job: _Reduction, across_results: bool, steady: bool, tasks: Staged) -> None:
    outer, middle, inner, _ = job.shape
    pieces = (inner + (_PIECE - 1)) // _PIECE
    for piece in loop(*share(task, tasks, outer * middle * pieces)):
        start = (piece // pieces // middle, piece // pieces % middle, piece % pieces * _PIECE)
        *places, output = (
            x.data + sum(map(operator.mul, start, x.strides)) for x in (*job.sources, job.target)
        )
        walk = _across_results if across_results else _along_rows
        walk(job, places, steady, output, at_most(inner - start[-1], _PIECE))


def _along_rows(job: _Reduction, places: list[Staged], steady: bool, output: Staged, results: Staged) -> None:
    for row in loop(0, results):
        total, rows = (
            job.start(),
            [at + row * x.strides[-2] for at, x in zip(places, job.sources, strict=True)],
        )
        missing = job.start()  # NaN is kept apart, or each vector of an extreme would wait long for the last
        for _, count, values in Row(job.body, job.sources, rows, steady).results(job.shape[-1]):
            if job.kind == "sum" or count is not None:
                job.include(total, values, count)
            else:
                total.value = (at_least if job.kind == "max" else at_most)(total.value, values)
                missing.value = where(values.differs(values), values, missing.value)
        if job.kind != "sum":
            job.include(total, missing.value)
        result = job.finish(total.value.across(_KINDS[job.kind][0]))
        (output + row * job.target.strides[-2]).store_first(result)


def _across_results(
    job: _Reduction, places: list[Staged], adjacent: bool, output: Staged, results: Staged
) -> None:
    steps = [1 if adjacent else source.strides[-2] for source in job.sources]
    for offset, count in vector_loop(results):
        total = job.start()
        for term in loop(0, job.shape[-1]):
            rows = [at + term * x.strides[-1] for at, x in zip(places, job.sources, strict=True)]
            # The processor doesn't foresee a walk down columns. This is the same place in the next block.
            (rows[0] + (job.shape[-1] * job.sources[0].strides[-1] + offset * steps[0])).prefetch(near=False)
            loaded = [load(at, offset, step, count) for at, step in zip(rows, steps, strict=True)]
            job.include(total, job.body.compute(job.sources, loaded))
        store(output, offset, job.target.strides[-2], count, job.finish(total.value))


def _slowness(nest_row: tuple[int, ...]) -> float:
    """Of vectors along a loop, for each element."""
    length, *strides = max(usual(nest_row[0]), 1), *nest_row[1:]
    per_vector = 2 + sum(1 if stride in (0, 1) else LANES for stride in strides[:-1])
    return (-(-length // LANES) * per_vector + LANES) / length


def reduce(
    kind: Kind,
    formula: PrimExpr,
    operands: Mapping[str, View],
    shape: Sequence[int],
    target: View,
    threads: int,
    precision: DType = FLOAT32,
    divisor: int = 1,
) -> Iterator[Launch]:
    """The operands broadcast to `shape`. So does the target, whose size is 1 along the axes to reduce."""
    views = [view.broadcast(shape) for view in (*operands.values(), target)]
    order = max(views[:-1], key=lambda view: view.distinct).order
    nothing = (1, *[0] * len(views))
    kept = merged_loops(views, [axis for axis in order if target.shape[axis] != 1])
    *others, reduced = sorted(
        merged_loops(views, [axis for axis in order if target.shape[axis] == 1]) or [nothing],
        key=lambda row: -_slowness(row),
    )
    quickest = min(kept + others, key=_slowness, default=nothing)
    across_results = _slowness(quickest) < _slowness(reduced)
    block = _BLOCK_ROWS if across_results else _BLOCK_LENGTH
    blocks = reduced[0] // block if usual(reduced[0]) > 2 * block else None

    def over(nest: Sequence[tuple[int, ...]]) -> list[View]:
        lengths, *strides = zip(*nest, strict=True)
        return [View(view.address, lengths, own) for view, own in zip(views, strides, strict=True)]

    def launches(sources: Sequence[View], into: View, divisor: int) -> Iterator[Launch]:
        body = Body.of(formula, list(operands), precision)
        return _launches(kind, body, sources, into, across_results, divisor, 4 + size(formula), threads)

    nest = sorted(kept + others, key=lambda row: across_results and row is quickest)
    *sources, output = over([*nest, reduced])
    if not others and blocks is None:
        yield from launches(sources, output, divisor)
        return
    # Partial results have a first axis for the blocks, the last of which takes what is left over.
    lengths = [row[0] for row in nest]
    blocks, rest = (0, reduced[0]) if blocks is None else (blocks, reduced[0] % block)
    parts = View.empty((plain(blocks + (rest != 0)), *lengths, 1), dtype=FLOAT64)  # type: ignore[arg-type]
    if blocks != 0:
        split = [
            View(x.address, (blocks, *lengths, block), (block * x.strides[-1], *x.strides)) for x in sources
        ]
        yield from launches(split, parts.sliced(0, 0, blocks), 1)
    if rest != 0:
        ends = [x.sliced(len(nest), blocks * block, rest).broadcast((1, *lengths, rest)) for x in sources]
        yield from launches(ends, parts.sliced(0, blocks, 1), 1)
    sizes = (1, *(row[0] if row[-1] != 0 else 1 for row in nest), 1)
    final = View(output.address, sizes, (0, *output.strides))
    yield from reduce(kind, _X, {"x": parts}, parts.shape, final, threads, FLOAT64, divisor)


def _launches(
    kind: Kind,
    body: Body,
    sources: Sequence[View],
    target: View,
    across_results: bool,
    divisor: int,
    cost: int,
    threads: int,
) -> Iterator[Launch]:
    """Over the sources' last axis."""
    views = [*sources, target]
    kept = merged_loops(views, range(len(sources[0].shape) - 1))
    nest = [(1, *[0] * len(views))] * (_KEPT_LOOPS - len(kept)) + kept
    nest.append((sources[0].shape[-1], *(view.strides[-1] for view in views)))
    outer, (shape, *strides) = nest[: -_KEPT_LOOPS - 1], zip(*nest[-_KEPT_LOOPS - 1 :], strict=True)
    work = math.prod(shape) * cost
    tasks = task_count(work, threads, shape[0] * shape[1] * -(-shape[2] // _PIECE))
    for index in np.ndindex(*(row[0] for row in outer)):
        *inputs, output = (
            Operand(
                view.address + sum(at * row[slot] for at, row in zip(index, outer, strict=True)),
                own,
                view.dtype.char,
            )
            for slot, (view, own) in enumerate(zip(views, strides, strict=True), 1)
        )
        job = _Reduction(kind, body, tuple(inputs), output, shape, divisor)
        steady = all(x.strides[-2] == 1 for x in inputs) if across_results else are_steady(inputs)
        yield Launch(_reduce, tasks, work, job, across_results, steady, tasks)
