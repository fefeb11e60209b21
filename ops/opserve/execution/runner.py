"""Running a graph or an operator on a device, as it is or transformed."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import repeat
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from opserve.base.arrays import Array, DType, shown
from opserve.base.bare import Bare, settle_named
from opserve.base.budget import Cache, Cost
from opserve.base.errors import InvalidInput, OpserveError, PluginFailed, note_fallback
from opserve.base.specs import Spec, differ
from opserve.execution.plan_cache import MAX_PLANS, Forgotten, Making, NeedsNumbers, PlanCache
from opserve.execution.shelf import Shelf
from opserve.execution.stage_jobs import FirstStage, NextStage
from opserve.execution.stages import CallStage, Stage
from opserve.expr.nodes import current_sizes
from opserve.expr.sizes import filled
from opserve.operators.call import Call
from opserve.operators.purposes import is_second_try
from opserve.operators.resources import choose_seed
from opserve.operators.shapes import Dim
from opserve.program.form import Program, Symbol
from opserve.program.routines import paused, with_live_inputs
from opserve.transforms import derivatives, mapping  # noqa: F401 (they register their links)
from opserve.transforms.chain import Chain, Map, Pick, Vjp, transformed
from opserve.transforms.quantizing import straight_through
from opserve.wire.calling import Outcome

_BYTES_PER_STEP = 2048

T = TypeVar("T")
Vet: TypeAlias = Callable[[Sequence[Any]], None]  # may refuse results by their specs, before any is computed
Resume: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # from the outputs' gradients to the results
Profile: TypeAlias = list[dict[str, Any]] | None


class Backend(Protocol):
    """One graph's place on a device. Arrays go in and come out on the host."""

    takes_names: bool  # whether it plans for named sizes

    @property
    def identity(self) -> str | None:
        """All that its plans depend on, if they can be kept on disk."""

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> Any:
        """Something with the `program`, and the `arrays` that it has made and holds. With names, it runs
        `at` their numbers."""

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


class Planned(NamedTuple):
    stage: Stage
    plan: Any  # None for the last stage of a derivative, which runs only once it is transformed
    is_random: bool
    states: list[str]  # whose values end its results
    live: Mapping[str, Array] = {}  # further inputs of the plan
    sizes: Mapping[str, int] = {}  # the numbers of the names among its sizes

    def at(self, sizes: Mapping[str, int]) -> "Planned":
        return Planned(self.stage, self.plan and self.plan.at(sizes), *self[2:-1], sizes)

    def sized(self, symbol: Symbol) -> Symbol:
        """With numbers for its sizes."""
        return Symbol(filled(symbol.shape, self.sizes), symbol.dtype) if self.sizes else symbol

    def given(self, tensors: Mapping[str, Array]) -> Mapping[str, Array]:
        return {**tensors, **self.live} if self.live else tensors

    def cost(self) -> Cost:
        steps = len(self.stage.whole.steps) + (len(self.plan.program.steps) if self.plan else 0)
        return Cost(_BYTES_PER_STEP * steps, [*self.stage.arrays, *(self.plan.arrays if self.plan else ())])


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


