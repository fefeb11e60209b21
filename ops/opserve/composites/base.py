"""`Composite`: what lets an operator with only a `body` be called alone, inferred and differentiated."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, cast

from opserve.base.arrays import Array
from opserve.base.budget import Cost
from opserve.base.errors import OpserveError
from opserve.base.specs import Spec
from opserve.execution.engine import Engine
from opserve.execution.interpreter import interpreted
from opserve.execution.plan_cache import Making, PlanCache
from opserve.execution.runner import Request, Runner
from opserve.expr.sizes import filled
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.builtin import Builtin
from opserve.operators.differences import is_floating
from opserve.operators.function import FunctionOperator, as_list
from opserve.operators.own import Env, OwnOperator
from opserve.operators.purposes import purpose
from opserve.operators.resources import Random, inner_seed
from opserve.operators.solver import Dim, Solver
from opserve.program.form import Symbol
from opserve.tracing.draws import Draws
from opserve.tracing.expansion import Expanding
from opserve.transforms.chain import Chain, Vjp, gradients_alone, varied_by


def engine_of(env: EnvArguments) -> Engine:
    """That of the device which is running this call."""
    return env.engine if isinstance(env, Env) and env.engine else interpreted


def run_transformed(
    runner: Runner,
    inputs: Mapping[str, Array],
    chain: Chain,
    added: Mapping[str, Array],
    is_train: bool,
    seed: int | None,
) -> list[Array]:
    wrt = tuple(name for name in varied_by(chain) if name not in added)
    request = Request(None, is_train, wrt, any(isinstance(link, Vjp) for link in chain))
    try:
        return runner.derive(runner.reach(inputs, request, seed), chain, added, seed).outputs
    except OpserveError as error:
        return runner.again(error, run_transformed, runner, inputs, chain, added, is_train, seed)


def backward_chain(wrt: Sequence[str], out_grads: Sequence[Array | None]) -> tuple[Chain, dict[str, Array]]:
    """The chain that gives just these gradients, and the inputs that it adds."""
    names = tuple(f"\0seed{at}" if is_floating(grad) else None for at, grad in enumerate(out_grads))
    seeds = {name: grad for name, grad in zip(names, out_grads, strict=True) if name}
    return gradients_alone(wrt, names), seeds


class Holder(OwnOperator):
    """All that it does is run a program of its own, so its backward is that program's `vjp`."""

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str] | None:
        return out_grads + inputs

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        names = dict(zip(self.list_arguments(env), self.inner_names(env) or (), strict=False))
        chain, seeds = backward_chain([names[role] for role in env.wrt], out_grads)
        grads = dict(zip(env.wrt, self.run_inner(env, [*inputs, *aux], chain, seeds), strict=True))
        return [*map(grads.get, names)]


class _Outputs(NamedTuple):
    specs: list[Spec] | None

    def at(self, sizes: Mapping[str, int]) -> "_Outputs":
        return _Outputs(self.specs and [Spec(filled(x.shape, sizes), x.dtype) for x in self.specs])

    def cost(self) -> Cost:
        return Cost(1024)


class Composite(Holder, Expanding):
    """Where it isn't inlined, its expansion is a program of its own, which runs on the caller's device."""

    device_arrays = False  # that program takes and gives host arrays, as any does
    differentiates_expansion = True  # else it has a backward of its own

    def infer_together(self, env: EnvArguments, shapes: Shapes, dtypes: DTypes) -> tuple[Shapes, DTypes]:
        names = [*self.list_arguments(env), *self.list_auxiliary_states(env)]
        optional, count = {*self.list_optional(env), *self.list_labels(env)}, len(self.list_outputs(env))
        inputs = [
            None if shape is None else Symbol(shape, dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        outputs = None
        if all(
            name in optional if x is None else x.dtype is not None
            for name, x in zip(names, inputs, strict=True)
        ):
            is_run = purpose.get() == "run" and all(x is None or x.is_static for x in inputs)
            outputs = self._outputs_of_run(env, inputs) if is_run else self.expand(env, inputs).outputs
        if outputs is None:
            return [None] * count, [None] * count
        shapes = [Solver().take(x.shape, fillable=False) for x in outputs[:count]]
        return shapes, [x.dtype for x in outputs[:count]]

    @cached_property
    def _known_outputs(self) -> PlanCache[_Outputs]:
        return PlanCache()

    def _outputs_of_run(self, env: Any, inputs: Sequence[Symbol | None]) -> Sequence[Any] | None:
        """A new size isn't traced again just for these."""

        def make(dims: Sequence[Dim]) -> _Outputs:
            sizes = iter(dims)
            named = [x and Symbol(tuple(islice(sizes, len(x.shape))), x.dtype) for x in inputs]
            outputs = self.expand(env, named).outputs
            return _Outputs(
                None if outputs is None else [Spec(Solver().give(x.shape), x.dtype) for x in outputs]
            )

        ranks = [x and (len(x.shape), x.dtype) for x in inputs]
        kind = env.call.key[1:], self.generation and self.generation(), *ranks
        numbers = tuple([size for x in inputs if x for size in x.shape])
        return self._known_outputs.find(Making(make, kind, numbers)).specs

    def inner_names(self, env: EnvArguments) -> Sequence[str] | None:
        return cast(Env, env).input_names if self.differentiates_expansion else None

    def _runner_and_inputs(self, env: Any, inputs: Sequence[Array]) -> tuple[Runner, dict[str, Array]]:
        named = {name: x for name, x in zip(env.input_names, inputs, strict=True) if x is not None}
        return engine_of(env).for_call(env.call, expands=True), named

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        runner, named = self._runner_and_inputs(env, [*inputs, *aux])
        outcome = runner.execute(named, is_train=env.is_train, seed=inner_seed(env))
        for name, changed in outcome.aux.items():
            named[name][...] = changed
        return outcome.outputs

    def run_inner(
        self, env: EnvArguments, inputs: Sequence[Array], chain: Chain, added: Mapping[str, Array]
    ) -> Sequence[Array]:
        return run_transformed(
            *self._runner_and_inputs(env, inputs), chain, added, env.is_train, inner_seed(env)
        )


class FunctionComposite(Composite, FunctionOperator):
    """Its body is its function, whose signature is its schema."""

    def call_function(
        self, function: Callable[..., Any], env: EnvArguments, inputs: Sequence[Any]
    ) -> list[Any]:
        values = self._by_parameter(env, inputs)
        values |= {name: Draws() for name, kind in self._schema.resources.items() if kind is Random}
        return as_list(self._forward.calling(function)(env.kwargs, values))

    def body(self, env: EnvArguments, inputs: Sequence[Any]) -> Sequence[Any]:
        return self.call_function(self._forward.function, env, inputs)


class BuiltinComposite(FunctionComposite, Builtin):
    """A built-in whose function is traced. It needs no shape rule, dtypes or backward."""

    device_arrays = False


composite = BuiltinComposite.define
