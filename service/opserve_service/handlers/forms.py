"""A graph as a multipart form, which is how curl and browsers send files."""

import io
import sys
from typing import Any, cast

import python_multipart
from python_multipart.exceptions import FormParserError

from opserve.errors import BadBody, InvalidInput
from opserve.formats.messages import GraphUpload

MULTIPART = "multipart/form-data"
_CHUNK = 1 << 20


def read_upload(body: Any, content_type: str) -> GraphUpload[Any]:
    parts: dict[str, Any] = {}

    def add(name: bytes | None, content: Any) -> None:
        key = (name or b"").decode(errors="replace")
        if key not in ("symbol", "params") or key in parts:
            raise InvalidInput(f"the form takes the files symbol and params, once each; got {key[:80]!r}")
        parts[key] = content

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, field.value or b""),
            lambda file: add(file.field_name, cast(io.BytesIO, file.file_object).getvalue()),
            config={"MAX_MEMORY_FILE_SIZE": sys.maxsize},
        )
        for start in range(0, len(body), _CHUNK):
            parser.write(bytes(body[start : start + _CHUNK]))
        parser.finalize()
    except FormParserError as error:
        raise BadBody(f"the body is not {MULTIPART}: {error}") from None
    if not bytes(body[-64:]).rstrip().endswith(b"--"):
        raise BadBody("the form is cut short: it lacks its closing boundary")
    return GraphUpload(**parts)
