"""Stages whose sizes are names, so that a model which sees every length is traced once, not for each."""

import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from opserve.base.errors import OpserveError, note_fallback
from opserve.base.specs import Spec
from opserve.execution.stages import Stage
from opserve.expr.algebra import apply, is_integer
from opserve.expr.nodes import IntImm, PrimExpr, Undecidable, Var, on_unequal
from opserve.expr.parser import parse
from opserve.operators.solver import has_holes
from opserve.program.sizing import Sizing

FEWEST_NODES = 64  # a smaller graph is traced about as quickly as its general stage is filled in
_MOST_PATTERNS = 32

_Make: TypeAlias = Callable[[Sequence[Any]], Any]  # it gives a `GraphStage`


class _General:
    """A last stage that was traced with names, and all that the trace took for granted of them."""

    def __init__(self, make: _Make, specs: Sequence[Any], work: Counter[str]) -> None:
        """`work` is that of the same stage on numbers."""
        unequal: set[tuple[Any, Any]] = set()

        def note(size: PrimExpr, other: Any) -> bool:
            if are_sizes := is_integer(size) and isinstance(other, PrimExpr | numbers.Integral):
                unequal.add((size, other))
            return are_sizes

        token = on_unequal.set(note)
        try:
            self._stage: Stage = make(specs)
        finally:
            on_unequal.reset(token)
        if not self._stage.is_last or self._stage.work - work:
            raise OpserveError("names hide what would make it quicker")
        if not all(x.is_sized for x in self._stage.whole.outputs):
            raise OpserveError("names hide the outputs' shapes")
        if self._stage.whole.is_random:
            raise OpserveError("a draw's stream depends on how its node was traced")
        assumed = set(map(parse, self._stage.constraints))
        # Code that was told that two sizes differ relies on it, unless it went on to require them equal.
        assumed |= {
            apply("!=", a, b) for a, b in unequal if not {apply("==", a, b), apply("==", b, a)} & assumed
        }
        self._assumed = [x for x in assumed if not has_holes(x) and not isinstance(x, IntImm)]

    def at(self, sizes: dict[str, int]) -> Stage | None:
        """The stage for these sizes, unless tracing them might have given another."""
        holds = all(map(Sizing(sizes, {}).filled, self._assumed))
        return self._stage.resized(sizes) if holds else None


class GeneralStages:
    """Notes which sizes change between the requests of one kind, and names them when they change again."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, Sequence[tuple[int, ...]]] = {}
        self._seen: dict[Hashable, Counter[str]] = {}  # with the work that each was
        self._general: dict[Hashable, _General | None] = {}

    def stage(self, kind: Hashable, tensors: Sequence[Any], make: _Make) -> Stage:
        """What `make(tensors)` gives. It must take specs too, and `kind` must determine the rest."""
        if len(self._seen) > _MOST_PATTERNS:
            for memory in self._firsts, self._seen, self._general:
                memory.clear()
        shapes = [x.shape for x in tensors]
        kind = (kind, *((len(x.shape), x.dtype) for x in tensors))
        names: dict[int, Var] = {}

        def named(size: int, first: int) -> int | Var:
            """Equal sizes share a name. 0 and 1 get none, since code treats them apart."""
            return size if size in (0, 1, first) else names.setdefault(size, Var(f"size{len(names)}"))

        firsts = self._firsts.get(kind, shapes)
        specs = [Spec(tuple(map(named, x.shape, y)), x.dtype) for x, y in zip(tensors, firsts, strict=True)]
        pattern = (kind, *specs)
        try:
            if names and pattern in self._seen and pattern not in self._general:
                self._general[pattern] = None
                self._general[pattern] = _General(make, specs, self._seen[pattern])
            general = self._general.get(pattern)
            if stage := general and general.at({var.name: size for size, var in names.items()}):
                return stage
        except (OpserveError, Undecidable) as error:  # the sizes themselves will do, or tell what is wrong
            note_fallback("a graph is traced again for new sizes", str(error))
        traced = make(tensors)
        if traced.is_last and traced.node_count >= FEWEST_NODES:
            self._firsts.setdefault(kind, shapes)
            self._seen[pattern] = traced.work
        return traced  # type: ignore[no-any-return]
