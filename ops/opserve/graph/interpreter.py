"""Running a program one reference operator at a time. The runtime is tested against this."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.graph.graph import Graph
from opserve.graph.inference import blame
from opserve.graph.program import Program, last_uses
from opserve.graph.runner import Engine, Profile, Runner
from opserve.operators.call import Context


class _Plan(NamedTuple):
    program: Program
    parameters: Mapping[str, Array]
    arrays: Sequence[Array] = ()


class Interpreter:
    def plan(self, program: Program, parameters: Mapping[str, Array]) -> _Plan:
        program.check_memory()
        return _Plan(program, parameters)

    def run(
        self,
        plan: _Plan,
        inputs: Mapping[str, Array],
        out_grads: Sequence[Array],
        seed: int | None,
        profile: Profile,
    ) -> list[Array]:
        program, tensors = plan.program, {**plan.parameters, **inputs}
        values = {value: tensors[name] for name, value in program.variables.items()}
        values.update((value, symbol.contents) for value, symbol in program.constants.items())
        values.update(zip(program.out_grads, out_grads, strict=True))
        context = Context(seed, np, interpreted)
        for step, dead in zip(program.steps, last_uses(program.steps, program.results), strict=True):
            with blame(step.node):
                results = step.run([value and values[value] for value in step.inputs], context)
            values.update(zip(step.outputs, results, strict=True))
            for value in dead:
                del values[value]
        return [np.array(values[value]) for value in program.results]


interpreted = Engine(Interpreter)


def run_graph(
    graph: Graph, inputs: Mapping[str, Array], outputs: Sequence[str] | None = None, seed: int = 0
) -> list[Array]:
    """A graph's outputs in inference."""
    return Runner(graph, Interpreter()).execute(inputs, outputs, seed=seed).outputs
