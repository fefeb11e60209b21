"""The FastAPI application: health, metrics, the web page, and the OpenAPI description of every route."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from opserve.errors import MethodNotAllowed, NotFound, OpserveError, Unavailable, excerpt
from opserve_service.jobs import failure
from opserve_service.media import negotiate
from opserve_service.metrics import Metrics
from opserve_service.openapi import add_table_routes

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PAGE = Path(__file__).parent / "page"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def is_open(path: str) -> bool:
    """Whether a path needs no key."""
    return path in HEALTH_PATHS or path == "/" or path.startswith("/page/")


def build_app(metrics: Metrics, trouble: Callable[[], str | None]) -> FastAPI:
    app = FastAPI(
        title="opserve",
        version=importlib.metadata.version("opserve"),
        summary="Tensor operators, their gradients, and MXNet models.",
        docs_url=None,  # its pages would load from a CDN
        redoc_url=None,
        redirect_slashes=False,
    )

    @app.exception_handler(HTTPException)
    @app.exception_handler(OpserveError)
    async def report(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            wrong_method = error.status_code == 405
            error = (
                MethodNotAllowed(f"{excerpt(path)} takes GET")
                if wrong_method
                else NotFound(f"no route {excerpt(path)}")
            )
        assert isinstance(error, OpserveError)
        headers = dict(request.scope["headers"])
        _, accept = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))
        answer = failure(error, accept, path.startswith("/v2"))
        named = {name.decode(): value.decode() for name, value in answer.headers}
        return Response(
            b"".join(answer.pieces), answer.status, named | ({"allow": "GET"} if answer.status == 405 else {})
        )

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    @app.get("/v2/health/live")
    async def alive() -> dict[str, bool]:
        """Succeed while the HTTP process answers, whatever its workers do."""
        return {"live": True}

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", responses={503: {"description": "Starting, draining, or no worker can start."}})
    @app.get("/v2/health/ready", responses={503: {"description": "Not ready."}})
    async def ready() -> dict[str, bool]:
        """Succeed while calls can be served."""
        if reason := trouble():
            raise Unavailable(reason)
        return {"ready": True}

    @app.get("/metrics", response_class=Response)
    async def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        headers = {"content-security-policy": _PAGE_POLICY}
        return Response((_PAGE / "index.html").read_bytes(), headers=headers, media_type="text/html")

    app.mount("/page", StaticFiles(directory=_PAGE))
    add_table_routes(app.openapi())  # FastAPI keeps this document, and serves it
    return app
