"""Convolution and Deconvolution. Each is the other's gradient with respect to the data."""

from typing import Any

from opserve.base.arrays import Array
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import Dim, Shape, exact_quotient
from opserve.primitives.layers.dense import layer_arguments
from opserve.primitives.layers.patches import convolve, convolve_transposed, correlate, patch_scratch
from opserve.primitives.layers.windows import Layout, Margins, Steps, Window, is_channels_last
from opserve.primitives.sums import sum_except


def _add_bias(output: Array, bias: Array, window: Window) -> Array:
    if bias is not None:
        output += bias.reshape(window.shape(1, len(bias), (1,) * len(window.slides)))
    return output


def _bias_grad(grad: Array, *, layout: Layout) -> Array:
    return sum_except(grad, -1 if is_channels_last(layout) else 1)


def _per_group(channels: Dim, num_filter: int, num_group: int) -> tuple[Dim, Dim]:
    return (
        exact_quotient(channels, num_group, f"with num_group={num_group}, the channels of data"),
        exact_quotient(num_filter, num_group, f"with num_group={num_group}, num_filter"),
    )


def _convolution_scratch(data: Shape, **kwargs: Any) -> int:
    window = Window.of_convolution(data, **kwargs)
    return patch_scratch(data[0], window.channels(data), window)


@builtin(
    "Convolution",
    whole_gradient=lambda: True,
    linear_in=["data", "weight"],
    traits=Traits(is_layer=True),
    keeps_rows=lambda: True,
    aliases=["Convolution_v1"],
    arguments=layer_arguments,
    scratch=_convolution_scratch,
)
def convolution(
    data: Array,
    weight: Array,
    bias: Array,
    *,
    kernel: Steps,
    num_filter: Positive,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    num_group: Positive = 1,
    no_bias: bool = False,
    layout: Layout = None,
) -> Array:
    """Slide filters over one to three spatial axes, without flipping them.

    `weight` is (num_filter, channels / num_group, *kernel). A channels-last layout applies to it too.
    """
    window = Window.of_convolution(data.shape, kernel, stride, dilate, pad, layout)
    return _add_bias(convolve(data, weight, window, num_group), bias, window)


@convolution.register_shape
def _(data: Shape, *, num_filter: int, num_group: int, **kwargs: Any) -> dict[str, Shape]:
    window = Window.of_convolution(data, **kwargs)
    channels, _ = _per_group(window.channels(data), num_filter, num_group)
    return {
        "weight": window.shape(num_filter, channels, window.kernel),
        "bias": (num_filter,),
        "output": window.shape(data[0], num_filter, window.positions),
    }


@convolution.gradient("data")
def _(grad: Array, weight: Array, data_shape: Shape, *, num_group: int, **kwargs: Any) -> Array:
    return convolve_transposed(grad, weight, Window.of_convolution(data_shape, **kwargs), num_group)


@convolution.gradient("weight")
def _(grad: Array, data: Array, *, num_group: int, **kwargs: Any) -> Array:
    return correlate(data, grad, Window.of_convolution(data.shape, **kwargs), num_group)


convolution.gradient("bias")(_bias_grad)


def _deconvolution_scratch(data: Shape, *, num_filter: int, **kwargs: Any) -> int:
    return patch_scratch(data[0], num_filter, Window.of_deconvolution(data, **kwargs))


@builtin(
    "Deconvolution",
    whole_gradient=lambda: True,
    linear_in=["data", "weight"],
    traits=Traits(is_layer=True),
    keeps_rows=lambda: True,
    arguments=layer_arguments,
    scratch=_deconvolution_scratch,
    differs="Right where an axis has both a stride and a dilation, which MXNet without oneDNN is not.",
)
def deconvolution(
    data: Array,
    weight: Array,
    bias: Array,
    *,
    kernel: Steps,
    num_filter: Positive,
    stride: Steps = (),
    dilate: Steps = (),
    pad: Margins = (),
    adj: Margins = (),
    target_shape: Margins = (),
    num_group: Positive = 1,
    no_bias: bool = True,
    layout: Layout = None,
) -> Array:
    """The transpose of a convolution. `weight` is (channels, num_filter / num_group, *kernel).

    `pad` trims both ends of the result and `adj` extends the far end; `target_shape` overrides both.
    """
    window = Window.of_deconvolution(data.shape, kernel, stride, dilate, pad, adj, target_shape, layout)
    return _add_bias(convolve_transposed(data, weight, window, num_group), bias, window)


@deconvolution.register_shape
def _(data: Shape, *, num_filter: int, num_group: int, **kwargs: Any) -> dict[str, Shape]:
    window = Window.of_deconvolution(data, **kwargs)
    _, filters = _per_group(window.channels(data), num_filter, num_group)
    return {
        "weight": window.shape(window.channels(data), filters, window.kernel),
        "bias": (num_filter,),
        "output": window.shape(data[0], num_filter, window.sizes),
    }


@deconvolution.gradient("data")
def _(grad: Array, weight: Array, data_shape: Shape, *, num_group: int, **kwargs: Any) -> Array:
    return convolve(grad, weight, Window.of_deconvolution(data_shape, **kwargs), num_group)


@deconvolution.gradient("weight")
def _(grad: Array, data: Array, *, num_group: int, **kwargs: Any) -> Array:
    return correlate(grad, data, Window.of_deconvolution(data.shape, **kwargs), num_group)


deconvolution.gradient("bias")(_bias_grad)
