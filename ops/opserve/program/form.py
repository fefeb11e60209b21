"""A program: steps in order, each a pure call of an operator on symbols.

Tracing records one, transforms turn one into another, and planners compile one. A size may be an expression
of names, which the inputs or earlier results give numbers. An index or a condition is a plain symbol.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from opserve.base.arrays import Array, DType
from opserve.base.errors import InvalidInput, OpserveError, PluginFailed
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count, is_fixed
from opserve.expr.nodes import PrimExpr, variables
from opserve.expr.sizes import Evaluator, evaluator, has_names, is_given
from opserve.operators.call import Call, Context
from opserve.operators.registry import registry
from opserve.operators.solver import Hole, has_holes

PAUSE = "pause"  # the caller waits there between forward and backward
_SLIDING = ("np::windows", "np::overlap_add")


class Origin(Protocol):
    """What a step came from, as errors and profiles name it: a graph's node."""

    op: str

    @property
    def place(self) -> str: ...

    @property
    def call(self) -> Call | None: ...

    def timing(self, kind: str, seconds: float) -> dict[str, Any]: ...


@dataclass(eq=False, slots=True)
class Symbol:
    """One value, which never changes. None is unknown. A constant has contents and no source."""

    shape: Any
    dtype: DType | None
    source: Step | None = None
    contents: Array | None = None  # given, or worked out once they were asked for
    is_known: bool = False  # whether they can be worked out
    digest: bytes | None = None  # of a constant that traced code brought

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def known_spec(self) -> Spec:
        """With None for each size that has a hole."""
        return Spec(
            self.shape and tuple(None if n is None or has_holes(n) else n for n in self.shape), self.dtype
        )

    @property
    def holes(self) -> list[Hole]:
        """Those of its sizes that are just a hole, which its value tells."""
        return [size for size in self.shape or () if type(size) is Hole]

    @property
    def all_holes(self) -> frozenset[Hole]:
        return _holes_in(self.shape or ())

    @property
    def is_static(self) -> bool:
        """Whether its dtype is known, and its sizes are numbers."""
        return is_fixed(self.shape) and self.dtype is not None

    @property
    def is_given(self) -> bool:
        """The same, but a size may have names, which the call that is being planned gives numbers."""
        return self.shape is not None and self.dtype is not None and all(map(is_given, self.shape))

    @property
    def is_sized(self) -> bool:
        """Whether it is static once the names among its sizes have numbers."""
        if self.shape is None or self.dtype is None:
            return False
        return is_fixed(self.shape) or not any(size is None or has_holes(size) for size in self.shape)


@dataclass(eq=False)
class Step:
    """One call. If it may change its auxiliary states, their new values follow its results.

    Programs share steps, so none is changed.
    """

    call: Call
    inputs: Sequence[Symbol | None]
    outputs: list[Symbol]
    origin: Origin | None = None
    stream: int = 0  # that it draws from, under the run's seed
    reads: list[Symbol] = field(init=False)
    op: str = field(init=False)

    def __post_init__(self) -> None:
        self.reads, self.op = [x for x in self.inputs if x is not None], self.call.op

    @property
    def results(self) -> list[Symbol]:
        return self.outputs[: len(self.call.outputs)]

    @cached_property
    def specs(self) -> list[Spec]:
        return [x.spec for x in self.results]

    @property
    def input_specs(self) -> tuple[Spec | None, ...]:
        return tuple([None if x is None else x.spec for x in self.inputs])

    @property
    def changes_state(self) -> bool:
        return self.call.may_change_states

    @cached_property
    def holes(self) -> frozenset[Hole]:
        """Those that it must be told."""
        own = _holes_in(self.expressions)
        return own | _holes_in(self.outputs[0].shape or ()) if own and self.op == "np::reshape" else own

    @cached_property
    def expressions(self) -> list[PrimExpr]:
        """The symbolic sizes among its kwargs."""
        values = self.call.kwargs.values()
        items = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
        return [item for item in items if isinstance(item, PrimExpr)]

    @property
    def is_pure(self) -> bool:
        return self.call.trusted and not self.call.is_random and not self.changes_state

    @property
    def is_static(self) -> bool:
        return all(symbol.is_static for symbol in self.reads) and not self.expressions

    @cached_property
    def _expected(self) -> list[Spec]:
        return [x.known_spec for x in self.results] if any(x.all_holes for x in self.results) else self.specs

    @cached_property
    def _evaluator(self) -> Evaluator | None:
        """It gives the results' shapes, and those of the kwargs that have names in them."""
        shapes = tuple(x.shape for x in self._expected)
        kwargs = tuple(item for item in self.call.kwargs.items() if has_names(item[1]))
        return evaluator((shapes, kwargs)) if kwargs or has_names(shapes) else None

    def sized(self, sizes: Mapping[str, int]) -> tuple[Call, list[Spec]]:
        """Its call and its specs, with these numbers for the names."""
        if not sizes or self._evaluator is None:
            return self.call, self._expected
        shapes, kwargs = self._evaluator(sizes)
        specs = [Spec(shape, x.dtype) for shape, x in zip(shapes, self.specs, strict=True)]
        return self.call.with_numbers(kwargs) if kwargs else self.call, specs

    def run(self, inputs: Sequence[Array], context: Context) -> Sequence[Array]:
        (call, specs), count = self.sized(context.sizes), len(self.call.arguments)
        if call.is_random:
            context = context._replace(stream=self.stream)
        if context.sizes and not self.is_static and not all(is_fixed(x.shape) for x in specs):
            specs = call.expect(inputs) if self.op in registry.builtins else specs  # numbers may tell more
        try:
            if specs is not self._expected and limits.is_memory_limited:
                limits.check_memory(
                    byte_count(specs) * (call.traits.moves != "view") + call.scratch(inputs, specs)
                )
            if not self.changes_state:
                return call.run(inputs, specs, context)
            states = [state.copy() for state in inputs[count:]]
            return call.run([*inputs[:count], *states], specs, context) + states
        except (InvalidInput, PluginFailed) as error:
            error.is_a_primitives = call.is_all_ours
            raise


