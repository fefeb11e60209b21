"""Convolution on channels-last images, as a matrix product that reads its rows where they lie.

Weights are packed in panels of a few filters. A register tile holds the sums of a few pixels by one panel;
each step broadcasts one input channel of each pixel, and multiplies it by one row of the panel. With a
1×1 window this is a plain matrix product, which FullyConnected, Winograd and attention use too.

Narrower numbers go through the same loops, with a word of two or four channels in place of one float.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.expr.sizes import larger, shortened, smaller, usual
from opserve.kernels.cpu import formats
from opserve.kernels.cpu.blocks import Blocks, Offsets
from opserve.kernels.cpu.control import cases, either, loop, share, when
from opserve.kernels.cpu.epilogue import Epilogue, Finish
from opserve.kernels.cpu.launch import Launch, Static, Subroutine, task_count
from opserve.kernels.cpu.outlet import Sums
from opserve.kernels.cpu.staging import Cell, Int, PointerTable, Staged, Vector, Words, at_most, fma, where
from opserve.kernels.cpu.target import LANES, TARGET
from opserve.kernels.cpu.views import ALIGNMENT, Address, Image, View, aligned_empty, round_up
from opserve.operators.solver import plain

PANEL, ROWS = TARGET.panel, TARGET.rows
MAX_TAPS = 1024
_UNROLL = 4
_TABLE_ENTRIES = 8192  # pointers that a task may keep on its stack
_BLOCK_FLOATS = 48 * 1024  # the input that a block of pixels reads, which should stay in the second cache
_SMALL_WEIGHTS = 24 * 1024  # floats of weights that stay there too,
_SMALL_BLOCK_FLOATS = 3 * 1024  # so that blocks which fit the first cache cost nothing
_FEW_ROWS = 4  # which don't repay unpacking a panel
_OUTLET_ROWS = 8 * ROWS  # of sums that wait for their formula


class Taps(NamedTuple):
    """A window along one axis. Output i reads `i * stride - pad + tap * dilation`, or zero outside."""

    count: Staged = 1
    stride: Staged = 1
    dilation: Staged = 1
    pad: Staged = 0


@dataclass(frozen=True)
class Filters:
    """Packed weights, (groups, panels, taps × channels, PANEL), and biases, (groups, panels × PANEL)."""

    weights: Address
    bias: Address | None
    zeros: Address  # at least `channels` of them, which stand for padding
    groups: int
    channels: int  # of each group, in words
    filters: int  # of each group
    # Where small groups are joined to fill one vector: (channels, LANES), 1 for the filters that read each.
    readers: Address | None = None
    # For bytes, `zeros` holds the data's zero point, and `bias` what makes up for each unit of that.
    format: formats.Format = "floats"
    blocks: Blocks | None = None  # if the weights are codes, which are unpacked a panel at a time

    @classmethod
    def pack(cls, weight: Array, scale: Array | None = None, bias: Array | None = None) -> "Filters":
        """From weights of shape (groups, filters, taps, channels); scale and bias are (groups, filters)."""
        groups, filters, taps, channels = weight.shape
        packed = aligned_empty((groups, -(-filters // PANEL), taps, channels, PANEL))
        packed[:, -1] = 0
        for panel, start in enumerate(range(0, filters, PANEL)):
            part = weight[:, start : start + PANEL]
            part = part if scale is None else part * scale[:, start : start + PANEL, None, None]
            packed[:, panel, :, :, : part.shape[1]] = part.transpose(0, 2, 3, 1)
        return cls.around(Address(packed), groups, channels, filters, bias)

    @classmethod
    def around(
        cls, weights: Address, groups: int, channels: int, filters: int, bias: Array = None
    ) -> "Filters":
        """Where the sizes have names, there is neither a bias nor padding."""
        zeros = Address(np.zeros(max(channels if type(channels) is int else 0, PANEL), "float32"))
        if bias is None:
            return cls(weights, None, zeros, groups, channels, filters)
        biases = np.zeros((groups, round_up(filters, PANEL)), "float32")
        biases[:, :filters] = bias
        return cls(weights, Address(biases), zeros, groups, channels, filters)


class _Layer(NamedTuple):
    weights: Staged
    bias: Staged
    bias_stride: Staged  # from panel to panel
    zeros: Staged
    channels: Staged
    filters: Staged
    source_group_stride: Staged
    target_group_stride: Staged
    down: Taps
    across: Taps
    padded: bool  # whether a window can reach outside the source
    readers: Staged
    format: formats.Format
    blocks: Blocks | None


class _Split(NamedTuple):
    """A task is one group, one block of pixels and one run of panels."""

    pixels: Staged
    blocks: Staged
    runs: Staged


def _convolve(
    task: Staged, source: Image, target: Image, layer: _Layer, split: _Split, finish: Finish | Subroutine
) -> None:
    run, rest = task % split.runs, task // split.runs
    block, group = rest % split.blocks, rest // split.blocks
    first_tile, end_tile = share(block, split.blocks, (split.pixels + (ROWS - 1)) // ROWS)
    first = first_tile * ROWS
    pixels = at_most(end_tile * ROWS, split.pixels) - first
    written = (target, finish.residual) if isinstance(finish, Finish) else ()
    table = _locate_pixels(source, target, layer, written, group, first, pixels)

    # Tiles of nearly equal height: a tile of one row would take nearly as long as a full one.
    tiles = end_tile - first_tile
    low_height, tall_tiles = pixels // tiles, pixels % tiles
    panels = (layer.filters + (PANEL - 1)) // PANEL
    depth = layer.down.count * layer.across.count * layer.channels
    most_vectors = TARGET.vectors if layer.readers is None else 1
    unpacked = layer.blocks and layer.blocks.room(layer.weights, layer.format)
    waiting = layer.weights.scratch((_OUTLET_ROWS + ROWS) * TARGET.vectors)
    first_panel, end_panel = share(run, split.runs, panels)
    if layer.blocks and isinstance(finish, Subroutine):
        # Only a lone block may have more rows than the data has channels.
        is_direct = (pixels <= _FEW_ROWS) & (layer.channels % 8).equals(0)
        first_panel, direct = where(is_direct, end_panel, first_panel), first_panel
        for panel in loop(direct, first_panel):
            finish.call(_few_rows(layer, layer.blocks, table, first, pixels, panel, waiting))
    for panel in loop(first_panel, end_panel):
        weights = layer.weights + (group * panels + panel) * depth * PANEL
        if layer.blocks:
            layer.blocks.unpack(layer.weights, panel, layer.format, weights := unpacked)
        filters = at_most(layer.filters - panel * PANEL, PANEL)
        bias = _first_sums(layer, layer.bias + (group * panels + panel) * layer.bias_stride)
        column = group * layer.filters + panel * PANEL
        pixel, sent, ahead = Cell(Int.of(0)), Cell(Int.of(0)), Cell(weights + depth * PANEL)
        for tile in loop(0, tiles):
            height = where(tile < tall_tiles, low_height + 1, low_height)
            for vectors in cases((filters + (LANES - 1)) // LANES, range(1, most_vectors + 1)):
                for rows in cases(height, range(1, ROWS + 1)):
                    entries = [(pixel.value + row) * _entry_size(layer) for row in range(rows)]
                    tile_sums = _Tile(table, entries, vectors, panel * PANEL, bias)
                    if isinstance(finish, Finish):
                        tile_sums.prefetch(0)
                        with when(finish.has_residual > 0):
                            tile_sums.prefetch(1)
                    if layer.blocks and layer.blocks.data_scales is not None:
                        tile_sums.accumulate_blocks(layer, layer.blocks, weights, panel, first + pixel.value)
                    else:
                        tile_sums.accumulate(source, layer, weights, ahead)
                    if isinstance(finish, Finish):
                        tile_sums.write(finish, finish.slope + column, filters)
                    else:
                        tile_sums.put(waiting + (pixel.value - sent.value) * PANEL)
            pixel.value += height
            if isinstance(finish, Subroutine):
                count = pixel.value - sent.value
                with when((count >= _OUTLET_ROWS) | pixel.value.equals(pixels)):
                    finish.call(Sums(waiting, PANEL, first + sent.value, count, column, filters))
                    sent.value = pixel.value


def _few_rows(
    layer: _Layer,
    blocks: Blocks,
    table: PointerTable,
    first: Staged,
    count: Staged,
    panel: Staged,
    room: Staged,
) -> Sums:
    for rows in cases(count, range(1, _FEW_ROWS + 1)):
        entries = [Int.of(row) * _entry_size(layer) for row in range(rows)]
        tile = _Tile(table, entries, TARGET.vectors, None, layer.bias)
        tile.accumulate_codes(layer, blocks, panel, first)
        tile.put(room)
    return Sums(room, PANEL, first, count, panel * PANEL, at_most(layer.filters - panel * PANEL, PANEL))


def _first_sums(layer: _Layer, bias: Staged) -> Staged:
    """For bytes, they take away all that the data's zero point is going to add."""
    if "bytes" not in layer.format or layer.blocks:
        return bias
    zero_point = formats.unsigned(layer.format, layer.zeros.broadcast()) & 0xFF
    room = bias.scratch(TARGET.vectors)
    for start in range(0, PANEL, LANES):
        (room + start).store((Words.inside((bias + start).load()) * zero_point).as_floats())
    return room


