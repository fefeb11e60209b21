"""A Jacobian: its rows come from backward, and its columns from forward mode."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import TooLarge
from opserve.base.limits import limits
from opserve.base.progress import Progress, reporting
from opserve.base.specs import Spec, byte_count
from opserve.composites.derivatives import Linearized
from opserve.operators.call import Call
from opserve.operators.differences import is_floating, unit

Jacobian: TypeAlias = dict[str, dict[str, Array]]  # by output, then by argument

_MOST_COLUMNS, _COLUMN_BYTES = 256, 16 << 20  # that are computed together


def jacobian_specs(
    call: Call, inputs: Sequence[Any], outputs: Sequence[Any], wrt: Sequence[str] | None
) -> dict[tuple[str, str], Spec]:
    """Each block's shape and dtype, by output and argument. Outputs of unknown shape are left out."""
    names = set(call.differentiable(inputs, wrt))
    return {
        (output, name): Spec((*y.shape, *x.shape), np.result_type(y.dtype, x.dtype))
        for output, y in zip(call.outputs, outputs, strict=True)
        for name, x in zip(call.arguments, inputs, strict=False)
        if name in names and y.shape is not None and y.dtype is not None and is_floating(y)
    }


def jacobian(
    point: Linearized, wrt: Sequence[str] | None, backward: Callable[..., list[Array | None]] | None = None
) -> Jacobian:
    """Computed by rows or by columns, whichever are fewer. `backward` may replace the call's own."""
    call, places = point.call, point.places(point.call.differentiable(point.inputs, wrt))
    specs = jacobian_specs(call, point.inputs, point.outputs, wrt)
    limits.check_memory(byte_count([*point.inputs, *point.outputs, *specs.values()]), "for its Jacobian")
    blocks = {key: np.zeros(*spec) for key, spec in specs.items()}
    columns = [(name, index) for name, at in places.items() for index in np.ndindex(point.inputs[at].shape)]
    rows = sum(y.size for y in point.outputs if is_floating(y))
    is_real = all(block.dtype.kind == "f" for block in blocks.values())
    progress = Progress()
    with reporting(None):
        if rows <= len(columns) and is_real and not (call.is_approximate or point.is_loss_head([*places])):
            filling, total = _fill_rows(point, blocks, places, backward or call.backward), rows
        else:
            point.check_phases([*places])
            filling, total = _fill_columns(point, blocks, places, columns), len(columns)
        for done, _ in enumerate(filling if rows and columns else (), 1):
            progress(done, total)
    return {y: {x: block for (of, x), block in blocks.items() if of == y} for y in call.outputs}


def _fill_rows(
    point: Linearized, blocks: Any, places: dict[str, int], backward: Callable[..., Any]
) -> Iterator[None]:
    for at, index, _, out_grads in point.unit_gradients():
        grads = backward(out_grads, point.saved, point.outputs, list(places), point.context.seed)
        for name, place in places.items():
            if grads[place] is not None:
                blocks[point.call.outputs[at], name][index] = grads[place]
        yield


def _fill_columns(
    point: Linearized, blocks: Any, places: dict[str, int], columns: list[Any]
) -> Iterator[None]:
    def fill(chunk: list[Any]) -> None:
        directions = [[*[None] * places[x], unit(point.inputs[places[x]], index)] for x, index in chunk]
        for (name, index), tangents in zip(chunk, point.push(directions), strict=True):
            for output, tangent in zip(point.call.outputs, tangents, strict=True):
                if tangent is not None:
                    blocks[output, name][(..., *index)] = tangent

    count = _COLUMN_BYTES // max(byte_count([*point.inputs, *point.outputs]), 1)
    count = 1 if point.call.is_approximate else max(1, min(count, _MOST_COLUMNS))
    while chunk := columns[:count]:
        try:
            fill(chunk)
        except TooLarge:
            if count == 1:
                raise
            count //= 2
        else:
            del columns[:count]
            yield from [None] * len(chunk)
