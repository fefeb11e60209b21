"""A trace: the calls that some code has made, in order, on values that it doesn't know."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary, finalize

import numpy as np

from opserve.base.arrays import DTYPES, Array
from opserve.base.budget import Cache, Cost
from opserve.base.errors import PluginFailed, TooLarge
from opserve.base.limits import limits
from opserve.base.specs import Spec
from opserve.expr.sizes import is_given
from opserve.operators.base import Operator
from opserve.operators.call import Call, Context
from opserve.operators.kwargs import GraphValued
from opserve.operators.shapes import Hole
from opserve.program.form import Origin, Program, Step, Symbol, new_step
from opserve.tracing.owners import users_line

_CALLS_KEPT = 4096
_BYTES_PER_STEP = 2048  # with its share of a derivative


class Untraceable(PluginFailed):
    """Code did something with a stand-in that can't be recorded."""

    line: Any = None  # the user's


class TooLong(TooLarge):
    """A trace has more steps than it may."""


class Trace:
    """Inside `with Trace():`, stand-ins record here.

    `on_values`, it runs each step as it records it, and code may branch on what that gives.
    """

    def __init__(
        self, is_train: bool = False, *, on_values: Context | None = None, most_steps: int | None = None
    ) -> None:
        self.is_train, self.on_values, self._most_steps = is_train, on_values, most_steps or limits.nodes
        self.steps: list[Step] = []
        self.user: Any = None  # the `Following`, if it is of a user's code
        self.unknown_count = 0  # of the steps whose results aren't known
        self.clock = itertools.count()  # stand-ins take their age from it
        self.drafts: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.journal: dict[int, Any] | None = None  # stand-ins as they were, while changes may be undone
        self._held = 0  # bytes of values
        self.wanted: list[Symbol] = []  # whose contents were asked for in vain
        self.refusal: Untraceable | None = None  # kept, since the traced code may swallow it
        self._earlier: dict[Any, Step] = {}
        self._constants: dict[bytes, Symbol] = {}
        self._origin: Origin | None = None
        self._stream = 0

    @classmethod
    def extending(cls, steps: Iterable[Step], is_train: bool = False, most_steps: int = sys.maxsize) -> Self:
        """For a transform, which starts from steps that there are, and adds a few for each."""
        trace = cls(is_train, most_steps=most_steps)
        for step in steps:
            trace.adopt(step)
        return trace

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    @contextmanager
    def as_part_of(self, step: Step) -> Iterator[None]:
        """What is recorded inside has the step's node, its mode and its draws."""
        before = self._origin, self._stream, self.is_train
        self._origin, self._stream, self.is_train = step.origin, step.stream, step.call.is_train
        yield
        self._origin, self._stream, self.is_train = before

    def bind(self, operator: Operator, kwargs: Mapping[str, Any], input_count: int) -> Call:
        key = (operator, repr(kwargs), self.is_train, input_count)
        return _calls.get(key) or _calls.put(
            key, Call(operator, kwargs, is_train=self.is_train, input_count=input_count)
        )

    def record(self, call: Call, inputs: Sequence[Symbol | None]) -> list[Symbol]:
        """Add a call, unless it has been made before, and give its results."""
        return self.add(call, call.guard(call.complete, inputs), None)

    def add(self, call: Call, inputs: Sequence[Symbol | None], specs: Iterable[Any] | None) -> list[Symbol]:
        """The same for all of its inputs, and perhaps with the specs of its results."""
        if earlier := self._earlier.get((call, *inputs)):
            return earlier.results
        self.check_length()
        specs = _inferred(Step(call, inputs, []), self.on_values is not None) if specs is None else specs
        step = new_step(call, inputs, specs, self._origin, self._stream)
        is_known = step.is_pure and all(symbol.is_known for symbol in step.reads)
        for symbol in step.outputs:
            symbol.is_known = is_known
        self.unknown_count += not is_known
        if self.user and not is_known:
            self.user.note(step)
        if self.on_values is not None:
            _run(step, self.on_values)
            self._held += _BYTES_PER_STEP + sum(x.contents.nbytes for x in step.results)  # type: ignore[union-attr]
            limits.check_memory(self._held, "to record the path that it takes")
        self.adopt(step)
        return step.results

    def check_length(self, more: int = 0) -> None:
        """On values, only memory bounds it."""
        if len(self.steps) + more >= self._most_steps and self.on_values is None:
            raise TooLong(f"its loops would unroll to more than {self._most_steps:,} operations")

    def adopt(self, step: Step) -> None:
        self.steps.append(step)
        if step.is_pure:
            self._earlier.setdefault((step.call, *step.inputs), step)

    def cut(self, start: int) -> list[Step]:
        """Take out the steps from this one on."""
        steps, self.steps[start:] = self.steps[start:], []
        for step in filter(self.has, steps):
            del self._earlier[step.call, *step.inputs]
        return steps

    def splice(self, program: Program, inputs: Mapping[str, Symbol]) -> list[Symbol]:
        """Record a program's steps on these symbols, and give its outputs."""
        twins = {symbol: inputs[name] for name, symbol in program.inputs.items() if name in inputs}
        twins |= {x: self._constants.setdefault(x.digest, x) if x.digest else x for x in program.constants}
        for step in program.steps:
            results = self.add(step.call, [x and twins[x] for x in step.inputs], step.results)
            twins.update(zip(step.results, results, strict=True))
        return [twins[symbol] for symbol in program.outputs]

    def has(self, step: Step) -> bool:
        """Whether a pure call was recorded here, so that its inputs may be read here too."""
        return self._earlier.get((step.call, *step.inputs)) is step

    def constant(self, array: Array) -> Symbol:
        """The array as it is now. Equal ones are stored once, however many traces use them."""
        if array.dtype.name not in DTYPES:
            refuse(f"a constant of dtype {array.dtype}", "use numbers")
        array = np.asarray(array, DTYPES[array.dtype.name], order="C")
        fingerprint = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
        fingerprint.update(array.reshape(-1).view("uint8").data)
        digest = fingerprint.digest()
        if digest not in self._constants:
            if (stored := _arrays.get(digest)) is None:
                stored = _arrays[digest] = array.copy()
                stored.flags.writeable = False
                _digests[id(stored)] = digest
                finalize(stored, _digests.pop, id(stored))
            self._constants[digest] = Symbol(array.shape, array.dtype, None, stored, True, digest)
        return self._constants[digest]


