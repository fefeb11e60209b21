"""ONNX's tensors and types as arrays, shapes and dtypes, and its messages as text."""

import base64
import keyword
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opserve.base.arrays import STRING, Array, read_only
from opserve.base.bare import checked_shape
from opserve.base.errors import InvalidGraph, InvalidInput, excerpt
from opserve.base.limits import limits
from opserve.base.text import from_items
from opserve.dialects.onnx.files.scopes import all_nodes, subgraphs_of
from opserve.dialects.onnx.operators.operator import ELEMENT_TYPES

ExternalData: TypeAlias = Callable[[str], Any]  # from a location to that file's bytes
READABLE_TYPES = ELEMENT_TYPES | {onnx.TensorProto.STRING: STRING}
LFS_POINTER = b"version https://git-lfs"
BYTES_DENOTATION = "BYTES"  # ONNX has one type for all text, and this marks an input that isn't UTF-8


def as_text(message: Any) -> str:
    return base64.b64encode(message.SerializeToString()).decode()


def from_text(kind: Any, text: str) -> Any:
    try:
        return kind.FromString(base64.b64decode(text))
    except (ValueError, DecodeError):
        raise InvalidGraph(f"what the graph keeps of its ONNX file is damaged: {excerpt(text)}") from None


def beside(model: Path, before_reading: Callable[[Path], None] = lambda path: None) -> ExternalData:
    """Files inside the model's own folder. If the model is a link, as in a cache, so may its data be."""
    folders = model.parent.resolve(), model.resolve().parent

    def read(location: str) -> Any:
        if Path(location).is_absolute() or ".." in Path(location).parts or "\0" in location:
            raise InvalidGraph(f"the external data {excerpt(location)} lies outside the model's folder")
        path = (model.parent / location).resolve()
        if not any(map(path.is_relative_to, folders)):
            raise InvalidGraph(f"the external data {excerpt(location)} is a link out of the model's folder")
        if not path.is_file():
            raise InvalidGraph(f"the model's external data {excerpt(location)} isn't in {model.parent}")
        before_reading(model.parent / location)
        return np.fromfile(path, "uint8")

    return read


def uploaded(files: Mapping[str, bytes]) -> ExternalData:
    def read(location: str) -> Any:
        for name in location, location.rpartition("/")[2]:  # a form's files have no folders
            if name in files:
                return files[name]
        raise InvalidGraph(
            f"the model's external data {excerpt(location)} wasn't sent; add it as a `data` file"
        )

    return read


def read_tensor(tensor: Any, external: ExternalData) -> Array:
    """Its element type must be one of ours."""
    what, dtype = f"the tensor {excerpt(tensor.name)}", READABLE_TYPES[tensor.data_type]
    if min(tensor.dims, default=0) < 0:
        raise InvalidGraph(f"{what} has a negative size")
    shape = checked_shape(list(tensor.dims))
    try:
        if dtype == STRING:
            return read_only(from_items([x.decode() for x in tensor.string_data], STRING, shape))
        if not is_external(tensor):
            return read_only(np.require(onnx.numpy_helper.to_array(tensor), dtype, "A"))
        data = external_bytes(tensor, external, math.prod(shape) * dtype.itemsize)
        return read_only(np.require(data.view(dtype), None, "A").reshape(shape))
    except (ValueError, TypeError, OverflowError, InvalidInput) as error:
        raise InvalidGraph(f"{what} is damaged: {error}") from None


def holds_strings(tensor: Any) -> bool:
    """ONNX's strings may be any bytes, and ours are UTF-8."""
    is_utf8 = all(x.decode(errors="replace").encode() == x for x in tensor.string_data)
    return bool(tensor.data_type == onnx.TensorProto.STRING and is_utf8)


