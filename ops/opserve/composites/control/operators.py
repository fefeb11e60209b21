"""`np::branch` and `np::loop`, which run a subgraph's own plans where it can't be inlined."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.base.limits import limits
from opserve.base.specs import byte_count
from opserve.composites.base import Holder, backward_chain, engine_of, run_transformed
from opserve.composites.control.probing import probe, unknown
from opserve.composites.subgraphs import draws, numbered_outputs
from opserve.graph.graph import Graph
from opserve.graph.runner import GraphRunner
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.call import Call
from opserve.operators.kwargs import Kwarg
from opserve.operators.registry import registry
from opserve.operators.resources import MAX_SEED, Random, inner_seed
from opserve.program.form import Symbol
from opserve.tracing.stand_in import StandIn
from opserve.tracing.trace import current_trace
from opserve.transforms.chain import Chain, Jvp, Pick, varied_by
from opserve.transforms.opaque import zeros

NAMES = tuple[str, ...]

_BYTES_PER_ARRAY = 128  # so that a loop that stacks empty tensors reaches the limit too


class _Subgraph:
    """A graph on the caller's device, and a chain of transforms for it.

    Inputs that it has as parameters too are passed only for derivatives.
    """

    def __init__(self, env: EnvArguments, graph: Graph, chain: Chain = ()) -> None:
        self._runner = engine_of(env).for_graph(graph, partial(GraphRunner, is_inner=True))
        self._is_train, self._seed, self._chain = env.is_train, inner_seed(env), chain
        self._inputs = self._runner.variables.keys() - graph.args.keys()

    def run(self, inputs: Mapping[str, Array], step: int = 0, more: Chain = ()) -> list[Array]:
        """The inputs that the chains add have a null character in their names."""
        seed, chain = None if self._seed is None else (self._seed + step) % MAX_SEED, self._chain + more
        if not chain:
            read = {name: inputs[name] for name in self._inputs if name in inputs}
            return self._runner.execute(read, None, self._is_train, seed).outputs
        added, wanted = (
            {name: x for name, x in inputs.items() if "\0" in name},
            self._inputs.union(varied_by(chain)),
        )
        read = {name: x for name, x in inputs.items() if name in wanted and name not in added}
        return run_transformed(self._runner, read, chain, added, self._is_train, seed)


def _graphs(env: EnvArguments) -> list[Graph]:
    return [value for value in env.kwargs.values() if isinstance(value, Graph)]


def _is_true(condition: Array) -> bool:
    if condition.size != 1:
        raise ShapeMismatch(f"a condition must have one element, got shape {condition.shape}")
    return bool(condition.item())


class _Control(Holder):
    """Its first input steers it. The others are for the subgraphs' variables that its kwargs name."""

    trusted = True
    copies = 1  # of each of a subgraph's outputs

    def names(self, env: EnvArguments) -> list[str]:
        return [name for group in ("carried", "sliced", "captured") for name in env.kwargs.get(group, ())]

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        names = self.names(env)
        if len(set(names)) < len(names):
            raise InvalidInput("each variable may be named once")
        return ["control", *(f"arg{place}" for place in range(len(names)))]

    def list_indices(self, env: EnvArguments) -> Sequence[str]:
        return ["control"]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        count, *others = {len(graph.outputs) * self.copies for graph in _graphs(env)}
        if others or count < len(env.kwargs.get("carried", ())):
            raise InvalidInput("a subgraph has too few outputs")
        return numbered_outputs(count)

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        return [Random] if draws(*_graphs(env), is_train=env.is_train) else []

    def infer_together(self, env: EnvArguments, shapes: Shapes, dtypes: DTypes) -> tuple[Shapes, DTypes]:
        """Whoever records it knows more, such as the contents of its inputs."""
        nothing = [None] * len(self.list_outputs(env))
        return nothing, nothing

    def on_floats(self, call: Call, inputs: Mapping[int, DType], outputs: Collection[int]) -> Call:
        """The call with float64 in place of the quantized integers at these places, for their gradients."""
        dtypes = {self.names(call.env)[at - 1]: dtype for at, dtype in inputs.items()}

        def converted(graph: Graph) -> Graph:
            graph = graph.copy()
            for node in [x for x in graph.nodes if x.is_variable and x.name in dtypes]:
                codes = graph.add("np::rint", node.outputs[0], straight_through=True)
                graph.replace(node.outputs[0], graph.add("np::cast", codes, dtype=dtypes[node.name]))
            graph.outputs = [
                graph.add("np::cast", x, dtype="float64") if at in outputs else x
                for at, x in enumerate(graph.outputs)
            ]
            return graph

        kwargs = {key: converted(x) if isinstance(x, Graph) else x for key, x in call.kwargs.items()}
        return Call(self, kwargs, is_train=call.is_train)


