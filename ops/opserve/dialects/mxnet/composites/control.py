"""`_foreach`, `_while_loop` and `_cond`. Their kwargs tie inputs to a subgraph's variables by position."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from opserve.base.errors import InvalidGraph
from opserve.composites.base import BuiltinComposite
from opserve.composites.control.flow import Loop, branch
from opserve.composites.subgraphs import draws, inline, numbered_outputs, variable_names
from opserve.graph.graph import Graph
from opserve.graph.nodes import Value
from opserve.graph.splicing import spliced
from opserve.operators.base import EnvArguments
from opserve.operators.kwargs import Count, Positive
from opserve.operators.registry import registry
from opserve.operators.resources import Random
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np

T = TypeVar("T")
Places = tuple[Count, ...]
_GOES_ON = "goes_on"


def _picked(things: Sequence[T], places: Places) -> list[T]:
    if max(places, default=-1) >= len(things):
        raise InvalidGraph(f"its kwargs refer to position {max(places)} among {len(things)} input(s)")
    return [things[place] for place in places]


def _bound(graph: Graph, things: Sequence[T]) -> dict[str, T]:
    """Something for each of a subgraph's variables."""
    names = variable_names(graph)
    if len(names) != len(things):
        raise InvalidGraph(f"a subgraph takes {len(names)} input(s), and gets {len(things)}")
    return dict(zip(names, things, strict=True))


def _require_outputs(graph: Graph, *counts: int) -> None:
    for count in counts:
        if len(graph.outputs) != count:
            raise InvalidGraph(f"a subgraph has {len(graph.outputs)} output(s), and needs {count}")


def _spliced(graph: Graph, other: Graph, inputs: Sequence[Value]) -> list[Value]:
    return spliced(graph, other, _bound(other, inputs))


class _ControlOperator(BuiltinComposite):
    """Its `num_args` counts the subgraphs too."""

    def _graph_count(self) -> int:
        return sum(kwarg.type == "graph" for kwarg in self.list_kwargs())

    def count_inputs(self, kwargs: Mapping[str, Any], count: int) -> Mapping[str, Any]:
        return super().count_inputs(kwargs, count + self._graph_count())

    def _slots(self, env: EnvArguments) -> list[tuple[str, str]]:
        return super()._slots(env)[: -self._graph_count()]

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return numbered_outputs(env.kwargs["num_outputs"])

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        graphs = [value for value in env.kwargs.values() if isinstance(value, Graph)]
        return [Random] if draws(*graphs, is_train=env.is_train) else []


def foreach(
    *data: Tensor,
    fn: Graph,
    num_outputs: Positive,
    num_out_data: Count,
    in_state_locs: Places,
    in_data_locs: Places,
    remain_locs: Places,
) -> Any:
    """Apply `fn` to each row of some inputs, with states that pass from step to step.

    The inputs are the sequences, the first states and then the rest. The outputs are the first
    `num_out_data` of `fn`'s, stacked, and the last states.
    """
    _require_outputs(fn, num_outputs, num_out_data + len(in_state_locs))
    places = (*in_data_locs, *in_state_locs, *remain_locs)
    if not in_data_locs or sorted(places) != list(range(len(data))):
        raise InvalidGraph(f"its kwargs must name a sequence, and each of its {len(data)} input(s) once")
    tensors = [*_bound(fn, [data[places.index(place)] for place in range(len(data))]).items()]
    body = fn.copy()
    body.outputs = [*body.outputs[num_out_data:], *body.outputs[:num_out_data]]
    carried, sliced, captured = (
        dict(_picked(tensors, x)) for x in (in_state_locs, in_data_locs, remain_locs)
    )
    states, stacks = Loop(body, carried, sliced, captured).run()
    return [*stacks, *states]


def while_loop(
    *data: Tensor,
    cond: Graph,
    func: Graph,
    num_outputs: Positive,
    num_out_data: Count,
    max_iterations: Positive,
    cond_input_locs: Places,
    func_input_locs: Places,
    func_var_locs: Places,
) -> Any:
    """Apply `func` for as long as `cond` isn't 0, and at most `max_iterations` times.

    The outputs are the first `num_out_data` of `func`'s, stacked into `max_iterations` rows, and the last
    values of the loop's variables.
    """
    _require_outputs(cond, 1)
    _require_outputs(func, num_outputs, num_out_data + len(func_var_locs))
    starts = _picked(func_input_locs, func_var_locs)  # the inputs that the variables start as
    first = inline(cond, _bound(cond, _picked(data, cond_input_locs)))[0]
    carried = {_GOES_ON: first.reshape(()).astype(bool)}
    carried |= {
        f"variable{place}": x for place, x in zip(func_var_locs, _picked(data, tuple(starts)), strict=True)
    }

    # One step is `func`, and then `cond` for the next one.
    body = Graph()
    outer = [body.input(f"input{place}") for place in range(len(data))]
    inputs = _picked(outer, func_input_locs)
    for place in func_var_locs:
        inputs[place] = body.input(f"variable{place}")
    results = _spliced(body, func, inputs)
    rows, variables = results[:num_out_data], results[num_out_data:]
    updated = dict(zip(starts, variables, strict=True))
    (goes_on,) = _spliced(body, cond, [updated.get(place, outer[place]) for place in cond_input_locs])
    body.outputs = [
        body.add("np::cast", body.add("np::reshape", goes_on, shape=()), dtype="bool"),
        *variables,
        *rows,
    ]

    read = set(variable_names(body))
    captured = {value.name: x for value, x in zip(outer, data, strict=True) if value.name in read}
    finals, stacks = Loop(body, carried, {}, captured, max_iterations, is_conditional=True).run()
    return [*(_padded(stack, max_iterations) for stack in stacks), *finals[1:]]


def _padded(stack: Tensor, count: int) -> Tensor:
    zeros = np.zeros_like(stack, shape=(count, *stack.shape[1:]))
    return np.concatenate([stack, zeros])[:count].reshape(zeros.shape)


def conditional(
    *data: Tensor,
    cond: Graph,
    then_branch: Graph,
    else_branch: Graph,
    num_outputs: Positive,
    cond_input_locs: Places,
    then_input_locs: Places,
    else_input_locs: Places,
) -> Any:
    """The outputs of `then_branch` if that of `cond` isn't 0, and else those of `else_branch`."""
    _require_outputs(cond, 1)
    named = [(f"input{place}", x) for place, x in enumerate(data)]
    sides = []
    for graph, places in (then_branch, then_input_locs), (else_branch, else_input_locs):
        _require_outputs(graph, num_outputs)
        sides.append(side := Graph())
        side.outputs = _spliced(side, graph, _picked([side.input(name) for name, _ in named], places))
    (condition,) = inline(cond, _bound(cond, _picked(data, cond_input_locs)))
    return branch(condition, sides[0], sides[1], dict(_picked(named, then_input_locs + else_input_locs)))


_ZEROS = "The rows past the last step are zeros, where MXNet leaves them undefined."
registry.add_builtin(_ControlOperator(foreach, "_foreach"))
registry.add_builtin(_ControlOperator(while_loop, "_while_loop", differs=_ZEROS))
registry.add_builtin(_ControlOperator(conditional, "_cond"))
