"""Turning a program into instructions: kernels where a rule applies, and reference operators elsewhere."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opserve.base.arrays import Array, DType, Precision
from opserve.expr.nodes import FLOAT, PrimExpr, Var
from opserve.expr.sizes import has_names, usual
from opserve.kernels.cpu import elementwise
from opserve.kernels.cpu.launch import Launch, repeated
from opserve.kernels.cpu.target import LANES, NARROW
from opserve.kernels.cpu.views import Buffer, View
from opserve.operators.solver import plain
from opserve.passes.fuse_elementwise import Chain
from opserve.primitives.appending import APPEND
from opserve.program.form import Origin, Program, Step, Symbol
from opserve.program.nested import Nested
from opserve.runtime.constants import Constants
from opserve.runtime.instructions import Import, InSlices, Instruction, Reference, Views
from opserve.runtime.loops import LoopPlanner
from opserve.runtime.native import Native
from opserve.runtime.slicing import Sliced, sliced

T = TypeVar("T")

CHANNELS_LAST = (0, 2, 3, 1)
_DEEPEST_CONCAT = 64
_MOST_UNROLLED = 256  # turns, each of whose launches may take several threads
_WORTH_NO_COPY = 1 << 15  # bytes of an input or a result; a smaller one is copied sooner than it is bound


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def common_shape(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    """Of shapes that are known to broadcast."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)[::-1]


def prefers_long_rows(step: Step) -> bool:
    """Layers and products need their channels adjacent, and a reshape the order of the elements."""
    if step.op in ("np::matmul", "np::reshape"):
        return False
    return step.op.startswith("np::") or step.op == "transpose"


def _is_large(size: Any) -> bool:
    return has_names(size) or size >= _WORTH_NO_COPY


def _is_ascending(view: View) -> bool:
    """Whether those of its axes that have several elements lie in C's order."""
    axes = [axis for axis in view.order if view.shape[axis] != 1]
    return axes == sorted(axes)


def _is_narrow(shape: Sequence[int], order: Sequence[int]) -> bool:
    """Whether its innermost axis is too short for vectors, and another is long."""
    shape = usual(shape)
    innermost = next((shape[axis] for axis in reversed(order) if shape[axis] > 1), LANES)
    return innermost <= NARROW and max(shape) >= 8 * LANES