class Runner:
    """A subclass makes the first stage. Safe to call from several threads."""

    variables: Mapping[str, DType | None] = {}  # each with the dtype that it is meant to have
    varying_axes: Collection[tuple[str, int]] = ()  # of the inputs, as they are declared
    _identity: str | None = None  # in any process, if its plans are worth keeping
    _watched: Sequence[Any] = ()  # the operators that have a `generation`

    def __init__(self, backend: Backend, parameters: Mapping[str, Array]) -> None:
        self._backend, self.parameters, self.plans = (
            backend,
            parameters,
            PlanCache[Planned](backend.takes_names),
        )
        self._reads_shelves = True

    def first_stage(self, inputs: Mapping[str, Any], request: Request) -> Stage:
        """From the inputs' specs."""
        raise NotImplementedError

    def shelf(self, after: str | None, request: Request, kind: Any) -> Shelf | None:
        """For the first stage, or for those after another."""
        if request.wrt is not None or not self._backend.identity or not (identity := after or self._identity):
            return None
        return Shelf((identity, self._backend.identity, request, kind), self._reads_shelves)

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
            return self.again(error, self.execute, inputs, outputs, is_train, seed, profile, vet)

    def again(self, error: OpserveError, action: Callable[..., T], *arguments: Any) -> T:
        """A second try, where there is another way.

        Where a compiled step fails, Python may have a result, such as a long integer. If not, its error has
        the user's line, and the values in its message.
        """
        if isinstance(error, Forgotten):
            self._reads_shelves, self.plans = False, PlanCache(self.plans.takes_names)
            return action(*arguments)
        if isinstance(error, NeedsNumbers):
            earlier, self.plans, self._reads_shelves = self.plans, PlanCache(takes_names=False), False
            try:
                result = action(*arguments)
            except OpserveError:
                self.plans = earlier  # the names weren't at fault
                raise
            note_fallback("it is planned again for each size", str(error))
            return result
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
        if self._watched:
            request = request._replace(generations=tuple([x.generation() for x in self._watched]))
        return self._vetted(self.plans.find(FirstStage(self, inputs, request, vet)), vet)

    def _vetted(self, planned: Planned, vet: Vet) -> Planned:
        if vet is not accept and planned.plan and planned.stage.is_last:
            vet([*map(planned.sized, planned.stage.whole.results)])
        return planned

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
            planned = self._vetted(
                self.plans.find(NextStage(self, planned, results, inputs, request, vet)), vet
            )

    def planned_for(self, stage: Stage, inputs: Mapping[str, Any], request: Request, vet: Vet) -> Planned:
        if stage.is_last and request.wrt is not None:
            return Planned(stage, None, stage.whole.is_random, [])
        if stage.is_last and not current_sizes.get():
            vet(stage.whole.results)
        return self._planned(stage, stage.program(), inputs)

    def _planned(self, stage: Stage, program: Program, inputs: Mapping[str, Any]) -> Planned:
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
        counts = tuple([link.count for link in chain if type(link) is Map])

        def with_counts(dims: Iterable[Dim]) -> Chain:
            sizes = iter(dims)
            return tuple([replace(link, count=next(sizes)) if type(link) is Map else link for link in chain])

        def make(dims: Sequence[Dim]) -> Planned:
            program = transformed(straight_through(stage.whole), with_counts(dims)).given(stage.carried)
            return self._planned(stage, program, tensors)

        kind = (stage, with_counts(repeat(0)) if counts else chain)
        planned = self.plans.find(Making(make, kind, counts, reached.planned.sizes))
        for name, x in more.items():  # kernels trust these
            symbol = planned.plan.program.inputs.get(name)
            if symbol and (wanted := planned.sized(symbol)).spec != (x.shape, x.dtype):
                given = f"{shown(x.dtype)} {x.shape}"
                raise InvalidInput(f"a derivative needs {shown(wanted.dtype)} {wanted.shape}, got {given}")
        used = reached.seed if reached.seed is None or seed is None else seed
        return self._finish(Reached(planned, tensors, used), profile)

    def pause(self, inputs: Mapping[str, Array], request: Request, seed: int | None) -> Pause | None:
        """Forward, in a plan that goes on to backward. None if there is no such plan on this device."""
        backend, wrt = self._pausing, request.wrt or ()
        kind = (request, *[(name, x.shape, x.dtype) for name, x in inputs.items()])
        if backend is None or self._unless_refused(kind, partial(self.begin, inputs, request)) is None:
            return None
        last, tensors, seed = self.reach(inputs, request, seed)
        stage, whole = last.stage, last.stage.whole
        pairs = zip(whole.outputs, stage.needs_gradients, strict=True)
        specs = [last.sized(y).spec if is_needed else None for y, is_needed in pairs]

        def make(dims: Sequence[Dim]) -> Planned:
            program, count = straight_through(whole), len(specs)
            seeds = tuple(spec and f"\0gradient {at}" for at, spec in enumerate(specs))
            rest = transformed(
                program, (Vjp(wrt, seeds), Pick(range(count, count + len(wrt)), with_states=True))
            )
            made = {x for step in rest.steps for x in step.outputs}
            both = replace(
                rest, steps=[*rest.steps, *(x for x in program.steps if made.isdisjoint(x.outputs))]
            )
            program = paused(both, program.results, {x: rest.inputs[x] for x in seeds if x is not None})
            return self._planned(stage, program.given(stage.carried), tensors)

        find = partial(self.plans.find, Making(make, (stage, wrt), (), last.sizes))
        if (planned := self._unless_refused((stage, wrt), find)) is None:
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
                return make()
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

    def first_stage(self, inputs: Mapping[str, Any], request: Request) -> Stage:
        return CallStage(self.call, inputs, self._expands, request.wrt is not None)
