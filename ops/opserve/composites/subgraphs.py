"""Graphs as kwargs: applying one to stand-ins, and the operator that does no more than that."""

from collections.abc import Mapping
from typing import Any

from opserve.base.errors import InvalidInput
from opserve.composites.base import composite
from opserve.graph.diagnosis import require_known
from opserve.graph.graph import Graph
from opserve.graph.interface import listed
from opserve.graph.nodes import Value, with_inner
from opserve.operators.resources import Random
from opserve.program.form import blame
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import StandIn, as_stand_in


def variable_names(graph: Graph) -> list[str]:
    """The variables that aren't parameters, in the order in which MXNet binds a subgraph's inputs."""
    return [node.name for node in graph.nodes if node.is_variable and graph.constant(node.outputs[0]) is None]


def draws(*graphs: Graph, is_train: bool) -> bool:
    nodes = (node for graph in graphs for node in with_inner(graph.nodes))
    return any(node.call is not None and node.bind(is_train).is_random for node in nodes)


def inline(
    graph: Graph, inputs: Mapping[str, Tensor], overrides: Mapping[str, Mapping[str, Any]] | None = None
) -> list[Tensor]:
    """Record a graph's nodes, on stand-ins for its variables. Gives its outputs.

    `overrides` has kwargs by operator, which replace the nodes' own.
    """
    nodes = graph.nodes
    require_known(nodes)
    given = {**graph.parameters(), **inputs}
    values: dict[Value, Any] = {}
    for node in nodes:
        if node.call is not None:
            kwargs = {**node.call.kwargs, **(overrides or {}).get(node.op, {})}
            with blame(node):
                results = StandIn.record_call(
                    node.call.operator, [values[x] for x in node.inputs], kwargs, None
                )
        elif node.name in given:
            results = [as_stand_in(given[node.name])]
        else:
            raise InvalidInput(f"a subgraph lacks its input {listed([node.name])}")
        values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in graph.outputs]


def numbered_outputs(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output{index}" for index in range(count)]


@composite(
    "_CachedOp",
    active_outputs=lambda body: numbered_outputs(len(body.outputs)),
    random_when=lambda body, is_train: draws(body, is_train=is_train),
)
def cached_op(*inputs: Tensor, body: Graph, rng: Random) -> Tensor:
    """Apply a subgraph, whose variables take the inputs in order."""
    names = variable_names(body)
    if len(names) != len(inputs):
        raise InvalidInput(f"its subgraph takes {len(names)} input(s), got {len(inputs)}")
    return inline(body, dict(zip(names, inputs, strict=True)))