@dataclass(eq=False)
class Program:
    inputs: dict[str, Symbol]
    steps: list[Step]
    outputs: list[Symbol]
    states: dict[str, Symbol] = field(default_factory=dict)  # auxiliary states, as they are afterwards

    @property
    def results(self) -> list[Symbol]:
        return [*self.outputs, *self.states.values()]

    @property
    def constants(self) -> list[Symbol]:
        read = dict.fromkeys([*(x for step in self.steps for x in step.reads), *self.results])
        given = set(self.inputs.values())
        return [x for x in read if x.source is None and x.contents is not None and x not in given]

    @property
    def is_random(self) -> bool:
        return any(step.call.is_random for step in self.steps)

    @cached_property
    def has_arbitrary_phases(self) -> bool:
        """Only backward can tell whether its outputs depend on them."""
        steps = (step for step in self.steps if step.call.traits.arbitrary_phases)
        return any(spec.dtype.kind == "c" for step in steps for spec in step.specs)

    @property
    def open_holes(self) -> set[Hole]:
        """Those that its steps must be told, and that no earlier one of them tells."""
        holes: set[Hole] = set()
        for step in reversed(self.steps):
            holes.difference_update(hole for x in step.outputs for hole in x.holes if holes)
            holes |= step.holes
        return holes

    def pruned(self) -> Program:
        """Without the steps that no result needs."""
        return replace(self, steps=needed(self.steps, self.results)[0])

    def given(self, known: Mapping[str, Symbol]) -> Program:
        """What is left to do when these symbols are inputs too. It has only the inputs that it reads."""
        steps, read = needed(self.steps, self.results, set(known.values()))
        read.difference_update(x for step in steps for x in step.outputs)
        inputs = {symbol: name for name, symbol in {**known, **self.inputs}.items() if symbol in read}
        return replace(self, inputs={name: symbol for symbol, name in inputs.items()}, steps=steps)

    def check_memory(self, purpose: str = "", fuses: bool = False) -> None:
        """Refuse a program whose live values would, at any step, pass the limit."""
        sizes = {x: byte_count([x]) for step in self.steps for x in step.outputs}
        if fuses:  # sliding windows aren't stored, nor is what is computed for each of their elements
            ends = (
                x.reads if x.op == "np::overlap_add" else x.outputs for x in self.steps if x.op in _SLIDING
            )
            windows = {xs[0].shape for xs in ends}
            sizes |= {x: 0 for x in sizes if x.shape in windows}
        live, peak, scratches = 0, 0, dict[Any, int]()
        for step, dead in zip(self.steps, last_uses(self.steps, self.results), strict=True):
            live += sum([sizes[x] for x in step.outputs])
            kind = (step.call, *step.input_specs, *step.specs)
            if kind not in scratches or live + scratches[kind] > peak:
                with blame(step.origin):
                    is_sized = step.is_static and all(x.is_static for x in step.outputs)
                    scratches[kind] = step.call.scratch(step.inputs, step.specs) if is_sized else 0
                    limits.check_memory(peak := max(peak, live + scratches[kind]), purpose)
            live -= sum([sizes.get(x, 0) for x in dead])


def new_step(
    call: Call, inputs: Sequence[Symbol | None], likes: Iterable[Any], origin: Origin | None, stream: int = 0
) -> Step:
    """A step whose outputs are new symbols. Its results have the shapes and dtypes of `likes`."""
    step = Step(call, inputs, [], origin, stream)
    states = step.reads[len(step.reads) - len(call.aux) :] if call.may_change_states else []
    step.outputs += [Symbol(like.shape, like.dtype, step) for like in (*likes, *states)]
    return step


@contextmanager
def blame(origin: Origin | None) -> Iterator[None]:
    """Name the node in any error."""
    try:
        yield
    except OpserveError as error:
        raise (error.at(origin.place) if origin else error) from error.__cause__


def last_uses(steps: Sequence[Any], results: Iterable[Symbol]) -> list[list[Symbol]]:
    """For each step, or anything with `reads` and `outputs`, the symbols that nothing after it needs."""
    later, dead = set(results), []
    for step in reversed(steps):
        dead.append([x for x in dict.fromkeys(step.reads + step.outputs) if x not in later])
        later.update(step.reads)
    return dead[::-1]


def _holes_in(sizes: Iterable[Any]) -> frozenset[Hole]:
    return frozenset(
        x for size in sizes if isinstance(size, PrimExpr) for x in variables(size) if type(x) is Hole
    )


def _tells(step: Step, holes: set[Hole]) -> bool:
    """Whether it is the first to have one of these sizes."""
    own = holes.intersection(hole for x in step.outputs for hole in x.holes) - step.holes
    return bool(own.difference(hole for x in step.reads for hole in x.holes))


def needed(
    steps: Sequence[Step], results: Iterable[Symbol], known: Any = frozenset()
) -> tuple[list[Step], set[Symbol]]:
    """Those of the steps that the results depend on, short of what is known, and all that is read."""
    read, kept, holes = set(results), [], set[Hole]()
    for step in reversed(steps):
        if (
            step.call.has_effect
            or any(x in read and x not in known for x in step.outputs)
            or (holes and _tells(step, holes))
        ):
            kept.append(step)
            read.update(step.reads)
            if holes:
                holes.difference_update(hole for x in step.outputs for hole in x.holes)
            holes |= step.holes
    return kept[::-1], read
