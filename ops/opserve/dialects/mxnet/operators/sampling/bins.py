"""Weighted means over the bins of regions. Weights factor by axis, so a region takes two matrix products."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from opserve.base.arrays import Array, namespace, widened


def _extents(weights: Array) -> list[slice]:
    """For each region, the pixels from its first with any weight to its last."""
    used = (weights != 0).any(axis=1)
    starts = (used.cumsum(axis=1) == 0).sum(axis=1)
    stops = (used[:, ::-1].cumsum(axis=1) > 0).sum(axis=1)
    return list(map(slice, starts.tolist(), stops.tolist()))


def _by_position(weights: Array, positions: int) -> Array:
    regions, bins, pixels = weights.shape
    return weights.reshape(regions, positions, 1, bins // positions, pixels)


@dataclass
class Bins:
    """Data has a channel for each output channel and group, and a bin reads the group at its position.

    The products have a matrix for each bin or, where there is only one group, a single one for all.
    """

    images: list[int]  # for each region; one with a negative index stays zero
    rows: Array  # (regions, bins along y, height)
    columns: Array  # (regions, bins along x, width)
    groups: tuple[int, ...]

    def _positions(self) -> list[Array]:
        """The group that each bin reads, along y and along x; just one where all read the same."""
        counts = (1, 1) if self.groups == (1, 1) else (self.rows.shape[1], self.columns.shape[1])
        y, x = (
            namespace(self.rows).arange(n) * group // n for n, group in zip(counts, self.groups, strict=True)
        )
        return [y[:, None], x]

    def _crops(self, planes: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """Each region that has pixels, its view of (batch, *positions, y, x, channels), and its weights."""
        rows = _by_position(self.rows.astype(planes.dtype), planes.shape[1])
        columns = _by_position(self.columns.astype(planes.dtype), planes.shape[2])
        places = zip(self.images, _extents(self.rows), _extents(self.columns), strict=True)
        for region, (image, y, x) in enumerate(places):
            if image >= 0 and (crop := planes[image, :, :, y, x]).size:
                yield region, crop, rows[region, ..., y], columns[region, ..., x]

    def pool(self, data: Array) -> Array:
        xp, (batch, channels, *size), (y, x) = namespace(data), data.shape, self._positions()
        grouped = widened(data).reshape(batch, channels // math.prod(self.groups), *self.groups, *size)
        planes = xp.ascontiguousarray(xp.moveaxis(grouped, 1, -1)[:, y, x])
        output = xp.zeros((*self.rows.shape[:2], self.columns.shape[1], planes.shape[-1]), planes.dtype)
        for region, crop, rows, columns in self._crops(planes):
            strips = (rows @ crop.reshape(*crop.shape[:3], -1)).reshape(*crop.shape[:2], -1, *crop.shape[3:])
            output[region] = (columns @ strips).reshape(output.shape[1:])
        return xp.moveaxis(output, -1, 1)

    def spread(self, grad: Array, data_shape: tuple[int, ...]) -> Array:
        """The transpose of `pool`."""
        xp, (batch, _, *size), (y, x) = namespace(grad), data_shape, self._positions()
        grad, channels = xp.moveaxis(widened(grad), 1, -1), grad.shape[1]
        planes = xp.zeros((batch, len(y), len(x), *size, channels), grad.dtype)
        for region, crop, rows, columns in self._crops(planes):
            bins = grad[region].reshape(len(y), len(x), -1, columns.shape[2], channels)
            strips = columns.swapaxes(2, 3) @ bins
            crop += (rows.swapaxes(2, 3) @ strips.reshape(*strips.shape[:3], -1)).reshape(crop.shape)
        if planes.shape[1:3] != self.groups:
            planes, by_bin = xp.zeros((batch, *self.groups, *size, channels), grad.dtype), planes
            xp.add.at(planes, (slice(None), y, x), by_bin)
        return xp.moveaxis(planes, -1, 1).reshape(data_shape)
