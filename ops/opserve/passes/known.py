"""What holds of a graph's values for every input that it accepts, whatever `shapes` a pass was given."""

from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.expr.nodes import Var
from opserve.graph.containers import containers
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec, infer
from opserve.graph.nodes import DTYPE, ONNX_INPUT, Node, Value
from opserve.operators.shapes import Shape
from opserve.operators.solver import Solver
from opserve.program.folding import contents_of
from opserve.program.form import Symbol
from opserve.tracing.expansion import Expansion


def defaults(graph: Graph) -> dict[str, Array]:
    """The parameters that a file declares as inputs too, so that callers may give other values."""
    names = (node.name for node in graph.nodes if node.is_variable and ONNX_INPUT in node.attrs)
    return {name: graph.args[name] for name in names if name in graph.args}


class Known:
    """It is of the graph as it was. A value that is added later has nothing known."""

    def __init__(self, graph: Graph) -> None:
        nodes, parameters = graph.nodes, graph.parameters()
        self._containers = containers(nodes)
        with Solver(is_cautious=True):
            self._inferred = infer(nodes, enforced_specs(graph) | dict(parameters))

    def expansion(self, node: Node) -> Expansion | None:
        """The node's expansion, if it is a built-in composite on tensors whose dtypes are certain."""
        if not self._containers.keys().isdisjoint((*node.inputs, *node.outputs)):
            return None
        expansion = self._inferred.expansions.get(node)
        is_certain = node.call and node.call.trusted and all(map(self._has_dtype, node.outputs))
        return expansion if expansion and is_certain else None

    def symbols(self, node: Node) -> list[Symbol]:
        """Its outputs, as the expansions have them."""
        return [*map(self._inferred.symbol, node.outputs)]

    def shape(self, value: Value) -> Shape | None:
        return self._inferred.symbol(value).shape if value in self._inferred.specs else None

    def rank(self, value: Value) -> int | None:
        """Some operators give one rank, whatever their input's."""
        if (shape := self.shape(value)) is not None:
            return len(shape)
        while _keeps_rank(value.node):
            value = value.node.inputs[0]
        op, kwargs = value.node.op, value.node.kwargs
        if op == "Flatten" or (op == "FullyConnected" and kwargs["flatten"]):
            return 2
        is_spelled = op == "Reshape" and min(kwargs["shape"] or [-2]) >= -1
        return len(kwargs["shape"]) if is_spelled else None

    def contents(self, value: Value) -> Array | None:
        """Numbers, or expressions of sizes. Of a tensor that depends on the data, holes or None."""
        symbol = self._inferred.symbols.get(value)
        if symbol is None or symbol.dtype is None or not self._has_dtype(value):
            return None
        with Solver(is_cautious=True):
            return contents_of(symbol)

    def is_constant(self, value: Value) -> bool:
        """Whether it depends on no more than parameters and sizes."""
        return value in self._inferred.symbols and self._inferred.symbols[value].is_known

    def _has_dtype(self, value: Value) -> bool:
        return value in self._inferred.specs and self._inferred.specs[value].dtype is not None


def _keeps_rank(node: Node) -> bool:
    if node.op == "FullyConnected":
        return not node.kwargs["flatten"]
    return len(node.inputs) == 1 and node.call is not None and bool(node.call.own.formula_text(node.call.env))


def enforced_specs(graph: Graph) -> dict[str, Spec]:
    """What every call is held to. Nothing compares two axes that have one name, so each gets its own."""
    return {node.name: _enforced(node, place) for place, node in enumerate(graph.nodes) if node.is_variable}


def _enforced(variable: Node, place: int) -> Spec:
    if DTYPE not in variable.attrs:  # MXNet's attributes are hints
        return Spec(None, None)
    shape, dtype = declared_spec(variable)
    sizes = (x if isinstance(x, int) else Var(f"size{place}_{axis}") for axis, x in enumerate(shape or ()))
    return Spec(shape and tuple(sizes), dtype)
