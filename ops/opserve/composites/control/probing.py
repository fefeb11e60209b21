"""What a subgraph would give, found out without recording it."""

from collections.abc import Mapping, Sequence

from opserve.base.errors import InvalidInput, OpserveError
from opserve.composites.subgraphs import inline
from opserve.expr.nodes import Undecidable
from opserve.graph.graph import Graph
from opserve.operators.shapes import Hole, Shape
from opserve.operators.solver import Solver
from opserve.program.folding import contents_of, is_plain
from opserve.program.form import Symbol
from opserve.tracing.stand_in import StandIn
from opserve.tracing.trace import Trace


def probe(graph: Graph, inputs: Mapping[str, Symbol], is_train: bool) -> list[Symbol] | None:
    """None if it doesn't fit these inputs. It may never run, so what it asks of named sizes isn't noted."""
    with Solver() as solver, Trace(is_train):
        try:
            results = inline(graph, {name: StandIn.of_input(symbol) for name, symbol in inputs.items()})
        except OpserveError as error:
            is_misfit = isinstance(error, InvalidInput) and not isinstance(error, Undecidable)
            return None if is_misfit else unknown(len(graph.outputs))
        symbols = [result.symbol for result in results]
    return [
        Symbol(solver.take(solver.give(x.shape), fillable=False), x.dtype, x.source, x.contents, x.is_known)
        for x in symbols
    ]


def unknown(count: int) -> list[Symbol]:
    return [Symbol(None, None) for _ in range(count)]


def either(first: Symbol, second: Symbol) -> Symbol:
    """What is sure of a value that is one of these."""
    shape: Shape | None = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else Hole(False) for a, b in zip(first.shape, second.shape, strict=True))
    is_typed = first.dtype is not None and second.dtype is not None and first.dtype == second.dtype
    return Symbol(shape, first.dtype if is_typed else None)


def are_alike(first: Sequence[Symbol], second: Sequence[Symbol]) -> bool:
    """Whether just as much is known of both."""
    told = [[(Solver().give(x.shape), str(x.dtype)) for x in side] for side in (first, second)]
    return told[0] == told[1]


def truth(symbol: Symbol) -> bool | None:
    """A condition's value, if it is known."""
    contents = contents_of(symbol) if symbol.is_known else None
    return (
        bool(contents.item()) if contents is not None and is_plain(contents) and contents.size == 1 else None
    )
