"""`StandIn`: what traced code has in place of an array. Like one, it is mutable and has views."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opserve.base.arrays import DTYPES, Array, DType, read_only
from opserve.base.errors import ShapeMismatch
from opserve.expr.nodes import PrimExpr, Undecidable
from opserve.operators.base import Operator
from opserve.operators.registry import registry
from opserve.operators.shapes import Dim, Shape, product
from opserve.program.folding import contents_of, is_plain
from opserve.program.form import Symbol
from opserve.tracing.trace import current_trace, following, refuse

# Filled by `dispatch` and the functions: what stands for each of NumPy's, and for each method of an array.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}

_SELECT = "compute both sides and choose with np.where"
_UNTRACED = "write it with functions that the manual lists"


class Undeclared(Undecidable):
    """Code needed a shape or a dtype that nothing has told."""


class View(NamedTuple):
    """How a view follows from its base, and the base a change in it. Without `put`, it is read-only."""

    take: Callable[[StandIn], StandIn]
    put: Callable[[StandIn, StandIn], StandIn] | None = None
    is_certain: bool = True  # else NumPy might have made a copy, depending on the layout in memory


class StandIn:
    """`is_ordered` and `is_compact` say what is sure of NumPy's layout: axes in C's order, and no gaps.

    `is_scalar` marks what NumPy would give as a scalar, which an operator such as += replaces, and `is_weak`
    what would be one of Python's own numbers.

    An array that a user's code makes of known values is a *draft*. It holds that array, and NumPy works
    on it, until a traced value is written into it.
    """

    _seen: Symbol  # its base's value when its own was last derived
    _view: View
    namespace: Any  # what a built-in's backward has for `xp`
    is_weak = is_frozen = False  # frozen, it may share memory with an array that wouldn't see a write
    _draft: Array | None = None
    _drafted_from: tuple[StandIn, Callable[[], StandIn]] | None = None  # a view's base, and how to trace it

    def __init__(self, symbol: Symbol, is_ordered: bool = False) -> None:
        self._symbol, self._trace, self._doubt = symbol, current_trace(), False
        self._base: StandIn | None = None
        self.born = next(self._trace.clock)
        self.indexed: tuple[StandIn, list[Any]] | None = None  # the array and the slices that gave it
        self.is_ordered = is_ordered or (symbol.shape is not None and len(symbol.shape) < 2)
        self.is_compact, self.is_scalar = True, symbol.shape == ()

    @classmethod
    def of_input(cls, symbol: Symbol) -> StandIn:
        stand_in = cls(symbol, is_ordered=True)
        stand_in.is_scalar = False
        return stand_in

    @classmethod
    def of_array(cls, array: Array, base: StandIn | None = None, again: Any = None) -> StandIn:
        draft = cls(Symbol(array.shape, array.dtype), array.flags.c_contiguous)
        draft._draft, draft._drafted_from, draft.is_scalar = (
            array,
            None if base is None else (base, again),
            False,
        )
        draft.is_compact = array.flags.forc
        draft._trace.drafts[id(draft)] = draft
        return draft

    @staticmethod
    def can_draft(value: Any) -> bool:
        return type(value) in (np.ndarray, np.memmap) and value.dtype.name in DTYPES and value.dtype.isnative

    @property
    def draft(self) -> Array | None:
        if self._drafted_from and self._drafted_from[0].draft is None:
            self.end_draft()
        return self._draft

    def end_draft(self) -> None:
        array, source = self._draft, self._drafted_from
        self._draft = self._drafted_from = None
        if source:
            source[0].end_draft()
            vars(self).update(vars(source[1]()))
        elif array is not None:
            self._symbol = self._trace.constant(array)

    @property
    def known(self) -> Array | None:
        """Its contents, if no input of the trace has a part in them; on values, if none has a gradient."""
        if self.draft is not None:
            return self._draft
        may_ask = (self._trace.user or self._trace.on_values) and self.symbol.is_known
        return contents if may_ask and is_plain(contents := contents_of(self.symbol)) else None

    def plain(self) -> Any:
        """What NumPy would have in its place. It must be known, or the trace on values."""
        if self.draft is not None:
            return self._draft
        array = read_only(self.symbol.contents if self._trace.on_values else self.known)
        return array.item() if self.is_weak else array[()] if self.is_scalar else array

    def value(self, what: str, is_flat: bool = False, cure: str = _UNTRACED) -> Any:
        """For code that needs the contents. `is_flat` says that no gradient is lost with them."""
        if self.known is not None or (is_flat and self._trace.on_values):
            return self.plain()
        return (
            self._trace.user.left(self, what)
            if self._trace.on_values and self._trace.user
            else refuse(what, cure)
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that code which asks whether it has an array takes the branch that it would with one."""
        return np.ndarray

    @property
    def symbol(self) -> Symbol:
        """Its value as it is now."""
        if self._trace is not current_trace():
            refuse("a stand-in from an earlier call", "a traced function must keep no state")
        if self._draft is not None and self.draft is not None:
            return self._trace.constant(self._draft)
        if self._base is not None and (current := self._base.symbol) is not self._seen:
            self._note_change()
            self._doubt |= not self._view.is_certain
            self._symbol, self._seen = self._view.take(StandIn(current)).symbol, current
        if self._doubt:
            refuse(
                "a change to an array that may or may not share memory with its reshape",
                "add .copy() to that",
            )
        return self._symbol

    def viewed(self, view: View, is_ordered: bool = False, is_compact: bool = False) -> StandIn:
        """A view. The flags say whether it keeps what is sure of the layout."""
        self.end_draft()
        seen = self.symbol
        result = StandIn(view.take(StandIn(seen)).symbol, self.is_ordered and is_ordered)
        result.is_compact, result.is_scalar = self.is_compact and is_compact, False
        if not self.is_scalar:
            result.follow(self, view)
        return result

    def follow(self, base: StandIn, view: View) -> None:
        base.end_draft()
        self._base, self._view, self._seen = base, view, base.symbol

    def is_view_of(self, base: StandIn, key: list[Any]) -> bool:
        return self.indexed is not None and self.indexed[0] is base and self.indexed[1] == key

    def assign(self, value: StandIn) -> None:
        """Take a value of its own shape and dtype, as do all that share its memory."""
        if self.is_frozen:
            refuse("a write into an array that may have two names", "copy it")
        self.end_draft()
        self._note_change()
        symbol, base = value.symbol, self._base
        if base is not None and not self._view.is_certain:
            base.cast_doubt()
            self._base = None
        elif base is not None:
            if self._view.put is None:
                raise ValueError("assignment destination is read-only")
            base.assign(self._view.put(StandIn(base.symbol), value))
            self._seen = base.symbol
        self._symbol = symbol

    def _note_change(self) -> None:
        if (journal := self._trace.journal) is not None and id(self) not in journal:
            journal[id(self)] = (
                self,
                {"_symbol": self._symbol, "_seen": getattr(self, "_seen", None), "_base": self._base},
            )

    @property
    def root(self) -> StandIn:
        """The array that owns its memory."""
        return self._base.root if self._base is not None and self._view.is_certain else self

    def freeze(self) -> StandIn:
        self.root.is_frozen = True
        return self

    def may_be(self, other: StandIn, is_written: bool) -> None:
        """It may be the other array under a new name, so after a write to either, the other is refused."""
        if is_written:
            other.cast_doubt()
        else:
            self.follow(other, View(lambda _, symbol=self._symbol: StandIn(symbol), is_certain=False))  # type: ignore[misc]

    def cast_doubt(self) -> None:
        self._doubt = True
        if self._base is not None:
            self._base.cast_doubt()

    @property
    def shape(self) -> Any:
        shape: Shape | None = self._symbol.shape
        if shape is None:
            raise Undeclared("the shape of a value is needed, and isn't known; give `shapes`")
        return shape

    @property
    def dtype(self) -> DType:
        if self._symbol.dtype is None:
            raise Undeclared("the dtype of a value is needed, and isn't known; declare the inputs' dtypes")
        return self._symbol.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    T = property(lambda self: np.transpose(self))
    mT = property(lambda self: np.swapaxes(self, -1, -2))
    real = property(lambda self: np.real(self))
    imag = property(lambda self: np.imag(self))
    flat = property(lambda self: np.ravel(self))

    def __getattr__(self, name: str) -> Any:
        if name in METHODS and (self._draft is None or not self._trace.user):
            return METHODS[name].__get__(self)
        if self.is_scalar and name in ("is_integer", "bit_length", "bit_count", "as_integer_ratio", "hex"):
            return getattr(self.value(f".{name}", is_flat=name.startswith(("is", "bit"))), name)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        if self._trace.user and callable(getattr(np.ndarray, name)):
            return partial(self._trace.user.method, name, self)
        return getattr(self.value(f"the attribute .{name}"), name)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[StandIn]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self._subscript("__getitem__", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._subscript("__setitem__", key, value)

    def _subscript(self, name: str, key: Any, *value: Any) -> Any:
        if user := self._trace.user:
            key = user.undrafted(key)
            result = user.on_drafts(getattr(np.ndarray, name), METHODS[name], self, key, *value)
            if result is not NotImplemented:
                return result
            if user.control:
                self, key = METHODS["with_traced_slices"](self, user.control.as_arrays(key))
        try:
            return METHODS[name](self, key, *value)
        except ShapeMismatch:  # on values, NumPy raises its own error, for an `except` to catch
            if not (user and self._trace.on_values):
                raise
        return user.method(name, self, key, *value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return METHODS["call_ufunc"](ufunc, method, *inputs, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if self._trace.user and (function not in FUNCTIONS or self.draft is not None):
            return self._trace.user.call(function)(*arguments, **options)
        if function not in FUNCTIONS:
            refuse_function(f"{function.__module__}.{function.__name__}")
        return FUNCTIONS[function](*arguments, **options)

    @staticmethod
    def record_call(
        operator: Operator, inputs: Sequence[Any], kwargs: Mapping[str, Any], is_train: Any
    ) -> Any:
        return METHODS["record_call"](operator, inputs, kwargs, is_train)

    def __array__(self, dtype: Any = None, **_: Any) -> Any:
        return np.array(self.value("a conversion to a plain array"), dtype)

    def __bool__(self) -> bool:
        return bool(self.value("a branch on values", True, _SELECT))

    def __float__(self) -> float:
        return float(self.value("a conversion to a Python number"))

    def __complex__(self) -> complex:
        return complex(self.value("a conversion to a Python number"))

    def __int__(self) -> int:
        return int(self.value("a traced value as a Python number", True))

    def __round__(self, *digits: Any) -> Any:
        return round(self.value("a traced value as a Python number", True), *digits)

    def __index__(self) -> int:
        return operator.index(self.value("a traced value as a size, or as an index into a list,", True))

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.value("a traced value as a key", True))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __copy__(self, *_: Any) -> Any:
        return self.copy()

    __deepcopy__ = __copy__

    def _shown(self) -> Any:
        if (user := self._trace.user) and user is following():
            if (user.only_shapes or (user.control and user.control.is_failing)) and self.known is None:
                return "..."
            self._trace.user.texts.append(StandIn(self.symbol))
            return self.value("a traced value as text", True)
        return f"<stand-in for {self._symbol.dtype} {self._symbol.shape}>"

    def __repr__(self) -> str:
        return shown if type(shown := self._shown()) is str else repr(shown)

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return shown if type(shown := self._shown()) is str else format(shown, spec)


def refuse_function(name: str) -> NoReturn:
    refuse(name, _UNTRACED)


def _refuse_assigning(name: str) -> None:
    def assign(*_: Any) -> None:
        refuse(f"assigning to .{name}", "assign to x[...], or make a new array")

    # Without a getter, reading falls to `__getattr__`.
    setattr(StandIn, name, vars(StandIn).get(name, property()).setter(assign))


for _name in "real", "imag", "shape", "dtype", "strides":
    _refuse_assigning(_name)


StandIn.flat = StandIn.flat.setter(lambda self, value: np.put(self, np.arange(self.size), value))


def is_stand_in(value: Any) -> bool:
    return type(value) is StandIn


def is_number(value: Any) -> bool:
    """Whether it is one of Python's own, or a symbolic size. Such a number has no dtype."""
    return type(value) in (bool, int, float, complex) or isinstance(value, PrimExpr)


def is_traced(value: Any) -> bool:
    """Whether it is, or holds, a stand-in or a symbolic size."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return is_stand_in(value) or isinstance(value, PrimExpr)


def as_stand_in(value: Any) -> Any:
    """What `np.asarray` would give. Arrays and numbers become constants."""
    if is_stand_in(value):
        return value
    if (user := following()) and (stand_in := user.met(value)) is not None:
        return stand_in
    if user and user.control and (array := user.control.as_arrays(value)) is not value:
        return as_stand_in(array)
    if value is None or isinstance(value, dict):
        refuse(
            f"{'None' if value is None else 'a dict'} in place of an array",
            "a function returns an array, or a tuple with one for each of its `outputs`",
        )
    if isinstance(value, np.ndarray) and type(value) not in (np.ndarray, np.memmap):
        refuse(f"a {type(value).__name__}", "its arithmetic is its own, so make it a plain array first")
    if not is_traced(value):
        array = np.asarray(value)
        return StandIn(current_trace().constant(array), array.flags.c_contiguous)
    if isinstance(value, PrimExpr):
        return apply("np::sizes", values=(value,))[0] if "int" in value.dtype else as_stand_in(0.0) + value
    if all(type(x) is int or (isinstance(x, PrimExpr) and "int" in x.dtype) for x in value):
        return apply("np::sizes", values=tuple(value))
    return np.stack([*map(as_stand_in, value)])


def apply(op: str, /, *inputs: Any, **kwargs: Any) -> Any:
    """Record a built-in operator. Gives a new stand-in, or a tuple of several."""
    outputs = StandIn.record_call(registry.builtins[op], inputs, kwargs, None)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def detached(value: Any, is_ordered: bool = False) -> StandIn:
    """The same value in memory of its own."""
    return StandIn(as_stand_in(value).symbol, is_ordered)