def _inferred(step: Step, is_run: bool) -> list[Spec]:
    if all(x.is_given for x in step.reads) and all(map(is_given, step.expressions)):
        found: Iterable[Any] = step.call.expect(step.inputs, is_run)
    else:
        given = [Symbol(None, None) if x is None else x for x in step.inputs]
        found = zip(*step.call.infer_all([x.shape for x in given], [x.dtype for x in given])[1:], strict=True)
    return [
        Spec(shape and tuple(Hole(fillable=False) if size is None else size for size in shape), dtype)
        for shape, dtype in found
    ]


def _run(step: Step, context: Context) -> None:
    """Give its results their values. Those that can have no gradient count as known."""
    inputs = [x and x.contents for x in step.inputs]
    inputs[len(step.call.arguments) :] = [x.copy() for x in inputs[len(step.call.arguments) :]]  # type: ignore[union-attr]
    specs = [x.spec if x.is_static else Spec(None, x.dtype) for x in step.results]
    for symbol, result in zip(step.results, step.call.run(inputs, specs, context), strict=True):
        symbol.shape, symbol.dtype = result.shape, result.dtype
        symbol.contents = result if step.call.trusted else result.copy()
        symbol.is_known |= result.dtype.kind not in "fc"


def _cost_of(call: Call) -> Cost:
    """A kwarg may be a graph with constants."""
    graphs = (x for x in call.kwargs.values() if isinstance(x, GraphValued))
    constants = [x for graph in graphs for x in graph.args.values() if digest_of(x)]  # type: ignore[attr-defined]
    return Cost(call.own_bytes, constants)


def digest_of(array: Array) -> bytes | None:
    """The digest of an array that is one of the traces' constants."""
    return _digests.get(id(array))


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
_calls = Cache(_cost_of, _CALLS_KEPT)
_arrays: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
_digests: dict[int, bytes] = {}  # by the ids of those arrays


def is_tracing() -> bool:
    return _current.get() is not None


def following() -> Any:
    """What follows the user's code that is being traced, if any is."""
    trace = _current.get()
    return trace and trace.user


def current_trace() -> Trace:
    if (trace := _current.get()) is None:
        raise Untraceable(
            "a stand-in is used after its trace has ended; a traced function must keep no state"
        )
    return trace


def refuse(what: str, cure: str) -> NoReturn:
    trace, refusal = current_trace(), Untraceable(f"{what} can't be traced; {cure}")
    trace.refusal, refusal.line = trace.refusal or refusal, users_line()
    raise refusal
