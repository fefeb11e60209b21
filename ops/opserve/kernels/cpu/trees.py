"""Walking decision trees. Many walks take their steps in turn, and a step has no branch to mispredict."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opserve.base.arrays import Array, DType
from opserve.kernels.cpu.control import loop, repeat_while, share, vector_loop, when
from opserve.kernels.cpu.conversion import element_type
from opserve.kernels.cpu.launch import Launch, Static
from opserve.kernels.cpu.staging import I64, Cell, Int, Pointer, Staged, at_least, at_most, building
from opserve.kernels.cpu.views import View, aligned_empty
from opserve.primitives.trees import NEUTRAL, Forest

_WALKS = 12  # at once
# A node's words, each as wide as the data's floats. A node is known by its first word's place, and the leaves
# lie before place 0. A leaf's threshold is NaN, so that a walk which has arrived stays by its last word.
_THRESHOLD, _FEATURE, _AT_MOST, _OTHERWISE = range(_WORDS := 4)
_FIRST_COLUMN = _AT_MOST  # of a leaf
MOST_NODES = 2**31 // _WORDS
_BLOCK_BYTES = 1 << 17  # of rows, which stay in cache while one tree after another passes over them
_MOST_UNROLLED = 4  # values in a leaf
_STEP_WORK = 30  # multiply-adds that take as long
_TASKS_PER_THREAD = 4


class Packed(NamedTuple):
    nodes: Array
    values: Array  # of the leaves, in the order in which they lie among the nodes
    roots: Array
    tree_count: int
    steps: int  # the most that a row takes


def pack(forest: Forest, dtype: DType) -> Packed:
    leaf_count, word = len(forest.starts), np.dtype(f"i{dtype.itemsize}")
    nodes = aligned_empty((leaf_count + len(forest.features), _WORDS), word)
    leaves, splits = nodes[:leaf_count][::-1], nodes[leaf_count:]
    leaves[:, _THRESHOLD], leaves[:, _FEATURE] = np.array(np.nan, dtype).view(word), 0
    leaves[:, _FIRST_COLUMN], leaves[:, _OTHERWISE] = forest.starts, ~np.arange(leaf_count) * _WORDS
    splits[:, _THRESHOLD], splits[:, _FEATURE] = forest.thresholds_for(dtype).view(word), forest.features
    splits[:, _AT_MOST:] = forest.children * _WORDS
    # A single row takes `_WALKS` trees at a time, so spare ones follow, which aren't scored.
    roots = np.concatenate([forest.roots, np.full(_WALKS, -1)]) * _WORDS
    values = np.ascontiguousarray(forest.values[::-1], dtype)
    return Packed(nodes, values, roots, len(forest.roots), int(forest.depths.sum()))


class _Trees(NamedTuple):
    nodes: Staged
    values: Staged
    roots: Staged
    tree_count: Staged
    width: Staged  # of a leaf's values
    combine: str
    dtype: str

    def root(self, tree: Int) -> Staged:
        return (self.roots + tree).whole_number(True)

    def word(self, node: Int, place: Staged) -> Staged:
        return (self.nodes + node + place).whole_number(True)

    def step(self, row: Pointer, node: Int) -> Staged:
        builder = building.get()
        threshold = builder.bitcast(
            (self.nodes + node + _THRESHOLD).ir, element_type(self.dtype).as_pointer()
        )
        feature = builder.load((row + self.word(node, _FEATURE)).ir)
        goes_on = builder.fcmp_unordered("<", builder.load(threshold), feature)
        return self.word(node + Int(builder.zext(goes_on, I64)), _AT_MOST)

    def leaves(self, rows: Sequence[Pointer], roots: Sequence[Int]) -> list[Staged]:
        nodes = [*map(Cell, roots)]

        def is_any_walking() -> Staged:
            return Int(functools.reduce(building.get().and_, (node.value.ir for node in nodes))) >= 0

        for _ in repeat_while(is_any_walking):
            for row, node in zip(rows, nodes, strict=True):
                node.value = self.step(row, node.value)
        return [node.value for node in nodes]

    def score(self, leaf: Int, scores: Pointer) -> None:
        combined = {"add": operator.add, "minimum": at_most, "maximum": at_least}[self.combine]
        place = Int(building.get().sdiv(leaf.ir, I64(_WORDS), flags=["exact"]))
        terms, scores = self.values + place * self.width, scores + self.word(leaf, _FIRST_COLUMN)
        if isinstance(self.width, int):
            for at in range(self.width):
                (scores + at).store_first(combined((scores + at).broadcast(), (terms + at).broadcast()))
            return
        for at, count in vector_loop(self.width):
            (scores + at).store(combined((scores + at).load(count), (terms + at).load(count)), count)


def _walk(
    task: Staged,
    trees: _Trees,
    data: Staged,
    stride: Staged,
    target: Staged,
    size: Staged,
    rows: Staged,
    block: Staged,
    tasks: Staged,
) -> None:
    """Several rows go down one tree at once, and each row that is left over goes down several trees."""
    first, end = (_WALKS * x for x in share(task, tasks, (rows + _WALKS - 1) // _WALKS))
    end = at_most(end, rows)
    whole = end // _WALKS * _WALKS
    for at, count in vector_loop((end - first) * size):
        (target + first * size + at).store(target.broadcast().of(NEUTRAL[trees.combine]), count)
    for start in loop(first, whole, block):
        for tree in loop(0, trees.tree_count):
            root = trees.root(tree)
            for row in loop(start, at_most(start + block, whole), _WALKS):
                some = [row + walk for walk in range(_WALKS)]
                leaves = trees.leaves([data + x * stride for x in some], [root] * _WALKS)
                for x, leaf in zip(some, leaves, strict=True):
                    trees.score(leaf, target + x * size)
    for row in loop(whole, end):
        for tree in loop(0, trees.tree_count, _WALKS):
            roots = [trees.root(tree + walk) for walk in range(_WALKS)]
            for walk, leaf in enumerate(trees.leaves([data + row * stride] * _WALKS, roots)):
                with when(tree + walk < trees.tree_count):
                    trees.score(leaf, target + row * size)


def walk(packed: Packed, combine: str, data: View, target: View, threads: int) -> Launch:
    """From rows of adjacent features to rows of scores, which have no gaps."""
    (leaf_count, width), (rows, features), dtype = packed.values.shape, data.shape, data.dtype
    trees = _Trees(
        View.of(packed.nodes).address + leaf_count * _WORDS,
        View.of(packed.values).address + leaf_count * width,
        View.of(packed.roots).address,
        packed.tree_count,
        Static(width) if width <= _MOST_UNROLLED else width,
        combine,
        dtype.char,
    )
    block = max(_BLOCK_BYTES // (dtype.itemsize * (features + target.shape[1]) * _WALKS), 8) * _WALKS
    tasks = _TASKS_PER_THREAD * threads if threads > 1 else 1
    work = rows * _STEP_WORK * packed.steps
    arguments = trees, data.address, data.strides[0], target.address, target.shape[1], rows, block, tasks
    return Launch(_walk, tasks, work, *arguments)
