"""A request as programs.

Most requests are one program. Where a size depends on values, the request stops there, and a next stage is
made once they are known.
"""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from opserve.base.arrays import Array
from opserve.base.errors import ShapeMismatch, excerpt
from opserve.operators.call import Call
from opserve.operators.differences import is_floating
from opserve.operators.shapes import Dim
from opserve.operators.solver import Solver
from opserve.program.form import Program, Step, Symbol, new_step
from opserve.program.sizing import Sizing
from opserve.tracing.expansion import Expanding, Expansion


def streams(steps: Sequence[Step]) -> Iterable[int]:
    """A number for each step that draws. Others don't count, since they differ with how it is traced."""
    return itertools.accumulate((step.call.is_random for step in steps), initial=0)


class Stage:
    """The part of a request that can be planned with what is known so far. A subclass adds the steps."""

    def __init__(
        self, inputs: dict[str, Symbol], varying: Iterable[str], names: list[str], is_derived: bool
    ) -> None:
        """A derivative needs every size, so its last stage follows the last step of unknown sizes."""
        self.names, self._is_derived = names, is_derived  # the names are the outputs'
        self._whole = Program(inputs, [], [])  # all stages so far; it has outputs once no step is left
        self._varying = {inputs[name] for name in varying if name in inputs}  # all that isn't constant
        self._values: dict[Any, Symbol] = {}  # the subclass's own, as the program has them
        self._wanted: set[Symbol] = set()  # those whose contents the next stage needs
        self.carried: dict[str, Symbol] = {}  # results of earlier stages
        self.handed_on: dict[str, Symbol] = {}
        self.is_last = False
        self.identity: str | None = None  # on disk, where the plans that follow it are kept under this

    @property
    def subject(self) -> str:
        """As a message names it."""
        return f"the graph of {excerpt(self.names[0])}"

    @property
    def whole(self) -> Program:
        """For the last stage, the steps of all, with the sizes that were learned."""
        return self._whole

    @property
    def arrays(self) -> list[Array]:
        """Those that tracing has made."""
        return [symbol.contents for symbol in self._whole.constants]

    # These are asked at each call, of a last stage that is copied no further.

    @cached_property
    def value_bytes(self) -> Dim:
        counts = Counter(x.spec for step in self._whole.steps for x in step.outputs if x.is_sized)
        return sum(count * x.dtype.itemsize * math.prod(x.shape) for x, count in counts.items())

    @cached_property
    def is_approximate(self) -> bool:
        return any(step.call.is_approximate for step in self._whole.steps)

    @cached_property
    def needs_gradients(self) -> list[bool]:
        """Whether backward's caller must bring each output's. A loss head makes its own."""

        def is_read(source: Step) -> bool:
            return bool((needed := source.call.dependency()) and needed.out_grads)

        return [is_floating(y) and (y.source is None or is_read(y.source)) for y in self._whole.outputs]

    def program(self) -> Program:
        """This stage's own steps. Unless it is the last, its outputs are those of `handed_on`."""
        if self.is_last:
            return self._whole.given(self.carried)
        return replace(self._whole, outputs=[*self.handed_on.values()], states={}).given(self.carried)

    @property
    def wanted(self) -> list[bool]:
        """Of each result, whether the next stage needs its contents, and not only its spec."""
        return [x in self._wanted for x in self.handed_on.values()]

    def after(self, results: Sequence[Any]) -> Self:
        """`results` are symbols, with contents if those are `wanted`."""
        pairs = [*zip(self.handed_on.values(), results, strict=True)]
        learned = {x: Symbol(y.shape, y.dtype, x.source) for x, y in pairs if not x.is_sized}

        def known(symbols: Mapping[Any, Symbol]) -> dict[Any, Symbol]:
            return {key: learned.get(x, x) for key, x in symbols.items()}

        def sized(step: Step) -> Step:
            if learned.keys().isdisjoint(step.outputs) and learned.keys().isdisjoint(step.reads):
                return step
            inputs, outputs = ([x and learned.get(x, x) for x in xs] for xs in (step.inputs, step.outputs))
            return replace(step, inputs=inputs, outputs=outputs)  # type: ignore[arg-type]

        stage, whole = copy.copy(self), self._whole
        stage.identity = None
        stage._whole = Program(known(whole.inputs), [*map(sized, whole.steps)], [], known(whole.states))
        stage._values, stage.carried = known(self._values), known(self.carried | self.handed_on)
        stage._varying, stage._wanted = {*self._varying, *learned.values()}, set()
        try:
            stage._go_on({learned.get(x, x): y.contents for x, y in pairs if x in self._wanted})
        except ShapeMismatch as error:
            error.is_a_primitives = True  # values have led to these sizes
            raise
        return stage

    def _go_on(self, contents: Mapping[Symbol, Array]) -> None:
        """Add the steps that are ready now, and call `_finish`."""
        raise NotImplementedError

    def _add_step(self, step: Step) -> None:
        if not (
            step.is_pure and self._varying.isdisjoint(step.reads) and all(x.is_sized for x in step.outputs)
        ):
            self._varying.update(step.outputs)
        self._whole.steps.append(step)

    def _finish(self, heads: Sequence[Any], read_later: Sequence[Any] | None) -> None:
        """`read_later` has what the steps that are left read. It is None if none is left."""
        unsized = [x for step in self._whole.steps for x in step.outputs if not x.is_sized]
        self.is_last, self.handed_on = read_later is None and not (self._is_derived and unsized), {}
        if self.is_last:
            self._whole = replace(self._whole, outputs=[self._values[head] for head in heads]).pruned()
            return
        later = [self._values[x] for x in (*(read_later or ()), *heads) if x in self._values]
        given = {*self._whole.inputs.values(), *self.carried.values()}
        for x in dict.fromkeys([*later, *unsized, *self._whole.states.values()]):
            if x in self._wanted or (x in self._varying and x not in given):
                name = f"\0stage{len(self.carried)}.{len(self.handed_on)}"  # as no input is named
                self.handed_on[name] = x


