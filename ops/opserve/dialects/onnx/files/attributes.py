"""A node's attributes as kwargs: those of a built-in, and those of a plugin."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from opserve.base.arrays import STRING
from opserve.base.errors import InvalidGraph, InvalidInput, MissingOp, excerpt
from opserve.base.tables import Table
from opserve.dialects.onnx.files.functions import domain_of
from opserve.dialects.onnx.files.tensors import READABLE_TYPES, ExternalData, as_text, read_tensor
from opserve.dialects.onnx.operators.operator import ELEMENT_TYPES, PREFIX, RESERVED, OnnxOperator
from opserve.operators.call import Call
from opserve.operators.kwargs import TABLE, to_native
from opserve.operators.registry import registry

_KINDS = onnx.AttributeProto
_LISTS: dict[int, Any] = {_KINDS.FLOATS: "float32", _KINDS.INTS: "int64", _KINDS.STRINGS: STRING}


def built_in(proto: Any) -> OnnxOperator | None:
    """Our operator of this node's type. Outside the standard domain, a plugin of its full name wins."""
    domain = domain_of(proto)
    name = f"{domain}::{proto.op_type}" if domain else PREFIX + proto.op_type
    operator = registry.builtins.get(name)
    is_ours = isinstance(operator, OnnxOperator) and operator.domain == domain
    return operator if is_ours and name not in registry.plugins else None  # type: ignore[return-value]


def trimmed(names: Sequence[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def structure_of(proto: Any, opset: int) -> dict[str, Any]:
    absent = tuple(place for place, name in enumerate(trimmed(proto.input)) if not name)
    return {"opset": opset, "output_count": len(trimmed(proto.output)), "absent": absent}


def kwargs_for(operator: OnnxOperator, proto: Any, opset: int, external: ExternalData) -> dict[str, Any]:
    """Of a node without subgraphs. MissingOp names the form of the operator that we lack."""
    schema = {x.name: x for x in operator.list_kwargs()}
    kwargs = structure_of(proto, opset)
    for attribute in proto.attribute:
        if (kwarg := schema.get(attribute.name + "_" * (attribute.name in RESERVED))) is None:
            raise MissingOp(f"{operator.name} with the attribute {attribute.name}")
        value = _table(attribute, external) if kwarg.type.startswith(TABLE) else plain_value(attribute)
        try:
            kwargs[kwarg.name] = kwarg.parse(value)
        except InvalidInput:
            value = None
        if value is None:
            raise MissingOp(f"{operator.name} with this value of {attribute.name}")
    try:
        Call(operator, kwargs, input_count=len([*filter(None, proto.input)]))
    except InvalidGraph as error:  # no implementation could run it
        raise error.at(f"node {excerpt(proto.name)}") from None
    except InvalidInput as error:
        raise MissingOp(str(error)) from None
    return kwargs


def _table(attribute: Any, external: ExternalData) -> Table | None:
    if attribute.type in _LISTS:
        items = plain_value(attribute) if attribute.strings else attribute.floats or attribute.ints
        return Table(np.array(items[:], _LISTS[attribute.type]), is_list=True)
    if attribute.HasField("t") and attribute.t.data_type in READABLE_TYPES:
        return Table(read_tensor(attribute.t, external), is_list=False)
    return None


def attribute_value(attribute: Any, external: ExternalData) -> Any:
    """What a plugin gets. Of a graph or the like, it learns only that the node has one."""
    if attribute.HasField("t") and attribute.t.data_type in ELEMENT_TYPES:
        return to_native(read_tensor(attribute.t, external).tolist())
    value = plain_value(attribute)
    return onnx.AttributeProto.AttributeType.Name(attribute.type) if value is None else value


def plain_value(attribute: Any) -> Any:
    """Numbers and text. None for anything else."""
    values: dict[int, Callable[[], Any]] = {
        _KINDS.FLOAT: lambda: attribute.f,
        _KINDS.INT: lambda: attribute.i,
        _KINDS.STRING: lambda: attribute.s.decode(errors="replace"),
        _KINDS.FLOATS: lambda: tuple(attribute.floats),
        _KINDS.INTS: lambda: tuple(max(x, 1 - 2**63) for x in attribute.ints),
        _KINDS.STRINGS: lambda: tuple(x.decode(errors="replace") for x in attribute.strings),
        _KINDS.TYPE_PROTO: lambda: as_text(attribute.tp),
    }
    return values[attribute.type]() if attribute.type in values else None
