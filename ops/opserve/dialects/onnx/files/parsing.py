"""From a file's bytes to ONNX's message, or to an error that says what the file is instead."""

import codecs
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from opserve.base.errors import InvalidGraph
from opserve.dialects.onnx.files.tensors import LFS_POINTER

_OTHER_FORMATS = {
    LFS_POINTER: "a Git LFS pointer, not the file itself; run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as PyTorch saves; export the model with torch.onnx.export",
    b"\x80": "a pickle, such as PyTorch saves; export the model with torch.onnx.export",
    b"\x89HDF": "HDF5, such as Keras saves",
    b"\x1f\x8b": "compressed with gzip",
    b"\x12\x01\0\0\0\0\0\0": "an MXNet .params file",
    b"GGUF": "GGUF",
    b"{": "JSON",
    b"<": "a web page or XML",
}


def parsed(data: bytes) -> Any:
    if not data.strip():
        raise InvalidGraph("the ONNX file is empty")
    as_text = data[:200].removeprefix(codecs.BOM_UTF8).lstrip(b" \r\n")
    for start, kind in _OTHER_FORMATS.items():
        if data.startswith(start) or as_text.startswith(start):
            raise InvalidGraph(f"the file is not ONNX: it is {kind}")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        looks_right = data[:1] == b"\x08"  # the IR version comes first
        problem = "is cut short (truncated), damaged or nested too deeply" if looks_right else "is not ONNX"
        raise InvalidGraph(f"the file {problem}: its {len(data):,} bytes can't be parsed") from None
    if not model.graph.output or not (model.opset_import or model.ir_version in (1, 2)):
        raise InvalidGraph(
            "the file is cut short (truncated) or not ONNX: it lacks outputs or an operator set"
        )
    return model


def require_utf8(message: Any) -> None:
    """Protobuf hands out a name that isn't UTF-8 as bytes."""
    for field, value in message.ListFields():
        items = [value] if isinstance(value, str | bytes) or hasattr(value, "ListFields") else value
        if field.type == field.TYPE_MESSAGE:
            for item in items:
                require_utf8(item)
        elif field.type == field.TYPE_STRING and any(isinstance(item, bytes) for item in items):
            raise InvalidGraph(f"the file is damaged: a {field.name} isn't UTF-8")
