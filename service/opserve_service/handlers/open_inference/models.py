"""Which model a name stands for, and what is known of it before any call."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from opserve.base.arrays import FLOAT32, FLOAT64, STRING, DType, is_text
from opserve.base.errors import InvalidGraph, InvalidInput, MissingOp, NotFound, OpserveError, unknown_name
from opserve.base.specs import Spec
from opserve.graph.graph import Graph
from opserve.graph.inference import infer
from opserve.graph.interface import listed, required_inputs
from opserve.graph.parameters import weight_names
from opserve.operators.base import EnvArguments, Operator
from opserve.operators.call import Call
from opserve.operators.kwargs import REQUIRED
from opserve.operators.own import own_side
from opserve.operators.registry import registry
from opserve.operators.solver import Solver
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.jobs import Job

_RANKS_TRIED = (2, 4, 3, 1, 5)


class Signature(NamedTuple):
    inputs: list[tuple[str, Spec]]
    outputs: list[tuple[str, Spec]]


def find_model(context: Context, name: str) -> Loaded | Operator:
    if name in context.store.graphs:
        return context.graph(name)
    if operator := registry.custom(name) or registry.builtins.get(name):
        return operator
    graphs = [entry.name for entry in context.store.graphs.entries()]
    known = [*graphs, *registry.plugins, *registry.formulas, *registry.builtins]
    raise NotFound(unknown_name("model", name, known))


def require_ready(model: Loaded | Operator) -> None:
    if isinstance(model, Loaded):
        graph = model.graph
        if graph.missing_ops:
            raise MissingOp(f"missing operators: {listed(graph.missing_ops)}")
        accounted_for = {*graph.parameters(), *graph.declared_inputs}
        if lacking := [name for name in weight_names(graph.nodes) if name not in accounted_for]:
            raise InvalidGraph(f"missing weights: {listed(lacking)}")


def query_kwargs(job: Job) -> dict[str, str]:
    return {key[1:]: text for key, text in job.extras.items() if key[0] == "?"}


def signature(job: Job, model: Loaded | Operator) -> Signature:
    if isinstance(model, Loaded):
        return _graph_signature(model.graph)
    return _operator_signature(model, tuple(query_kwargs(job).items()))


def only_input(job: Job, model: Loaded | Operator) -> tuple[str, Spec]:
    """What a raw request is for."""
    inputs = (
        [*required_inputs(model.graph).items()] if isinstance(model, Loaded) else signature(job, model).inputs
    )
    if len(inputs) != 1:
        raise InvalidInput(f"a raw request has one input, but the model takes {len(inputs)}")
    return inputs[0]


def _graph_signature(graph: Graph) -> Signature:
    inputs = required_inputs(graph)

    def outputs(assumed: Any) -> list[Spec]:
        given = {name: x._replace(shape=assumed) if x.shape is None else x for name, x in inputs.items()}
        specs = infer(graph.nodes, {**given, **graph.parameters()}).specs
        return [specs[value] for value in graph.outputs]

    return Signature([*inputs.items()], [*zip(graph.output_names, _with_dtypes(outputs), strict=True)])


@lru_cache(maxsize=64)
def _operator_signature(operator: Operator, query: tuple[tuple[str, str], ...]) -> Signature:
    """An operator declares no input's dtype but text. One whose results follow them is shown on float32."""
    schema, kwargs = operator.list_kwargs() or (), dict(query)
    lacking = [kwarg.name for kwarg in schema if kwarg.default is REQUIRED and kwarg.name not in kwargs]
    if lacking:
        given = {x.name: x.parse(kwargs[x.name]) if x.name in kwargs else x.default for x in schema}
        env = EnvArguments(kwargs=given | dict.fromkeys(lacking))
        try:
            narrow, wide = (_unbound_signature(operator, env, dtype) for dtype in (FLOAT32, FLOAT64))
        except Exception:
            raise InvalidInput(f"to describe {operator.name}, give {listed(lacking)} in the query") from None
    else:
        narrow, wide = (_bound_signature(Call(operator, kwargs), dtype) for dtype in (FLOAT32, FLOAT64))
    if [str(x.dtype) for _, x in narrow.outputs] != [str(x.dtype) for _, x in wide.outputs]:
        return narrow
    is_guess = lacking and own_side(operator).trusted  # a built-in settles its dtypes as it is traced
    inputs = [(name, x if is_text(x.dtype) else Spec(x.shape, None)) for name, x in narrow.inputs]
    return Signature(inputs, _untyped(narrow.outputs) if is_guess else narrow.outputs)


def _untyped(tensors: list[tuple[str, Spec]]) -> list[tuple[str, Spec]]:
    return [(name, Spec(spec.shape, None)) for name, spec in tensors]


def _bound_signature(call: Call, dtype: DType) -> Signature:
    def outputs(assumed: Any) -> list[Spec]:
        inferred = call.infer([assumed] * len(call.inputs), dtypes)
        return [*map(Spec, inferred.outputs, inferred.output_dtypes)]

    dtypes = [STRING if place in call.texts else dtype for place in range(len(call.inputs))]
    inputs = zip(call.inputs, map(Spec, call.infer((), dtypes).inputs, dtypes), strict=True)
    return Signature(
        [(name, spec) for name, spec in inputs if name not in call.optional],
        [*zip(call.outputs, _with_dtypes(outputs), strict=True)],
    )


def _unbound_signature(operator: Operator, env: EnvArguments, dtype: DType) -> Signature:
    """The signature when required kwargs are None, which most operators' names and rules tolerate."""
    names = [*operator.list_arguments(env), *operator.list_auxiliary_states(env)]
    optional, outputs = {*operator.list_optional(env), *operator.list_labels(env)}, operator.list_outputs(env)
    texts = own_side(operator).list_texts(env)
    with Solver() as solver:
        sides = operator.infer_shape(env, [None] * len(names))
        inputs, results = ([solver.give(solver.take(shape)) for shape in side] for side in sides)
    return Signature(
        [
            (name, Spec(shape, STRING if name in texts else dtype))
            for name, shape in zip(names, inputs, strict=True)
            if name not in optional
        ],
        [*zip(outputs, map(Spec, results, operator.infer_type(env, [dtype] * len(names))), strict=True)],
    )


def _with_dtypes(infer_outputs: Callable[[Any], list[Spec]]) -> list[Spec]:
    """Traced code tells its dtypes only once it has ranks, so a few are tried where none is known."""
    specs = infer_outputs(None)
    for rank in _RANKS_TRIED:
        if any(spec.dtype is None for spec in specs):
            with suppress(OpserveError):
                pairs = zip(specs, infer_outputs((None,) * rank), strict=True)
                specs = [Spec(x.shape, tried.dtype) if x.dtype is None else x for x, tried in pairs]
    return specs
