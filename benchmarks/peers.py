"""ReLU behind other servers, on opserve's messages: `python peers.py mosec`, or an app for uvicorn."""

import sys

import msgpack
import numpy as np


def relu(message):
    tensor = message["inputs"][0]
    result = np.maximum(np.frombuffer(tensor["data"], tensor["dtype"]).reshape(tensor["shape"]), 0)
    return {"outputs": [{"dtype": tensor["dtype"], "shape": tensor["shape"], "data": result.data.cast("B")}]}


def fastapi_app():
    from fastapi import FastAPI, Request, Response

    app = FastAPI()

    @app.post("/inference")
    async def infer(request: Request):
        return Response(
            msgpack.packb(relu(msgpack.unpackb(await request.body()))), media_type="application/msgpack"
        )

    return app


async def bare_app(scope, receive, send):
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    if chunks[-1]["type"] == "http.request":
        body = msgpack.packb(relu(msgpack.unpackb(b"".join(chunk["body"] for chunk in chunks))))
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-length", b"%d" % len(body))],
            }
        )
        await send({"type": "http.response.body", "body": body})


if __name__ in ("__main__", "__mp_main__"):
    import mosec
    from mosec.mixin import MsgpackMixin

    class Relu(MsgpackMixin, mosec.Worker):
        def forward(self, data):
            return relu(data)

    if __name__ == "__main__":
        assert "--address=127.0.0.1" in sys.argv, "mosec listens on all addresses unless told"
        server = mosec.Server()
        server.append_worker(Relu, num=1)
        server.run()
