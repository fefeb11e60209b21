"""The part of a program that doesn't depend on its inputs' values, computed while planning."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opserve.arrays import Array, Namespace, placeholder
from opserve.graph.inference import blame
from opserve.graph.nodes import Value
from opserve.graph.program import Program
from opserve.graph.steps import Context, Forward, Step

T = TypeVar("T")

# Operators that look only at the shapes of their inputs, from this position on.
_SHAPE_ONLY_FROM = {
    **dict.fromkeys(("zeros_like", "ones_like", "shape_array", "size_array"), 0),
    **dict.fromkeys(("_contrib_arange_like", "_contrib_MultiBoxPrior"), 0),
    **dict.fromkeys(("slice_like", "reshape_like", "broadcast_like", "Crop"), 1),
}


class Constants(dict[Value, Array]):
    """The values that are known before a run. What follows from the weights alone is shared between plans."""

    def __init__(
        self, program: Program, parameters: Mapping[str, Array], shared: dict[Hashable, Any]
    ) -> None:
        super().__init__(
            {value: parameters[name] for name, value in program.variables.items() if name in parameters}
        )
        self._from_weights = set(self)
        self._shared = shared

    def derive(self, key: Hashable, sources: Collection[Value], make: Callable[[], T]) -> T:
        """Something made from constants, such as packed weights. `key` and `sources` determine it."""
        if not sources or not self._from_weights.issuperset(sources):
            return make()
        key = (key, *sources)
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[no-any-return]

    def fold(self, program: Program, xp: Namespace = np) -> list[Step]:
        """Compute the steps that can be, and give those that the results still need."""
        left = [step for step in program.steps if not self._fold(step, program, xp)]
        needed, kept = set(program.results), []
        for step in reversed(left):
            if not needed.isdisjoint(step.outputs):
                kept.append(step)
                needed.update(step.reads)
        return kept[::-1]

    def _fold(self, step: Step, program: Program, xp: Namespace) -> bool:
        if not isinstance(step, Forward) or step.specs is None or not step.call.operator._trusted:
            return False
        for slot in range(_SHAPE_ONLY_FROM.get(step.op, len(step.inputs)), len(step.inputs)):
            if (value := step.inputs[slot]) is not None:
                step.inputs[slot] = stand_in = program.new_value(value)
                self[stand_in] = placeholder(*program.specs[value], xp)
        if step.call.is_random or step.changes_state or not all(value in self for value in step.reads):
            return False
        inputs: Sequence[Array] = [value and self[value] for value in step.inputs]
        with blame(step.node):
            results = self.derive(
                (step.node, step.op, step.call.is_train),
                step.reads,
                lambda: step.run(inputs, Context(None, xp)),
            )
        self.update(zip(step.outputs, results, strict=True))
        if step.reads and self._from_weights.issuperset(step.reads) and step.outputs == step.node.outputs:
            self._from_weights.update(step.outputs)
        return True
