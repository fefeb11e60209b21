"""The messages' JSON schemas, in the form that generators of clients need."""

import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from opserve.wire import encoding as wire
from opserve.wire.messages import Reply
from opserve.wire.tensors import Tensor

_FORMATS = {"integer": "int64", "number": "double"}  # without one, generators choose 32 bits
# Generators name a union after the first field that has it, unless it has a title.
_TITLES = {
    "integer string": "Dimension",
    "array object": "Kwargs",
    "number string": "Scalar",
    "object string": "Symbol",
    "array string": "TensorData",
    "boolean number": "Verify",
    "boolean number string": "PadValue",
}


def message_schemas(messages: Sequence[Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The schema of each message, and the components that they refer to."""
    found = msgspec.json.schema_components(
        [*map(_typed, messages)], ref_template="#/components/schemas/{name}"
    )
    # msgspec names a generic class after its arguments, and each of ours always has the same.
    text = re.sub(r'(?<=["/])([A-Z][A-Za-z]+)[_\[][^"]*Tensor[^"]*(?=")', r"\1", json.dumps(found))
    schemas, components = json.loads(text, object_hook=_completed)
    return dict(zip(messages, schemas, strict=True)), components


def _typed(message: Any) -> Any:
    """Requests may have bare numbers in place of tensors, and replies never do."""
    if getattr(message, "__parameters__", ()) and issubclass(message, Reply):
        return message[Tensor]
    return wire.typed(message, wire.JSON)


def _completed(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(kind := schema.get("type"), str) and kind in _FORMATS:
        schema["format"] = _FORMATS[kind]
    if "properties" in schema:  # unless told, generated clients refuse the fields that a later release adds
        schema.setdefault("additionalProperties", True)
    kinds = {option.get("type", "reference") for option in schema.get("anyOf", ())}
    if kinds >= {"integer", "number"}:
        # A number may be whole anyway, and generators take a union of all of JSON's types for no type at all.
        schema["anyOf"] = [option for option in schema["anyOf"] if option.get("type") != "integer"]
        kinds.remove("integer")
    if kinds >= {"reference", "array"}:
        schema["title"] = "OptionalTensorValue" if "null" in kinds else "TensorValue"
    elif title := _TITLES.get(" ".join(sorted(kinds - {"null"}))):
        schema["title"] = title
    return schema
