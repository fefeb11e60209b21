"""UpSampling: by repeating pixels, or by a deconvolution of each channel."""

from collections.abc import Sequence
from typing import Any, Literal

from opserve.base.arrays import Array, namespace, widened
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.shapes import Shape, exact_quotient, require_rank, same
from opserve.primitives.layers.patches import convolve, convolve_transposed, correlate, patch_scratch
from opserve.primitives.layers.windows import Window


def _arguments(sample_type: str, num_args: int) -> list[str]:
    # Files count a bilinear node's weight in num_args only if it was passed explicitly.
    return ["data", "weight"] if sample_type == "bilinear" else [f"arg{index}" for index in range(num_args)]


def _bilinear_window(data: Shape, scale: int) -> Window:
    kernel, pad = 2 * scale - scale % 2, scale // 2
    return Window.of_deconvolution(data, kernel=(kernel, kernel), stride=(scale, scale), pad=(pad, pad))


def _scratch(*inputs: Shape, scale: int, sample_type: str) -> int:
    data = inputs[0]
    return patch_scratch(data[0], data[1], _bilinear_window(data, scale)) if sample_type == "bilinear" else 0


def _factor(size: int, upsampled: int) -> int:
    return upsampled // size


def _repeated(image: Array, height: int) -> Array:
    factor = _factor(image.shape[2], height)
    return image.repeat(factor, axis=3).repeat(factor, axis=2)


@builtin("UpSampling", keeps_rows=lambda: True, arguments=_arguments, scratch=_scratch)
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
    if 0 in output_shape:
        return namespace(inputs[0]).zeros(output_shape, inputs[0].dtype)
    if sample_type == "bilinear":
        data, weight = inputs
        return convolve_transposed(data, weight, _bilinear_window(data.shape, scale), len(weight))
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
        weight = (channels, 1, *_bilinear_window(first, scale).kernel)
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


@upsampling.gradient(when=lambda sample_type: sample_type == "nearest")
def _(grad: Array, inputs_shape: Sequence[Any], *, multi_input_mode: str) -> list[Array]:
    if not grad.size:
        return []
    grads, start = [], 0
    for batch, channels, height, width in inputs_shape:
        factor = _factor(height, grad.shape[2])
        own = widened(grad[:, start : start + channels])
        rows = own.reshape(batch, channels, height, factor, width * factor).sum(axis=3)
        grads.append(rows.reshape(batch, channels, height, width, factor).sum(axis=4))
        start += channels if multi_input_mode == "concat" else 0
    return grads


@upsampling.gradient(when=lambda sample_type: sample_type == "bilinear")
def _(grad: Array, *inputs: Array, scale: int, wrt: Sequence[str]) -> tuple[Array, Array]:
    if not grad.size:
        return None, None
    data, weight = inputs
    window, groups = _bilinear_window(data.shape, scale), len(weight)
    return (
        convolve(grad, weight, window, groups) if "data" in wrt else None,
        correlate(grad, data, window, groups) if "weight" in wrt else None,
    )
