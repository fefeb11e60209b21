"""`CustomPass`: a named function that edits a graph, with typed options."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from opserve.base.errors import InvalidInput, NotFound, unknown_name
from opserve.base.facade import Facade
from opserve.graph.graph import Graph
from opserve.graph.interface import listed
from opserve.operators.kwargs import REQUIRED, Kwarg, parse_kwargs
from opserve.operators.registry import Origins
from opserve.operators.schema import annotations
from opserve.passes.known import defaults

Samples: TypeAlias = Sequence[Mapping[str, Any]]  # each is the inputs of one call, by name

passes: dict[str, "CustomPass"] = {}
_origins = Origins("a pass")


class CustomPass(Facade):
    """`CustomPass(name).set_body(function)` registers a pass. Calling it gives the edited copy of a graph."""

    __all__ = ("doc", "name", "options", "set_body")

    is_builtin = False
    keeps_outputs = True
    is_lossy = False  # if so, its error is always measured, and on the samples alone if there are any

    def __init__(self, name: str) -> None:
        self.name = name

    def set_body(self, body: Callable[..., Graph | None]) -> Self:
        """`body(graph, *, option: type = default, ...)` edits the graph in place."""
        parameters = list(inspect.signature(body).parameters.values())
        kinds = [parameter.kind == parameter.KEYWORD_ONLY for parameter in parameters]
        if kinds[:1] != [False] or not all(kinds[1:]):
            raise TypeError(f"pass {self.name!r} must take the graph, then only options after a *")
        hints = annotations(body)
        options = {parameter.name: parameter for parameter in parameters[1:]}
        self._samples = options.pop("samples", None)  # arrays, and so no option that is read from text
        self.options = [Kwarg.of(name, hints.get(name, REQUIRED), p.default) for name, p in options.items()]
        self.doc, self._body = inspect.getdoc(body) or "", body
        if not self.is_builtin:
            _origins.claim(self.name, body)
            if self.name in passes and passes[self.name].is_builtin:
                warnings.warn(f"the plugin pass {self.name!r} shadows a built-in one", stacklevel=2)
        passes[self.name] = self
        return self

    def edit(self, graph: Graph, options: Mapping[str, Any], samples: Samples | None = None) -> Graph:
        parsed = parse_kwargs(self.options, options)
        if self._samples is not None and samples:
            parsed["samples"] = samples
        elif self._samples is not None and self._samples.default is REQUIRED:
            raise InvalidInput("it needs `samples`, a list of {input name: array}")
        # A built-in pass takes an input with a default for the input that it is, and not for a constant.
        hidden = defaults(graph) if self.is_builtin else {}
        graph.args = {name: array for name, array in graph.args.items() if name not in hidden}
        if hidden:
            graph.skipped.append((listed([*hidden]), "callers may override an input's default, so it stays"))
        result = self._body(graph, **parsed)
        graph.args |= hidden
        return result if isinstance(result, Graph) else graph

    def __call__(self, graph: Graph, /, *, samples: Samples | None = None, **options: Any) -> Graph:
        from opserve.passes.driver import run_pass  # the driver is written in terms of this class

        return run_pass(self, graph, options, samples=samples)[0]


def graph_pass(body: Callable[..., Graph | None]) -> CustomPass:
    """Register a function as a pass under its own name."""
    return CustomPass(body.__name__).set_body(body)


def builtin_pass(body: Callable[..., None]) -> CustomPass:
    built = CustomPass(body.__name__)
    built.is_builtin = True
    return built.set_body(body)


def find_pass(name: str) -> CustomPass:
    if name not in passes:
        raise NotFound(unknown_name("pass", name, passes))
    return passes[name]
