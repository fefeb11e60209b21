"""What `@op(trace=True)` makes of a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

from opserve.base.arrays import Array, is_text
from opserve.base.errors import OpserveError
from opserve.base.progress import Progress
from opserve.base.text import refusal_of_text
from opserve.composites.base import Composite, FunctionComposite
from opserve.operators.base import EnvArguments
from opserve.operators.function import FunctionOperator
from opserve.operators.resources import Random, TempSpace
from opserve.program.form import Symbol
from opserve.tracing.expansion import Expansion
from opserve.tracing.stand_in import StandIn
from opserve.tracing.trace import Untraceable
from opserve.tracing.user_code import definition_of, trace_users_code

_SETTINGS_KEPT = 1024


class TracedOperator(FunctionComposite):
    """A registered shape rule or backward wins over what the trace gives."""

    def __init__(self, function: Callable[..., Any], name: str, **definition: Any) -> None:
        super().__init__(function, name, **definition)
        if TempSpace in self._schema.resources.values():
            raise TypeError(f"operator {name!r}: a traced function needs no TempSpace; its memory is planned")
        if Progress in self._schema.resources.values():
            raise TypeError(
                f"operator {name!r}: a traced function runs only to be recorded, so it has no Progress to "
                "report; call it from an untraced operator that has"
            )
        self._found_pure: set[Any] = set()  # under these kwargs and modes

    @property
    def differentiates_expansion(self) -> bool:  # type: ignore[override]
        return not self._gradients

    def inlines(self, env: EnvArguments) -> bool:
        return not self._gradients and super().inlines(env)

    def run_body(self, env: EnvArguments, inputs: Sequence[Any]) -> list[StandIn]:
        return self._results(self._forward.function, env, inputs)

    def _results(self, code: Callable[..., Any], env: EnvArguments, inputs: Sequence[Any]) -> list[StandIn]:
        results = zip(self.checked(env, self.call_function(code, env, inputs)), self._dtypes, strict=True)
        return [x if dtype is None else x.astype(dtype, copy=False) for x, dtype in results]

    def expand(self, env: EnvArguments, inputs: Sequence[Symbol | None]) -> Expansion:
        def attempt(code: Callable[..., Any]) -> Expansion:
            return self.expand_with(lambda env, tensors: self._results(code, env, tensors), env, inputs)

        settings = hash((repr(env.kwargs), env.is_train))
        try:
            expansion = trace_users_code(
                self._forward.function, attempt, inputs, settings not in self._found_pure
            )
        except OpserveError as error:  # all that it can do with text is pass it to an untraced operator
            if any(map(is_text, dtypes := [None if x is None else x.dtype for x in inputs])):
                names = [*self.list_arguments(env), *self.list_auxiliary_states(env)]
                raise refusal_of_text(names, dtypes, error) from error
            raise
        drawing = [x.call.operator.name for x in expansion.steps if x.call.is_random]
        if drawing and Random not in self.list_resources(env):
            raise Untraceable(
                f"{definition_of(self._forward.function)}: it calls {drawing[0]}, which is random; "
                "give it `*, rng: opserve.Random`"
            )
        if expansion.outputs is not None and len(self._found_pure) < _SETTINGS_KEPT:
            self._found_pure.add(settings)
        return expansion

    def declare_backward_dependency(self, env: EnvArguments, *names: list[str]) -> Sequence[str] | None:
        base: Any = FunctionOperator if self._gradients else Composite
        return base.declare_backward_dependency(self, env, *names)  # type: ignore[no-any-return]

    def backward(self, env: EnvArguments, *tensors: Sequence[Array]) -> Sequence[Array | None]:
        base: Any = FunctionOperator if self._gradients else Composite
        return base.backward(self, env, *tensors)  # type: ignore[no-any-return]
