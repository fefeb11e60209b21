"""Shapes to try a graph on, where its user gives none, or only names."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opserve.base.errors import OpserveError
from opserve.expr.algebra import as_expr, substitute
from opserve.expr.nodes import IntImm, PrimExpr, variables
from opserve.expr.parser import parse
from opserve.graph.graph import Graph
from opserve.graph.interface import aux_names, infer_shapes, required_inputs
from opserve.graph.parameters import weight_names
from opserve.operators.solver import PartialShape

_RANKS = (2, 4, 3, 5, 1)  # a dense layer takes any, and most others only their own
_BATCH, _CHANNELS, _LARGEST = 2, 3, 4096
_MOST_GUESSES = 16
_MOST_STEPS = 5


def guessed_shapes(graph: Graph, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs' shapes: as given, as declared, or of the first rank that the graph accepts.

    An input whose shape follows from the others', as a weight's does, is left out.
    """
    nodes = graph.nodes
    weights = {*weight_names(nodes), *aux_names(nodes)}
    stated = {name: spec.shape for name, spec in required_inputs(graph).items() if name not in weights}
    found = {name: shape for name, shape in (stated | dict(shapes)).items() if shape is not None}
    unknown = [name for name in stated if name not in found]
    for _ in range(_MOST_GUESSES):
        if not unknown:
            break
        name = unknown.pop(0)
        for rank in _RANKS:
            with suppress(OpserveError):
                inferred = infer_shapes(graph, found | {name: [None] * rank}).arguments
                found[name], unknown = inferred[name], [other for other in unknown if inferred[other] is None]
                break
    return with_names(found)


def with_names(shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Each unknown dimension gets a name of its own: the usual one, with a number if that is taken."""
    taken = {str(dim).strip() for shape in shapes.values() for dim in shape}

    def named(axis: int, rank: int) -> str:
        usual = "NCHW"[axis] if rank == 4 or not axis else "D"
        name = next(x for x in (f"{usual}{n if n > 1 else ''}" for n in itertools.count(1)) if x not in taken)
        taken.add(name)
        return name

    return {
        name: [named(axis, len(shape)) if dim is None else dim for axis, dim in enumerate(shape)]
        for name, shape in shapes.items()
    }


def suitable_sizes(
    shapes: Iterable[PartialShape | None], constraints: Sequence[str], usual: int
) -> dict[str, int]:
    """A size for each name: `usual` but for batches and channels, or the nearest that constraints allow."""
    known = [shape for shape in shapes if shape]
    sizes = {name: _BATCH for shape in known for name in _names(shape[0])}
    sizes |= {name: usual for shape in known for dim in shape[1:] for name in _names(dim)}
    images = [shape for shape in known if len(shape) == 4 and all(map(_names, shape[1:]))]
    sizes |= {name: _CHANNELS for shape in images for name in _names(shape[1])}
    conditions = [x for x in map(parse, constraints) if _names(x) <= sizes.keys()]
    for condition in conditions:
        if _holds(condition, sizes):
            continue
        kept = [condition, *(x for x in conditions if _holds(x, sizes))]
        names = sorted(_names(condition))
        # Height and width change together if they can. Otherwise one name does.
        for group, size in itertools.product([names, *zip(names)], _outwards(usual)):
            tried = sizes | dict.fromkeys(group, size)
            if all(_holds(x, tried) for x in kept):
                sizes = tried
                break
    return sizes


def uneven_sizes(sizes: Mapping[str, int], constraints: Sequence[str]) -> dict[str, int]:
    """The sizes, with each made larger by a step of its own where the constraints allow that."""
    conditions, found = [x for x in map(parse, constraints) if _holds(x, sizes)], dict(sizes)
    for place, name in enumerate(sizes):
        tried = found | {name: sizes[name] + 1 + place % _MOST_STEPS}
        if all(_holds(x, tried) for x in conditions):
            found = tried
    return found


def sized(shape: PartialShape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(substitute(as_expr(dim), sizes)) for dim in shape if dim is not None)


def _names(dim: Any) -> set[str]:
    return {variable.name for variable in variables(dim)} if isinstance(dim, PrimExpr) else set()


def _outwards(usual: int) -> list[int]:
    return sorted(range(1, _LARGEST + 1), key=lambda size: abs(size - usual))


def _holds(condition: PrimExpr, sizes: Mapping[str, int]) -> bool:
    with suppress(OpserveError, ZeroDivisionError):
        value = substitute(condition, sizes)
        return isinstance(value, IntImm) and bool(value.value)
    return False
