"""Sets of characters, each as a function that says whether it has one."""

import functools
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

Characters: TypeAlias = Callable[[str], bool]

# Each is pairs of a first and a last character. Unlike Python's, they are ASCII alone.
_NAMED = {
    "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09", "graph": "!~", "lower": "az", "print": " ~", "punct": "!/:@[`{~", "space": "\t\r  ",
    "upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf",
    r"\d": "09", r"\s": "\t\n\f\r  ", r"\w": "09AZ__az",
}  # fmt: skip
_CATEGORIES = {
    "C": "cfos", "L": "lmotu", "M": "cen", "N": "dlo", "P": "cdefios", "S": "ckmo", "Z": "lps",
}  # fmt: skip
_LAST_CASED = 0x1F000


def between(first: str, last: str) -> Characters:
    return lambda x: first <= x <= last


def union(parts: Sequence[Characters]) -> Characters:
    return lambda x: any(has(x) for has in parts)


def complement(has: Characters) -> Characters:
    return lambda x: not has(x)


ANY = between("\0", chr(sys.maxunicode))


def named(name: str) -> Characters | None:
    """A POSIX class, or one of Perl's."""
    bounds = _NAMED.get(name)
    return union([*map(between, bounds[::2], bounds[1::2])]) if bounds else None


def category(name: str) -> Characters | None:
    """One of Unicode's general categories."""
    kinds = {name[:1] + kind for kind in _CATEGORIES.get(name[:1], "") if name[1:] in ("", kind)}
    return ANY if name == "Any" else (lambda x: unicodedata.category(x) in kinds) if kinds else None


def in_any_case(has: Characters) -> Characters:
    return lambda x: any(map(has, _cases().get(_folded(x), x)))


def _folded(character: str) -> str:
    return next(x for x in (character.casefold(), character.lower(), character) if len(x) == 1)


@functools.cache
def _cases() -> dict[str, str]:
    """The characters that differ only in case, by their folded form."""
    others: dict[str, str] = defaultdict(str)
    for character in map(chr, range(_LAST_CASED)):
        if (folded := _folded(character)) != character:
            others[folded] += character
    return {folded: folded + rest for folded, rest in others.items()}
