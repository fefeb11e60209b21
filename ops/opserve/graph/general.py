"""Stages whose sizes are names, so that a model which sees every length is traced once, not for each."""

import numbers
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias, cast

from opserve.base.errors import OpserveError
from opserve.base.specs import Spec, fits
from opserve.expr.algebra import apply, is_integer, substitute
from opserve.expr.nodes import FloatImm, IntImm, PrimExpr, Var, on_unequal
from opserve.expr.parser import parse
from opserve.graph.stages import Stage
from opserve.graph.steps import Forward, Step
from opserve.operators.call import Call
from opserve.operators.solver import has_holes

FEWEST_NODES = 64  # a smaller graph is traced about as quickly as its general stage is filled in
_MOST_PATTERNS = 32

_Make: TypeAlias = Callable[[Sequence[Any]], Stage]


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
            self._stage = make(specs)
        finally:
            on_unequal.reset(token)
        if not self._stage.is_last or self._stage.work - work:
            raise OpserveError("names hide what would make it quicker")
        self._whole = self._stage.whole()
        if not all(map(self._whole.is_static, self._whole.outputs)):
            raise OpserveError("names hide the outputs' shapes")
        if self._whole.is_random:
            raise OpserveError("a draw's stream depends on how its node was traced")
        assumed = set(map(parse, self._stage.constraints))
        # Code that was told that two sizes differ relies on it, unless it went on to require them equal.
        assumed |= {
            apply("!=", a, b) for a, b in unequal if not {apply("==", a, b), apply("==", b, a)} & assumed
        }
        self._assumed = [x for x in assumed if not has_holes(x) and not isinstance(x, IntImm)]
        # Layers that repeat are filled in, and checked, once.
        self._kinds: dict[Any, list[Forward]] = {}
        for step in cast(list[Forward], self._whole.steps):
            key = (step.call, *self._whole.specs_of(step.inputs), *step.specs)
            self._kinds.setdefault(key, []).append(step)

    def at(self, sizes: Mapping[str, int]) -> Stage | None:
        """The stage for these sizes, unless tracing them might have given another."""

        @cache
        def number(size: PrimExpr) -> Any:
            result = substitute(size, sizes)
            return result.value if isinstance(result, IntImm | FloatImm) else None

        def filled(item: Any) -> Any:
            if isinstance(item, tuple):
                return tuple(map(filled, item))
            return number(item) if isinstance(item, PrimExpr) else item

        @cache
        def sized(spec: Spec) -> Spec:
            return Spec(filled(spec.shape), spec.dtype)

        if not all(map(number, self._assumed)):
            return None
        whole = replace(self._whole, specs={value: sized(x) for value, x in self._whole.specs.items()})
        steps: dict[Step, Step] = {}
        for alike in self._kinds.values():
            call, specs = alike[0].call, [*map(sized, alike[0].specs)]
            if (kwargs := {name: filled(x) for name, x in call.kwargs.items()}) != call.kwargs:
                call = Call(call.operator, kwargs, is_train=call.is_train, input_count=len(call.inputs))
            # Kernels take their addresses from these shapes, so the operator's own rule has the last word.
            for spec, ruled in zip(specs, call.expect(whole.specs_of(alike[0].inputs)), strict=True):
                if not fits(spec.shape, ruled.shape) or ruled.dtype not in (spec.dtype, None):
                    return None
            steps.update((step, step.twin(call, specs)) for step in alike)
        whole.steps = [steps[step] for step in whole.steps]
        return self._stage.with_whole(whole)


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
        with suppress(Exception):  # then the sizes themselves will do, or tell what is wrong with them
            if names and pattern in self._seen and pattern not in self._general:
                self._general[pattern] = None
                self._general[pattern] = _General(make, specs, self._seen[pattern])
            general = self._general.get(pattern)
            if stage := general and general.at({var.name: size for size, var in names.items()}):
                return stage
        stage = make(tensors)
        if stage.is_last and stage.node_count >= FEWEST_NODES:
            self._firsts.setdefault(kind, shapes)
            self._seen[pattern] = stage.work
        return stage
