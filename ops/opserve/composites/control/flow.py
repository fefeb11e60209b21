"""Recording a branch or a loop. What is decided already is inlined, and the rest becomes one operator."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from opserve.base.errors import InvalidGraph
from opserve.composites.control.probing import are_alike, either, probe, truth, unknown
from opserve.composites.subgraphs import inline
from opserve.expr.nodes import Undecidable
from opserve.expr.sizes import usual
from opserve.graph.graph import Graph
from opserve.operators.function import as_list
from opserve.operators.purposes import purpose
from opserve.operators.shapes import Dim, Hole, maximum, require_rank, same
from opserve.operators.solver import has_holes
from opserve.program.folding import contents_of
from opserve.program.form import Step, Symbol
from opserve.program.nested import COUNT, can_nest
from opserve.program.nested import Loop as NativeLoop
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import StandIn, apply, as_stand_in
from opserve.tracing.symbolic import numpy as np
from opserve.tracing.trace import current_trace
from opserve.transforms.bodies import recorded, row, traced_body

ENDLESS = 2**63 - 1
_MOST_UNROLLED_STEPS = 32
_MOST_UNROLLED_CALLS = 4096
_MOST_PROBES = 4
_SMALL = 4096  # elements

_latest_copies: WeakKeyDictionary[Graph, Graph] = WeakKeyDictionary()


def branch(condition: Tensor, if_true: Graph, if_false: Graph, inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The outputs of one of two graphs. `inputs` has the variables of both."""
    if len(if_true.outputs) != len(if_false.outputs):
        raise InvalidGraph(f"its branches have {len(if_true.outputs)} and {len(if_false.outputs)} outputs")
    choice = truth(as_stand_in(condition).symbol)
    graphs = [if_true, if_false] if choice is None else [if_true if choice else if_false]
    if choice is not None and (results := _if_decided(lambda: inline(graphs[0], inputs))) is not None:
        return results
    symbols = _symbols(inputs)
    fitting = [found for graph in graphs if (found := probe(graph, symbols, current_trace().is_train))]
    likes = [*map(either, fitting[0], fitting[-1])] if fitting else unknown(len(if_true.outputs))
    bodies = {"if_true": _with_weights(if_true, symbols), "if_false": _with_weights(if_false, symbols)}
    return _like(likes, apply("np::branch", condition, *inputs.values(), captured=tuple(inputs), **bodies))


