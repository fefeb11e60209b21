"""Running a graph."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from opserve.base.arrays import Array, DType
from opserve.base.keeping import content_digest
from opserve.base.specs import byte_count
from opserve.base.system import collector_paused
from opserve.execution.interpreter import Interpreter
from opserve.execution.runner import Backend, Request, Runner
from opserve.execution.stages import Stage
from opserve.graph.containers import require_tensors
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec
from opserve.graph.interface import input_dtypes
from opserve.graph.nodes import DIMS, with_inner
from opserve.graph.stages import GraphStage

_MANY_NODES, _MANY_BYTES = 200, 1 << 20
_MOST_VARIANTS = 4

T = TypeVar("T")


class GraphRunner(Runner):
    def __init__(
        self, graph: Graph, backend: Backend, is_inner: bool = False, digest: Callable[[], str] | None = None
    ) -> None:
        """An inner graph is an operator's, and may give it sequences and optionals."""
        with collector_paused():
            self.graph, self._is_inner, self._digest = graph.copy(), is_inner, digest
        super().__init__(backend, self.graph.parameters())
        self._variants: dict[Hashable, tuple[GraphRunner, Any]] = {}
        self._nodes = [*with_inner(self.graph.nodes)]
        operators = (node.call.own for node in self._nodes if node.op == "Custom" and node.call)
        self._watched = [*dict.fromkeys(x for x in operators if x.generation)]

    @property
    def is_slow_to_plan(self) -> bool:
        return len(self._nodes) >= _MANY_NODES or byte_count([*self.parameters.values()]) >= _MANY_BYTES

    @cached_property
    def _identity(self) -> str | None:  # type: ignore[override]
        if not self.is_slow_to_plan or any(node.op == "Custom" or node.missing_op for node in self._nodes):
            return None  # a plugin may be another in the next process
        return self._digest() if self._digest else content_digest(self.graph)

    @cached_property
    def variables(self) -> dict[str, DType | None]:  # type: ignore[override]
        return input_dtypes(self.graph)

    @cached_property
    def varying_axes(self) -> Collection[tuple[str, int]]:  # type: ignore[override]
        variables = (x for x in self._nodes if x.is_variable and DIMS in x.attrs)
        shapes = {x.name: declared_spec(x).shape or () for x in variables}
        return {
            (name, at) for name, dims in shapes.items() for at, x in enumerate(dims) if type(x) is not int
        }

    def variant(self, key: Hashable, edit: Callable[[Graph], T]) -> tuple["GraphRunner", T]:
        """One for an edited copy of its graph, on the same weights, with what the edit has returned."""
        if key not in self._variants:
            result, identity = edit(graph := self.graph.copy()), self._identity
            runner = GraphRunner(graph, self._backend, digest=lambda: f"{identity} {key}")
            self._variants = dict([*self._variants.items()][-_MOST_VARIANTS:]) | {key: (runner, result)}
        return self._variants[key]

    def first_stage(self, inputs: Mapping[str, Any], request: Request) -> Stage:
        stage = GraphStage(self.graph, inputs, request, self._is_inner)
        if not self._is_inner:
            require_tensors(stage.heads)
        return stage


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None, seed: int = 0
) -> list[Array]:
    """A graph's outputs in inference, from the interpreter."""
    return GraphRunner(graph, Interpreter()).execute(inputs, outputs, seed=seed).outputs
