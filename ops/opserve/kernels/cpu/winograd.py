"""3×3 convolution with fewer multiplications: Winograd's F(m×m, 3×3), for m of 2 and 4.

Each (m + 2)² patch of the input is transformed; each of its points then meets its own matrix of weights,
which is a grouped 1×1 convolution; and a second transform gives m² outputs. The rare patch that this would
spoil, as one with a no-data value, is then done again directly: see `outliers.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from opserve.base.arrays import Array
from opserve.expr.sizes import larger, shortened, smaller, usual
from opserve.kernels.cpu.control import either, loop, share, vector_loop, when
from opserve.kernels.cpu.convolution import PANEL, ROWS, Filters, Taps, convolve
from opserve.kernels.cpu.epilogue import Epilogue, Finish, write_row
from opserve.kernels.cpu.launch import Launch, Static, task_count
from opserve.kernels.cpu.outliers import DirectPatch, Energies, PlainFilters, Source
from opserve.kernels.cpu.staging import Cell, Staged, Vector, at_most, fma, where
from opserve.kernels.cpu.target import LANES
from opserve.kernels.cpu.views import ALIGNMENT, Address, Image, View, aligned_empty, round_up

# Interpolation points, besides infinity. ±5/8 and ±3/2 round several times less than ±1 and ±2.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
_FEWEST_CHANNELS = 16
_BAND_FLOATS = 96 * 1024  # transformed patches and their products, when they can stay in the second cache
# What moving a float costs, in multiply-adds: through a transform, and as a weight from main memory.
_TRANSFORM_COST, _WEIGHT_COST = 16, 14


@cache
def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """The transforms of the input, of the weights and of the products, by Toom and Cook's construction."""
    points = _POINTS[tile]
    others = [polyfromroots([q for q in points if q != p]) for p in points]
    inputs = np.array([*(np.append(row, 0) for row in others), polyfromroots(points)])
    weights = [p ** np.arange(3) / polyval(p, row) for p, row in zip(points, others, strict=True)]
    outputs = np.array([*(p ** np.arange(tile) for p in points), np.eye(tile)[-1]]).T
    return inputs, np.array([*weights, [0, 0, 1]]), outputs


def weight_transform(tile: int) -> Array:
    """From a filter's nine taps to its points."""
    return np.kron(*[_matrices(tile)[1]] * 2).astype("float32")


