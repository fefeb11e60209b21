"""The table's routes in OpenAPI, with schemas made from the classes that read their bodies."""

import re
from typing import Any

from opserve.wire import encoding as wire
from opserve.wire.messages import Error
from opserve_service.app.examples import BODIES, GROUPS, group_of, name_for
from opserve_service.app.schemas import message_schemas
from opserve_service.handlers.forms import MULTIPART
from opserve_service.handlers.routes import ROUTES, Route

_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "properties": {
        "symbol": _FILE,
        "params": _FILE,
        "onnx": _FILE,
        "data": {"type": "array", "items": _FILE},
        "batch_size": {"type": "integer", "format": "int64"},
        "batch_wait": {"type": "number", "format": "double"},
        "pad": {"type": "string"},
        "precision": {"enum": ["float32", "bfloat16"]},
        "samples": _FILE,
    },
}
_PLAIN_ERROR = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
_MORE_PARAMETERS: dict[str, list[Any]] = {
    "get_graph_file": [
        {"name": "format", "in": "query", "required": True, "schema": {"enum": ["symbol", "params", "onnx"]}},
        {"name": "shapes", "in": "query", "description": "For ONNX, in JSON.", "schema": {"type": "string"}},
        {"name": "digest", "in": "query", "schema": {"type": "string"}},
    ],
    "list_ops": [{"name": "onnx", "in": "query", "schema": {"type": "boolean"}}],
    "get_graph": [{"name": "params", "in": "query", "schema": {"type": "boolean"}}],
    **{
        name: [
            {"name": x, "in": "header", "schema": {"type": "string"}} for x in ("If-Match", "If-None-Match")
        ]
        for name in ("put_graph", "delete_graph", "apply_stored_passes")
    },
}


def add_table_routes(document: dict[str, Any]) -> None:
    messages = (m for route in ROUTES.values() for m in (route.body, route.reply) if m is not None)
    by_message, components = message_schemas([Error, *dict.fromkeys(messages)])
    document["tags"] = [{"name": name, "description": about} for name, about in GROUPS.items()]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["tags"] = ["Server"]
    for route in ROUTES.values():
        document["paths"].setdefault(route.path, {})[route.method.lower()] = _operation(route, by_message)
    document["components"] = {
        "schemas": components,
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{}, {"key": []}]


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(schema: Any) -> dict[str, Any]:
        types = [wire.JSON] if route.is_open_inference else [wire.JSON, wire.MSGPACK]
        return {media_type: {"schema": schema} for media_type in types}

    in_path = [
        {
            "name": name,
            "in": "path",
            "required": True,
            "schema": {"type": "string"},
            "example": name_for(route),
        }
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    error = _PLAIN_ERROR if route.is_open_inference else schemas[Error]
    operation: dict[str, Any] = {
        "operationId": route.name,
        "summary": route.summary,
        "tags": [group_of(route)],
        "parameters": in_path + _MORE_PARAMETERS.get(route.name, []),
        "responses": {
            "200": {"description": "Done.", "content": content(schemas[route.reply])},
            "default": {"description": "Failed.", "content": content(error)},
        },
    }
    if route.reply is bytes:
        operation["responses"]["200"]["content"] = {
            "application/octet-stream": {"schema": _FILE},
            wire.JSON: {},
        }
    if route.body is not None:
        form = {MULTIPART: {"schema": _FORM}} if route.name == "put_graph" else {}
        operation["requestBody"] = {"required": True, "content": content(schemas[route.body]) | form}
        operation["requestBody"]["content"][wire.JSON]["example"] = BODIES[route.name]
    return operation
