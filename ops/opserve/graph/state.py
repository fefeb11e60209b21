"""A session's state: inputs of a graph, each of which is one of its last call's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array, shown
from opserve.base.errors import InvalidInput, excerpt, unknown_name
from opserve.base.specs import byte_count
from opserve.execution.runner import Vet, accept
from opserve.graph.graph import Graph
from opserve.graph.inference import declared_spec
from opserve.graph.interface import listed
from opserve.graph.runner import GraphRunner
from opserve.primitives.appending import APPEND
from opserve.wire.calling import Outcome

_JOINING = {"Concat": "dim", "onnx::Concat": "axis"}


class _Link(NamedTuple):
    """As the graph that runs names them. A state that grows is held with that axis first."""

    input: str
    output: str
    axis: int | None = None

    def held(self, array: Array) -> Array:
        return np.array(array if self.axis is None else np.moveaxis(array, self.axis, 0), order="C")

    def shown(self, array: Array) -> Array:
        return np.array(array if self.axis is None else np.moveaxis(array, 0, self.axis), order="C")


class State(NamedTuple):
    """It never changes, so a step that fails leaves it as it was."""

    runner: GraphRunner
    links: Mapping[str, _Link]
    arrays: Mapping[str, Array]
    output_names: Sequence[str]  # the others

    @classmethod
    def first(cls, runner: GraphRunner, pairs: Mapping[str, str], initial: Mapping[str, Any]) -> "State":
        """`pairs` has an output's name for each input's."""
        graph, known = runner.graph, {*runner.variables, *runner.parameters}
        if not pairs:
            raise InvalidInput("state must name at least one input, with the output that is its next value")
        for name in pairs.keys() - known:
            raise InvalidInput(f"state: {unknown_name('input', name, known)}")
        for name in initial.keys() - pairs.keys():
            raise InvalidInput(f"initial: {unknown_name('state', name, pairs)}")
        if absent := sorted(pairs.keys() - initial.keys() - runner.parameters.keys()):
            raise InvalidInput(f"initial lacks {listed(absent)}")
        graph.find([*pairs.values()])
        given = {**runner.parameters, **runner.settled(initial)}
        key = tuple((name, output, given[name].ndim, given[name].dtype) for name, output in pairs.items())
        own, links = runner.variant(key, lambda graph: _appending(graph, pairs, given))
        arrays = {name: link.held(given[name]) for name, link in links.items()}
        return cls(own, links, arrays, [name for name in graph.output_names if name not in pairs.values()])

    @property
    def size(self) -> int:
        """In bytes, with the room that it has to grow into."""
        return byte_count([x if x.base is None else x.base for x in self.arrays.values()])

    def by_name(self) -> dict[str, Array]:
        return {name: link.shown(self.arrays[name]) for name, link in self.links.items()}

    def step(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, seed: int | None, vet: Vet = accept
    ) -> tuple[Outcome, "State"]:
        if state := sorted(inputs.keys() & self.links.keys()):
            raise InvalidInput(f"the session has {listed(state)} as its state, so a call can't give that")
        names = [*(self.output_names if outputs is None else outputs)]
        given = {**inputs, **{link.input: self.arrays[name] for name, link in self.links.items()}}
        wanted = [*names, *(link.output for link in self.links.values())]
        outcome = self.runner.execute(given, wanted, seed=seed, vet=lambda specs: vet(specs[: len(names)]))
        arrays = dict(zip(self.links, outcome.outputs[len(names) :], strict=True))
        for name, new in arrays.items():
            if (old := self.arrays[name]).dtype != new.dtype:
                raise InvalidInput(
                    f"the state {excerpt(name)} is {shown(old.dtype)}, and its next value {shown(new.dtype)}"
                )
        outcome.outputs, outcome.output_names = outcome.outputs[: len(names)], names
        return outcome, self._replace(arrays=arrays)


def _appending(graph: Graph, pairs: Mapping[str, str], given: Mapping[str, Array]) -> dict[str, _Link]:
    """Where a state's next value is itself and more, rewrite the graph to append in place."""
    links, outputs = {}, [*pairs.values()]
    for name, present in zip(pairs, graph.find(outputs), strict=True):
        node, array, links[name] = present.node, given[name], _Link(name, pairs[name])
        if node.op not in _JOINING or len(node.inputs) != 2 or outputs.count(pairs[name]) > 1:
            continue
        past, new, axis = *node.inputs, node.bind().kwargs[_JOINING[node.op]]
        declared = declared_spec(past.node).shape if past.node.is_variable else ()
        fits = declared is None or len(declared) == array.ndim
        if not (past.node.is_variable and past.name == name and fits and -array.ndim <= axis < array.ndim):
            continue
        if array.dtype.kind not in "biufc" or (past.dtype is not None and past.dtype != array.dtype):
            continue
        axis %= array.ndim
        order = (axis, *(x for x in range(array.ndim) if x != axis))
        sizes = [x if type(x) is int else f"size{at}" for at, x in enumerate(declared or [None] * array.ndim)]
        held = graph.input(graph.unique_name(f"{name}_by_step"), [sizes[x] for x in order], array.dtype)
        longer = graph.add(APPEND, held, graph.add("transpose", new, axes=order))
        for old, value in (present, longer), (past, held):
            graph.replace(old, graph.add("transpose", value, axes=tuple(np.argsort(order).tolist())))
        graph.outputs = [*graph.outputs, longer]
        links[name] = _Link(held.name, longer.name, axis)
    return links
