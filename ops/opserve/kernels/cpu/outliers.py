"""The patches that Winograd's method would spoil: finding them, and convolving them directly.

The method mixes all the pixels of a patch, so each output takes on the rounding error of the largest, and any
NaN, even from outside its own window. A no-data value of -1e9 would put its neighbours off by hundreds.

A patch is *even* if it is finite and none of its windows has far less energy than the whole. Energy is a sum
of squares, in which each channel counts for as much as its weights do.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.kernels.cpu.control import loop, vector_loop, when
from opserve.kernels.cpu.staging import Cell, Int, PointerTable, Staged, Vector, at_most, fma, where
from opserve.kernels.cpu.views import Address, Image

# A patch's energy over a window's is about 4 in ordinary data. At this limit, an output's error is still
# under 1e-4 of its usual size.
_MOST_UNEVEN = 1024
LEAST_IMPORTANCE = 1e-12  # keeps energies clear of denormal numbers, which are slow


class PlainFilters(NamedTuple):
    """A layer's weights as the graph holds them, so that the rare direct path costs no second copy."""

    weights: Staged  # (filters, channels, 3, 3)
    scale: Staged  # of each filter
    importance: Staged  # of each channel, at most 1
    channels: Staged

    @classmethod
    def of(cls, weight: Array, scale: Array) -> "PlainFilters":
        weight, scale = (np.require(x, "float32", ["C", "ALIGNED"]) for x in (weight, scale))
        with np.errstate(all="ignore"):  # weights that aren't finite make every patch uneven
            squares = np.square(scale) @ np.einsum("fcij,fcij->fc", weight, weight)
            importance = np.maximum(squares / (squares.max() or 1), LEAST_IMPORTANCE)
        return cls(Address(weight), Address(scale), Address(importance), weight.shape[1])


class Source(NamedTuple):
    """A layer's input, with its padding."""

    images: Image
    pad: tuple[Staged, Staged]
    zeros: Staged  # a pixel of them
    output_size: tuple[Staged, Staged]

    def pixel(self, image: Staged, y: Staged, x: Staged) -> Staged:
        """The channels at a place in the padded image."""
        row, column = y - self.pad[0], x - self.pad[1]
        is_inside = row.within(self.images.height) & column.within(self.images.width)
        return where(is_inside, self.images.at(image, row, column), self.zeros)


class Energies:
    """Those of one patch, gathered while the input transform has its pixels in registers."""

    def __init__(self, tile: int, filters: PlainFilters) -> None:
        self._tile, self._filters = tile, filters
        self._whole = Cell(Vector.of(0))
        # Every window holds one of these pixels, so they nearly always show that a patch is even.
        middle = range(2, 2 + tile // 2)
        self._anchors = {place: Cell(Vector.of(0)) for place in itertools.product(middle, middle)}

    def add_row(self, row: int, pixels: Sequence[Staged], importance: Staged) -> None:
        """Take in one vector of channels of each pixel in a row."""
        squares = pixels[0] * pixels[0]
        for pixel in pixels[1:]:
            squares = fma(pixel, pixel, squares)
        self._whole.value = fma(squares, importance, self._whole.value)
        for (i, j), energy in self._anchors.items():
            if i == row:
                energy.value = fma(pixels[j] * importance, pixels[j], energy.value)

    def is_even(self, source: Source, image: Staged, y: Staged, x: Staged) -> Staged:
        """For the patch whose first output is at y and x; the same in every lane."""
        needed = self._whole.value.across(operator.add) * (1 / _MOST_UNEVEN)
        least = Cell(Vector.of(np.inf))
        for energy in self._anchors.values():
            least.value = at_most(least.value, energy.value.across(operator.add))
        with when((least.value < needed).in_first_lane()):
            least.value = np.inf
            for top in loop(y, at_most(y + self._tile, source.output_size[0])):
                for left in loop(x, at_most(x + self._tile, source.output_size[1])):
                    least.value = at_most(least.value, self._of_window(source, image, top, left))
        return (needed <= least.value) & (needed < np.inf)

    def _of_window(self, source: Source, image: Staged, top: Staged, left: Staged) -> Staged:
        energy = Cell(Vector.of(0))
        for y in loop(top, top + 3):
            for x in loop(left, left + 3):
                pixel = source.pixel(image, y, x)
                for channel, count in vector_loop(self._filters.channels):
                    value, importance = ((p + channel).load(count) for p in (pixel, self._filters.importance))
                    energy.value = fma(value * importance, value, energy.value)
        return energy.value.across(operator.add)


class DirectPatch:
    """Convolves patches window by window. Make it outside any loop, since it takes room on the stack."""

    def __init__(self, tile: int, source: Source, filters: PlainFilters) -> None:
        self._tile, self._span, self._source, self._filters = tile, tile + 2, source, filters
        self._pixels = PointerTable(Int.of(self._span**2))

    def move_to(self, image: Staged, y: Staged, x: Staged) -> None:
        for index in loop(0, self._span**2):
            self._pixels[index] = self._source.pixel(image, y + index // self._span, x + index % self._span)

    def sums(self, row: Staged, first_filter: Staged, count: Staged) -> list[list[Staged]]:
        """Two rows of outputs, which is what registers hold, for one vector of filters; without the bias."""
        filters, depth = self._filters, 9 * self._filters.channels
        sums = [[Cell(Vector.of(0)) for _ in range(self._tile)] for _ in range(2)]
        for channel in loop(0, filters.channels):
            for i in loop(0, 3):
                taps = filters.weights + (first_filter * depth + channel * 9 + i * 3)
                for j in range(3):
                    weight = (taps + j).gather(depth, count)
                    for down, cells in enumerate(sums):
                        for across, cell in enumerate(cells):
                            pixel = self._pixels[(row + down + i) * self._span + (across + j)]
                            cell.value = fma((pixel + channel).broadcast(), weight, cell.value)
        scale = (filters.scale + first_filter).load(count)
        return [[cell.value * scale for cell in cells] for cells in sums]