class BranchOperator(_Control):
    """Run `if_true` or `if_false`, as the first input says."""

    name = "np::branch"

    def list_kwargs(self) -> Sequence[Kwarg]:
        graphs = [Kwarg.of(name, Graph) for name in ("if_true", "if_false")]
        return [*graphs, Kwarg.of("captured", NAMES, ())]

    def inner_names(self, env: EnvArguments) -> Sequence[str]:
        return ["", *self.names(env)]

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        return self.run_inner(env, inputs, (), {})

    def run_inner(
        self, env: EnvArguments, inputs: Sequence[Array], chain: Chain, added: Mapping[str, Array]
    ) -> Sequence[Array]:
        graph = env.kwargs["if_true" if _is_true(inputs[0]) else "if_false"]
        return _Subgraph(env, graph, chain).run(
            {**dict(zip(self.names(env), inputs[1:], strict=True)), **added}
        )


class LoopOperator(_Control):
    """Run `body` at most as often as the first input says.

    Its first outputs are the next step's `carried`, and the others are stacked. Each step gets a row of each
    of `sliced`, and its number as `counter`. With `is_conditional`, it ends once the first carried is false.
    Those of `carried` that are `appended` are vectors that each step gets empty, and whose pieces are joined.
    """

    name = "np::loop"

    def __init__(self, chain: Chain = ()) -> None:
        """A loop that carries tangents has them added to its body by a chain, each beside its value."""
        self._chain, self.copies = chain, 2 ** (len(chain) // 2)

    def list_kwargs(self) -> Sequence[Kwarg]:
        return [
            Kwarg.of("body", Graph),
            *(Kwarg.of(group, NAMES, ()) for group in ("carried", "sliced", "captured", "appended")),
            Kwarg.of("counter", str, ""),
            Kwarg.of("is_conditional", bool, False),
        ]

    def _steps(
        self, env: EnvArguments, body: _Subgraph, inputs: Sequence[Array]
    ) -> Iterator[tuple[dict[str, Array], list[Array]]]:
        """Each step's inputs and outputs."""
        kwargs, whole = env.kwargs, dict(zip(self.names(env), inputs[1:], strict=True))
        named = whole
        for step in range(int(inputs[0].item())):
            if kwargs["is_conditional"] and not _is_true(named[kwargs["carried"][0]]):
                return
            named = named | {name: whole[name][step, ...] for name in kwargs["sliced"]}
            named |= {name: whole[name][:0] for name in kwargs["appended"]}
            named[kwargs["counter"]] = np.array(step, "int64")
            results = body.run(named, step)
            yield named, results
            named = named | dict(zip(kwargs["carried"], results, strict=False))

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        count, held = len(env.kwargs["carried"]), 0
        finals, rows = list(inputs[1 : 1 + count]), []
        pieces = {
            place: [finals[place]] for place in map(env.kwargs["carried"].index, env.kwargs["appended"])
        }
        for _, results in self._steps(env, _Subgraph(env, env.kwargs["body"], self._chain), inputs):
            finals = results[:count]
            if row := results[count:]:
                rows.append(row)
                held += 2 * byte_count(row) + _BYTES_PER_ARRAY * len(row)  # stacking copies them
            for place, earlier in pieces.items():
                earlier.append(finals[place])
                held += 2 * finals[place].nbytes + _BYTES_PER_ARRAY
            limits.check_memory(held + byte_count(finals), "for its steps' results")
        for place, all_pieces in pieces.items():
            finals[place] = np.concatenate(all_pieces, dtype=finals[place].dtype, casting="unsafe")
        if not rows:
            return [*(final.copy() for final in finals), *self._empty_stacks(env, inputs)]
        return [*finals, *map(_stacked, zip(*rows, strict=True))]

    def _empty_stacks(self, env: EnvArguments, inputs: Sequence[Array]) -> list[Array]:
        """No step has run to show their shapes. A size that only a step could tell is 0."""
        kwargs, body = env.kwargs, env.kwargs["body"]
        if len(body.outputs) * self.copies == len(kwargs["carried"]):
            return []
        symbols = {kwargs["counter"]: Symbol((), np.dtype("int64"))}
        for name, x in zip(self.names(env), inputs[1:], strict=True):
            is_sliced = name in kwargs["sliced"]
            symbols[name] = (
                Symbol(x.shape[1:], x.dtype) if is_sliced else Symbol(x.shape, x.dtype, None, x, True)
            )
        rows = probe(body, symbols, env.is_train) or unknown(len(body.outputs))
        rows = [row for row in rows for _ in range(self.copies)]
        stacks = []
        for row, promised in itertools.islice(
            zip(rows, env.output_shapes, strict=True), len(kwargs["carried"]), None
        ):
            if row.dtype is None:
                raise InvalidInput("it takes no step, and nothing else tells the dtypes of its outputs")
            sizes = (promised and promised[1:]) or row.shape or ()
            stacks.append(np.empty((0, *(x if isinstance(x, int) else 0 for x in sizes)), row.dtype))
        return stacks

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        carried, body = env.kwargs["carried"], _Subgraph(env, env.kwargs["body"], self._chain)
        whole, tape, held = dict(zip(self.names(env), inputs[1:], strict=True)), [], 0
        for named, results in self._steps(env, body, inputs):
            tape.append((named, {name: len(results[carried.index(name)]) for name in env.kwargs["appended"]}))
            held += byte_count([named[name] for name in carried]) + _BYTES_PER_ARRAY * len(named)
            limits.check_memory(held, "for its steps' gradients")
        wanted = (
            name for name, role in zip(whole, self.list_arguments(env)[1:], strict=True) if role in env.wrt
        )
        totals = {name: np.zeros_like(whole[name]) for name in wanted if name not in carried}
        grads: dict[str, Any] = dict(zip(carried, out_grads, strict=False))
        for step, (named, lengths) in reversed(list(enumerate(tape))):
            earlier = {}
            for name, length in lengths.items():
                earlier[name], grads[name] = np.split(grads[name], [len(grads[name]) - length])
            wrt = [*(name for name in carried if named[name].dtype.kind in "fc"), *totals]
            rows = (stack if stack is None else stack[step, ...] for stack in out_grads[len(carried) :])
            chain, seeds = backward_chain(wrt, [*map(grads.get, carried), *rows])
            grads = dict(zip(wrt, body.run(named | seeds, step, chain), strict=True)) | earlier
            for name, total in totals.items():
                total[step if name in env.kwargs["sliced"] else ...] += grads[name]
        return [None, *map((grads | totals).get, whole)]

    def tangent_rule(self, env: EnvArguments) -> Callable[..., Sequence[Any]]:
        return partial(self._with_tangents, env)

    def _with_tangents(self, env: EnvArguments, inputs: Any, outputs: Any, tangents: Any) -> list[Any]:
        """A loop over the body's `jvp`. Whatever is carried may come to move, so it all has a tangent."""
        kwargs, mark, count = dict(env.kwargs), f"\0{self.copies}", len(outputs)
        tensors = dict(zip(self.names(env), inputs[1:], strict=True))
        for (name, x), tangent in zip([*tensors.items()], tangents[1:], strict=True):
            if tangent is not None or name in kwargs["carried"]:
                tensors[name + mark] = StandIn(zeros(x.symbol)) if tangent is None else tangent
        for group in "carried", "sliced", "captured", "appended":
            kwargs[group] = tuple(x for name in kwargs[group] for x in (name, name + mark) if x in tensors)
        moving = tuple(name for name in self.names(env) if name + mark in tensors)
        side_by_side = tuple(at + half for at in range(count) for half in (0, count))
        loop = LoopOperator(
            (*self._chain, Jvp(moving, tuple(name + mark for name in moving)), Pick(side_by_side))
        )
        call = Call(loop, kwargs, is_train=env.is_train)
        symbols = [x.symbol for x in (inputs[0], *map(tensors.__getitem__, loop.names(call.env)))]
        return current_trace().add(call, symbols, [y for y in outputs for _ in range(2)])[1::2]


def _stacked(rows: Sequence[Array]) -> Array:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ShapeMismatch(f"what its steps stack must have one shape, got {sorted(shapes)[:2]}")
    return np.stack(rows)


registry.add_builtin(BranchOperator())
registry.add_builtin(LoopOperator())
