"""Cutting a graph short, as for a feature extractor."""

from opserve.base.errors import InvalidInput
from opserve.graph.graph import Graph
from opserve.passes.custom import builtin_pass


@builtin_pass
def extract(graph: Graph, *, outputs: tuple[str, ...]) -> None:
    """Keep only what the named outputs need. They may be outputs of any nodes.

    Args:
        outputs: Names of outputs, or of nodes, with commas between them.
    """
    if not outputs:
        raise InvalidInput("outputs must name at least one output")
    nodes = graph.nodes
    meant = {node.name: [value.name for value in node.outputs] for node in nodes}
    meant |= {value.name: [value.name] for node in nodes for value in node.outputs}
    graph.outputs = graph.find([output for name in outputs for output in meant.get(name, [name])])


extract.keeps_outputs = False
