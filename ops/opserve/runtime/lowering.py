"""Turning a program into instructions: kernels where a rule applies, and reference operators elsewhere."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opserve.arrays import FLOAT32, Array
from opserve.expr.nodes import Var
from opserve.graph.nodes import Node, Value
from opserve.graph.program import Program
from opserve.graph.steps import Forward, Step
from opserve.kernels.cpu import elementwise
from opserve.kernels.cpu.launch import Launch
from opserve.kernels.cpu.views import Buffer, View
from opserve.operators.specs import Spec
from opserve.passes.fuse_elementwise import Chain
from opserve.runtime.constants import Constants
from opserve.runtime.planner import Planner
from opserve.runtime.slicing import Sliced, sliced

CHANNELS_LAST = (0, 2, 3, 1)
_DEEPEST_CONCAT = 64


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class Import(NamedTuple):
    """Copy an array into the arena."""

    value: Value
    view: View


class Reference(NamedTuple):
    """Run a step's reference implementation. Those of its inputs that are in the arena have views."""

    step: Step
    views: dict[Value, View]


class InSlices(NamedTuple):
    """Run plans of a `Sliced` step's own. Its outputs, and those inputs that are in the arena, have views."""

    step: Sliced
    views: dict[Value, View]
    scratch: Buffer  # for their arenas, whose size is known once they are planned


Views: TypeAlias = Mapping[Value, View]
Instruction: TypeAlias = Launch | Import | Reference | InSlices
Rule: TypeAlias = Callable[["Lowering", Step], bool]


