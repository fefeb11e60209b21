"""Adding many nodes at once: those of a trace, or those of another graph."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opserve.base.errors import InvalidGraph, InvalidInput, OpserveError, excerpt, note_fallback, unknown_name
from opserve.base.specs import Spec
from opserve.expr.algebra import substitute
from opserve.expr.nodes import PrimExpr, Var, variables
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec, infer
from opserve.graph.nodes import Value, upstream
from opserve.operators.function import as_list
from opserve.operators.kwargs import to_text
from opserve.operators.registry import registry
from opserve.operators.shapes import Hole, Shape
from opserve.operators.solver import Solver
from opserve.program.form import Step, Symbol
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import definition_of
from opserve.tracing.python.barring import barred
from opserve.tracing.python.following import Following
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace, Untraceable
from opserve.tracing.user_code import trace_users_code
from opserve.wire.calling import one_or_tuple


def add_graph(graph: Graph, other: Graph, inputs: Mapping[str, Value]) -> dict[str, Value]:
    outputs, given = spliced(graph, other, inputs), {*upstream([*inputs.values()])}
    for node in upstream(outputs):
        if node not in given and not node.is_variable:
            for value in node.outputs:  # what was inferred from the other graph's inputs may not hold here
                value.shape = value.dtype = None
    return dict(zip(other.output_names, outputs, strict=True))


def spliced(graph: Graph, other: Graph, inputs: Mapping[str, Value]) -> list[Value]:
    """Add another graph, and give its outputs in order: two may share a name."""
    nodes, twins = other.nodes, {}
    names = {node.name for node in nodes if node.is_variable}
    for name in inputs.keys() - names:
        raise InvalidInput(unknown_name("input", name, names))
    own = {node.name: node.outputs[0] for node in graph.nodes if node.is_variable}
    for node in nodes:
        value = node.outputs[0]
        is_parameter = other.constant(value) is not None
        if node.is_variable and node.name in inputs:
            twins[value] = inputs[node.name]
        elif (
            node.is_variable
            and not is_parameter
            and node.name in own
            and graph.constant(own[node.name]) is None
        ):
            twins[value] = own[node.name]  # callers supply it by its name
        else:
            twin = node.twin([twins[source] for source in node.inputs])
            twin.name = graph.unique_name(node.name)
            graph.reserve(twin.name)
            if is_parameter:
                (graph.aux if node.name in other.aux else graph.args)[twin.name] = other.constant(value)
            graph.unplaced.add(twin)
            twins.update(zip(node.outputs, twin.outputs, strict=True))
    return [twins[value] for value in other.outputs]


def add_trace(
    graph: Graph, function: Callable[..., Any], values: Sequence[Value], kwargs: Mapping[str, Any]
) -> Any:
    for value in values:
        if not isinstance(value, Value):
            raise TypeError(f"trace takes values of the graph, got {excerpt(value)}; pass others by keyword")
    specs = [Spec(value.shape, value.dtype) for value in values]

    def traced(shapes: Sequence[Any]) -> Expansion:
        inputs = [Symbol(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]

        def attempt() -> Expansion:
            with Trace() as trace:
                code = Following(trace, None).call(function)
                results = as_list(code(*(StandIn.of_input(symbol) for symbol in inputs), **kwargs))
                outputs = barred(inputs, [*map(as_stand_in, results)])
                return Expansion.of(trace, inputs, [x.symbol for x in outputs])

        with Solver(is_cautious=True):
            expansion = trace_users_code(function, attempt, inputs, is_first=True)
        if expansion.outputs is None:
            raise Untraceable(
                f"{definition_of(function)}: it needs its sizes as numbers, and some are names or unknown; "
                "make it an operator with trace=True, which is traced for the shapes of each call"
            )
        return expansion

    refusals: list[str] = []

    def for_any_sizes() -> Expansion | None:
        """A size that is a number here may be a mere hint, which must not be frozen into the nodes."""
        pairs = zip(values, specs, strict=True)
        try:
            return traced(
                [_open(x.shape) if graph.constant(value) is None else x.shape for value, x in pairs]
            )
        except OpserveError as error:
            refusals.append(str(error))
            return None

    expansion = for_any_sizes()
    if expansion is None and any(map(_is_unknown, specs)):  # as in a graph that was just loaded
        nodes = upstream(values)
        declared = {node.name: declared_spec(node) for node in nodes if node.is_variable}
        inferred = infer(nodes, declared | dict(graph.parameters())).specs
        specs = [
            inferred[value] if _is_unknown(spec) else spec for value, spec in zip(values, specs, strict=True)
        ]
        expansion = for_any_sizes()
    if expansion is None:
        expansion = traced([_as_stated(spec.shape) for spec in specs])
        note_fallback(f"{definition_of(function)} is held to the sizes that the graph states", refusals[-1])
        values = [_held_to(graph, value, spec.shape) for value, spec in zip(values, specs, strict=True)]
    return one_or_tuple(add_expansion(graph, expansion, values))


def _is_unknown(spec: Spec) -> bool:
    return spec.shape is None or spec.dtype is None


def _open(shape: Sequence[Any] | None) -> Shape | None:
    """The shape with a new name for each size, to be read off the tensor. Inner axes of 1 stay."""
    if shape is None:
        return None
    return tuple(1 if axis and size == 1 else Hole(fillable=False) for axis, size in enumerate(shape))


def _as_stated(shape: Sequence[Any] | None) -> Shape | None:
    """Its numbers stay. A name doesn't, since nothing holds two axes that share one to the same size."""
    if shape is None:
        return None
    return tuple(size if isinstance(size, int) else Hole(fillable=False) for size in shape)


