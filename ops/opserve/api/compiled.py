"""A graph or an operator that runs in this process. Each has the methods of its twin in the client."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opserve.base.arrays import Array, as_dtype
from opserve.base.bare import as_tensor, settle_beside
from opserve.base.progress import Listener, reporting
from opserve.composites.base import Composite
from opserve.execution.operators import Blocks, CallPoint
from opserve.execution.point import Point
from opserve.graph.graph import Graph
from opserve.graph.interface import infer_shapes
from opserve.graph.runner import GraphRunner
from opserve.operators.base import Operator
from opserve.operators.binding import Inferred
from opserve.operators.call import Call, Forward
from opserve.runtime.device import open_device
from opserve.wire.calling import (
    BackwardFunction,
    GraphShapes,
    Results,
    all_but,
    named_tangents,
    named_tensors,
    one_or_tuple,
    optional_grads,
    spread_grads,
    tensor_list,
)

Names = Sequence[str] | None
Named = Mapping[str, Any]


def _listening(on_progress: Listener | None) -> AbstractContextManager[Any]:
    return nullcontext() if on_progress is None else reporting(on_progress)


class CompiledGraph:
    """Safe to call from several threads. Results are arrays of their own."""

    def __init__(self, graph: Graph, device: str = "cpu", threads: int | None = None) -> None:
        self._runner = GraphRunner(graph, open_device(device, threads))

    def _at(
        self, inputs: Named, outputs: Names, is_train: bool, seed: int | None, mapped: Names = None
    ) -> Point:
        return Point(self._runner, named_tensors(inputs), outputs, is_train, seed, mapped)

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

    def map(
        self,
        inputs: Named | None = None,
        /,
        *,
        shared: Sequence[str] = (),
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked."""
        inputs = {**(inputs or {}), **named}
        return one_or_tuple(
            self._at(inputs, outputs, is_train, seed, all_but([*inputs], shared)).forward().outputs
        )

    def vjp(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, BackwardFunction]:
        """The output, and a function from its gradient to those of `wrt` (by default, the inputs)."""
        # Backward reads the inputs, and by then the caller may have put the next batch into them.
        arrays = copy.deepcopy(named_tensors({**(inputs or {}), **named}))
        forward, rest = Point(self._runner, arrays, outputs, is_train, seed).vjp(
            [*arrays] if wrt is None else wrt
        )

        def backward(*out_grads: Any) -> dict[str, Array] | None:
            outcome = rest(spread_grads(out_grads, forward.outputs))
            pullback.aux = outcome.aux
            return outcome.grads

        pullback: BackwardFunction = BackwardFunction(backward, forward.aux)
        return one_or_tuple(forward.outputs), pullback

    def grad(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, dict[str, Array]]:
        """The output, and the gradients of `wrt` (by default, the floating inputs)."""
        outcome = self._at({**(inputs or {}), **named}, outputs, is_train, seed).grad(
            wrt, optional_grads(out_grads)
        )
        return one_or_tuple(outcome.outputs), outcome.grads or {}

    def jvp(
        self,
        inputs: Named,
        tangents: Named,
        *,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
    ) -> tuple[Any, Any]:
        """The output, and its derivative along the tangents of some inputs and parameters."""
        outcome = self._at(inputs, outputs, is_train, seed).jvp(named_tangents(tangents))
        return one_or_tuple(outcome.outputs), one_or_tuple(outcome.tangents or [])

    def hvp(
        self,
        inputs: Named,
        tangents: Named,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
    ) -> dict[str, Array]:
        """The derivative of each gradient along the tangents."""
        point = self._at(inputs, outputs, is_train, seed)
        return point.hvp(named_tangents(tangents), wrt, optional_grads(out_grads)).hvp or {}

    def jacobian(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
        **named: Any,
    ) -> Blocks:
        """By output and then by input, an array of the output's shape followed by the input's."""
        with _listening(on_progress):
            return self._at({**(inputs or {}), **named}, outputs, is_train, seed).jacobian(wrt).jacobian or {}

    def hessian(
        self,
        inputs: Named | None = None,
        /,
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        outputs: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
        **named: Any,
    ) -> Blocks:
        """By two inputs, an array of the first's shape followed by the second's."""
        point = self._at({**(inputs or {}), **named}, outputs, is_train, seed)
        with _listening(on_progress):
            return point.hessian(wrt, optional_grads(out_grads)).hessian or {}

    def infer_shape(self, shapes: Named, *, outputs: Names = None) -> GraphShapes:
        """Shapes throughout, from those of some inputs. A dimension may be a name, or None."""
        return infer_shapes(self._runner.graph, shapes, outputs)


