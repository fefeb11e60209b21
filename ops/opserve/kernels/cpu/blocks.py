"""Weights that stay codes of 4 or 8 bits, with a scale and a zero point for each block of a filter.

The matrix kernel unpacks one panel at a time onto its stack, and takes all its rows through that.
"""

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
        return words.scratch(self.count * self._rows(format) * TARGET.vectors)

    def _rows(self, format: formats.Format) -> Staged:
        """Before a block of bytes come the sums to start from, and the scales."""
        return self.size if format == "floats" else 2 + self.size // 4

    def unpack(self, words: Staged, panel: Staged, format: formats.Format, room: Staged) -> None:
        per_block = self.size // (32 // self.bits)
        for block in loop(0, self.count):
            at = panel * self.count + block
            for lane in range(0, PANEL, LANES):
                scale = (self.scales + (at * PANEL + lane)).load()
                zero_point = (self.zero_points + (at * self.zero_stride + lane)).load()
                source = words + (at * per_block * PANEL + lane)
                target = room + (block * self._rows(format) * PANEL + lane)
                convert = self._to_floats if format == "floats" else self._to_bytes
                convert(source, per_block, scale, zero_point, target)

    def _quads(self, word: Staged) -> list[Staged]:
        """The codes of a word, four to a word."""
        whole = Words.inside(word.load())
        return [whole] if self.bits == 8 else [whole & _LOW_HALVES, whole >> 4 & _LOW_HALVES]

    def _to_floats(self, source: Staged, words: Staged, scale: Vector, zero: Vector, target: Staged) -> None:
        for word in loop(0, words):
            codes = [
                x >> shift & 0xFF for x in self._quads(source + word * PANEL) for shift in (0, 8, 16, 24)
            ]
            for at, code in enumerate(codes):
                (target + (word * len(codes) + at) * PANEL).store((code.converted() - zero) * scale)

    def _to_bytes(self, source: Staged, words: Staged, scale: Vector, zero: Vector, target: Staged) -> None:
        # Each byte goes up to `code - zero + 128`, which carries nothing into the next.
        lift = Words(building.get().fptosi((128 - zero).ir, INTS)) * _EACH_BYTE
        excess = Cell(Vector.of(0))  # what comes of the data's zero point
        for word in loop(0, words):
            quads = self._quads(source + word * PANEL)
            for at, quad in enumerate(quads):
                weights = ((quad + lift) ^ formats.SIGN_BITS).as_floats()
                excess.value = formats.multiply_add("signed bytes", Vector.of(0), weights, excess.value)
                (target + (2 + word * len(quads) + at) * PANEL).store(weights)
        target.store((Words.of(0) - Words.inside(excess.value)).as_floats())
        (target + PANEL).store(scale)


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
