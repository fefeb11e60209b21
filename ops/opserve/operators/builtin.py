"""`@builtin`: `@op` with the extras that MXNet's own operators need."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from opserve.base.arrays import FLOAT32, Array
from opserve.base.errors import InvalidInput
from opserve.base.specs import is_fixed
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.batch import Batch
from opserve.operators.binding import Binding
from opserve.operators.function import F, FunctionOperator, Gradient
from opserve.operators.hooks import Hook
from opserve.operators.own import NO_TRAITS, Traits
from opserve.operators.registry import registry
from opserve.operators.schema import ENV_FIELDS
from opserve.operators.shapes import Dim
from opserve.operators.solver import has_holes

TUNING_HINTS = frozenset({"workspace", "cudnn_off", "cudnn_tune", "ctx"})

_KINDS = {"floats": "f", "numbers": "fiub", "anything": "fiubc"}


class Options(TypedDict, total=False):
    """Each callable takes the kwargs that it names, and `is_train`."""

    aliases: Sequence[str]
    shape: str
    # The arguments' names where kwargs decide them: a subset of the parameters, or one per variadic input.
    arguments: Callable[..., Sequence[str]]
    counter: str  # in place of num_args; empty where `arguments` needs no count
    # Every output that backward may name, and those that there are under given kwargs.
    outputs: Sequence[str]
    active_outputs: Callable[..., Sequence[str]]
    accepts: Literal["floats", "numbers", "anything"]  # by default, floats
    indices: Sequence[str] | Callable[..., Sequence[str]]  # arguments of any real dtype, with no gradient
    labels: Sequence[str]  # the same, and None in inference
    # Arguments that the outputs vary with, and that MXNet gives no gradient. Asking for one is an error.
    withheld: Sequence[str] | Callable[..., Sequence[str]]
    # For `@derived`: the inputs and outputs that its gradient needs, beside the indices. Takes `wrt` too.
    reads: Collection[str] | Callable[..., Collection[str]]
    mixed: Sequence[str]  # inputs whose dtype may differ from the others'
    # Takes inputs' dtypes by name too, and gives one dtype or a list. By default, the inputs' own.
    dtypes: Callable[..., Any]
    random_when: Callable[..., bool]  # where this is false, the `Random` parameter is None
    # Takes inputs' shapes by name too. Elements of temporary storage, where kwargs can make that huge.
    scratch: Callable[..., int]
    # Takes nothing but kwargs, and gives the operator as a formula of its inputs, or None. It can then fuse.
    formula: Callable[..., str | None]
    identity_when: Callable[..., bool]
    keeps_rows: Callable[..., bool]  # takes inputs' shapes by name too
    # For a loss head that changes its data. Takes `tangent` and `output` too, and gives the output's tangent.
    head_tangent: Callable[..., Array]
    # Takes inputs' specs by name too. Whether backward stays one step, and isn't traced.
    whole_gradient: Callable[..., bool]
    linear_in: Sequence[str]  # arguments in each of which it is linear; any other is only added
    maps: Callable[[Batch], Any]  # its rule for many rows at once
    traits: Traits
    differs: str  # how it deliberately differs from MXNet, for the docs


class Builtin(FunctionOperator):
    """Its functions may also ask for `xp`, and its forward for the inferred `output_shape`.

    Results are cast to the inferred dtype, and a missing gradient counts as zero.
    """

    is_a_check = False  # which must run even if its result is empty
    device_arrays = trusted = True
    _env_fields = (*ENV_FIELDS, "xp", "output_shape")

    def __init__(self, function: Callable[..., Any], name: str, **options: Unpack[Options]) -> None:
        self._counter = options.get("counter", self._counter)
        super().__init__(function, name, options.get("shape"), options.get("outputs", "output"))
        self.options, self.traits = options, options.get("traits", NO_TRAITS)
        offered = [*self._schema.tensors, *self._settings, "tangent", "output"]
        with self._defining():
            asked = {key: value for key, value in options.items() if callable(value) and key != "maps"}
            self._hooks = {key: Hook(value, offered) for key, value in asked.items()}
        self._map_rule = options.get("maps")
        self._is_plain &= "arguments" not in self._hooks

    @classmethod
    def define(cls, name: str, **options: Unpack[Options]) -> Callable[[Callable[..., Any]], Self]:
        """The decorator that makes one of a function, and registers it."""

        def decorate(function: Callable[..., Any]) -> Self:  # type: ignore[type-var]
            operator = cls(function, name, **options)
            registry.add_builtin(operator, options.get("aliases", ()))
            return operator

        return decorate

    def _ask(self, option: str, env: EnvArguments) -> Any:
        return self._hooks[option](env.kwargs, self._fields(env))

    def names_in(self, option: Literal["indices", "withheld", "reads"], env: EnvArguments) -> Any:
        return self._ask(option, env) if option in self._hooks else self.options.get(option, ())

    def gradient(self, only: str | None = None, when: Callable[..., bool] | None = None) -> Callable[[F], F]:
        """Add a backward for one argument, or for some kwargs, so that each declares only what it reads.

        `grads` gives every output's gradient.
        """

        def add(function: F) -> F:
            condition = None if when is None else Hook(when, self._settings)
            self._gradients.append(Gradient(self._backward_hook(function), only, condition))
            return function

        return add

    def flat(self) -> None:
        """Say that the gradient is zero everywhere."""
        self.register_backward(lambda: ())

    def _backward_hook(self, function: Callable[..., Any]) -> Hook:
        return Hook(function) if "grads" in Hook(function).names else super()._backward_hook(function)

    def formula_text(self, env: EnvArguments) -> str | None:
        return self._ask("formula", env) if "formula" in self._hooks else None

    def is_identity(self, env: EnvArguments) -> bool:
        return "identity_when" in self._hooks and self._ask("identity_when", env)

    def keeps_gradient_whole(self, env: EnvArguments, specs: Sequence[Any]) -> bool:
        hook = self._hooks.get("whole_gradient")
        return bool(hook and hook(env.kwargs, self._by_parameter(env, specs)))

    def tangent_rule(self, env: EnvArguments) -> Callable[..., Sequence[Any]] | None:
        if "linear_in" in self.options:
            return partial(self._linear_tangents, env)
        if hook := self._hooks.get("head_tangent"):
            return lambda _, outputs, tangents: [
                hook(env.kwargs, {"tangent": tangents[0], "output": outputs[0]})
            ]
        is_plain_head = self.traits.training_only and not self.traits.moves
        return (lambda _, outputs, tangents: tangents[:1]) if is_plain_head else None

    def _linear_tangents(self, env: EnvArguments, inputs: Any, outputs: Any, tangents: Any) -> list[Array]:
        """The product rule, with the operator itself. The tangent of a bias is added in the first term."""
        factors = [
            at for at, name in enumerate(self.list_arguments(env)) if name in self.options["linear_in"]
        ]
        zeros = [np.zeros_like(x) for x in inputs]
        added, terms = [x if t is None else t for x, t in zip(zeros, tangents, strict=True)], list[Array]()
        for moving in [at for at in factors if tangents[at] is not None] or factors[:1]:
            rest = zeros if terms else added
            operands = [
                added[at] if at == moving else x if at in factors else rest[at] for at, x in enumerate(inputs)
            ]
            terms.append(self(*operands, **env.kwargs))
        return [sum(terms[1:], terms[0])]

    def register_map(self, rule: F) -> F:
        self._map_rule = rule
        return rule

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        return self._map_rule(batch) if self._map_rule else super().on_batch(env, batch)

    def keeps_rows(self, env: EnvArguments, shapes: Shapes) -> bool:
        hook = self._hooks.get("keeps_rows")
        return hook is not None and hook(env.kwargs, self._by_parameter(env, shapes))

    def parse(self, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return super().parse({k: v for k, v in kwargs.items() if k not in TUNING_HINTS and k[:2] != "__"})

    def _fields(self, env: EnvArguments) -> dict[str, Any]:
        return super()._fields(env) | {"xp": env.xp, "output_shape": next(iter(env.output_shapes), None)}

    def _slots(self, env: EnvArguments) -> list[tuple[str, str]]:
        if "arguments" not in self._hooks:
            return super()._slots(env)
        named, variadic = self._schema.arguments, self._schema.variadic
        return [(n, variadic if variadic and n not in named else n) for n in self._ask("arguments", env)]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return self._ask("active_outputs", env) if "active_outputs" in self._hooks else self._outputs

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        wanted = "random_when" not in self._hooks or self._ask("random_when", env)
        return super().list_resources(env) if wanted else []

    def list_optional(self, env: EnvArguments) -> Sequence[str]:
        return self.list_labels(env)

    def list_indices(self, env: EnvArguments) -> Sequence[str]:
        indices = self.names_in("indices", env)
        return [name for name, parameter in self._slots(env) if parameter in indices] if indices else ()

    def list_labels(self, env: EnvArguments) -> Sequence[str]:
        return self.options.get("labels", ())

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        accepts, common, first = self.options.get("accepts", "floats"), None, ""
        any_dtype = {*self.names_in("indices", env), *self.list_labels(env)}
        for (name, parameter), dtype in zip(self._input_slots(env), dtypes, strict=True):
            if dtype is None:
                continue
            wanted = "numbers" if parameter in any_dtype else accepts
            if dtype.kind not in _KINDS[wanted]:
                kind = "floating-point" if wanted == "floats" else "real"
                raise InvalidInput(f"{name} must have a {kind} dtype, got {dtype}")
            if parameter in any_dtype or parameter in self.options.get("mixed", ()):
                continue
            if common is None:
                common, first = dtype, name
            elif dtype != common:
                raise InvalidInput(f"{name} must be {common} as {first} is, got {dtype}; inputs aren't cast")
        found: Any = FLOAT32 if common is None and all(dtype is not None for dtype in dtypes) else common
        if "dtypes" in self._hooks:
            found = self._hooks["dtypes"](env.kwargs, self._by_parameter(env, dtypes))
        listed = found if isinstance(found, list | tuple) else [found] * len(self.list_outputs(env))
        return [None if dtype is None else np.dtype(dtype) for dtype in listed]

    def scratch(self, env: EnvArguments, shapes: Shapes) -> int:
        hook = self._hooks.get("scratch")
        return hook(env.kwargs, self._by_parameter(env, shapes)) if hook else 0

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        # An empty tensor passes every limit on size, however large its other dimensions are.
        shapes: Any = env.output_shapes
        if (
            shapes
            and all(shape and 0 in shape and is_fixed(shape) for shape in shapes)
            and not self.is_a_check
        ):
            dtypes = self.infer_type(env, [None if x is None else x.dtype for x in (*inputs, *aux)])
            return list(map(env.xp.empty, shapes, dtypes))
        return super().forward(env, inputs, aux)

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        is_empty = all(grad is not None and _is_zero(grad.size) for grad in out_grads)
        found = iter(() if is_empty else super().backward(env, out_grads, inputs, outputs, aux))
        grads = []
        for name, tensor in zip(self.list_arguments(env), inputs, strict=True):
            grad = next(found, None)
            grads.append(
                env.xp.zeros(tensor.shape, tensor.dtype) if grad is None and name in env.wrt else grad
            )
        return grads


def _is_zero(size: Dim) -> bool:
    return not has_holes(size) and not size


def withheld(call: Binding) -> Sequence[str]:
    return call.operator.names_in("withheld", call.env) if isinstance(call.operator, Builtin) else ()


def refuse_withheld(call: Binding, wrt: Sequence[str] | None) -> None:
    for name in withheld(call):
        if name in (wrt or ()):
            raise InvalidInput(
                f"{call.operator.name}: the gradient of {name!r} isn't implemented; "
                "leave it out of wrt, or detach it"
            )


builtin = Builtin.define
