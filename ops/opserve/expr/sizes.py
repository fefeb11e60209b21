"""Working with named sizes as if they were numbers.

While a call is traced and planned, each name has that call's number. A question about the names gets the
answer that holds for those numbers, and becomes a *guard*. What has been made then serves every call for
which all guards give the same answers.
"""

import itertools
import marshal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np

from opserve.expr.algebra import apply
from opserve.expr.functions import FUNCTIONS, operand_count
from opserve.expr.integer import terms
from opserve.expr.nodes import (
    COMPARISONS,
    FLOAT,
    Apply,
    FloatImm,
    IntImm,
    PrimExpr,
    Undecidable,
    Var,
    current_sizes,
    fold,
    variables,
)

_USUAL = 64  # the least that a name is taken to be where only speed is at stake
_INFIX = {"+", "-", "*", "//", "%", *COMPARISONS}
_serials = itertools.count(1)
_SCOPE = {"floating": lambda function, *operands: float(FUNCTIONS[function](*map(np.float64, operands)))}


class Sizes:
    """Inside `with`, `bool` and `==` of expressions ask here. `int` is refused, as without it."""

    def __init__(self, numbers: Mapping[str, int], fixed: Iterable[str] = ()) -> None:
        """The names that are `fixed` came with a program, and can't be replaced by their numbers."""
        self.numbers, self._fixed = dict(numbers), set(fixed)
        self.serial = next(_serials)  # for caches of what has been decided with it
        self.guards: dict[PrimExpr, bool] = {}
        self.parts: dict[Var, PrimExpr] = {}  # names of our own, for long expressions
        self.needed: set[str] = set()  # the names that code has last needed as numbers
        self.equal: dict[str, str | None] = {}  # those found equal to another name, or to a number
        self._compares = True
        self._values: dict[PrimExpr, Any] = {Var(name): x for name, x in numbers.items()}
        self._usual: dict[PrimExpr, Any] = {Var(name): max(x, _USUAL) for name, x in numbers.items()}
        self._names = set(self._values)

    def __enter__(self) -> Self:
        self._token = current_sizes.set(self if self.numbers else None)
        return self

    def __exit__(self, *_: object) -> None:
        current_sizes.reset(self._token)

    def covers(self, expr: PrimExpr) -> bool:
        return variables(expr) <= self._names

    def value(self, expr: PrimExpr, is_usual: bool = False) -> Any:
        """With no guard."""
        return fold(expr, lambda leaf: leaf.value, _computed, self._usual if is_usual else self._values)  # type: ignore[attr-defined]

    def holds(self, expr: PrimExpr) -> bool:
        return (
            bool(expr) if isinstance(expr, IntImm) else self.guards.setdefault(expr, bool(self.value(expr)))
        )

    def are_equal(self, left: PrimExpr, right: Any) -> bool:
        """For two that are written differently."""
        if isinstance(right, np.ndarray) and self._compares:
            self.refuse(left)
        if not self._compares or not isinstance(right, PrimExpr | Real):
            return False
        condition = apply("==", left, right)  # type: ignore[arg-type]
        if not self.covers(condition) or not self.holds(condition):
            return False
        factors = [] if condition.dtype == FLOAT else [x for product in terms(left - right) for x in product]  # type: ignore[arg-type]
        free = [x for x in factors if isinstance(x, Var) and x.name not in self._fixed]
        is_alike = len(factors) == 2 and all(isinstance(x, Var) for x in factors)
        if free and (len(factors) == 1 or (is_alike and len({*map(self.value, factors)}) == 1)):
            self.equal[free[0].name] = next((str(x) for x in factors if x is not free[0]), None)
            raise Undecidable(f"{left} is {right}")  # it is quicker to start again with that
        return True

    def refuse(self, expr: PrimExpr) -> NoReturn:
        self.needed = {x.name for x in variables(expr)} - self._fixed
        raise Undecidable(f"{expr} is needed as a number")

    @contextmanager
    def by_spelling(self) -> Iterator[None]:
        """For a planner, in which `==` only opens short cuts. It is then true if it is so at every size."""
        self._compares = False
        yield
        self._compares = True

    def named(self, expr: PrimExpr) -> Var:
        self.parts[name := Var(f"part{len(self.parts)}")] = expr
        self._values[name], self._usual[name] = self.value(expr), self.value(expr, is_usual=True)
        self._names.add(name)
        return name


def _computed(function: str, *operands: Any) -> Any:
    return _implementation(function, float in map(type, operands))(*operands)


