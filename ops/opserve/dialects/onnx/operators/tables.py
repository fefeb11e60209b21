"""Attributes that may be large: a tensor, or a list with an item for each node of a forest."""

import base64
import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from opserve.base.arrays import DTYPES, STRING, Array, as_dtype, read_only, shown
from opserve.base.text import from_items


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """An array as a kwarg. Kwargs are compared and are keys in caches, so a digest stands for it there."""

    array: Array
    is_list: bool  # whether its file has it as a list of numbers or strings, and not as a tensor

    @classmethod
    def read(cls, value: Any) -> "Table":
        """From an array, a list, or the text that `str` gives."""
        if isinstance(value, Table):
            return value
        if isinstance(value, str):
            return cls._parsed(value)
        array, is_list = np.array(value), not isinstance(value, np.ndarray)
        dtype = np.dtype("float32") if is_list and array.dtype.kind == "f" else as_dtype(array.dtype)
        if (dtype != STRING and dtype not in DTYPES.values()) or (is_list and array.ndim != 1):
            raise ValueError(value)
        return cls(read_only(array.astype(dtype, copy=False)), is_list)

    @classmethod
    def _parsed(cls, text: str) -> "Table":
        form, dtype, shape, content = json.loads(text)
        if dtype == "string":
            return cls(read_only(from_items(content, STRING, tuple(shape))), form == "list")
        if dtype not in DTYPES:
            raise ValueError(dtype)
        return cls(np.frombuffer(base64.b64decode(content), dtype).reshape(shape), form == "list")

    def __str__(self) -> str:
        array = self.array
        content = (
            array.ravel().tolist() if array.dtype == STRING else base64.b64encode(array.tobytes()).decode()
        )
        return json.dumps(["list" if self.is_list else "tensor", shown(array.dtype), array.shape, content])

    @cached_property
    def _digest(self) -> str:
        return hashlib.blake2b(str(self).encode(), digest_size=16).hexdigest()

    def __repr__(self) -> str:
        return f"<{shown(self.array.dtype)}{list(self.array.shape)} {self._digest}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)
