"""Shapes and dtypes through a whole graph, forwards and backwards."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from opserve.base.arrays import FLOAT32, MXNET_DTYPES, TENSOR_DTYPES, Array, DType
from opserve.base.errors import (
    InvalidGraph,
    InvalidInput,
    MissingOp,
    OpserveError,
    ShapeMismatch,
    TooLarge,
    excerpt,
)
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.graph.nodes import DIMS, DTYPE, Node, Value
from opserve.operators.call import Call
from opserve.operators.kwargs import Kwarg
from opserve.operators.shapes import Hole, Shape, merge, show
from opserve.operators.solver import Solver, has_holes
from opserve.program.form import Symbol, blame
from opserve.tracing.expansion import Expanding, Expansion

_DECLARED_SHAPE = Kwarg.of("__shape__", tuple[int, ...], None)
_DECLARED_DTYPES = {str(number): dtype for number, dtype in enumerate(MXNET_DTYPES)}
_DECLARED_DIMS = Kwarg.of(DIMS, tuple[int | str | None, ...], None)
_MAX_SWEEPS = 8
_OPERATIONS_PER_NODE = 10  # times the limit on nodes, for all composites together


@dataclass
class Inference:
    specs: dict[Value, Spec]
    constraints: list[str]
    expansions: dict[Node, Expansion]  # of the composites that could be traced
    symbols: dict[Value, Symbol]  # of the values that those read or made
    symbol: Callable[[Value], Symbol]  # of any value, with its unknown sizes as holes


def declared_spec(variable: Node) -> Spec:
    """What a variable's hidden attributes say of it. MXNet's are hints: what is supplied wins."""
    attrs, shape = variable.attrs, None
    with suppress(InvalidInput):
        shape = _DECLARED_SHAPE.parse(attrs.get("__shape__"))
    dims: Any = tuple(dim if dim > 0 else None for dim in shape) if shape else None
    with suppress(OpserveError):
        if DIMS in attrs:
            dims = Solver().give(Solver().take(_DECLARED_DIMS.parse(attrs[DIMS])))
    return Spec(
        dims, TENSOR_DTYPES.get(attrs.get(DTYPE, ""), _DECLARED_DTYPES.get(attrs.get("__dtype__", "")))
    )


def infer(
    nodes: Sequence[Node],
    given: Mapping[str, Any],
    *,
    fixed: Mapping[str, Array] | None = None,
    earlier: Mapping[Value, Symbol] | None = None,
    is_train: bool = False,
    traces: Literal["always", "on numbers", "never"] = "always",
) -> Inference:
    """Specs for every value, from tensors or specs of some variables. `nodes` are in topological order.

    Composites may rely on the contents of `fixed` variables; by default, of those given as arrays.
    `earlier` has the values that the nodes read from others. `traces` says when to expand a composite.
    """
    if fixed is None:
        fixed = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    with Solver() as solver:
        sweep = _Sweep(solver, fixed, is_train, traces)
        for value, symbol in (earlier or {}).items():
            sweep.shapes[value], sweep.dtypes[value], sweep.symbols[value] = (
                symbol.shape,
                symbol.dtype,
                symbol,
            )
        for node in nodes:
            if node.is_variable:
                known, value = given.get(node.name), node.outputs[0]
                with blame(node):
                    sweep.shapes[value] = solver.take((declared_spec(node) if known is None else known).shape)
                sweep.dtypes[value] = None if known is None else known.dtype
                if sweep.dtypes[value] is None and DTYPE in node.attrs:
                    sweep.dtypes[value] = declared_spec(node).dtype
        sweep.run([node for node in nodes if not node.is_variable and node.missing_op is None])
    values = (value for node in nodes for value in node.outputs)
    specs = {value: Spec(solver.give(sweep.shapes[value]), sweep.dtypes[value]) for value in values}
    return Inference(specs, solver.constraints, sweep.expansions, sweep.symbols, sweep.symbol)


def annotate(nodes: Sequence[Node], given: Mapping[str, Any], **options: Any) -> None:
    """Set `shape` and `dtype` on every value."""
    for value, spec in infer(nodes, given, **options).specs.items():
        value.shape, value.dtype = spec


def infer_node(node: Node, fixed: Mapping[str, Array]) -> None:
    """Annotate a new node's outputs from what its inputs are annotated with."""
    with Solver() as solver:
        sweep = _Sweep(solver, fixed)
        for value in node.inputs:
            sweep.shapes[value], sweep.dtypes[value] = solver.take(value.shape), value.dtype
        sweep.run([node] if node.missing_op is None else [])
    for value in node.outputs:
        value.shape, value.dtype = solver.give(sweep.shapes[value]), sweep.dtypes[value]


