"""ONNX's sliding windows, whose padding may differ between the two ends of an axis."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from opserve.base.errors import InvalidInput
from opserve.operators.shapes import Dim, Shape, maximum, product, require
from opserve.primitives.layers.windows import Axis, Margins, Slide, Steps, span
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

AutoPad: TypeAlias = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]

LAYER_RANKS = (1, 2, 3)  # the numbers of spatial axes that the built-in layers take


@dataclass(kw_only=True)
class Sliding:
    """The attributes that convolutions and poolings share."""

    auto_pad: AutoPad = "NOTSET"
    dilations: Steps = ()
    pads: Margins = ()
    strides: Steps = ()

    def over(self, sizes: Shape, kernel: Steps, ceil_mode: int = 0) -> list[Slide]:
        return slides_over(sizes, kernel, self.strides, self.dilations, self.pads, self.auto_pad, ceil_mode)


def per_axis(name: str, values: Sequence[int], count: int, default: int) -> tuple[int, ...]:
    if values and len(values) != count:
        raise InvalidInput(f"{name} must have {count} value(s), got {tuple(values)}")
    return tuple(values) or (default,) * count


def axes_of_window(
    sizes: Shape, kernel: Steps, strides: Steps, dilations: Steps, pads: Margins
) -> list[Axis]:
    """The spatial axes, with defaults filled in."""
    rank = len(sizes)
    if not rank or len(kernel) != rank:
        raise InvalidInput(f"the kernel {tuple(kernel)} doesn't fit data with {rank} spatial dimension(s)")
    steps = per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)
    pads = per_axis("pads", pads, 2 * rank, 0)
    return [Axis(*row) for row in zip(sizes, kernel, *steps, pads[:rank], pads[rank:], strict=True)]


def share_before(total: Dim, auto_pad: AutoPad) -> Dim:
    """The part of an axis's padding that goes at its start."""
    return (maximum(total, 0) + (auto_pad != "SAME_UPPER")) // 2


def slides_over(
    sizes: Shape,
    kernel: Steps,
    strides: Steps = (),
    dilations: Steps = (),
    pads: Margins = (),
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
) -> list[Slide]:
    slides = []
    before: Dim
    pads = () if auto_pad == "VALID" else pads
    for axis in axes_of_window(sizes, kernel, strides, dilations, pads):
        size, stride, reach, before = axis.size, axis.stride, axis.span, axis.before
        if auto_pad.startswith("SAME"):
            positions = (size + stride - 1) // stride
            before = share_before(reach - 1 - ((size - 1) % stride if stride > 1 else 0), auto_pad)
        else:
            # A window may overhang the padding in ceil_mode, but never starts in it.
            last = min(axis.after - reach + stride - 1, -1) if ceil_mode else axis.after - reach
            positions = (size + before + last) // stride + 1
            require(size + before + last >= 0, f"the kernel spans {reach}, more than the padded size {size}")
        slides.append(axis.slide(size, positions, before))
    return slides


def fits_even_padding(slide: Slide, overhang: int = 0) -> bool:
    """Whether its first pad at both ends gives the same positions, if a window may overhang by so much."""
    slack = slide.size + 2 * slide.before - span(slide.kernel, slide.dilation)
    if not isinstance(slide.before, int) or (isinstance(slack, int) and slack < 0):
        return False
    return bool((slack + overhang) // slide.stride + 1 == slide.positions)


def reframed(x: Tensor, starts: Sequence[Dim], sizes: Sequence[Dim], fill: float = 0) -> Tensor:
    """The part of each image that has these starts and sizes, with `fill` where it lies outside."""
    if not all(isinstance(number, int) for number in (*starts, *sizes, *x.shape[2:])):
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True), 2):
            places, length = as_stand_in(np.arange(size)) + start, x.shape[axis]
            inside = ((places >= 0) & (places < length))[(..., *[None] * (x.ndim - axis - 1))]
            x = np.where(inside, np.take(x, np.clip(places, 0, length - 1), axis), fill)
        return x
    widths: list[Dim] = [0] * 4
    kept = []
    for start, size, length in zip(starts, sizes, x.shape[2:], strict=True):
        widths += [maximum(-start, 0), maximum(start + size - length, 0)]
        kept.append(slice(maximum(start, 0), maximum(start, 0) + size))
    x = apply("Pad", x, mode="constant", pad_width=widths, constant_value=fill) if any(widths) else x
    return x if x.shape[2:] == tuple(sizes) else x[(..., *kept)]


def padded(x: Tensor, slides: Sequence[Slide], fill: float = 0) -> Tensor:
    """Just what the windows cover, so that they need no more padding."""
    sizes = [(s.positions - 1) * s.stride + span(s.kernel, s.dilation) for s in slides]
    return reframed(x, [-slide.before for slide in slides], sizes, fill)


def tap_places(slides: Sequence[Slide]) -> list[Tensor]:
    """Where each tap lies on each axis. They broadcast to (*kernel, *positions)."""
    places, rank = [], len(slides)
    for axis, slide in enumerate(slides):
        taps, starts = np.arange(slide.kernel) * slide.dilation, np.arange(slide.positions) * slide.stride
        others = [other for other in range(2 * rank) if other % rank != axis]
        places.append(np.expand_dims(as_stand_in(taps[:, None] + starts) - slide.before, others))
    return places


def are_inside(places: Sequence[Tensor], sizes: Shape) -> Tensor:
    checks = ((place >= 0) & (place < size) for place, size in zip(places, sizes, strict=True))
    return functools.reduce(operator.and_, checks)


def clamped(places: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    return [np.clip(place, 0, size - 1) for place, size in zip(places, sizes, strict=True)]


def unfold(x: Tensor, slides: Sequence[Slide], fill: float = 0) -> Tensor:
    """Every window's elements, as (batch, channels, taps, *positions)."""
    places, sizes = tap_places(slides), x.shape[2:]
    patches = np.where(are_inside(places, sizes), x[:, :, *clamped(places, sizes)], fill)
    return patches.reshape(*x.shape[:2], product(s.kernel for s in slides), *(s.positions for s in slides))


def fold(patches: Tensor, slides: Sequence[Slide]) -> Tensor:
    """The transpose of `unfold`: images in which the windows' elements are added up."""
    places, sizes = tap_places(slides), tuple(slide.size for slide in slides)
    patches = patches.reshape(*patches.shape[:2], *(s.kernel for s in slides), *(s.positions for s in slides))
    images = np.zeros_like(patches, shape=(*patches.shape[:2], *sizes))
    updates = np.where(are_inside(places, sizes), patches, 0)
    return apply("np::scatter", images, updates, *clamped(places, sizes), axis=2, combine="add")


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(*vector.shape, *[1] * (like.ndim - 1 - vector.ndim))
