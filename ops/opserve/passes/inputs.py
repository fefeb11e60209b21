"""Random inputs that a graph accepts, varied enough to reach all that it does."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve.arrays import BYTES, Array, is_text
from opserve.errors import InvalidInput, ShapeMismatch
from opserve.graph.graph import Graph
from opserve.graph.interface import infer_shapes, listed, required_inputs
from opserve.graph.sizing import sized, suitable_sizes, with_names
from opserve.limits import limits
from opserve.operators.specs import Spec, byte_count

_SIZES_TO_TRY = (8, 32, 64, 224, 2)  # not every limit on a size is known as a constraint


def random_inputs(
    graph: Graph, shapes: Mapping[str, Any] | None = None, *, rows: int | None = None, seed: int = 0
) -> dict[str, Array]:
    """An array for each input that a call must supply. Raises InvalidInput if it finds no shapes for them.

    `rows` is the size of each first axis that may vary. No other size depends on it or on `seed`, so
    calls that differ only in those can be joined.
    """
    rng = np.random.default_rng(seed)
    return {name: _random(spec, rng) for name, spec in _specs(graph, shapes or {}, rows).items()}


def _specs(graph: Graph, shapes: Mapping[str, Any], rows: int | None) -> dict[str, Spec]:
    required = required_inputs(graph)

    def infer(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        inferred = infer_shapes(graph, given)
        found = inferred.arguments | inferred.aux
        return {name: found.get(name, spec.shape) for name, spec in required.items()}, inferred.constraints

    known, constraints = infer(shapes)
    if unknown := [name for name, shape in known.items() if shape is None]:
        raise InvalidInput(f"random inputs need `shapes` for {listed(unknown)}")
    if any(None in shape for shape in known.values()):
        known, constraints = infer(with_names(known))
    for usual in _SIZES_TO_TRY:
        sizes = suitable_sizes(known.values(), constraints, usual)
        specs = {}
        for name, spec in required.items():
            shape = sized(known[name], sizes)
            if rows is not None and shape and not isinstance(known[name][0], int):
                shape = (rows, *shape[1:])
            specs[name] = Spec(shape, spec.dtype)
        try:
            infer_shapes(graph, {name: spec.shape for name, spec in specs.items()})
        except ShapeMismatch as error:
            refusal = error
            continue
        limits.check_memory(byte_count(list(specs.values())))
        return specs
    raise InvalidInput(
        f"found no sizes for the named dimensions, so give numbers; it tried {sizes}: {refusal}"
    )


def _random(spec: Any, rng: np.random.Generator) -> Array:
    if is_text(spec.dtype):
        return np.full(spec.shape, b"one two" if spec.dtype == BYTES else "one two", spec.dtype)
    if spec.dtype.kind in "biu":
        return np.asarray(rng.integers(0, 2, spec.shape), spec.dtype)
    return np.asarray(rng.normal(size=spec.shape), spec.dtype)
