"""Images at another size, along a grid, and in regions, where runtimes have a node or need another way."""

from typing import Any

from opserve.base.arrays import widened
from opserve.base.specs import Spec
from opserve.composites.interpolation import on_grid
from opserve.dialects.mxnet.operators.sampling.regions import whole_pixel_weights
from opserve.dialects.mxnet.operators.sampling.resize import interpolate
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.rules.core import shaped_like
from opserve.dialects.onnx.files.rules.layers import has_kernels, window_sums
from opserve.dialects.onnx.files.rules.own_code import own_code
from opserve.operators.call import Call
from opserve.operators.shapes import Dim, Shape, exact_quotient
from opserve.operators.solver import has_holes
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply, as_stand_in
from opserve.tracing.symbolic import numpy as np


def _repeated(image: Tensor, like: Shape) -> Tensor:
    factor = exact_quotient(like[2], image.shape[2], "the output's height")
    if factor == 1:
        return image
    if not has_kernels(image):
        return image.repeat(factor, 3).repeat(factor, 2)
    scales = as_stand_in([1, 1, factor, factor]).astype("float32")
    result = emit(
        "Resize", image, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
    return shaped_like(result, Spec((*image.shape[:2], *like[2:]), image.dtype))


@exports("UpSampling")
def upsampling(*inputs: Tensor, sample_type: str, multi_input_mode: str, call: Call, outputs: Any) -> Tensor:
    if sample_type == "bilinear":
        return own_code(*inputs, call=call, outputs=outputs)
    images = [_repeated(image, outputs[0].shape) for image in inputs]
    return sum(images[1:], images[0]) if multi_input_mode == "sum" else np.concatenate(images, 1)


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
        return interpolate(interpolate(data, 2, sizes[2], align_corners), 3, sizes[3], align_corners)
    places = "align_corners" if align_corners else "pytorch_half_pixel"
    resized = emit("Resize", data, None, None, sizes, mode="linear", coordinate_transformation_mode=places)
    return shaped_like(resized, outputs[0])


@exports("BilinearSampler")
def bilinear_sampler(data: Tensor, grid: Tensor) -> Tensor:
    if not has_kernels(data):
        return on_grid(data, grid, "linear", "zeros", align_corners=True)
    return emit("GridSample", data, np.moveaxis(grid, 1, -1), align_corners=1)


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


@exports("_contrib_PSROIPooling")
def ps_roi_pooling(
    data: Tensor, rois: Tensor, *, spatial_scale: float, output_dim: int, pooled_size: int, group_size: int
) -> Tensor:
    """The images are stacked along the height, so that none is copied for each of its regions."""
    data, bins, groups = widened(data), pooled_size, group_size or pooled_size
    (batch, _, height, width), count = data.shape, rois.shape[0]
    weights = whole_pixel_weights(rois, data.shape, data.dtype, bins, spatial_scale)
    rows, columns = (x.swapaxes(0, 1) for x in weights)
    is_home = rois[:, :1].astype("int64") == np.arange(batch)
    rows = (rows[:, :, None] * is_home[..., None]).reshape(bins, 1, count, batch * height)
    chosen = np.arange(bins) * groups // bins
    planes = data.reshape(batch, output_dim, groups, groups, height, width).transpose(2, 3, 0, 4, 1, 5)
    pooled = window_sums(
        lambda x: (rows @ x).reshape(bins, bins, count, output_dim, width) @ columns[..., None],
        planes[chosen][:, chosen].reshape(bins, bins, batch * height, output_dim * width),
    )
    return pooled[..., 0].transpose(2, 3, 0, 1)
