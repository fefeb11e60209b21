"""A graph as a multipart form, which is how curl and browsers send files."""

import io
import sys
from codecs import BOM_UTF8
from typing import Any, cast

import python_multipart
from python_multipart.exceptions import FormParserError

from opserve.base.errors import BadBody, InvalidInput, excerpt
from opserve.wire import encoding as wire
from opserve.wire.messages import GraphUpload

MULTIPART = "multipart/form-data"
_CHUNK = 1 << 20
_SETTINGS = (
    "batch_size",
    "batch_wait",
    "pad",
    "precision",
    "samples",
)  # each is JSON, but a word needs no quotes


class Form(GraphUpload[Any]):
    data: dict[str, bytes] = {}  # noqa: RUF012  (an ONNX model's external data, by the files' names)


def read_upload(body: Any, content_type: str) -> Form:
    parts: dict[str, Any] = {}
    data: dict[str, bytes] = {}

    def add(name: bytes | None, content: Any, filename: bytes | None = None) -> None:
        key = (name or b"").decode(errors="replace")
        files, own = (data, (filename or b"").decode(errors="replace")) if key == "data" else (parts, key)
        if key not in ("symbol", "params", "onnx", "data", *_SETTINGS) or own in files:
            takes = f"the form takes symbol and params, or onnx and its data, and {', '.join(_SETTINGS)}"
            raise InvalidInput(f"{takes}, once each; got {excerpt(own)}")
        files[own] = content

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value or b""),
            lambda file: add(file.field_name, cast(io.BytesIO, file.file_object).getvalue(), file.file_name),
            config={"MAX_MEMORY_FILE_SIZE": sys.maxsize},
        )
        for start in range(0, len(body), _CHUNK):
            parser.write(bytes(body[start : start + _CHUNK]))
        parser.finalize()
    except FormParserError as error:
        raise BadBody(f"the body is not {MULTIPART}: {error}") from None
    if not bytes(body[-64:]).rstrip().endswith(b"--"):
        raise BadBody("the form is cut short: it lacks its closing boundary")
    settings = {key: _setting(key, parts[key]) for key in _SETTINGS if key in parts}
    return Form(**(parts | settings), data=data)


def _setting(key: str, text: bytes) -> Any:
    text = b'"%b"' % text if key == "precision" and text.isalnum() else text
    message = b'{"%b": %b}' % (key.encode(), text.removeprefix(BOM_UTF8))
    try:
        return getattr(wire.decode(message, GraphUpload, wire.JSON), key)
    except BadBody:
        raise InvalidInput(f"the form's {key} must be JSON, got {excerpt(text[:100])}") from None
