"""Tensor operators, their gradients, and MXNet's graphs. The names listed here are the public interface."""

import importlib
from typing import TYPE_CHECKING

from opserve import expr
from opserve.base import sources  # noqa: F401  (it notes which files we are imported from)
from opserve.base.errors import (
    BadBody,
    BadMediaType,
    Conflict,
    DigestMismatch,
    Forbidden,
    InvalidGraph,
    InvalidInput,
    MissingOp,
    NotFound,
    OpserveError,
    Overloaded,
    PluginFailed,
    SessionLost,
    ShapeMismatch,
    Timeout,
    TooLarge,
    Unauthorized,
    Unavailable,
    WorkerDied,
)

if TYPE_CHECKING:
    from opserve.api.engine import (
        Aux,
        CustomPass,
        EnvArguments,
        Graph,
        Operator,
        Pattern,
        Progress,
        Random,
        TempSpace,
        Text,
        apply_pass,
        compile,
        constant,
        get_op,
        graph_pass,
        load,
        op,
        register,
        save,
    )
else:

    def __getattr__(name: str) -> object:
        """The engine loads when one of its names is first used, so a program that only calls never waits."""
        if name not in __all__:
            raise AttributeError(f"module 'opserve' has no attribute {name!r}")
        return getattr(importlib.import_module("opserve.api.engine"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Aux",
    "BadBody",
    "BadMediaType",
    "Conflict",
    "CustomPass",
    "DigestMismatch",
    "EnvArguments",
    "Forbidden",
    "Graph",
    "InvalidGraph",
    "InvalidInput",
    "MissingOp",
    "NotFound",
    "Operator",
    "OpserveError",
    "Overloaded",
    "Pattern",
    "PluginFailed",
    "Progress",
    "Random",
    "SessionLost",
    "ShapeMismatch",
    "TempSpace",
    "Text",
    "Timeout",
    "TooLarge",
    "Unauthorized",
    "Unavailable",
    "WorkerDied",
    "apply_pass",
    "compile",
    "constant",
    "expr",
    "get_op",
    "graph_pass",
    "load",
    "op",
    "register",
    "save",
]