def is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def external_bytes(tensor: Any, external: ExternalData, size: int | None = None) -> Array:
    """`size` is what its shape and type come to, if we know the type."""
    what, fields = f"the tensor {excerpt(tensor.name)}", {x.key: x.value for x in tensor.external_data}
    location = fields.get("location", "")
    try:
        data, start, stated = external(location), int(fields.get("offset", 0)), int(fields.get("length", 0))
        if bytes(data[: len(LFS_POINTER)]) == LFS_POINTER:
            raise InvalidGraph(
                f"the external data {excerpt(location)} is a Git LFS pointer; run `git lfs pull`"
            )
        size = stated or len(data) - start if size is None else size
        if stated and stated < size:
            raise InvalidGraph(f"{what} is damaged: it needs {size:,} bytes, and its length is {stated:,}")
        if (end := start + max(size, 0)) > len(data):
            raise InvalidGraph(f"the external data {excerpt(location)} is cut short: {what} ends at {end:,}")
        return np.frombuffer(data, "uint8", end - start, start)
    except (ValueError, OverflowError, OSError) as error:
        raise InvalidGraph(f"{what} is damaged: {error}") from None


def take_bytes(tensor: Any, external: ExternalData) -> Array:
    """Remove a tensor's raw data from its message, or the note of where that is, and give the data."""
    data = (
        external_bytes(tensor, external) if is_external(tensor) else np.frombuffer(tensor.raw_data, "uint8")
    )
    for field in "raw_data", "external_data", "data_location":
        tensor.ClearField(field)
    return read_only(data)


def packed_bytes(tensor: Any, external: ExternalData) -> Array:
    """Of a tensor of under 8 bits. Outside its raw data, each integer holds a byte."""
    return np.array(tensor.int32_data).astype("uint8") if tensor.int32_data else take_bytes(tensor, external)


def embed(tensor: Any, external: ExternalData) -> None:
    """So that a message which is kept needs no other file."""
    if is_external(tensor):
        tensor.raw_data = take_bytes(tensor, external).tobytes()


def tensors_in(node: Any) -> Iterator[Any]:
    """Those of its attributes and its subgraphs."""
    for part in all_nodes([node]):
        sparse = [x for graph in subgraphs_of(part) for x in graph.sparse_initializer]
        yield from (x for graph in subgraphs_of(part) for x in graph.initializer)
        for attribute in part.attribute:
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
            yield from (attribute.t, *attribute.tensors)
        yield from (side for x in sparse for side in (x.values, x.indices))


def read_sparse(sparse: Any, external: ExternalData) -> Array:
    if sparse.indices.data_type != onnx.TensorProto.INT64 or min(sparse.dims, default=0) < 0:
        raise InvalidGraph(f"the sparse tensor {excerpt(sparse.values.name)} is damaged")
    values, indices = (read_tensor(part, external) for part in (sparse.values, sparse.indices))
    limits.check_memory(math.prod(shape := checked_shape(list(sparse.dims))) * values.itemsize)
    dense = np.zeros(shape, values.dtype)
    try:
        (dense.reshape(-1) if indices.ndim == 1 else dense)[tuple(np.atleast_2d(indices.T))] = values
    except (IndexError, ValueError) as error:
        raise InvalidGraph(f"the sparse tensor {excerpt(sparse.values.name)} is damaged: {error}") from None
    return dense


def dims_of(tensor_type: Any, spellings: dict[str, str]) -> list[int | str | None] | None:
    """A name is made one that expressions can hold. `spellings` has the file's own for each so far."""

    def read(dim: Any) -> int | str | None:
        name = re.sub(r"\W", "_", str(dim.dim_param)[:64], flags=re.ASCII)
        if not re.search("[A-Za-z]", name) or name == "None":
            return dim.dim_value if dim.dim_value > 0 else None
        name = f"_{name}" if name[0].isdigit() or keyword.iskeyword(name) else name
        if spellings.setdefault(name, dim.dim_param) != dim.dim_param:  # N+1 and N-1 are two sizes
            return f"{name}_{zlib.crc32(dim.dim_param.encode()):x}"
        return name

    return [*map(read, tensor_type.shape.dim)] if tensor_type.HasField("shape") else None


def type_name(element_type: int) -> str:
    names: dict[int, str] = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    return names.get(element_type, f"type {element_type}")