class _Sweep:
    """Applies the nodes' shape rules, forwards and backwards in turn, until they tell nothing new."""

    def __init__(
        self, solver: Solver, fixed: Mapping[str, Array], is_train: bool = False, traces: str = "always"
    ) -> None:
        self.solver, self.fixed, self.is_train, self.traces = solver, fixed, is_train, traces
        self.symbols: dict[Value, Symbol] = {}
        self.expansions: dict[Node, Expansion] = {}
        self.shapes: dict[Value, Shape | None] = defaultdict(lambda: None)
        self.dtypes: dict[Value, DType | None] = defaultdict(lambda: None)
        self.learned = self.operations = 0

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
        call = node.bind()
        inputs: list[Value | None] = [*node.inputs, *[None] * (len(call.inputs) - len(node.inputs))]
        shapes = [None if value is None else self.solver.take(self.shapes[value]) for value in inputs]
        try:
            if not first and shapes[:1] == [None]:
                shapes[0] = self.input_from_output(node, shapes)
            dtypes = [None if value is None else self.dtypes[value] for value in inputs]
            if isinstance(call.own, Expanding) or not (
                first or any(self.dtypes[x] is None for x in node.outputs)
            ):
                completed, outputs = call.infer_shapes(shapes)
            else:
                completed, outputs, dtypes = call.infer_all(shapes, dtypes)
                self.dtypes.update(zip(node.outputs, dtypes, strict=True))
            for value, shape in zip([*inputs, *node.outputs], [*completed, *outputs], strict=True):
                if value is not None and shape is not None:
                    self.learn(value, shape)
            if isinstance(call.own, Expanding):
                self.expand(node, node.bind(self.is_train), inputs)
        except OpserveError as error:
            raise _with_inputs(error, node, shapes).at(node.place) from error.__cause__

    def expand(self, node: Node, call: Call, inputs: Sequence[Value | None]) -> None:
        assert isinstance(call.own, Expanding)
        if self.traces == "never" or not all(map(self.can_be_traced, node.inputs)):
            return
        symbols = [value and self.symbol(value) for value in inputs]
        if node in self.expansions and self.expansions[node].inputs == symbols:
            return
        is_guess = any(self.dtypes[value] is None for value in node.inputs)
        try:
            self.expansions[node] = expansion = call.guard(call.own.expand, call.env, symbols)
        except OpserveError as error:
            may_be_ours = is_guess or isinstance(error, MissingOp | TooLarge | InvalidGraph)
            if self.traces == "always" and may_be_ours and not isinstance(error, ShapeMismatch):
                return  # its shapes stay unknown, and a run will tell what is wrong
            raise
        self.operations += len(expansion.steps)
        if self.operations > _OPERATIONS_PER_NODE * limits.nodes:
            raise TooLarge(
                f"the graph expands to more than {_OPERATIONS_PER_NODE * limits.nodes:,} operations"
            )
        for value, symbol in zip(node.outputs, expansion.outputs or (), strict=False):
            self.symbols[value], self.dtypes[value] = symbol, None if is_guess else symbol.dtype
            if symbol.shape is not None:
                self.learn(value, symbol.shape)

    def can_be_traced(self, value: Value) -> bool:
        shape = self.solver.take(self.shapes[value])
        if self.traces == "on numbers" and shape is not None:  # or on names that have numbers
            return not any(map(has_holes, shape)) and self.dtypes[value] is not None
        return shape is not None

    def symbol(self, value: Value) -> Symbol:
        """The value as a trace sees it. Shapes are worth a guess at a dtype that isn't known."""
        shape, dtype, known = (
            self.solver.take(self.shapes[value]),
            self.dtypes[value],
            self.symbols.get(value),
        )
        if known is not None and known.shape == shape:
            return known
        if dtype is None:
            likely = known or declared_spec(value.node)
            dtype = FLOAT32 if likely.dtype is None else likely.dtype
        contents = self.fixed.get(value.name) if value.node.is_variable else None
        self.symbols[value] = symbol = Symbol(shape, dtype, None, contents, contents is not None)
        return symbol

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
            if node.bind().infer_shapes([probe, *shapes[1:]])[1][0] == probe:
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
