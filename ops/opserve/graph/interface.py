"""A graph as its callers see it: what they must supply, and what shapes result."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.arrays import FLOAT32, STRING, DType
from opserve.base.errors import InvalidInput, excerpt, unknown_name
from opserve.base.specs import Spec
from opserve.graph.graph import Graph
from opserve.graph.inference import Inference, declared_spec, infer
from opserve.graph.nodes import Node, Value, upstream
from opserve.operators.solver import PartialShape
from opserve.wire.calling import GraphShapes

_MOST_STEPS_TO_WEIGHTS = 16


def required_inputs(graph: Graph) -> dict[str, Spec]:
    """What an inference call must supply: the variables that are neither parameters nor loss labels."""
    needed = upstream(graph.outputs, Node.forward_inputs)
    values = [node.outputs[0] for node in needed if node.is_variable]
    order = {name: place for place, name in enumerate(graph.declared_inputs)}
    values.sort(key=lambda value: order.get(value.name, len(order)))
    return {
        value.name: Spec(value.shape, FLOAT32 if (dtype := _likely_dtype(graph, value)) is None else dtype)
        for value in values
        if graph.constant(value) is None
    }


def input_dtypes(graph: Graph) -> dict[str, DType | None]:
    """The dtype that each variable is meant to have, or None where nothing tells."""
    values = (node.outputs[0] for node in graph.nodes if node.is_variable)
    return {value.name: _likely_dtype(graph, value) for value in values}


def _likely_dtype(graph: Graph, value: Value) -> DType | None:
    """As declared, or as an operator's annotation says, or else that of the first weights that it meets.

    Integer constants tell nothing: they may be indices, masks or quantized weights.
    """
    parameter = graph.constant(value)
    declared: DType | None = (declared_spec(value.node) if parameter is None else parameter).dtype
    if declared is None and any(_takes_as_text(node, value) for node in value.consumers):
        return STRING
    for _ in range(_MOST_STEPS_TO_WEIGHTS):
        if declared is not None or not value.consumers:
            break
        node = value.consumers[0]
        if node.missing_op or "dtype" in node.kwargs or node.inputs[0] is not value:
            break
        constants = (graph.constant(other) for other in node.inputs)
        declared = next((x.dtype for x in constants if x is not None and x.dtype.kind in "fc"), None)
        value = node.outputs[0]
    return declared


def _takes_as_text(node: Node, value: Value) -> bool:
    texts = node.call.texts if node.call else ()
    return any(x is value and place in texts for place, x in enumerate(node.inputs))


def aux_names(nodes: Sequence[Node]) -> set[str]:
    """The variables that are auxiliary states, which follows from where they are used."""
    known = (node for node in nodes if node.inputs and node.missing_op is None)
    states = (value for node in known for value in node.inputs[len(node.bind().arguments) :])
    return {value.name for value in states if value.node.is_variable}


def known_specs(graph: Graph, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, and a spec for each variable whose shape a caller gives."""
    variables = {*(node.name for node in graph.nodes if node.is_variable), *graph.declared_inputs}
    for name in shapes:
        if name not in variables:
            raise InvalidInput(unknown_name("input", name, variables))
    given = {name: Spec(shape, None) for name, shape in shapes.items() if shape is not None}
    return {**graph.parameters(), **given}


def infer_shapes(
    graph: Graph, shapes: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> GraphShapes:
    values = graph.outputs if outputs is None else graph.find(outputs)
    nodes = upstream(values)
    return _graph_shapes(nodes, values, infer(nodes, known_specs(graph, shapes)))


def infer_outputs(
    graph: Graph,
    shapes: Mapping[str, Any],
    dtypes: Mapping[str, DType],
    outputs: Sequence[str] | None,
    is_train: bool,
) -> list[Spec]:
    """The outputs' shapes and dtypes, from those of the inputs."""
    given = known_specs(graph, dict.fromkeys(dtypes) | dict(shapes))
    given |= {
        name: Spec(given[name].shape if name in given else None, dtype) for name, dtype in dtypes.items()
    }
    values = graph.outputs if outputs is None else graph.find(outputs)
    specs = infer(upstream(values), given, is_train=is_train).specs
    return [specs[value] for value in values]


def infer_node_shapes(
    graph: Graph, shapes: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> tuple[GraphShapes, list[list[PartialShape | None]]]:
    """What `infer_shapes` gives, and the output shapes of each of the graph's nodes."""
    nodes = graph.nodes
    inferred = infer(nodes, known_specs(graph, shapes))
    per_node = [[inferred.specs[value].shape for value in node.outputs] for node in nodes]
    if outputs is not None:  # a part of the graph has arguments and constraints of its own
        return infer_shapes(graph, shapes, outputs), per_node
    return _graph_shapes(nodes, graph.outputs, inferred), per_node


def _graph_shapes(nodes: Sequence[Node], outputs: Sequence[Value], inferred: Inference) -> GraphShapes:
    states = aux_names(nodes)
    variables = {node.name: inferred.specs[node.outputs[0]].shape for node in nodes if node.is_variable}
    return GraphShapes(
        {name: shape for name, shape in variables.items() if name not in states},
        {name: shape for name, shape in variables.items() if name in states},
        [inferred.specs[value].shape for value in outputs],
        inferred.constraints,
    )


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(excerpt, names[:most])) + more
