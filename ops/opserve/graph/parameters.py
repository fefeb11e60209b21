"""Giving a graph its parameters, and refusing those that can't be its own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from opserve.base.errors import InvalidGraph, OpserveError, ShapeMismatch, excerpt
from opserve.graph.graph import Graph
from opserve.graph.inference import annotate
from opserve.graph.interface import aux_names, listed
from opserve.graph.nodes import Node
from opserve.operators.call import Call
from opserve.operators.own import WEIGHT_ROLES
from opserve.operators.shapes import Hole, Shape, show
from opserve.operators.solver import Solver
from opserve.program.form import blame

_DATA_RANKS = (4, 2, 3, 5, 1)  # the likeliest first


def weight_names(nodes: Sequence[Node]) -> list[str]:
    """The variables that layers take as their weights."""
    weights = (value for node in nodes for role, value in node.roles() if role in WEIGHT_ROLES)
    return list(dict.fromkeys(value.name for value in weights if value.node.is_variable))


def attach_parameters(graph: Graph, parameters: Mapping[str, Any], marked_aux: Sequence[str] = ()) -> None:
    """Give a graph its parameters, once it is clear that they are this graph's."""
    nodes = graph.nodes
    variables = {node.name: node for node in nodes if node.is_variable}
    strays = [name for name in parameters if name not in variables]
    lacking = [name for name in weight_names(nodes) if name not in parameters]
    if strays and lacking:
        raise InvalidGraph(
            f"the parameters look like another model's: they lack {listed(lacking)}, "
            f"and have {listed(strays)}, which the graph doesn't use"
        )
    parameters = {**parameters, **_flattened_biases(variables, parameters)}
    states = aux_names(nodes).union(marked_aux)
    graph.args = {name: array for name, array in parameters.items() if name not in states}
    graph.aux = {name: array for name, array in parameters.items() if name in states}
    try:
        annotate(nodes, parameters, traces="never")
        for node in nodes:
            _check_weights(graph, node)
    except ShapeMismatch as error:
        raise InvalidGraph(f"the graph and its parameters don't fit: {error}") from None


def _flattened_biases(variables: Mapping[str, Node], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """MXNet's FullyConnected also takes its bias as a column, since only a matrix can be row-sparse."""
    flattened = {}
    for name, array in parameters.items():
        if name in variables and array.shape[1:] == (1,):
            (value,) = variables[name].outputs
            uses = {(node.op, role) for node in value.consumers for role, x in node.roles() if x is value}
            if uses == {("FullyConnected", "bias")}:
                flattened[name] = array.ravel()
                value.node.attrs.pop("__shape__", None)
                value.node.attrs.pop("__storage_type__", None)
    return flattened


def _check_weights(graph: Graph, node: Node) -> None:
    """Where the data's shape is unknown, some rank of it at least must suit the node's weights."""
    if (
        node.missing_op
        or node.op == "Custom"
        or "::" in node.op
        or len(node.inputs) < 2
        or node.inputs[0].shape is not None
    ):
        return
    arrays = [graph.constant(value) if role in WEIGHT_ROLES else None for role, value in node.roles()]
    if all(array is None for array in arrays):
        return
    call = node.bind()
    if _fit_some_data(call, [None if array is None else array.shape for array in arrays[1:]]):
        return
    if wanted := _fit_some_data(call, []):  # else the weights aren't what is wrong
        sides = [
            f"{excerpt(value.name)} of shape {show(shape)}, got {show(array.shape)}"
            for value, array, shape in zip(node.inputs, arrays, wanted, strict=False)
            if array is not None and shape is not None
        ]
        with blame(node):
            raise ShapeMismatch(f"{node.op} needs {'; '.join(sides)}")


def _fit_some_data(call: Call, others: Sequence[Shape | None]) -> list[Shape | None] | None:
    """The shapes of all inputs, for the first rank of data that suits the shapes of those after it."""
    unknown = [None] * (len(call.inputs) - 1 - len(others))
    for rank in _DATA_RANKS:
        with suppress(OpserveError), Solver():
            return call.infer_shapes([tuple(Hole() for _ in range(rank)), *others, *unknown])[0]
    return None