def _longest_last(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    longest = usual(shape).index(max(usual(shape)))
    return [*(axis for axis in order if axis != longest), longest]


Rule: TypeAlias = Callable[["Lowering", Step], bool]


class Lowering(LoopPlanner):
    """A CPU plan in the making. A value is a constant, an array at run time, or a view in the arena."""

    def __init__(
        self, program: Program, constants: Constants, threads: int, precision: Precision, outer: Views | None
    ) -> None:
        """A plan for slices takes inputs in the `outer` plan's layouts, and leaves results in its own."""
        super().__init__(program, constants, sliced(constants.fold(program), program, constants, threads))
        self.threads, self.may_round = threads, precision == "bfloat16"
        self.rounded: dict[Symbol, View] = {}  # copies in bfloat16, which products share
        self.instructions: list[tuple[Origin | None, Instruction]] = []
        self.buffers: set[Buffer] = set()
        self.views: dict[Symbol, View] = {}
        self.borrowed: dict[Symbol, Buffer] = {}  # inputs that kernels read where they lie
        self.owned: dict[Symbol, View] = {}  # results that kernels write into arrays of their own
        self.for_backward: dict[Any, tuple[View, ...]] = {}  # what a forward rule leaves to its gradient
        self.checked: set[tuple[Any, ...]] = set()  # indices, with the sizes that they lie within
        self._arrays = {*program.inputs.values()} - constants.keys()
        self._inputs = set() if outer is not None else set(self._arrays)
        self.appended = {x.outputs[0] for x in self.steps if x.op == APPEND}  # read where they lie, too
        self._position, self._positions = 0, {step: at for at, step in enumerate(self.steps)}
        self._last_reads: dict[Symbol, float] = {
            x: at for at, step in enumerate(self.steps) for x in step.reads
        }
        self._last_reads |= dict.fromkeys(program.results, math.inf)
        self._is_inner = outer is not None
        self._likely_orders: dict[Symbol, Sequence[int]] = {
            x: view.order for x, view in (outer or {}).items()
        }
        self._postponed: dict[Step, Callable[[], None]] = {}
        self._reserved: dict[Symbol, View] = {}
        self._rearranged: dict[tuple[View, tuple[int, ...]], View] = {}

    def run(self, rule: Rule) -> dict[Symbol, View]:
        """Lower every step, and give the views of those results that end up in the arena."""
        for position, step in enumerate(self.steps):
            self.origin, self._position = step.origin, position
            if isinstance(step, Sliced):
                self._in_slices(step)
            elif isinstance(step.call, Nested):
                self.leave_to_reference(
                    Step(Native(step, self.threads), step.inputs, step.outputs, step.origin)
                )
            elif step in self._postponed:
                self._postponed.pop(step)()
            elif step not in self.absorbed and not (self.is_plain(step) and rule(self, step)):
                self.leave_to_reference(step)
        in_arena = [
            value for value in self.program.results if value in self.views and not self.is_array(value)
        ]
        results = {x: self.views[x] if self._is_inner else self.dense(self._stored(x)) for x in in_arena}
        self._note_use(view.address.owner for view in results.values())
        for value, view in results.items():
            buffer, size = view.address.owner, view.size * view.dtype.itemsize
            if not self._is_inner and self._is_ours(view) and buffer.size == size and _is_large(size):
                buffer.is_outside, self.owned[value] = True, view
        return results

    def position(self, step: Step) -> int:
        return self._positions[step]

    def postpone(self, steps: Sequence[Step], last: Step, lower: Callable[[], None]) -> None:
        """Have some steps lowered with a later one, and what they read kept until then."""
        self.absorbed.update((*steps, last))
        self._postponed[last] = lower
        for value in (value for step in steps for value in step.reads):
            self._last_reads[value] = max(self._last_reads[value], self._positions[last])

    def _is_ours(self, view: View) -> bool:
        return isinstance(view.address.owner, Buffer) and not view.address.owner.is_outside

    def is_array(self, value: Symbol | None) -> bool:
        return value in self._arrays or value in self.constants

    def is_from_reference(self, value: Symbol | None) -> bool:
        """If so, NumPy rearranges it for less than a copy into the arena would cost."""
        is_lent = value in self._inputs or value in self.appended
        return value in self._arrays and not is_lent and value not in self.views

    def is_used(self, value: Symbol) -> bool:
        return value in self._last_reads

    def is_ready(self, value: Symbol | None) -> bool:
        return self.is_array(value) or value in self.views or value in self.deferred or value in self.sizes

    def view(self, value: Symbol | None) -> View:
        """Where kernels find a value, in whatever layout it has."""
        assert value is not None
        if value in self.deferred:
            self._compute(value, self.deferred.pop(value))
        if value not in self.views and value in self.sizes:
            self.views[value] = self.number(self.sizes[value])
        if value not in self.views and value in self.constants:
            self.views[value] = View.of(np.asarray(self.constants[value]))
        elif value not in self.views:
            view = View.empty(self.shape(value), self._likely_orders.get(value), self.dtype(value))
            self.views[value], buffer = view, view.address.owner
            if value in self._inputs and _is_large(buffer.size):
                buffer.is_outside, self.borrowed[value] = True, buffer
            else:
                buffer.is_outside = value in self.appended and _is_large(buffer.size) and _is_ascending(view)
                self._add(Import(value, view), [buffer])
        return self.views[value]

    def value_in(self, view: View) -> Symbol:
        """A value of the planner's own, for a formula to read."""
        value = Symbol(view.shape, view.dtype)
        self.views[value] = view
        return value

    def materialize(self, value: Symbol) -> None:
        self.view(value)

    def _compute(self, value: Symbol, chain: Chain) -> None:
        operands, precision = self._operands(value, chain), self.precision(value)
        same = operands.get(chain.formula.name) if isinstance(chain.formula, Var) else None
        if same and isinstance(same.address.owner, Buffer) and (same.shape, same.dtype) == value.spec:
            self.views[value] = same
            return
        target = self.output(value, self.order_for(value, operands.values()))
        self.emit(elementwise.apply_formula(chain.formula, operands, target, self.threads, precision))

    def _operands(self, value: Symbol, chain: Chain) -> dict[str, View]:
        views = (self._along_rows(self.view(x), math.prod(usual(self.shape(value)))) for x in chain.inputs)
        return {f"arg{index}": view for index, view in enumerate(views)}

    def _along_rows(self, view: View, reads: int) -> View:
        """Many narrow rows, such as points, are transposed once if a loop would gather them over and over."""
        if 3 * view.usual.size <= reads and not view.repeats and _is_narrow(view.shape, view.order):
            return self.dense(view, _longest_last(view.shape, view.order))
        return view

    def order_for(
        self, value: Symbol, sources: Iterable[View], is_part: bool = False
    ) -> Sequence[int] | None:
        """A layout for a result: that of its largest source, except where later loops gain by another."""
        shape, readers = self.shape(value), self._consumers[value]
        if not readers and not self._is_inner:
            return None
        largest = max(sources, key=lambda view: view.distinct, default=None)
        is_alike = (
            largest
            and len(largest.shape) == len(shape)
            and (is_part or largest.distinct == math.prod(usual(shape)))
        )
        order = largest.order if largest and is_alike else [*range(len(shape))]
        if largest and is_alike and is_part and 1 in largest.shape:  # whose place its strides don't tell
            order = [*range(len(shape))] if _is_ascending(largest) else order
        is_turned = _is_narrow(shape, order) and all(map(prefers_long_rows, readers))
        return _longest_last(shape, order) if is_turned else order

    def loop_of(self, value: Symbol, precision: DType) -> tuple[PrimExpr, dict[str, View]]:
        """A value as a formula of views, so that a kernel which reads it once can compute it on its way."""
        if self.can_take_in(value, precision):
            return self.deferred[value].formula, self._operands(value, self.deferred[value])
        return Var("x", FLOAT), {"x": self.view(value)}

    def write(self, value: Symbol, target: View) -> None:
        """Put a value into a view that it broadcasts to."""
        if value in self.deferred and math.prod(self.shape(value)) == target.size:
            chain, precision = self.deferred[value], self.precision(value)
            self.emit(
                elementwise.apply_formula(
                    chain.formula, self._operands(value, chain), target, self.threads, precision
                )
            )
        elif self.view(value) != target:
            self.copy(self.view(value), target)

    def reshape_deferred(self, value: Symbol, result: Symbol) -> bool:
        """Reshape a formula's sources in its stead, so that its loop goes on. False if that needs a copy."""
        if value not in self.deferred or len(self._consumers[value]) > 1:
            return False
        views = [x.broadcast(self.shape(value)).reshaped(self.shape(result)) for x in self.sources_of(value)]
        if not all(views):
            return False
        self.precisions[result] = self.precision(value)
        self.defer(result, self.deferred[value]._replace(inputs=[self.value_in(x) for x in views if x]))
        return True

    def sources_of(self, value: Symbol) -> list[View]:
        """What `write` reads."""
        return (
            [*self._operands(value, self.deferred[value]).values()]
            if value in self.deferred
            else [self.view(value)]
        )

    def can_overwrite(self, view: View) -> bool:
        """Whether no later step reads the view's buffer."""
        if view.repeats or not self._is_ours(view):
            return False

        def lasting(values: Mapping[Symbol, T], position: int) -> dict[Symbol, T]:
            return {x: kept for x, kept in values.items() if self._last_reads.get(x, -1) >= position}

        # What is dead is forgotten, lest a long run of assignments take quadratic time.
        self.deferred = lasting(self.deferred, self._position)
        for value, chain in self.deferred.items():
            for source in chain.inputs:
                self._last_reads[source] = max(self._last_reads.get(source, -1), self._last_reads[value])
        self.views = lasting(self.views, self._position)
        owner = view.address.owner
        self._rearranged = {
            key: copy
            for key, copy in self._rearranged.items()
            if key[0].address.owner is not owner and copy.address.owner is not owner
        }
        return all(x.address.owner is not owner for x in lasting(self.views, self._position + 1).values())

    def dense(self, view: View, order: Sequence[int] | None = None) -> View:
        """The view, or a copy, without gaps and with its axes in this order; by default, C's."""
        order = tuple(order or range(len(view.shape)))
        wanted = View.empty(view.shape, order, view.dtype)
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
        shape = (plain(view.size // columns), columns)
        found = view.reshaped(shape)
        found = found if found is not None and found.has_adjacent(1) else self.dense(view).reshaped(shape)
        assert found is not None
        return found

    def output(self, value: Symbol, order: Sequence[int] | None = None, in_place: bool = True) -> View:
        """Room for a value. If a Concat will take it, that is its part of the Concat's own room."""
        self.views[value] = self._room(value, order, _DEEPEST_CONCAT * in_place)
        return self.views[value]

    def _room(self, value: Symbol, order: Sequence[int] | None, depth: int) -> View:
        if value in self._reserved:
            return self._reserved[value]
        coming = (step for step in self._consumers[value] if self._positions[step] >= self._position)
        joins = [step for step in coming if step.op == "Concat"]
        concat = joins[-1] if joins and depth else None  # an earlier one's room would have to last till then
        room = None
        if concat is not None and len(concat.inputs) <= 256 and self.is_plain(concat):
            whole = self._room(concat.outputs[0], order, depth - 1)
            axis = concat.call.kwargs["dim"] % len(whole.shape)
            start = sum(self.shape(part)[axis] for part in concat.inputs[: concat.inputs.index(value)])
            if whole.has_adjacent(order[-1] if order else -1):
                room = whole.sliced(axis, start, self.shape(value)[axis])
        self._reserved[value] = room or View.empty(self.shape(value), order, self.dtype(value))
        return self._reserved[value]

    def copy(self, source: View, target: View) -> None:
        self.emit(elementwise.copy(source, target, self.threads))

    def emit(self, launches: Launch | Iterable[Launch]) -> None:
        for launch in [launches] if isinstance(launches, Launch) else launches:
            self._add(launch, launch.buffers)

    def number(self, size: Any) -> View:
        """A size that has names in it, for a formula to read."""
        self.emit(elementwise.count_from(size, view := View.empty((), None, np.dtype("int64"))))
        return view

    def repeat(self, count: Any, body: Callable[[int], None]) -> None:
        """`body(turn)` only launches kernels, at addresses that move on evenly from turn to turn."""
        if type(count) is int and count <= _MOST_UNROLLED:
            for turn in range(count):
                body(turn)
            return
        start = len(self.instructions)
        body(0)
        middle = len(self.instructions)
        body(1)
        launches: list[Any] = [launch for _, launch in self.instructions[start:]]
        del self.instructions[start:]
        for buffer in self.buffers:
            buffer.first, buffer.last = min(buffer.first, start), min(buffer.last, start)
        self.emit(repeated(count, launches[: middle - start], launches[middle - start :]))

    def _in_slices(self, step: Sliced) -> None:
        views = {value: self.view(value) for value in step.reads if not self.is_array(value)}
        for value in step.outputs:
            views[value] = self.output(value, channels_last(len(self.shape(value))))
        scratch = Buffer(0)
        self._add(InSlices(step, views, scratch), [scratch, *(view.address.owner for view in views.values())])

    def _stored(self, value: Symbol) -> View:
        """In a buffer, also if it is a part of a constant."""
        if not isinstance((view := self.view(value)).address.owner, Buffer):
            self.copy(view, self.output(value, in_place=False))
        return self.views[value]

    def leave_to_reference(self, step: Step) -> None:
        views = {value: self._stored(value) for value in step.reads if not self.is_array(value)}
        self._add(Reference(step, views), (view.address.owner for view in views.values()))
        self._arrays.update(step.outputs)
        orders = (view.order for view in views.values())
        # NumPy keeps its operands' layout where it can, and layers will want channels last again.
        order = next(orders, None) or next(filter(None, map(self._likely_orders.get, step.reads)), ())
        for value in step.outputs if step.op != APPEND else ():
            if len(value.shape or ()) == len(order):
                self._likely_orders[value] = order

    def _add(self, instruction: Instruction, owners: Iterable[Buffer | Array]) -> None:
        self._note_use(owners)
        self.instructions.append((self.origin, instruction))

    def _note_use(self, owners: Iterable[Buffer | Array]) -> None:
        for buffer in owners:
            if isinstance(buffer, Buffer):
                buffer.last = len(self.instructions)
                if buffer not in self.buffers:
                    buffer.first = buffer.last
                    self.buffers.add(buffer)
