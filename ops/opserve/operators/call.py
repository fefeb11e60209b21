"""Running an operator forward and backward. Every call of any operator is checked here."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import repeat
from operator import attrgetter, call
from typing import Any, NamedTuple

import msgspec
import numpy as np

from opserve.base.arrays import (
    BYTES,
    Array,
    Namespace,
    is_recorded,
    is_text,
    namespace,
    placeholder,
    read_only,
    to_host,
)
from opserve.base.bare import as_inputs
from opserve.base.errors import InvalidInput, PluginFailed, ShapeMismatch
from opserve.base.progress import Listener, reporting
from opserve.base.specs import Spec, differ, fits, is_fixed
from opserve.base.text import as_strings, refusal_of_text
from opserve.operators import resources
from opserve.operators.base import EnvArguments, Operator
from opserve.operators.binding import Binding, Dependency
from opserve.operators.differences import Differences
from opserve.operators.own import Engine, OwnOperator
from opserve.operators.results import conformed
from opserve.operators.shapes import show

_shape_of = attrgetter("shape")
_quietly: Callable[..., Any] = np.errstate(all="ignore")(call)


class Forward(msgspec.Struct):
    outputs: list[Array]
    aux: list[Array] | None  # all auxiliary states, if any changed
    seed: int | None  # if one was used
    version: str | None = None  # of the operator on the server that answered


class Gradients(NamedTuple):
    grads: list[Array | None]  # one per argument
    aux: list[Array] | None  # all auxiliary states, as backward left them


class Context(NamedTuple):
    """Where a call runs, and what it draws from. Nodes of a graph share the seed, and each has a stream."""

    seed: int | None = None
    xp: Namespace = np
    engine: Engine | None = None
    stream: int = 0
    sizes: Mapping[str, int] = {}  # the numbers of any names in the program that it is part of


HOST = Context()


class Call(Binding):
    def forward(
        self,
        inputs: Sequence[Array],
        seed: int | None = None,
        xp: Namespace = np,
        engine: Engine | None = None,
    ) -> Forward:
        """Check and run. Auxiliary states are copied first, so the caller's stay as they are."""
        specs, count = self.expect(inputs), len(self.arguments)
        seed = resources.choose_seed(seed) if self.is_random else None
        context = Context(seed, xp, engine)
        if not self.aux:
            return Forward(self.run(inputs, specs, context), None, seed)
        before = inputs[count:]
        aux = [state.copy() for state in before]
        outputs = self.run([*inputs[:count], *aux], specs, context)
        return Forward(outputs, aux if any(map(differ, before, aux)) else None, seed)

    def run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        """Forward on inputs that are known to give `specs`. Auxiliary states change in place."""
        try:
            return self.guard(self._run, inputs, specs, context)
        except (InvalidInput, PluginFailed) as error:
            self._suggest_text(error, inputs)
            raise

    def _suggest_text(self, error: Exception, inputs: Sequence[Array]) -> None:
        """The Open Inference Protocol has only bytes, so they reach functions written for strings."""
        given = enumerate(zip(self.inputs, inputs, strict=False))
        names = [
            name for at, (name, x) in given if x is not None and x.dtype == BYTES and at not in self.texts
        ]
        is_users_function = isinstance(self.operator, OwnOperator) and not self.trusted
        if names and is_users_function and "opserve.Text" not in str(error):
            error.args = (f"{error} ({names[0]} came as bytes; for strings, annotate it as opserve.Text)",)

    def _with_strings(self, inputs: Sequence[Array]) -> list[Array]:
        converted = list(inputs)
        for place in self.texts:
            if isinstance(converted[place], np.ndarray):
                try:
                    converted[place] = as_strings(converted[place])
                except InvalidInput as error:
                    raise error.at(f"input {self.inputs[place]!r}") from None
        return converted

    def _run(self, inputs: Sequence[Array], specs: Sequence[Spec], context: Context) -> list[Array]:
        count = len(self.arguments)
        if len(inputs) != len(self.inputs):
            inputs = self.padded(inputs, self.inputs)
        if self.texts:
            inputs = self._with_strings(inputs)
        env = self.make_env([*map(_shape_of, specs)], (), context.xp, context.engine)
        try:
            results = self._invoke(self.operator.forward, env, context, [inputs[:count]], inputs[count:])
        except (TypeError, ValueError) as error:
            dtypes = [None if x is None else x.dtype for x in inputs]
            if any(map(is_text, dtypes)) and (isinstance(error, TypeError) or "convert" in str(error)):
                raise refusal_of_text(self.inputs, dtypes, error) from error
            raise
        if len(results) != len(specs):
            raise PluginFailed(f"returned {len(results)} result(s) for the outputs {self.outputs}")
        return [*map(conformed, self.outputs, results, specs, repeat(context.xp), repeat(self.trusted))]

    def env_in(self, context: Context) -> EnvArguments:
        """For running it on the host, with its draws."""
        env = self.make_env((), (), np, context.engine)
        env.resource = [resources.acquire(kind, np, context.seed, context.stream) for kind in self.resources]
        return env

    def _invoke(
        self,
        method: Callable[..., Any],
        env: EnvArguments,
        context: Context,
        groups: Sequence[Sequence[Array]],
        aux: Sequence[Array],
    ) -> Sequence[Any]:
        """Call forward or backward with its resources, and tensors that it can read but not harm."""
        states = aux
        if env.xp is not np and not self.operator.device_arrays:
            env.xp = np
            *groups, states = ([x if x is None else to_host(x) for x in group] for group in [*groups, aux])
        if self.resources:
            env.resource = [
                resources.acquire(kind, env.xp, context.seed, context.stream) for kind in self.resources
            ]
        if self.trusted:
            results = _quietly(method, env, *groups, states)
        else:
            results = method(env, *[[*map(read_only, group)] for group in groups], states)
        if not isinstance(results, (list, tuple)):
            raise PluginFailed(f"{method.__name__} must return a list, got {type(results).__name__}")
        if resources.TempSpace in self.resources:
            results = [result.copy() if hasattr(result, "copy") else result for result in results]
            resources.release(env.resource)
        if states is not aux:
            for state, changed in zip(aux, states, strict=True):
                state.set(changed)
        return list(results)

    def backward(
        self,
        out_grads: Sequence[Array],
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None = None,
        wrt: Sequence[str] | None = None,
        seed: int | None = None,
        xp: Namespace = np,
        engine: Engine | None = None,
    ) -> list[Array | None]:
        """A gradient per argument. An input that isn't declared may be a `Spec`."""
        return self.run_backward(out_grads, inputs, outputs, wrt, Context(seed, xp, engine)).grads

    @property
    def backward_may_change_states(self) -> bool:
        return bool(self.aux) and not self.trusted

    def backward_with_states(
        self,
        out_grads: Sequence[Array],
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None,
        wrt: Sequence[str] | None,
        seed: int | None,
    ) -> Gradients:
        """Backward, given the inputs that forward had. `aux` is what both leave, if backward changed it."""
        count = len(self.arguments)

        def attempt(states: Sequence[Any], outputs: Sequence[Array] | None) -> Gradients:
            grads, after = self.run_backward(
                out_grads, [*inputs[:count], *states], outputs, wrt, Context(seed)
            )
            pairs = zip(states, after or (), strict=False)
            changed = any(differ(np.zeros_like(new) if isinstance(x, Spec) else x, new) for x, new in pairs)
            return Gradients(grads, after if changed else None)

        if not self.own.backward_follows_forward:
            result = attempt(inputs[count:], outputs)
            if result.aux is None:
                return result
        # Forward may change the states too, and backward's changes go on top of those.
        if blank := [name for name, x in zip(self.inputs, inputs, strict=False) if isinstance(x, Spec)]:
            raise InvalidInput(
                f"{self.operator.name}: a backward that may change states needs the data of {blank} too, "
                "and must declare every input"
            )
        forward = self.forward(inputs, seed)
        return attempt(forward.aux or inputs[count:], forward.outputs if outputs is None else outputs)

    def run_backward(
        self,
        out_grads: Sequence[Array],
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None,
        wrt: Sequence[str] | None,
        context: Context,
    ) -> Gradients:
        """Backward on copies of the states as they are given."""
        specs, wanted = self.expect(inputs), self.differentiable(inputs, wrt)
        needed = self.dependency(wanted)
        return self.guard(self._backward, out_grads, inputs, outputs, specs, wanted, needed, context)

    def _backward(
        self,
        out_grads: Sequence[Array],
        inputs: Sequence[Any],
        outputs: Sequence[Array] | None,
        specs: list[Spec],
        wrt: list[str],
        needed: Dependency | None,
        context: Context,
    ) -> Gradients:
        xp = context.xp
        if needed is None:
            raise InvalidInput("has no backward")
        if self.is_random and context.seed is None:
            raise InvalidInput("draws random numbers, so backward needs the seed that forward returned")
        inputs, count = self._with_strings(self.complete(inputs)), len(self.arguments)
        if outputs is None and needed.outputs:
            if blank := [name for name, x in zip(self.inputs, inputs, strict=True) if isinstance(x, Spec)]:
                raise InvalidInput(f"backward needs the outputs {needed.outputs}, or the data of {blank}")
            outputs = self._run([*inputs[:count], *(x.copy() for x in inputs[count:])], specs, context)
        rows = zip(self.outputs, self.padded(out_grads, self.outputs, "tensor"), specs, strict=True)
        idle = {
            name
            for name, grad, x in rows
            if grad is None and x.dtype is not None and x.dtype.kind not in "fc"
        }
        declared = [name for name in needed.out_grads if name not in idle]  # only floats have one
        out_grads = self._declared("the gradient of", self.outputs, out_grads, specs, declared, xp)
        outputs = self._declared("output", self.outputs, outputs or [], specs, needed.outputs, xp)
        sent_aux = [n for n, x in zip(self.aux, inputs[count:], strict=True) if not isinstance(x, Spec)]
        kept = self._declared("input", self.inputs, inputs, inputs, needed.inputs + sent_aux, xp)
        if not wrt:
            return Gradients([None] * count, None)
        aux = [state.copy() for state in kept[count:]]
        groups = [out_grads, kept[:count], outputs]
        if self.is_approximate:
            out_grads, kept = ([x if x is None else to_host(x) for x in group] for group in (out_grads, kept))
            found = self.differences(kept, context).gradients(out_grads, [*map(self.arguments.index, wrt)])
            grads: Sequence[Array | None] = [*map(found.get, range(count))]
        else:
            env = self.make_env((), wrt, xp, context.engine)
            grads = self._invoke(self.operator.backward, env, context, groups, aux)
        if len(grads) != count:
            raise PluginFailed(f"returned {len(grads)} gradient(s) for the arguments {self.arguments}")
        wanted = set(wrt)
        in_grads = [
            conformed(f"the gradient of {name}", grad, Spec(x.shape, x.dtype), xp, self.trusted)
            if name in wanted and grad is not None
            else None
            for name, grad, x in zip(self.arguments, grads, kept, strict=False)
        ]
        return Gradients(in_grads, aux)

    def differences(self, inputs: Sequence[Array], context: Context) -> Differences:
        """Forward's slopes at these host arrays. Each run draws the same numbers, and has fresh states."""
        specs, count, context = self.expect(inputs), len(self.arguments), context._replace(xp=np)
        return Differences(
            lambda moved: self.run([*moved[:count], *(x.copy() for x in moved[count:])], specs, context),
            inputs,
        )

    def _declared(
        self,
        what: str,
        names: list[str],
        given: Sequence[Any],
        specs: Any,
        declared: list[str],
        xp: Namespace,
    ) -> list[Array]:
        """The declared tensors, checked, with placeholders for the rest."""
        kept, wanted = [], set(declared)
        for name, tensor, spec in zip(names, self.padded(given, names, "tensor"), specs, strict=True):
            if tensor is not None and spec.dtype is not None and tensor.dtype != spec.dtype:
                raise InvalidInput(f"{what} {name!r} must be {spec.dtype}, got {tensor.dtype}")
            if tensor is not None and not fits(tensor.shape, spec.shape):
                raise ShapeMismatch(f"{what} {name!r} must have shape {show(spec.shape)}, got {tensor.shape}")
            if name not in wanted:
                like = spec if tensor is None else tensor
                known = like is not None and is_fixed(like.shape) and like.dtype is not None
                tensor = placeholder(like.shape, like.dtype, xp) if known else None
            elif isinstance(tensor, Spec) or (tensor is None and (spec is not None or name in self.labels)):
                raise InvalidInput(f"backward needs the data of {what} {name!r}")
            kept.append(tensor)
        return kept


def applied(operator: Operator, /, *inputs: Array, **kwargs: Any) -> Any:
    """For a backward that is written with another operator: its one output, on any device or on stand-ins."""
    if any(map(is_recorded, inputs)):
        return call_operator(operator, *inputs, **kwargs)
    return Call(operator, kwargs, input_count=len(inputs)).forward(inputs, xp=namespace(inputs[0])).outputs[0]


def call_operator(
    operator: Operator,
    /,
    *inputs: Any,
    is_train: bool | None = None,
    on_progress: Listener | None = None,
    **kwargs: Any,
) -> Any:
    """Run an operator in this process or, on stand-ins, record it. Gives one result or a tuple."""
    if recorder := next((type(x).record_call for x in inputs if is_recorded(x)), None):
        outputs = recorder(operator, inputs, kwargs, is_train)
    else:
        call = Call(operator, kwargs, is_train=bool(is_train), input_count=len(inputs))
        with nullcontext() if on_progress is None else reporting(on_progress):
            outputs = call.forward(as_inputs(inputs)).outputs
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
