"""`np::branch` and `np::loop`, which run a subgraph's own plans where it can't be inlined."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.base.limits import limits
from opserve.base.specs import byte_count
from opserve.composites.base import inner_seed, runner_for
from opserve.composites.control.probing import probe, unknown
from opserve.composites.subgraphs import draws, numbered_outputs
from opserve.graph.graph import Graph
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.kwargs import Kwarg
from opserve.operators.own import OwnOperator
from opserve.operators.registry import registry
from opserve.operators.resources import MAX_SEED, Random
from opserve.tracing.trace import Symbol

NAMES = tuple[str, ...]

_BYTES_PER_ARRAY = 128  # so that a loop that stacks empty tensors reaches the limit too


class _Subgraph:
    """A graph on the caller's device. Inputs that it has as parameters too are passed only for gradients."""

    def __init__(self, env: EnvArguments, graph: Graph) -> None:
        self._runner, self._is_train, self._seed = runner_for(env, graph), env.is_train, inner_seed(env)
        self._inputs = self._runner.variables.keys() - graph.args.keys()

    def _step_seed(self, step: int) -> int | None:
        return None if self._seed is None else (self._seed + step) % MAX_SEED

    def forward(self, inputs: Mapping[str, Array], step: int = 0) -> list[Array]:
        read = {name: inputs[name] for name in self._inputs if name in inputs}
        return self._runner.execute(read, None, self._is_train, self._step_seed(step)).outputs

    def backward(
        self, inputs: Mapping[str, Array], out_grads: Sequence[Array], wrt: Sequence[str], step: int = 0
    ) -> dict[str, Array]:
        reached = [name for name in wrt if name in self._runner.variables]
        read = {name: inputs[name] for name in (*self._inputs, *reached)}
        request = (out_grads, reached)
        grads = self._runner.execute(read, None, self._is_train, self._step_seed(step), request).grads
        return {name: grads[name] if name in grads else np.zeros_like(inputs[name]) for name in wrt}


def _graphs(env: EnvArguments) -> list[Graph]:
    return [value for value in env.kwargs.values() if isinstance(value, Graph)]


def _is_true(condition: Array) -> bool:
    if condition.size != 1:
        raise ShapeMismatch(f"a condition must have one element, got shape {condition.shape}")
    return bool(condition.item())


class _Control(OwnOperator):
    """Its first input steers it. The others are for the subgraphs' variables that its kwargs name."""

    trusted = True

    def names(self, env: EnvArguments) -> list[str]:
        return [name for group in ("carried", "sliced", "captured") for name in env.kwargs.get(group, ())]

    def wanted(self, env: EnvArguments) -> list[str]:
        roles = self.list_arguments(env)[1:]
        return [name for name, role in zip(self.names(env), roles, strict=True) if role in env.wrt]

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        names = self.names(env)
        if len(set(names)) < len(names):
            raise InvalidInput("each variable may be named once")
        return ["control", *(f"arg{place}" for place in range(len(names)))]

    def list_indices(self, env: EnvArguments) -> Sequence[str]:
        return ["control"]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        count, *others = {len(graph.outputs) for graph in _graphs(env)}
        if others or count < len(env.kwargs.get("carried", ())):
            raise InvalidInput("a subgraph has too few outputs")
        return numbered_outputs(count)

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        return [Random] if draws(*_graphs(env), is_train=env.is_train) else []

    def infer_together(self, env: EnvArguments, shapes: Shapes, dtypes: DTypes) -> tuple[Shapes, DTypes]:
        """Whoever records it knows more, such as the contents of its inputs."""
        nothing = [None] * len(self.list_outputs(env))
        return nothing, nothing

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str] | None:
        return out_grads + inputs


class Branch(_Control):
    """Run `if_true` or `if_false`, as the first input says."""

    name = "np::branch"

    def list_kwargs(self) -> Sequence[Kwarg]:
        graphs = [Kwarg.of(name, Graph) for name in ("if_true", "if_false")]
        return [*graphs, Kwarg.of("captured", NAMES, ())]

    def _chosen(self, env: EnvArguments, inputs: Sequence[Array]) -> tuple[_Subgraph, dict[str, Array]]:
        graph = env.kwargs["if_true" if _is_true(inputs[0]) else "if_false"]
        return _Subgraph(env, graph), dict(zip(self.names(env), inputs[1:], strict=True))

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        subgraph, named = self._chosen(env, inputs)
        return subgraph.forward(named)

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        subgraph, named = self._chosen(env, inputs)
        return [None, *map(subgraph.backward(named, out_grads, self.wanted(env)).get, named)]


class Loop(_Control):
    """Run `body` at most as often as the first input says.

    Its first outputs are the next step's `carried`, and the others are stacked. Each step gets a row of each
    of `sliced`, and its number as `counter`. With `is_conditional`, it ends once the first carried is false.
    Those of `carried` that are `appended` are vectors that each step gets empty, and whose pieces are joined.
    """

    name = "np::loop"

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
            results = body.forward(named, step)
            yield named, results
            named = named | dict(zip(kwargs["carried"], results, strict=False))

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        count, held = len(env.kwargs["carried"]), 0
        finals, rows = list(inputs[1 : 1 + count]), []
        pieces = {
            place: [finals[place]] for place in map(env.kwargs["carried"].index, env.kwargs["appended"])
        }
        for _, results in self._steps(env, _Subgraph(env, env.kwargs["body"]), inputs):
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
        if len(body.outputs) == len(kwargs["carried"]):
            return []
        symbols = {kwargs["counter"]: Symbol((), np.dtype("int64"))}
        for name, x in zip(self.names(env), inputs[1:], strict=True):
            is_sliced = name in kwargs["sliced"]
            symbols[name] = (
                Symbol(x.shape[1:], x.dtype) if is_sliced else Symbol(x.shape, x.dtype, None, x, True)
            )
        rows = probe(body, symbols, env.is_train) or unknown(len(body.outputs))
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
        carried, body = env.kwargs["carried"], _Subgraph(env, env.kwargs["body"])
        whole, tape, held = dict(zip(self.names(env), inputs[1:], strict=True)), [], 0
        for named, results in self._steps(env, body, inputs):
            tape.append((named, {name: len(results[carried.index(name)]) for name in env.kwargs["appended"]}))
            held += byte_count([named[name] for name in carried]) + _BYTES_PER_ARRAY * len(named)
            limits.check_memory(held, "for its steps' gradients")
        totals = {name: np.zeros_like(whole[name]) for name in self.wanted(env) if name not in carried}
        grads: dict[str, Any] = dict(zip(carried, out_grads, strict=False))
        for step, (named, lengths) in reversed(list(enumerate(tape))):
            earlier = {}
            for name, length in lengths.items():
                earlier[name], grads[name] = np.split(grads[name], [len(grads[name]) - length])
            wrt = [*(name for name in carried if named[name].dtype.kind in "fc"), *totals]
            rows = (stack[step, ...] for stack in out_grads[len(carried) :])
            grads = body.backward(named, [*map(grads.get, carried), *rows], wrt, step) | earlier
            for name, total in totals.items():
                total[step if name in env.kwargs["sliced"] else ...] += grads[name]
        return [None, *map((grads | totals).get, whole)]


def _stacked(rows: Sequence[Array]) -> Array:
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ShapeMismatch(f"what its steps stack must have one shape, got {sorted(shapes)[:2]}")
    return np.stack(rows)


registry.add_builtin(Branch())
registry.add_builtin(Loop())
