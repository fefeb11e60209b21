"""What a function's signature says about the operator that it implements."""

import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from opserve.operators.kwargs import REQUIRED, Kwarg
from opserve.operators.resources import RESOURCE_NAMES

MAX_INPUTS = 100_000
ENV_FIELDS = ("is_train", "wrt")

Aux: TypeAlias = Annotated[np.ndarray[Any, Any], "auxiliary state"]
Text: TypeAlias = Annotated[np.ndarray[Any, Any], "strings"]
InputCount: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=MAX_INPUTS)]


def annotations(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError as error:
        raise TypeError(f"an annotation can't be resolved: {error}") from None


class Schema:
    """Positional parameters are tensors; keyword-only ones are kwargs, resources or fields of `env`."""

    def __init__(self, function: Callable[..., Any], env_fields: tuple[str, ...], counter: str) -> None:
        """Raises TypeError if the signature can't be an operator's."""
        self.arguments: list[str] = []
        self.variadic: str | None = None
        self.aux: list[str] = []
        self.optional: list[str] = []
        self.texts: list[str] = []
        self.resources: dict[str, type] = {}
        self.kwargs: list[Kwarg] = []
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise TypeError("must be a plain function that returns its results")
        hints = annotations(function)
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, REQUIRED)
            if parameter.kind == parameter.VAR_KEYWORD:
                raise TypeError(f"**{name} hides the schema; name each kwarg")
            if parameter.kind != parameter.KEYWORD_ONLY:
                self._add_tensor(parameter, hint)
            elif hint == Aux:
                raise TypeError(f"the auxiliary state {name!r} is a tensor, so it goes before the *")
            elif hint == Text:
                raise TypeError(f"{name!r} is a tensor of text, so it goes before the *; a kwarg is a `str`")
            elif isinstance(hint, type) and hint in RESOURCE_NAMES:
                self.resources[name] = hint
            elif name not in env_fields:
                hint = float if name == "scalar" and hint is REQUIRED else hint
                self.kwargs.append(Kwarg.of(name, hint, parameter.default))
        if self.variadic and counter and all(kwarg.name != counter for kwarg in self.kwargs):
            self.kwargs.append(Kwarg.of(counter, InputCount))

    def _add_tensor(self, parameter: inspect.Parameter, hint: Any) -> None:
        name = parameter.name
        is_kwarg = hint in (int, float, bool, str, *RESOURCE_NAMES)
        if is_kwarg or not (parameter.default is None or parameter.default is REQUIRED):
            raise TypeError(f"positional parameters are tensors; to make {name!r} a kwarg, put it after a *")
        if hint == Aux:
            self.aux.append(name)
        elif self.aux:
            raise TypeError(f"{name!r} must come before the auxiliary state {self.aux[0]!r}")
        elif parameter.kind == parameter.VAR_POSITIONAL:
            self.variadic = name
        else:
            self.arguments.append(name)
        if hint in (Text, Text | None):
            self.texts.append(name)
        if parameter.default is None:
            self.optional.append(name)

    @property
    def tensors(self) -> list[str]:
        """The tensor parameters, in order."""
        return [*self.arguments, *([self.variadic] if self.variadic else []), *self.aux]
