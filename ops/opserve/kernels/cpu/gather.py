"""Rows taken or put by indices. Whatever an index holds, the address lies within the table."""

from collections.abc import Sequence
from typing import NamedTuple

from opserve.kernels.cpu.control import either, loop, share, vector_loop
from opserve.kernels.cpu.elementwise import load
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Integers, Staged, Vector, where
from opserve.kernels.cpu.views import View


class _Index(NamedTuple):
    data: Staged
    signed: bool
    size: Staged  # of its axis of the source
    stride: Staged

    def offset(self, place: Staged) -> Staged:
        index = (self.data + place).whole_number(self.signed)
        index = where(index < 0, index + self.size, index)
        return where(index.within(self.size), index, 0) * self.stride


def _gather(
    task: Staged,
    source: Staged,
    strides: tuple[Staged, Staged],
    indices: tuple[_Index, ...],
    target: Staged,
    shape: tuple[Staged, Staged, Staged],
    tasks: Staged,
) -> None:
    outer, count, length = shape
    first, end = share(task, tasks, count)
    for is_single in either(length.equals(1)):
        for block in loop(0, outer):
            for place in loop(first, end):
                row = source + (block * strides[0] + sum(index.offset(place) for index in indices))
                output = target + (block * count + place) * length
                if is_single:
                    output.store_first(row.broadcast())
                    continue
                for offset, lanes in vector_loop(length):
                    (output + offset).store(load(row, offset, strides[1], lanes), lanes)


def _scatter(
    task: Staged,
    table: Staged,
    stride: Staged,
    indices: tuple[_Index, ...],
    updates: Staged,
    shape: tuple[Staged, Staged, Staged],
    adds: bool,
    is_one_number: bool,
) -> None:
    """One thread does it all, in order, since two indices may be the same."""
    outer, count, length = shape

    def combined(old: Staged, new: Staged) -> Staged:
        if not adds:
            return new
        return old + new.to(type(old)) if isinstance(old, Vector) else Integers(old.ir) + Integers(new.ir)

    for is_single in either(length.equals(1)):
        for block in loop(0, outer):
            for place in loop(0, count):
                row = table + (block * stride + sum(index.offset(place) for index in indices))
                update = updates if is_one_number else updates + (block * count + place) * length
                if is_single:
                    row.store_first(combined(row.broadcast(), update.broadcast()))
                    continue
                for at, lanes in vector_loop(length):
                    (row + at).store(combined((row + at).load(lanes), (update + at).load(lanes)), lanes)


def _places(table: View, indices: Sequence[View]) -> tuple[_Index, ...]:
    axes = zip(indices, table.shape[1:], table.strides[1:], strict=False)
    return tuple(_Index(index.address, index.dtype.kind == "i", size, stride) for index, size, stride in axes)


def scatter(table: View, indices: Sequence[View], updates: View, adds: bool, is_one_number: bool) -> Launch:
    """The reverse of `gather`, in place. The table's last axis has no gaps."""
    arguments = table.address, table.strides[0], _places(table, indices), updates.address, updates.shape, adds
    return Launch(_scatter, 1, 8 * updates.size, *arguments, is_one_number)


def gather(source: View, indices: Sequence[View], target: View, threads: int) -> Launch:
    """From (outer, an axis per index, length) to (outer, count, length). The others have no gaps."""
    places, work = _places(source, indices), 8 * target.size
    tasks = task_count(work, threads, target.shape[1])
    strides = source.strides[0], source.strides[-1]
    return Launch(_gather, tasks, work, source.address, strides, places, target.address, target.shape, tasks)
