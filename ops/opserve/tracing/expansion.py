"""An operator that is written in terms of others, and what it comes to for some inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import PluginFailed
from opserve.expr.nodes import PrimExpr, Undecidable, current_sizes
from opserve.operators.base import EnvArguments
from opserve.operators.own import OwnOperator
from opserve.operators.shapes import Dim
from opserve.operators.solver import has_holes
from opserve.program.folding import contents_of, is_plain
from opserve.program.form import Program, Step, Symbol, needed
from opserve.tracing.stand_in import StandIn, as_stand_in, is_traced
from opserve.tracing.trace import Trace, current_trace


@dataclass
class Expansion:
    inputs: list[Symbol | None]  # by position; the program names them so
    program: Program | None  # None where it depends on sizes or contents that aren't known
    wanted: list[int] = field(default_factory=list)  # the inputs whose contents would tell more
    reason: str = ""  # if its one step runs a user's function by value, why

    @classmethod
    def of(cls, trace: Trace, inputs: Sequence[Symbol | None], outputs: list[Symbol] | None) -> "Expansion":
        if trace.refusal:
            raise trace.refusal
        reached = needed(trace.steps, trace.wanted)[1] if trace.wanted else set()
        wanted = [
            place for place, x in enumerate(inputs) if x in reached and x is not None and not x.is_known
        ]
        if outputs is None:
            return cls(list(inputs), None, wanted)
        steps = needed(trace.steps, outputs)[0]
        if any(step.expressions for step in steps):  # any of the others may define a size
            steps = trace.steps
        named = {str(place): x for place, x in enumerate(inputs) if x is not None}
        return cls(list(inputs), Program(named, steps, outputs), wanted)

    @property
    def steps(self) -> list[Step]:
        return self.program.steps if self.program else []

    @property
    def outputs(self) -> list[Symbol] | None:
        return self.program.outputs if self.program else None

    @property
    def is_sized(self) -> bool:
        """Whether every step can be planned before any has run, once the names in it have numbers."""
        return self.program is not None and all(
            all(x.is_sized for x in step.reads) and not any(map(has_holes, step.expressions))
            for step in self.steps
        )


class Expanding(OwnOperator):
    """Graphs keep it as one node. Inference, gradients and plans see what its `body` does."""

    def body(self, env: EnvArguments, inputs: Sequence[Any]) -> Sequence[Any]:
        """The outputs, from a stand-in for each input; None for one that is absent."""
        raise NotImplementedError

    def inlines(self, env: EnvArguments) -> bool:
        """Whether its calls may take its place in a program. If not, it runs them itself."""
        return not self.list_auxiliary_states(env)

    def run_body(self, env: EnvArguments, inputs: Sequence[Any]) -> list[StandIn]:
        return self.checked(env, self.body(env, inputs))

    def checked(self, env: EnvArguments, results: Sequence[Any]) -> list[Any]:
        names = self.list_outputs(env)
        if len(results) != len(names):
            raise PluginFailed(f"returned {len(results)} result(s) for the outputs {list(names)}")
        return [*map(as_stand_in, results)]

    def expand(self, env: EnvArguments, inputs: Sequence[Symbol | None]) -> Expansion:
        """Trace the body, under the current solver. After the outputs come the states, as it leaves them."""
        with Trace(env.is_train) as trace:
            tensors = [None if symbol is None else StandIn.of_input(symbol) for symbol in inputs]
            try:
                results = [*self.run_body(env, tensors), *tensors[len(self.list_arguments(env)) :]]
                return Expansion.of(
                    trace, inputs, [tensor.symbol for tensor in results if tensor is not None]
                )
            except Undecidable:
                expansion = Expansion.of(trace, inputs, None)
                if (
                    not expansion.wanted
                    and all(x is None or x.is_given for x in inputs)
                    and _are_plain(trace)
                ):
                    raise
                return expansion


def _are_plain(trace: Trace) -> bool:
    known = (x.contents for x in trace.wanted if x.is_known)
    return bool(current_sizes.get()) or all(map(is_plain, known))


def known_values(tensor: Any) -> Array | None:
    """A tensor's contents if they are known as plain numbers already. It asks for nothing."""
    if not is_traced(tensor):
        return np.asarray(tensor)
    symbol = as_stand_in(tensor).symbol
    contents = contents_of(symbol) if symbol.is_known else None
    return contents if is_plain(contents) else None


def known_number(tensor: Any) -> Any:
    """The one element of a tensor, if it is known already. Taken as a number, it gets no gradient."""
    is_single = not is_traced(tensor) or as_stand_in(tensor).size == 1
    contents = known_values(tensor) if is_single else None
    return None if contents is None or contents.size != 1 else contents.item()


def values_of(tensor: Any) -> Array:
    """A tensor's contents, for a body that can't do without. If need be, a program stops to learn them."""
    if (contents := known_values(tensor)) is None:
        current_trace().wanted.append(symbol := as_stand_in(tensor).symbol)
        if (sizes := current_sizes.get()) and symbol.is_known and (known := contents_of(symbol)) is not None:
            for size in known.ravel().tolist():
                if isinstance(size, PrimExpr) and sizes.covers(size):
                    sizes.refuse(size)
        raise Undecidable("the values of an input are needed, and aren't known")
    return contents


def sizes_of(tensor: Any) -> list[Dim]:
    """The elements of a small tensor that holds sizes or indices. They may be expressions, or holes."""
    if not is_traced(tensor):
        return list(np.ravel(tensor).tolist())
    symbol = as_stand_in(tensor).symbol
    contents = contents_of(symbol)
    sizes = [] if contents is None else contents.ravel().tolist()
    if contents is None or any(isinstance(size, PrimExpr) and has_holes(size) for size in sizes):
        if symbol.is_known and current_sizes.get():  # no run would tell more than the names' numbers do
            raise Undecidable("a size can't be worked out from names")
        current_trace().wanted.append(symbol)
    if contents is None:
        raise Undecidable("the values of an input are needed, and aren't known")
    return sizes
