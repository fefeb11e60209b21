"""Tensors as kernels see them: an address, a shape and strides, all counted in floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opserve.arrays import Array
from opserve.kernels.cpu.staging import Staged

ALIGNMENT = 16  # floats in a cache line


@dataclass(eq=False)
class Buffer:
    """Working memory. The planner notes when it is in use, and then gives it a place in the arena."""

    size: int
    first: int = -1
    last: int = -1
    offset: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Address:
    owner: Buffer | Array  # a buffer, or an array that is kept alive with the plan
    offset: int = 0

    def __add__(self, floats: int) -> Address:
        return Address(self.owner, self.offset + floats)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self.owner is other.owner and self.offset == other.offset

    def __hash__(self) -> int:
        return hash((id(self.owner), self.offset))


class Image(NamedTuple):
    """A kernel's argument: a batch of images whose channels are adjacent."""

    data: Staged
    height: Staged
    width: Staged
    image_stride: Staged
    row_stride: Staged
    pixel_stride: Staged

    def at(self, image: Staged, y: Staged, x: Staged) -> Staged:
        return self.data + (image * self.image_stride + y * self.row_stride + x * self.pixel_stride)


@dataclass(frozen=True)
class View:
    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def empty(cls, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """A new buffer. `order` lists the axes from the outermost in memory."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return cls(Address(Buffer(size)), tuple(shape), tuple(strides))

    @classmethod
    def of(cls, array: Array) -> View:
        """A view of a float32 array."""
        array = array if array.flags.aligned else array.copy()
        return cls(Address(array), array.shape, tuple(stride // 4 for stride in array.strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    def has_adjacent(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, *axes: int) -> View:
        return View(self.address, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.address + start * self.strides[axis], tuple(shape), tuple(strides))

    def broadcast(self, shape: Sequence[int]) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.address, tuple(shape), (*[0] * (len(shape) - len(strides)), *strides))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements under another shape, if no copy is needed for that."""
        try:
            return self.following(self.stand_in().reshape(shape, copy=False))
        except ValueError:
            return None

    def stand_in(self) -> Array:
        """An array laid out as this view is, for NumPy to work out views of. It must never be read."""
        strides = [4 * stride for stride in self.strides]
        return np.lib.stride_tricks.as_strided(_ORIGIN, self.shape, strides, writeable=False)

    def following(self, derived: Array) -> View:
        """The view that corresponds to a NumPy view of `stand_in()`."""
        moved = (derived.ctypes.data - _ORIGIN.ctypes.data) // 4
        return View(self.address + moved, derived.shape, tuple(stride // 4 for stride in derived.strides))

    def image(self) -> Image:
        """For a view of shape (batch, channels, height, width) whose channels are adjacent."""
        assert self.has_adjacent(1)
        return Image(
            self.address, self.shape[2], self.shape[3], self.strides[0], self.strides[2], self.strides[3]
        )


_ORIGIN = np.zeros(1, "float32")


def aligned_empty(shape: Sequence[int]) -> Array:
    """Uninitialized floats that start on a cache line."""
    size = math.prod(shape)
    block = np.empty(size + ALIGNMENT, "float32")
    start = -(block.ctypes.data // 4) % ALIGNMENT
    return block[start : start + size].reshape(shape)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
