"""Weights that stay codes of 4 or 8 bits, with a scale and a zero point for each block of a filter.

The matrix kernel unpacks them in registers for a few rows, and for more a panel at a time onto its stack.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.kernels.cpu import formats
from opserve.kernels.cpu.control import loop
from opserve.kernels.cpu.launch import Static
from opserve.kernels.cpu.staging import INTS, Cell, Staged, Vector, Words, building
from opserve.kernels.cpu.target import LANES, TARGET
from opserve.kernels.cpu.views import Address, round_up

PANEL = TARGET.panel
_STARTS = range(0, PANEL, LANES)  # of a panel's vectors
_AHEAD = 1024  # words. With few rows, all the time goes in waiting for them
_LOW_HALVES, _EACH_BYTE = 0x0F0F0F0F, 0x01010101


class Blocks(NamedTuple):
    bits: Staged
    size: Staged
    count: Staged  # in each filter
    scales: Staged  # (panels, count, PANEL)
    zero_points: Staged  # the same, or else one row for all,
    zero_stride: Staged  # as this tells
    # (rows, count), if the data is bytes around 128, by the same blocks. The weights then become bytes too.
    data_scales: Staged = None

    def argument(self) -> "Blocks":
        return self._replace(bits=Static(self.bits))

    def room(self, words: Staged, format: formats.Format) -> Staged:
        return words.scratch(self.count * self._height(format) * TARGET.vectors)

    def _height(self, format: formats.Format) -> Staged:
        """Of an unpacked block. Bytes are followed by the sums to start from."""
        return self.size if format == "floats" else self.size // 4 + 1

    def scales_of(self, panel: Staged, block: Staged) -> list[Staged]:
        row = self.scales + (panel * self.count + block) * PANEL
        (row + _AHEAD // 4).prefetch()
        return [(row + lane).load() for lane in _STARTS]

    def rows(
        self, words: Staged, panel: Staged, block: Staged, format: formats.Format
    ) -> Iterator[tuple[Staged, Sequence[Staged]]]:
        """A loop over a block's rows, in registers, with their numbers. Bytes are still to be scaled."""
        at, per_block = panel * self.count + block, self.size // (32 // self.bits)
        zeros = [(self.zero_points + (at * self.zero_stride + lane)).load() for lane in _STARTS]
        scales = self.scales_of(panel, block)
        for word in loop(0, per_block):
            places = (words + ((at * per_block + word) * PANEL + lane) for lane in _STARTS)
            columns = [self._decoded(format, *x) for x in zip(places, zeros, scales, strict=True)]
            for row, vectors in enumerate(zip(*columns, strict=True)):
                yield word * len(columns[0]) + row, vectors

    def _decoded(self, format: formats.Format, word: Staged, zero: Vector, scale: Vector) -> list[Staged]:
        (word + _AHEAD).prefetch()
        whole = Words.inside(word.load())
        quads = [whole] if self.bits == 8 else [whole & _LOW_HALVES, whole >> 4 & _LOW_HALVES]
        if format == "floats":
            return [
                ((x >> shift & 0xFF).converted() - zero) * scale for x in quads for shift in (0, 8, 16, 24)
            ]
        # Each byte goes up to `code - zero + 128`, which carries nothing into the next.
        lift = Words(building.get().fptosi((128 - zero).ir, INTS)) * _EACH_BYTE
        return [((x + lift) ^ formats.SIGN_BITS).as_floats() for x in quads]

    def unpack(self, words: Staged, panel: Staged, format: formats.Format, room: Staged) -> None:
        for block in loop(0, self.count):
            start, offsets = room + block * self._height(format) * PANEL, Offsets()
            for row, vectors in self.rows(words, panel, block, format):
                for lane, vector in zip(_STARTS, vectors, strict=True):
                    (start + (row * PANEL + lane)).store(vector)
                if format != "floats":
                    offsets.add(vectors)
            for lane, offset in zip(_STARTS, offsets.values, strict=True) if format != "floats" else ():
                (start + (self.size // 4 * PANEL + lane)).store(offset)


class Offsets:
    """What the data's zero point of 128 takes from a block's sums."""

    def __init__(self) -> None:
        self._excess = [Cell(Vector.of(0)) for _ in _STARTS]

    def add(self, weights: Sequence[Staged]) -> None:
        for cell, vector in zip(self._excess, weights, strict=True):
            cell.value = formats.multiply_add("signed bytes", Vector.of(0), vector, cell.value)

    @property
    def values(self) -> list[Staged]:
        return [(Words.of(0) - Words.inside(cell.value)).as_floats() for cell in self._excess]


def packed_blocks(codes: Array, zero_points: Array, scales: Array) -> tuple[Array, Blocks]:
    """Each filter's words, from codes of (filters, blocks, size) and floats of (filters, blocks)."""
    low = int(codes.min())
    bits = 4 if int(codes.max()) - min(low, 0) < 16 else 8
    offset = 0 if low >= 0 else -low if bits == 4 else 128
    filters, count, size = codes.shape
    whole = np.zeros((filters, count, round_up(size, 8)), "uint8")
    whole[..., :size] = codes.view("uint8") + np.uint8(offset)
    if bits == 4:
        halves = whole.reshape(filters, -1, 2, 4)
        whole = halves[:, :, 0] | halves[:, :, 1] << 4

    def by_panel(numbers: Array) -> Array:
        padded = np.pad(numbers.astype("float32"), [(0, -filters % PANEL), (0, 0)], "edge")
        return padded.reshape(-1, PANEL, count).swapaxes(1, 2).copy()

    zeros, is_one = by_panel(zero_points + offset), (zero_points == zero_points.flat[0]).all()
    zeros = zeros[0, 0].copy() if is_one else zeros
    blocks = Blocks(
        bits, round_up(size, 8), count, Address(by_panel(scales)), Address(zeros), 0 if is_one else PANEL
    )
    return whole.reshape(filters, -1).view("float32"), blocks
