"""The interpreter as a back end."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.execution.engine import Engine
from opserve.execution.runner import Profile
from opserve.operators.call import Context
from opserve.program.form import Program
from opserve.program.interpreter import Interpreted


class _Plan(NamedTuple):
    program: Program
    function: Interpreted
    parameters: Mapping[str, Array]
    arrays: Sequence[Array] = ()


class Interpreter:
    takes_names, identity = False, None

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> _Plan:
        program.check_memory()
        return _Plan(program, Interpreted(program), parameters)

    def run(
        self, plan: _Plan, inputs: Mapping[str, Array], seed: int | None, profile: Profile
    ) -> list[Array]:
        results = plan.function({**plan.parameters, **inputs}, Context(seed, np, interpreted))
        return [*map(np.array, results)]


interpreted = Engine(Interpreter)
