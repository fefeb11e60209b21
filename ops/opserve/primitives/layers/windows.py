"""The geometry of a sliding window, which convolution, deconvolution and pooling share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from opserve.base.arrays import Array, Namespace, namespace
from opserve.base.errors import InvalidInput, TooLarge
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Dim, Shape, require, require_rank, show

Layout: TypeAlias = Literal["NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC"] | None
Steps: TypeAlias = tuple[Positive, ...]
Margins: TypeAlias = tuple[Count, ...]

_FARTHEST = 1 << 40  # beyond any image, and far from where int64 overflows


class Axis(NamedTuple):
    """What a node's kwargs say of one spatial axis of its data."""

    size: Dim
    taps: int
    stride: int
    dilation: int
    before: int  # the padding at its start
    after: int

    @property
    def span(self) -> int:
        return span(self.taps, self.dilation)

    def slide(self, size: Dim, positions: Dim, before: Dim) -> "Slide":
        return Slide(size, positions, before, self.taps, self.stride, self.dilation)


class Slide(NamedTuple):
    """A window along one axis. At position `p`, tap `t` is on `p * stride + t * dilation - before`."""

    size: Any  # of the image; this and the next two are symbolic in shape rules, and otherwise `int`
    positions: Any
    before: Any
    kernel: int
    stride: int = 1
    dilation: int = 1

    @property
    def after(self) -> Any:
        """The padding that the last position reaches into; negative if it stops short of the end."""
        last_start = (self.positions - 1) * self.stride - self.before
        return last_start + span(self.kernel, self.dilation) - self.size

    def bounds(self, xp: Namespace, margin: int = 0) -> tuple[Array, Array]:
        """Where each undilated window starts and stops, within the image and a margin around it."""
        starts = xp.arange(self.positions) * self.stride - self.before
        limits = -margin, self.size + margin
        return starts.clip(*limits), (starts + self.kernel).clip(*limits)

    def covering(self, xp: Namespace) -> tuple[Array, Array]:
        """The converse: for each element, the first position whose window has it, and one past the last."""
        places = xp.arange(self.size) + self.before
        first, last = (places - self.kernel) // self.stride + 1, places // self.stride
        return first.clip(0, self.positions), (last + 1).clip(0, self.positions)

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap, the positions at which it is on the image and not on padding, and what it is on there."""
        lowest = max(0, (self.before - (self.positions - 1) * self.stride) // self.dilation)
        for tap in range(lowest, min(self.kernel, self.before + self.size)):
            offset = tap * self.dilation - self.before
            first = max(0, -(offset // self.stride))
            last = min(self.positions - 1, (self.size - 1 - offset) // self.stride)
            if first <= last:
                elements = slice(first * self.stride + offset, last * self.stride + offset + 1, self.stride)
                yield tap, slice(first, last + 1), elements


@dataclass(frozen=True)
class Window:
    """A `Slide` per spatial axis. Each constructor takes the data's shape and all of a node's kwargs."""

    slides: tuple[Slide, ...]
    channels_last: bool = False

    @classmethod
    def of_convolution(
        cls,
        data: Shape,
        kernel: Steps,
        stride: Steps = (),
        dilate: Steps = (),
        pad: Margins = (),
        layout: Layout = None,
        **_: Any,
    ) -> Self:
        slides = []
        for axis in _axes(data, layout, kernel, stride, dilate, pad):
            positions = _slack(axis.size, axis.before, axis.span) // axis.stride + 1
            slides.append(axis.slide(axis.size, positions, axis.before))
        return cls(tuple(slides), is_channels_last(layout))

    @classmethod
    def of_deconvolution(
        cls,
        data: Shape,
        kernel: Steps,
        stride: Steps = (),
        dilate: Steps = (),
        pad: Margins = (),
        adj: Margins = (),
        target_shape: Margins = (),
        layout: Layout = None,
        **_: Any,
    ) -> Self:
        """The convolution that this transposes: its image is the output, and its positions are the data."""
        axes = _axes(data, layout, kernel, stride, dilate, pad)
        extras = _per_axis("adj", adj, kernel, 0)
        targets = _per_axis("target_shape", target_shape if any(target_shape) else (), kernel, 0)
        slides = []
        size: Dim
        for axis, extra, target in zip(axes, extras, targets, strict=True):
            whole, margin = (axis.size - 1) * axis.stride + axis.span, axis.before
            if any(targets):
                require(whole >= target, f"target_shape can be at most {whole} on its axis, got {target}")
                size, before = target, (whole - target + 1) // 2
            elif extra >= axis.stride:
                raise InvalidInput(f"adj must be less than the stride {axis.stride}, got {extra}")
            else:
                size, before = whole - 2 * margin + extra, margin
                require(size >= 1, f"pad {margin} on each side leaves nothing of a size of {whole + extra}")
            slides.append(axis.slide(size, axis.size, before))
        return cls(tuple(slides), is_channels_last(layout))

    @classmethod
    def of_pooling(
        cls,
        data: Shape,
        kernel: Margins = (),
        stride: Margins = (),
        pad: Margins = (),
        global_pool: bool = False,
        pooling_convention: str = "valid",
        layout: Layout = None,
        **_: Any,
    ) -> Self:
        if global_pool:
            require_rank(data, "data", 3, 4, 5)
            sizes: Any = _spatial(data, layout)
            return cls(tuple(Slide(size, 1, 0, size) for size in sizes), is_channels_last(layout))
        if 0 in kernel or 0 in stride:
            raise InvalidInput(f"kernel and stride must be positive, got {kernel} and {stride}")
        if pooling_convention == "same" and any(pad):
            raise InvalidInput(f"pooling_convention 'same' takes no pad, got {pad}")
        # MXNet reads no further, and files rely on it.
        stride, pad = stride[: len(kernel)], pad[: len(kernel)]
        slides = []
        for axis in _axes(data, layout, kernel, stride, (), pad):
            size, step = axis.size, axis.stride
            if pooling_convention == "same":
                positions = (size + step - 1) // step
            else:
                overhang = step - 1 if pooling_convention == "full" else 0
                positions = (_slack(size, axis.before, axis.taps) + overhang) // step + 1
            slides.append(axis.slide(size, positions, axis.before))
        return cls(tuple(slides), is_channels_last(layout))

    @property
    def sizes(self) -> tuple[Any, ...]:
        return tuple(slide.size for slide in self.slides)

    @property
    def positions(self) -> tuple[Any, ...]:
        return tuple(slide.positions for slide in self.slides)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(slide.kernel for slide in self.slides)

    def taps(self) -> Iterator[tuple[tuple[Any, ...], ...]]:
        """`Slide.taps` over all axes: three tuples of indices for each tap."""
        for parts in itertools.product(*(slide.taps() for slide in self.slides)):
            yield tuple(zip(*parts, strict=True))

    def channels(self, shape: Shape) -> Dim:
        return shape[-1 if self.channels_last else 1]

    def shape(self, leading: Dim, channels: Dim, spatial: Shape) -> Shape:
        """The shape of data or of a weight, in this layout."""
        return (leading, *spatial, channels) if self.channels_last else (leading, channels, *spatial)

    def from_layout(self, array: Array) -> Array:
        """A view with the channels on axis 1."""
        return namespace(array).moveaxis(array, -1, 1) if self.channels_last else array

    def to_layout(self, array: Array) -> Array:
        return namespace(array).moveaxis(array, 1, -1) if self.channels_last else array


def is_channels_last(layout: Layout) -> bool:
    return layout is not None and layout.endswith("C")


def span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def _slack(size: Dim, pad: int, span: int) -> Dim:
    """How far a window can move."""
    require(size + 2 * pad >= span, f"the kernel spans {span}, more than the size {size} with pad {pad}")
    return size + 2 * pad - span


def _spatial(data: Shape, layout: Layout) -> Shape:
    if layout is not None and len(layout) != len(data):
        raise InvalidInput(f"layout {layout} takes {len(layout)} dimensions, got shape {show(data)}")
    return data[1:-1] if is_channels_last(layout) else data[2:]


def _per_axis(name: str, values: Margins, kernel: Steps, default: int) -> Margins:
    if values and len(values) != len(kernel):
        raise InvalidInput(f"{name} must have {len(kernel)} value(s) as kernel {kernel} has, got {values}")
    return values or (default,) * len(kernel)


def _axes(
    data: Shape, layout: Layout, kernel: Steps, stride: Steps, dilate: Steps, pad: Margins
) -> list[Axis]:
    """The spatial axes, with defaults filled in."""
    if not 1 <= len(kernel) <= 3:
        raise InvalidInput(f"kernel must have 1 to 3 values, got {kernel}")
    if (farthest := max(*kernel, *stride, *dilate, *pad, 0)) > _FARTHEST:
        raise TooLarge(f"kernel, stride, dilate and pad can be at most {_FARTHEST:,}, got {farthest:,}")
    require_rank(data, f"for kernel {kernel}, data", len(kernel) + 2)
    steps = _per_axis("stride", stride, kernel, 1), _per_axis("dilate", dilate, kernel, 1)
    pad = _per_axis("pad", pad, kernel, 0)
    return [Axis(*row) for row in zip(_spatial(data, layout), kernel, *steps, pad, pad, strict=True)]
