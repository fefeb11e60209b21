"""Functions that ask for what they need by the names of their parameters."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from opserve.base.errors import unknown_name

_Parameter = inspect.Parameter


class Hook:
    """A forward, backward or shape rule. `*rest` takes the variadic inputs; `**rest`, all kwargs."""

    def __init__(self, function: Callable[..., Any], offered: Collection[str] | None = None) -> None:
        """Raises TypeError if the function asks for a name that isn't offered."""
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= _Parameter.POSITIONAL_OR_KEYWORD]
        self._keywords = [p.name for p in parameters if p.kind == _Parameter.KEYWORD_ONLY]
        self._all_kwargs = any(p.kind == _Parameter.VAR_KEYWORD for p in parameters)
        self.variadic = next((p.name for p in parameters if p.kind == _Parameter.VAR_POSITIONAL), None)
        self.optional = {p.name for p in parameters if p.default is not p.empty}
        self.names = [*self._positional, *([self.variadic] if self.variadic else []), *self._keywords]
        for name in self.names:
            if offered is not None and name not in offered:
                problem = unknown_name("value", name, offered)
                raise TypeError(f"{problem} (its parameters may be {', '.join(offered)})")

    def calling(self, function: Callable[..., Any]) -> "Hook":
        """The hook of another function with the same parameters."""
        twin = copy.copy(self)
        twin.function = function
        return twin

    def __call__(self, kwargs: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
        offered = {**kwargs, **values}
        positional = [*map(offered.get, self._positional)]
        if self.variadic:
            positional += offered[self.variadic]
        keywords = {name: offered.get(name) for name in self._keywords} if self._keywords else {}
        if self._all_kwargs:
            keywords |= {name: value for name, value in kwargs.items() if name not in self.names}
        return self.function(*positional, **keywords)
