"""Attention in one kernel: scores, any formula of them, softmax, and the product with the values.

A task takes one panel of queries, and keeps them in the lanes of its vectors. So keys and values are read
where they lie, softmax runs down columns with no shuffles, and the scores never leave the cache.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from opserve.base.arrays import FLOAT32
from opserve.expr.nodes import PrimExpr
from opserve.kernels.cpu.control import cases, interleaved, loop, share, vector_loop
from opserve.kernels.cpu.elementary import weight_of
from opserve.kernels.cpu.elementwise import Body, Operand, load
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Cell, Staged, Vector, at_least, at_most, fma, transposed, where
from opserve.kernels.cpu.target import LANES, TARGET
from opserve.kernels.cpu.views import View

PANEL = TARGET.panel
MOST_KEYS = MOST_FEATURES = 4096  # a task keeps a panel for each on its stack, and sums them in float32
_ROWS = TARGET.rows
_WORK_PER_SCORE = 24


class Adjustment(NamedTuple):
    """A formula of the scores or the weights, which it calls `own`, and of tensors that broadcast to them."""

    formula: PrimExpr
    own: str
    others: Mapping[str, View]


class _Head(NamedTuple):
    """Which matrices of the stacks a task works on, and which of their queries."""

    batch: Staged
    head: Staged
    first: Staged
    count: Staged
    vectors: int

    def matrix(self, tensor: Operand) -> Staged:
        return tensor.data + (self.batch * tensor.strides[0] + self.head * tensor.strides[1])

    def parts(self) -> Iterator[tuple[int, Staged]]:
        """Each vector's first lane in the panel, and how many queries it has."""
        for start in range(0, self.vectors * LANES, LANES):
            yield start, at_most(self.count - start, LANES)


class _Formula(NamedTuple):
    body: Body
    others: tuple[Operand, ...]

    def at(self, head: _Head, key: Staged, start: int, count: Staged, own: Staged) -> Staged:
        loaded = [
            load(head.matrix(x) + key * x.strides[3], head.first + start, x.strides[2], count)
            for x in self.others
        ]
        return self.body.compute([Operand(None, (), "f"), *self.others], [own, *loaded])


