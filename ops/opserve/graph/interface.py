"""A graph as its callers see it: what they must supply, and what shapes result."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from opserve.arrays import FLOAT32, DType
from opserve.errors import InvalidGraph, InvalidInput, OpserveError, ShapeMismatch, excerpt, unknown_name
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate, blame, declared_spec, infer
from opserve.graph.nodes import Node, Value, upstream
from opserve.operators.shapes import Hole, show
from opserve.operators.solver import PartialShape, Solver
from opserve.operators.specs import Spec

_WEIGHT_ROLES = frozenset({"weight", "bias", "gamma", "beta", "moving_mean", "moving_var", "parameters"})


@dataclass
class GraphShapes:
    arguments: dict[str, PartialShape | None]
    aux: dict[str, PartialShape | None]
    outputs: list[PartialShape | None]
    constraints: list[str]


def required_inputs(graph: Graph) -> dict[str, Spec]:
    """What an inference call must supply: the variables that are neither parameters nor loss labels."""
    needed = upstream(graph.outputs, Node._forward_inputs)
    values = [node.outputs[0] for node in needed if node.is_variable]
    return {
        value.name: Spec(value.shape, _likely_dtype(graph, value))
        for value in values
        if graph.constant(value) is None
    }


def _likely_dtype(graph: Graph, value: Value) -> DType:
    """As declared, or else that of the first weights that the value meets."""
    declared: DType | None = declared_spec(value.node).dtype
    for _ in range(16):
        if declared is not None or not value.consumers:
            break
        node = value.consumers[0]
        if node.missing_op or "dtype" in node.kwargs or node.inputs[0] is not value:
            break
        weights = [array for other in node.inputs if (array := graph.constant(other)) is not None]
        declared, value = weights[0].dtype if weights else None, node.outputs[0]
    return FLOAT32 if declared is None else declared


def aux_names(nodes: Sequence[Node]) -> set[str]:
    """The variables that are auxiliary states, which follows from where they are used."""
    known = (node for node in nodes if node.inputs and node.missing_op is None)
    states = (value for node in known for value in node.inputs[len(node._bind().arguments) :])
    return {value.name for value in states if value.node.is_variable}


def known_specs(graph: Graph, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, and a spec for each variable whose shape a caller gives."""
    variables = {node.name for node in graph.nodes if node.is_variable}
    for name in shapes:
        if name not in variables:
            raise InvalidInput(unknown_name("input", name, variables))
    given = {name: Spec(shape, None) for name, shape in shapes.items() if shape is not None}
    return {**graph._parameters(), **given}


def infer_shapes(
    graph: Graph, shapes: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> GraphShapes:
    values = graph.outputs if outputs is None else graph.find(outputs)
    nodes = upstream(values)
    inferred = infer(nodes, known_specs(graph, shapes))
    states = aux_names(nodes)
    variables = {node.name: inferred.specs[node.outputs[0]].shape for node in nodes if node.is_variable}
    return GraphShapes(
        {name: shape for name, shape in variables.items() if name not in states},
        {name: shape for name, shape in variables.items() if name in states},
        [inferred.specs[value].shape for value in values],
        inferred.constraints,
    )


def attach_parameters(graph: Graph, parameters: Mapping[str, Any], marked_aux: Sequence[str] = ()) -> None:
    """Give a graph its parameters, once it is clear that they are this graph's."""
    nodes = graph.nodes
    variables = {node.name: node for node in nodes if node.is_variable}
    strays = [name for name in parameters if name not in variables]
    weights = {
        v.name for n in nodes for role, v in n._roles() if role in _WEIGHT_ROLES and v.node.is_variable
    }
    lacking = [name for name in variables if name in weights and name not in parameters]
    if strays and lacking:
        raise InvalidGraph(
            f"the parameters look like another model's: they lack {listed(lacking)}, "
            f"and have {listed(strays)}, which the graph doesn't use"
        )
    states = aux_names(nodes).union(marked_aux)
    graph.args = {name: array for name, array in parameters.items() if name not in states}
    graph.aux = {name: array for name, array in parameters.items() if name in states}
    try:
        annotate(nodes, parameters)
        for node in nodes:
            _check_weights(graph, node)
    except ShapeMismatch as error:
        raise InvalidGraph(f"the graph and its parameters don't fit: {error}") from None


def _check_weights(graph: Graph, node: Node) -> None:
    """Where the data's shape is unknown, some rank of it at least must suit the node's weights."""
    if node.missing_op or node.op == "Custom" or len(node.inputs) < 2 or node.inputs[0].shape is not None:
        return
    call, roles = node._bind(), node._roles()
    arrays = [graph.constant(value) if role in _WEIGHT_ROLES else None for role, value in roles]
    if all(array is None for array in arrays):
        return
    shapes = [None if array is None else array.shape for array in arrays[1:]]
    shapes += [None] * (len(call.inputs) - len(arrays))
    for rank in (4, 2, 3, 5, 1):
        with suppress(OpserveError), Solver():
            call.infer_shapes([tuple(Hole() for _ in range(rank)), *shapes])
            return
    for rank in (4, 2, 3, 5, 1):
        with suppress(InvalidInput), Solver():
            wanted = call.infer_shapes([tuple(Hole() for _ in range(rank)), *[None] * len(shapes)])[0]
            break
    else:
        return
    sides = [
        f"{excerpt(value.name)} of shape {show(shape)}, got {show(array.shape)}"
        for value, array, shape in zip(node.inputs, arrays, wanted, strict=False)
        if array is not None and shape is not None
    ]
    with blame(node):
        raise ShapeMismatch(f"{node.op} needs {'; '.join(sides)}")


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(excerpt, names[:most])) + more
