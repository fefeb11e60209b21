"""Steps to run in order, with every input's shape known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count
from opserve.graph.inference import blame
from opserve.graph.nodes import Value
from opserve.graph.steps import Forward, Step
from opserve.tracing.trace import Symbol


@dataclass
class Program:
    variables: dict[str, Value]
    specs: dict[Value, Spec]
    outputs: list[Value]
    steps: list[Step] = field(default_factory=list)
    states: dict[str, Value] = field(default_factory=dict)  # auxiliary states, as they are afterwards
    constants: dict[Value, Symbol] = field(default_factory=dict)  # that traced code brought
    out_grads: list[Value] = field(default_factory=list)  # supplied, one per output
    grads: dict[str, Value] = field(default_factory=dict)

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *self.states.values(), *self.grads.values()]

    @property
    def is_random(self) -> bool:
        return any(step.call.is_random for step in self.steps)

    def new_value(self, like: Value) -> Value:
        value = Value(like.node, like.index)
        self.specs[value] = self.specs[like]
        return value

    def specs_of(self, values: Sequence[Value | None]) -> list[Spec | None]:
        return [None if value is None else self.specs[value] for value in values]

    def is_static(self, value: Value | None) -> bool:
        """Whether its spec is known before a run. In a general stage, a size that has a name is."""
        if value is None:
            return True
        shape, dtype = self.specs[value]
        return shape is not None and dtype is not None and None not in shape

    def check_memory(self) -> None:
        """Refuse a program whose live values would, at any step, pass the limit."""
        sizes = {value: byte_count([self.specs[value]]) for step in self.steps for value in step.outputs}
        live, peak, scratches = 0, 0, dict[Any, int]()
        for step, dead in zip(self.steps, last_uses(self.steps, self.results), strict=True):
            live += sum([sizes[value] for value in step.outputs])
            kind = (type(step), step.call, *self.specs_of(step.inputs), *self.specs_of(step.outputs))
            if kind not in scratches or live + scratches[kind] > peak:
                with blame(step.node):
                    scratches[kind] = self._scratch(step)
                    limits.check_memory(peak := max(peak, live + scratches[kind]))
            live -= sum([sizes.get(value, 0) for value in dead])

    def _scratch(self, step: Step) -> int:
        if isinstance(step, Forward) and all(map(self.is_static, step.outputs)):
            return step.call.scratch(self.specs_of(step.inputs), step.specs)
        return 0


def last_uses(steps: Sequence[Any], results: Sequence[Value]) -> list[list[Value]]:
    """For each step, or anything with `reads` and `outputs`, the values that nothing after it needs."""
    needed, dead = set(results), []
    for step in reversed(steps):
        dead.append([value for value in dict.fromkeys(step.reads + step.outputs) if value not in needed])
        needed.update(step.reads)
    return dead[::-1]


def needed(steps: Sequence[Step], results: Iterable[Value]) -> tuple[list[Step], set[Value]]:
    """Those of the steps that the results depend on, and all that they read."""
    values, kept = set(results), []
    for step in reversed(steps):
        if not values.isdisjoint(step.outputs):
            kept.append(step)
            values.update(step.reads)
    return kept[::-1], values
