"""Kwargs that may be large: a tensor, or a list with an item for each node of a forest."""

import ast
import base64
import hashlib
from collections.abc import Callable, Hashable
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from opserve.base.arrays import DTYPES, STRING, Array, as_dtype, read_only, shown
from opserve.base.text import from_items

F = TypeVar("F", bound=Callable[..., Any])

_SHOWN_ITEMS = 6
_LONGEST_TUPLE = 1 << 20  # characters


class Table:
    """An array as a kwarg. Kwargs are compared and are keys in caches, so a digest stands for it there."""

    def __init__(self, array: Array, is_list: bool = False) -> None:
        """`is_list` says that its file has it as a list of numbers or strings, and not as a tensor."""
        self.array, self.is_list = read_only(array), is_list
        self.derived: dict[Hashable, Any] = {}  # see `remembered`

    @classmethod
    def read(cls, value: Any) -> "Table":
        """From an array, a list, or the text that `str` gives of a table or of a tuple."""
        if isinstance(value, Table):
            return value
        if isinstance(value, str):
            is_tuple = value.startswith("(") and len(value) <= _LONGEST_TUPLE
            return cls.read(list(ast.literal_eval(value))) if is_tuple else cls._parsed(value)
        is_list = not isinstance(value, np.ndarray)
        array = np.array(value, STRING if is_list and len(value) and isinstance(value[0], str) else None)
        dtype = np.dtype("float32") if is_list and array.dtype.kind == "f" else as_dtype(array.dtype)
        if (dtype != STRING and dtype not in DTYPES.values()) or (is_list and array.ndim != 1):
            raise ValueError(value)
        return cls(array.astype(dtype, copy=False), is_list)

    @classmethod
    def _parsed(cls, text: str) -> "Table":
        form, dtype, shape, content = msgspec.json.decode(text)
        if dtype == "string":
            return cls(from_items(content, STRING, tuple(shape)), form == "list")
        if dtype not in DTYPES:
            raise ValueError(dtype)
        return cls(np.frombuffer(base64.b64decode(content), dtype).reshape(shape), form == "list")

    def _parts(self) -> list[Any]:
        flat = self.array.ravel()
        content = flat.tolist() if flat.dtype == STRING else flat.view("uint8").data
        return ["list" if self.is_list else "tensor", shown(flat.dtype), self.array.shape, content]

    def __str__(self) -> str:
        return msgspec.json.encode(self._parts()).decode()  # which has bytes in base64

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.msgpack.encode(self._parts())).hexdigest()[:32]

    def __repr__(self) -> str:
        first = ", ".join(str(x)[:20] for x in self.array.ravel()[:_SHOWN_ITEMS])
        more = ", …" if len(self) > _SHOWN_ITEMS else ""
        return f"<{shown(self.array.dtype)}{list(self.array.shape)}: {first}{more}; {self.digest}>"

    def __len__(self) -> int:
        return int(self.array.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def remembered(function: F) -> F:
    """For a function of tables and settings, by keyword. Its result lives as long as the longest table."""

    @wraps(function)
    def remember(**given: Any) -> Any:
        holder = max((x for x in given.values() if isinstance(x, Table)), key=len, default=None)
        if not holder:
            return function(**given)
        key = function, *sorted((name, x.digest if isinstance(x, Table) else x) for name, x in given.items())
        if key not in holder.derived:
            holder.derived[key] = function(**given)
        return holder.derived[key]

    return cast(F, remember)
