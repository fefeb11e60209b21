"""Running a graph or an operator on a device, as it is or transformed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from opserve.base.arrays import Array, DType, shown
from opserve.base.bare import Bare, settle_named
from opserve.base.budget import Cache, Cost
from opserve.base.errors import InvalidInput, OpserveError, PluginFailed, note_fallback
from opserve.base.specs import Spec, differ
from opserve.execution.plan_cache import MAX_PLANS, PlanCache, Planned
from opserve.execution.stages import CallStage, Stage
from opserve.operators.call import Call
from opserve.operators.purposes import is_second_try, meant_to
from opserve.operators.resources import choose_seed
from opserve.program.form import Program
from opserve.program.routines import paused, with_live_inputs
from opserve.transforms import derivatives, mapping  # noqa: F401 (they register their links)
from opserve.transforms.chain import Chain, Pick, Vjp, transformed
from opserve.transforms.quantizing import straight_through
from opserve.wire.calling import Outcome

T = TypeVar("T")
Vet: TypeAlias = Callable[[Sequence[Any]], None]  # may refuse results by their specs, before any is computed
Resume: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # from the outputs' gradients to the results
Profile: TypeAlias = list[dict[str, Any]] | None


class Backend(Protocol):
    """One graph's place on a device. Arrays go in and come out on the host."""

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> Any:
        """Something with the `program`, and the `arrays` that it has made and holds."""

    def run(
        self, plan: Any, inputs: Mapping[str, Array], seed: int | None, profile: Profile
    ) -> list[Array]: ...


@runtime_checkable
class Pausing(Protocol):
    """A back end that can keep a run's memory from forward to backward."""

    def run_to_pause(
        self, plan: Any, inputs: Mapping[str, Array], seed: int | None
    ) -> tuple[list[Array], Resume]: ...


class Request(NamedTuple):
    """All but the inputs that decides the stages."""

    outputs: tuple[str, ...] | None = None
    is_train: bool = False
    wrt: tuple[str, ...] | None = None  # for a transform, what it differentiates by; their values aren't used
    has_backward: bool = False  # whether a loss head reads its label
    generations: tuple[Hashable, ...] = ()  # of what its traced operators have captured


class Reached(NamedTuple):
    """A last stage, and what the earlier ones have left for it."""

    planned: Planned
    tensors: Mapping[str, Array]
    seed: int | None  # if any stage draws


class Pause(NamedTuple):
    """A run that waits between forward and backward."""

    forward: Outcome
    specs: list[Spec | None]  # of the outputs' gradients that it waits for
    resume: Callable[[Sequence[Array]], Outcome]  # takes those, once


def accept(results: Sequence[Any]) -> None:
    pass


def signature(tensors: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.dtype) for x in tensors])


def _key(inputs: Mapping[str, Array], request: Request) -> Hashable:
    return frozenset([(name, array.shape, array.dtype) for name, array in inputs.items()]), request


