"""A trace: the calls that some code has made, in order, on values that it doesn't know."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary, finalize

import numpy as np

from opserve.base.arrays import DTYPES, Array, DType
from opserve.base.budget import Cache, Cost
from opserve.base.errors import PluginFailed, TooLarge
from opserve.base.limits import limits
from opserve.base.specs import is_fixed
from opserve.expr.nodes import PrimExpr
from opserve.operators.base import Operator
from opserve.operators.call import Call
from opserve.operators.kwargs import GraphValued
from opserve.operators.shapes import Hole, Shape

_CALLS_KEPT, _BYTES_PER_CALL = 4096, 2048


class Untraceable(PluginFailed):
    """Code did something with a stand-in that can't be recorded."""


@dataclass(eq=False, slots=True)
class Symbol:
    """One value in a trace. It never changes. None is unknown."""

    shape: Shape | None
    dtype: DType | None
    source: Equation | None = None
    contents: Array | None = None  # given, or worked out once they were asked for
    is_known: bool = False  # whether they can be worked out
    digest: bytes | None = None  # of a constant that the traced code brought

    @property
    def is_static(self) -> bool:
        return is_fixed(self.shape) and self.dtype is not None


@dataclass(eq=False, slots=True)
class Equation:
    call: Call
    inputs: list[Symbol | None]
    outputs: list[Symbol]

    @property
    def reads(self) -> list[Symbol]:
        return [symbol for symbol in self.inputs if symbol is not None]

    @property
    def expressions(self) -> list[PrimExpr]:
        """The symbolic sizes among its kwargs."""
        values = self.call.kwargs.values()
        items = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
        return [item for item in items if isinstance(item, PrimExpr)]

    @property
    def is_pure(self) -> bool:
        return self.call.trusted and not self.call.is_random

    @property
    def is_static(self) -> bool:
        return all(symbol.is_static for symbol in self.reads) and not self.expressions


class Trace:
    """Inside `with Trace():`, stand-ins record here."""

    def __init__(self, is_train: bool = False) -> None:
        self.is_train = is_train
        self.equations: list[Equation] = []
        self.wanted: list[Symbol] = []  # whose contents were asked for in vain
        self.refusal: Untraceable | None = None  # kept, since the traced code may swallow it
        self._earlier: dict[Any, list[Symbol]] = {}
        self._constants: dict[bytes, Symbol] = {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def bind(self, operator: Operator, kwargs: Mapping[str, Any], input_count: int) -> Call:
        key = (operator, repr(kwargs), self.is_train, input_count)
        return _calls.get(key) or _calls.put(
            key, Call(operator, kwargs, is_train=self.is_train, input_count=input_count)
        )

    def record(self, call: Call, inputs: Sequence[Symbol | None]) -> list[Symbol]:
        """Add a call, unless it has been made before, and give its outputs."""
        equation, key = Equation(call, call.guard(call.complete, inputs), []), (call, *inputs)
        if key in self._earlier:
            return self._earlier[key]
        if len(self.equations) >= limits.nodes:
            raise TooLarge(
                f"tracing has recorded {limits.nodes:,} operations, which is the limit; "
                "a Python loop is unrolled, so use fewer steps or whole-array operations"
            )
        is_known = equation.is_pure and all(symbol.is_known for symbol in equation.reads)
        for shape, dtype in _inferred(equation):
            sizes = shape and tuple(Hole(fillable=False) if size is None else size for size in shape)
            equation.outputs.append(Symbol(sizes, dtype, equation, is_known=is_known))
        self.equations.append(equation)
        if equation.is_pure:
            self._earlier[key] = equation.outputs
        return equation.outputs

    def has(self, equation: Equation) -> bool:
        """Whether a pure call was recorded here, so that its inputs may be read here too."""
        return self._earlier.get((equation.call, *equation.inputs)) is equation.outputs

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


def _inferred(equation: Equation) -> Iterable[Sequence[Any]]:
    call, inputs = equation.call, equation.inputs
    if equation.is_static:
        return call.expect(inputs)
    given = [Symbol(None, None) if x is None else x for x in inputs]
    _, shapes, dtypes = call.infer_all([x.shape for x in given], [x.dtype for x in given])
    return zip(shapes, dtypes, strict=True)


def _cost_of(call: Call) -> Cost:
    """A kwarg may be a long list, or a graph with constants."""
    graphs = (x for x in call.kwargs.values() if isinstance(x, GraphValued))
    constants = [x for graph in graphs for x in graph.args.values() if digest_of(x)]  # type: ignore[attr-defined]
    return Cost(_BYTES_PER_CALL + 16 * len(repr(call.kwargs)), constants)


def digest_of(array: Array) -> bytes | None:
    """The digest of an array that is one of the traces' constants."""
    return _digests.get(id(array))


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
_calls = Cache(_cost_of, _CALLS_KEPT)
_arrays: WeakValueDictionary[bytes, Array] = WeakValueDictionary()
_digests: dict[int, bytes] = {}  # by the ids of those arrays


def is_tracing() -> bool:
    return _current.get() is not None


def current_trace() -> Trace:
    if (trace := _current.get()) is None:
        raise Untraceable(
            "a stand-in is used after its trace has ended; a traced function must keep no state"
        )
    return trace


def refuse(what: str, cure: str) -> NoReturn:
    trace, refusal = current_trace(), Untraceable(f"{what} can't be traced; {cure}")
    trace.refusal = trace.refusal or refusal
    raise refusal
