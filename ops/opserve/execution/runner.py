"""Running a graph or an operator on a device, as it is or transformed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from opserve.base.arrays import Array, DType, shown
from opserve.base.bare import Bare, settle_named
from opserve.base.errors import InvalidInput
from opserve.base.specs import Spec, differ
from opserve.execution.plan_cache import PlanCache, Planned
from opserve.execution.stages import CallStage, Stage
from opserve.operators.call import Call
from opserve.operators.resources import choose_seed
from opserve.program.form import Program
from opserve.program.routines import paused
from opserve.transforms import derivatives, mapping  # noqa: F401 (they register their links)
from opserve.transforms.chain import Chain, Pick, Vjp, transformed
from opserve.transforms.quantizing import straight_through
from opserve.wire.calling import Outcome

Vet: TypeAlias = Callable[[list[Spec]], None]  # may refuse results by their specs, before any is computed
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


class Reached(NamedTuple):
    """A last stage, and what the earlier ones have left for it."""

    planned: Planned
    tensors: Mapping[str, Array]
    seed: int | None  # if one has been used


def accept(results: list[Spec]) -> None:
    pass


def signature(tensors: Iterable[Any]) -> tuple[Any, ...]:
    return tuple([(x.shape, x.dtype) for x in tensors])


class Runner:
    """A subclass makes the first stage. Safe to call from several threads."""

    variables: Mapping[str, DType | None] = {}  # each with the dtype that it is meant to have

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
        reached = self.reach(self.settled(inputs), request, seed, timings, vet)
        return self._finish(reached.planned, reached, seed, timings)

    def begin(self, inputs: Mapping[str, Array], request: Request, vet: Vet = accept) -> Planned:
        """The first stage. Nothing runs."""
        key = (frozenset([(name, array.shape, array.dtype) for name, array in inputs.items()]), request)
        return self.plans.find(
            key, lambda: self._forward(self._first_stage(inputs, request), inputs, request, vet)
        )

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
        while not (stage := planned.stage).is_last:
            if planned.is_random:
                seed = used = choose_seed(seed)
            results = self._backend.run(planned.plan, tensors, used, profile)
            tensors = {**tensors, **dict(zip(stage.handed_on, results, strict=True))}
            planned = self._next_stage(stage, results, inputs, request, vet)
        return Reached(planned, tensors, used)

    def _next_stage(self, stage: Stage, results: list[Array], *rest: Any) -> Planned:
        wanted = stage.wanted(results)
        kind = (stage, *((x.shape, x.tobytes()) for x in wanted.values()))

        def trace(tensors: Sequence[Any]) -> Stage:
            return stage.after([wanted.get(place, x) for place, x in enumerate(tensors)])

        key = (kind, signature(results))
        return self.plans.find(key, lambda: self._forward(self._traced(kind, results, trace), *rest))

    def _forward(self, stage: Stage, inputs: Mapping[str, Array], request: Request, vet: Vet) -> Planned:
        if stage.is_last and request.wrt is not None:
            return Planned(stage, None, stage.whole.is_random, [])
        return self._planned(stage, stage.program(), inputs, vet if stage.is_last else accept)

    def _planned(self, stage: Stage, program: Program, inputs: Mapping[str, Array], vet: Vet) -> Planned:
        vet([symbol.spec for symbol in program.results])
        fixed = {name: array for name, array in self.parameters.items() if name not in inputs}
        return Planned(stage, self._backend.plan(program, fixed), program.is_random, [*program.states])

    def derive(
        self,
        reached: Reached,
        chain: Chain,
        more: Mapping[str, Array],
        seed: int | None,
        profile: Profile = None,
        vet: Vet = accept,
    ) -> Outcome:
        """Run the last stage, transformed. `more` has the inputs that the chain adds, or gives rows."""
        stage, tensors = reached.planned.stage, {**reached.tensors, **more}

        def make() -> Planned:
            program = transformed(straight_through(stage.whole), chain).given(stage.carried)
            for name in program.inputs.keys() & more.keys():  # kernels trust these
                if (wanted := program.inputs[name]).spec != (more[name].shape, more[name].dtype):
                    given = f"{shown(more[name].dtype)} {more[name].shape}"
                    raise InvalidInput(
                        f"a derivative needs {shown(wanted.dtype)} {wanted.shape}, got {given}"
                    )
            return self._planned(stage, program, tensors, vet)

        planned = self.plans.find((stage, chain, signature(more.values())), make)
        return self._finish(planned, reached._replace(tensors=tensors), seed, profile)

    def pause(
        self, reached: Reached, link: Vjp, seed: int | None
    ) -> tuple[Outcome, Callable[..., Outcome]] | None:
        """Forward, and a function that takes the seeds of `link`, and goes on from there, once."""
        stage, tensors = reached.planned.stage, reached.tensors
        if not isinstance(self._backend, Pausing):
            return None

        def make() -> Planned:
            whole, count = straight_through(stage.whole), len(link.seeds)
            program = transformed(whole, (link, Pick(range(count, count + len(link.wrt)), with_states=True)))
            program = Program(
                program.inputs, _joined(whole.steps, program.steps), program.outputs, program.states
            )
            program = paused(
                program, whole.results, {x: program.inputs[x] for x in link.seeds if x is not None}
            )
            return self._planned(stage, program.given(stage.carried), tensors, accept)

        planned = self.plans.find((stage, link), make)
        seed = choose_seed(reached.seed if seed is None else seed) if planned.is_random else reached.seed
        results, resume = self._backend.run_to_pause(planned.plan, tensors, seed)
        forward = self._outcome(planned, tensors, results, seed)
        return forward, lambda out_grads: self._outcome(planned, tensors, resume(out_grads), seed)

    def _finish(self, planned: Planned, reached: Reached, seed: int | None, profile: Profile) -> Outcome:
        used = reached.seed
        if used is None and planned.is_random:
            used = choose_seed(seed)
        results = self._backend.run(planned.plan, reached.tensors, used, profile)
        return self._outcome(planned, reached.tensors, results, used, profile)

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


def _joined(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [*dict.fromkeys([*first, *second])]


class CallRunner(Runner):
    """For one call, whose inputs have its operator's names for them."""

    def __init__(self, call: Call, backend: Backend, expands: bool) -> None:
        super().__init__(backend, {})
        self.call, self._expands = call, expands

    def _first_stage(self, inputs: Mapping[str, Array], request: Request) -> Stage:
        return CallStage(self.call, inputs, self._expands, request.wrt is not None)
