"""Tensors as checks see them: a shape and a dtype, perhaps partly unknown."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array, is_text
from opserve.base.text import text_length


class Spec(NamedTuple):
    """A tensor without its values. None is unknown."""

    shape: Any
    dtype: Any


_FIXED = frozenset({int})


def is_fixed(shape: Sequence[Any] | None) -> bool:
    return shape is not None and _FIXED.issuperset(map(type, shape))


def byte_count(specs: Sequence[Any]) -> int:
    """The size of those tensors or specs whose shape is known. An array of text counts by its length."""
    count = 0
    for spec in specs:
        if spec is not None and is_fixed(spec.shape):
            count += math.prod(spec.shape) * (4 if spec.dtype is None else spec.dtype.itemsize)
            if is_text(spec.dtype) and isinstance(spec, np.ndarray):
                count += text_length(spec)
    return count


def fits(shape: tuple[int, ...], promised: Sequence[Any] | None) -> bool:
    if promised is None:
        return True
    return len(shape) == len(promised) and all(b in (a, None) for a, b in zip(shape, promised, strict=True))


def differ(before: Array, after: Array) -> bool:
    """Whether a state has changed. A NaN that stays is no change."""
    return bool(((before != after) & ((before == before) | (after == after))).any())
