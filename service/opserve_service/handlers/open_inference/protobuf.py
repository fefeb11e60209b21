"""The protocol's requests and tensors as protobuf messages, which is how gRPC carries them."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from opserve.base.arrays import Array, is_text
from opserve.base.errors import BadBody, InvalidInput, OpserveError, excerpt
from opserve.base.text import from_items
from opserve_service.handlers.open_inference.messages import (
    InferInput,
    InferOutput,
    InferParameters,
    InferRequest,
    layout_of,
    read_tensor,
    write_tensor,
)

_FIELDS = {
    "BOOL": "bool", "INT8": "int", "INT16": "int", "INT32": "int", "INT64": "int64", "UINT8": "uint",
    "UINT16": "uint", "UINT32": "uint", "UINT64": "uint64", "FP32": "fp32", "FP64": "fp64", "BYTES": "bytes",
}  # fmt: skip


# A pool of our own, since a client's library in this process may define the same names.
pool = descriptor_pool.DescriptorPool()
pool.Add(
    descriptor_pb2.FileDescriptorSet.FromString(
        Path(__file__).with_name("inference.binpb").read_bytes()
    ).file[0]
)


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"inference.{name}"))


def parsed(name: str, body: Any) -> Any:
    try:
        return message_class(name).FromString(body)
    except DecodeError:
        raise BadBody("the request is not a protobuf message of its method's type") from None


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    chosen = ((key, x, x.WhichOneof("parameter_choice")) for key, x in parameters.items())
    return {key: getattr(x, field) for key, x, field in chosen if field}


def _extensions(tensor: Any) -> InferParameters | None:
    """Only to refuse those that we lack."""
    if not tensor.parameters:
        return None
    given = _values(tensor.parameters)
    return InferParameters(**{x: given[x] for x in ("classification", "shared_memory_region") if x in given})


def read_request(body: Any) -> tuple[InferRequest, dict[str, Array]]:
    request, inputs = parsed("ModelInferRequest", body), {}
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidInput(f"raw_input_contents has {len(raw):,} items for {len(request.inputs):,} inputs")
    for at, given in enumerate(request.inputs):
        tensor = InferInput(given.name, [*given.shape], given.datatype, None, _extensions(given))
        try:
            if given.name in inputs:
                raise InvalidInput("it is given twice")
            if min(tensor.shape, default=0) < 0:
                raise InvalidInput(f"a size can't be negative, got {excerpt(tensor.shape)}")
            if raw and given.contents.ListFields():
                raise InvalidInput("it has both contents and raw_input_contents")
            inputs[given.name] = read_tensor(tensor, memoryview(raw[at])) if raw else _typed(tensor, given)
        except OpserveError as error:
            raise error.at(f"input {excerpt(given.name)}") from None
    outputs = [InferOutput(x.name, _extensions(x)) for x in request.outputs]
    return InferRequest([], outputs, request.id or None, _values(request.parameters)), inputs


def _typed(tensor: InferInput, given: Any) -> Array:
    dtype, shape = layout_of(tensor)
    if tensor.datatype not in _FIELDS:
        raise InvalidInput(f"{tensor.datatype} needs raw_input_contents")
    items = getattr(given.contents, field := f"{_FIELDS[tensor.datatype]}_contents")
    if len(items) != math.prod(shape):
        raise InvalidInput(f"{field} has {len(items):,} element(s) for the shape {shape}")
    if is_text(dtype):
        return from_items([*items], dtype, shape)
    wide = np.asarray(items)
    array = wide.astype(dtype).reshape(shape)
    if dtype.kind in "iu" and not np.array_equal(array.ravel(), wide):
        raise InvalidInput(f"it has values that {tensor.datatype} can't hold")
    return array


def write_reply(
    name: str, request_id: str | None, source: Mapping[str, str], outputs: Sequence[Any]
) -> bytes:
    """`outputs` are names with arrays. They go as raw contents, as Triton sends them."""
    reply = message_class("ModelInferResponse")(model_name=name, model_version="1", id=request_id)
    for key, value in source.items():
        reply.parameters[key].string_param = value
    for output, array in outputs:
        tensor, binary = write_tensor(output, array, is_binary=True)
        reply.outputs.add(name=output, datatype=tensor["datatype"], shape=array.shape)
        reply.raw_output_contents.append(bytes(binary))
    return bytes(reply.SerializeToString())
