"""How a graph holds traced calls that depend on tensors' sizes."""

import json
from typing import Any

from opserve.base.errors import InvalidInput, excerpt
from opserve.composites.base import composite
from opserve.composites.subgraphs import numbered_outputs
from opserve.expr.algebra import substitute
from opserve.expr.parser import parse
from opserve.operators.kwargs import Positive
from opserve.operators.registry import registry
from opserve.operators.shapes import normalize_axis, require_rank, same
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply


@composite("np::sized", active_outputs=lambda num_outputs: numbered_outputs(num_outputs))
def sized(
    *inputs: Tensor, op: str, settings: str, axes: tuple[int, ...], num_outputs: Positive = 1
) -> Tensor:
    """Apply `op`. The last inputs give only their sizes along `axes`, as size0, size1 and so on.

    `settings` has its kwargs in JSON, among them `{"expression": "2 * size0"}`.
    """
    if op not in registry.builtins or not 0 < len(axes) <= len(inputs):
        raise InvalidInput(f"it needs a built-in operator and an input for each axis, got {excerpt(op)}")
    own, sources = inputs[: -len(axes)], zip(inputs[-len(axes) :], axes, strict=True)
    sizes = {f"size{place}": x.shape[normalize_axis(axis, x.ndim)] for place, (x, axis) in enumerate(sources)}

    def read(value: Any) -> Any:
        if isinstance(value, dict):
            return substitute(parse(str(value.get("expression"))), sizes)
        return tuple(map(read, value)) if isinstance(value, list) else value

    return apply(op, *own, **{key: read(value) for key, value in dict(json.loads(settings)).items()})


@composite("np::of_shape")
def of_shape(data: Tensor, *, sizes: tuple[int, ...]) -> Tensor:
    """The input, which must have these sizes. -1 stands for any."""
    require_rank(data.shape, "data", len(sizes))
    for axis, (size, wanted) in enumerate(zip(data.shape, sizes, strict=True)):
        if wanted >= 0:
            same(size, wanted, f"axis {axis} and the size that `trace` saw")
    return data
