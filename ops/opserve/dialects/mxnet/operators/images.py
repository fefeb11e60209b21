"""Gluon's image transforms, which some models carry as their first layers."""

from opserve.base.arrays import FLOAT32, Array, Namespace
from opserve.base.errors import InvalidInput
from opserve.composites.derived import derived
from opserve.operators.shapes import Shape, same, show


def _require_images(data: Shape) -> None:
    if len(data) not in (3, 4):
        raise InvalidInput(f"data must be an image or a batch of images, got shape {show(data)}")


@derived("_image_to_tensor", accepts="numbers", dtypes=lambda: FLOAT32, differs="Has a true gradient.")
def to_tensor(data: Array, *, xp: Namespace) -> Array:
    """From HWC or NHWC pixels in 0 to 255, float32 CHW or NCHW in 0 to 1."""
    _require_images(data.shape)
    return xp.moveaxis(data.astype(FLOAT32) / 255, -1, -3)


@derived("_image_normalize", differs="Takes any number of channels; MXNet takes 1 or 3.")
def normalize(
    data: Array, *, mean: tuple[float, ...] = (0.0,), std: tuple[float, ...] = (1.0,), xp: Namespace
) -> Array:
    """`(data - mean) / std` on CHW or NCHW images, with one value for each channel or one for all."""
    shift, scale = (xp.asarray(values, data.dtype).reshape(-1, 1, 1) for values in (mean, std))
    return (data - shift) / scale


@normalize.register_shape
def _(data: Shape, *, mean: tuple[float, ...], std: tuple[float, ...]) -> Shape:
    _require_images(data)
    for name, values in ("mean", mean), ("std", std):
        if len(values) != 1:
            same(len(values), data[-3], f"the length of {name} and data's number of channels")
    return data
