"""The gRPC port, with health checking and reflection, on the event loop of the HTTP server."""

import asyncio
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from opserve.base.errors import Unavailable
from opserve_service.calls.service import Service
from opserve_service.grpc.door import SERVICE, Door
from opserve_service.handlers.open_inference.protobuf import pool

_TICK_SECONDS = 0.1
_SPARE_CALLS = 64  # beyond the queue, for health checks and for calls that are being refused


class Listener:
    def __init__(
        self, service: Service, host: str, port: int, certificate: Path | None, key: Path | None
    ) -> None:
        self._service, settings, self._health = service, service.settings, health.aio.HealthServicer()
        options = {
            "grpc.max_receive_message_length": min(settings.max_call_bytes, 2**31 - 1),
            "grpc.so_reuseport": 0,  # or a second server would share the port, and take half of the calls
        }
        most = settings.max_queue + settings.workers + _SPARE_CALLS
        self._server = server = grpc.aio.server(options=[*options.items()], maximum_concurrent_rpcs=most)
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, Door(service).handlers())]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for module in health_pb2, reflection_pb2:
            pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server, pool
        )
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if certificate:
                pair = (key or certificate).read_bytes(), certificate.read_bytes()
                self.port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError:
            raise Unavailable(f"gRPC can't listen on {address}") from None

    async def run(self) -> None:
        """Until it is cancelled, keep the health service true."""
        statuses, told = health_pb2.HealthCheckResponse, None
        while True:
            if told != (status := statuses.NOT_SERVING if self._service.trouble else statuses.SERVING):
                for name in "", SERVICE:
                    await self._health.set(name, status)
                if told is None:
                    await self._server.start()
                told = status
            await asyncio.sleep(_TICK_SECONDS)

    async def stop(self, seconds: float) -> None:
        """Calls in flight get so long to finish. Those who watch its health would never end by themselves."""
        await self._health.enter_graceful_shutdown()
        stopping = asyncio.create_task(self._server.stop(seconds))
        while self._service.queue.length and not stopping.done():
            await asyncio.sleep(_TICK_SECONDS)
        await self._server.stop(min(seconds, self._service.settings.client_timeout, 2))
        await stopping
