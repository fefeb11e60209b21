"""ONNX Runtime behind FastAPI, or behind a bare grpc.aio server: `runtime_servers.py http|grpc FILE PORT`.

Each core runs one call, on one thread, which is the best for many callers. A model that takes
less time than a hand-over to a thread runs in the event loop.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.sizes import runtime_for

kind, path, port = sys.argv[1:]
session, pool = runtime_for(path), ThreadPoolExecutor(len(os.sched_getaffinity(0)))
names, is_tiny = [x.name for x in session.get_outputs()], Path(path).stat().st_size < 1 << 20


async def run(inputs):
    if is_tiny:
        return session.run(None, inputs)
    return await asyncio.get_running_loop().run_in_executor(pool, session.run, None, inputs)


def over_http():
    import fastapi
    import uvicorn

    app = fastapi.FastAPI()

    @app.post("/")
    async def forward(request: fastapi.Request):
        tensors = msgspec.msgpack.decode(await request.body())["inputs"]
        outputs = await run(
            {k: np.frombuffer(x["data"], x["dtype"]).reshape(x["shape"]) for k, x in tensors.items()}
        )
        reply = [{"dtype": x.dtype.name, "shape": x.shape, "data": x.data} for x in outputs]
        return fastapi.Response(msgspec.msgpack.encode({"outputs": reply}), media_type="application/msgpack")

    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)


async def over_grpc():
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    class Inference(service_pb2_grpc.GRPCInferenceServiceServicer):
        async def ModelInfer(self, request, context):
            pairs = zip(request.inputs, request.raw_input_contents, strict=True)
            outputs = await run({x.name: np.frombuffer(raw, "float32").reshape(x.shape) for x, raw in pairs})
            tensors = [
                {"name": name, "datatype": "FP32", "shape": x.shape}
                for name, x in zip(names, outputs, strict=True)
            ]
            return service_pb2.ModelInferResponse(
                outputs=tensors, raw_output_contents=[x.tobytes() for x in outputs]
            )

    server = grpc.aio.server()
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Inference(), server)
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if kind == "http":
    over_http()
else:
    import uvloop

    uvloop.run(over_grpc())
