"""An operator made from a function, whose signature is its schema."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from opserve.base.arrays import Array, as_dtype
from opserve.base.text import first_item
from opserve.expr.nodes import PrimExpr
from opserve.operators.base import DTypes, EnvArguments, Shapes, first_floating
from opserve.operators.gufunc import Signature
from opserve.operators.hooks import Hook
from opserve.operators.kwargs import Kwarg
from opserve.operators.own import Env, OwnOperator
from opserve.operators.schema import ENV_FIELDS, Schema, annotations

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Gradient:
    """A backward function: for all arguments or `only` one, under all kwargs or only `when` they fit."""

    hook: Hook
    only: str | None = None
    when: Hook | None = None


class FunctionOperator(OwnOperator):
    """What `@op` returns. Calling it runs the operator in this process."""

    _env_fields: tuple[str, ...] = ENV_FIELDS
    _counter = "num_args"  # the kwarg that counts variadic inputs

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        shape: str | None = None,
        outputs: str | Sequence[str] = "output",
        dtypes: Any = None,
    ) -> None:
        self.function = function
        self.name, self.__doc__ = name, inspect.getdoc(function) or ""
        self._outputs = [outputs] if isinstance(outputs, str) else list(outputs)
        self._gradients: list[Gradient] = []
        self._shape_rule: Hook | None = None
        with self._defining():
            self._schema = Schema(function, self._env_fields, self._counter)
            self._forward = Hook(function)
            self._settings = [*(kwarg.name for kwarg in self._schema.kwargs), *self._env_fields]
            self._signature = None if shape is None else Signature(shape, self._settings)
            declared = dtypes if isinstance(dtypes, tuple | list) else [dtypes] * len(self._outputs)
            self._dtypes = [None if dtype is None else as_dtype(dtype) for dtype in declared]
            self._check_counts()
        # Most functions take just their inputs and kwargs, and are spared a look-up by name at each call.
        self._is_plain = self._forward.names == [
            *self._schema.tensors,
            *(k.name for k in self._schema.kwargs),
        ]

    @contextmanager
    def _defining(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            raise TypeError(f"operator {self.name!r}: {error}") from None

    def _check_counts(self) -> None:
        tensors, outputs = self._schema.tensors, self._outputs
        if not outputs or len({*tensors, *outputs}) < len(tensors) + len(outputs):
            raise TypeError(f"outputs {outputs} need names of their own, apart from the inputs {tensors}")
        if len(self._dtypes) != len(outputs):
            raise TypeError(f"dtypes has {len(self._dtypes)} entries for the outputs {outputs}")
        if self._signature:
            for patterns, names in (self._signature.inputs, tensors), (self._signature.outputs, outputs):
                if len(patterns) != len(names):
                    raise TypeError(f"shape has {len(patterns)} part(s) for {names}")

    def redefined(self, kind: "type[FunctionOperator]") -> "FunctionOperator":
        """An unregistered operator of the same function and outputs, without its rules."""
        return kind(self._forward.function, self.name, outputs=self._outputs, dtypes=self._dtypes)

    def register_shape(self, function: F) -> F:
        """Set a shape rule that takes inputs' shapes and kwargs by name.

        It runs once the shapes that it names without a default are known. It returns the output's shape,
        a list with one per output, or a dict by name, which may complete inputs too.
        """
        with self._defining():
            self._shape_rule = Hook(function, [*self._schema.tensors, *self._settings])
        return function

    def register_backward(self, function: F) -> F:
        """Set the backward, which returns a gradient per argument. Its parameters are its dependencies."""
        self._gradients, self.finite_differences = [Gradient(self._backward_hook(function))], False
        return function

    def _backward_hook(self, function: Callable[..., Any]) -> Hook:
        tensors = self._schema.tensors
        with self._defining():
            for name, hint in annotations(function).items():
                if hint in self._schema.resources.values() and self._schema.resources.get(name) is not hint:
                    raise TypeError(f"backward asks for the resource {name!r}, which forward doesn't")
            grads = ["grad"] * (len(self._outputs) == 1) + [f"{name}_grad" for name in self._outputs]
            shapes = [f"{name}_shape" for name in tensors]
            offered = [*grads, *tensors, *self._outputs, *shapes, *self._settings, *self._schema.resources]
            return Hook(function, offered)

    def count_inputs(self, kwargs: Mapping[str, Any], count: int) -> Mapping[str, Any]:
        if self._schema.variadic is None or not self._counter:
            return kwargs
        return {self._counter: count - len(self._schema.tensors) + 1, **kwargs}

    def _slots(self, env: EnvArguments) -> list[tuple[str, str]]:
        """Each argument's name, with the parameter that receives it."""
        slots = [(name, name) for name in self._schema.arguments]
        if variadic := self._schema.variadic:
            slots += [(f"arg{index}", variadic) for index in range(env.kwargs[self._counter])]
        return slots

    def _input_slots(self, env: EnvArguments) -> list[tuple[str, str]]:
        return self._slots(env) + [(name, name) for name in self._schema.aux]

    def _by_parameter(self, env: EnvArguments, inputs: Sequence[Any]) -> dict[str, Any]:
        """What a hook may ask for: something per input, and the fields of `env`."""
        variadic, values = self._schema.variadic, self._fields(env)
        if variadic is None and isinstance(env, Env) and env.input_names:
            values.update(zip(env.input_names, inputs, strict=True))
            return values
        values |= {variadic: []} if variadic else {}
        for (_, parameter), value in zip(self._input_slots(env), inputs, strict=True):
            if parameter == variadic:
                values[parameter].append(value)
            else:
                values[parameter] = value
        return values

    def _fields(self, env: EnvArguments) -> dict[str, Any]:
        fields: dict[str, Any] = {"is_train": env.is_train, "wrt": env.wrt}
        if env.resource:
            fields.update(zip(self._schema.resources, env.resource, strict=True))
        return fields

    def list_kwargs(self) -> Sequence[Kwarg]:
        return self._schema.kwargs

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return [name for name, _ in self._slots(env)]

    def list_auxiliary_states(self, env: EnvArguments) -> Sequence[str]:
        return self._schema.aux

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return self._outputs

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        return list(self._schema.resources.values())

    def list_optional(self, env: EnvArguments) -> Sequence[str]:
        return self._schema.optional

    def list_texts(self, env: EnvArguments) -> Sequence[str]:
        texts = self._schema.texts
        return [name for name, parameter in self._slots(env) if parameter in texts] if texts else []

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        slots, names = self._input_slots(env), self.list_outputs(env)
        inputs: list[Any] = list(shapes)
        outputs: list[Any] = [None] * len(names)
        if self._signature:
            known = [
                (self._schema.tensors.index(parameter), name, shape)
                for (name, parameter), shape in zip(slots, shapes, strict=True)
                if shape is not None or name not in self.list_optional(env)
            ]
            completed, outputs = self._signature.infer(env.kwargs, known)
            found = {name: shape for (_, name, _), shape in zip(known, completed, strict=True)}
            inputs = [found.get(name) for name, _ in slots]
        rule = self._shape_rule
        if rule is None or any(
            shape is None and parameter in rule.names and parameter not in rule.optional
            for (_, parameter), shape in zip(slots, shapes, strict=True)
            if parameter != rule.variadic or not self.trusted
        ):
            return inputs, outputs
        result = rule(env.kwargs, self._by_parameter(env, shapes))
        if not isinstance(result, Mapping):
            result = dict(zip(names, _one_per_output(result, len(names)), strict=True))
        return (
            [result.get(name, shape) for (name, _), shape in zip(slots, inputs, strict=True)],
            [result.get(name, shape) for name, shape in zip(names, outputs, strict=True)],
        )

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        usual = first_floating(dtypes) if self._signature or self._shape_rule else None
        return [usual if declared is None else declared for declared in self._dtypes]

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        if self._is_plain:
            result = self._forward.function(*inputs, *aux, **env.kwargs)
        else:
            result = self._forward(env.kwargs, self._by_parameter(env, [*inputs, *aux]))
        if type(result) is np.ndarray:
            return [result]
        # A list of strings is one tensor, as in `return [line.upper() for line in text]`.
        is_one_list = type(result) is list and len(self._outputs) == 1
        if is_one_list and (not result or isinstance(first_item(result), str | bytes)):
            return [result]
        return as_list(result)

    def _active_gradients(self, env: EnvArguments) -> list[Gradient]:
        return [g for g in self._gradients if g.when is None or g.when(env.kwargs, self._fields(env))]

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str] | None:
        gradients = self._active_gradients(env)
        if not gradients:
            return None
        asked = {name for g in gradients if g.only in (None, *env.wrt) for name in g.hook.names}
        return [
            *(name for name in out_grads if asked & {name, "grad", "grads"}),
            *(name for name, parameter in self._input_slots(env) if parameter in asked),
            *(name for name in outputs if name in asked),
        ]

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        tensors, names = [*inputs, *aux], self.list_outputs(env)
        shapes = self._by_parameter(env, [None if x is None else x.shape for x in tensors])
        values = {f"{name}_shape": shapes.get(name) for name in self._schema.tensors}
        values |= {f"{name}_grad": grad for name, grad in zip(names, out_grads, strict=True)}
        values |= {"grad": out_grads[0], "grads": out_grads, **dict(zip(names, outputs, strict=True))}
        values |= self._by_parameter(env, tensors)
        arguments = self.list_arguments(env)
        grads: list[Array | None] = [None] * len(arguments)
        for gradient in self._active_gradients(env):
            if gradient.only is None:
                grads = as_list(gradient.hook(env.kwargs, values))
            elif gradient.only in env.wrt:
                grads[arguments.index(gradient.only)] = gradient.hook(env.kwargs, values)
        return grads


def as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _one_per_output(result: Any, count: int) -> Sequence[Any]:
    if result is None:
        return [None] * count
    is_shape = all(isinstance(dim, int | np.integer | str | PrimExpr | None) for dim in result)
    return [result] if count == 1 and is_shape else result
