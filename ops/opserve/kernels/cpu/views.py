"""Tensors as kernels see them: an address with a dtype, a shape, and strides counted in elements.

Any size, stride or offset may have names in it. `==` is then true only if it is so at every size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType
from opserve.expr.sizes import are_equal, has_names, usual
from opserve.kernels.cpu.staging import Staged
from opserve.operators.solver import plain
from opserve.primitives.slices import span_of

CACHE_LINE = 64  # bytes
ALIGNMENT = CACHE_LINE // 4  # floats


@dataclass(eq=False)
class Buffer:
    """Working memory. The planner notes when it is in use, and then gives it a place in the arena."""

    size: int  # in bytes, as the offset is
    first: int = -1
    last: int = -1
    offset: int = 0
    is_outside: bool = False  # if so, it is an input's or a result's own array, which each run names


@dataclass(frozen=True, slots=True, eq=False)
class Address:
    owner: Buffer | Array  # a buffer, or an array that is kept alive with the plan
    offset: int = 0  # in elements
    dtype: DType = FLOAT32

    def __add__(self, elements: int) -> Address:
        return Address(self.owner, plain(self.offset + elements), self.dtype)  # type: ignore[arg-type]

    @property
    def byte_offset(self) -> int:
        return self.offset * self.dtype.itemsize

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
    def empty(cls, shape: Sequence[int], order: Sequence[int] | None = None, dtype: DType = FLOAT32) -> View:
        """A new buffer. `order` lists the axes from the outermost in memory."""
        strides, size = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], size = size, size * shape[axis]
        return cls(Address(Buffer(size * dtype.itemsize), 0, dtype), tuple(shape), tuple(strides))

    @classmethod
    def of(cls, array: Array) -> View:
        whole_strides = all(stride % array.itemsize == 0 for stride in array.strides)
        array = array if array.flags.aligned and whole_strides else array.copy()
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return cls(Address(array, 0, array.dtype), array.shape, strides)

    @property
    def dtype(self) -> DType:
        return self.address.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def usual(self) -> View:
        """With numbers to tune for, in place of any names."""
        if not has_names((self.shape, self.strides)):
            return self
        shape = tuple(x if type(x) is int else max(usual(x), 2) for x in self.shape)
        return View(self.address, shape, usual(self.strides))

    @property
    def distinct(self) -> int:
        """How many elements it usually has, less those that broadcasting or overlapping windows repeat."""
        count, reach = 1, 0
        for stride, size in sorted(zip(map(abs, self.usual.strides), self.usual.shape, strict=True)):
            if stride:
                count = count * size if stride > reach else count + size - 1
                reach += stride * (size - 1)
        return count

    @property
    def repeats(self) -> bool:
        return self.distinct < self.usual.size

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory. One that repeats its elements counts as outermost."""
        strides = self.usual.strides
        return sorted(range(len(self.shape)), key=lambda axis: -abs(strides[axis] or math.inf))

    def has_adjacent(self, axis: int) -> bool:
        return self.strides[axis] == 1 or self.shape[axis] == 1

    def transposed(self, *axes: int) -> View:
        return View(self.address, tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = plain(length), strides[axis] * step  # type: ignore[assignment]
        return View(self.address + start * self.strides[axis], tuple(shape), tuple(strides))

    def broadcast(self, shape: Sequence[int]) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.address, tuple(shape), (*[0] * (len(shape) - len(strides)), *strides))

    def reshaped(self, shape: Sequence[Any]) -> View | None:
        """The same elements under another shape, if no copy is needed for that."""
        shape = tuple(plain(self.size // -math.prod(shape)) if size == -1 else size for size in shape)
        strides = self.strides if shape == self.shape else _reshaped(self, shape, operator.eq)
        if strides is None and has_names(shape):  # equal sizes may be spelled differently
            strides = _reshaped(self, shape, _may_be_equal)
        return None if strides is None else View(self.address, shape, strides)

    # With these, the references of operators that only make views take a view in place of an array.

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def transpose(self, axes: Sequence[int] | None) -> View:
        return self.transposed(*(axes or reversed(range(self.ndim))))

    def swapaxes(self, first: int, second: int) -> View:
        axes = [*range(self.ndim)]
        axes[first], axes[second] = axes[second], axes[first]
        return self.transposed(*axes)

    def squeeze(self, axis: int) -> View:
        return self.transposed(*(x for x in range(self.ndim) if x != axis % self.ndim))

    def __getitem__(self, index: Sequence[Any]) -> View:
        view, at = self, index.index(...) if ... in index else len(index)
        whole = [slice(None)] * (self.ndim - len(index) + 1) * (at < len(index))
        for axis, part in enumerate([*index[:at], *whole, *index[at + 1 :]]):
            view = view if part == slice(None) else view.sliced(axis, *span_of(self.shape[axis], part))
        return view

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    def as_words(self) -> View:
        """The same bytes as unsigned integers, with a last axis for the words of one element."""
        word = np.dtype(f"u{min(self.dtype.itemsize, 8)}")
        count = self.dtype.itemsize // word.itemsize
        address = Address(self.address.owner, self.address.offset * count, word)
        return View(address, (*self.shape, count), (*(stride * count for stride in self.strides), 1))

    def image(self) -> Image:
        """For a view of shape (batch, channels, height, width) whose channels are adjacent."""
        assert self.has_adjacent(1)
        return Image(
            self.address, self.shape[2], self.shape[3], self.strides[0], self.strides[2], self.strides[3]
        )

    def extent(self) -> Image:
        """For a kernel that doesn't write these images itself."""
        return Image(None, self.shape[2], self.shape[3], None, None, None)


def _may_be_equal(left: Any, right: Any) -> bool:
    return usual(left) == usual(right) and are_equal(left, right)


def _reshaped(view: View, shape: Sequence[Any], fills: Callable[[Any, Any], bool]) -> tuple[Any, ...] | None:
    """The strides for a new shape. Each of its axes must lie within one run of evenly spaced elements."""
    runs: list[tuple[Any, Any]] = []  # each with its length and its stride
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size != 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    strides, taken, (length, stride) = [], 1, runs.pop() if runs else (1, 1)
    for size in reversed(shape):
        if size != 1 and runs and fills(taken, length):
            taken, (length, stride) = 1, runs.pop()
        strides.append(plain(stride * taken))
        taken *= size
    return None if runs else tuple(strides[::-1])


def aligned_empty(shape: Sequence[int], dtype: DType = FLOAT32) -> Array:
    """An uninitialized array that starts on a cache line."""
    block = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, "uint8")
    return np.ndarray(shape, dtype, block, -block.ctypes.data % CACHE_LINE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
