"""`Composite`: what lets an operator with only a `body` be called alone, inferred and differentiated."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from opserve.base.arrays import Array
from opserve.base.budget import Cache, Cost
from opserve.graph.graph import Graph
from opserve.graph.interpreter import interpreted
from opserve.graph.plan_cache import BYTES_PER_STEP
from opserve.graph.runner import Runner
from opserve.graph.splicing import add_expansion
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.builtin import Builtin, Options
from opserve.operators.function import FunctionOperator, as_list
from opserve.operators.own import Env
from opserve.operators.registry import registry
from opserve.operators.resources import MAX_SEED, Random
from opserve.operators.solver import Solver
from opserve.tracing.draws import Draws
from opserve.tracing.expansion import Expanding
from opserve.tracing.trace import Symbol

_GRAPHS_KEPT = 256

_graphs = Cache[Graph](
    lambda graph: Cost(BYTES_PER_STEP * len(graph.nodes), [*graph.args.values()]), _GRAPHS_KEPT
)


def runner_for(env: EnvArguments, graph: Graph) -> Runner:
    """A graph's runner, on the device that is running this call."""
    engine = env.engine if isinstance(env, Env) and env.engine else interpreted
    return engine(graph)


def inner_seed(env: EnvArguments) -> int | None:
    """The seed for a graph that an operator runs. Backward gets the same one as forward did."""
    return next((int(x.integers(MAX_SEED)) for x in env.resource if isinstance(x, Random)), None)


class Composite(Expanding):
    """Where it isn't inlined, its expansion is a graph of its own, which runs on the caller's device."""

    device_arrays = False  # that graph takes and gives host arrays, as any does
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
            outputs = self.expand(env, inputs).outputs
        if outputs is None:
            return [None] * count, [None] * count
        return [x.shape for x in outputs[:count]], [x.dtype for x in outputs[:count]]

    def _graph(self, env: EnvArguments, inputs: Sequence[Array]) -> Graph:
        """The expansion for these inputs, whose variables are named by their positions."""
        key = (
            self,
            repr(env.kwargs),
            env.is_train,
            *(x if x is None else (x.shape, x.dtype) for x in inputs),
        )
        if (graph := _graphs.get(key)) is not None:
            return graph
        symbols = [None if x is None else Symbol(x.shape, x.dtype) for x in inputs]
        with Solver():
            expansion, is_general = self.expand(env, symbols), True
            while expansion.wanted:
                for place in expansion.wanted:
                    array = inputs[place]
                    symbols[place] = Symbol(array.shape, array.dtype, None, array, is_known=True)
                expansion, is_general = self.expand(env, symbols), False
        graph = Graph()
        values = [
            None if x is None else graph.input(str(place), x.shape, x.dtype) for place, x in enumerate(inputs)
        ]
        graph.outputs = add_expansion(graph, expansion, values)
        return _graphs.put(key, graph) if is_general else graph

    def runner_and_inputs(
        self, env: EnvArguments, inputs: Sequence[Array]
    ) -> tuple[Runner, dict[str, Array]]:
        runner = runner_for(env, self._graph(env, inputs))
        return runner, {str(place): x for place, x in enumerate(inputs) if str(place) in runner.variables}

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        runner, named = self.runner_and_inputs(env, [*inputs, *aux])
        results = runner.execute(named, is_train=env.is_train, seed=inner_seed(env)).outputs
        for state, changed in zip(reversed(aux), reversed(results), strict=False):
            state[...] = changed
        return results[: len(results) - len(aux)]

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
        runner, named = self.runner_and_inputs(env, [*inputs, *aux])
        places = {name: str(place) for place, name in enumerate(self.list_arguments(env)) if name in env.wrt}
        request = ([*out_grads, *(0 * state for state in aux)], [x for x in places.values() if x in named])
        grads = runner.execute(named, None, env.is_train, inner_seed(env), request).grads
        return [
            grads.get(places[name], env.xp.zeros(x.shape, x.dtype)) if name in places else None
            for name, x in zip(self.list_arguments(env), inputs, strict=True)
        ]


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
    device_arrays = False


def composite(name: str, **options: Unpack[Options]) -> Callable[[Callable[..., Any]], BuiltinComposite]:
    """`@builtin`, for a function that is traced. It needs no shape rule, dtypes or backward."""

    def decorate(function: Callable[..., Any]) -> BuiltinComposite:
        operator = BuiltinComposite(function, name, **options)
        registry.add_builtin(operator, options.get("aliases", ()))
        return operator

    return decorate