def _attend(
    task: Staged,
    tensors: tuple[Operand, Operand, Operand, Operand],
    sizes: tuple[Staged, ...],
    before: _Formula,
    after: _Formula,
    tasks: Staged,
) -> None:
    (queries, keys, values, target), (batch, heads, query_count, key_count, depth, width) = tensors, sizes
    panels = (query_count + (PANEL - 1)) // PANEL
    # Transposing goes by whole squares, so there are spare rows.
    features = queries.data.scratch((at_least(depth, width) + LANES) * TARGET.vectors)
    scores = queries.data.scratch(key_count * TARGET.vectors)
    for index in loop(*share(task, tasks, batch * heads * panels)):
        matrix, first = index // panels, index % panels * PANEL
        count = at_most(query_count - first, PANEL)
        place = _Head(matrix // heads, matrix % heads, first, count, 0)
        _read_queries(place, queries, depth, features)
        for vectors in cases((count + (LANES - 1)) // LANES, range(1, TARGET.vectors + 1)):
            head = place._replace(vectors=vectors)
            _multiply(head.matrix(keys), keys.strides[2:], key_count, depth, features, scores, vectors)
            _softmax(head, scores, key_count, before, after)
            _multiply(head.matrix(values), values.strides[:1:-1], width, key_count, scores, features, vectors)
        _write_results(place, features, width, target)


def _squares(head: _Head, tensor: Operand, length: Staged) -> Iterator[tuple[list[Staged], Staged, Staged]]:
    """The queries' rows in squares: each one's rows, place in a panel, and count of columns.

    Past the last query, the first row is repeated.
    """
    for start in loop(0, head.count, LANES):
        queries = (where(start + lane < head.count, start + lane, start) for lane in range(LANES))
        rows = [head.matrix(tensor) + (head.first + query) * tensor.strides[2] for query in queries]
        for offset, count in vector_loop(length):
            yield [row + offset for row in rows], offset * PANEL + start, count


def _read_queries(head: _Head, queries: Operand, depth: Staged, panel: Staged) -> None:
    for rows, place, count in _squares(head, queries, depth):
        for feature, vector in enumerate(transposed([row.load(count) for row in rows])):
            (panel + (place + feature * PANEL)).store(vector)


def _write_results(head: _Head, panel: Staged, width: Staged, target: Operand) -> None:
    for rows, place, count in _squares(head, target, width):
        vectors = transposed([(panel + (place + feature * PANEL)).load() for feature in range(LANES)])
        for row, vector in reversed([*zip(rows, vectors, strict=True)]):  # the repeated row's own goes last
            row.store(vector, count)


def _multiply(
    left: Staged,
    strides: Sequence[Staged],
    height: Staged,
    depth: Staged,
    right: Staged,
    result: Staged,
    vectors: int,
) -> None:
    """A matrix with any strides, times a panel, into a panel. Tiles are of nearly equal height."""
    tiles, columns = (height + (_ROWS - 1)) // _ROWS, range(0, vectors * LANES, LANES)
    for tile in loop(0, tiles):
        top, bottom = share(tile, tiles, height)
        for rows in cases(bottom - top, range(1, _ROWS + 1)):
            starts = [left + (top + row) * strides[0] for row in range(rows)]
            sums = [[Cell(Vector.of(0)) for _ in columns] for _ in starts]
            for term in loop(0, depth):
                terms = [(right + (term * PANEL + column)).load() for column in columns]
                for start, cells in zip(starts, sums, strict=True):
                    factor = (start + term * strides[1]).broadcast()
                    for cell, vector in zip(cells, terms, strict=True):
                        cell.value = fma(factor, vector, cell.value)
            for row, cells in enumerate(sums):
                for column, cell in zip(columns, cells, strict=True):
                    (result + ((top + row) * PANEL + column)).store(cell.value)


def _softmax(head: _Head, scores: Staged, count: Staged, before: _Formula, after: _Formula) -> None:
    parts = list(head.parts())
    largest, totals = ([Cell(Vector.of(first)) for _ in parts] for first in (-math.inf, 0))

    def each_key(change: Callable[[Staged, int, Staged], Staged]) -> Iterator[tuple[int, Staged]]:
        """Replace every score, and give each vector of them."""
        for key in loop(0, count):
            places = [scores + (key * PANEL + start) for start, _ in parts]
            changed = interleaved([partial(change, key, part, x.load()) for part, x in enumerate(places)])
            for part, (place, vector) in enumerate(zip(places, changed, strict=True)):
                place.store(vector)
                yield part, vector

    for part, score in each_key(lambda key, part, x: before.at(head, key, *parts[part], x)):
        largest[part].value = at_least(largest[part].value, score)
    for part, weight in each_key(lambda key, part, x: weight_of(x - largest[part].value)):
        totals[part].value += weight
    scales = [1 / total.value for total in totals]
    for _ in each_key(lambda key, part, x: after.at(head, key, *parts[part], x * scales[part])):
        pass


def attend(
    queries: View, keys: View, values: View, target: View, before: Adjustment, after: Adjustment, threads: int
) -> Launch:
    """Views are (batch, heads, time, features). The queries' and the target's features are adjacent."""
    assert queries.has_adjacent(3) and target.has_adjacent(3)
    shape, depth, width = (*queries.shape[:3], keys.shape[2]), keys.shape[3], values.shape[3]

    def staged(formula: PrimExpr, own: str, others: Mapping[str, View]) -> _Formula:
        operands = tuple(Operand.of(view, view.broadcast(shape).strides) for view in others.values())
        return _Formula(Body.of(formula, [own, *others], FLOAT32), operands)

    tensors = tuple(Operand.of(view, view.strides) for view in (queries, keys, values, target))
    work = math.prod(shape) * (depth + width + _WORK_PER_SCORE)
    tasks = task_count(work, threads, shape[0] * shape[1] * -(-shape[2] // PANEL))
    return Launch(
        _attend, tasks, work, tensors, (*shape, depth, width), staged(*before), staged(*after), tasks
    )
