"""Which calls a trace would freeze: those that draw, that change something, or that see the outside world."""

import dis
import random
from collections import defaultdict
from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from opserve.tracing.python.captures import codes_in

GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

PURE_MODULES = frozenset(
    """abc bisect builtins cmath collections copy dataclasses decimal enum fractions functools
    heapq itertools json math numbers operator re statistics string textwrap types typing""".split()  # noqa: SIM905
)
_IMPURE = {
    "builtins": ("print", "open", "input", "eval", "exec", "globals", "setattr", "delattr"),
    "numpy": ("load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez", "savetxt", "seterr"),
}
# What may be done with a captured list, dict or set.
_READING = frozenset(
    """copy count difference get index intersection isdisjoint issubset issuperset items keys
    union values __getitem__ __len__ __contains__""".split()  # noqa: SIM905
)


def is_impure(function: Any, package: str) -> bool:
    return getattr(function, "__name__", "") in _IMPURE.get(package, ()) and (
        isinstance(getattr(function, "__self__", np), ModuleType)
    )


def changes_its_owner(method: Any) -> bool:
    is_container = isinstance(method.__self__, MutableSequence | MutableMapping | MutableSet | Iterator)
    return is_container and method.__name__ not in _READING


def changes_when_read(value: Any) -> bool:
    return hasattr(type(value), "__next__") or issubclass(type(value), defaultdict)


def changes_its_first_argument(function: Any) -> bool:
    return getattr(function, "__name__", "").startswith(("heap", "insort"))


def makes_a_generator(function: Any) -> bool:
    return function is np.random.default_rng or (
        isinstance(function, type) and issubclass(function, GENERATORS)
    )


@lru_cache(maxsize=4096)
def assigns_outside(code: CodeType) -> bool:
    """Whether it has assignments to a global, or to a variable of a function around it."""
    instructions = (x for inner in codes_in(code) for x in dis.get_instructions(inner))
    return any(
        x.opname == "STORE_GLOBAL" or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
        for x in instructions
    )


@lru_cache(maxsize=4096)
def may_tell_apart(code: CodeType) -> bool:
    """Whether, unless it is rewritten, it might take another path for a stand-in than for an array."""
    instructions = (x for inner in codes_in(code) for x in dis.get_instructions(inner))
    return any(
        x.opname == "CHECK_EXC_MATCH" or (x.opname, x.argval) == ("LOAD_GLOBAL", "type") for x in instructions
    )