def _held_to(graph: Graph, value: Value, shape: Sequence[Any] | None) -> Value:
    """The same value, which fails if it has other sizes than the shape's numbers."""
    if not shape or graph.constant(value) is not None:
        return value
    return graph.add("np::of_shape", value, sizes=[size if isinstance(size, int) else -1 for size in shape])  # type: ignore[no-any-return]


def add_expansion(graph: Graph, expansion: Expansion, inputs: Sequence[Value | None]) -> list[Value]:
    """Add a node for each call, and a parameter for each constant. Gives the outputs' values."""
    splicer = _Splicer(graph)
    for symbol, value in zip(expansion.inputs, inputs, strict=True):
        if symbol is not None and value is not None:
            splicer.bind(symbol, value)
    for step in expansion.steps:
        splicer.add(step)
    return [*map(splicer.value, expansion.outputs or ())]


class _Splicer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._values: dict[Symbol, Value] = {}
        # For each named size, a tensor and an axis that have it.
        self._sources: dict[str, tuple[Value, int]] = {}

    def bind(self, symbol: Symbol, value: Value) -> None:
        self._values[symbol] = value
        for axis, size in enumerate(symbol.shape or ()):
            if isinstance(size, Var):
                self._sources.setdefault(size.name, (value, axis))

    def value(self, symbol: Symbol) -> Value:
        if symbol not in self._values:
            constants = self._graph.traced_constants
            if symbol.digest not in constants:
                constants[symbol.digest] = self._graph.alloc_arg("constant", symbol.contents)
            self._values[symbol] = constants[symbol.digest]
        return self._values[symbol]

    def add(self, step: Step) -> None:
        call, reads = step.call, step.reads
        op, kwargs, inputs = call.operator.name, call.kwargs, [*map(self.value, reads)]
        if None in step.inputs[: len(reads)]:
            raise InvalidGraph(f"{op}: a node can leave out only its last inputs")
        name = self._graph.unique_name(op.split("::")[-1].strip("_").lower(), numbered=True)
        if step.expressions:
            op, kwargs, inputs = self._sized(step, inputs)
        elif registry.builtins.get(op) is not call.operator:
            op, kwargs = "Custom", {"op_type": op, **kwargs}
        node = self._graph.add_node(name, op, kwargs, inputs)
        for symbol, value in zip(step.results, node.outputs, strict=True):
            self.bind(symbol, value)

    def _sized(self, step: Step, inputs: list[Value]) -> tuple[str, dict[str, Any], list[Value]]:
        """The call as a node of `np::sized`, which reads the named sizes off further inputs."""
        names = sorted({name.name for expression in step.expressions for name in variables(expression)})
        renamed = {name: Var(f"size{place}") for place, name in enumerate(names)}

        def written(value: Any) -> Any:
            if isinstance(value, PrimExpr):
                return {"expression": str(substitute(value, renamed))}
            return [*map(written, value)] if isinstance(value, tuple) else to_text(value)

        sources, axes = zip(*(self._sources[name] for name in names), strict=True)
        kwargs = {
            "op": step.call.operator.name,
            "settings": json.dumps({key: written(value) for key, value in step.call.kwargs.items()}),
            "axes": axes,
            "num_outputs": len(step.results),
        }
        return "np::sized", kwargs, [*inputs, *sources]
