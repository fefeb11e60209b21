"""Running a program one reference operator at a time. Compiled plans are tested against this."""

from collections.abc import Iterable, Mapping

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError
from opserve.operators.call import HOST, Context
from opserve.program.form import Program, Symbol, last_uses


class Interpreted:
    """A program as a function from its inputs to its results."""

    def __init__(self, program: Program) -> None:
        self.program, self._results = program, program.results
        self._constants = {symbol: symbol.contents for symbol in program.constants}
        self._steps = [*zip(program.steps, last_uses(program.steps, self._results), strict=True)]
        self._has_holes = any(x.all_holes for step in program.steps for x in step.outputs) or bool(
            program.open_holes
        )

    def __call__(self, inputs: Mapping[str, Array], context: Context = HOST) -> list[Array]:
        """The results may be views of the inputs or of each other."""
        values = self._constants | {symbol: inputs[name] for name, symbol in self.program.inputs.items()}
        if context.xp is not np:
            values.update((symbol, context.xp.asarray(x)) for symbol, x in self._constants.items())
        if self._has_holes:
            context = context._replace(sizes=(sizes := {"": 0, **context.sizes}))
            _learn(sizes, self.program.inputs.values(), values)
        for step, dead in self._steps:
            try:
                results = step.run([x and values[x] for x in step.inputs], context)
            except OpserveError as error:
                raise (error.at(step.origin.place) if step.origin else error) from error.__cause__
            if not step.call.trusted:  # a plugin may reuse what it returned
                results = [x.copy() for x in results]
            values.update(zip(step.outputs, results, strict=True))
            if self._has_holes:
                _learn(sizes, step.outputs, values)
            for symbol in dead:
                del values[symbol]
        return [values[symbol] for symbol in self._results]


def _learn(sizes: dict[str, int], symbols: Iterable[Symbol], values: Mapping[Symbol, Array]) -> None:
    for symbol in symbols:
        pairs = zip(symbol.shape or (), values[symbol].shape, strict=False)
        sizes.update((size.name, number) for size, number in pairs if size in symbol.holes)
