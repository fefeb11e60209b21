"""The FastAPI application: the table's routes, health, metrics, the web page and the API's documentation."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Lifespan

from opserve.base.errors import MethodNotAllowed, NotFound, OpserveError, excerpt
from opserve.base.version import VERSION
from opserve_service.app.endpoint import Endpoint
from opserve_service.app.media import negotiate
from opserve_service.app.openapi import add_table_routes
from opserve_service.app.requests import Headers
from opserve_service.calls.access import Access
from opserve_service.calls.service import Service
from opserve_service.handlers.jobs import failure
from opserve_service.handlers.routes import ROUTES, allowed_methods

HEALTH_PATHS = frozenset({"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"})
_PAGE, _SWAGGER = Path(__file__).parents[1] / "page", Path(__file__).parent / "swagger"
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if "security" not in (document := super().openapi()):  # FastAPI keeps the document
            add_table_routes(document)
        return document


def build_app(
    running: Callable[[], Awaitable[Service]], access: Access, lifespan: Lifespan[FastAPI] | None = None
) -> FastAPI:
    """`running` gives the service, once it has tried to start."""
    app = _Application(
        title="opserve",
        version=VERSION,
        summary="Tensor operators, their gradients, and ONNX and MXNet models.",
        openapi_url=None,  # ours needs the key, and FastAPI's pages for it would load from a CDN
        redirect_slashes=False,
        lifespan=lifespan,
        exception_handlers={OpserveError: _failed, HTTPException: _unrouted},
    )
    paths = [(path, route) for route in ROUTES.values() for path in route.paths]
    # The router tries them in turn. So calls come first, and then a literal wins over a parameter.
    for path, route in sorted(paths, key=lambda pair: (not pair[1].runs, "{" in pair[0])):
        app.routes.append(
            Route(path, Endpoint(route, path, running), methods=[route.method], name=route.name)
        )

    async def require_key(request: Request) -> None:
        access.check(Headers(request.headers.raw).key)

    def get(*paths: str, **options: Any) -> Callable[[Callable[..., Any]], None]:
        def add(function: Callable[..., Any]) -> None:
            for path in paths:
                app.get(path, **options)(function)
                app.head(path, include_in_schema=False, dependencies=options.get("dependencies"))(function)

        return add

    @get("/healthz", "/v2/health/live")
    async def alive() -> dict[str, bool]:
        """Succeed while the HTTP process answers, whatever its workers do."""
        return {"live": True}

    @get("/readyz", "/v2/health/ready", responses={503: {"description": "Starting, draining or failing."}})
    async def ready() -> dict[str, bool]:
        """Succeed while calls can be served."""
        (await running()).require_ready()
        return {"ready": True}

    @get("/metrics", response_class=Response, dependencies=[Depends(require_key)])
    async def prometheus_metrics() -> Response:
        return Response((await running()).render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @get("/openapi.json", include_in_schema=False, dependencies=[Depends(require_key)])
    async def description(request: Request) -> Response:
        prefix = request.scope.get("root_path", "").rstrip("/")
        return JSONResponse(app.openapi() | ({"servers": [{"url": prefix}]} if prefix else {}))

    @get("/", include_in_schema=False)
    async def page() -> Response:
        return _html(_PAGE, _PAGE_POLICY)

    @get("/docs", include_in_schema=False)
    async def swagger_ui() -> Response:
        return _html(_SWAGGER, f"{_PAGE_POLICY}; style-src 'self' 'unsafe-inline'")

    app.mount("/page", StaticFiles(directory=_PAGE))
    app.mount("/swagger", StaticFiles(directory=_SWAGGER))
    return app


def _html(folder: Path, policy: str) -> Response:
    return HTMLResponse((folder / "index.html").read_bytes(), headers={"content-security-policy": policy})


def _own_path(request: Request) -> str:
    """The request's path, without the prefix under which the application is mounted."""
    path: str = request.scope["path"]
    return path.removeprefix(request.scope.get("root_path", "")) or "/"


async def _failed(request: Request, error: OpserveError) -> Response:
    headers = Headers(request.headers.raw)
    _, accept = negotiate(headers.get(b"content-type", b""), headers.get(b"accept", b""))
    answer = failure(error, accept, _own_path(request).startswith("/v2"))
    return Response(b"".join(answer.pieces), answer.status, answer.headers)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    """The router's own errors, in our form. Those of routes that a user has added stay as they are."""
    if error.status_code not in (404, 405) or error.detail != HTTPStatus(error.status_code).phrase:
        return await http_exception_handler(request, error)
    shown = excerpt(request.scope["path"])
    if error.status_code == 404:
        return await _failed(request, NotFound(f"no route {shown}"))
    allowed = ", ".join(allowed_methods(_own_path(request)) or ["GET", "HEAD"])
    response = await _failed(request, MethodNotAllowed(f"{shown} takes {allowed}"))
    response.headers["allow"] = allowed
    return response