@lru_cache
def _implementation(function: str, is_floating: bool) -> Any:
    text = _spelled(function, is_floating, [f"operands[{at}]" for at in range(_arity(function))])
    return eval(f"lambda *operands: {text}", _SCOPE)


def _arity(function: str) -> int:
    return 2 if function in ("//", "%") else operand_count(function)


def _spelled(function: str, is_floating: bool, operands: list[str]) -> str:
    if function in _INFIX and not is_floating:
        return f" {function} ".join(operands)
    if function in ("min", "max") and not is_floating:
        return "{0} if {0} {2} {1} else {1}".format(*operands, "<" if function == "min" else ">")
    if function == "neg":
        return f"-{operands[0]}"
    return f"floating({function!r}, {', '.join(operands)})"


class Evaluator:
    """Nested tuples with expressions in them, as a function from the names' numbers to plain tuples."""

    def __init__(self, structure: Any, parts: Mapping[Var, PrimExpr] = {}) -> None:
        lines: list[str] = []
        self._others: list[Any] = []
        known: dict[PrimExpr, str] = {}

        def assigned(text: str) -> str:
            lines.append(f"    x{len(lines)} = {text}\n")
            return f"x{len(lines) - 1}"

        def spell(item: Any) -> str:
            if type(item) is int or item is None:
                return repr(item)
            if type(item) is tuple:
                return f"({''.join(f'{spell(x)}, ' for x in item)})"
            if isinstance(item, IntImm):
                return f"({item.value})"
            if isinstance(item, FloatImm) or not isinstance(item, PrimExpr):
                self._others.append(item.value if isinstance(item, FloatImm) else item)
                return f"others[{len(self._others) - 1}]"
            if item not in known and isinstance(item, Apply):
                known[item] = assigned(
                    _spelled(item.function, item.dtype == FLOAT, [*map(spell, item.operands)])
                )
            elif item not in known:
                known[item] = assigned(f"numbers[{item.name!r}]")  # type: ignore[attr-defined]
            return known[item]

        for name, expr in parts.items():
            known[name] = spell(expr)
        result = spell(structure)
        source = f"def evaluate(numbers, others):\n{''.join(lines)}    return {result}"
        self.__setstate__((marshal.dumps(compile(source, "<sizes>", "exec")), self._others))

    def __getstate__(self) -> tuple[bytes, list[Any]]:
        return self._code, self._others

    def __setstate__(self, state: tuple[bytes, list[Any]]) -> None:
        self._code, self._others = state
        exec(marshal.loads(self._code), _SCOPE, scope := dict[str, Any]())
        self._evaluate = scope["evaluate"]

    def __call__(self, numbers: Mapping[str, int]) -> Any:
        return self._evaluate(numbers, self._others)


def has_names(structure: Any) -> bool:
    return any(map(has_names, structure)) if isinstance(structure, tuple) else isinstance(structure, PrimExpr)


evaluator = lru_cache(maxsize=4096)(Evaluator)


def filled(structure: Any, numbers: Mapping[str, int]) -> Any:
    """A size, or nested tuples of them, in numbers."""
    return evaluator(structure)(numbers) if numbers and has_names(structure) else structure


def is_given(size: Any) -> bool:
    """Whether it is a number, or has one in the call that is being planned."""
    return type(size) is int or (
        isinstance(size, PrimExpr) and (sizes := current_sizes.get()) is not None and sizes.covers(size)
    )


def usual(size: Any) -> Any:
    """A number to tune for; or a tuple of them. Whatever is chosen by it must be right at every size."""
    if isinstance(size, tuple | list):
        return tuple(map(usual, size))
    if type(size) is int or not isinstance(size, PrimExpr):
        return size
    return size.value if isinstance(size, IntImm) else current_sizes.get().value(size, is_usual=True)


def are_equal(left: Any, right: Any) -> bool:
    """With a guard, also where `==` goes by the spelling."""
    return not (left - right)


def _extreme(function: str, left: Any, right: Any) -> Any:
    if type(left) is type(right) is int:
        return min(left, right) if function == "min" else max(left, right)
    result = apply(function, left, right)
    return result.value if isinstance(result, IntImm) else result


def smaller(left: Any, right: Any) -> Any:
    """`min`, with no guard."""
    return _extreme("min", left, right)


def larger(left: Any, right: Any) -> Any:
    return _extreme("max", left, right)


def shortened(size: Any) -> Any:
    """A name for a size that isn't negative, lest what is computed from it grow long. Only for a plan."""
    if not isinstance(size, Apply):
        return size.value if isinstance(size, IntImm) else size
    return current_sizes.get().named(size)
