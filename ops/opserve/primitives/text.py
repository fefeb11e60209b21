"""Primitives that take or give strings. They run on the host, and have no gradient."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opserve.base.arrays import STRING, Array, DType, is_text, shown
from opserve.base.errors import InvalidInput, excerpt
from opserve.base.limits import limits
from opserve.base.regex.matching import compiled
from opserve.base.tables import Table, remembered
from opserve.operators.base import DTypes, EnvArguments
from opserve.operators.batch import broadcasting, leading
from opserve.operators.builtin import Builtin
from opserve.operators.kwargs import Count
from opserve.operators.schema import Text
from opserve.operators.shapes import Shape, broadcast
from opserve.primitives.positions import checked

_SAME_SHAPE = "(...)->(...)"
_WHOLE_NUMBER = re.compile(r"\s*[-+]?\d{1,20}(?!\d)", re.ASCII)


class _OfText(Builtin):
    """Its inputs are numbers, unless they are annotated `Text`. It gives strings, unless `dtypes` differs."""

    device_arrays, takes_text = False, True

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        texts = self.list_texts(env)
        for name, dtype in zip(self.list_arguments(env), dtypes, strict=True):
            if is_text(dtype) and name not in texts:
                raise InvalidInput(f"{name} must be numbers, got {shown(dtype)}")
        found = self._ask("dtypes", env) if "dtypes" in self.options else [STRING]
        return [*map(np.dtype, found)]


text_primitive = _OfText.define


def _each(function: Callable[[Any], Any], data: Array, dtype: Any = STRING) -> Array:
    return np.array([*map(function, data.ravel().tolist())], dtype).reshape(data.shape)


@text_primitive("np::text")
def text(*, items: Table) -> Array:
    """A constant."""
    return items.array.astype(STRING)


text.register_shape(lambda *, items: [items.array.shape])


@text_primitive("np::take_text", indices=["positions"])
def take_text(positions: Array, *texts: Text) -> Array:
    """The strings at these positions among those of all the texts, flattened and joined."""
    joined = texts[0].ravel() if len(texts) == 1 else np.concatenate([x.ravel() for x in texts])
    places = checked(positions, -len(joined), len(joined) - 1, "positions")
    return joined[places.ravel()].reshape(places.shape)


take_text.register_shape(lambda positions: [positions])
take_text.register_map(lambda batch: None if any(batch.is_mapped[1:]) else batch.apply(*batch.inputs))


@remembered
def _places_of(*, keys: Table) -> dict[str, int]:
    return {key: place for place, key in reversed([*enumerate(keys.array.ravel().tolist())])}


@text_primitive("np::find_text", shape=_SAME_SHAPE, dtypes=lambda: ["int64"], maps=leading)
def find_text(data: Text, *, keys: Table) -> Array:
    """Where each string first is among the keys, or their number if it isn't."""
    places, absent = _places_of(keys=keys), len(keys)
    return _each(lambda item: places.get(item, absent), data, "int64")


@text_primitive("np::equal_text", dtypes=lambda: ["bool"], maps=broadcasting)
def equal_text(lhs: Text, rhs: Text) -> Array:
    """Whether the strings are the same, with broadcasting."""
    return np.asarray(lhs == rhs)


@text_primitive("np::add_text", maps=broadcasting)
def add_text(lhs: Text, rhs: Text) -> Array:
    """One string after the other, with broadcasting."""
    # UTF-8 takes up to four bytes for a character.
    limits.check_memory(4 * int((np.strings.str_len(lhs) + np.strings.str_len(rhs)).sum()))
    return np.asarray(np.strings.add(lhs, rhs), STRING)


for _operator in equal_text, add_text:
    _operator.register_shape(lambda lhs, rhs: [broadcast(lhs, rhs)])


