"""UpSampling: by repeating pixels, or by a deconvolution of each channel."""

from typing import Any, Literal

from opserve.base.arrays import Array, namespace
from opserve.composites.derived import derived
from opserve.operators.call import applied
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Shape, exact_quotient, require_rank, same
from opserve.primitives.layers.convolution import deconvolution
from opserve.primitives.layers.patches import patch_scratch
from opserve.primitives.layers.windows import Window


def _arguments(sample_type: str, num_args: int) -> list[str]:
    # Files count a bilinear node's weight in num_args only if it was passed explicitly.
    return ["data", "weight"] if sample_type == "bilinear" else [f"arg{index}" for index in range(num_args)]


def _bilinear_window(scale: int) -> dict[str, Any]:
    return {"kernel": (2 * scale - scale % 2,) * 2, "stride": (scale,) * 2, "pad": (scale // 2,) * 2}


def _scratch(*inputs: Shape, scale: int, sample_type: str) -> int:
    if sample_type == "nearest":
        return 0
    data = inputs[0]
    return patch_scratch(data[0], data[1], Window.of_deconvolution(data, **_bilinear_window(scale)))


def _repeated(image: Array, height: int) -> Array:
    factor = height // image.shape[2]
    return image.repeat(factor, axis=3).repeat(factor, axis=2)


@derived(
    "UpSampling",
    keeps_rows=lambda: True,
    arguments=_arguments,
    reads=lambda sample_type: ["inputs"] if sample_type == "bilinear" else [],
    scratch=_scratch,
)
def upsampling(
    *inputs: Array,
    scale: Positive,
    sample_type: Literal["nearest", "bilinear"],
    num_filter: Count = 0,
    multi_input_mode: Literal["concat", "sum"] = "concat",
    num_args: Positive = 1,
    output_shape: Any,
) -> Array:
    """Enlarge images `scale` times.

    `nearest` repeats pixels. It brings any further inputs to the size of the first one's result, and joins
    their channels or adds them. `bilinear` deconvolves each channel with its own filter from `weight`.
    """
    if sample_type == "bilinear":
        channels = output_shape[1]
        return applied(
            deconvolution, *inputs, num_filter=channels, num_group=channels, **_bilinear_window(scale)
        )
    first, *others = (_repeated(image, output_shape[2]) for image in inputs)
    if multi_input_mode == "sum" or not others:
        return sum(others, first)
    return namespace(first).concatenate([first, *others], axis=1)


@upsampling.register_shape
def _(*inputs: Shape | None, scale: int, sample_type: str, multi_input_mode: str) -> dict[str, Shape]:
    first, *others = inputs
    if first is None:
        return {}
    require_rank(first, "data", 4)
    batch, channels = first[:2]
    height, width = first[2] * scale, first[3] * scale
    if sample_type == "bilinear":
        weight = (channels, 1, *Window.of_deconvolution(first, **_bilinear_window(scale)).kernel)
        return {"weight": weight, "output": (batch, channels, height, width)}
    for index, shape in enumerate(others, 1):
        if shape is None:
            return {}
        name = f"arg{index}"
        require_rank(shape, name, 4)
        batch = same(batch, shape[0], f"the batch sizes of arg0 and {name}")
        factor = exact_quotient(height, shape[2], f"for {name} to reach it, the output's height")
        same(width, shape[3] * factor, f"the output's width and that of {name} at the same scale")
        if multi_input_mode == "sum":
            channels = same(channels, shape[1], f"the channels of arg0 and {name}")
        else:
            channels += shape[1]
    return {"output": (batch, channels, height, width)}
