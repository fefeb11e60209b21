"""MXNet's `.params` files: read in all four layouts, written in the current one."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import MXNET_DTYPES, Array, DType
from opserve.base.errors import InvalidGraph
from opserve.base.limits import limits
from opserve.dialects.mxnet.files.sparse import INDEX_COUNTS, SparseArray

FILE_MAGIC = 0x112
_WIDE_DIMS, _WITH_STORAGE, _NUMPY_SHAPES = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_CPU, _DENSE = 1, 0
_MOST_DIMENSIONS = 64  # that NumPy has


class _Cursor:
    def __init__(self, data: Any) -> None:
        self.data, self.position = memoryview(data).cast("B"), 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise InvalidGraph(
                f"the params file is cut short (truncated): it has {len(self.data):,} bytes "
                f"and needs at least {self.position:,}"
            )
        return self.data[start : self.position]

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def shape(self, rank: int, size_layout: str = "q") -> tuple[int, ...]:
        if not 0 <= rank <= _MOST_DIMENSIONS:
            raise InvalidGraph(f"the params file is damaged: an array has {rank:,} dimensions")
        shape = self.unpack(f"{rank}{size_layout}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**59:
            raise InvalidGraph(f"the params file is damaged: an array has the shape {shape}")
        return shape

    def dtype(self) -> DType:
        (number,) = self.unpack("i")
        if not 0 <= number < len(MXNET_DTYPES):
            raise InvalidGraph(
                f"the params file has an array of MXNet's dtype {number}, which is not supported"
            )
        return MXNET_DTYPES[number]

    def array(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def read_params(data: Any) -> tuple[list[Array], list[str]]:
    """The arrays, as views of `data`, and their names; a file may have none. An unset array is None.

    A sparse array becomes a dense one.
    """
    cursor = _Cursor(data)
    magic, _, count = cursor.unpack("QQQ")
    if magic != FILE_MAGIC:
        raise InvalidGraph(
            f"the params are not an MXNet .params file: they start with {bytes(cursor.data[:8])!r}"
        )
    limits.check_count(count, "arrays in the params file")
    arrays = [_read_array(cursor) for _ in range(count)]
    (named,) = cursor.unpack("Q")
    if named not in (0, count):
        raise InvalidGraph(f"the params file is damaged: it has {count:,} arrays and {named:,} names")
    try:
        names = [str(cursor.take(*cursor.unpack("Q")), "utf-8") for _ in range(named)]
    except UnicodeDecodeError:
        raise InvalidGraph("the params file is damaged: a name isn't UTF-8") from None
    return _densified(arrays), names


def _densified(arrays: list[Array | SparseArray]) -> list[Array]:
    needed = sum(x.dense_size for x in arrays if isinstance(x, SparseArray))
    limits.check_memory(needed, "to hold its sparse parameters as dense arrays")
    return [x.dense() if isinstance(x, SparseArray) else x for x in arrays]


def _read_array(cursor: _Cursor) -> Array | SparseArray | None:
    (layout,) = cursor.unpack("I")
    storage = cursor.unpack("i")[0] if layout in (_WITH_STORAGE, _NUMPY_SHAPES) else _DENSE
    if storage != _DENSE and storage not in INDEX_COUNTS:
        raise InvalidGraph(f"the params file is damaged: an array has the storage type {storage}")
    stored_shape = () if storage == _DENSE else cursor.shape(cursor.unpack("i")[0])
    has_magic = layout in (_WIDE_DIMS, _WITH_STORAGE, _NUMPY_SHAPES)
    rank = cursor.unpack("i")[0] if has_magic else layout
    if rank == (-1 if layout == _NUMPY_SHAPES else 0):
        return None
    shape = cursor.shape(rank, "q" if has_magic else "I")
    cursor.unpack("ii")  # the device that it was on
    dtype = cursor.dtype()
    if storage == _DENSE:
        return cursor.array(dtype, shape)
    headers = [(cursor.dtype(), cursor.shape(cursor.unpack("i")[0])) for _ in range(INDEX_COUNTS[storage])]
    # MXNet may write the stored shape while the array is still being computed. Its reader trusts the indices.
    values = cursor.array(dtype, headers[-1][1][:1] + stored_shape[1:])
    return SparseArray(storage, shape, values, [cursor.array(*header) for header in headers])


def write_params(
    arrays: Mapping[str, Array] | Sequence[Array], has_numpy_shapes: bool = False
) -> Iterator[bytes]:
    """The file, in pieces."""
    names, values = (list(arrays), list(arrays.values())) if isinstance(arrays, Mapping) else ([], arrays)
    for name, array in zip(names or range(len(values)), values, strict=True):
        if array.dtype not in MXNET_DTYPES:
            raise InvalidGraph(f"a .params file can't hold {name!r}, which is {array.dtype}")
    yield struct.pack("<QQQ", FILE_MAGIC, 0, len(values))
    # MXNet reads the one layout only under NumPy's rules for shapes and the other only without them,
    # so a file has one throughout. Only those rules can express an array that is 0-d or empty.
    has_numpy_shapes |= not all(x.ndim and x.size for x in values)
    layout = _NUMPY_SHAPES if has_numpy_shapes else _WITH_STORAGE
    for array in values:
        fields = (layout, _DENSE, array.ndim, *array.shape, _CPU, 0, MXNET_DTYPES.index(array.dtype))
        yield struct.pack(f"<Iii{array.ndim}qiii", *fields)
        yield array.tobytes()
    yield struct.pack("<Q", len(names))
    for encoded in map(str.encode, names):
        yield struct.pack("<Q", len(encoded)) + encoded
