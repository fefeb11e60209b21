"""Running a graph on a device: forward, or with its gradients."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, runtime_checkable
from weakref import WeakKeyDictionary

from opserve.base.arrays import Array, DType
from opserve.base.bare import Bare, settle_like, settle_named
from opserve.base.errors import OpserveError
from opserve.base.specs import Spec, differ
from opserve.graph.containers import require_tensors
from opserve.graph.general import GeneralStages
from opserve.graph.gradient import gradient_program, paused_program, usual_out_grads
from opserve.graph.graph import Graph
from opserve.graph.interface import input_dtypes
from opserve.graph.plan_cache import PlanCache, Planned
from opserve.graph.program import Program
from opserve.graph.stages import Stage
from opserve.operators.resources import choose_seed
from opserve.wire.calling import Outcome

Vet: TypeAlias = Callable[[list[Spec]], None]  # may refuse results by their specs, before any is computed
Resume: TypeAlias = Callable[[Sequence[Array]], list[Array]]  # from the outputs' gradients to the results
Profile: TypeAlias = list[dict[str, Any]] | None


class Backend(Protocol):
    """One graph's place on a device. Arrays go in and come out on the host."""

    def plan(self, program: Program, parameters: Mapping[str, Array]) -> Any:
        """Something with the `program`, and the `arrays` that it has made and holds."""

    def run(
        self,
        plan: Any,
        inputs: Mapping[str, Array],
        out_grads: Sequence[Array],
        seed: int | None,
        profile: Profile,
    ) -> list[Array]: ...


@runtime_checkable
class Pausing(Protocol):
    """A back end that can keep a run's memory from forward to backward."""

    def run_to_pause(
        self, plan: Any, inputs: Mapping[str, Array], seed: int | None
    ) -> tuple[list[Array], Resume]: ...


class Engine:
    """Runners for the graphs that operators hold, each on a back end of its own."""

    def __init__(self, new_backend: Callable[[], Backend]) -> None:
        self._new_backend = new_backend
        self._runners: WeakKeyDictionary[Graph, Runner] = WeakKeyDictionary()

    def __call__(self, graph: Graph) -> "Runner":
        return self._runners.get(graph) or self._runners.setdefault(
            graph, Runner(graph, self._new_backend(), is_inner=True)
        )


def _signature(tensors: Any) -> tuple[Any, ...]:
    return tuple([x if x is None else (x.shape, x.dtype) for x in tensors])


def _accept(results: list[Spec]) -> None:
    pass


