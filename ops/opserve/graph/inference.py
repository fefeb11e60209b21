"""Shapes and dtypes through a whole graph, forwards and backwards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from opserve.arrays import MXNET_DTYPES, DType
from opserve.errors import InvalidInput, OpserveError, ShapeMismatch, excerpt
from opserve.graph.nodes import Node, Value
from opserve.operators.kwargs import Kwarg
from opserve.operators.shapes import Hole, Shape, merge, show
from opserve.operators.solver import Solver, has_holes
from opserve.operators.specs import Spec

_DECLARED_SHAPE = Kwarg.of("__shape__", tuple[int, ...], None)
_DECLARED_DTYPES = {str(number): dtype for number, dtype in enumerate(MXNET_DTYPES)}
_MAX_SWEEPS = 8


@dataclass
class Inference:
    specs: dict[Value, Spec]
    constraints: list[str]


def declared_spec(variable: Node) -> Spec:
    """What a variable's hidden attributes say of it. They are hints: what is supplied wins."""
    shape = None
    with suppress(InvalidInput):
        shape = _DECLARED_SHAPE.parse(variable.attrs.get("__shape__"))
    dims = tuple(dim if dim > 0 else None for dim in shape) if shape else None
    return Spec(dims, _DECLARED_DTYPES.get(variable.attrs.get("__dtype__", "")))


def infer(nodes: Sequence[Node], given: Mapping[str, Any]) -> Inference:
    """Specs for every value, from tensors or specs of some variables. `nodes` are in topological order."""
    with Solver() as solver:
        sweep = _Sweep(solver)
        for node in nodes:
            if node.is_variable:
                known = given.get(node.name)
                spec = declared_spec(node) if known is None else known
                with blame(node):
                    sweep.shapes[node.outputs[0]] = solver.take(spec.shape)
                sweep.dtypes[node.outputs[0]] = None if known is None else known.dtype
        sweep.run([node for node in nodes if not node.is_variable and node.missing_op is None])
    values = (value for node in nodes for value in node.outputs)
    specs = {value: Spec(solver.give(sweep.shapes[value]), sweep.dtypes[value]) for value in values}
    return Inference(specs, solver.constraints)


def annotate(nodes: Sequence[Node], given: Mapping[str, Any]) -> None:
    """Set `shape` and `dtype` on every value."""
    for value, spec in infer(nodes, given).specs.items():
        value.shape, value.dtype = spec


def infer_node(node: Node) -> None:
    """Annotate a new node's outputs from what its inputs are annotated with."""
    with Solver() as solver:
        sweep = _Sweep(solver)
        for value in node.inputs:
            sweep.shapes[value], sweep.dtypes[value] = solver.take(value.shape), value.dtype
        sweep.run([node] if node.missing_op is None else [])
    for value in node.outputs:
        value.shape, value.dtype = solver.give(sweep.shapes[value]), sweep.dtypes[value]


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Name the node in any error."""
    try:
        yield
    except OpserveError as error:
        raise error.at(node._place) from error.__cause__


class _Sweep:
    """Applies the nodes' shape rules, forwards and backwards in turn, until they tell nothing new."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self.shapes: dict[Value, Shape | None] = defaultdict(lambda: None)
        self.dtypes: dict[Value, DType | None] = defaultdict(lambda: None)
        self.learned = 0

    def run(self, nodes: Sequence[Node]) -> None:
        pending = nodes
        for number in range(_MAX_SWEEPS):
            progress = (self.learned, len(self.solver.filled))
            for node in pending if number % 2 == 0 else reversed(pending):
                if number == 0 or self.knows_anything_of(node):
                    self.visit(node, first=number == 0)
            # A node that met a hole is visited again, to check what the hole has been filled with.
            pending = [node for node in pending if any(map(self.is_open, (*node.inputs, *node.outputs)))]
            if not pending or (number > 1 and progress == (self.learned, len(self.solver.filled))):
                break

    def knows_anything_of(self, node: Node) -> bool:
        return any(self.shapes[value] is not None for value in (*node.inputs, *node.outputs))

    def is_open(self, value: Value) -> bool:
        shape = self.shapes[value]
        return shape is None or any(map(has_holes, shape))

    def visit(self, node: Node, first: bool) -> None:
        call = node._bind()
        inputs: list[Value | None] = [*node.inputs, *[None] * (len(call.inputs) - len(node.inputs))]
        shapes = [None if value is None else self.solver.take(self.shapes[value]) for value in inputs]
        try:
            if first:
                dtypes = [None if value is None else self.dtypes[value] for value in inputs]
                self.dtypes.update(zip(node.outputs, call.infer_dtypes(dtypes), strict=True))
            elif shapes[:1] == [None]:
                shapes[0] = self.input_from_output(node, shapes)
            completed, outputs = call.infer_shapes(shapes)
            for value, shape in zip([*inputs, *node.outputs], [*completed, *outputs], strict=True):
                if value is not None and shape is not None:
                    self.learn(value, shape)
        except OpserveError as error:
            raise _with_inputs(error, node, shapes).at(node._place) from error.__cause__

    def learn(self, value: Value, shape: Shape) -> None:
        known = self.shapes[value]
        merged = shape if known is None else merge(known, shape)
        if merged is None:
            assert known is not None
            sides = (show(self.solver.give(side) or ()) for side in (shape, known))
            raise ShapeMismatch("{} has shape {}, but {} is needed".format(excerpt(value.name), *sides))
        self.learned += known is None
        self.shapes[value] = merged

    def input_from_output(self, node: Node, shapes: list[Shape | None]) -> Shape | None:
        """Where a consumer has told the output's shape, and the operator keeps any shape, the input's."""
        output = self.shapes[node.outputs[0]]
        if output is None:
            return None
        probe = tuple(Hole() for _ in range(len(output) + 1))
        with suppress(OpserveError), Solver():
            if node._bind().infer_shapes([probe, *shapes[1:]])[1][0] == probe:
                return output
        return None


def _with_inputs(error: OpserveError, node: Node, shapes: Sequence[Shape | None]) -> OpserveError:
    if isinstance(error, InvalidInput) and node.inputs:
        sides = [
            f"{excerpt(value.name)}{'' if shape is None else ' ' + show(shape)}"
            for value, shape in zip(node.inputs[:8], shapes, strict=False)
        ]
        error.args = (f"{error} (its inputs are {', '.join(sides)})",)
    return error