@text_primitive("np::format_text", shape=_SAME_SHAPE, maps=leading)
def format_text(data: Array) -> Array:
    """Numbers as strings: floats with up to eight digits, or as NaN, INF and -INF."""
    if data.dtype.kind != "f":
        return _each(lambda number: str(int(number)), data)
    return _each(lambda number: f"{number:.8g}".replace("nan", "NaN").replace("inf", "INF"), data)


@text_primitive("np::parse_text", shape=_SAME_SHAPE, dtypes=lambda dtype: [dtype], maps=leading)
def parse_text(data: Text, *, dtype: DType) -> Array:
    """The numbers that strings spell. An integer ends with its digits, and wraps around as in a cast."""

    def number(item: str) -> float:
        try:
            if dtype.kind in "fc":
                return float(item)
            return int(_WHOLE_NUMBER.match(item)[0]) % 2**64  # type: ignore[index]
        except (ValueError, TypeError):
            raise InvalidInput(f"{excerpt(item)} is not a number") from None

    return _each(number, data, "float64" if dtype.kind in "fc" else "uint64").astype(dtype)


@text_primitive("np::case_text", shape=_SAME_SHAPE, maps=leading)
def case_text(data: Text, *, case: Literal["lower", "upper"]) -> Array:
    """In that case, a character at a time. One that would become several, as ß does, stays."""
    change = getattr(str, case)

    def changed(item: str) -> str:
        if item.isascii():
            return str(change(item))
        # Only İ has a lower case of two characters, of which the first is its simple one.
        return "".join(new[0] if len(new := change(x)) == 1 or case == "lower" else x for x in item)

    return _each(changed, data)


@text_primitive("np::match_text", shape=_SAME_SHAPE, dtypes=lambda: ["bool"], maps=leading)
def match_text(data: Text, *, pattern: str) -> Array:
    """Whether each whole string matches a regular expression in RE2's syntax."""
    automaton = compiled(pattern)
    return _each(lambda item: automaton.longest(item, 0) == len(item), data, "bool")


def _in_rows(parts: Sequence[list[str]], shape: Shape, padding: str) -> Array:
    width = max(map(len, parts), default=0)
    limits.check_memory(len(parts) * width * (STRING.itemsize + len(padding)))
    return np.array([row + [padding] * (width - len(row)) for row in parts], STRING).reshape(*shape, width)


@text_primitive("np::split_text", outputs=["parts", "counts"], dtypes=lambda: [STRING, "int64"])
def split_text(data: Text, *, delimiter: str = "", most: int = -1) -> tuple[Array, Array]:
    """Each string's parts along a new axis, padded with empty ones, and their number.

    It is split `most` times at most, by default at runs of white space. An empty string has no parts.
    """

    def parts_of(item: str) -> list[str]:
        return item.split(delimiter, most) if delimiter and item else item.rstrip().split(None, most)

    parts = [*map(parts_of, data.ravel().tolist())]
    return _in_rows(parts, data.shape, ""), np.array([*map(len, parts)], "int64").reshape(data.shape)


split_text.register_shape(lambda data: [(*data, None), data])


@text_primitive("np::tokenize_text")
def tokenize_text(
    data: Text,
    *,
    token: str | None = None,
    separators: tuple[str, ...] = (),
    shortest: Count = 1,
    marks: tuple[str, ...] = (),
    padding: str = "",
) -> Array:
    """Each string's longest matches of `token`, or else what lies between those of each separator in turn.

    They lie along a new axis, between the first and the last of the `marks`, and before the padding.
    """

    def tokens_of(item: str) -> list[str]:
        if token is not None:
            return [item[start:end] for start, end in compiled(token).spans(item, shortest)]
        parts = [item]
        for automaton in map(compiled, separators):
            parts = [x for part in parts for x in automaton.split(part) if len(x) >= shortest]
        return parts

    parts = [*map(tokens_of, data.ravel().tolist())]
    return _in_rows(
        [[*marks[:1], *x, *marks[1:]] for x in parts] if any(parts) else parts, data.shape, padding
    )


tokenize_text.register_shape(lambda data: [(*data, None)])
