"""Windows that keep channels apart: depthwise convolution and pooling. Vectors run along the channels."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.expr.sizes import usual
from opserve.kernels.cpu.control import loop, share, vector_loop
from opserve.kernels.cpu.conversion import in_precision
from opserve.kernels.cpu.convolution import Taps
from opserve.kernels.cpu.elementary import maximum
from opserve.kernels.cpu.epilogue import Epilogue, Finish, write_row
from opserve.kernels.cpu.launch import Launch, Static, Subroutine, task_count
from opserve.kernels.cpu.outlet import Sums
from opserve.kernels.cpu.staging import (
    POINTER,
    Cell,
    Int,
    LongSum,
    Pointer,
    PointerTable,
    Staged,
    Vector,
    at_least,
    at_most,
    fma,
    where,
)
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import Address, Image, View, aligned_empty, round_up

_MAX_UNROLLED = 7  # a larger width, stride or dilation gets no code of its own
_WORK_PER_TAP = 4
LOWEST = float(np.finfo("float32").min)  # where MXNet starts a maximum, so that none is -inf
_FILLS = {"max": LOWEST, "sum": 0.0, "avg": 0.0, "depthwise": 0.0}


class _Window(NamedTuple):
    kind: str
    down: Taps
    across: Taps  # static where it is unrolled
    padding: Staged  # a pixel of it
    channels: Staged
    weights: Staged  # depthwise: (vectors of channels, 1 + taps, LANES), with the bias first
    counted: tuple[Staged, ...]  # avg: the rows, then the columns, that count towards the divisor
    dtype: str = "f"  # or that of codes, whose padding is their zero point

    def weight(self, tap: Staged, channel: Staged) -> Staged:
        if self.kind != "depthwise":
            return None
        return (self.weights + channel * (1 + self.down.count * self.across.count) + (1 + tap) * LANES).load()

    def initial(self, channel: Staged) -> Staged:
        return self.weight(-1, channel) if self.kind == "depthwise" else Vector.of(_FILLS[self.kind])

    def add(self, total: Cell, value: Staged, weight: Staged) -> None:
        if self.kind == "depthwise":
            total.value = fma(value, weight, total.value)
        else:
            total.value = maximum(total.value, value) if self.kind == "max" else total.value + value


def _slide(
    task: Staged,
    source: Image,
    target: Image,
    window: _Window,
    rows: Staged,
    tasks: Staged,
    finish: Finish | Subroutine | None,
) -> None:
    is_unrolled = isinstance(window.across.count, int)
    reader = _Strip(source, window) if is_unrolled else _Single(source, window)
    if isinstance(finish, Subroutine):
        vectors = (window.channels + (LANES - 1)) // LANES
        waiting = Pointer(POINTER(None)).scratch(vectors * reader.pixels)
    for row in loop(*share(task, tasks, rows)):
        image, y = row // target.height, row % target.height
        for x in loop(0, target.width, reader.pixels):
            reader.move_to(image, y, x)
            for channel, count in vector_loop(window.channels):
                sums = [Cell(window.initial(channel)) for _ in range(reader.pixels)]
                reader.reduce(sums, channel, count)
                if window.kind == "avg":
                    _divide_by_areas(sums, window, y, x)
                if isinstance(finish, Subroutine):
                    for pixel, cell in enumerate(sums):
                        (waiting + (vectors * (pixel * LANES) + channel)).store(cell.value)
                else:
                    write_row(sums, target, finish, (image, y, x), channel, count)
            if isinstance(finish, Subroutine):
                pixels = at_most(target.width - x, reader.pixels)
                finish.call(
                    Sums(waiting, vectors * LANES, row * target.width + x, pixels, 0, window.channels)
                )


class _Single:
    """Reads the window of one output, whatever its size."""

    pixels = 1

    def __init__(self, source: Image, window: _Window) -> None:
        self.source, self.window = source, window
        self.zero_point = in_precision(window.padding.broadcast(), window.dtype, "f")

    def load(self, pixel: Staged, channel: Staged, count: Staged) -> Staged:
        dtype = self.window.dtype
        value = in_precision((pixel.like(self.source.data) + channel).load(count), dtype, "f")
        return value if dtype == "f" else value - self.zero_point

    def move_to(self, image: Staged, y: Staged, x: Staged) -> None:
        down, across = self.window.down, self.window.across
        self.image, self.top, self.left = image, y * down.stride - down.pad, x * across.stride - across.pad

    def locate(self, tap_row: Staged, column: Staged) -> Staged:
        """The channels of a pixel, or the padding that stands for it."""
        y, x = self.top + tap_row * self.window.down.dilation, self.left + column
        is_inside = y.within(self.source.height) & x.within(self.source.width)
        return where(is_inside, self.source.at(self.image, y, x), self.window.padding)

    def reduce(self, sums: list[Cell], channel: Staged, count: Staged) -> None:
        window = self.window
        if window.kind in ("sum", "avg"):
            total = LongSum()
            for _, pixel in self._taps():
                total.add(self.load(pixel, channel, count))
            sums[0].value = total.value
        else:
            for tap, pixel in self._taps():
                window.add(sums[0], self.load(pixel, channel, count), window.weight(tap, channel))

    def _taps(self) -> Iterator[tuple[Staged, Staged]]:
        down, across = self.window.down, self.window.across
        for i in loop(0, down.count):
            for j in loop(0, across.count):
                yield i * across.count + j, self.locate(i, j * across.dilation)


class _Strip(_Single):
    """Reads the small windows of neighbouring outputs, which share their addresses, loads and weights."""

    pixels = 7

    def __init__(self, source: Image, window: _Window) -> None:
        super().__init__(source, window)
        across = window.across
        self.users: dict[int, list[tuple[int, int]]] = defaultdict(list)  # of each column: pixel and tap
        for pixel, tap in itertools.product(range(self.pixels), range(across.count)):
            self.users[pixel * across.stride + tap * across.dilation].append((pixel, tap))
        self.table = PointerTable(window.down.count * len(self.users))

    def move_to(self, image: Staged, y: Staged, x: Staged) -> None:
        super().move_to(image, y, x)
        for i in loop(0, self.window.down.count):
            for slot, column in enumerate(self.users):
                self.table[i * len(self.users) + slot] = self.locate(i, column)

    def reduce(self, sums: list[Cell], channel: Staged, count: Staged) -> None:
        window = self.window
        for i in loop(0, window.down.count):
            weights = [
                window.weight(i * window.across.count + j, channel) for j in range(window.across.count)
            ]
            for slot, users in enumerate(self.users.values()):
                value = self.load(self.table[i * len(self.users) + slot], channel, count)
                for pixel, tap in users:
                    window.add(sums[pixel], value, weights[tap])


def _divide_by_areas(sums: list[Cell], window: _Window, y: Staged, x: Staged) -> None:
    height = _overlap(y, window.down, *window.counted[:2])
    for j, cell in enumerate(sums):
        cell.value /= (height * _overlap(x + j, window.across, *window.counted[2:])).to_vector()


def _overlap(output: Int, taps: Taps, low: Staged, high: Staged) -> Staged:
    start = output * taps.stride - taps.pad
    return at_most(start + taps.count, high) - at_least(start, low)


def _padding(kind: str, source: View) -> Address:
    return Address(np.full(source.shape[1], _FILLS[kind], "float32"))


def _launch(
    source: View, target: View, window: _Window, finish: Finish | Launch | None, threads: int, unroll: bool
) -> Launch:
    across = window.across
    work = target.size * window.down.count * across.count * _WORK_PER_TAP
    if unroll and max(usual((window.down.count, *across[:3]))) <= _MAX_UNROLLED:
        window = window._replace(
            across=Taps(Static(across.count), Static(across.stride), Static(across.dilation), across.pad)
        )
    rows = target.shape[0] * target.shape[2]
    tasks = task_count(work, threads, rows)
    image = target.extent() if isinstance(finish, Launch) else target.image()
    return Launch(_slide, tasks, work, source.image(), image, window, rows, tasks, finish)


def pack_depthwise(weight: Array, scale: Array, bias: Array) -> Address:
    """From weights of shape (channels, 1, height, width)."""
    channels = len(weight)
    rows = np.zeros((round_up(channels, LANES), 1 + weight[0].size), "float32")
    rows[:channels] = np.column_stack([bias, weight.reshape(channels, -1) * scale[:, None]])
    packed = aligned_empty((len(rows) // LANES, rows.shape[1], LANES))
    packed[:] = rows.reshape(len(packed), LANES, -1).swapaxes(1, 2)
    return Address(packed)


def depthwise(
    source: View, weights: Address, target: View, threads: int, window: tuple[Taps, Taps], epilogue: Epilogue
) -> Launch:
    described = _Window("depthwise", *window, _padding("depthwise", source), source.shape[1], weights, ())
    return _launch(source, target, described, epilogue.finish(target), threads, unroll=True)


def over_codes(
    source: View,
    zero_points: Address,
    weights: Address | None,
    target: View,
    threads: int,
    window: tuple[Taps, Taps],
    outlet: Launch,
) -> Launch:
    """Depthwise sums of bytes less their zero point, which floats hold exactly. Without weights, maxima."""
    kind = "depthwise" if weights else "max"
    described = _Window(kind, *window, zero_points, source.shape[1], weights, (), source.dtype.char)
    return _launch(source, target, described, outlet, threads, unroll=True)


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
    described = _Window(kind, *taps, _padding(kind, source), source.shape[1], None, counted)
    return _launch(source, target, described, None, threads, unroll=window is not None)
