"""Convolution and its two transposes as matrix products (im2col), a bounded block at a time.

An image is (batch, channels, *sizes), features are (batch, filters, *positions) and a weight is
(filters, channels / groups, *kernel), each in the window's layout.
"""

import math
from collections.abc import Iterator
from typing import Any

from opserve.base.arrays import Array, namespace, widened
from opserve.primitives.layers.windows import Window

_BLOCK = 1 << 22  # elements of patches at a time, unless one row of positions has more


def convolve(image: Array, weight: Array, window: Window, groups: int) -> Array:
    """The features of an image."""
    image, weight = window.from_layout(image), widened(window.from_layout(weight))
    features = namespace(image).zeros((len(image), len(weight), *window.positions), weight.dtype)
    matrices = _filter_matrices(weight, groups)
    for samples, rows, part in _blocks(len(image), image.shape[1], window):
        block = features[samples, :, rows].swapaxes(0, 1)
        block[...] = _matmul(matrices, _patches(image[samples], part, groups)).reshape(block.shape)
    return window.to_layout(features)


def convolve_transposed(features: Array, weight: Array, window: Window, groups: int) -> Array:
    """The image to which each position adds its filters, weighted by its features."""
    features, weight = window.from_layout(features), widened(window.from_layout(weight))
    channels = weight.shape[1] * groups
    image = namespace(features).zeros((len(features), channels, *window.sizes), weight.dtype)
    matrices = _filter_matrices(weight, groups).swapaxes(1, 2)
    for samples, rows, part in _blocks(len(image), channels, window):
        block = image[samples].swapaxes(0, 1)
        patches = _matmul(matrices, _feature_matrices(features[samples, :, rows], groups))
        patches = patches.reshape(channels, *part.kernel, block.shape[1], *part.positions)
        for tap, positions, elements in part.taps():
            block[:, :, *elements] += patches[:, *tap, :, *positions]
    return window.to_layout(image)


def correlate(image: Array, features: Array, window: Window, groups: int) -> Array:
    """The sum of all patches, weighted by their features: the gradient of a weight."""
    image, features = window.from_layout(image), widened(window.from_layout(features))
    shape = (features.shape[1], image.shape[1] // groups, *window.kernel)
    total = namespace(image).zeros(shape, features.dtype)
    for samples, rows, part in _blocks(len(image), image.shape[1], window):
        patches = _patches(image[samples], part, groups).swapaxes(1, 2)
        total += _matmul(_feature_matrices(features[samples, :, rows], groups), patches).reshape(shape)
    return window.to_layout(total)


def patch_scratch(batch: Any, channels: Any, window: Window) -> int:
    """The elements in the largest block of patches."""
    row = _row_size(channels, window)
    return int(min(batch * window.positions[0] * row, max(_BLOCK, row)))


def _row_size(channels: int, window: Window) -> int:
    return channels * math.prod(window.kernel + window.positions[1:])


def _blocks(batch: int, channels: int, window: Window) -> Iterator[tuple[slice, slice, Window]]:
    """Several samples, or some rows of positions in one, with the window over just those rows."""
    if not channels * math.prod(window.positions):
        return  # there are no patches, however many taps the kernel has
    outer, *inner = window.slides
    rows = max(1, _BLOCK // _row_size(channels, window))
    samples = max(1, rows // outer.positions)
    for sample in range(0, batch, samples):
        for row in range(0, outer.positions, rows):
            count = min(rows, outer.positions - row)
            part = outer._replace(positions=count, before=outer.before - row * outer.stride)
            yield slice(sample, sample + samples), slice(row, row + count), Window((part, *inner))


def _patches(image: Array, window: Window, groups: int) -> Array:
    """For each group, a matrix with a column per sample and position."""
    image = image.swapaxes(0, 1)
    channels, batch = image.shape[:2]
    dtype = namespace(image).promote_types(image.dtype, "float32")
    patches = namespace(image).zeros((channels, *window.kernel, batch, *window.positions), dtype)
    for tap, positions, elements in window.taps():
        patches[:, *tap, :, *positions] = image[:, :, *elements]
    depth = channels // groups * math.prod(window.kernel)
    return patches.reshape(groups, depth, batch * math.prod(window.positions))


def _feature_matrices(features: Array, groups: int) -> Array:
    batch, filters, *positions = features.shape
    return widened(features).swapaxes(0, 1).reshape(groups, filters // groups, batch * math.prod(positions))


def _filter_matrices(weight: Array, groups: int) -> Array:
    return weight.reshape(groups, len(weight) // groups, math.prod(weight.shape[1:]))


def _matmul(left: Array, right: Array) -> Array:
    # Depthwise layers give outer products, for which NumPy's matmul leaves BLAS for a slow loop.
    return left * right if left.shape[-1] == 1 else left @ right
