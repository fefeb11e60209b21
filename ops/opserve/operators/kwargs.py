"""Kwargs: read by their annotations, from native values or from MXNet's strings."""

import ast
import enum
import inspect
import re
import types
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
import numpy as np

from opserve.base.arrays import DTYPES, DType
from opserve.base.errors import InvalidInput, excerpt, unknown_name
from opserve.base.tables import Table
from opserve.expr.nodes import FloatImm, IntImm, PrimExpr

REQUIRED: Any = inspect.Parameter.empty
MAX_TEXT = 1 << 20
TABLE = "array"  # how the type `Table` is described

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1)]
# A size, or an index. While tracing it may be an expression of names.
Extent: TypeAlias = PrimExpr | int

_Reader: TypeAlias = Callable[[Any], Any]
_PYTHON2_LONG = re.compile(r"(?<=\d)L\b")
_BOUNDS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}


class GraphValued:
    """The base of `Graph`, which is defined above the operators that take one as a kwarg."""


@dataclass(frozen=True)
class Kwarg:
    """One keyword argument of an operator, or one option of a pass."""

    name: str
    type: str
    default: Any
    read: _Reader

    @classmethod
    def of(cls, name: str, annotation: Any, default: Any = REQUIRED) -> "Kwarg":
        """Raises TypeError for an annotation that can't be read from text."""
        if annotation is REQUIRED:
            if not isinstance(default, bool | int | float | str):
                raise TypeError(f"kwarg {name!r} needs a type annotation")
            annotation = type(default)
        if default is None:
            annotation = annotation | None
        try:
            description, read = _reader(annotation)
            return cls(name, description, default if default is REQUIRED else read(default), read)
        except (TypeError, ValueError) as error:
            raise TypeError(f"kwarg {name!r}: {error}") from None

    def parse(self, value: Any) -> Any:
        try:
            return self.read(value)
        except (ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError):
            raise InvalidInput(f"kwarg {self.name!r} must be {self.type}, got {excerpt(value)}") from None


def parse_kwargs(schema: Sequence[Kwarg], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every kwarg of the schema, with its given value or its default."""
    names = [kwarg.name for kwarg in schema]
    for name in given:
        if name not in names:
            problem = unknown_name("kwarg", name, names)
            raise InvalidInput(f"{problem} (it takes {', '.join(names) or 'none'})")
    parsed = {}
    for kwarg in schema:
        if kwarg.name in given:
            parsed[kwarg.name] = kwarg.parse(given[kwarg.name])
        elif kwarg.default is REQUIRED:
            raise InvalidInput(f"kwarg {kwarg.name!r} ({kwarg.type}) is required")
        else:
            parsed[kwarg.name] = kwarg.default
    return parsed


def to_native(value: Any) -> Any:
    """A kwarg's value in types that msgpack and JSON have."""
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, tuple | list):
        return tuple(map(to_native, value))
    if isinstance(value, Table):
        return str(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def to_text(value: Any) -> str:
    """A kwarg's value as MXNet writes it."""
    return str(to_native(value))


def _reader(annotation: Any) -> tuple[str, _Reader]:
    """How to describe a type to people, and how to read a value of it."""
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return _union_reader(parts)
    if origin in (tuple, list, Sequence):
        return _sequence_reader(list if origin is list else tuple, parts, fixed=origin is tuple)
    if origin is np.dtype:
        return "dtype", _read_dtype
    if origin is Table:
        return TABLE, Table.read
    if origin is Number:
        return "number", read_number
    if origin is PrimExpr:
        return "expression", _read_expression
    if isinstance(origin, type) and issubclass(origin, GraphValued):
        return "graph", partial(_read_instance, origin)
    if origin is bool:
        return "bool", _read_bool
    if origin is Literal or (isinstance(origin, type) and issubclass(origin, enum.Enum)):
        choices = {to_text(choice): choice for choice in parts or annotation}
        return " | ".join(repr(to_native(choice)) for choice in choices.values()), _choice_reader(choices)
    base, *notes = parts if origin is Annotated else (origin,)
    if base not in (int, float, str):
        if notes:
            return _reader(base)
        raise TypeError(f"{annotation} can't be read from text; use numbers, text, tuples or a Literal")
    bounds = [
        f" {sign} {getattr(note, bound)}"
        for note in notes
        for bound, sign in _BOUNDS.items()
        if getattr(note, bound, None) is not None
    ]
    return base.__name__ + " and".join(bounds), lambda value: msgspec.convert(_read(base, value), annotation)


def _read(base: type, value: Any) -> Any:
    value = to_native(value)
    if base is str or (isinstance(value, bool) and base is int):
        return value
    if base is float:
        return float(value)
    number = _literal(value) if isinstance(value, str) else value
    if number != int(number) or abs(number) >= 2**63:
        raise ValueError(value)
    return int(number)


def _literal(text: str) -> Any:
    if text.isdecimal():
        return int(text)
    if len(text) > MAX_TEXT:
        raise ValueError(text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(_PYTHON2_LONG.sub("", text.strip()))


def _read_bool(value: Any) -> bool:
    return bool(_choice_reader({"true": 1, "1": 1, "false": 0, "0": 0})(str(value).lower()))


def _read_instance(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _read_expression(value: Any) -> Any:
    return value.value if isinstance(value, IntImm | FloatImm) else _read_instance(PrimExpr, value)


def read_number(value: Any) -> Any:
    """A number of whichever of Python's types it is written in, an expression, or None."""
    if isinstance(value, PrimExpr):
        return _read_expression(value)
    if isinstance(value, str):
        words = {"True": True, "False": False, "None": None}
        kind = int if value.lstrip("-").isdecimal() else complex if "j" in value else float
        return words[value] if value in words else kind(value)
    return value if value is None or type(value) in (bool, int, float, complex) else float(value)


def _read_dtype(value: Any) -> DType:
    return np.dtype(_choice_reader(DTYPES)(value))


def _choice_reader(choices: Mapping[str, Any]) -> _Reader:
    def read(value: Any) -> Any:
        text = to_text(value).strip()
        if text not in choices:
            raise ValueError(f"{value!r} is not one of {list(choices)}")
        return choices[text]

    return read


def _union_reader(parts: Sequence[Any]) -> tuple[str, _Reader]:
    optional = types.NoneType in parts
    descriptions, readers = zip(*(_reader(part) for part in parts if part is not types.NoneType), strict=True)

    def read(value: Any) -> Any:
        if optional and (value is None or (isinstance(value, str) and value.strip() == "None")):
            return None
        for reader in readers[:-1]:
            try:
                return reader(value)
            except (ValueError, TypeError, SyntaxError):
                continue
        return readers[-1](value)

    return " | ".join(descriptions) + (" | None" if optional else ""), read


def _sequence_reader(kind: type, parts: Sequence[Any], fixed: bool) -> tuple[str, _Reader]:
    if not parts or len(set(parts) - {...}) != 1:
        raise TypeError("a sequence needs one item type, as in tuple[int, ...]")
    item, read_item = _reader(parts[0])
    length = len(parts) if fixed and ... not in parts else None

    def read(value: Any) -> Any:
        items = to_native(value)
        if isinstance(items, str):
            is_bare_text = parts[0] is str and not items.lstrip().startswith(("(", "["))
            items = [word.strip() for word in items.split(",")] if is_bare_text else _literal(items)
        if not isinstance(items, tuple | list):
            items = [items]
        if length not in (None, len(items)):
            raise ValueError(f"{value!r} doesn't have {length} items")
        return kind(map(read_item, items))

    return f"tuple[{', '.join([item] * length if length else [item, '...'])}]", read
