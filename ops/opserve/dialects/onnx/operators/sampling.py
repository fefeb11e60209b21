"""Reading images between their pixels, at places that are data."""

from opserve.composites import interpolation
from opserve.composites.interpolation import Mode, Padding
from opserve.dialects.mxnet.operators.sampling.deformable import convolve_deformed
from opserve.dialects.onnx.operators.convolution import kernel_of
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.windows import slides_over
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import same
from opserve.primitives.layers.windows import Margins, Steps
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import sizes_of
from opserve.tracing.symbolic import numpy as np


@onnx_op("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: Mode = "linear", padding_mode: Padding = "zeros"
) -> Tensor:
    same(grid.shape[0], x.shape[0], "the batch sizes of the data and the grid")
    same(grid.shape[-1], x.ndim - 2, "the grid's last size and the number of spatial axes")
    return interpolation.on_grid(x, np.moveaxis(grid, -1, 1), mode, padding_mode, bool(align_corners))


@onnx_op("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *sizes = sizes_of(size)
    same(batch, theta.shape[0], "the batch sizes of theta and size")
    same(theta.shape[2] - 1, len(sizes), "the dimensions of theta and size")
    return np.moveaxis(interpolation.affine_grid(theta, sizes, bool(align_corners)), 1, -1)


@onnx_op("DeformConv")
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor = None,
    mask: Tensor = None,
    *,
    dilations: Steps = (),
    group: Positive = 1,
    kernel_shape: Steps = (),
    offset_group: Positive = 1,
    pads: Margins = (),
    strides: Steps = (),
) -> Tensor:
    same(x.shape[1], w.shape[1] * group, "the channels of the data and of the weight's groups")
    slides = slides_over(x.shape[2:], kernel_of(w, kernel_shape), strides, dilations, pads)
    return convolve_deformed(x, offset, mask, w, b, slides, group, offset_group)
