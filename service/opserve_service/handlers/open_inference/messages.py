"""The protocol's requests and tensors, in JSON and with its binary tensor extension."""

import math
import zlib
from typing import Any

import numpy as np
from msgspec import Struct

from opserve.base.arrays import BYTES, DTYPES, STRING, Array, DType, is_text
from opserve.base.bare import check_nesting, checked_shape, from_numbers
from opserve.base.errors import BadBody, BadMediaType, InvalidInput, OpserveError, TooLarge, excerpt
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.base.text import as_strings, from_items
from opserve.wire import encoding as wire
from opserve.wire.tensors import Size, from_bytes, to_bytes, to_numbers
from opserve_service.handlers.jobs import Job

HEADER_LENGTH = "inference-header-content-length"
DATATYPES = {
    name.upper().replace("FLOAT", "FP"): dtype for name, dtype in DTYPES.items() if dtype.kind != "c"
} | {"BYTES": BYTES}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()} | {STRING: "BYTES"}
_PREFIX = 4  # bytes that give the length of each element of BYTES, in binary data
_BYTES_PER_ITEM = 64  # of such an element as a Python object, besides its length


class InferParameters(Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0
    shared_memory_region: str | None = None


class InferInput(Struct):
    name: str
    shape: list[Size]
    datatype: str
    data: list[Any] | None = None
    parameters: InferParameters | None = None


class InferOutput(Struct):
    name: str
    parameters: InferParameters | None = None


class InferRequest(Struct):
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = None
    id: str | None = None
    parameters: dict[str, Any] | None = None


def dims(spec: Spec) -> list[int]:
    """A dimension that may vary is -1. The protocol has no way to say that the rank isn't known."""
    return [-1] if spec.shape is None else [dim if isinstance(dim, int) else -1 for dim in spec.shape]


def datatype(dtype: DType | None) -> str:
    """The protocol's name for a dtype. It has none for complex numbers, nor for one that isn't known."""
    return "UNKNOWN" if dtype is None else _NAMES.get(dtype) or dtype.name.upper()


def is_raw(job: Job) -> bool:
    """Whether the body is one tensor's bytes, with no JSON before them."""
    return job.extras.get(HEADER_LENGTH) == "0"


def read_raw(job: Job, limit: int, name: str, spec: Spec, is_batched: bool) -> Array:
    """The one input of a raw request, whose dtype and shape follow from the model's and from its length."""
    body, what = memoryview(_decompressed(job, limit)), f"input {excerpt(name)}"
    shape = dims(spec)
    if spec.dtype is None:
        raise InvalidInput(f"{what} has no declared datatype, so it needs an inference header")
    if is_text(spec.dtype):
        if math.prod(map(abs, shape)) != 1:
            raise InvalidInput(f"a raw request holds one element of BYTES, but {what} has the shape {shape}")
        return from_items([bytes(body)], BYTES, (1,) * len(shape))
    if is_batched and shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if shape.count(-1) > 1:
        raise InvalidInput(f"a raw request's length gives only one size, but {what} has the shape {shape}")
    row = abs(math.prod(shape)) * spec.dtype.itemsize
    count = len(body) // row if row and -1 in shape else 1
    if count * row != len(body):
        raise InvalidInput(
            f"{what} is {datatype(spec.dtype)} of shape {shape}, which {len(body):,} bytes don't fit"
        )
    return from_bytes(body, spec.dtype, tuple(count if size == -1 else size for size in shape))


def read_request(job: Job, limit: int) -> tuple[InferRequest, dict[str, Array]]:
    """The request, and its inputs by name."""
    body = memoryview(_decompressed(job, limit))
    stated = job.extras.get(HEADER_LENGTH, str(len(body)))
    if not (stated.isdecimal() and len(stated) < 20 and int(stated) <= len(body)):
        raise BadBody(
            f"Inference-Header-Content-Length is {excerpt(stated)}, and the body has {len(body):,} bytes"
        )
    request, rest, inputs = wire.decode(body[: int(stated)], InferRequest, wire.JSON), body[int(stated) :], {}
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        try:
            if tensor.name in inputs:
                raise InvalidInput("it is given twice")
            if size is not None and size > len(rest):
                raise InvalidInput(f"binary_data_size is {size:,}, and {len(rest):,} bytes are left")
            inputs[tensor.name] = read_tensor(tensor, None if size is None else rest[:size])
        except OpserveError as error:
            raise error.at(f"input {excerpt(tensor.name)}") from None
        rest = rest[size:] if size else rest
    if len(rest):
        raise BadBody(f"{len(rest):,} bytes are left after the last input")
    return request, inputs


def _decompressed(job: Job, limit: int) -> Any:
    encoding = job.extras.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return job.body
    if encoding not in ("gzip", "deflate"):
        raise BadMediaType(f"Content-Encoding must be gzip or deflate, got {excerpt(encoding)}")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        body = inflater.decompress(job.body, limit + 1)
    except zlib.error as error:
        raise BadBody(f"the body is not {encoding}: {error}") from None
    if len(body) > limit:
        raise TooLarge(f"the body has more than {limit:,} bytes once decompressed")
    if not inflater.eof:
        raise BadBody(f"the {encoding} body is cut short")
    return body


def layout_of(tensor: InferInput) -> tuple[DType, tuple[int, ...]]:
    if tensor.datatype not in DATATYPES:
        raise InvalidInput(f"datatype must be one of {', '.join(DATATYPES)}, got {excerpt(tensor.datatype)}")
    if tensor.parameters and tensor.parameters.shared_memory_region:
        raise InvalidInput("the shared memory extension is not supported")
    return DATATYPES[tensor.datatype], checked_shape(tensor.shape)


def read_tensor(tensor: InferInput, binary: memoryview | None) -> Array:
    dtype, shape = layout_of(tensor)
    if binary is not None:
        if is_text(dtype):
            return from_items(_split(binary, math.prod(shape)), dtype, shape)
        return from_bytes(binary, dtype, shape)
    if tensor.data is None and 0 not in shape:
        raise InvalidInput("it has neither data nor binary_data_size")
    if is_text(dtype):
        items = np.array(tensor.data or [], object)
        check_nesting(items.shape, shape)
        return from_items([*map(_encoded, items.ravel())], dtype, shape)
    return from_numbers(tensor.data or [], dtype, shape)


def _split(binary: memoryview, count: int) -> list[bytes]:
    limits.check_memory(min(count, len(binary) // _PREFIX) * _BYTES_PER_ITEM)
    items: list[bytes] = []
    end = 0
    while end < len(binary) and len(items) < count:
        start = end + _PREFIX
        end = start + int.from_bytes(binary[end:start], "little")
        items.append(bytes(binary[start:end]))
    if end != len(binary) or len(items) != count:
        raise InvalidInput(f"its data must be {count:,} element(s), each after its length in {_PREFIX} bytes")
    return items


def _encoded(item: Any) -> bytes:
    if not isinstance(item, str):
        raise InvalidInput(f"in JSON, the elements of BYTES are strings, got {excerpt(item)}")
    return item.encode()


def write_tensor(name: str, array: Array, is_binary: bool) -> tuple[dict[str, Any], Any]:
    """An output as JSON has it, and any binary data that follows the JSON."""
    if array.dtype not in _NAMES:
        raise InvalidInput(f"output {excerpt(name)} is {array.dtype}, which this protocol lacks")
    tensor = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
    if is_binary:
        binary = _joined(array) if is_text(array.dtype) else to_bytes(array)
        return tensor | {"parameters": {"binary_data_size": len(binary)}}, binary
    if array.dtype == BYTES:
        try:
            array = as_strings(array)
        except InvalidInput as error:
            raise InvalidInput(f"output {excerpt(name)}: {error}, so ask for it as binary data") from None
    return tensor | {"data": to_numbers(array)}, None


def _joined(array: Array) -> bytes:
    items = (item.encode() if isinstance(item, str) else item for item in array.flat)
    return b"".join(len(item).to_bytes(_PREFIX, "little") + item for item in items)
