"""What `@op(trace=True)` makes of a user's function: a program if it can be traced, and else one step."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opserve.base.arrays import Array, is_text
from opserve.base.errors import OpserveError, PluginFailed, note_fallback
from opserve.base.limits import limits
from opserve.base.progress import Progress
from opserve.base.specs import byte_count
from opserve.base.text import refusal_of_text
from opserve.composites.base import Composite, FunctionComposite
from opserve.composites.by_value import ByValue
from opserve.composites.control.following.hooks import Control, Lessons, attempts
from opserve.expr.nodes import Undecidable
from opserve.operators.base import EnvArguments
from opserve.operators.call import Call
from opserve.operators.function import FunctionOperator, as_list
from opserve.operators.purposes import is_second_try, purpose
from opserve.operators.resources import Random, TempSpace
from opserve.operators.solver import Solver
from opserve.program.form import Program, Symbol, needed, new_step
from opserve.program.routines import Report
from opserve.tracing.draws import Draws
from opserve.tracing.expansion import Expansion
from opserve.tracing.owners import definition_of
from opserve.tracing.python.barring import barred
from opserve.tracing.python.captures import Captures
from opserve.tracing.python.following import Following
from opserve.tracing.stand_in import StandIn, apply, as_stand_in, is_traced
from opserve.tracing.trace import TooLong, Trace, Untraceable, current_trace, following
from opserve.tracing.user_code import is_lasting, trace_users_code

_SETTINGS_KEPT = 1024
_MOST_STRAIGHT = 4000  # steps; more take longer to compile than most calls would ever save
_MOST_UNROLLED = 200  # steps, where a loop can be native instead
_MOST_AWAITED = 4000  # steps, beside loops and branches, that a call or an inference waits for
_MOST_SLOW, _SMALL_STEP = 40, 4096  # steps, and bytes
# What it has captured may change now and then. If it does so in most calls, tracing it each time is no use.
_CHANGE, _RESTLESS = 16, 128


class TracedOperator(FunctionComposite):
    """A registered shape rule or backward wins over what the trace gives."""

    def __init__(self, function: Callable[..., Any], name: str, **definition: Any) -> None:
        super().__init__(function, name, **definition)
        if TempSpace in self._schema.resources.values():
            raise TypeError(f"operator {name!r}: a traced function needs no TempSpace; its memory is planned")
        self._found_pure: set[Any] = set()  # under these kwargs and modes
        self._captures: Captures | None = None
        self._not_run: dict[Any, tuple[int, str]] = {}  # from what size on a run is by value, and why
        self._changes = self._unrest = 0
        self.has_loss_layer = False  # in any trace so far
        self._draws = Random in self._schema.resources.values()

    @property
    def differentiates_expansion(self) -> bool:  # type: ignore[override]
        return not self._gradients

    def inlines(self, env: EnvArguments) -> bool:
        return not self._gradients and super().inlines(env)

    def is_its_trace(self, call: Call, inputs: Sequence[Array]) -> bool:
        """Whether nothing is to be checked around its plan: no rule, states, draws, text or absent input."""
        is_plain = not (self._shape_rule or self._signature or call.aux or call.texts or self._draws)
        return (
            is_plain
            and len(inputs) == len(call.inputs)
            and all(type(x) is np.ndarray and x.dtype.kind in "biufc" for x in inputs)
        )

    def generation(self) -> Hashable:
        if is_second_try.get() and not self._draws:  # the tiers draw differently
            return None
        if self._captures and (not self._captures.is_complete or self._captures.hold()):
            self._unrest = max(self._unrest - 1, 0)
        else:
            self._captures, self._changes = Captures(self.function), self._changes + 1
            self._unrest = min(self._unrest + _CHANGE, 2 * _RESTLESS)
        return self._changes if self._unrest <= _RESTLESS else None

    def results_of(self, function: Callable[..., Any], env: EnvArguments, inputs: Sequence[Any]) -> list[Any]:
        """Call it, or its followed copy, on arrays or stand-ins."""
        values = self._by_parameter(env, inputs)
        values = {
            x: Draws() if kind is Random else _reported for x, kind in self._schema.resources.items()
        } | values
        result = self._forward.calling(function)(env.kwargs, values)
        results = [result] if type(result) is list and len(self._outputs) == 1 else as_list(result)
        if len(results) != len(self._outputs):
            raise PluginFailed(f"returned {len(results)} result(s) for the outputs {self._outputs}")
        return [
            x if dtype is None else (as_stand_in if is_traced(x) else np.asarray)(x).astype(dtype, copy=False)
            for x, dtype in zip(results, self._dtypes, strict=True)
        ]

    def run_body(self, env: EnvArguments, inputs: Sequence[Any]) -> list[StandIn]:
        user = following() or Following(current_trace(), None)
        user.include(self.function)
        return [*map(as_stand_in, self.results_of(user.call(self.function), env, inputs))]

    def expand(self, env: EnvArguments, inputs: Sequence[Symbol | None]) -> Expansion:
        call: Call = env.call  # type: ignore[attr-defined]
        given = [x for x in inputs if x is not None]
        has_names = all(x.is_given for x in given) and not all(x.is_static for x in given)
        try:
            expansion = self._traced(env, inputs)
            if has_names and not (expansion.program or expansion.wanted):
                raise Untraceable(
                    f"{definition_of(self.function)}: it needs its sizes as numbers, and they vary"
                )
            return expansion
        except (Untraceable, TooLong) as refusal:
            if has_names and (self._draws or purpose.get() != "run"):  # only a run is as quick by value
                raise Undecidable(str(refusal)) from refusal
            dtypes = [None if x is None else x.dtype for x in inputs]
            if any(is_text(x) and at not in call.texts for at, x in enumerate(dtypes)):
                raise refusal_of_text(call.inputs, dtypes, refusal) from refusal
            note_fallback(f"{self.name} runs by value", str(refusal))
            whole = Call(ByValue(call, str(refusal)), {}, is_train=env.is_train)
            likes = self._likely(env, inputs) or [Symbol(None, None)] * len(whole.outputs)
            step = new_step(whole, inputs, likes, None)
            named = {str(place): x for place, x in enumerate(inputs) if x is not None}
            return Expansion([*inputs], Program(named, [step], step.outputs), reason=str(refusal))

    def _likely(self, env: EnvArguments, inputs: Sequence[Symbol | None]) -> list[Symbol] | None:
        """The outputs of a function that runs by value, if its printing, its draws or its roots are why."""
        if purpose.get() != "infer" or self.generation() is None or not self._captures.is_complete:  # type: ignore[union-attr]
            return None
        try:
            return self._whole(env, inputs, self._captures, False, only_shapes=True).outputs  # type: ignore[arg-type]
        except OpserveError:  # a run will tell them, or what is wrong
            return None

    def _traced(self, env: EnvArguments, inputs: Sequence[Symbol | None]) -> Expansion:
        place, generation, captures = definition_of(self.function), self.generation(), self._captures
        if generation is None and is_second_try.get():
            raise Untraceable(f"{place}: a compiled step has failed for these values")
        assert captures is not None
        if generation is None or not captures.is_complete:
            problem = (
                "changes from call to call" if captures.is_complete else "is too much to compare at each call"
            )
            raise Untraceable(f"{place}: what it has captured {problem}")

        settings = hash((repr(env.kwargs), env.is_train))
        given = [x for x in inputs if x is not None]
        kind, size = (
            (settings, generation, *((len(x.shape or ()), x.dtype) for x in given)),
            byte_count(given),
        )
        is_run = purpose.get() == "run" and all(x.is_static for x in given) and not self._draws
        if is_run and kind in self._not_run and size >= self._not_run[kind][0]:
            raise Untraceable(self._not_run[kind][1])
        try:
            expansion = self._whole(env, inputs, captures, settings not in self._found_pure)
        except (Untraceable, TooLong) as refusal:
            if is_run and is_lasting(refusal) and len(self._not_run) < _SETTINGS_KEPT:
                self._not_run[kind] = size, str(refusal)
            raise
        if is_run and _is_quicker_in_numpy(expansion):
            raise Untraceable(f"{place}: many of its steps are small, and have no kernel")
        if not captures.hold():
            raise Untraceable(f"{place}: it changes what it has captured")
        drawing = [x.call.operator.name for x in expansion.steps if x.call.is_random]
        if drawing and not self._draws:
            raise Untraceable(
                f"{place}: it calls {drawing[0]}, which is random; give it `*, rng: opserve.Random`"
            )
        if expansion.outputs is not None and len(self._found_pure) < _SETTINGS_KEPT:
            self._found_pure.add(settings)
        return expansion

    def _whole(
        self,
        env: EnvArguments,
        inputs: Sequence[Symbol | None],
        captures: Captures,
        is_first: bool,
        only_shapes: bool = False,
    ) -> Expansion:
        """Straight steps fuse best, so loops are unrolled if they are short and no value steers them."""

        def attempt(most: int, control: Control | None = None) -> Expansion:
            with Trace(env.is_train, most_steps=min(most, limits.nodes)) as trace:
                user = Following(trace, captures, reads_live=purpose.get() != "export")
                user.only_shapes = only_shapes
                user.control, tensors = control, [symbol and StandIn.of_input(symbol) for symbol in inputs]
                try:
                    results = _with_unused_checks(trace, barred(inputs, self.run_body(env, tensors)))
                except Undecidable:
                    if control or not (expansion := Expansion.of(trace, inputs, None)).wanted:
                        raise
                    return expansion
                user.finish()
                self.has_loss_layer |= user.has_loss_layer
                results = [
                    *(control.checked(results) if control else results),
                    *tensors[len(self.list_arguments(env)) :],
                ]
                return Expansion.of(trace, inputs, [x.symbol for x in results if x is not None])

        def traced(attempt: Callable[[], Expansion], is_first: bool = False) -> Expansion:
            return trace_users_code(self.function, attempt, inputs, is_first)

        is_native = purpose.get() in ("run", "derive") and not self._draws
        straight: Expansion | Untraceable | TooLong
        try:
            straight = traced(partial(attempt, _MOST_UNROLLED if is_native else _MOST_STRAIGHT), is_first)
            if straight.program or straight.wanted:
                return straight
        except (Untraceable, TooLong) as refusal:
            straight = refusal
        if self._draws:  # the tiers draw differently, so a run and its derivative must have the same one
            if isinstance(straight, Expansion):
                return straight
            raise straight
        most = _MOST_AWAITED if purpose.get() in ("run", "infer") else limits.nodes
        try:
            return traced(partial(attempts, partial(attempt, most), inputs, Lessons()), is_first)
        except (Untraceable, TooLong):
            if isinstance(straight, Expansion):
                return straight  # with numbers for its sizes, it may do
            if isinstance(straight, TooLong) and (is_native or most > _MOST_AWAITED):
                return traced(partial(attempt, most))
            raise

    def declare_backward_dependency(self, env: EnvArguments, *names: list[str]) -> Sequence[str] | None:
        base: Any = FunctionOperator if self._gradients else Composite
        return base.declare_backward_dependency(self, env, *names)  # type: ignore[no-any-return]

    def backward(self, env: EnvArguments, *tensors: Sequence[Array]) -> Sequence[Array | None]:
        base: Any = FunctionOperator if self._gradients else Composite
        return base.backward(self, env, *tensors)  # type: ignore[no-any-return]


def _reported(done: Any, total: Any = None) -> None:
    """`Progress`, for a function that may be being traced. A graph has no node for it."""
    user = following()
    if not user or current_trace().on_values is not None:
        Progress()(done, total)
    elif purpose.get() in ("run", "derive") and (not user.control or user.control.is_native):
        numbers = [
            as_stand_in(x).astype("float64").symbol for x in (done, math.nan if total is None else total)
        ]
        current_trace().add(call := Report(), numbers, call.specs)


def _is_quicker_in_numpy(expansion: Expansion) -> bool:
    """A step without a kernel takes ten times as long to call as NumPy's own function does."""
    slow = [
        step
        for step in expansion.steps
        if not step.outputs[0].is_known
        and (
            step.op == "np::checked" or any(x.dtype is not None and x.dtype.kind == "c" for x in step.outputs)
        )
    ]
    outputs = [x for step in expansion.steps for x in step.outputs]
    return len(slow) > _MOST_SLOW and byte_count(outputs) < _SMALL_STEP * len(outputs)


def _with_unused_checks(trace: Trace, outputs: list[Any]) -> list[Any]:
    """`math.log(-1.0)` raises even if nothing reads its result."""
    checks = [step for step in trace.steps if step.op == "np::checked"]
    used = set(needed(trace.steps, [y.symbol for y in outputs])[0]) if checks else ()
    for step in (x for x in checks if x not in used):
        outputs = [apply("np::checked", y, StandIn(step.reads[1]), **step.call.kwargs) for y in outputs]
    return outputs


def why_by_value(call: Call, inputs: Sequence[Any]) -> str:
    """For a traced operator on inputs of these shapes and dtypes: empty if it is compiled whole."""
    assert isinstance(call.own, TracedOperator)
    with Solver() as solver:
        symbols = [None if x is None else Symbol(solver.take(x.shape), x.dtype) for x in inputs]
        return call.guard(call.own.expand, call.env, symbols).reason
