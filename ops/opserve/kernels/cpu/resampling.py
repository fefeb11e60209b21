"""Bilinear resizing, and the gradient of max pooling. Vectors run along the channels."""

from collections.abc import Iterator

import numpy as np

from opserve.base.arrays import Array
from opserve.kernels.cpu.control import loop, share, vector_loop, when
from opserve.kernels.cpu.convolution import Taps
from opserve.kernels.cpu.elementary import maximum
from opserve.kernels.cpu.launch import Launch, task_count
from opserve.kernels.cpu.sliding import LOWEST
from opserve.kernels.cpu.staging import Cell, Staged, Vector, fma, where
from opserve.kernels.cpu.views import Image, View

_WORK_PER_ELEMENT = 12


def _neighbours(table: Staged, index: Staged) -> tuple[Staged, Staged, Staged]:
    entry = table + 3 * index
    return entry.integer(), (entry + 1).integer(), (entry + 2).broadcast()


def _blend(first: Staged, second: Staged, part: Staged) -> Staged:
    return fma(first, 1 - part, second * part)


def _interpolate(
    task: Staged, source: Image, target: Image, tables: Staged, channels: Staged, rows: Staged, tasks: Staged
) -> None:
    for row in loop(*share(task, tasks, rows)):
        image, y = row // target.height, row % target.height
        *lines, down = _neighbours(tables[0], y)
        for x in loop(0, target.width):
            left, right, across = _neighbours(tables[1], x)
            for channel, count in vector_loop(channels):
                pairs = [
                    [(source.at(image, i, j) + channel).load(count) for j in (left, right)] for i in lines
                ]
                upper, lower = (_blend(first, second, across) for first, second in pairs)
                (target.at(image, y, x) + channel).store(_blend(upper, lower, down), count)


def table(before: Array, after: Array, part: Array) -> Array:
    """For each new pixel of an axis: the old pixels before and after it, and the share of the latter."""
    return np.column_stack(
        [before.astype("int32").view("float32"), after.astype("int32").view("float32"), part]
    )


def interpolate(source: View, target: View, threads: int, *axes: View) -> Launch:
    """Each axis has a `table`."""
    tables = tuple(axis.address for axis in axes)
    work, rows = target.size * _WORK_PER_ELEMENT, target.shape[0] * target.shape[2]
    tasks = task_count(work, threads, rows)
    return Launch(
        _interpolate, tasks, work, source.image(), target.image(), tables, target.shape[1], rows, tasks
    )


def _pixels(images: Image) -> Iterator[tuple[Staged, Staged]]:
    return ((y, x) for y in loop(0, images.height) for x in loop(0, images.width))


def _window(images: Image, down: Taps, across: Taps, y: Staged, x: Staged) -> Iterator[tuple[Staged, Staged]]:
    """The pixels that an output reads, in row-major order."""
    top, left = y * down.stride - down.pad, x * across.stride - across.pad
    for row in loop(top, top + down.count):
        for column in loop(left, left + across.count):
            with when(row.within(images.height) & column.within(images.width)):
                yield row, column


def _route(
    image: Staged, grads: Image, source: Image, target: Image, down: Taps, across: Taps, channels: Staged
) -> None:
    for y, x in _pixels(target):
        for channel, count in vector_loop(channels):
            (target.at(image, y, x) + channel).store(Vector.of(0), count)
    for y, x in _pixels(grads):
        for channel, count in vector_loop(channels):
            largest = Cell(Vector.of(LOWEST))
            unclaimed = Cell((grads.at(image, y, x) + channel).load(count))
            for pixel in _window(source, down, across, y, x):
                largest.value = maximum(largest.value, (source.at(image, *pixel) + channel).load(count))
            for pixel in _window(source, down, across, y, x):
                claims = (source.at(image, *pixel) + channel).load(count).equals(largest.value)
                place = target.at(image, *pixel) + channel
                place.store(place.load(count) + where(claims, unclaimed.value, 0), count)
                unclaimed.value = where(claims, 0, unclaimed.value)


def route_to_maxima(grads: View, source: View, target: View, window: tuple[Taps, Taps]) -> Launch:
    """Give each window's gradient to its first maximum. Windows overlap, so a task is a whole image."""
    work = grads.size * window[0].count * window[1].count * _WORK_PER_ELEMENT
    images = grads.image(), source.image(), target.image()
    return Launch(_route, source.shape[0], work, *images, *window, source.shape[1])
