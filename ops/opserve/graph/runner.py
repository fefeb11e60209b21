"""Running a graph."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

from opserve.base.arrays import Array, DType
from opserve.execution.interpreter import Interpreter
from opserve.execution.runner import Backend, Request, Runner
from opserve.execution.stages import Stage
from opserve.graph.containers import require_tensors
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec
from opserve.graph.interface import input_dtypes
from opserve.graph.nodes import DIMS, with_inner
from opserve.graph.stages import GraphStage


class GraphRunner(Runner):
    def __init__(self, graph: Graph, backend: Backend, is_inner: bool = False) -> None:
        """An inner graph is an operator's, and may give it sequences and optionals."""
        self.graph, self._is_inner = graph.copy(), is_inner
        super().__init__(backend, self.graph.parameters())
        operators = (node.call.own for node in with_inner(self.graph.nodes) if node.call)
        self._watched = [*dict.fromkeys(x for x in operators if x.generation)]

    @cached_property
    def variables(self) -> dict[str, DType | None]:  # type: ignore[override]
        return input_dtypes(self.graph)

    @cached_property
    def _varying_axes(self) -> Collection[tuple[str, int]]:  # type: ignore[override]
        variables = (x for x in self.graph.nodes if x.is_variable and DIMS in x.attrs)
        shapes = {x.name: declared_spec(x).shape or () for x in variables}
        return {
            (name, at) for name, dims in shapes.items() for at, x in enumerate(dims) if type(x) is not int
        }

    def _first_stage(self, inputs: Mapping[str, Any], request: Request) -> Stage:
        stage = GraphStage(self.graph, inputs, request, self._is_inner)
        if not self._is_inner:
            require_tensors(stage.heads)
        return stage


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None, seed: int = 0
) -> list[Array]:
    """A graph's outputs in inference, from the interpreter."""
    return GraphRunner(graph, Interpreter()).execute(inputs, outputs, seed=seed).outputs
