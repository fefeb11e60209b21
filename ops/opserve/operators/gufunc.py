"""Shape rules written as text: NumPy's gufunc signatures, extended."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opserve.base.errors import OpserveError, ShapeMismatch
from opserve.expr.algebra import substitute
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.expr.parser import parse_dimension
from opserve.operators.shapes import Dim, Shape, broadcast, show
from opserve.operators.solver import PartialShape, plain

_INNER = r"\([^()]*(?:\([^()]*(?:\([^()]*\)[^()]*)*\)[^()]*)*\)"  # brackets, nested up to three deep
_GROUPS = re.compile(rf"(?:{_INNER}(?:,{_INNER})*)?")
_ITEM = re.compile(rf"(?:[^(),]|{_INNER})+")


@dataclass(frozen=True)
class _Pattern:
    text: str
    leading: bool  # starts with `...`
    dims: tuple[PrimExpr | None, ...]  # None is `?`, which depends on the data

    @classmethod
    def parse(cls, text: str) -> "_Pattern":
        items = _ITEM.findall(text[1:-1])
        leading = items[:1] == ["..."]
        return cls(text, leading, tuple(None if i == "?" else parse_dimension(i) for i in items[leading:]))

    def fill(self, names: Mapping[str, Dim], leading: Shape | None) -> PartialShape | None:
        def value(dim: PrimExpr | None) -> Dim | None:
            known = dim is not None and all(name.name in names for name in variables(dim))
            return plain(substitute(dim, names)) if dim is not None and known else None

        head = leading if self.leading else ()
        return None if head is None else (*head, *map(value, self.dims))


class Signature:
    """A rule such as `(n,k),(units,k)->(n,units)`. It infers inputs as well as outputs."""

    def __init__(self, text: str, kwargs: Collection[str]) -> None:
        """Raises TypeError if the text is malformed."""
        sides = "".join(text.split()).split("->")
        if len(sides) != 2 or not all(map(_GROUPS.fullmatch, sides)):
            raise TypeError(f"shape {text!r} must look like '(n,k),(k,m)->(n,m)'")
        try:
            self.inputs, self.outputs = ([*map(_Pattern.parse, re.findall(_INNER, side))] for side in sides)
        except OpserveError as error:
            raise TypeError(f"shape {text!r}: {error}") from None
        bound = {dim.name for pattern in self.inputs for dim in pattern.dims if isinstance(dim, Var)}
        used = {
            n.name for p in self.inputs + self.outputs for d in p.dims if d is not None for n in variables(d)
        }
        if free := used - bound - set(kwargs):
            raise TypeError(
                f"shape {text!r}: {min(free)} is neither an input's dimension nor a kwarg; "
                "write ? for a dimension that depends on the data"
            )
        if any(p.leading for p in self.outputs) and not any(p.leading for p in self.inputs):
            raise TypeError(f"shape {text!r}: an output has ... but no input does")
        self._kwargs = used & set(kwargs)

    def infer(
        self, kwargs: Mapping[str, Any], inputs: Sequence[tuple[int, str, Shape | None]]
    ) -> tuple[list[Any], list[Any]]:
        """Input and output shapes, from each input's place in the signature, name and shape."""
        names: dict[str, Dim] = {n: kwargs[n] for n in self._kwargs if isinstance(kwargs[n], int)}
        heads: list[Shape | None] = []
        for place, name, shape in inputs:
            pattern = self.inputs[place]
            if shape is None:
                heads += [None] * pattern.leading
                continue
            extra = len(shape) - len(pattern.dims)
            if extra < 0 or (extra and not pattern.leading):
                raise ShapeMismatch(f"{name} must have shape {pattern.text}, got {show(shape)}")
            heads.append(shape[:extra])
            for dim, size in zip(pattern.dims, shape[extra:], strict=True):
                if isinstance(dim, Var):
                    names.setdefault(dim.name, size)
        leading = None if None in heads else broadcast(*(head for head in heads if head is not None))
        completed = [
            self.inputs[place].fill(names, shape and shape[: len(shape) - len(self.inputs[place].dims)])
            for place, _, shape in inputs
        ]
        return completed, [pattern.fill(names, leading) for pattern in self.outputs]
