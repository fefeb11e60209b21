"""Copies between views whose adjacent elements lie along different axes, a square of vectors at a time."""

import math
import operator

from opserve.expr.sizes import usual
from opserve.kernels.cpu.control import either, loop, share, when
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.staging import Lanes, Staged, at_most, transposed, where
from opserve.kernels.cpu.target import LANES

_MOST_INTERLEAVED = 4  # rows
_RANK = 5
_BAND = 4 * LANES  # rows of the target that are written side by side
_WORK_PER_ELEMENT = 12


def _transpose(
    task: Staged,
    source: Staged,
    target: Staged,
    shape: tuple[Staged, ...],
    source_strides: tuple[Staged, ...],
    target_strides: tuple[Staged, ...],
    tasks: Staged,
) -> None:
    *outer, height, length = shape
    counts = (*outer, (height + (_BAND - 1)) // _BAND)
    for piece in loop(*share(task, tasks, math.prod(counts))):
        *start, band = (piece // math.prod(counts[axis + 1 :]) % count for axis, count in enumerate(counts))
        read = source + sum(map(operator.mul, start, source_strides))
        written = target + sum(map(operator.mul, start, target_strides))
        for left in loop(0, length, LANES):
            for top in loop(band * _BAND, at_most(height, (band + 1) * _BAND), LANES):
                _square(
                    (
                        read + (top + left * source_strides[-1]),
                        source_strides[-1],
                        at_most(length - left, LANES),
                    ),
                    (
                        written + (left + top * target_strides[-2]),
                        target_strides[-2],
                        at_most(height - top, LANES),
                    ),
                )


def _square(read: tuple[Staged, ...], written: tuple[Staged, ...]) -> None:
    """Each side has an address, a stride, and how many vectors; which is how many lanes the other's have."""
    (source, source_stride, columns), (target, target_stride, rows) = read, written
    for is_tall in either(rows.equals(LANES)):
        for is_wide in either(columns.equals(LANES)):
            steps = (j if is_wide else where(columns > j, columns.of(j), 0) for j in range(LANES))
            vectors = [(source + step * source_stride).load(None if is_tall else rows) for step in steps]
            for i, vector in enumerate(transposed(vectors)):
                with when(rows > i):
                    (target + i * target_stride).store(vector, None if is_wide else columns)


def transpose(source: Staged, target: Staged, nest: list[tuple[int, ...]], threads: int) -> Launch | None:
    """`nest` has each loop's length and both strides, with the target's adjacent axis last."""
    across = next((row for row in nest[:-1] if row[1] in (1, -1)), None)
    if nest and nest[-1][1] in (0, 1):  # a row is one number repeated, or has no gaps, as a window's
        return None
    if (
        across is None
        or nest[-1][2] != 1
        or len(nest) > _RANK
        or min(usual((across[0], nest[-1][0]))) < LANES // 2
    ):
        return None
    others = [row for row in nest[:-1] if row is not across]
    if across[1] < 0:  # as a flipped filter's taps are; it is walked from its other end
        length, _, stride = across
        source, target, across = source + (1 - length), target + (length - 1) * stride, (length, 1, -stride)
    shape, *strides = zip(*[(1, 0, 0)] * (_RANK - len(nest)), *others, across, nest[-1], strict=True)
    work = math.prod(shape) * _WORK_PER_ELEMENT
    tasks = task_count(work, threads, math.prod(shape[:-2]) * -(-shape[-2] // _BAND))
    return Launch(_transpose, tasks, work, source, target, shape, *strides, tasks)


def _interleave(
    task: Staged, rows: tuple[Staged, ...], target: Staged, length: Staged, tasks: Staged
) -> None:
    for block in loop(*share(task, tasks, (length + (LANES - 1)) // LANES)):
        count = at_most(length - block * LANES, LANES)
        columns = zip(*((row + block * LANES).load(count).lanes() for row in rows), strict=True)
        elements, room = [x for column in columns for x in column], target + block * LANES * len(rows)
        for at in range(0, len(elements), LANES):
            (room + at).store(Lanes.from_lanes(elements[at : at + LANES]), count * len(rows) - at)


def interleave(source: Staged, target: Staged, nest: list[tuple[int, ...]], threads: int) -> Launch | None:
    """The same from a few long rows, which may all be one, into many short ones."""
    if len(nest) != 2:
        return None
    (length, *along), (width, stride, step) = nest
    if type(width) is not int or width > _MOST_INTERLEAVED or (*along, step) != (1, width, 1):
        return None
    tasks = task_count(work := length * width * _WORK_PER_ELEMENT, threads, -(-length // LANES))
    rows = tuple(source + row * stride for row in range(width))
    return Launch(_interleave, tasks, work, rows, target, length, tasks)
