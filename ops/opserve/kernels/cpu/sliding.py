"""Windows that keep channels apart: depthwise convolution and pooling. Vectors run along the channels."""

from typing import Literal, NamedTuple

import numpy as np

from opserve.arrays import Array
from opserve.kernels.cpu.convolution import Taps
from opserve.kernels.cpu.elementary import maximum
from opserve.kernels.cpu.epilogue import Epilogue, Finish
from opserve.kernels.cpu.launch import Launch, Static, task_count
from opserve.kernels.cpu.staging import (
    Cell,
    Int,
    Staged,
    Vector,
    at_least,
    at_most,
    either,
    fma,
    loop,
    share,
    vector_loop,
    when,
    where,
)
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import Address, Image, View, aligned_empty, round_up

_MAX_UNROLLED = 7  # a larger width, stride or dilation gets no code of its own
_PIXELS = 7  # neighbouring outputs share their loads and weights
_WORK_PER_TAP = 4
_FILLS = {"max": -np.inf, "sum": 0.0, "avg": 0.0, "depthwise": 0.0}
_PADDING = {kind: np.full(LANES, fill, "float32") for kind, fill in _FILLS.items()}


class _Window(NamedTuple):
    kind: str
    down: Taps
    across: Taps  # static where it is unrolled
    padding: Staged
    channels: Staged
    weights: Staged  # depthwise: (taps + 1, channels rounded up to vectors), with the bias last
    counted: tuple[Staged, ...]  # avg: the rows, then the columns, that count towards the divisor


def _slide(
    task: Staged, source: Image, target: Image, window: _Window, finish: Finish, rows: Staged, tasks: Staged
) -> None:
    across = window.across
    pixels = _PIXELS if isinstance(across.count, int) else 1
    for row in loop(*share(task, tasks, rows)):
        image, y = row // target.height, row % target.height
        for x in loop(0, target.width, pixels):
            left = x * across.stride - across.pad
            right = left + ((pixels - 1) * across.stride + (across.count - 1) * across.dilation)
            for interior in either((left >= 0) & (right < source.width) & (x + pixels <= target.width)):
                for channel, count in vector_loop(window.channels):
                    sums = _reduce(source, window, (image, y, left), pixels, interior, channel, count)
                    _write(sums, target, window, finish, (image, y, x), interior, channel, count)


def _reduce(
    source: Image,
    window: _Window,
    start: tuple[Staged, ...],
    pixels: int,
    interior: bool,
    channel: Staged,
    count: Staged,
) -> list[Cell]:
    (image, y, left), down, across = start, window.down, window.across
    weight_stride = (window.channels + (LANES - 1)) // LANES * LANES

    def weight(tap: Staged) -> Staged:
        return (window.weights + (tap * weight_stride + channel)).load()

    def taken(row: Staged, column: Staged) -> Staged:
        place = source.at(image, row, left + column) + channel
        return (
            place if interior else where((left + column).within(source.width), place, window.padding)
        ).load(count)

    is_depthwise = window.kind == "depthwise"
    initial = weight(down.count * across.count) if is_depthwise else Vector.of(_FILLS[window.kind])
    sums = [Cell(initial) for _ in range(pixels)]
    for i in loop(0, down.count):
        row = y * down.stride - down.pad + i * down.dilation
        with when(row.within(source.height)):
            for j in range(across.count) if pixels > 1 else loop(0, across.count):
                factor = weight(i * across.count + j) if is_depthwise else None
                for pixel, cell in enumerate(sums):  # the compiler merges loads of one column
                    value = taken(row, pixel * across.stride + j * across.dilation)
                    if is_depthwise:
                        cell.value = fma(value, factor, cell.value)
                    else:
                        cell.value = (
                            maximum(cell.value, value) if window.kind == "max" else cell.value + value
                        )
    return sums


def _write(
    sums: list[Cell],
    target: Image,
    window: _Window,
    finish: Finish,
    start: tuple[Staged, ...],
    interior: bool,
    channel: Staged,
    count: Staged,
) -> None:
    image, y, x = start
    # Past the right edge, repeat the first column. It is stored last, so that its own sum stays.
    columns = [x + j if interior else where(x + j < target.width, x + j, x) for j in range(len(sums))]
    if window.kind == "avg":
        height = _overlap(y, window.down, *window.counted[:2])
        for column, cell in zip(columns, sums, strict=True):
            cell.value /= (height * _overlap(column, window.across, *window.counted[2:])).to_vector()
    if window.kind == "depthwise":
        finish.apply(
            sums,
            lambda j: (finish.residual.at(image, y, columns[j]) + channel).load(count),
            lambda _: (finish.slope + channel).load(count),
        )
    for column, cell in reversed([*zip(columns, sums, strict=True)]):
        (target.at(image, y, column) + channel).store(cell.value, count)


def _overlap(output: Int, taps: Taps, low: Staged, high: Staged) -> Staged:
    start = output * taps.stride - taps.pad
    return at_most(start + taps.count, high) - at_least(start, low)


def _launch(
    source: View, target: View, window: _Window, epilogue: Epilogue, threads: int, unroll: bool
) -> Launch:
    across = window.across
    work = target.size * window.down.count * across.count * _WORK_PER_TAP
    if unroll and max(across[:3]) <= _MAX_UNROLLED:
        window = window._replace(
            across=Taps(Static(across.count), Static(across.stride), Static(across.dilation), across.pad)
        )
    rows = target.shape[0] * target.shape[2]
    tasks = task_count(work, threads, rows)
    return Launch(
        _slide, tasks, work, source.image(), target.image(), window, epilogue.finish(target), rows, tasks
    )


def pack_depthwise(weight: Array, scale: Array, bias: Array) -> Address:
    """From weights of shape (channels, 1, height, width)."""
    channels = len(weight)
    packed = aligned_empty((weight[0].size + 1, round_up(channels, LANES)))
    packed[:] = 0
    packed[:-1, :channels], packed[-1, :channels] = weight.reshape(channels, -1).T * scale, bias
    return Address(packed)


def depthwise(
    source: View, weights: Address, target: View, threads: int, window: tuple[Taps, Taps], epilogue: Epilogue
) -> Launch:
    described = _Window("depthwise", *window, Address(_PADDING["depthwise"]), source.shape[1], weights, ())
    return _launch(source, target, described, epilogue, threads, unroll=True)


def pool(
    kind: Literal["max", "sum", "avg"],
    source: View,
    target: View,
    threads: int,
    window: tuple[Taps, Taps] | None = None,
    count_padding: bool = False,
) -> Launch:
    """Without a window, over whole images. No window may lie wholly in the padding."""
    taps = window or (Taps(source.shape[2]), Taps(source.shape[3]))
    margins = [axis.pad if count_padding else 0 for axis in taps]
    counted = (-margins[0], source.shape[2] + margins[0], -margins[1], source.shape[3] + margins[1])
    described = _Window(kind, *taps, Address(_PADDING[kind]), source.shape[1], None, counted)
    return _launch(source, target, described, Epilogue(), threads, unroll=window is not None)
