"""Any formula as one fused loop over strided, broadcast operands. A copy is the formula of one name."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, DType
from opserve.expr.nodes import FLOAT, PrimExpr, Var, fold, size
from opserve.expr.sizes import usual
from opserve.kernels.cpu.control import cases, either, interleaved, loop, share, vector_loop
from opserve.kernels.cpu.conversion import as_stored, in_precision
from opserve.kernels.cpu.elementary import integer_power
from opserve.kernels.cpu.functions import LONG_CHAINS, vector_function
from opserve.kernels.cpu.launch import Launch, Static, task_count
from opserve.kernels.cpu.staging import Cell, Lanes, Staged, Vector, at_most, building, where
from opserve.kernels.cpu.target import LANES, NARROW
from opserve.kernels.cpu.transposing import interleave, transpose
from opserve.kernels.cpu.views import View
from opserve.kernels.formulas import generalized

_RANK = 4  # loops in the kernel; further axes are looped over by launching it again
_PIECE = 1 << 12  # elements: a part of a long row, or several short ones
_TILE = 64
_AT_ONCE, _MOST_INTERLEAVED = 4, 32  # vectors, and parts of their formula


class Operand(NamedTuple):
    data: Staged
    strides: tuple[Staged, ...]
    dtype: str

    @classmethod
    def of(cls, view: View, strides: Sequence[int]) -> "Operand":
        return cls(view.address, tuple(strides), view.dtype.char)


class Body(NamedTuple):
    """A kernel's argument: what is computed for each element."""

    formula: Staged
    constants: tuple[Staged, ...]
    precision: str | None  # of the arithmetic; None for a copy, which has none

    @classmethod
    def of(cls, formula: PrimExpr, names: Sequence[str], precision: DType | None) -> "Body":
        general, constants = generalized(formula, tuple(names))
        numbers = constants if precision == FLOAT32 else tuple(map(np.float64, constants))
        return cls(Static(general), numbers, None if precision is None else precision.char)

    @property
    def gains_by_interleaving(self) -> bool:
        """Whether it has a polynomial, and isn't so long that it would run out of registers."""
        has_one = fold(self.formula, lambda _: False, lambda name, *inner: name in LONG_CHAINS or any(inner))
        return self.precision == "f" and has_one and size(self.formula) <= _MOST_INTERLEAVED

    def compute(self, sources: Sequence[Operand], loaded: Sequence[Lanes]) -> Staged:
        if self.precision is None:
            return loaded[0]
        values = (
            in_precision(x, source.dtype, self.precision) for x, source in zip(loaded, sources, strict=True)
        )
        numbers = (in_precision(x, "d", self.precision) for x in self.constants)
        return evaluate(self.formula, [*values, *numbers])


def are_steady(sources: Sequence[Operand]) -> bool:
    """Whether each one's last stride is 0 or 1. A loop for those alone compiles in a third of the time."""
    return all(x.strides[-1] in (0, 1) for x in sources)


class Row:
    """A formula along the last axis of its sources, from a place in each."""

    def __init__(
        self, body: Body, sources: Sequence[Operand], places: Sequence[Staged], steady: bool
    ) -> None:
        self._body, self._sources, self._places, self._steady = body, sources, list(places), steady
        for slot, (source, place) in enumerate(zip(sources, places, strict=True) if steady else ()):
            repeated = place.scratch()  # so that one loop serves, whichever of the sources are broadcast
            repeated.store(place.broadcast())
            self._places[slot] = where(source.strides[-1].equals(0), repeated, place)

    def _at(self, offset: Staged, count: Staged = None) -> Staged:
        loaded = [
            (place + offset * x.strides[-1]).load(count)
            if self._steady
            else load(place, offset, x.strides[-1], count)
            for x, place in zip(self._sources, self._places, strict=True)
        ]
        return self._body.compute(self._sources, loaded)

    def results(self, length: Staged) -> Iterator[tuple[Staged, Staged, Staged]]:
        """Each vector's offset, its count as `vector_loop` gives it, and its values."""
        done = 0
        if self._steady and self._body.gains_by_interleaving:
            done = length // (_AT_ONCE * LANES) * (_AT_ONCE * LANES)
            for start in loop(0, done, _AT_ONCE * LANES):
                offsets = [start + part * LANES for part in range(_AT_ONCE)]
                results = interleaved([partial(self._at, offset) for offset in offsets])
                yield from zip(offsets, repeat(None), results)
        for offset, count in vector_loop(length, done):
            yield offset, count, self._at(offset, count)