class Runner:
    """Safe to call from several threads."""

    def __init__(self, graph: Graph, backend: Backend, is_inner: bool = False) -> None:
        """An inner graph is an operator's, and may give it sequences and optionals."""
        self.graph, self._backend, self._is_inner = graph.copy(), backend, is_inner
        self._parameters = self.graph.parameters()
        self.plans, self._general = PlanCache(), GeneralStages()

    @cached_property
    def variables(self) -> dict[str, DType | None]:
        """Each with the dtype that it is meant to have."""
        return input_dtypes(self.graph)

    def settled(self, inputs: Mapping[str, Any]) -> Mapping[str, Array]:
        """The inputs, with a dtype for any bare numbers."""
        if Bare not in map(type, inputs.values()):
            return inputs
        return settle_named(inputs, self.variables)

    def execute(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        backward: tuple[Sequence[Array], Sequence[str]] | None = None,
        profile: bool = False,
        vet: Vet = _accept,
    ) -> Outcome:
        """`backward` has the outputs' gradients, and the names whose gradients are wanted."""
        inputs, used_seed = self.settled(inputs), None
        timings: Profile = [] if profile else None
        planned = self.first_stage(
            inputs, outputs, is_train, None if backward is None else tuple(backward[1]), vet
        )
        tensors, out_grads = inputs, list[Array]()
        while not planned.stage.is_last:
            stage = planned.stage
            if planned.is_random:
                seed = used_seed = choose_seed(seed)
            handed_on = self._backend.run(planned.plan, tensors, (), used_seed, timings)
            tensors = {**tensors, **dict(zip(stage.handed_on, handed_on, strict=True))}
            planned = self._next_stage(stage, handed_on, inputs, backward is not None, vet)
        if backward is not None:
            stage, wrt = planned.stage, backward[1]
            out_grads = settle_like(backward[0], stage.output_specs)
            key = (stage, _signature(out_grads), tuple(wrt))
            planned = self.plans.find(key, partial(self._gradient, stage, inputs, out_grads, wrt, vet))
        used_seed = choose_seed(seed) if planned.is_random else used_seed
        results = self._backend.run(planned.plan, tensors, out_grads, used_seed, timings)
        return self._outcome(planned, planned.plan.program, inputs, results, used_seed, timings)

    def vjp(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        is_train: bool,
        seed: int | None,
        wrt: Sequence[str],
    ) -> tuple[Outcome, Callable[[Sequence[Array]], Outcome]]:
        """Forward, and a function for backward. Where it can, that goes on from what forward has left."""
        waiting: dict[str, Resume] = {}  # backward overwrites what forward has left
        planned = self._paused(inputs, outputs, is_train, tuple(wrt))
        if planned and isinstance(self._backend, Pausing):
            seed = choose_seed(seed) if planned.is_random else None
            results, waiting["once"] = self._backend.run_to_pause(planned.plan, inputs, seed)
            forward = self._outcome(planned, planned.stage.ends, inputs, results, seed)
        else:
            forward = self.execute(inputs, outputs, is_train, seed)

        def backward(out_grads: Sequence[Array]) -> Outcome:
            is_usual = planned and _signature(out_grads) == _signature(usual_out_grads(planned.stage))
            if planned and is_usual and (resume := waiting.pop("once", None)):
                return self._outcome(planned, planned.plan.program, inputs, resume(out_grads), forward.seed)
            return self.execute(inputs, outputs, is_train, forward.seed, (out_grads, wrt))

        return forward, backward

    def _paused(
        self, inputs: Mapping[str, Array], outputs: Sequence[str] | None, is_train: bool, wrt: tuple[str, ...]
    ) -> Planned | None:
        """None too if there is no gradient, which is for backward to tell."""

        def make() -> Planned:
            return self._planned(stage, paused_program(self.graph, stage, inputs, wrt), inputs, _accept)

        with suppress(OpserveError):
            stage = self.first_stage(inputs, outputs, is_train, wrt, _accept).stage
            if stage.is_last and isinstance(self._backend, Pausing):
                return self.plans.find((stage, "paused"), make)
        return None

    def _outcome(
        self,
        planned: Planned,
        program: Program,
        inputs: Mapping[str, Array],
        results: Iterable[Array],
        seed: int | None,
        profile: Profile = None,
    ) -> Outcome:
        left = iter(results)
        outcome = Outcome(
            [next(left) for _ in program.outputs], planned.output_names, seed=seed, profile=profile
        )
        for name in program.states:
            state = next(left)
            if differ(inputs[name] if name in inputs else self._parameters[name], state):
                outcome.aux[name] = state
        outcome.grads = dict(zip(program.grads, left, strict=True))
        return outcome

    def first_stage(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        is_train: bool,
        wrt: tuple[str, ...] | None,
        vet: Vet,
    ) -> Planned:
        shapes = frozenset([(name, array.shape, array.dtype) for name, array in inputs.items()])
        key = (shapes, None if outputs is None else tuple(outputs), is_train, wrt)

        def trace(tensors: Sequence[Any]) -> Stage:
            stage = Stage(self.graph, dict(zip(inputs, tensors, strict=True)), outputs, is_train, wrt)
            if not self._is_inner:
                require_tensors(stage.heads)
            return stage

        def make() -> Planned:
            stage = self._general.stage((*inputs, *key[1:]), [*inputs.values()], trace)
            return self._forward(stage, inputs, wrt is not None, vet)

        return self.plans.find(key, make)

    def _next_stage(self, stage: Stage, results: list[Array], *request: Any) -> Planned:
        wanted = stage.wanted(results)
        kind = (stage, *((x.shape, x.tobytes()) for x in wanted.values()))

        def trace(tensors: Sequence[Any]) -> Stage:
            return stage.after([wanted.get(place, x) for place, x in enumerate(tensors)])

        def make() -> Planned:
            return self._forward(self._general.stage(kind, results, trace), *request)

        return self.plans.find((kind, _signature(results)), make)

    def _forward(self, stage: Stage, inputs: Mapping[str, Array], for_gradient: bool, vet: Vet) -> Planned:
        if stage.is_last and for_gradient:
            return Planned(stage, None, False, [])
        return self._planned(stage, stage.program(), inputs, vet if stage.is_last else _accept)

    def _gradient(
        self, stage: Stage, inputs: Mapping[str, Array], out_grads: Any, wrt: Any, vet: Vet
    ) -> Planned:
        return self._planned(stage, gradient_program(self.graph, stage, inputs, out_grads, wrt), inputs, vet)

    def _planned(self, stage: Stage, program: Program, inputs: Mapping[str, Array], vet: Vet) -> Planned:
        vet([program.specs[value] for value in program.results])
        fixed = {name: array for name, array in self._parameters.items() if name not in inputs}
        names = [value.name for value in stage.heads]
        return Planned(stage, self._backend.plan(program, fixed), program.is_random, names)
