"""What the rewrites share."""

from typing import Any

import numpy as np

from opserve.graph.graph import Graph
from opserve.graph.nodes import Node, Value
from opserve.passes.pattern import Pattern


def onnx_pattern(op_type: str | tuple[str, ...], /, *inputs: Pattern | str, **options: Any) -> Pattern:
    op_types = [op_type] if isinstance(op_type, str) else op_type
    return Pattern([f"onnx::{name}" for name in op_types], *inputs, **options)


def attributes(node: Node) -> dict[str, Any]:
    """The kwargs, for a node like this one that may have other inputs."""
    return {name: node.kwargs[name] for name in node.stated if name not in ("input_count", "absent")}


def add_beside(graph: Graph, node: Node, op_type: str, *inputs: Any, **kwargs: Any) -> Value:
    """Add a node in this one's operator set. An input that is an array becomes a parameter."""
    values = [
        x if isinstance(x, Value) else graph.alloc_arg(f"{node.name}_{place}", np.asarray(x))
        for place, x in enumerate(inputs)
    ]
    return graph.add(f"onnx::{op_type}", *values, **kwargs | {"opset": node.kwargs["opset"]})  # type: ignore[no-any-return]


def number(graph: Graph, value: Value) -> float | None:
    """The one element of a parameter that adds no axis to what it is broadcast with."""
    array = graph.constant(value)
    return array.item() if array is not None and array.size == 1 and array.ndim <= 1 else None


def integers(graph: Graph, node: Node, name: str) -> tuple[int, ...] | None:
    """An attribute or, in later operator sets, the input of that name."""
    value = dict(node.roles()).get(name)
    if value is None:
        return node.kwargs.get(name)
    array = graph.constant(value)
    return None if array is None else tuple(array.ravel().tolist())
