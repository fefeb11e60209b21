"""MXNet's two sparse storages, as they lie in a `.params` file, and as dense arrays."""

import math
from dataclasses import dataclass

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidGraph, TooLarge

ROW_SPARSE, CSR = 1, 2
INDEX_COUNTS = {ROW_SPARSE: 1, CSR: 2}


@dataclass(frozen=True)
class SparseArray:
    storage: int
    shape: tuple[int, ...]
    values: Array
    indices: list[Array]  # the rows that are stored; or where each row starts, and each value's column

    @property
    def dense_size(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * int(self.values.itemsize)

    def dense(self) -> Array:
        is_list = (x.ndim == 1 and x.dtype.kind in "iu" for x in self.indices)
        _require(all(is_list), "indices aren't lists of integers")
        places = () if not self.values.size else self._rows() if self.storage == ROW_SPARSE else self._cells()
        try:
            array = np.zeros(self.shape, self.values.dtype)
        except MemoryError:
            raise TooLarge(
                f"a sparse array of shape {self.shape} needs {self.dense_size:,} bytes as a dense one, "
                "which is more than there is"
            ) from None
        if places:
            array[places] = self.values
        return array

    def _rows(self) -> tuple[Array, ...]:
        (rows,) = self.indices
        _require(bool(self.shape) and self.values.shape[1:] == self.shape[1:], "rows have another shape")
        _require(rows.min() >= 0 and rows.max() < self.shape[0], "rows lie outside its shape")
        _require(_are_distinct(rows), "rows are repeated")
        return (rows,)

    def _cells(self) -> tuple[Array, ...]:
        starts, columns = (x.astype("int64", copy=False) for x in self.indices)
        _require(len(self.shape) == 2 and self.values.ndim == 1, "storage is CSR, but it is no matrix")
        _require(
            len(starts) == self.shape[0] + 1
            and (starts[0], starts[-1]) == (0, len(columns))
            and (starts[:-1] <= starts[1:]).all(),
            "rows don't add up to its values",
        )
        _require(columns.min() >= 0 and columns.max() < self.shape[1], "columns lie outside its shape")
        rows = np.repeat(np.arange(self.shape[0]), np.diff(starts))
        _require(_are_distinct(rows * self.shape[1] + columns), "columns are repeated")
        return rows, columns


def _are_distinct(places: Array) -> bool:
    return bool(np.diff(np.sort(places, kind="stable")).all())


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidGraph(f"the params file is damaged: a sparse array's {fault}")