@dataclass
class Loop:
    """A body, and tensors for its variables. Its outputs are the next `carried`, and then what is stacked."""

    body: Graph
    carried: Mapping[str, Tensor]
    sliced: Mapping[str, Tensor] = field(default_factory=dict)  # each step gets a row; they set the count
    captured: Mapping[str, Tensor] = field(default_factory=dict)
    count: Tensor = ENDLESS  # the most steps, if nothing is sliced
    counter: str = ""  # the variable for the step's number, an int64
    is_conditional: bool = False  # whether it ends once the first carried is false
    # Carried vectors that the body only appends to. Steps then need no new plan as those grow.
    appended: tuple[str, ...] = ()
    may_unroll: bool = True

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The last carried values, and the stacks, whose first axis is the steps."""
        if len(self.body.outputs) < len(self.carried):
            raise InvalidGraph(f"it carries {len(self.carried)} values, and its body gives fewer")
        for rows in self.sliced.values():
            require_rank(rows.shape, "what it scans", at_least=1)
            self.count = same(next(iter(self.sliced.values())).shape[0], rows.shape[0], "the scanned lengths")
        results = (self.may_unroll and _if_decided(self._unrolled)) or self._native() or self._rolled()
        return results[: len(self.carried)], results[len(self.carried) :]

    @property
    def _most_steps(self) -> Dim:
        contents = contents_of(as_stand_in(self.count).symbol)
        count = contents.item() if contents is not None and contents.size == 1 else Hole(fillable=False)
        return count if has_holes(count) else maximum(count, 0)

    def _unrolled(self) -> list[Tensor] | None:
        most, steps = self._most_steps, current_trace().steps
        if not isinstance(most, int) or (_MOST_UNROLLED_STEPS < most < ENDLESS // 2):
            return None
        carried, rows, limit = [*self.carried.values()], [], len(steps) + _MOST_UNROLLED_CALLS
        for step in range(most):
            goes_on = truth(as_stand_in(carried[0]).symbol) if self.is_conditional else True
            if goes_on is False:
                break
            if goes_on is None or step == _MOST_UNROLLED_STEPS or len(steps) > limit:
                return None
            inputs = {**self.captured, **dict(zip(self.carried, carried, strict=True))}
            inputs |= {name: x[step, ...] for name, x in self.sliced.items()}
            results = inline(self.body, inputs | {self.counter: np.array(step, "int64")})
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *map(np.stack, zip(*rows, strict=True))] if rows else None

    def _native(self) -> list[Tensor] | None:
        """If its steps are small, and keep their sizes. Large ones need a plan and its kernels."""
        trace, given = current_trace(), _symbols({**self.carried, **self.sliced, **self.captured})
        literals = {name: StandIn(x) for name, x in given.items() if x.digest and name in self.captured}
        inputs, carried = {name: x for name, x in given.items() if name not in literals}, len(self.carried)
        if (
            purpose.get() not in ("run", "derive")
            or trace.user
            or not all(x.is_given for x in given.values())
        ):
            return None
        likes = self._expected()
        if [x.spec for x in likes[:carried]] != [given[name].spec for name in self.carried] or (
            self.is_conditional and likes[0].spec != ((), bool)
        ):
            return None

        def turn(number: Symbol, *own: Symbol) -> list[Tensor]:
            named = dict(zip(inputs, map(StandIn, own), strict=True)) | {self.counter: StandIn(number)}
            named |= {name: row(named[name].symbol, StandIn(number)) for name in self.sliced}
            results = inline(self.body, named | literals)
            if current_trace().wanted or not all(map(_suits_a_native_loop, current_trace().steps)):
                raise Undecidable("its body needs a plan")
            return [*results[:carried], *(x[None] for x in results[carried:])]

        try:
            body = traced_body([COUNT, *inputs.values()], turn, trace.is_train)
        except Undecidable:
            return None
        may_end = self.is_conditional and any(not x.is_given for x in likes[carried:] or [Symbol(None, None)])
        if not all(x.is_given for x in body.outputs) or (not may_end and self._most_steps == ENDLESS):
            return None
        loop = NativeLoop(body, carried, may_end, self._most_steps, likes[:carried])
        count = as_stand_in(self.count).astype("int64").reshape(())
        return [*map(StandIn, recorded(loop, [count.symbol, *inputs.values()])[:-1])]

    def _rolled(self) -> list[Tensor]:
        groups = {"carried": self.carried, "sliced": self.sliced, "captured": self.captured}
        results = apply(
            "np::loop",
            self.count,
            *(x for group in groups.values() for x in group.values()),
            body=_with_weights(self.body, _symbols(self.captured)),
            appended=self.appended,
            counter=self.counter,
            is_conditional=self.is_conditional,
            **{key: tuple(group) for key, group in groups.items()},
        )
        return _like(self._expected(), results)

    def _expected(self) -> list[Symbol]:
        """Probe the body, forgetting what changes from step to step, until the rest holds for all steps."""
        inputs = _symbols(self.captured) | {self.counter: Symbol((), np.dtype("int64"))}
        inputs |= {name: Symbol(x.shape[1:], x.dtype) for name, x in self.sliced.items()}
        firsts = [*_symbols(self.carried).values()]
        carried = [Symbol(x.shape, x.dtype) for x in firsts]
        for _ in range(_MOST_PROBES):
            named = inputs | dict(zip(self.carried, carried, strict=True))
            if self.is_conditional and firsts[0].shape == () == carried[0].shape:  # a step sees only true
                named[next(iter(self.carried))] = as_stand_in(np.ones((), firsts[0].dtype)).symbol
            if (results := probe(self.body, named, current_trace().is_train)) is None:
                break
            earlier, carried = carried, [*map(either, carried, results)]
            if are_alike(earlier, carried):
                may_end = self.is_conditional and not (truth(firsts[0]) and truth(results[0]))
                most = self._most_steps
                steps = Hole(fillable=False) if may_end or most == ENDLESS else most
                rows = results[len(carried) :]
                return [
                    *carried,
                    *(Symbol(x.shape if x.shape is None else (steps, *x.shape), x.dtype) for x in rows),
                ]
        return unknown(len(self.body.outputs))


def _suits_a_native_loop(step: Step) -> bool:
    """Gradients pass through quantized codes only in graphs."""
    kwargs = step.call.kwargs.values()
    if not can_nest([step]) or step.call.is_loss_head or any(isinstance(x, Graph) for x in kwargs):
        return False
    computed = step.outputs if step.call.traits.moves else [*step.reads, *step.outputs]
    return all(x.is_given and x.spec.dtype.char not in "bB" for x in (*step.reads, *step.outputs)) and (
        isinstance(step.call, NativeLoop) or all(math.prod(usual(x.shape)) <= _SMALL for x in computed)
    )


def scan(
    step: Callable[..., Sequence[Tensor]],
    carried: Sequence[Tensor],
    sliced: Sequence[Tensor],
    captured: Sequence[Tensor] = (),
) -> tuple[list[Tensor], list[Tensor]]:
    """A `Loop` whose body is `step(*carried, *rows, *captured)`. That must use no other traced value."""
    body, groups, values = Graph(), [], []
    for prefix, tensors in {"carried": carried, "row": sliced, "captured": captured}.items():
        groups.append({f"{prefix}{place}": as_stand_in(x) for place, x in enumerate(tensors)})
        for name, x in groups[-1].items():
            values.append(body.input(name, x.shape[1:] if prefix == "row" else x.shape, x.dtype))
    body.outputs = as_list(body.trace(step, *values))
    return Loop(body, groups[0], groups[1], groups[2]).run()


def _symbols(tensors: Mapping[str, Tensor]) -> dict[str, Symbol]:
    return {name: as_stand_in(x).symbol for name, x in tensors.items()}


def _if_decided(record: Callable[[], list[Tensor] | None]) -> list[Tensor] | None:
    """None if what it records depends on values. A subgraph's own plans learn those far more cheaply."""
    wanted = current_trace().wanted
    count = len(wanted)
    try:
        results = record()
    except Undecidable:
        results = None
    is_decided = len(wanted) == count
    del wanted[count:]
    return results if is_decided else None


def _with_weights(graph: Graph, inputs: Mapping[str, Symbol]) -> Graph:
    """A copy that has the outer graph's parameters as its own, so that its plans treat them as constants."""
    weights = graph.args | {
        name: x.contents for name, x in inputs.items() if x.is_known and x.source is None and x.digest is None
    }
    copy = _latest_copies.get(graph, graph)
    if copy.args.keys() != weights.keys() or any(copy.args[name] is not x for name, x in weights.items()):
        copy = _latest_copies[graph] = graph.copy()
        copy.args = weights
    return copy


def _like(likes: Sequence[Symbol], results: Tensor) -> list[Tensor]:
    """Tell the results of a new call what was found out of them."""
    for like, result in zip(likes, results := as_list(results), strict=True):
        result.symbol.shape, result.symbol.dtype = like.shape, like.dtype
    return list(results)
