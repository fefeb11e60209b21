"""The values that aren't tensors: sequences and optionals. They exist only inside a graph."""

from collections.abc import Mapping, Sequence

from opserve.base.errors import MissingOp, excerpt
from opserve.graph.nodes import Node, Value, upstream

CONTAINER = "__container__"  # a hidden attribute: the kind of a variable that callers supply as a tensor


def containers(nodes: Sequence[Node], variables: Mapping[str, str] | None = None) -> dict[Value, str]:
    """Each with its kind: "sequence", "optional" or "optional sequence". `variables` has their kinds."""
    found: dict[Value, str] = {}
    for node in nodes:
        if (call := node.call) is not None:
            kinds = call.own.containers(call.env, [found.get(value, "") for value in node.inputs])
        else:
            kinds = (
                [(variables or {}).get(node.name, node.attrs.get(CONTAINER, ""))] if node.is_variable else []
            )
        found.update((value, kind) for value, kind in zip(node.outputs, kinds, strict=False) if kind)
    return found


def require_tensors(outputs: Sequence[Value]) -> None:
    kinds = containers(upstream(outputs))
    for value in outputs:
        if value in kinds:
            raise MissingOp(
                f"the output {excerpt(value.name)} is of type {kinds[value]}; only tensors can leave a graph"
            )