class CallStage(Stage):
    """The stages of one call: its operator's expansion if it `expands`, and otherwise a single step."""

    def __init__(self, call: Call, inputs: Mapping[str, Any], expands: bool, is_derived: bool) -> None:
        symbols = {name: Symbol(x.shape, x.dtype) for name, x in inputs.items()}
        super().__init__(symbols, symbols, call.outputs, is_derived)
        self._call, self._contents = call, dict[Symbol, Array]()
        self._traced: Expansion | None = None
        self._left: list[Step] = []
        self._sizes: dict[str, int] = {}
        if not expands:
            arguments = [*map(symbols.get, call.inputs)]
            self._add_step(step := new_step(call, arguments, call.expect(arguments), None))
            self._values = {x: x for x in step.outputs}
            self._traced = Expansion([], Program({}, [], step.outputs))
        self._go_on({})

    @property
    def subject(self) -> str:
        return self._call.operator.name

    def _go_on(self, contents: Mapping[Symbol, Array]) -> None:
        self._contents = {**self._contents, **contents}
        if self._traced is None and not self._expand():
            self._values = {x: x for x in self._wanted}
            return self._finish([], [*self._wanted])
        assert self._traced is not None
        sizing, waiting, self._left = Sizing(dict(self._sizes), self._values), self._left, []
        for symbol, twin in [*self._values.items()]:
            sizing.learn(symbol, twin)
        for step in waiting:
            if sized := sizing.copy(step):
                self._add_step(sized)
            else:
                self._left.append(step)
        self._sizes, ends, count = sizing.sizes, self._traced.outputs or [], len(self._call.outputs)
        self._values.update((x, x) for x in ends if x not in self._values and x.source is None)
        if not self._left:
            self._whole.states = dict(
                zip(self._call.aux, map(self._values.__getitem__, ends[count:]), strict=False)
            )
        later = [*(x for step in self._left for x in step.reads), *ends[count:]]
        return self._finish(ends[:count], later if self._left else None)

    def _expand(self) -> bool:
        """False if it needs the contents of some inputs first."""
        call, arguments = self._call, [*map(self._whole.inputs.get, self._call.inputs)]
        assert isinstance(call.own, Expanding)
        seen = [x and Symbol(*x.spec, None, self._contents.get(x), x in self._contents) for x in arguments]
        with Solver():
            traced = call.guard(call.own.expand, call.env, seen)
        self._wanted = {x for place in traced.wanted if (x := arguments[place])}
        if not self._wanted:
            self._traced = traced
            self._values = {x: y for x, y in zip(seen, arguments, strict=True) if x and y}
            self._left = [
                *map(lambda step, at: replace(step, stream=at + 1), traced.steps, streams(traced.steps))
            ]
        return not self._wanted
