"""The table of routes. Handlers fill it, and it drives dispatch, the workers and the OpenAPI description."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from opserve_service.handlers.usage import Kind

Handler = TypeVar("Handler", bound=Callable[..., Any])

_RUNNING = ("/forward", "/backward", "/grad", "/jvp", "/hvp", "/jacobian", "/hessian", "/infer")
_KINDS: dict[str, tuple[Kind, ...]] = {
    "ops": ("operator",),
    "graphs": ("graph",),
    "sessions": (),
    "models": ("graph", "operator"),
}


@dataclass(frozen=True, eq=False)
class Route:
    """`handler(context, job, body)` gives a reply message, or an `Answer` of its own making."""

    name: str
    method: str
    path: str
    handler: Callable[..., Any]
    summary: str
    body: Any = None
    reply: Any = None
    in_gateway: bool = False  # runs no plugin and takes no time, so it needs no worker
    writes: bool = False  # changes the store
    carries_graph: bool = False  # has the larger size limit

    @cached_property
    def is_open_inference(self) -> bool:
        return self.path.startswith("/v2")

    @cached_property
    def is_of_a_session(self) -> bool:
        """If so, one worker alone can answer it, and the name in its path is a secret."""
        return self.path.startswith("/v1/sessions/")

    @cached_property
    def parameter(self) -> str | None:
        return found[1] if (found := re.search(r"{(\w+)}", self.path)) else None

    @cached_property
    def paths(self) -> list[str]:
        """Its path, and the other spellings that the Open Inference Protocol has for it."""
        versioned = self.path.replace("/v2/models/{name}", "/v2/models/{name}/versions/1")
        return list(dict.fromkeys([self.path, "/v2/" if self.path == "/v2" else versioned]))

    @cached_property
    def runs(self) -> tuple[Kind, ...]:
        """What the name in its path may stand for, in order, if the route runs that."""
        return _KINDS[self.path.split("/")[2]] if self.path.endswith(_RUNNING) else ()


ROUTES: dict[str, Route] = {}
_by_shape: dict[tuple[str, ...], dict[str, Route]] = {}


def route(
    method: str, path: str, name: str = "", summary: str = "", **details: Any
) -> Callable[[Handler], Handler]:
    """A path has at most one parameter, which is its third part. By default a route has its handler's
    name and docstring."""

    def add(handler: Handler) -> Handler:
        about = summary or inspect.getdoc(handler) or ""
        found = Route(name or handler.__name__, method, path, handler, about, **details)
        ROUTES[found.name] = found
        for spelling in found.paths:
            shape = tuple("{}" if part.startswith("{") else part for part in spelling.split("/")[1:])
            _by_shape.setdefault(shape, {})[method] = found
        return handler

    return add


def match(method: str, path: str) -> tuple[Route | None, str]:
    """The route, and the name in its path."""
    found = _methods(path).get("GET" if method == "HEAD" else method)
    return found, path.split("/")[3] if found and found.parameter else ""


def allowed_methods(path: str) -> list[str]:
    methods = _methods(path)
    return [*methods, "HEAD"] if "GET" in methods else [*methods]


def _methods(path: str) -> dict[str, Route]:
    parts = tuple(path.split("/")[1:])
    named = (*parts[:2], "{}", *parts[3:]) if any(parts[2:3]) else ()
    return _by_shape.get(parts) or _by_shape.get(named, {})
