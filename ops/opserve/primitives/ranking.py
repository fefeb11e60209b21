"""A stable `argsort` on NumPy's vectorized `sort`, which is five times as quick as its stable one."""

import numpy as np

from opserve.base.arrays import Array, namespace

_WORTH_IT, _SHORTEST_ROW = 2048, 16  # elements


def _keys(rows: Array, spare_bits: int) -> Array:
    """New int64 in the same order. Their lowest bits are 0, if that can be had."""
    if rows.dtype.kind == "i":
        low, keys = int(rows.min()), rows.astype("int64", order="C")
        if (int(rows.max()) - low).bit_length() + spare_bits < 64:
            keys -= low
            keys <<= spare_bits
        return keys
    values = np.add(rows, 0.0, dtype="float64", order="C")  # which leaves only one zero
    if np.isnan(lowest := values.min()):
        values[np.isnan(values)] = np.nan
    keys = values.view("int64")
    if not lowest >= 0:  # the bits of negative numbers run the other way
        signs = keys >> 63
        keys ^= signs & (2**63 - 1)
        keys -= signs
    return keys


def stable_order(data: Array, axis: int) -> Array:
    """Each element's position takes the lowest bits of its key, and comes out of the sort with it."""
    is_large = data.size >= _WORTH_IT and data.shape[axis] >= _SHORTEST_ROW
    if namespace(data) is not np or not is_large or data.dtype.kind not in "if" or data.itemsize < 4:
        return data.argsort(axis=axis, kind="stable")
    rows = np.moveaxis(data, axis, -1)
    length = rows.shape[-1]
    if (rows[..., 1:] >= rows[..., :-1]).all():
        return np.moveaxis(np.broadcast_to(np.arange(length), rows.shape).copy(), -1, axis)
    keys = _keys(rows, bits := (length - 1).bit_length())
    mask = (1 << bits) - 1
    if loses_bits := np.bitwise_or.reduce(keys, None) & mask:
        keys &= ~mask
    keys |= np.arange(length)
    keys.sort()
    unsure = _in_runs((keys[..., 1:] ^ keys[..., :-1]).view("uint64") <= mask) if loses_bits else None
    keys &= mask
    if unsure is not None:
        order, row = keys.reshape(-1), unsure // length
        order[unsure] = order[unsure][np.lexsort([rows.reshape(-1, length)[row, order[unsure]], row])]
    return np.moveaxis(keys, -1, axis)


def _in_runs(is_like_next: Array) -> Array:
    """The flat positions of the elements that are like a neighbour in their row."""
    flags = np.zeros((*is_like_next.shape[:-1], is_like_next.shape[-1] + 1), bool)
    flags[..., 1:] = is_like_next
    flags[..., :-1] |= is_like_next
    return np.flatnonzero(flags)
