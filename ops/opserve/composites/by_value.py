"""A user's function that can't be compiled. It runs as it is, and a derivative is that of the path it took.

For a derivative it runs on stand-ins that carry values, which leaves a straight program, its *recording*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError, PluginFailed
from opserve.base.specs import differ
from opserve.composites.base import Holder, backward_chain, engine_of
from opserve.execution.recordings import recordings
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.call import Call, Context
from opserve.operators.differences import any_weights, is_floating
from opserve.operators.solver import Solver
from opserve.program.form import Program, Symbol
from opserve.program.interpreter import Interpreted
from opserve.tracing.owners import definition_of, shown
from opserve.tracing.python.barring import barred
from opserve.tracing.python.captures import Captures
from opserve.tracing.python.following import Following
from opserve.tracing.stand_in import StandIn, as_stand_in
from opserve.tracing.trace import Trace
from opserve.tracing.user_code import global_draws, located
from opserve.transforms.chain import Chain, Jvp, transformed

_UNREPEATABLE = "so a later backward can't repeat its forward; ask for both at once with `grad`"
_NUMPYS_OWN: dict[str, Any] = {"divide": "warn", "over": "warn", "invalid": "warn"}  # the engine ignores them


@dataclass
class _Recording:
    key: Any  # the call's
    inputs: Sequence[Array]
    outputs: list[Array]
    program: Program | OpserveError  # or why there is none
    draws: str = ""  # where it has drawn from a generator of its own
    is_used: bool = False

    def is_of(self, key: Any, inputs: Sequence[Array]) -> bool:
        pairs = ((x, y) for x, y in zip(self.inputs, inputs, strict=True) if x is not None or y is not None)
        return key == self.key and all(np.shape(x) == np.shape(y) and not differ(x, y) for x, y in pairs)


class ByValue(Holder):
    """One call of a traced operator, as a step. The states, as it leaves them, follow its outputs."""

    device_arrays = False

    def __init__(self, call: Call, reason: str) -> None:
        self.name, self.reason, self._call = call.operator.name, reason, call
        self._operator: Any = call.own

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        return self._call.inputs

    inner_names = list_optional = list_arguments

    def list_outputs(self, env: EnvArguments) -> Sequence[str]:
        return [*self._call.outputs, *(f"new {name}" for name in self._call.aux)]

    def list_resources(self, env: EnvArguments) -> Sequence[type]:
        return self._call.resources

    def list_texts(self, env: EnvArguments) -> Sequence[str]:
        return [self._call.inputs[place] for place in self._call.texts]

    def infer_together(self, env: EnvArguments, shapes: Shapes, dtypes: DTypes) -> tuple[Shapes, DTypes]:
        nothing = [None] * len(self.list_outputs(env))
        return nothing, nothing

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        kept = recordings.get()
        if kept is None or not self._operator.differentiates_expansion:
            return self._run(env, inputs)
        earlier = self._kept(inputs)
        if earlier and kept.is_replaying:
            return earlier.outputs
        kept.append(recording := self._recording(env, inputs))
        if earlier and earlier.draws and not earlier.is_used:
            recording.program = PluginFailed(
                f"{earlier.draws}: it draws twice for the same inputs in one graph"
            )
        return recording.outputs

    def _kept(self, inputs: Sequence[Array]) -> _Recording | None:
        kept: Sequence[_Recording] = recordings.get() or ()
        return next((x for x in reversed(kept) if x.is_of(self._call.key, inputs)), None)

    def _results(self, env: EnvArguments, function: Any, tensors: list[Any]) -> list[Any]:
        own = self._call.make_env()
        own.resource = env.resource
        results = self._operator.results_of(function, own, tensors)
        return [*results, *tensors[len(self._call.arguments) :]]

    def _run(self, env: EnvArguments, inputs: Sequence[Array]) -> list[Array]:
        """On copies, since it may write into them."""
        function = self._operator.function
        try:
            with np.errstate(**_NUMPYS_OWN):
                return self._results(env, function, [x if x is None else x.copy() for x in inputs])
        except Exception as error:
            raise located(error, function) from error

    def _recording(self, env: EnvArguments, inputs: Sequence[Array]) -> _Recording:
        """If stand-ins fail where arrays wouldn't, only a gradient that passes through it is refused."""
        inputs, states = [x if x is None else x.copy() for x in inputs], _states_of(env)
        try:
            return self._recorded(env, inputs)
        except Exception as error:
            _states_of(env, states)
            problem = located(error, self._operator.function)
            problem.args = (f"its gradient can't be recorded: {problem}",)
            return _Recording(self._call.key, inputs, self._run(env, inputs), problem)

    def _recorded(self, env: EnvArguments, inputs: list[Array]) -> _Recording:
        function, before = self._operator.function, global_draws()
        symbols = [Symbol(x.shape, x.dtype, None, x) if is_floating(x) else None for x in inputs]
        with Solver(), Trace(env.is_train, on_values=Context(engine=engine_of(env))) as trace:
            user = Following(trace, Captures(function))
            for generator in env.resource:
                user.trust(generator)
            tensors = [
                StandIn.of_input(symbol) if symbol else x if x is None else user.seen(x.copy())
                for symbol, x in zip(symbols, inputs, strict=True)
            ]
            try:
                with np.errstate(**_NUMPYS_OWN):
                    results = [*map(as_stand_in, self._results(env, user.call(function), tensors))]
            finally:
                user.finish()
            self._operator.has_loss_layer |= user.has_loss_layer
            if trace.refusal:
                raise trace.refusal
            outputs = [x.symbol for x in barred(symbols, results)]
        named = {name: x for name, x in zip(self._call.inputs, symbols, strict=True) if x}
        draws = shown(user.draws) if user.draws else ""
        if not draws and user.is_unseeded(before != global_draws()):
            draws = definition_of(function)
        program = Program(named, trace.steps, outputs).pruned()
        return _Recording(self._call.key, inputs, [x.contents for x in outputs], program, draws)

    def _recorded_again(self, env: EnvArguments, inputs: Sequence[Array]) -> _Recording:
        """For a backward whose forward is over. It must take the same path again."""
        states = _states_of(env)
        recording = self._recording(env, inputs)
        if recording.draws:
            raise PluginFailed(
                f"{recording.draws}: it draws from a generator of its own, {_UNREPEATABLE}, or draw from a "
                "parameter `*, rng: opserve.Random`"
            )
        _states_of(env, states)
        if not all(map(_are_near, recording.outputs, self._run(env, inputs))):
            raise PluginFailed(
                f"{definition_of(self._operator.function)}: two runs of it give different results, "
                f"{_UNREPEATABLE}"
            )
        return recording

    def run_inner(
        self, env: EnvArguments, inputs: Sequence[Array], chain: Chain, added: Mapping[str, Array]
    ) -> Sequence[Array]:
        recording = self._kept(inputs) or self._recorded_again(env, inputs)
        recording.is_used = True
        if isinstance(recording.program, OpserveError):
            raise recording.program
        if isinstance(chain[0], Jvp) and recording.program.has_arbitrary_phases:
            self.run_inner(env, inputs, *backward_chain(chain[0].wrt, any_weights(recording.outputs)))
        known = {
            f"\0value {at}": x
            for at, x in enumerate(x for step in recording.program.steps for x in step.results)
        }
        program = transformed(recording.program, chain).given(known)
        program.check_memory("for the gradient of its recording")
        given = {name: added.get(name, x.contents) for name, x in program.inputs.items()}
        return [*map(np.array, Interpreted(program)(given, Context(engine=engine_of(env))))]


def _states_of(env: EnvArguments, earlier: Sequence[Any] = ()) -> list[Any]:
    """Those of its seeded generators, which are first put back if `earlier` ones are given."""
    for generator, state in zip(env.resource, earlier, strict=False):
        generator.bit_generator.state = state
    return [generator.bit_generator.state for generator in env.resource]


def _are_near(first: Array, second: Any) -> bool:
    """A recording adds up in another order than NumPy, and an iteration may then stop a step sooner."""
    second = np.asarray(second)
    if first.shape != second.shape or not is_floating(first):
        return bool(np.array_equal(first, second))
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return bool(np.allclose(first, second, 0, scale * np.finfo(first.dtype).eps ** (1 / 3), equal_nan=True))
