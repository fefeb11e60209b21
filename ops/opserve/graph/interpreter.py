"""Running a program one reference operator at a time. The runtime is tested against this."""

from collections.abc import Mapping, Sequence

import numpy as np

from opserve.arrays import Array, Namespace
from opserve.graph.graph import Graph
from opserve.graph.inference import blame
from opserve.graph.program import Program, forward_program, last_uses
from opserve.graph.steps import Context


def interpret(
    program: Program,
    tensors: Mapping[str, Array],
    out_grads: Sequence[Array] = (),
    seed: int | None = None,
    xp: Namespace = np,
) -> list[Array]:
    """The program's results, given a tensor for each of its variables."""
    program.check_memory()
    values = {value: tensors[name] for name, value in program.variables.items()}
    values.update(zip(program.out_grads, out_grads, strict=True))
    context = Context(seed, xp)
    for step, dead in zip(program.steps, last_uses(program.steps, program.results), strict=True):
        with blame(step.node):
            results = step.run([value and values[value] for value in step.inputs], context)
        values.update(zip(step.outputs, results, strict=True))
        for value in dead:
            del values[value]
    return [values[value] for value in program.results]


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None, seed: int = 0
) -> list[Array]:
    """A graph's outputs in inference."""
    program = forward_program(graph, inputs, outputs)
    return interpret(program, {**graph._parameters(), **inputs}, seed=seed)[: len(program.outputs)]
