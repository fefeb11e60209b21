"""A graph that runs in this process."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from opserve.base.arrays import Array
from opserve.base.progress import Listener, reporting
from opserve.graph.graph import Graph
from opserve.graph.interface import infer_shapes
from opserve.graph.runner import Runner
from opserve.runtime.device import open_device
from opserve.wire.calling import (
    BackwardFunction,
    GraphShapes,
    Results,
    named_tensors,
    one_or_tuple,
    spread_grads,
)


class CompiledGraph:
    """Safe to call from several threads. Results are arrays of their own."""

    def __init__(self, graph: Graph, device: str = "cpu", threads: int | None = None) -> None:
        self._runner = Runner(graph, open_device(device, threads))

    def __call__(self, /, **inputs: Any) -> Any:
        """The output, or a tuple of several."""
        return one_or_tuple(self._runner.execute(named_tensors(inputs)).outputs)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        profile: bool = False,
        on_progress: Listener | None = None,
    ) -> Results:
        """The outputs by name. `inputs` may override parameters, and `outputs` may name any nodes'."""
        with nullcontext() if on_progress is None else reporting(on_progress):
            outcome = self._runner.execute(named_tensors(inputs), outputs, is_train, seed, profile=profile)
        return outcome.results()

    def vjp(
        self,
        inputs: Mapping[str, Any] | None = None,
        /,
        *,
        wrt: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
        is_train: bool = False,
        seed: int | None = None,
        **named: Any,
    ) -> tuple[Any, BackwardFunction]:
        """The output, and a function from its gradient to those of `wrt` (by default, the inputs)."""
        # Backward reads the inputs, and by then the caller may have put the next batch into them.
        arrays = self._runner.settled(copy.deepcopy(named_tensors({**(inputs or {}), **named})))
        forward, rest = self._runner.vjp(
            arrays, outputs, is_train, seed, list(arrays if wrt is None else wrt)
        )

        def backward(*out_grads: Any) -> dict[str, Array]:
            outcome = rest(spread_grads(out_grads, forward.outputs))
            pullback.aux = outcome.aux
            return outcome.grads

        pullback: BackwardFunction = BackwardFunction(backward, forward.aux)
        return one_or_tuple(forward.outputs), pullback

    def infer_shape(self, shapes: Mapping[str, Any], *, outputs: Sequence[str] | None = None) -> GraphShapes:
        """Shapes throughout, from those of some inputs. A dimension may be a name, or None."""
        return infer_shapes(self._runner.graph, shapes, outputs)