class Lowering(Planner):
    """A CPU plan in the making. A value is a constant, an array at run time, or a view in the arena."""

    def __init__(self, program: Program, constants: Constants, threads: int, outer: Views | None) -> None:
        """A plan for slices takes inputs in the `outer` plan's layouts, and leaves results in its own."""
        super().__init__(program, constants, sliced(constants.fold(program), program, constants, threads))
        self.threads = threads
        self.instructions: list[tuple[Node, Instruction]] = []
        self.buffers: set[Buffer] = set()
        self.views: dict[Value, View] = {}
        self.for_backward: dict[Step, tuple[View, ...]] = {}  # what a forward rule leaves to its gradient
        self._arrays = {*program.variables.values(), *program.out_grads} - constants.keys()
        self._is_inner = outer is not None
        self._likely_orders: dict[Value, Sequence[int]] = {x: view.order for x, view in (outer or {}).items()}
        self._reserved: dict[Value, View] = {}
        self._rearranged: dict[tuple[View, tuple[int, ...]], View] = {}

    def run(self, rule: Rule) -> dict[Value, View]:
        """Lower every step, and give the views of those results that end up in the arena."""
        for step in self.steps:
            self.node = step.node
            if isinstance(step, Sliced):
                self._in_slices(step)
            elif step not in self.absorbed and not (self.suits_kernels(step) and rule(self, step)):
                self._reference(step)
        in_arena = [
            value for value in self.program.results if value in self.views and not self.is_array(value)
        ]
        results = {x: self.views[x] if self._is_inner else self.dense(self.views[x]) for x in in_arena}
        self._note_use(view.address.owner for view in results.values())
        return results

    def is_array(self, value: Value | None) -> bool:
        return value in self._arrays or value in self.constants

    def is_ready(self, value: Value | None) -> bool:
        return self.is_array(value) or value in self.views or value in self.deferred

    def view(self, value: Value | None) -> View:
        """Where kernels find a value, in whatever layout it has."""
        assert value is not None
        if value in self.deferred:
            self._compute(value, self.deferred.pop(value))
        if value not in self.views and value in self.constants:
            self.views[value] = View.of(np.asarray(self.constants[value], FLOAT32))
        elif value not in self.views:
            self.views[value] = View.empty(self.shape(value), self._likely_orders.get(value))
            self._add(Import(value, self.views[value]), [self.views[value].address.owner])
        return self.views[value]

    def value_in(self, view: View) -> Value:
        """A value of the planner's own, for a formula to read."""
        value = Value(self.node, 0)
        self.views[value], self.program.specs[value] = view, Spec(view.shape, FLOAT32)
        return value

    def materialize(self, value: Value) -> None:
        self.view(value)

    def _compute(self, value: Value, chain: Chain) -> None:
        sources, shape = [self.view(source) for source in chain.inputs], self.shape(value)
        if (
            isinstance(chain.formula, Var)
            and len(sources) == 1
            and isinstance(sources[0].address.owner, Buffer)
        ):
            self.views[value] = sources[0]
            return
        largest = max(sources, key=lambda view: view.size)
        target = self.output(value, largest.order if largest.shape == shape else None)
        operands = {f"arg{index}": view for index, view in enumerate(sources)}
        self.emit(elementwise.apply_formula(chain.formula, operands, target, self.threads))

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view, or a copy, without gaps and with its axes in this order; by default, C's."""
        order = tuple(order or range(len(view.shape)))
        wanted = View.empty(view.shape, order)
        if all(
            size == 1 or a == b for size, a, b in zip(view.shape, view.strides, wanted.strides, strict=True)
        ):
            return view
        if (view, order) not in self._rearranged:
            self._rearranged[view, order] = wanted
            self.copy(view, wanted)
        return self._rearranged[view, order]

    def image(self, view: View) -> View:
        """A four-dimensional view whose channels are adjacent."""
        return view if view.has_adjacent(1) else self.dense(view, CHANNELS_LAST)

    def matrix(self, view: View, columns: int) -> View:
        """The view as rows of adjacent elements."""
        shape = (view.size // columns, columns)
        found = view.reshaped(shape)
        found = found if found is not None and found.has_adjacent(1) else self.dense(view).reshaped(shape)
        assert found is not None
        return found

    def output(self, value: Value, order: Sequence[int] | None = None, in_place: bool = True) -> View:
        """Room for a value. If a Concat will take it, that is its part of the Concat's own room."""
        self.views[value] = self._room(value, order, _DEEPEST_CONCAT * in_place)
        return self.views[value]

    def _room(self, value: Value, order: Sequence[int] | None, depth: int) -> View:
        if value in self._reserved:
            return self._reserved[value]
        joins = [step for step in self._consumers[value] if isinstance(step, Forward) and step.op == "Concat"]
        concat = joins[-1] if joins and depth else None  # an earlier one's room would have to last till then
        room = None
        if concat is not None and len(concat.inputs) <= 256 and self.suits_kernels(concat):
            whole = self._room(concat.outputs[0], order, depth - 1)
            axis = concat.call.kwargs["dim"] % len(whole.shape)
            start = sum(self.shape(part)[axis] for part in concat.inputs[: concat.inputs.index(value)])
            if whole.has_adjacent(order[-1] if order else -1):
                room = whole.sliced(axis, start, self.shape(value)[axis])
        self._reserved[value] = room or View.empty(self.shape(value), order)
        return self._reserved[value]

    def copy(self, source: View, target: View) -> None:
        self.emit(elementwise.copy(source, target, self.threads))

    def emit(self, launches: Launch | Iterable[Launch]) -> None:
        for launch in [launches] if isinstance(launches, Launch) else launches:
            self._add(launch, launch.buffers)

    def _in_slices(self, step: Sliced) -> None:
        views = {value: self.view(value) for value in step.reads if not self.is_array(value)}
        for value in step.outputs:
            views[value] = self.output(value, channels_last(len(self.shape(value))))
        scratch = Buffer(0)
        self._add(InSlices(step, views, scratch), [scratch, *(view.address.owner for view in views.values())])

    def _reference(self, step: Step) -> None:
        views = {value: self.view(value) for value in step.reads if not self.is_array(value)}
        self._add(Reference(step, views), (view.address.owner for view in views.values()))
        self._arrays.update(step.outputs)
        orders = (view.order for view in views.values())
        # NumPy keeps its operands' layout where it can, and layers will want channels last again.
        order = next(orders, None) or next(filter(None, map(self._likely_orders.get, step.reads)), ())
        for value in step.outputs:
            if len(self.program.specs[value].shape or ()) == len(order):
                self._likely_orders[value] = order

    def _add(self, instruction: Instruction, owners: Iterable[Buffer | Array]) -> None:
        self._note_use(owners)
        self.instructions.append((self.node, instruction))

    def _note_use(self, owners: Iterable[Buffer | Array]) -> None:
        for buffer in owners:
            if isinstance(buffer, Buffer):
                buffer.last = len(self.instructions)
                if buffer not in self.buffers:
                    buffer.first = buffer.last
                    self.buffers.add(buffer)
