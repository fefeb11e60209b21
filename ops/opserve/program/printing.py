"""A program as text. Two programs that print alike compute alike, so the text serves as an identity too."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from textwrap import indent
from typing import Any

from opserve.base.arrays import shown
from opserve.expr.algebra import substitute
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.operators.solver import has_holes
from opserve.program.form import Program, Step, Symbol
from opserve.program.routines import Routine


def printed(program: Program) -> str:
    return "\n".join(_Printer().lines(program))


class _Printer:
    def __init__(self) -> None:
        values, sizes = itertools.count(), itertools.count()
        self._names: dict[Symbol, str] = defaultdict(lambda: f"%{next(values)}")
        self._holes: dict[str, Var] = defaultdict(lambda: Var(f"unknown{next(sizes)}"))

    def lines(self, program: Program) -> Iterator[str]:
        for name, symbol in program.inputs.items():
            yield f"{self._defined([symbol])} = input {name!r}"
        for symbol in program.constants:
            contents: Any = symbol.contents
            is_short = contents.size == 1 or symbol.digest is None
            yield f"{self._defined([symbol])} = constant {contents if is_short else symbol.digest.hex()}"  # type: ignore[union-attr]
        for step in program.steps:
            yield from self._step(step)
        states = (f"{name!r}={self._names[symbol]}" for name, symbol in program.states.items())
        yield f"return {', '.join([*map(self._names.__getitem__, program.outputs), *states])}"

    def _step(self, step: Step) -> Iterator[str]:
        call = step.call
        inputs = ["None" if x is None else self._names[x] for x in step.inputs]
        kwargs = (f"{name}={self._sized(x)!r}" for name, x in call.kwargs.items() if x is not None)
        line = f"{self._defined(step.outputs)} = {call.operator.name}({', '.join([*inputs, *kwargs])})"
        yield line + (f"  # {call.reason}" if isinstance(call, Routine) and call.reason else "")
        if isinstance(call, Routine) and call.body:
            yield indent(printed(call.body), "    ")

    def _defined(self, symbols: Iterable[Symbol]) -> str:
        return ", ".join(f"{self._names[x]}: {shown(x.dtype)}{self._shape(x.shape)}" for x in symbols)

    def _shape(self, shape: Any) -> str:
        return "" if shape is None else f"[{', '.join(map(str, self._sized(shape)))}]"

    def _sized(self, item: Any) -> Any:
        """With the unknown sizes numbered from 0, since every trace has its own."""
        if isinstance(item, tuple):
            return tuple(map(self._sized, item))
        if not isinstance(item, PrimExpr):
            return item
        holes = sorted((x.name for x in variables(item) if has_holes(x)), key=lambda name: (len(name), name))
        return substitute(item, {name: self._holes[name] for name in holes})