class CompiledOperator:
    """An operator bound to its kwargs. Inputs are the arguments, then any auxiliary states."""

    def __init__(
        self, operator: Operator, kwargs: Named, device: str = "cpu", threads: int | None = None
    ) -> None:
        self.name, self.kwargs = operator.name, dict(kwargs)
        self._operator, self._device, self._calls = operator, open_device(device, threads), dict[Any, Call]()

    def _call(self, is_train: bool, input_count: int) -> Call:
        if (key := (is_train, input_count)) not in self._calls:
            self._calls[key] = Call(self._operator, self.kwargs, is_train=is_train, input_count=input_count)
        return self._calls[key]

    def _bound(self, inputs: Sequence[Any], is_train: bool) -> tuple[Call, list[Array]]:
        call = self._call(is_train, len(inputs))
        return call, settle_beside([None if x is None else as_tensor(x) for x in inputs], call.texts)

    def _at(self, inputs: Sequence[Any], is_train: bool, seed: int | None, mapped: Names = None) -> CallPoint:
        return CallPoint(self._device.engine, *self._bound(inputs, is_train), seed, mapped)

    def __call__(self, *inputs: Any, is_train: bool = False, seed: int | None = None) -> Any:
        """The output, or a tuple of several."""
        return one_or_tuple(self.run(*inputs, is_train=is_train, seed=seed).outputs)

    def run(
        self,
        *inputs: Any,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Forward:
        """The `outputs`, the new `aux` if any changed, the `seed` if one was used, and the `version`."""
        call, arrays = self._bound(inputs, is_train)
        with _listening(on_progress):
            forward = self._device.forward(call, arrays, seed)
        if not isinstance(call.own, Composite):  # it may be an input, or memory that a plugin reuses
            forward.outputs = [np.array(x) for x in forward.outputs]
        forward.version = str(call.operator.version)
        return forward

    def map(
        self, *inputs: Any, shared: Sequence[str] = (), is_train: bool = False, seed: int | None = None
    ) -> Any:
        """A call for each row of the inputs outside `shared`, with the outputs stacked."""
        mapped = all_but(self._call(is_train, len(inputs)).inputs, shared)
        return one_or_tuple(self._at(inputs, is_train, seed, mapped).forward().outputs)

    def vjp(
        self, *inputs: Any, wrt: Names = None, is_train: bool = False, seed: int | None = None
    ) -> tuple[Any, BackwardFunction]:
        """The output, and a function from its gradient to the arguments', with this call's mode and seed."""
        forward, rest = self._at(copy.deepcopy(inputs), is_train, seed).vjp(wrt)

        def backward(*out_grads: Any) -> Any:
            after, grads = rest(spread_grads(out_grads, forward.outputs))
            pullback.aux = after.aux
            return one_or_tuple(grads)

        pullback: BackwardFunction = BackwardFunction(backward, forward.aux)
        return one_or_tuple(forward.outputs), pullback

    def grad(
        self,
        *inputs: Any,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and the arguments' gradients; tuples of several. Those outside `wrt` are None."""
        with _listening(on_progress):
            forward, grads = self._at(inputs, is_train, seed).grad(wrt, optional_grads(out_grads))
        return one_or_tuple(forward.outputs), one_or_tuple(grads)

    def jvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> tuple[Any, Any]:
        """The output and its derivative along a tangent per input; tuples of several. None is zero."""
        point = self._at(tensor_list(inputs, "inputs"), is_train, seed)
        with _listening(on_progress):
            forward, pushed = point.jvp(tensor_list(tangents, "tangents"))
        return one_or_tuple(forward.outputs), one_or_tuple(pushed)

    def hvp(
        self,
        inputs: Sequence[Any],
        tangents: Sequence[Any],
        *,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Any:
        """The derivative of each argument's gradient along a tangent per input. None is zero."""
        point = self._at(tensor_list(inputs, "inputs"), is_train, seed)
        with _listening(on_progress):
            return one_or_tuple(
                point.hvp(tensor_list(tangents, "tangents"), wrt, optional_grads(out_grads))[1]
            )

    def jacobian(
        self,
        *inputs: Any,
        wrt: Names = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Blocks:
        """By output and then by argument, an array of the output's shape followed by the argument's."""
        with _listening(on_progress):
            return self._at(inputs, is_train, seed).jacobian(wrt)[1]

    def hessian(
        self,
        *inputs: Any,
        wrt: Names = None,
        out_grads: Sequence[Any] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        on_progress: Listener | None = None,
    ) -> Blocks:
        """By two arguments, an array of the first's shape followed by the second's."""
        with _listening(on_progress):
            return self._at(inputs, is_train, seed).hessian(wrt, optional_grads(out_grads))[1]

    def infer_shape(
        self, *shapes: Any, dtypes: Sequence[Any] | None = None, is_train: bool = False
    ) -> Inferred:
        """The `inputs`, `outputs`, `output_dtypes` and `constraints`. A dimension may be a name, or None."""
        return self._call(is_train, len(shapes)).infer(
            shapes, [None if x is None else as_dtype(x) for x in dtypes or ()]
        )
