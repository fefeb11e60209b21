"""Tensors of text: NumPy's StringDType for "string", and object arrays of `bytes` for "bytes"."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import BYTES, STRING, Array, DType, is_text, shown
from opserve.base.errors import InvalidInput, excerpt


def from_items(items: Sequence[Any], dtype: DType, shape: tuple[int, ...]) -> Array:
    """From a flat list of `str` or of `bytes`."""
    if len(items) != math.prod(shape):
        raise InvalidInput(
            f"{shown(dtype)} of shape {shape} takes {math.prod(shape):,} items, got {len(items):,}"
        )
    kind = str if dtype == STRING else bytes
    for item in items:
        if not isinstance(item, kind):
            raise InvalidInput(f"{excerpt(item)} is not a value of {shown(dtype)}")
    try:
        return np.array(items, dtype).reshape(shape)
    except UnicodeError as error:
        raise InvalidInput(f"a string can't be written as UTF-8: {error}") from None


def as_strings(array: Array) -> Array:
    """Bytes as the text that they spell. Strings stay, and an array with no items may have any dtype."""
    if array.dtype == STRING:
        return array
    if array.size and array.dtype != BYTES:
        raise InvalidInput(f"it takes text, got {shown(array.dtype)}")
    try:
        return from_items([item.decode() for item in array.flat], STRING, array.shape)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"{excerpt(error.object)} is not UTF-8") from None


def first_item(nested: Any) -> Any:
    while isinstance(nested, list | tuple) and nested:
        nested = nested[0]
    return nested


def as_text(value: Any) -> Array:
    """From a `str`, a `bytes`, nested lists of either, or any of NumPy's ways to hold them."""
    if isinstance(value, np.ndarray) and value.dtype == STRING:
        return value
    try:
        found = np.array(value, object)  # not NumPy's own choice, which would drop trailing zero bytes
    except ValueError:
        raise InvalidInput("the lists of a tensor must be equally long, and not too deeply nested") from None
    items = found.ravel().tolist()
    is_string = isinstance(items[0], str) if items else np.asarray(value).dtype.kind in "UT"
    if items and not isinstance(items[0], str | bytes):
        raise InvalidInput(
            f"a tensor holds numbers, strings or bytes, in equally long lists; got {excerpt(items[0])}"
        )
    return from_items(items, STRING if is_string else BYTES, found.shape)


def refusal_of_text(
    names: Sequence[str], dtypes: Sequence[DType | None], symptom: Exception | None = None
) -> InvalidInput:
    """The error for an operator with these inputs, of which one is text that it can't take."""
    name, dtype = next(pair for pair in zip(names, dtypes, strict=False) if is_text(pair[1]))
    problem = f"{name} has the dtype {shown(dtype)}"
    if symptom is None:
        return InvalidInput(f"{problem}, but it takes numbers, not text")
    return InvalidInput(f"{problem}, and it can't take that text: {symptom}")


def text_length(array: Array) -> int:
    """The bytes of all its items; for strings, as UTF-8."""
    return sum(map(len, map(str.encode, array.flat) if array.dtype == STRING else array.flat))
