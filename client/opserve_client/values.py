"""Python's values to the wire's and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import opserve
from opserve.base.arrays import Array
from opserve.expr.parser import parse_dimension
from opserve.operators.kwargs import to_native
from opserve.operators.solver import PartialShape
from opserve.wire.tensors import to_array


def natives(named: Mapping[str, Any] | None) -> dict[str, Any]:
    """Kwargs, options or shapes, in which an array is a list and not a tensor."""
    return {name: to_native(value) for name, value in (named or {}).items()}


def received(tensor: Any) -> Array:
    return None if tensor is None else to_array(tensor, may_shift=True)


def received_by_name(tensors: Mapping[str, Any] | None) -> dict[str, Array]:
    return {name: received(tensor) for name, tensor in (tensors or {}).items()}


def received_shape(shape: Sequence[int | str | None] | None) -> PartialShape | None:
    if shape is None:
        return None
    return tuple(parse_dimension(dim) if isinstance(dim, str) else dim for dim in shape)


def sent_graph(graph: "opserve.Graph") -> dict[str, Any]:
    from opserve.api.engine import write_symbol

    return {"symbol": write_symbol(graph), "args": graph.args, "aux": graph.aux}


def received_graph(reply: Any) -> "opserve.Graph":
    from opserve.api.engine import read_model

    return read_model(reply.symbol, args=received_by_name(reply.args), aux=received_by_name(reply.aux))


def received_within(field: Any) -> Any:
    """A reply's list or dict of tensors, however deep. An absent one stays None."""
    if isinstance(field, dict):
        return {name: received_within(x) for name, x in field.items()}
    return [*map(received, field)] if isinstance(field, list) else received(field)
