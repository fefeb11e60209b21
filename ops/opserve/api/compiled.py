"""A graph or an operator that runs in this process. Each has the methods of its twin in the client."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opserve.base.arrays import Array, Precision, as_dtype
from opserve.base.bare import as_tensor, settle_beside
from opserve.base.progress import Listener, reporting
from opserve.composites.base import Composite
from opserve.execution.operators import CallPoint
from opserve.execution.point import Point
from opserve.graph.graph import Graph
from opserve.graph.interface import infer_shapes
from opserve.graph.runner import GraphRunner
from opserve.graph.state import State
from opserve.operators.base import Operator
from opserve.operators.binding import Inferred
from opserve.operators.call import Call, Forward
from opserve.runtime.device import open_device
from opserve.wire.calling import (
    GraphShapes,
    Named,
    Names,
    Outcome,
    Results,
    all_but,
    named_tensors,
    one_or_tuple,
)
from opserve.wire.methods import GraphMethods, How, OperatorMethods, Rest
from opserve.wire.modes import Blocking
from opserve.wire.sessions import SessionMethods


def _listening(on_progress: Listener | None) -> AbstractContextManager[Any]:
    return nullcontext() if on_progress is None else reporting(on_progress)


class CompiledGraph(GraphMethods[Blocking]):
    """Safe to call from several threads. Results are arrays of their own."""

    mode = Blocking()

    def __init__(
        self, graph: Graph, device: str = "cpu", threads: int | None = None, precision: Precision = "float32"
    ) -> None:
        """`precision` becomes the one that it runs in: float32, where the device lacks the one asked for."""
        opened = open_device(device, threads, precision)
        self._runner, self.precision = GraphRunner(graph, opened), opened.precision

    async def execute(
        self, inputs: Named, on_progress: Listener | None, action: str, **fields: Any
    ) -> Outcome:
        mode = [fields.pop(name, None) for name in ("outputs", "is_train", "seed", "mapped")]
        with _listening(on_progress):
            return getattr(Point(self._runner, inputs, *mode), action)(**fields)  # type: ignore[no-any-return]

    async def _vjp(
        self, inputs: Named, wrt: list[str], seed: int | None, **mode: Any
    ) -> tuple[Outcome, Rest]:
        forward, backward = Point(self._runner, inputs, seed=seed, **mode).vjp(wrt)

        async def rest(out_grads: list[Array | None]) -> tuple[Any, Any]:
            outcome = backward(out_grads)
            return outcome.grads, outcome.aux

        return forward, rest

    def __call__(self, /, **inputs: Any) -> Any:
        """The output, or a tuple of several."""
        return one_or_tuple(self._runner.execute(named_tensors(inputs)).outputs)

    def run(
        self,
        inputs: Named,
        *,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        profile: bool = False,
        on_progress: Listener | None = None,
    ) -> Results:
        """The outputs by name. `inputs` may override parameters, and `outputs` may name any nodes'."""
        with _listening(on_progress):
            outcome = self._runner.execute(named_tensors(inputs), outputs, is_train, seed, profile=profile)
        return outcome.results()

    def session(
        self, state: Mapping[str, str], initial: Named | None = None, *, idle_seconds: float | None = None
    ) -> "LocalSession":
        """`state` has, for some inputs, the output that is each one's next value. It never expires here."""
        return LocalSession(State.first(self._runner, state, named_tensors(initial or {})))

    def infer_shape(self, shapes: Named, *, outputs: Names = None) -> GraphShapes:
        """Shapes throughout, from those of some inputs. A dimension may be a name, or None."""
        return infer_shapes(self._runner.graph, shapes, outputs)


class LocalSession(SessionMethods[Blocking]):
    def __init__(self, state: State) -> None:
        super().__init__(Blocking())
        self._now = state

    async def _step(self, inputs: Named, outputs: Names, seed: int | None) -> Outcome:
        outcome, self._now = self._now.step(inputs, outputs, seed)
        return outcome

    async def _state(self) -> dict[str, Array]:
        return self._now.by_name()

    async def _end(self) -> None:
        self._now = self._now._replace(arrays={})


class CompiledOperator(OperatorMethods[Blocking]):
    """An operator bound to its kwargs."""

    mode = Blocking()

    def __init__(
        self,
        operator: Operator,
        kwargs: Named,
        device: str = "cpu",
        threads: int | None = None,
        precision: Precision = "float32",
    ) -> None:
        self.name, self.kwargs = operator.name, dict(kwargs)
        self._operator, self._device, self._calls = (
            operator,
            open_device(device, threads, precision),
            dict[Any, Call](),
        )
        self.precision = self._device.precision

    def __repr__(self) -> str:
        return f"<CompiledOperator {self.name} {self.kwargs}>"

    def _call(self, is_train: bool, input_count: int) -> Call:
        if (key := (is_train, input_count)) not in self._calls:
            self._calls[key] = Call(self._operator, self.kwargs, is_train=is_train, input_count=input_count)
        return self._calls[key]

    def _bound(self, inputs: Sequence[Any], is_train: bool) -> tuple[Call, list[Array]]:
        call = self._call(is_train, len(inputs))
        return call, settle_beside([None if x is None else as_tensor(x) for x in inputs], call.texts)

    async def _forward(self, inputs: Sequence[Any], how: How, shared: Names = None) -> Forward:
        call, arrays = self._bound(inputs, how.is_train)
        with _listening(how.on_progress):
            if shared is not None:
                mapped = call.guard(all_but, call.inputs, shared)
                return CallPoint(self._device.engine, call, arrays, how.seed, mapped).forward()
            forward = self._device.forward(call, arrays, how.seed)
        if not isinstance(call.own, Composite):  # it may be an input, or memory that a plugin reuses
            forward.outputs = [np.array(x) for x in forward.outputs]
        forward.version = str(call.operator.version)
        return forward

    async def _derive(
        self, action: str, inputs: Sequence[Any], how: How, **fields: Any
    ) -> tuple[list[Array], Any]:
        point = CallPoint(self._device.engine, *self._bound(inputs, how.is_train), how.seed)
        with _listening(how.on_progress):
            forward, derivative = getattr(point, action)(**fields)
        return forward.outputs, derivative

    async def _vjp(self, inputs: Sequence[Any], how: How, wrt: Names) -> tuple[Forward, Rest]:
        call, arrays = self._bound(inputs, how.is_train)
        with _listening(how.on_progress):
            forward, backward = CallPoint(self._device.engine, call, copy.deepcopy(arrays), how.seed).vjp(wrt)

        async def rest(out_grads: list[Array | None]) -> tuple[Any, Any]:
            with _listening(how.on_progress):
                after, grads = backward(out_grads)
            return one_or_tuple(grads), after.aux

        return forward, rest

    def infer_shape(
        self, *shapes: Any, dtypes: Sequence[Any] | None = None, is_train: bool = False
    ) -> Inferred:
        """The `inputs`, `outputs`, `output_dtypes` and `constraints`. A dimension may be a name, or None."""
        return self._call(is_train, len(shapes)).infer(
            shapes, [None if x is None else as_dtype(x) for x in dtypes or ()]
        )
