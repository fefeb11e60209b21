"""Each RPC as a call of its route. A request for inference goes to a worker undecoded, as over HTTP."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import msgspec
from google.protobuf.json_format import ParseDict

from opserve.base.errors import NotFound, OpserveError, Stalled, Unauthorized, excerpt
from opserve.wire.encoding import JSON
from opserve_service.app.requests import Headers
from opserve_service.calls.call import Call, Request
from opserve_service.calls.service import Service
from opserve_service.handlers.jobs import GRPC, Answer
from opserve_service.handlers.open_inference.protobuf import message_class, parsed
from opserve_service.handlers.routes import ROUTES

SERVICE = "inference.GRPCInferenceService"
_ROUTES = {
    "ServerMetadata": "server_metadata",
    "ModelReady": "model_ready",
    "ModelMetadata": "model_metadata",
    "ModelInfer": "model_infer",
    "ModelConfig": "model_config",
    "ModelStatistics": "model_statistics",
    "RepositoryIndex": "repository_index",
}
_WRAPPED_IN = {"ModelConfig": "config", "RepositoryIndex": "models"}
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_LONGEST_DETAILS = 1000  # characters; they travel in a header


class Door:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handlers(self) -> dict[str, Any]:
        """Each takes its one message as a stream, so that the key is checked before it is read."""
        methods: dict[str, Callable[..., Awaitable[bytes]]] = {x: partial(self._answer, x) for x in _ROUTES}
        methods |= {"ServerLive": self._live, "ServerReady": self._ready}
        return {name: grpc.stream_unary_rpc_method_handler(method) for name, method in methods.items()}

    async def _live(self, *_: Any) -> bytes:
        return bytes(message_class("ServerLiveResponse")(live=True).SerializeToString())

    async def _ready(self, *_: Any) -> bytes:
        reply = message_class("ServerReadyResponse")(ready=not self._service.trouble)
        return bytes(reply.SerializeToString())

    async def _read(self, method: str, context: Any) -> tuple[Request, bytes]:
        fields = ((key.encode(), x.encode()) for key, x in context.invocation_metadata() if type(x) is str)
        headers, name, body = Headers(fields), "", b""
        fault: OpserveError | None = None
        try:
            self._service.access.check(headers.key)
            async with asyncio.timeout(patience := self._service.settings.client_timeout):
                message = await context.read()
            body = b"" if message is grpc.aio.EOF else message
            if method.startswith("Model"):  # all of these begin with a name and a version
                named = parsed("ModelReadyRequest", body)
                if (name := named.name) and named.version not in ("", "1"):
                    raise NotFound(f"the only version is 1, got {excerpt(named.version)}")
        except TimeoutError:
            fault = Stalled(f"the request didn't arrive in {patience:g} seconds")
        except Unauthorized:
            pass  # it is refused when it is admitted
        except OpserveError as error:
            fault = error
        route = ROUTES[
            "all_model_statistics" if method == "ModelStatistics" and not name else _ROUTES[method]
        ]
        path = route.path.replace("{name}", name)
        request = Request(
            "gRPC",
            path,
            route,
            name,
            headers.key,
            headers.request_id,
            len(body),
            GRPC,
            JSON,
            {},
            False,
            fault,
        )
        return request, body

    async def _answer(self, method: str, _: Any, context: Any) -> bytes:
        (request, body), service = await self._read(method, context), self._service
        answered = asyncio.get_running_loop().create_future()
        call = Call(request, lambda: None if answered.done() else answered.set_result(None))
        try:
            service.admit(call)
            try:
                if call.body:
                    call.body.append(body)
                    del body
                    service.submit(call)
            except OpserveError as error:
                call.refuse(error)
            if call.answer is None:
                await answered
        except asyncio.CancelledError:  # the caller has left, or its deadline has passed
            service.abandon(call)
            raise
        assert call.answer is not None
        answer, reply = call.answer, b"".join(call.answer.pieces)
        service.finish(call)
        return (
            reply
            if method == "ModelInfer" and answer.status == 200
            else await _told(method, answer, reply, context)
        )


async def _told(method: str, answer: Answer, reply: bytes, context: Any) -> bytes:
    """An answer in JSON, as a message or as a status."""
    fields = msgspec.json.decode(reply)
    if method == "ModelReady" and answer.status == 422:
        fields = {"ready": False}
    elif answer.status != 200:
        await context.abort(
            _CODES.get(answer.status, grpc.StatusCode.INTERNAL), fields["error"][:_LONGEST_DETAILS]
        )
    fields = {_WRAPPED_IN[method]: fields} if method in _WRAPPED_IN else fields
    message = ParseDict(fields, message_class(f"{method}Response")(), ignore_unknown_fields=True)
    return bytes(message.SerializeToString())
