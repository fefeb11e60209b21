"""If, Loop and Scan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from opserve.base.errors import InvalidGraph
from opserve.composites.control.flow import ENDLESS, Loop, branch
from opserve.dialects.onnx.operators.operator import onnx_op
from opserve.dialects.onnx.operators.shapes import INTS
from opserve.graph.containers import containers
from opserve.graph.graph import Graph
from opserve.operators.kwargs import Positive
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import values_of
from opserve.tracing.symbolic import numpy as np

Scope = Mapping[str, Tensor]


def formal_inputs(body: Graph, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
    if len(body.declared_inputs) != len(tensors):
        raise InvalidGraph(f"its body takes {len(body.declared_inputs)} input(s), and gets {len(tensors)}")
    return list(zip(body.declared_inputs, tensors, strict=True))


def _kinds(graph: Graph, kwargs: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    """Which of a subgraph's outputs are containers. Its last variables are its node's last inputs."""
    names = [*graph.declared_inputs[2:], *kwargs["captures"]]
    found = containers(graph.nodes, dict(zip(reversed(names), reversed(inputs), strict=False)))
    return [found.get(value, "") for value in graph.outputs]


def _branch_kinds(kwargs: Mapping[str, Any], inputs: Sequence[str]) -> list[str]:
    return [*map(max, *(_kinds(kwargs[name], kwargs, inputs) for name in ("then_branch", "else_branch")))]


@onnx_op("If", own_dtype=True, containers=_branch_kinds)
def if_(cond: Tensor, *, then_branch: Graph, else_branch: Graph, scope: Scope) -> list[Tensor]:
    return branch(cond, then_branch, else_branch, scope)


def _appended(body: Graph) -> tuple[str, ...]:
    """The carried sequences to which the body appends a tensor, and does nothing else."""
    uses = Counter([*body.outputs, *(value for node in body.nodes for value in node.inputs)])
    return tuple(
        name
        for name, after in zip(body.declared_inputs[2:], body.outputs[1:], strict=False)
        if after.node.op == "onnx::SequenceInsert"
        and len(after.node.inputs) == 2
        and (before := after.node.inputs[0]).node.is_variable
        and (before.name, uses[before], uses[after]) == (name, 1, 1)
    )


@onnx_op("Loop", own_dtype=True, containers=lambda kwargs, inputs: _kinds(kwargs["body"], kwargs, inputs)[1:])
def loop(M: Tensor = None, cond: Tensor = None, *initial: Tensor, body: Graph, scope: Scope) -> list[Tensor]:
    """Even without `cond`, the body's own condition ends it, as in ONNX Runtime."""
    (counter, _), *carried = formal_inputs(body, [None, np.True_ if cond is None else cond, *initial])
    finals, stacks = Loop(
        body,
        dict(carried),
        {},
        scope,
        ENDLESS if M is None else M,
        counter,
        is_conditional=True,
        appended=_appended(body),
    ).run()
    return [*finals[1:], *stacks]


@onnx_op("Scan", own_dtype=True)
def scan(
    *inputs: Tensor,
    body: Graph,
    num_scan_inputs: Positive,
    scan_input_axes: INTS = (),
    scan_input_directions: INTS = (),
    scan_output_axes: INTS = (),
    scan_output_directions: INTS = (),
    directions: INTS = (),
    opset: int,
    scope: Scope,
) -> list[Tensor]:
    def run(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        named = formal_inputs(body, tensors)
        if num_scan_inputs > len(named):
            raise InvalidGraph(f"it scans {num_scan_inputs} inputs, and has {len(named)}")
        ways = _ways(num_scan_inputs, scan_input_axes, scan_input_directions or directions)
        sliced = {
            name: np.moveaxis(x, axis, 0)[::step]
            for (name, x), (axis, step) in zip(named[-num_scan_inputs:], ways, strict=True)
        }
        return Loop(body, dict(named[:-num_scan_inputs]), sliced, scope).run()

    if opset > 8:
        finals, stacks = run(inputs)
        ways = zip(stacks, _ways(len(stacks), scan_output_axes, scan_output_directions), strict=True)
        return [
            *finals,
            *(np.moveaxis(x[::step], 0, axis) if (axis, step) != (0, 1) else x for x, (axis, step) in ways),
        ]

    # At first every tensor had a batch axis, and each sequence of the batch a length.
    lengths, states, sequences = inputs[0], inputs[1:-num_scan_inputs], inputs[-num_scan_inputs:]
    batch, steps = sequences[0].shape[:2]
    results = []
    for row, length in enumerate([steps] * batch if lengths is None else values_of(lengths).tolist()):
        finals, stacks = run([*(x[row, ...] for x in states), *(x[row, :length] for x in sequences)])
        results.append(
            [*finals, *(np.pad(x, [(0, steps - length), *[(0, 0)] * (x.ndim - 1)]) for x in stacks)]
        )
    return [*map(np.stack, zip(*results, strict=True))]


def _ways(count: int, axes: INTS, directions: INTS) -> list[tuple[int, int]]:
    """An axis and a step for each of so many tensors."""
    steps = [-1 if is_reversed else 1 for is_reversed in directions or [0] * count]
    return list(zip(axes or [0] * count, steps, strict=True))
