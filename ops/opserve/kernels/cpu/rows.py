"""Operators that reduce each row of a matrix and then rescale it: softmax and layer normalization."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from opserve.kernels.cpu.control import loop, share, vector_loop
from opserve.kernels.cpu.elementary import exact_weight_of, weight_of
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import (
    Cell,
    LongSum,
    Staged,
    Vector,
    at_least,
    first_lanes,
    fma,
    intrinsic,
    where,
)
from opserve.kernels.cpu.views import View

_WORK_PER_ELEMENT = 40


class _Rows(NamedTuple):
    source: Staged
    source_stride: Staged
    target: Staged
    target_stride: Staged
    count: Staged
    length: Staged
    tasks: Staged

    def largest(self, row: Staged) -> Staged:
        largest = Cell(Vector.of(-math.inf))
        for offset, count in vector_loop(self.length):
            largest.value = at_least(largest.value, (row + offset).load(count, fill=-math.inf))
        return largest.value.across(at_least)

    def sum(self, term: Callable[[Staged, Staged], Staged]) -> Staged:
        """`term(offset, count)` over a row."""
        total = LongSum()
        for offset, count in vector_loop(self.length):
            value = term(offset, count)
            total.add(value if count is None else where(first_lanes(count), value, 0))
        return total.value.across(operator.add)


def _each_row(task: Staged, body: Callable[..., None], rows: _Rows, *arguments: Staged) -> None:
    for row in loop(*share(task, rows.tasks, rows.count)):
        body(rows, rows.source + row * rows.source_stride, rows.target + row * rows.target_stride, *arguments)


def _softmax_row(rows: _Rows, source: Staged, target: Staged, exp: Callable[..., Staged]) -> None:
    largest = rows.largest(source)

    def weight(offset: Staged, count: Staged) -> Staged:
        value = exp((source + offset).load(count) - largest)
        (target + offset).store(value, count)
        return value

    scale = 1 / rows.sum(weight)
    for offset, count in vector_loop(rows.length):
        (target + offset).store((target + offset).load(count) * scale, count)


def _layer_norm_row(
    rows: _Rows, source: Staged, target: Staged, gamma: Staged, beta: Staged, eps: Staged
) -> None:
    length = rows.length.to_vector()
    mean = rows.sum(lambda offset, count: (source + offset).load(count)) / length

    def squared(offset: Staged, count: Staged) -> Staged:
        centered = (source + offset).load(count) - mean
        return centered * centered

    scale = 1 / intrinsic("sqrt", rows.sum(squared) / length + eps)
    for offset, count in vector_loop(rows.length):
        value, gain, shift = ((row + offset).load(count) for row in (source, gamma, beta))
        (target + offset).store(fma((value - mean) * scale, gain, shift), count)


def _softmax(task: Staged, rows: _Rows) -> None:
    _each_row(task, partial(_softmax_row, exp=weight_of), rows)


def _exact_softmax(task: Staged, rows: _Rows) -> None:
    _each_row(task, partial(_softmax_row, exp=exact_weight_of), rows)


def _layer_norm(task: Staged, rows: _Rows, *arguments: Staged) -> None:
    _each_row(task, _layer_norm_row, rows, *arguments)


def _launch(
    kernel: Callable[..., None], source: View, target: View, threads: int, *arguments: Staged
) -> Launch:
    assert source.has_adjacent(1) and target.has_adjacent(1)
    work = source.size * _WORK_PER_ELEMENT
    tasks = task_count(work, threads, source.shape[0])
    count, length = source.shape
    rows = _Rows(source.address, source.strides[0], target.address, target.strides[0], count, length, tasks)
    return Launch(kernel, tasks, work, rows, *arguments)


def softmax(source: View, target: View, threads: int) -> Launch:
    return _launch(_softmax, source, target, threads)


def exact_softmax(source: View, target: View, threads: int) -> Launch:
    """It keeps the smallest shares, whose logarithm may be taken."""
    return _launch(_exact_softmax, source, target, threads)


def layer_norm(source: View, target: View, threads: int, gamma: View, beta: View, eps: float) -> Launch:
    return _launch(_layer_norm, source, target, threads, gamma.address, beta.address, float(eps))
