"""Operators that cut, repeat, pad and rearrange."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeAlias

from opserve.base.limits import limits
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.shapes import INTS, axes_of
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import (
    Dim,
    exact_quotient,
    maximum,
    normalize_axes,
    normalize_axis,
    require,
    require_rank,
    same,
)
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_number, sizes_of
from opserve.tracing.functions.creation import arange
from opserve.tracing.functions.views import along
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
BlockOrder: TypeAlias = Literal["DCR", "CRD"]


@onnx_op("Split", was_attribute={"split": INTS}, moves_text=True)
def split(
    x: Tensor, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Tensor]:
    size = x.shape[normalize_axis(axis, x.ndim)]
    if not (lengths := [] if split is None else sizes_of(split)):
        lengths = _equal_lengths(size, num_outputs or output_count, may_end_short=num_outputs is not None)
    require(len(lengths) == output_count, f"it has {len(lengths)} parts for {output_count} output(s)")
    for length in lengths:
        require(length >= 0, f"a part's size must not be negative, got {length}")
    same(sum(lengths), size, "the parts' total and the axis's size")
    return [along(x, axis, slice(*ends)) for ends in pairwise([None, *accumulate(lengths[:-1]), None])]


def _equal_lengths(size: Dim, count: int, may_end_short: bool) -> list[Dim]:
    limits.check_count(count, "outputs")
    length = (size + count - 1) // count if may_end_short else exact_quotient(size, count, "the axis's size")
    return [*[length] * (count - 1), size - length * (count - 1)]


@onnx_op("Tile", moves_text=True)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = sizes_of(repeats)
    same(len(counts), x.ndim, "the number of repeats and the rank")
    return np.tile(x, counts)


def _axes_or_all(axes: Any, rank: int) -> tuple[int, ...]:
    return normalize_axes(None if axes is None else axes_of(axes), rank)


def _with_margins(x: Tensor, margins: dict[int, Sequence[Dim]], mode: PadMode, value: Any) -> Tensor:
    """A negative margin cuts. What is cut off is never copied, but a constant fill may be cut as well."""
    widths = [[maximum(margin, 0) for margin in margins.get(axis, (0, 0))] for axis in range(x.ndim)]
    if mode == "constant":
        return _cut(_padded(x, widths, mode, value), margins)
    return _padded(_cut(x, margins), widths, mode, 0)


def _cut(x: Tensor, margins: dict[int, Sequence[Dim]]) -> Tensor:
    for axis, pair in margins.items():
        before, after = (maximum(-margin, 0) for margin in pair)
        if (before, after) != (0, 0):
            require(x.shape[axis] >= before + after, f"axis {axis} is too short for the margins {pair}")
            x = along(x, axis, slice(before, x.shape[axis] - after))
    return x


def _padded(x: Tensor, widths: list[list[Dim]], mode: PadMode, value: Any) -> Tensor:
    flat, number = tuple(width for pair in widths for width in pair), known_number(value)
    is_image = x.ndim == 4 and x.dtype == "float32" and all(isinstance(n, int) for n in (*flat, *x.shape))
    is_narrow = is_image and all(max(pair) < size for pair, size in zip(widths, x.shape, strict=True))
    if is_narrow and any(flat) and mode != "wrap" and number is not None:
        return apply("Pad", x, mode=mode, pad_width=flat, constant_value=number)  # which has a kernel
    return np.pad(x, widths, mode, constant_values=value) if x.ndim else x


@onnx_op("Pad", was_attribute={"pads": INTS})
def pad(
    data: Tensor,
    pads: Any,
    constant_value: Tensor = None,
    axes: Tensor = None,
    *,
    mode: PadMode = "constant",
    value: float = 0.0,
) -> Tensor:
    """`value` is what `constant_value` was before operator set 11."""
    places, sizes = _axes_or_all(axes, data.ndim), sizes_of(pads)
    same(len(sizes), 2 * len(places), "the number of pads and twice that of the axes")
    fill = value if constant_value is None or constant_value.size == 0 else constant_value.reshape(())
    return _with_margins(data, {axis: sizes[at :: len(places)] for at, axis in enumerate(places)}, mode, fill)


@onnx_op("CenterCropPad")
def center_crop_pad(data: Tensor, shape: Tensor, *, axes: INTS | None = None) -> Tensor:
    """Of an odd difference, the larger half is at the end."""
    for axis, wanted in zip(_axes_or_all(axes, data.ndim), sizes_of(shape), strict=True):
        size = data.shape[axis]
        lacking, first = maximum(wanted - size, 0), maximum(size - wanted, 0) // 2
        data = _with_margins(data, {axis: (lacking // 2, lacking - lacking // 2)}, "constant", 0)
        data = data.take(first + arange(wanted), axis)
    return data


@onnx_op("Trilu")
def trilu(x: Tensor, k: Tensor = None, *, upper: int = 1) -> Tensor:
    require_rank(x.shape, "the input", at_least=2)
    above = arange(x.shape[-1]) - arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else k.reshape(())
    return np.where(above >= diagonal if upper else above <= diagonal, x, np.zeros((), x.dtype))


@onnx_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: Positive, mode: BlockOrder = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels, block = exact_quotient(depth, blocksize**2, "the depth"), (blocksize, blocksize)
    if mode == "DCR":
        blocks = x.reshape(batch, *block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@onnx_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: Positive, mode: BlockOrder = "DCR") -> Tensor:
    batch, channels, *sides = x.shape
    height, width = (exact_quotient(side, blocksize, "each side") for side in sides)
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    moved = blocks.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return moved.reshape(batch, channels * blocksize**2, height, width)
