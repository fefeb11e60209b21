"""Weighted means over the bins of regions. Weights factor by axis, so a region takes two matrix products."""

from collections.abc import Iterator
from dataclasses import dataclass

from opserve.base.arrays import Array, namespace, widened
from opserve.dialects.mxnet.operators.sampling.points import channels_first, channels_last


def _extents(weights: Array) -> list[slice]:
    """For each region, the pixels from its first with any weight to its last."""
    used = (weights != 0).any(axis=1)
    starts = (used.cumsum(axis=1) == 0).sum(axis=1)
    stops = (used[:, ::-1].cumsum(axis=1) > 0).sum(axis=1)
    return list(map(slice, starts.tolist(), stops.tolist()))


@dataclass
class Bins:
    """`spread` and `spread_by_position` are the transposes of `pool` and `pool_by_position`."""

    images: list[int]  # for each region; one with a negative index stays zero
    rows: Array  # (regions, bins along y, height)
    columns: Array  # (regions, bins along x, width)

    def _crops(self, images: Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """Each region that has pixels, its view of (batch, ..., height, width, channels), and its weights."""
        rows, columns = self.rows.astype(images.dtype), self.columns.astype(images.dtype)
        places = zip(self.images, _extents(rows), _extents(columns), strict=True)
        for region, (image, y, x) in enumerate(places):
            if image >= 0 and (crop := images[image, ..., y, x, :]).size:
                yield region, crop, rows[region, :, y], columns[region, :, x]

    def _empty_bins(self, images: Array) -> Array:
        shape = (len(self.images), self.rows.shape[1], self.columns.shape[1], images.shape[-1])
        return namespace(images).zeros(shape, images.dtype)

    def _positions(self, groups: tuple[int, ...]) -> tuple[Array, Array]:
        """The group that each bin reads, along y and along x."""
        xp, rows, columns = namespace(self.rows), self.rows.shape[1], self.columns.shape[1]
        return xp.arange(rows)[:, None] * groups[0] // rows, xp.arange(columns) * groups[1] // columns

    def pool(self, data: Array) -> Array:
        images = namespace(data).ascontiguousarray(channels_last(widened(data)))
        output = self._empty_bins(images)
        for region, crop, rows, columns in self._crops(images):
            strips = rows @ crop.reshape(len(crop), -1)
            output[region] = columns @ strips.reshape(len(rows), *crop.shape[1:])
        return channels_first(output)

    def spread(self, grad: Array, data_shape: tuple[int, ...]) -> Array:
        grad, (batch, channels, height, width) = channels_last(widened(grad)), data_shape
        images = namespace(grad).zeros((batch, height, width, channels), grad.dtype)
        for region, crop, rows, columns in self._crops(images):
            strips = columns.T @ grad[region]
            crop += (rows.T @ strips.reshape(len(rows), -1)).reshape(crop.shape)
        return channels_first(images)

    def pool_by_position(self, data: Array, groups: tuple[int, ...]) -> Array:
        """Data has a channel for each output channel and group; a bin reads the group at its position."""
        batch, channels, height, width = data.shape
        grouped = widened(data).reshape(batch, channels // (groups[0] * groups[1]), *groups, height, width)
        y, x = self._positions(groups)
        images = namespace(data).ascontiguousarray(grouped.transpose(0, 2, 3, 4, 5, 1)[:, y, x])
        output = self._empty_bins(images)
        for region, crop, rows, columns in self._crops(images):
            strips = rows[:, None, None] @ crop.reshape(*crop.shape[:3], -1)
            output[region] = (columns[:, None] @ strips.reshape(*crop.shape[:2], *crop.shape[3:]))[:, :, 0]
        return channels_first(output)

    def spread_by_position(self, grad: Array, data_shape: tuple[int, ...], groups: tuple[int, ...]) -> Array:
        xp, grad, (batch, _, height, width) = namespace(grad), channels_last(widened(grad)), data_shape
        images = xp.zeros((batch, *grad.shape[1:3], height, width, grad.shape[3]), grad.dtype)
        for region, crop, rows, columns in self._crops(images):
            strips = columns[..., None] * grad[region][:, :, None]
            crop += rows[:, None, :, None, None] * strips[:, :, None]
        grouped = xp.zeros((batch, *groups, *images.shape[3:]), grad.dtype)
        xp.add.at(grouped, (slice(None), *self._positions(groups)), images)
        return grouped.transpose(0, 5, 1, 2, 3, 4).reshape(data_shape)
