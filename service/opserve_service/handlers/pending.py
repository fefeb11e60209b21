"""A forward call that has been read but not yet run, so that it may run alone or in a batch."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from opserve.base.arrays import Array
from opserve.base.specs import Spec
from opserve.execution.plan_cache import MAX_PLANS
from opserve.execution.runner import Request
from opserve.graph.inference import infer
from opserve.graph.nodes import upstream, with_inner
from opserve.operators.call import Call
from opserve_service.handlers import graphs, operators
from opserve_service.handlers.context import Context, Loaded
from opserve_service.handlers.jobs import Job
from opserve_service.handlers.padding import Padding


class PendingCall(Protocol):
    target: Any  # the operator, or the graph's record
    key: Hashable  # equal for calls that differ only in their inputs
    inputs: list[Array]
    output_names: list[str]
    paddings: Sequence[Padding | None]  # of its inputs; empty if none is padded

    def run(self, inputs: list[Array]) -> list[Array]:
        """The outputs for its own inputs, or for those of a batch."""

    def shapes_alone(self) -> list[Any] | None:
        """The shapes of its own outputs; None if it is a call that must run alone."""


class OperatorCall:
    def __init__(self, context: Context, job: Job, call: Call, inputs: list[Array]) -> None:
        self._context, self._job, self._call = context, job, call
        self.target, self.inputs, self.output_names = call.operator, inputs, call.outputs
        self.key: Hashable = call
        self.paddings: Sequence[Padding | None] = ()

    def run(self, inputs: list[Array]) -> list[Array]:
        return operators.run(self._context, self._job, self._call, inputs).outputs

    def shapes_alone(self) -> list[Any] | None:
        call = self._call
        if call.is_random or call.aux or call.is_train or any(x is None for x in self.inputs):
            return None
        return [spec.shape for spec in call.expect(self.inputs)]


class GraphCall:
    def __init__(
        self, context: Context, job: Job, loaded: Loaded, inputs: Mapping[str, Any], outputs: list[str] | None
    ) -> None:
        self._context, self._job, self._loaded, self._outputs = context, job, loaded, outputs
        self._named = dict(sorted(loaded.runner.settled(inputs).items()))
        self.target, self.inputs = loaded.record, list(self._named.values())
        self.output_names = loaded.graph.output_names if outputs is None else outputs
        self.key: Hashable = (loaded.record, tuple(self._named), tuple(self.output_names))
        self.paddings: Sequence[Padding | None] = ()
        if loaded.record.pad and loaded.record.batch_size > 1:
            self.paddings = [*map(loaded.paddings.get, self._named)]

    def run(self, inputs: list[Array]) -> list[Array]:
        named = dict(zip(self._named, inputs, strict=True))
        return graphs.run(self._context, self._job, self._loaded, named, outputs=self._outputs).outputs

    def shapes_alone(self) -> list[Any] | None:
        graph, vet = self._loaded.graph, partial(self._context.check_result, self._job)
        if any(name in graph.args or name in graph.aux for name in self._named):
            return None
        request = Request(None if self._outputs is None else tuple(self._outputs))
        planned = self._loaded.runner.begin(self._named, request, vet)
        if planned.is_random or planned.states:
            return None
        if planned.stage.is_last:
            return [planned.sized(value).shape for value in planned.stage.whole.outputs]
        # Sizes within may depend on the data, as a tokenizer's padding does, while the outputs' don't.
        known, key = self._loaded.batch_shapes, (self.key, *((x.shape, x.dtype) for x in self.inputs))
        if key not in known:
            if len(known) >= MAX_PLANS:
                known.clear()
            known[key] = self._inferred_shapes()
        shapes: list[Any] | None = known[key]
        return shapes

    def _inferred_shapes(self) -> list[Any] | None:
        graph = self._loaded.graph
        outputs = graph.outputs if self._outputs is None else graph.find(self._outputs)
        nodes = upstream(outputs)
        calls = (node.bind() for node in with_inner(nodes) if not node.is_variable)
        if any(call.is_random or (call.aux and not call.trusted) for call in calls):
            return None
        given = {name: Spec(x.shape, x.dtype) for name, x in self._named.items()}
        specs = infer(nodes, {**graph.parameters(), **given}).specs
        return [specs[value].shape for value in outputs]
