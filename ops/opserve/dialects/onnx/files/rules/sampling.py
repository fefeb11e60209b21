"""Images at another size, along a grid, in regions, and under moved taps."""

from typing import Any

from opserve.base.arrays import widened
from opserve.base.specs import Spec
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.layers import has_kernels, window_sums
from opserve.dialects.onnx.operators.sampling import deform_conv, grid_sample, taps_around
from opserve.dialects.onnx.operators.windows import tap_places
from opserve.operators.call import Call
from opserve.operators.shapes import Dim, Shape, exact_quotient
from opserve.operators.solver import has_holes
from opserve.primitives.layers.windows import Window
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


def _repeated(image: Tensor, like: Shape) -> Tensor:
    factor = exact_quotient(like[2], image.shape[2], "the output's height")
    if factor == 1:
        return image
    if not has_kernels(image):
        rows, columns = (np.arange(size) // factor for size in like[2:])
        return image[:, :, rows][..., columns]
    scales = as_stand_in([1, 1, factor, factor]).astype("float32")
    result = emit(
        "Resize", image, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    return shaped_like(result, Spec((*image.shape[:2], *like[2:]), image.dtype))


@exports("UpSampling")
def upsampling(*inputs: Tensor, scale: int, sample_type: str, multi_input_mode: str, outputs: Any) -> Tensor:
    if sample_type == "bilinear":
        channels, _, *kernel = inputs[1].shape
        window = {"kernel": kernel, "stride": (scale,) * 2, "pad": (scale // 2,) * 2}
        return apply("Deconvolution", *inputs, num_filter=channels, num_group=channels, **window)
    images = [_repeated(image, outputs[0].shape) for image in inputs]
    return sum(images[1:], images[0]) if multi_input_mode == "sum" else np.concatenate(images, 1)


def _interpolated(data: Tensor, axis: int, size: Tensor, align_corners: bool) -> Tensor:
    old, new = (as_stand_in(x).astype(data.dtype) for x in (data.shape[axis], size))
    pixels = apply("np::count_to", size).astype(data.dtype)
    places = (
        pixels * ((old - 1) / np.maximum(new - 1, 1)) if align_corners else (pixels + 0.5) * (old / new) - 0.5
    )
    taps = taps_around(np.where(new > 1, places, 0), data.shape[axis], "linear", "border")
    before, after = (data.take(at, axis) * (share[:, None] if axis == 2 else share) for at, share in taps)
    return before + after


def _new_size(old: Dim, new: Dim, scale: float, mode: str) -> Tensor:
    if not has_holes(new):
        return as_stand_in([new])
    odd = old % 2 if mode == "odd_scale" else 0
    return (as_stand_in([old - odd]).astype("float32") * scale).astype("int64") + odd


@exports("_contrib_BilinearResize2D")
def bilinear_resize(data: Tensor, *_like: Tensor, align_corners: bool, call: Call, outputs: Any) -> Tensor:
    scales = [1, 1, call.kwargs["scale_height"], call.kwargs["scale_width"]]
    axes = zip(data.shape, outputs[0].shape, scales, strict=True)
    sizes = np.concatenate([_new_size(*axis, call.kwargs["mode"]) for axis in axes])
    if not has_kernels(data):
        return _interpolated(_interpolated(data, 2, sizes[2], align_corners), 3, sizes[3], align_corners)
    places = "align_corners" if align_corners else "pytorch_half_pixel"
    resized = emit("Resize", data, None, None, sizes, mode="linear", coordinate_transformation_mode=places)
    return shaped_like(resized, outputs[0])


@exports("BilinearSampler")
def bilinear_sampler(data: Tensor, grid: Tensor) -> Tensor:
    grid = np.moveaxis(grid, 1, -1)
    if not has_kernels(data):
        return grid_sample(data, grid, align_corners=1)
    return emit("GridSample", data, grid, align_corners=1)


@exports("GridGenerator")
def grid_generator(data: Tensor, *, transform_type: str, outputs: Any) -> Tensor:
    data, (batch, _, height, width) = widened(data), outputs[0].shape
    if transform_type == "affine":
        x, y = (np.linspace(-1, 1, size, dtype=data.dtype) for size in (width, height))
        matrices = data.reshape(batch, 2, 3, 1, 1)
        return matrices[:, :, 0] * x + (matrices[:, :, 1] * y[:, None] + matrices[:, :, 2])
    x, y = (np.arange(size).astype(data.dtype) for size in (width, height))
    halves = as_stand_in([width - 1, height - 1]).astype(data.dtype)[:, None, None] / 2
    return np.stack([data[:, 0] + x, data[:, 1] + y[:, None]], 1) / halves - 1


@exports("SpatialTransformer")
def spatial_transformer(data: Tensor, loc: Tensor, *, target_shape: tuple[int, int]) -> Tensor:
    grid = apply("GridGenerator", widened(loc), transform_type="affine", target_shape=target_shape)
    return bilinear_sampler(widened(data), grid)


def _images(rois: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
    """Each region's image, or 0 if there is no such image; and whether there is, shaped like a result."""
    images = rois[:, 0].astype("int64")
    exists = (images >= 0) & (images < data.shape[0])
    return np.where(exists, images, 0), exists[:, None, None, None]


@exports("ROIPooling")
def roi_pooling(data: Tensor, rois: Tensor, *, pooled_size: tuple[int, int], spatial_scale: float) -> Tensor:
    if not has_kernels(data):
        no_form("runtimes have MaxRoiPool only in float32")
    images, exists = _images(rois, data)
    rows = np.concatenate([images[:, None].astype("float32"), rois[:, 1:].astype("float32")], 1)
    pooled = emit("MaxRoiPool", widened(data), rows, pooled_shape=pooled_size, spatial_scale=spatial_scale)
    return np.where(exists, pooled, 0)


@exports("_contrib_ROIAlign")
def roi_align(
    data: Tensor, rois: Tensor, *, pooled_size: tuple[int, int], call: Call, outputs: Any
) -> Tensor:
    data, kwargs, (images, exists) = widened(data), call.kwargs, _images(rois, data)
    pooled = emit(
        "RoiAlign",
        data,
        rois[:, 1:].astype(data.dtype, copy=False),
        images,
        coordinate_transformation_mode="half_pixel" if kwargs["aligned"] else "output_half_pixel",
        output_height=pooled_size[0],
        output_width=pooled_size[1],
        sampling_ratio=max(kwargs["sample_ratio"], 0),
        spatial_scale=kwargs["spatial_scale"],
    )
    if kwargs["position_sensitive"]:  # each bin is taken from its own channels
        shape, bins = outputs[0].shape, pooled_size[0] * pooled_size[1]
        pooled = pooled.reshape(*shape[:2], bins * bins)[..., :: bins + 1].reshape(shape)
    return np.where(exists, pooled, 0)


def _bin_weights(span: Tensor, bins: int, size: Dim, scale: float) -> Tensor:
    """Along one axis, as (bins, regions, pixels)."""
    first, last = np.trunc(span + np.copysign(0.5, span)).T[..., None]
    start, end = first * scale, (last + 1) * scale
    edges = (
        np.arange(bins + 1, dtype=span.dtype)[:, None, None] * (np.maximum(end - start, 0.1) / bins) + start
    )
    pixels = np.arange(size).astype(span.dtype)
    inside = ((pixels >= np.floor(edges[:-1])) & (pixels < np.ceil(edges[1:]))).astype(span.dtype)
    return inside / np.maximum(inside.sum(2, keepdims=True), 1)


@exports("_contrib_PSROIPooling")
def ps_roi_pooling(
    data: Tensor, rois: Tensor, *, spatial_scale: float, output_dim: int, pooled_size: int, group_size: int
) -> Tensor:
    """The images are stacked along the height, so that none is copied for each of its regions."""
    data, bins, groups = widened(data), pooled_size, group_size or pooled_size
    (batch, _, height, width), count = data.shape, rois.shape[0]
    rois = rois.astype(np.promote_types(rois.dtype, data.dtype), copy=False)
    rows = _bin_weights(rois[:, 2::2], bins, height, spatial_scale)
    columns = _bin_weights(rois[:, 1::2], bins, width, spatial_scale)
    is_home = rois[:, :1].astype("int64") == np.arange(batch)
    rows = (rows[:, :, None] * is_home[..., None]).reshape(bins, 1, count, batch * height)
    chosen = np.arange(bins) * groups // bins
    planes = data.reshape(batch, output_dim, groups, groups, height, width).transpose(2, 3, 0, 4, 1, 5)
    pooled = window_sums(
        lambda x: (rows @ x).reshape(bins, bins, count, output_dim, width) @ columns[..., None],
        planes[chosen][:, chosen].reshape(bins, bins, batch * height, output_dim * width),
    )
    return pooled[..., 0].transpose(2, 3, 0, 1)


def _clamping(offset: Tensor, window: Window, groups: int) -> Tensor:
    """Offsets with which a fading read takes the last pixel in full up to the edge, and zero beyond it."""
    moves = widened(offset).reshape(offset.shape[0], groups, *window.kernel, 2, *window.positions)
    clamped = []
    for axis, (start, size) in enumerate(zip(tap_places(window.slides), window.sizes, strict=True)):
        start = start.astype(moves.dtype)
        place = moves[:, :, :, :, axis] + start
        clamped.append(np.where((place >= 0) & (place < size), np.minimum(place, size - 1), -1) - start)
    return np.stack(clamped, 4).reshape(offset.shape)


@exports("_contrib_DeformableConvolution", "_contrib_ModulatedDeformableConvolution")
def deformable_convolution(*inputs: Tensor, num_group: int, num_deformable_group: int, call: Call) -> Tensor:
    """Spelled out, since few runtimes have DeformConv."""
    named = {name: widened(x) for name, x in zip(call.inputs, inputs, strict=True)}
    data, offset, mask = named["data"], named["offset"], named.get("mask")
    window = Window.of_convolution(data.shape, **call.kwargs)
    return deform_conv(
        data,
        named["weight"],
        _clamping(offset, window, num_deformable_group) if mask is None else offset,
        named.get("bias"),
        mask,
        dilations=tuple(slide.dilation for slide in window.slides),
        group=num_group,
        offset_group=num_deformable_group,
        pads=tuple(slide.before for slide in window.slides) * 2,
        strides=tuple(slide.stride for slide in window.slides),
    )
