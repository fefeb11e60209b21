"""Running a program one reference operator at a time. Compiled plans are tested against this."""

from collections.abc import Mapping

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError
from opserve.operators.call import HOST, Context
from opserve.program.form import Program, last_uses


class Interpreted:
    """A program whose sizes are numbers, as a function from its inputs to its results."""

    def __init__(self, program: Program) -> None:
        self.program, self._results = program, program.results
        self._constants = {symbol: symbol.contents for symbol in program.constants}
        self._steps = [*zip(program.steps, last_uses(program.steps, self._results), strict=True)]

    def __call__(self, inputs: Mapping[str, Array], context: Context = HOST) -> list[Array]:
        """The results may be views of the inputs or of each other."""
        values = self._constants | {symbol: inputs[name] for name, symbol in self.program.inputs.items()}
        if context.xp is not np:
            values.update((symbol, context.xp.asarray(x)) for symbol, x in self._constants.items())
        for step, dead in self._steps:
            try:
                results = step.run([x and values[x] for x in step.inputs], context)
            except OpserveError as error:
                raise (error.at(step.origin.place) if step.origin else error) from error.__cause__
            if not step.call.trusted:  # a plugin may reuse what it returned
                results = [x.copy() for x in results]
            values.update(zip(step.outputs, results, strict=True))
            for symbol in dead:
                del values[symbol]
        return [values[symbol] for symbol in self._results]
