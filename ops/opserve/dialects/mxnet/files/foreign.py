"""What the node of an unknown operator holds beside its kwargs and inputs, such as `subgraphs`."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.errors import InvalidGraph, excerpt
from opserve.graph.nodes import Node

# They are kept as JSON among the node's hidden attributes, under a key that no file can spell.
FOREIGN_FIELDS = "foreign fields"

_OWN_FIELDS = {"op", "name", "inputs", "param", "attr", "attrs", "backward_source_id"}
_DEEPEST = 64


def keep_fields(node: Node, entry: Mapping[str, Any], earlier: Sequence[Node]) -> None:
    fields = {key: value for key, value in entry.items() if key not in _OWN_FIELDS}
    if not _is_plain(fields, _DEEPEST):
        raise InvalidGraph(f"node {excerpt(node.name)} holds more than JSON of at most {_DEEPEST} levels")
    if positions := fields.pop("control_deps", None):
        if not isinstance(positions, list) or not all(
            isinstance(position, int) and 0 <= position < len(earlier) for position in positions
        ):
            raise InvalidGraph(f"the control_deps of node {excerpt(node.name)} must be nodes before it")
        fields["control_deps"] = [earlier[position].name for position in positions]  # positions will change
    if fields:
        node.attrs[FOREIGN_FIELDS] = json.dumps(fields)


def kept_fields(node: Node, earlier: Mapping[str, int]) -> dict[str, Any]:
    """The fields to write, given the positions by name of the nodes that are written before it."""
    fields: dict[str, Any] = json.loads(node.attrs[FOREIGN_FIELDS]) if FOREIGN_FIELDS in node.attrs else {}
    if names := fields.get("control_deps"):
        if absent := [name for name in names if name not in earlier]:
            raise InvalidGraph(
                f"node {excerpt(node.name)} can't be written without loss: its control_deps name "
                f"{excerpt(absent[0])}, which is not computed before it"
            )
        fields["control_deps"] = [earlier[name] for name in names]
    return fields


def _is_plain(value: Any, depth: int) -> bool:
    """Whether both JSON and msgpack can carry it."""
    if isinstance(value, dict):
        return all(isinstance(key, str) for key in value) and _is_plain([*value, *value.values()], depth)
    if isinstance(value, list | tuple):
        return depth > 0 and all(_is_plain(item, depth - 1) for item in value)
    if isinstance(value, int):
        return -(2**63) <= value < 2**64
    if isinstance(value, str):
        return value.encode(errors="replace").decode() == value
    return value is None or (isinstance(value, float) and math.isfinite(value))
