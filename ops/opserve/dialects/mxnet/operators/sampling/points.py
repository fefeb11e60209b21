"""Bilinear interpolation at arbitrary points, and its gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from opserve.base.arrays import Array, namespace
from opserve.base.limits import limits


class _Corner(NamedTuple):
    """One of the four pixels around each point."""

    pixel: Array  # its row in a table of all pixels
    y_weight: Array
    x_weight: Array
    y_slope: int  # of `y_weight`
    x_slope: int

    @property
    def weight(self) -> Array:
        return self.y_weight * self.x_weight


class Between(NamedTuple):
    """Places along one axis, each between two pixels. The pixel `size`, past the last, counts as zero."""

    before: Array
    after: Array
    share: Array  # of `after`
    size: int

    @classmethod
    def fading(cls, place: Array, size: int) -> Self:
        """Every pixel outside the image is zero."""
        xp = namespace(place)
        floor = xp.floor(place)
        before, after = (
            xp.where((at >= 0) & (at < size), at, size).astype("int64") for at in (floor, floor + 1)
        )
        return cls(before, after, place - floor, size)

    @classmethod
    def clamped(cls, place: Array, size: int, inside: Array) -> Self:
        """The edge pixels extend outwards as far as `inside` holds; beyond is zero."""
        xp = namespace(place)
        place = xp.where(inside, place.clip(0, max(size - 1, 0)), size)
        before = place.astype("int64")
        return cls(before, xp.where(before < size - 1, before + 1, before), place - xp.floor(place), size)

    def taps(self) -> list[tuple[Array, Array, int]]:
        """Each neighbour, its weight, and the weight's slope."""
        return [(self.before, 1 - self.share, -1), (self.after, self.share, 1)]


@dataclass
class Points:
    """Points in a stack of images of shape (images, height, width, channels). The fields broadcast."""

    image: Array
    y: Between
    x: Between

    def _corners(self) -> Iterator[_Corner]:
        for row, y_weight, y_slope in self.y.taps():
            start = (self.image * (self.y.size + 1) + row) * (self.x.size + 1)
            for column, x_weight, x_slope in self.x.taps():
                yield _Corner(start + column, y_weight, x_weight, y_slope, x_slope)

    def _zeros(self, count: int, like: Array) -> Array:
        """Images with one more row and column. Those of an empty image are in no estimate from its size."""
        shape = (count, self.y.size + 1, self.x.size + 1, like.shape[-1])
        limits.check_memory(math.prod(shape) * like.itemsize)
        return namespace(like).zeros(shape, like.dtype)

    def _table(self, images: Array) -> Array:
        """A row per pixel, with the zero pixels that `Between` points to."""
        padded = self._zeros(len(images), images)
        padded[:, :-1, :-1] = images
        return padded.reshape(math.prod(padded.shape[:3]), padded.shape[3])

    def read(self, images: Array) -> Array:
        """The channels at each point, on a last axis."""
        table, total = self._table(images), 0
        for corner in self._corners():
            values = table.take(corner.pixel, axis=0)
            values *= corner.weight[..., None]
            values += total
            total = values
        return total

    def images_grad(self, grad: Array, count: int) -> Array:
        """The gradient of `count` images, from that of `read`."""
        xp, channels = namespace(grad), grad.shape[-1]
        total = self._zeros(count, grad)
        for corner in self._corners():
            places = corner.pixel[..., None] * channels + xp.arange(channels)  # `add.at` is quick only in 1-D
            xp.add.at(total.ravel(), places.ravel(), (grad * corner.weight[..., None]).ravel())
        return total[:, :-1, :-1]

    def places_grad(self, grad: Array, images: Array) -> tuple[Array, Array]:
        """The gradients of y and x, from that of `read`."""
        table, y_grad, x_grad = self._table(images), 0, 0
        for corner in self._corners():
            pull = (table.take(corner.pixel, axis=0) * grad).sum(axis=-1)
            y_grad += pull * corner.x_weight * corner.y_slope
            x_grad += pull * corner.y_weight * corner.x_slope
        return y_grad, x_grad


def channels_last(images: Array) -> Array:
    return images.transpose(0, 2, 3, 1)


def channels_first(images: Array) -> Array:
    return images.transpose(0, 3, 1, 2)