class Runner:
    """A subclass makes the first stage. Safe to call from several threads."""

    variables: Mapping[str, DType | None] = {}  # each with the dtype that it is meant to have
    _watched: Sequence[Any] = ()  # the operators that have a `generation`

    def __init__(self, backend: Backend, parameters: Mapping[str, Array]) -> None:
        self._backend, self.parameters, self.plans = backend, parameters, PlanCache()

    def _first_stage(self, inputs: Mapping[str, Array], request: Request) -> Stage:
        raise NotImplementedError

    def _traced(
        self, kind: Hashable, tensors: Sequence[Any], trace: Callable[[Sequence[Any]], Stage]
    ) -> Stage:
        return trace(tensors)

    def settled(self, inputs: Mapping[str, Any]) -> Mapping[str, Array]:
        """The inputs, with a dtype for any bare numbers."""
        return settle_named(inputs, self.variables) if Bare in map(type, inputs.values()) else inputs

    def execute(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        profile: bool = False,
        vet: Vet = accept,
    ) -> Outcome:
        timings: Profile = [] if profile else None
        request = Request(None if outputs is None else tuple(outputs), is_train)
        try:
            return self._finish(self.reach(self.settled(inputs), request, seed, timings, vet), timings)
        except OpserveError as error:
            return self.by_value(error, self.execute, inputs, outputs, is_train, seed, profile, vet)

    def by_value(self, error: OpserveError, action: Callable[..., T], *arguments: Any) -> T:
        """Where a compiled step fails, Python may have a result, such as a long integer. If not, its error
        has the user's line, and the values in its message."""
        if not (error.is_a_primitives and self._watched) or is_second_try.get():
            raise error
        token = is_second_try.set(True)
        try:
            return action(*arguments)
        except PluginFailed as second:
            raise type(error)(str(second)) from second.__cause__
        finally:
            is_second_try.reset(token)

    def begin(self, inputs: Mapping[str, Array], request: Request, vet: Vet = accept) -> Planned:
        """The first stage. Nothing runs."""
        request = self._as_of_now(request)
        return self.plans.find(_key(inputs, request), lambda: self._first(inputs, request, vet))

    def _as_of_now(self, request: Request) -> Request:
        return (
            request._replace(generations=tuple([x.generation() for x in self._watched]))
            if self._watched
            else request
        )

    def _first(self, inputs: Mapping[str, Array], request: Request, vet: Vet = accept) -> Planned:
        with meant_to("derive" if request.wrt else "run"):
            return self._forward(self._first_stage(inputs, request), inputs, request, vet)

    def reach(
        self,
        inputs: Mapping[str, Array],
        request: Request,
        seed: int | None,
        profile: Profile = None,
        vet: Vet = accept,
    ) -> Reached:
        """Run every stage but the last."""
        planned, tensors, used = self.begin(inputs, request, vet), inputs, None
        while True:
            if planned.is_random:
                seed = used = choose_seed(seed)
            if (stage := planned.stage).is_last:
                return Reached(planned, tensors, used)
            results = self._backend.run(planned.plan, planned.given(tensors), used, profile)
            tensors = {**tensors, **dict(zip(stage.handed_on, results, strict=True))}
            planned = self._next_stage(stage, results, inputs, request, vet)

    def _next_stage(self, stage: Stage, results: list[Array], *rest: Any) -> Planned:
        wanted = stage.wanted(results)
        kind = (stage, *((x.shape, x.tobytes()) for x in wanted.values()))

        def trace(tensors: Sequence[Any]) -> Stage:
            with meant_to("derive" if rest[1].wrt else "run"):
                return stage.after([wanted.get(place, x) for place, x in enumerate(tensors)])

        key = (kind, signature(results))
        return self.plans.find(key, lambda: self._forward(self._traced(kind, results, trace), *rest))

    def _forward(self, stage: Stage, inputs: Mapping[str, Array], request: Request, vet: Vet) -> Planned:
        if stage.is_last and request.wrt is not None:
            return Planned(stage, None, stage.whole.is_random, [])
        if stage.is_last:
            vet(stage.whole.results)
        return self._planned(stage, stage.program(), inputs)

    def _planned(self, stage: Stage, program: Program, inputs: Mapping[str, Array]) -> Planned:
        fixed = {name: array for name, array in self.parameters.items() if name not in inputs}
        program, live = with_live_inputs(program)
        return Planned(stage, self._backend.plan(program, fixed), program.is_random, [*program.states], live)

    def derive(
        self,
        reached: Reached,
        chain: Chain,
        more: Mapping[str, Array],
        seed: int | None,
        profile: Profile = None,
    ) -> Outcome:
        """Run the last stage, transformed. `more` has the inputs that the chain adds, or gives rows.

        A `seed` takes the place of the one that it was reached with.
        """
        stage, tensors = reached.planned.stage, {**reached.tensors, **more}

        def make() -> Planned:
            program = transformed(straight_through(stage.whole), chain).given(stage.carried)
            for name in program.inputs.keys() & more.keys():  # kernels trust these
                if (wanted := program.inputs[name]).spec != (more[name].shape, more[name].dtype):
                    given = f"{shown(more[name].dtype)} {more[name].shape}"
                    raise InvalidInput(
                        f"a derivative needs {shown(wanted.dtype)} {wanted.shape}, got {given}"
                    )
            return self._planned(stage, program, tensors)

        planned = self.plans.find((stage, chain, signature(more.values())), make)
        used = reached.seed if reached.seed is None or seed is None else seed
        return self._finish(Reached(planned, tensors, used), profile)

    def pause(self, inputs: Mapping[str, Array], request: Request, seed: int | None) -> Pause | None:
        """Forward, in a plan that goes on to backward. None if there is no such plan on this device."""
        backend, wrt = self._pausing, request.wrt or ()
        request = self._as_of_now(request)
        first = partial(self._first, inputs, request)
        if backend is None or self._unless_refused(_key(inputs, request), first) is None:
            return None
        (stage, *_), tensors, seed = self.reach(inputs, request, seed)
        specs = [
            y.spec if x else None for y, x in zip(stage.whole.outputs, stage.needs_gradients, strict=True)
        ]

        def make() -> Planned:
            whole, count = straight_through(stage.whole), len(specs)
            seeds = tuple(spec and f"\0gradient {at}" for at, spec in enumerate(specs))
            rest = transformed(
                whole, (Vjp(wrt, seeds), Pick(range(count, count + len(wrt)), with_states=True))
            )
            both = replace(rest, steps=[*dict.fromkeys([*whole.steps, *rest.steps])])
            program = paused(both, whole.results, {x: rest.inputs[x] for x in seeds if x is not None})
            return self._planned(stage, program.given(stage.carried), tensors)

        if (planned := self._unless_refused((stage, wrt), make)) is None:
            return None
        live = {name: x.copy() for name, x in planned.live.items()}  # backward must see what forward saw
        results, resume = backend.run_to_pause(planned.plan, {**tensors, **live}, seed)
        forward = self._outcome(planned, tensors, results, seed)
        return Pause(forward, specs, lambda grads: self._outcome(planned, tensors, resume(grads), seed))

    @cached_property
    def _pausing(self) -> Pausing | None:
        return self._backend if isinstance(self._backend, Pausing) else None

    @cached_property
    def _refusals(self) -> Cache[str]:
        return Cache[str](lambda reason: Cost(len(reason)), MAX_PLANS)

    def _unless_refused(self, key: Hashable, make: Callable[[], Planned]) -> Planned | None:
        """Backward may lack a label or a rule where forward lacks nothing. It says so when it is called."""
        if self._refusals.get(key) is None:
            try:
                return self.plans.find(key, make)
            except InvalidInput as error:
                note_fallback("vjp runs forward alone", self._refusals.put(key, str(error)))
        return None

    def _finish(self, reached: Reached, profile: Profile) -> Outcome:
        planned, tensors, seed = reached
        results = self._backend.run(planned.plan, planned.given(tensors), seed, profile)
        return self._outcome(planned, tensors, results, seed, profile)

    def _outcome(
        self,
        planned: Planned,
        inputs: Mapping[str, Array],
        results: list[Array],
        seed: int | None,
        profile: Profile = None,
    ) -> Outcome:
        count = len(results) - len(planned.states)
        outcome = Outcome(results[:count], planned.stage.names, seed=seed, profile=profile)
        for name, state in zip(planned.states, results[count:], strict=True):
            if differ(inputs[name] if name in inputs else self.parameters[name], state):
                outcome.aux[name] = state
        return outcome


class CallRunner(Runner):
    """For one call, whose inputs have its operator's names for them."""

    def __init__(self, call: Call, backend: Backend, expands: bool) -> None:
        super().__init__(backend, {})
        self.call, self._expands = call, expands
        self._watched = [call.own] if call.own.generation else []

    def _first_stage(self, inputs: Mapping[str, Array], request: Request) -> Stage:
        return CallStage(self.call, inputs, self._expands, request.wrt is not None)
