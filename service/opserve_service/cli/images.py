"""A JPEG or PNG file as a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from opserve.base.arrays import Array, DType, is_text, shown
from opserve.base.bare import fitted
from opserve.base.errors import InvalidInput

ENDINGS = (".jpg", ".jpeg", ".png")
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}  # the likeliest count of channels first
_DEEP_STEP = 257  # from 255 to 65,535


@dataclass
class Preparation:
    """A pixel becomes `(value - mean) * scale`, where a value is from 0 to 255."""

    size: Sequence[int] = ()  # height and width, or one number for both
    mean: Sequence[float] = ()
    scale: Sequence[float] = ()
    bgr: bool = False

    def read(self, path: str, shape: Any, dtype: Any) -> Array:
        """A batch of one, with channels first unless the input's shape, if it has one, says otherwise."""
        shape, dtype = [None] * 4 if shape is None else shape, np.dtype(dtype)
        if len(shape) not in (3, 4) or is_text(dtype):
            raise InvalidInput(f"{path}: an image needs an input of numbers, with 3 or 4 dimensions")
        if len(self.size) > 2 or min(self.size, default=1) < 1:
            raise InvalidInput("--size takes H,W, or one number for both")
        dims = [size if isinstance(size, int) else None for size in shape[-3:]]
        is_last, channels = _layout(shape, dims, dtype)
        sizes = [*self.size, *self.size][:2] or (dims[:2] if is_last else dims[1:])
        pixels = _pixels(path, _MODES.get(channels, "RGB"), sizes, dtype)
        count = pixels.shape[2]
        if self.bgr and count > 1:
            pixels = pixels[..., [2, 1, 0, 3][:count]]
        if {len(self.mean), len(self.scale)} - {0, 1, count}:
            raise InvalidInput(f"--mean and --scale take one number, or one for each of {count} channels")
        pixels = (pixels - (self.mean or 0.0)) * (self.scale or 1.0)
        try:
            pixels = fitted(pixels if is_last else pixels.transpose(2, 0, 1), dtype)
        except InvalidInput as error:
            raise InvalidInput(
                f"{path}: {error}; --mean and --scale must make the pixels fit {shown(dtype)}"
            ) from None
        return pixels if len(shape) == 3 else pixels[None]


def _layout(shape: Sequence[Any], dims: Sequence[int | None], dtype: DType) -> tuple[bool, int]:
    """Whether the channels are last, and how many there are. One first channel is also a batch of one."""
    names = [str(dim).lower() for dim in shape[-3:]]
    if len(shape) == 3 and (names[0] == "n" or "batch" in names[0]):
        return False, 1
    for count in _MODES:
        if count in (dims[0], dims[2]):
            return dims[0] != count, count
    for place in 0, 2:
        if names[place] == "c" or "channel" in names[place]:
            return place == 2, 3
    return (False, 1) if len(shape) == 3 else (dtype == "uint8", 3)


def _pixels(path: str, mode: str, sizes: Sequence[int | None], dtype: DType) -> Array:
    """The picture as a viewer shows it: upright and, unless the model takes its alpha, on white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (UnidentifiedImageError, Image.DecompressionBombError, SyntaxError, OSError) as error:
        raise InvalidInput(f"{path} is not a whole JPEG or PNG file: {error}") from None
    size = sizes[1] or image.width, sizes[0] or image.height
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's other modes would cut off at 255
        grey = np.asarray(image.convert("F").resize(size, Image.Resampling.BILINEAR), "float64")
        step = 1 if dtype == "uint16" else _DEEP_STEP
        planes = np.dstack([*[grey] * 3, np.full_like(grey, 255 * _DEEP_STEP)][: len(mode)]) / step
        return planes if dtype.kind in "fc" else planes.round()
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.asarray(image.convert(mode).resize(size, Image.Resampling.BILINEAR)))