def _combination(coefficients: Sequence[float], vectors: Sequence[Staged]) -> Staged:
    terms = sorted(((c, v) for c, v in zip(coefficients, vectors, strict=True) if c), key=lambda t: t[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for coefficient, vector in terms[1:]:
        total = fma(vector, coefficient, total)
    return total


def _spread(tile: int, row: Sequence[Staged]) -> list[Staged]:
    """The input transform of one row. The rows for p and -p differ in sign only, and share their sums."""
    matrix = _matrices(tile)[0]
    paired = []
    for positive in matrix[1:-1:2]:
        odd = _combination(positive[1::2] / positive[-3], row[1::2])
        even = _combination(positive[::2], row[::2])
        paired += [fma(odd, positive[-3], even), fma(odd, -positive[-3], even)]
    return [_combination(matrix[0], row), *paired, _combination(matrix[-1], row)]


def _collect(tile: int, row: Sequence[Staged]) -> list[Staged]:
    """The output transform of one row. Even powers see the sum for ±p, and odd the difference."""
    pairs = list(zip(row[1:-1:2], row[2:-1:2], strict=True))
    folded = ([row[0], *(a + b for a, b in pairs), row[-1]], [row[0], *(a - b for a, b in pairs), row[-1]])
    matrix = _matrices(tile)[2]
    return [_combination([line[0], *line[1::2]], folded[power % 2]) for power, line in enumerate(matrix)]


class _Patches(NamedTuple):
    """A run of an image batch's patches, in their transformed form."""

    data: Staged
    verdicts: Staged  # a vector for each patch, of zeros if it is uneven
    patch_stride: Staged
    point_stride: Staged
    channels: Staged
    first: Staged
    count: Staged
    down: Staged  # patches per image
    across: Staged
    tasks: Staged

    def each(self, task: Staged, tile: int) -> Iterator[tuple[Staged, ...]]:
        """A task's patches: each one's data, verdict, image, and first output's row and column."""
        for index in loop(*share(task, self.tasks, self.count)):
            row, column = (self.first + index) // self.across, (self.first + index) % self.across
            yield (
                self.data + index * self.patch_stride,
                self.verdicts + index * LANES,
                row // self.down,
                row % self.down * tile,
                column * tile,
            )


def _transform_input(task: Staged, tile: int, source: Source, plain: PlainFilters, patches: _Patches) -> None:
    span, images = range(tile + 2), source.images
    for data, verdict, image, y, x in patches.each(task, tile):
        top, left = y - source.pad[0], x - source.pad[1]
        inside = (
            (top >= 0) & (left >= 0) & (top + len(span) <= images.height) & (left + len(span) <= images.width)
        )
        energies = Energies(tile, plain)
        for interior in either(inside):
            for channel, count in vector_loop(patches.channels):
                rows, importance = [], (plain.importance + channel).load(count)
                for i in span:
                    places = [
                        images.at(image, top + i, left + j) if interior else source.pixel(image, y + i, x + j)
                        for j in span
                    ]
                    pixels = [(place + channel).load(count) for place in places]
                    energies.add_row(i, pixels, importance)
                    rows.append(_spread(tile, pixels))
                for j, column in enumerate(zip(*rows, strict=True)):
                    for i, point in enumerate(_spread(tile, column)):
                        (data + ((i * len(span) + j) * patches.point_stride + channel)).store(point)
        verdict.store(where(energies.is_even(source, image, y, x), Vector.of(1), 0))


def _transform_output(
    task: Staged, tile: int, patches: _Patches, bias: Staged, target: Image, finish: Finish
) -> None:
    span = range(tile + 2)
    for data, _, image, y, x in patches.each(task, tile):
        for channel, count in vector_loop(patches.channels):
            points = [
                [data + ((i * len(span) + j) * patches.point_stride + channel) for i in span] for j in span
            ]
            columns = [_collect(tile, [point.load(count) for point in column]) for column in points]
            offset = (bias + channel).load(count)
            for i, row in enumerate(zip(*columns, strict=True)):
                with when(y + i < target.height):
                    sums = [Cell(value + offset) for value in _collect(tile, row)]
                    write_row(sums, target, finish, (image, y + i, x), channel, count)


def _redo_uneven(
    task: Staged,
    tile: int,
    patches: _Patches,
    bias: Staged,
    target: Image,
    finish: Finish,
    source: Source,
    plain: PlainFilters,
) -> None:
    direct = DirectPatch(tile, source, plain)
    for _, verdict, image, y, x in patches.each(task, tile):
        with when(verdict.integer().equals(0)):
            direct.move_to(image, y, x)
            for channel in loop(0, patches.channels, LANES):
                count = at_most(patches.channels - channel, LANES)
                offset = (bias + channel).load(count)
                for pair in loop(0, at_most(target.height - y, tile), 2):
                    for i, row in enumerate(direct.sums(pair, channel, count)):
                        with when(y + pair + i < target.height):
                            sums = [Cell(value + offset) for value in row]
                            write_row(sums, target, finish, (image, y + pair + i, x), channel, count)


def _write_outputs(
    task: Staged,
    tile: int,
    patches: _Patches,
    bias: Staged,
    target: Image,
    finish: Finish,
    source: Source,
    plain: PlainFilters,
) -> None:
    """Both in one launch, so that even data pays for no further meeting of the threads."""
    _transform_output(task, tile, patches, bias, target, finish)
    _redo_uneven(task, tile, patches, bias, target, finish, source, plain)


@dataclass(frozen=True)
class WinogradFilters:
    tile: int
    points: Filters
    bias: Address
    plain: PlainFilters

    @classmethod
    def pack(cls, tile: int, weight: Array, scale: Array, bias: Array) -> "WinogradFilters":
        """From weights of shape (filters, channels, 3, 3)."""
        filters, channels = weight.shape[:2]
        transform = weight_transform(tile)
        packed = aligned_empty((len(transform), -(-filters // PANEL), channels, PANEL))
        panel_weights = np.zeros((9, channels, PANEL), "float32")
        for panel, start in enumerate(range(0, filters, PANEL)):
            part = weight[start : start + PANEL] * scale[start : start + PANEL, None, None, None]
            panel_weights[:, :, : len(part)] = part.reshape(len(part), channels, 9).T
            packed[:, panel] = (transform @ panel_weights.reshape(9, -1)).reshape(-1, channels, PANEL)
        points = Filters.around(Address(packed), len(transform), channels, filters)
        return cls(tile, points, Address(bias.astype("float32")), PlainFilters.of(weight, scale))


def best_tile(channels: int, target_shape: Sequence[int], packs_each_run: bool = False) -> int | None:
    """The tile that should be quickest, or None where the direct method should be."""
    batch, filters, height, width = usual(target_shape)
    weight_cost = _WEIGHT_COST * (8 if packs_each_run else 1)

    def cost(tile: int | None) -> float:
        if tile is None:
            return float(9 * channels * filters * max(batch * height * width, _WEIGHT_COST))
        patches = batch * -(-height // tile) * -(-width // tile)
        products = channels * filters * (max(patches, ROWS) + weight_cost)
        return float((tile + 2) ** 2 * (products + patches * (channels + filters) * _TRANSFORM_COST)) * 1.05

    return min((None, *_POINTS), key=cost)


def suits(window: tuple[Taps, Taps], channels: int, filters: int) -> bool:
    return window[0][:3] == window[1][:3] == (3, 1, 1) and min(channels, filters) >= _FEWEST_CHANNELS


@cache
def compile_all(padded: bool) -> None:
    """The best method depends on the image's size, and a new size should never wait for the compiler."""
    weight, ones = np.zeros((1, 1, 3, 3), "float32"), np.ones(1, "float32")
    source, target = View.empty((1, 1, 3, 3)), View.empty((1, 1, 1, 1))
    for tile in _POINTS:
        filters = WinogradFilters.pack(tile, weight, ones, ones)
        list(convolve_3x3(source, filters, target, 1, (0, 0), Epilogue()))
    convolve(source, filters.points, target, 1, (Taps(3), Taps(3)), padded=padded)


def convolve_3x3(
    source: View,
    filters: WinogradFilters,
    target: View,
    threads: int,
    pad: tuple[int, int],
    epilogue: Epilogue,
) -> Iterator[Launch]:
    tile, points = filters.tile, filters.points
    down, across = (-(-size // tile) for size in target.shape[2:])
    total = target.shape[0] * down * across
    widths = [round_up(count, ALIGNMENT) for count in (points.channels, points.filters)]
    # A band is long enough that reading all the weights again for the next one is a small part of its cost.
    band = max(_BAND_FLOATS * threads // (points.groups * sum(widths)), 10 * ROWS)
    bands = max(-(-usual(total) // band), 1)
    band = shortened(smaller(round_up(-(-total // bands), ROWS), total))
    # Points lie an odd number of cache lines apart, lest they all compete for one set of the cache.
    strides = [(band * width // ALIGNMENT // 2 * 2 + 1) * ALIGNMENT for width in widths]
    buffers = [View.empty([points.groups * stride]).address for stride in strides]
    verdicts = View.empty([band * LANES]).address
    padded = Source(source.image(), pad, points.zeros, (target.shape[2], target.shape[3]))
    for first in (number * band for number in range(bands)):
        count = shortened(larger(smaller(band, total - first), 0))
        stages: list[Any] = []
        for buffer, width, stride, used in zip(
            buffers, widths, strides, (points.channels, points.filters), strict=True
        ):
            work = count * points.groups * used * _TRANSFORM_COST
            tasks = task_count(work, threads, count)
            patches = _Patches(buffer, verdicts, width, stride, used, first, count, down, across, tasks)
            stages.append((tasks, work, patches, View(buffer, (1, used, 1, count), (0, 1, 0, width))))
        (*spread, patches, transformed), (*collect, products, multiplied) = stages
        yield Launch(_transform_input, *spread, Static(tile), padded, filters.plain, patches)
        yield convolve(transformed, points, multiplied, threads, group_strides=(strides[0], strides[1]))
        output = filters.bias, target.image(), epilogue.finish(target)
        yield Launch(_write_outputs, *collect, Static(tile), products, *output, padded, filters.plain)
