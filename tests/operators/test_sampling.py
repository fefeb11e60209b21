"""Where the sampling operators differ from MXNet or go beyond it, and bad calls."""

import numpy as np
import pytest

from opserve.base.errors import OpserveError, TooLarge
from opserve.base.limits import limits
from opserve.dialects.mxnet.operators.sampling.deformable import deformable_convolution
from opserve.dialects.mxnet.operators.sampling.regions import ps_roi_pooling, roi_align, roi_pooling
from opserve.dialects.mxnet.operators.sampling.resize import adaptive_avg_pooling, bilinear_resize
from opserve.dialects.mxnet.operators.sampling.warp import bilinear_sampler, grid_generator
from opserve.operators.call import Call
from opserve.operators.registry import registry

IMAGE = np.ones((1, 1, 4, 6), "float32")
BIN = {"pooled_size": (1, 1), "spatial_scale": 1}


def test_an_axis_can_be_scaled_alone():
    assert bilinear_resize(IMAGE, height=3, scale_width=2).shape == (1, 1, 3, 12)
    assert bilinear_resize(IMAGE, width=3, scale_height=2).shape == (1, 1, 8, 3)


def test_a_scaled_name_is_a_formula_only_where_that_is_exact():
    call = Call(bilinear_resize, {"scale_height": 2, "scale_width": 0.7})
    *_, height, width = call.infer([(1, 1, "H", "W")]).outputs[0]
    assert (str(height), width) == ("2 * H", None)


@pytest.mark.parametrize(
    ("pool", "kwargs"),
    [(roi_pooling, BIN), (roi_align, BIN), (ps_roi_pooling, BIN | {"pooled_size": 1, "output_dim": 1})],
)
def test_regions_outside_the_images_give_zeros(pool, kwargs):
    rois = [[-1, 0, 0, 2, 2], [0, 0, 0, 2, 2], [1, 0, 0, 2, 2], [0, 20, 20, 22, 22]]
    np.testing.assert_allclose(pool(IMAGE, rois, **kwargs).ravel(), [0, 1, 0, 0], rtol=1e-6)


def test_a_vast_region_is_refused_before_it_is_sampled(monkeypatch):
    monkeypatch.setattr(limits, "memory", 2**20)
    with pytest.raises(TooLarge):
        roi_align(IMAGE, [[0, 0, 0, 1e7, 1e7]], **BIN)


def test_points_far_outside_read_nothing_of_the_image():
    grid = np.float32([1e30, -1e30]).reshape(1, 2, 1, 1)
    assert bilinear_sampler(IMAGE * np.inf, grid).item() == 0


@pytest.mark.parametrize(
    ("operator", "inputs", "kwargs", "message"),
    [
        (bilinear_resize, [IMAGE], {"mode": "odd_scale"}, "needs both scale_height and scale_width"),
        (bilinear_resize, [IMAGE[:, :, :0]], {}, "height and width must be at least 1, got 0"),
        (adaptive_avg_pooling, [IMAGE], {"output_size": (1, 2, 3)}, "one size, or a height and a width"),
        (grid_generator, [np.ones((1, 6))], {"transform_type": "affine"}, "needs a positive target_shape"),
        (roi_pooling, [IMAGE, [[0, 0, 0, np.nan, 1]]], BIN, "rois must be finite"),
        (roi_align, [IMAGE, [[0, 0, 1, 1]]], BIN, r"rois must have shape \(1, 5\), got \(1, 4\)"),
    ],
)
def test_bad_calls(operator, inputs, kwargs, message):
    with pytest.raises(OpserveError, match=message):
        operator(*inputs, **kwargs)


def test_onnxs_zero_padding_reads_nothing_of_the_image_either():
    grid = np.float32([3, -3]).reshape(1, 1, 1, 2)
    assert registry.builtins["onnx::GridSample"](IMAGE * np.inf, grid, opset=20).item() == 0


def test_an_unmoved_tap_has_the_slope_towards_the_next_pixel():
    """Training starts from offsets of zero. At the last pixel, nothing is further on."""
    data, weight = np.float32([[[[1, 4, 9]]]]), np.ones((1, 1, 1, 1), "float32")
    call = Call(deformable_convolution, {"kernel": (1, 1), "num_filter": 1, "no_bias": True})
    _, moves, _ = call.backward([np.ones_like(data)], [data, np.zeros((1, 2, 1, 3), "float32"), weight])
    assert moves[0, :, 0].tolist() == [[0, 0, 0], [3, 5, 0]]