def _apply_formula(
    task: Staged,
    body: Body,
    sources: tuple[Operand, ...],
    target: Operand,
    shape: tuple[Staged, ...],
    piece: tuple[Staged, Staged],  # its rows and columns
    tasks: Staged,
    steady: bool,
    adjacent: bool,
) -> None:
    (*outer, height, length), (rows, columns) = shape, piece
    counts = (*outer, (height + rows - 1) // rows, (length + columns - 1) // columns)
    first, end = share(task, tasks, math.prod(counts))
    position = [Cell(first // math.prod(counts[axis + 1 :]) % count) for axis, count in enumerate(counts)]
    operands = (*sources, target)
    for _ in loop(first, end):
        start = [
            *(cell.value for cell in position[:-2]),
            position[-2].value * rows,
            position[-1].value * columns,
        ]
        places = [Cell(x.data + sum(map(operator.mul, start, x.strides))) for x in operands]
        for _ in loop(0, at_most(height - start[-2], rows)):
            row = Row(body, sources, [x.value for x in places[:-1]], steady)
            for offset, count, result in row.results(at_most(length - start[-1], columns)):
                step = 1 if adjacent else target.strides[-1]
                store(places[-1].value, offset, step, count, as_stored(result, target.dtype))
            for place, operand in zip(places, operands, strict=True):
                place.value += operand.strides[-2]
        _advance(position, counts)


def _apply_once(task: Staged, body: Body, sources: tuple[Operand, ...], target: Operand) -> None:
    """For a single element, as in most steps of a loop. It compiles in a tenth of the time."""
    result = body.compute(sources, [source.data.broadcast() for source in sources])
    target.data.store_first(as_stored(result, target.dtype))


def _advance(position: Sequence[Cell], counts: Sequence[Staged]) -> None:
    position[-1].value += 1
    if len(position) > 1:
        for wraps in either(position[-1].value.equals(counts[-1])):
            if wraps:
                position[-1].value = 0
                _advance(position[:-1], counts[:-1])


def load(row: Staged, offset: Staged, step: Staged, count: Staged) -> Staged:
    if isinstance(step, int):
        return (row + offset).load(count)
    loaded, first = Cell(Lanes.holding(row.vector_type(None))), row + offset * step
    for known in cases(step, (0, 1, 2)):  # the last stands for any other
        if known == 0:
            loaded.value = row.broadcast()
        else:
            loaded.value = first.load(count) if known == 1 else first.gather(step, count)
    return loaded.value


def store(row: Staged, offset: Staged, step: Staged, count: Staged, result: Lanes) -> None:
    for adjacent in [True] if isinstance(step, int) else either(step.equals(1)):
        if adjacent:
            (row + offset).store(result, count)
        else:
            (row + offset * step).scatter(result, step, count)


def evaluate(formula: PrimExpr, values: Sequence[Vector]) -> Staged:
    def leaf(part: PrimExpr) -> Staged:
        return values[int(part.name[1:])] if isinstance(part, Var) else int(float(part))

    def combine(function: str, *operands: Staged) -> Staged:
        return (
            integer_power(*operands)
            if isinstance(operands[-1], int)
            else vector_function(function, type(operands[0]))(*operands)
        )

    return fold(formula, leaf, combine)


def merged_loops(views: Sequence[View], axes: Iterable[int]) -> list[tuple[int, ...]]:
    """A loop for each axis, as its length and every view's stride. Neighbours merge where they can."""
    nest: list[tuple[int, ...]] = []
    for axis in axes:
        length, strides = views[0].shape[axis], [view.strides[axis] for view in views]
        if nest and all(outer == inner * length for outer, inner in zip(nest[-1][1:], strides, strict=True)):
            nest[-1] = (nest[-1][0] * length, *strides)
        elif length != 1:
            nest.append((length, *strides))
    return nest


def _loop_nest(target: View, sources: Sequence[View]) -> list[tuple[int, ...]]:
    nest = merged_loops([*sources, target], target.order)
    lengths = [usual(row[0]) for row in nest]
    if len(nest) > 1 and lengths[-1] < NARROW:  # better to scatter than to waste lanes
        wide = (place for place in reversed(range(len(nest))) if lengths[place] >= LANES)
        nest.append(nest.pop(next(wide, -2 if lengths[-2] > lengths[-1] else -1)))
    return [(1, *[1] * (len(sources) + 1))] * (_RANK - len(nest)) + nest


def _transposing(source: View, target: View, threads: int) -> Launch | None:
    if source.dtype != target.dtype or source.dtype.itemsize != 4 or source.strides == target.strides:
        return None
    return transpose(source.address, target.address, merged_loops([source, target], target.order), threads)


def apply_formula(
    formula: PrimExpr,
    operands: Mapping[str, View],
    target: View,
    threads: int,
    precision: DType | None = FLOAT32,
) -> Iterator[Launch]:
    """Write the formula of the named operands to `target`. Each is converted to or from `precision`."""
    sources = [view.broadcast(target.shape) for view in operands.values()]
    if target.size == 1:
        *inputs, output = (Operand.of(view, ()) for view in (*sources, target))
        yield Launch(
            _apply_once, 1, size(formula), Body.of(formula, list(operands), precision), tuple(inputs), output
        )
        return
    is_apart = all(view.address.owner is not target.address.owner for view in sources)
    for name, source in zip(operands, sources, strict=True) if is_apart else ():
        if launch := _transposing(source, target, threads):  # quicker than gathering each vector's lanes
            yield launch
            if formula != Var(name, FLOAT):
                yield from apply_formula(formula, {**operands, name: target}, target, threads, precision)
            return
    nest = _loop_nest(target, sources)
    if len(nest) > _RANK:
        lengths = [x if type(x) is int and x > 1 else math.inf for x in target.shape]
        axis = lengths.index(min(lengths))
        for index in range(target.shape[axis]):
            slices = {name: view.sliced(axis, index, 1) for name, view in zip(operands, sources, strict=True)}
            yield from apply_formula(formula, slices, target.sliced(axis, index, 1), threads, precision)
        return
    shape, *strides = zip(*nest, strict=True)
    *inputs, output = map(Operand.of, (*sources, target), strides)
    work = target.size * (8 + 2 * size(formula))
    # Where rows are read across memory, a piece is a tile, whose rows share their cache lines.
    height, length = (max(x, 1) for x in usual(shape[-2:]))
    is_crosswise = height > 1 and any(0 < abs(x[-2]) < abs(x[-1]) for x in usual(strides))
    columns = max(_PIECE // height // _TILE, 1) * _TILE if is_crosswise else _PIECE
    rows = -(-_PIECE // min(length, columns))
    tasks = task_count(
        work, threads, math.prod(shape[:-2]) * -(-shape[-2] // rows) * -(-shape[-1] // columns)
    )
    body = Body.of(formula, list(operands), precision)
    yield Launch(
        _apply_formula,
        tasks,
        work,
        body,
        tuple(inputs),
        output,
        shape,
        (rows, columns),
        tasks,
        are_steady(inputs),
        output.strides[-1] == 1,
    )


def _count(task: Staged, target: Staged, first: Staged, count: Staged) -> None:
    for at in loop(0, count):
        building.get().store((first + at).ir, (target + at).ir)


def count_from(first: Any, target: View) -> Launch:
    """Integers in a row, or just one, into a view of int64 without gaps."""
    return Launch(_count, 1, target.size, target.address, first, target.size)


def copy(source: View, target: View, threads: int) -> Iterator[Launch]:
    """Between views of any one dtype."""
    assert source.dtype == target.dtype
    source, target = source.as_words(), target.as_words()
    nest = merged_loops([source.broadcast(target.shape), target], target.order)
    if launch := interleave(source.address, target.address, nest, threads):
        return iter([launch])
    return apply_formula(Var("x", FLOAT), {"x": source}, target, threads, None)
