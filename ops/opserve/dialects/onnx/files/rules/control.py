"""Branches and loops that tracing couldn't inline, as If and Loop."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.specs import Spec
from opserve.dialects.onnx.files.lowering import emit, exports, no_form
from opserve.dialects.onnx.files.messages import value_info
from opserve.dialects.onnx.files.rules.core import shaped_like, sizes
from opserve.dialects.onnx.files.tensors import as_text
from opserve.graph.graph import Graph
from opserve.graph.nodes import Value
from opserve.graph.splicing import spliced
from opserve.operators.function import as_list
from opserve.operators.solver import Solver, has_holes
from opserve.tracing.dispatch import Tensor
from opserve.tracing.symbolic import numpy as np


def _truth(condition: Tensor) -> Tensor:
    return condition.astype(bool, copy=False).reshape(())


def _captured(graph: Graph, count: int) -> list[Value]:
    return [graph.input(name) for name in _captures(count)]


def _captures(count: int) -> tuple[str, ...]:
    return tuple(f"captured{place}" for place in range(count))


def _applied(graph: Graph, inner: Graph, inputs: Mapping[str, Value]) -> list[Value]:
    read = {node.name for node in inner.nodes if node.is_variable}
    return spliced(graph, inner, {name: x for name, x in inputs.items() if name in read})


def _like(outputs: Any, results: Tensor) -> list[Tensor]:
    if any(x.shape is None or x.dtype is None for x in outputs):
        no_form("its results have no one rank and dtype")
    return [*map(shaped_like, as_list(results), outputs)]


@exports("np::branch")
def branch(
    condition: Tensor, *inputs: Tensor, if_true: Graph, if_false: Graph, captured: Sequence[str], outputs: Any
) -> list[Tensor]:
    branches = {"then_branch": Graph(), "else_branch": Graph()}
    for graph, inner in zip(branches.values(), (if_true, if_false), strict=True):
        graph.outputs = _applied(
            graph, inner, dict(zip(captured, _captured(graph, len(inputs)), strict=True))
        )
    options: dict[str, Any] = {"captures": _captures(len(inputs)), "output_count": len(outputs), **branches}
    return _like(outputs, emit("If", _truth(condition), *inputs, **options))


@exports("np::loop")
def loop(
    count: Tensor,
    *inputs: Tensor,
    body: Graph,
    carried: Sequence[str],
    sliced: Sequence[str],
    captured: Sequence[str],
    counter: str,
    is_conditional: bool,
    outputs: Any,
) -> list[Tensor]:
    """What is sliced is captured whole, and each step takes its row."""
    step, outer_count = Graph(), len(inputs) - len(carried)
    number, goes_on = step.input("step", (), "int64"), step.input("goes_on", (), bool)
    states = [
        step.input(f"carried{place}", Solver().give(like.shape), like.dtype)
        for place, like in enumerate(outputs[: len(carried)])
    ]
    step.metadata["inputs"] = [  # with their types, which nothing else tells of one that isn't read
        (x.name, as_text(value_info(x.name, Spec(x.shape, x.dtype), None)))
        for x in (number, goes_on, *states)
    ]
    named = dict(zip([*carried, *sliced, *captured], states + _captured(step, outer_count), strict=True))
    named |= {name: step.add("np::gather", named[name], number, axis=0) for name in sliced}
    results = _applied(step, body, named | {counter: number})
    if is_conditional:
        goes_on = step.add("np::reshape", step.add("np::cast", results[0], dtype="bool"), shape=())
    step.outputs = [goes_on, *results]

    starts = _truth(inputs[0]) if is_conditional else np.array(True)
    options: dict[str, Any] = {"captures": _captures(outer_count), "output_count": len(outputs)}
    found = _like(
        outputs, emit("Loop", count.astype("int64").reshape(()), starts, *inputs, body=step, **options)
    )
    return [*found[: len(carried)], *map(_with_row_shape, found[len(carried) :])]


def _with_row_shape(stack: Tensor) -> Tensor:
    """After no step at all, ONNX Runtime gives 0 for a size that has a name."""
    row = stack.shape[1:]
    if all(isinstance(size, int) for size in row) or any(map(has_holes, row)):
        return stack
    shape = np.concatenate([emit("Shape", stack, end=1), sizes(values=row)])
    return shaped_like(emit("Reshape", stack, shape, allowzero=1), stack)