def _each_tap(taps: Taps) -> Iterable[Staged]:
    return range(taps.count) if isinstance(taps.count, int) else loop(0, taps.count)


def _entry_size(layer: _Layer) -> Staged:
    return 2 + (layer.down.count * layer.across.count if layer.padded else 1)


def _locate_pixels(
    source: Image,
    target: Image,
    layer: _Layer,
    written: tuple[Image, ...],
    group: Staged,
    first: Staged,
    pixels: Staged,
) -> PointerTable:
    """For each pixel: its output, its residual, and its input under each tap or, unpadded, the first."""
    size, down, across = _entry_size(layer), layer.down, layer.across
    table, done = PointerTable(pixels * size), Cell(Int.of(0))
    for row in loop(first // target.width, (first + pixels - 1) // target.width + 1):
        image, y, x = row // target.height, row % target.height, first + done.value - row * target.width
        start = done.value * size
        done.value += at_most(target.width - x, pixels - done.value)
        top, left = y * down.stride - down.pad, x * across.stride - across.pad
        shift, step = group * layer.source_group_stride, across.stride * source.pixel_stride
        walks = [
            (Cell(tensor.at(image, y, x) + group * layer.target_group_stride), tensor.pixel_stride)
            for tensor in written
        ] + [(Cell(source.at(image, top, left) + shift), step)] * (not layer.padded)
        for entry in loop(start, done.value * size, size):
            for slot, (place, stride) in enumerate(walks, 2 - len(written)):
                table[entry + slot] = place.value
                place.value += stride
        for tap in loop(0, down.count * across.count) if layer.padded else ():
            line = top + tap // across.count * down.dilation
            column = Cell(left + tap % across.count * across.dilation)
            place = Cell(source.at(image, line, column.value) + shift)
            for entry in loop(start, done.value * size, size):
                is_inside = line.within(source.height) & column.value.within(source.width)
                table[entry + 2 + tap] = where(is_inside, place.value, layer.zeros.like(source.data))
                place.value, column.value = place.value + step, column.value + across.stride
    return table


class _Tile:
    """The sums of a few pixels by a few vectors of filters, in registers."""

    def __init__(
        self, table: PointerTable, entries: list[Staged], vectors: int, column: Staged, bias: Staged
    ):
        self.table, self.entries, self.vectors, self.column = table, entries, vectors, column
        self.sums = [Cell((bias + vector * LANES).load()) for _ in entries for vector in range(vectors)]

    def prefetch(self, slot: int) -> None:
        """Have the outputs' or the residuals' lines at hand by the time that the sums are."""
        for entry in self.entries:
            for line in range(0, self.vectors * LANES, ALIGNMENT):
                (self.table[entry + slot] + (self.column + line)).prefetch()

    def accumulate(self, source: Image, layer: _Layer, weights: Staged, ahead: Cell) -> None:
        """`ahead` walks over the next panel, to have it in cache when its turn comes."""
        panel_row, whole = Cell(weights), layer.channels // _UNROLL * _UNROLL
        # In a small tile each sum would wait for its last addition, so steps take turns on several sets.
        spares = min(ROWS * TARGET.vectors // len(self.sums), _UNROLL) - 1
        sets = [self.sums, *([Cell(Vector.of(0)) for _ in self.sums] for _ in range(spares))]
        for i in _each_tap(layer.down):
            for j in _each_tap(layer.across):
                if layer.padded:
                    pixels = [self.table[entry + 2 + i * layer.across.count + j] for entry in self.entries]
                else:
                    shift = (
                        i * layer.down.dilation * source.row_stride
                        + j * layer.across.dilation * source.pixel_stride
                    )
                    starts = (self.table[entry + 2].like(source.data) for entry in self.entries)
                    pixels = [(start + shift).like(weights) for start in starts]
                for channel in loop(0, whole, _UNROLL):
                    for step in range(_UNROLL):
                        self.multiply(
                            layer, pixels, channel + step, self._next(panel_row), sets[step % len(sets)]
                        )
                    for _ in range(0 if layer.blocks else -(-PANEL // ALIGNMENT)):
                        ahead.value.prefetch(near=False)
                        ahead.value += ALIGNMENT
                for channel in loop(whole, layer.channels):
                    self.multiply(layer, pixels, channel, self._next(panel_row), self.sums)
        for spare in sets[1:]:
            for cell, other in zip(self.sums, spare, strict=True):
                cell.value = formats.add(layer.format, cell.value, other.value)

    def accumulate_blocks(
        self, layer: _Layer, blocks: Blocks, weights: Staged, panel: Staged, first: Staged
    ) -> None:
        """From unpacked bytes. Each block is summed in integers, and then scaled."""
        panel_row, words = Cell(weights), blocks.size // 4
        pixels = [self.table[entry + 2] for entry in self.entries]
        for block in loop(0, blocks.count):
            offsets = panel_row.value + words * PANEL
            wholes = [Cell((offsets + x * LANES).load()) for _ in pixels for x in range(self.vectors)]
            for channel in loop(block * words, (block + 1) * words, _UNROLL):
                for step in range(_UNROLL):
                    self.multiply(layer, pixels, channel + step, self._next(panel_row), wholes)
            panel_row.value += PANEL
            self._add_block(blocks, panel, block, first, [cell.value for cell in wholes])

    def accumulate_codes(self, layer: _Layer, blocks: Blocks, panel: Staged, first: Staged) -> None:
        """Straight from the packed words."""
        pixels, is_float = [self.table[entry + 2] for entry in self.entries], layer.format == "floats"
        for block in loop(0, blocks.count):
            parts, offsets = [Cell(Vector.of(0)) for _ in self.sums], Offsets()
            for row, weights in blocks.rows(layer.weights, panel, block, layer.format):
                self.multiply(
                    layer, pixels, block * (blocks.size // (1 if is_float else 4)) + row, weights, parts
                )
                if not is_float:
                    offsets.add(weights)
            if is_float:
                for cell, part in zip(self.sums, parts, strict=True):
                    cell.value += part.value
            else:
                pairs = zip(parts, offsets.values * len(pixels), strict=True)
                self._add_block(
                    blocks, panel, block, first, [formats.add("bytes", x.value, y) for x, y in pairs]
                )

    def _add_block(
        self, blocks: Blocks, panel: Staged, block: Staged, first: Staged, wholes: list[Staged]
    ) -> None:
        """`first` is the number of the tile's first row."""
        scales = blocks.scales_of(panel, block)
        for index, (cell, whole) in enumerate(zip(self.sums, wholes, strict=True)):
            row, vector = divmod(index, self.vectors)
            own = (blocks.data_scales + ((first + row) * blocks.count + block)).broadcast()
            cell.value = fma(Words.inside(whole).converted() * scales[vector], own, cell.value)

    def _next(self, panel_row: Cell) -> list[Staged]:
        weights = [(panel_row.value + vector * LANES).load() for vector in range(self.vectors)]
        panel_row.value += PANEL
        return weights

    def multiply(
        self,
        layer: _Layer,
        pixels: list[Staged],
        channel: Staged,
        weights: Sequence[Staged],
        into: list[Cell],
    ) -> None:
        sums = iter(into)
        for pixel in pixels:
            factor = (pixel + channel).broadcast()
            if layer.readers is not None:  # a weight of zero would let another group's NaN through
                factor = where((layer.readers + channel * LANES).load() > 0, factor, 0)
            for weight, cell in zip(weights, sums, strict=False):
                cell.value = formats.multiply_add(layer.format, factor, weight, cell.value)

    def put(self, rows: Staged) -> None:
        for index, cell in enumerate(self.sums):
            (rows + (index // self.vectors * PANEL + index % self.vectors * LANES)).store(cell.value)

    def write(self, finish: Finish, slope: Staged, filters: Staged) -> None:
        for whole in either(filters.equals(self.vectors * LANES)):
            last = None if whole else filters - (self.vectors - 1) * LANES
            self._write(finish, slope, [*[None] * (self.vectors - 1), last])

    def _write(self, finish: Finish, slope: Staged, counts: list[Staged]) -> None:
        def place(slot: int, index: int) -> Staged:
            row, vector = divmod(index, self.vectors)
            return self.table[self.entries[row] + slot] + (self.column + vector * LANES)

        counts = counts * len(self.entries)
        finish.apply(
            self.sums,
            lambda index: place(1, index).load(counts[index]),
            lambda index: (slope + index % self.vectors * LANES).load(counts[index]),
        )
        for index, cell in enumerate(self.sums):
            place(0, index).store(cell.value, counts[index])


def convolve(
    source: View,
    filters: Filters,
    target: View,
    threads: int,
    window: tuple[Taps, Taps] = (Taps(), Taps()),
    epilogue: Epilogue | Launch = Epilogue(),  # noqa: B008
    group_strides: tuple[int, int] | None = None,
    padded: bool = False,
) -> Launch:
    """Views are (batch, channels, height, width). By default a group's channels follow the group before.

    An outlet may stand for the epilogue. That writes the result, and `target` gives only its shape.
    """
    for taps, inputs, outputs in zip(window, source.shape[2:], target.shape[2:], strict=True):
        reach = (outputs - 1) * taps.stride - taps.pad + (taps.count - 1) * taps.dilation
        assert padded or (taps.pad <= 0 and reach < inputs), "the window would leave the source"
    strides = group_strides or (filters.channels, filters.filters)
    layer = _Layer(
        filters.weights,
        filters.bias or filters.zeros,
        PANEL if filters.bias else 0,
        filters.zeros,
        filters.channels,
        filters.filters,
        *strides,
        *window,
        padded,
        filters.readers,
        filters.format,
        filters.blocks and filters.blocks.argument(),
    )
    pixels = plain(target.shape[0] * target.shape[2] * target.shape[3])
    depth = window[0].count * window[1].count * filters.channels
    work = pixels * filters.groups * depth * filters.filters
    tiles: Any = -(-pixels // ROWS)
    panels = -(-filters.filters // PANEL)

    read_per_pixel = usual(filters.channels) * math.prod(min(usual(x.count), x.stride) for x in window)
    floats = _SMALL_BLOCK_FLOATS if usual(depth * filters.filters) <= _SMALL_WEIGHTS else _BLOCK_FLOATS
    block = max(floats // max(read_per_pixel, 1), (24 if filters.blocks else 8) * ROWS)
    block = min(block, _TABLE_ENTRIES // _entry_size(layer))
    blocks = -(-tiles // max(block // ROWS, 1))
    runs = 1
    if threads > 1:
        wanted = -(-task_count(work, threads, tiles * panels * filters.groups) // larger(filters.groups, 1))
        # Split whichever is larger, pixels or filters, since every task reads the whole of the other.
        if usual(pixels) > 2 * usual(filters.filters):
            blocks = shortened(larger(blocks, smaller(wanted, tiles)))
        runs = shortened(smaller(panels, -(-wanted // larger(blocks, 1))))
    split = _Split(pixels, blocks, runs)
    if window[0].count == window[1].count == 1 and not padded:  # with few channels, the loops would show
        layer = layer._replace(
            down=window[0]._replace(count=Static(1)), across=window[1]._replace(count=Static(1))
        )
    tasks = filters.groups * blocks * runs
    if isinstance(epilogue, Launch):
        return Launch(_convolve, tasks, work, source.image(), target.extent(), layer, split, epilogue)
    return Launch(
        _convolve, tasks, work, source.image(), target.image(), layer, split, epilogue.finish(target)
    )
