"""Operators on the patches of images."""

from itertools import product as combinations
from typing import Annotated, TypeAlias

import msgspec

from opserve.base.errors import InvalidInput, TooLarge
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.classic.common import arange, require_floats, require_shape, zeros
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import exact_quotient, product, require, require_rank
from opserve.primitives.layers.windows import Margins, Steps, Window
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np

_FARTHEST_SHIFT = 32  # in steps. Each pair of shifts is traced
_Margin: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**20)]


@composite("Correlation")
def correlation(
    data1: Tensor,
    data2: Tensor,
    *,
    kernel_size: Positive = 1,
    max_displacement: Count = 1,
    stride1: Positive = 1,
    stride2: Positive = 1,
    pad_size: _Margin = 0,
    is_multiply: bool = True,
) -> Tensor:
    """FlowNet's cost volume: for each shift of `data2`, its patches' mean product with those of `data1`.

    Shifts are `stride2` apart, and patches `stride1`. Without `is_multiply`, it is the mean distance.
    """
    require_floats(data1=data1, data2=data2)
    require_rank(data1.shape, "data1", 4)
    require_shape(data2, "data2", data1.shape)
    if kernel_size % 2 == 0:
        raise InvalidInput(f"kernel_size must be odd, got {kernel_size}")
    if (reach := max_displacement // stride2) > _FARTHEST_SHIFT:
        raise TooLarge(f"max_displacement can be at most {_FARTHEST_SHIFT} times stride2")
    height, width = (size + 2 * (pad_size - max_displacement) for size in data1.shape[2:])
    for size in height, width:
        require(size >= kernel_size, "the padded images are too small for the kernel and the displacement")
    first, second = (np.pad(x, [(0, 0)] * 2 + [(pad_size, pad_size)] * 2) for x in (data1, data2))

    def shifted(images: Tensor, down: int, right: int) -> Tensor:
        top, left = max_displacement + down * stride2, max_displacement + right * stride2
        return images[:, :, top : top + height, left : left + width]

    fixed = shifted(first, 0, 0)
    moved = (shifted(second, *shift) for shift in combinations(range(-reach, reach + 1), repeat=2))
    costs = np.stack([(fixed * x if is_multiply else abs(fixed - x)).mean(1) for x in moved], 1)
    if kernel_size == 1:
        return costs[:, :, ::stride1, ::stride1]
    return apply("Pooling", costs, kernel=(kernel_size,) * 2, stride=(stride1,) * 2, pool_type="avg")


def _places(window: Window) -> Tensor:
    """(taps, positions): where each tap lies in the flattened, padded image."""
    places: Tensor = np.zeros((1, 1), "int64")
    for slide in window.slides:
        taps = arange(slide.kernel)[:, None] * slide.dilation
        along = taps + arange(slide.positions) * slide.stride
        joined = as_stand_in(places)[:, None, :, None] * (slide.size + 2 * slide.before) + along[:, None]
        places = joined.reshape(product(joined.shape[:2]), product(joined.shape[2:]))
    return places


@composite("im2col")
def im2col(
    data: Tensor, *, kernel: Steps, stride: Steps = (), dilate: Steps = (), pad: Margins = ()
) -> Tensor:
    """The patches that a convolution would read, as (batch, channels × taps, positions)."""
    window = Window.of_convolution(data.shape, kernel, stride, dilate, pad)
    padded = np.pad(data, [(0, 0)] * 2 + [(slide.before, slide.before) for slide in window.slides])
    patches = padded.reshape(*data.shape[:2], product(padded.shape[2:]))[:, :, _places(window)]
    return patches.reshape(data.shape[0], product(patches.shape[1:3]), patches.shape[3])


@composite("col2im")
def col2im(
    data: Tensor,
    *,
    output_size: Steps,
    kernel: Steps,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
) -> Tensor:
    """Images to which the patches of `im2col` are added, each where it would have come from."""
    require_floats(data=data)
    require_rank(data.shape, "data", 3)
    window = Window.of_convolution((1, 1, *output_size), kernel, stride, dilate, pad)
    planes = data.shape[0], exact_quotient(data.shape[1], product(kernel), "data's second dimension")
    require_shape(data, "data", (*data.shape[:2], product(window.positions)))
    padded, places = [slide.size + 2 * slide.before for slide in window.slides], _places(window)
    images = zeros((*planes, product(padded)), data.dtype)
    np.add.at(images, (..., places), data.reshape(*planes, *places.shape))
    inside = (slice(slide.before, slide.before + slide.size) for slide in window.slides)
    return images.reshape(*planes, *padded)[..., *inside]
