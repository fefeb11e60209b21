"""Running a model."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import replace

from opserve.base.arrays import BYTES, STRING, Array
from opserve.base.errors import InvalidInput, excerpt, unknown_name
from opserve.base.text import as_strings
from opserve.graph.interface import listed
from opserve.operators.base import Operator
from opserve.wire import encoding as wire
from opserve.wire.messages import Env
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.jobs import GRPC, Answer, Job, answer_with, batching_of
from opserve_service.handlers.open_inference.messages import (
    HEADER_LENGTH,
    InferParameters,
    InferRequest,
    is_raw,
    read_raw,
    read_request,
    write_tensor,
)
from opserve_service.handlers.open_inference.models import find_model, only_input, query_kwargs
from opserve_service.handlers.pending import GraphCall, OperatorCall, PendingCall
from opserve_service.handlers.routes import route

_BINARY = "binary_data_output"
# Parameters that Triton's and MLServer's clients send for the server, and not for the model.
_RESERVED = frozenset(
    {_BINARY, "priority", "timeout", "headers", "content_type"}
    | {"sequence_id", "sequence_start", "sequence_end"}
)


class Inference:
    """A request: the call that it asks for, and how to answer with that call's outputs."""

    def __init__(self, context: Context, job: Job) -> None:
        model = find_model(context, job.name)
        request, inputs = _read(job, model, context.settings.max_call_bytes)
        self._name, self._id, parameters = job.name, request.id, request.parameters or {}
        self._is_grpc = job.media_type == GRPC
        self._is_binary = self._is_grpc or _binary_by_default(parameters)
        self._wanted = [
            (output.name, self._wants_binary(output.parameters)) for output in request.outputs or ()
        ]
        names = [name for name, _ in self._wanted]
        if all([is_binary for _, is_binary in self._wanted] or [self._is_binary]):
            job = replace(job, accept="binary")  # for the limit on the reply's size
        if isinstance(model, Loaded):
            inputs = {name: _as_declared(model, name, array) for name, array in inputs.items()}
            self.call: PendingCall = GraphCall(context, job, model, inputs, names or None)
            self._source = {"digest": model.record.digest}
        else:
            self.call = _operator_call(context, job, model, inputs, parameters)
            self._source = {"version": str(self.call.target.version)}
            _require_known("output", names, self.call.output_names)

    def _wants_binary(self, parameters: InferParameters | None) -> bool:
        asked = parameters or InferParameters()
        if asked.classification or asked.shared_memory_region:
            raise InvalidInput("the classification and shared memory extensions are not supported")
        return self._is_binary if asked.binary_data is None else asked.binary_data

    def answer(self, arrays: list[Array]) -> Answer:
        named = list(zip(self.call.output_names, arrays, strict=True))
        by_name = dict(named)
        chosen = [(name, by_name[name], is_binary) for name, is_binary in self._wanted]
        chosen = chosen or [(name, array, self._is_binary) for name, array in named]
        if self._is_grpc:
            message = _protobuf().write_reply(self._name, self._id, self._source, [x[:2] for x in chosen])
            return Answer(200, [message], len(message), {}, batching_of(self.call.target))
        written = [write_tensor(*x) for x in chosen]
        reply: dict[str, Any] = {"model_name": self._name, "model_version": "1", "parameters": self._source}
        reply["outputs"] = [tensor for tensor, _ in written]
        if self._id is not None:
            reply["id"] = self._id
        answer = answer_with(reply, wire.JSON, target=self.call.target)
        if blobs := [binary for _, binary in written if binary is not None]:
            answer.add_header("content-type", "application/octet-stream")
            answer.add_header(HEADER_LENGTH, str(answer.length))
            answer.pieces, answer.length = answer.pieces + blobs, answer.length + sum(map(len, blobs))
        return answer


@route("POST", "/v2/models/{name}/infer", body=InferRequest, reply=dict[str, Any])
def model_infer(context: Context, job: Job, body: None) -> Answer:
    """Run a stored graph, or an operator with the request's `parameters` as its kwargs."""
    inference = Inference(context, job)
    return inference.answer(inference.call.run(inference.call.inputs))


@cache
def _protobuf() -> Any:
    """It takes time to import, and most servers never need it."""
    return importlib.import_module("opserve_service.handlers.open_inference.protobuf")


def _read(job: Job, model: Loaded | Operator, limit: int) -> tuple[InferRequest, dict[str, Array]]:
    if job.media_type == GRPC:
        return _protobuf().read_request(job.body)  # type: ignore[no-any-return]
    if not is_raw(job):
        return read_request(job, limit)
    name, spec = only_input(job, model)
    is_batched = (model.record if isinstance(model, Loaded) else model).batch_size > 1
    request = InferRequest([], parameters={**query_kwargs(job), _BINARY: True})
    return request, {name: read_raw(job, limit, name, spec, is_batched)}


def _binary_by_default(parameters: dict[str, Any]) -> bool:
    try:
        return convert({_BINARY: parameters.get(_BINARY, False)}, InferParameters).binary_data_output
    except ValidationError as error:
        raise InvalidInput(f"parameters: {error}") from None


def _as_declared(loaded: Loaded, name: str, array: Array) -> Array:
    if array.dtype != BYTES or loaded.runner.variables.get(name) != STRING:
        return array
    try:
        return as_strings(array)
    except InvalidInput as error:
        raise error.at(f"input {excerpt(name)}") from None


def _operator_call(
    context: Context, job: Job, operator: Operator, inputs: dict[str, Array], parameters: dict[str, Any]
) -> OperatorCall:
    not_its_own = _RESERVED - {kwarg.name for kwarg in operator.list_kwargs() or ()}
    kwargs = {key: value for key, value in parameters.items() if key not in not_its_own}
    call = context.call(job.name, Env(kwargs=kwargs), len(inputs))
    _require_known("input", list(inputs), call.inputs)
    ordered = [inputs.get(name) for name in call.inputs]
    while ordered and ordered[-1] is None:  # as /v1 has it, where optional inputs are left off
        ordered.pop()
    return OperatorCall(context, job, call, ordered)


def _require_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise InvalidInput(f"{unknown_name(kind, name, known)} (there are {listed(known)})")
