"""Python's own numbers, its builtins and `math`, for stand-ins.

Such a number is a *weak* stand-in: beside an array it has no dtype, and it raises where NumPy would warn.
"""

import cmath
import functools
import importlib
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opserve.expr.nodes import PrimExpr
from opserve.operators.shapes import maximum, minimum
from opserve.tracing.dispatch import elementwise
from opserve.tracing.owners import shown, users_line
from opserve.tracing.python.placeholders import Grown
from opserve.tracing.stand_in import FUNCTIONS, METHODS, StandIn, apply, as_stand_in, detached, is_stand_in
from opserve.tracing.trace import current_trace, following, refuse

FEW = 32  # items, which are taken one by one
_KINDS = {"b": bool, "i": int, "u": int, "f": float, "c": complex}
_DIVIDING = (np.divide, np.floor_divide, np.remainder, np.divmod)
_GROWING: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.left_shift: operator.lshift,
}
_PROBES_WITH_NUMPYS = np.vectorize(abs)(np.ones(1, "f")).dtype == "float32"  # it differs between versions
_LARGEST = 9.2e18  # of integers; it leaves room below 2**63 for rounding, and for adding small constants
_TOO_LARGE = "of Python's integers has passed 64 bits; make one of them a float"


def weak(value: Any, kind: type | None = None) -> Any:
    """The one element of a stand-in, as the Python number that it would be."""
    if value.size != 1:
        raise TypeError("only an array of one element can be converted to a Python number")
    result = detached(value.reshape(()).astype(kind or _KINDS[value.dtype.kind]))
    result.is_scalar = result.is_weak = True
    return result


def checked(value: Any, is_right: Any, problem: str) -> Any:
    """The value, which can't be had where Python would have raised."""
    if current_trace().on_values:
        return value
    return apply("np::checked", value, is_right, problem=f"{shown(users_line())}: {problem}")


def _values(*operands: Any) -> list[Any]:
    return [x.plain() if is_stand_in(x) else x for x in operands]


def _on_numbers(ufunc: np.ufunc, function: Callable[..., Any], *operands: Any) -> Any:
    """An operator on nothing but Python's numbers."""
    if ufunc in _DIVIDING and _has_value(operands[1]) and not _values(operands[1])[0]:
        raise ZeroDivisionError("division by zero")
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
        operands = tuple(weak(x, int) if is_stand_in(x) and x.dtype == bool else x for x in operands)
    if ufunc is np.power:
        return _power(function, *operands)
    if ufunc in _GROWING and all(type(example(x)) is int for x in operands):
        return _without_wrapping(ufunc, function, *operands)
    result = function(*operands)
    if ufunc in _DIVIDING[:-1] and is_stand_in(operands[1]):
        result = checked(result, np.not_equal(operands[1], 0), "ZeroDivisionError: division by zero")
    if isinstance(result, tuple):
        return tuple(map(weak, result))
    return weak(result).plain() if current_trace().on_values and result.dtype == bool else weak(result)


def _without_wrapping(ufunc: np.ufunc, function: Callable[..., Any], lhs: Any, rhs: Any) -> Any:
    """Python's integers have any length, and ours have 64 bits."""
    if current_trace().on_values:
        return _GROWING[ufunc](*_values(lhs, rhs))
    if ufunc is np.left_shift:
        if type(rhs) is not int:
            refuse("a shift of Python's integers by a traced count", "it may not fit 64 bits")
        return lhs * (1 << rhs)
    result, is_product = function(lhs, rhs), ufunc is np.multiply
    if (
        is_product
        or all(map(is_stand_in, (lhs, rhs)))
        or any(type(x) is int and abs(x) >> 32 for x in (lhs, rhs))
    ):
        rough = ufunc(*(as_stand_in(x).astype(float) for x in (lhs, rhs)))
        result = checked(
            result, abs(rough) < _LARGEST, f"a {'product' if is_product else 'sum'} {_TOO_LARGE}"
        )
    return weak(result)


def _power(function: Callable[..., Any], base: Any, exponent: Any) -> Any:
    """Python's raises where NumPy's is infinite, has complex roots, and has integers of any length."""
    if current_trace().on_values:
        kind = type(result := operator.pow(*_values(base, exponent)))
        if kind is int:
            return result
        return weak(function(weak(as_stand_in(base), complex) if kind is complex else base, exponent))
    if type(exponent) is int and 0 <= exponent <= 2:
        return base * base if exponent == 2 and type(example(base)) is int else weak(function(base, exponent))
    if type(example(base)) is type(example(exponent)) is int and not (type(base) is int and abs(base) <= 1):
        refuse("a power of Python's integers", "it may not fit 64 bits, so make its base a float")
    return weak(_finite(function(base, exponent), (base, exponent), "a power isn't a finite real number"))


def _finite(result: Any, operands: Any, problem: str) -> Any:
    """Python raises unless an operand is already NaN or infinite."""
    is_odd = (np.isnan(x) | (np.isinf(x) & np.isinf(result)) for x in map(as_stand_in, operands))
    return checked(result, functools.reduce(operator.or_, is_odd, np.isfinite(result)), problem)


def _has_value(value: Any) -> bool:
    return bool(current_trace().on_values) or not (is_stand_in(value) or isinstance(value, PrimExpr))


def _is_unknown(value: Any) -> bool:
    return is_stand_in(value) and value.known is None


def _conversion(kind: type) -> Callable[..., Any]:
    def convert(*arguments: Any, **options: Any) -> Any:
        if kind is complex and len(arguments) == 2 and any(map(_is_unknown, arguments)):
            return weak(as_stand_in(arguments[0]) + 1j * as_stand_in(arguments[1]), complex)
        if len(arguments) != 1 or not _is_unknown(x := arguments[0]):
            is_named = len(arguments) == 1 and isinstance(arguments[0], PrimExpr)
            return _named(kind, arguments[0]) if is_named else kind(*arguments, **options)
        if current_trace().on_values:
            number = kind(x.plain())  # it raises as it would
            return weak(x, kind) if kind in (float, complex) else number
        if x.ndim:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        if kind is int and x.dtype.kind == "f":
            x = checked(
                x,
                abs(x.astype(float)) < _LARGEST,
                "ValueError: cannot convert NaN or infinity to an integer, nor over 64 bits",
            )
        return weak(x, kind)

    return convert


def _named(kind: type, size: Any) -> Any:
    return size if kind is int and "int" in size.dtype else weak(as_stand_in(size), kind)


def _len(thing: Any) -> Any:
    rows = thing.array() if type(thing) is Grown else thing
    return rows.shape[0] if is_stand_in(rows) and rows.ndim else len(rows)


def _as_rows(items: Any) -> tuple[Any, bool]:
    """An array for what is too long to take item by item, or None; and whether its items are Python's."""
    rows, kinds = items, {(items.dtype, False)} if _is_unknown(items) else set()
    if type(items) is Grown:
        rows, kinds = items.array(), items.kinds.seen
        if not items.kinds.containers <= {None}:
            return None, False
    elif not kinds or not items.ndim or (type(items.shape[0]) is int and items.shape[0] <= FEW):
        return None, False
    dtypes = {dtype for dtype, is_weak in kinds if not (is_weak and dtype.kind == "i")}
    is_plain = not current_trace().on_values and dtypes <= {rows.dtype}
    return (rows if is_plain else None), all(is_weak for _, is_weak in kinds)


def _sum(terms: Any, start: Any = 0) -> Any:
    rows, is_weak = _as_rows(terms)
    if rows is None or rows.dtype.char not in "fdFDl?" or type(start) not in (int, float):
        return sum(map(following().seen, terms), start)  # a captured array is read live
    if rows.ndim > 1:
        rows = checked(rows, as_stand_in(rows.shape[0]) > 0, "a sum of no arrays is a number")
    if is_weak and rows.dtype.kind == "i":
        rows = checked(rows, abs(rows.astype(float)).sum() < _LARGEST, f"a sum {_TOO_LARGE}")
    return start + (weak(rows.sum(0)) if is_weak else rows.sum(0))


def _truth(usual: Any) -> Callable[..., Any]:
    def reduced(items: Any) -> Any:
        rows = items.array() if type(items) is Grown else items
        if current_trace().on_values or not _is_unknown(rows) or rows.ndim != 1:
            return usual(items)
        return weak(getattr(rows, usual.__name__)())

    return reduced


def _fsum(terms: Any) -> Any:
    rows, _ = _as_rows(terms)
    if rows is not None and rows.ndim == 1:
        return weak(rows.astype(float).sum())
    return weak(as_stand_in(sum(weak(as_stand_in(x), float) for x in terms)))


def _extreme(usual: Any, on_sizes: Callable[..., Any], beats: Callable[..., Any]) -> Callable[..., Any]:
    def pick(best: Any, other: Any) -> Any:
        if not (is_stand_in(best) or is_stand_in(other)):
            has_names = isinstance(best, PrimExpr) or isinstance(other, PrimExpr)
            return on_sizes(best, other) if has_names else usual(best, other)
        result = elementwise("where", beats(other, best), other, best)
        is_weak = all(x.is_weak if is_stand_in(x) else not isinstance(x, np.generic) for x in (best, other))
        return weak(result) if is_weak else result

    def choose(*values: Any, **options: Any) -> Any:
        if options or current_trace().on_values:
            return usual(
                *values, **{k: following().call(x) if callable(x) else x for k, x in options.items()}
            )
        rows, is_weak = _as_rows(values[0] if len(values) == 1 else None)
        if rows is not None and rows.ndim == 1 and rows.dtype.kind != "c":
            rivals = np.where(rows != rows, rows[0], rows)  # NaN wins only if it comes first
            best = rows[rivals.argmax() if usual is max else rivals.argmin()]
            return weak(best) if is_weak else best
        items = [*(values[0] if len(values) == 1 else values)]
        are_numbers = all(
            x.shape == () if is_stand_in(x) else isinstance(x, PrimExpr) or np.isscalar(x) for x in items
        )
        return functools.reduce(pick, items) if items and are_numbers else usual(items)

    return choose


def example(value: Any) -> Any:
    """Something of the type that NumPy would have in its place."""
    if isinstance(value, PrimExpr):
        return 1 if "int" in value.dtype else 1.0
    if not is_stand_in(value):
        return [] if type(value) is Grown else value
    if not value.is_scalar:
        return np.empty(0)
    return _KINDS[value.dtype.kind](1) if value.is_weak else value.dtype.type(1)


def _round(number: Any, ndigits: Any = None) -> Any:
    if not _is_unknown(number) or current_trace().on_values:
        return round(*_values(number, ndigits))
    if ndigits is None:
        return BUILTINS[int](np.rint(number))
    return round(number, ndigits) if number.is_weak else np.round(number, ndigits)


def _fromiter(items: Any, dtype: Any, count: int = -1) -> Any:
    """Whether a generator gives traced values can be told only by running it."""
    items = [*(items if count < 0 else itertools.islice(items, count))]
    return (FUNCTIONS[np.fromiter] if any(map(is_stand_in, items)) else np.fromiter)(items, dtype, count)


BUILTINS: dict[Any, Callable[..., Any]] = {
    **{kind: _conversion(kind) for kind in (bool, int, float, complex)},
    len: _len,
    min: _extreme(min, minimum, operator.lt),
    max: _extreme(max, maximum, operator.gt),
    round: _round,
    isinstance: lambda thing, kinds: isinstance(example(thing), kinds),
    type: lambda thing, *rest, **more: type(example(thing), *rest, **more),
    hasattr: lambda thing, name: hasattr(example(thing), name),
    sum: _sum,
    any: _truth(any),
    all: _truth(all),
    np.fromiter: _fromiter,
    np.empty: lambda *x, **y: following().call(np.zeros)(*x, **y),  # so that two traces are alike
    np.empty_like: lambda *x, **y: following().call(np.zeros_like)(*x, **y),
    np.isscalar: lambda element: np.isscalar(example(element)),
    np.iterable: lambda y: np.iterable(example(y)) and (not is_stand_in(y) or y.ndim > 0),
}


def _special(name: str) -> Callable[..., Any]:
    return lambda *x: getattr(importlib.import_module("scipy.special"), name)(*x)


_SAME_NAMES = (
    "cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod log10 log1p log2 radians sin sinh sqrt tan tanh"
)
_MATH: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAMES.split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    **{name: _special(name) for name in ("erf", "erfc", "gamma")},
    "lgamma": _special("gammaln"),
    "pow": np.power,
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
}


def _mathematical(module: Any, name: str, function: Callable[..., Any]) -> None:
    real, kind = getattr(module, name), float if module is math else complex

    def call(*arguments: Any) -> Any:
        if current_trace().on_values:
            real(*_values(*arguments))  # it raises as it would
        operands = [weak(as_stand_in(x), kind) for x in arguments]
        return weak(
            _finite(function(*operands), operands, f"ValueError: {name} is outside its domain or range")
        )

    FUNCTIONS[real] = call


for _name, _function in _MATH.items():
    _mathematical(math, _name, _function)
    if hasattr(cmath, _name):
        _mathematical(cmath, _name, _function)
for _name in "floor", "ceil", "trunc":
    FUNCTIONS[getattr(math, _name)] = lambda x, name=_name: BUILTINS[int](
        getattr(np, name)(weak(as_stand_in(x)))
    )
for _name in "isnan", "isinf", "isfinite":
    FUNCTIONS[getattr(math, _name)] = lambda x, name=_name: weak(getattr(np, name)(as_stand_in(x)))
FUNCTIONS |= {
    math.fsum: _fsum,
    math.prod: lambda factors, start=1: functools.reduce(operator.mul, factors, start),
    math.dist: lambda p, q: FUNCTIONS[math.hypot](*(x - y for x, y in zip(p, q, strict=True))),
    math.isclose: lambda a, b, rel_tol=1e-9, abs_tol=0.0: weak(
        np.equal(a, b)
        | (np.isfinite(a - b) & (abs(a - b) <= np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)))
    ),
    math.ldexp: lambda x, i: weak(as_stand_in(x), float) * 2.0**i,
    math.modf: lambda x: tuple(map(weak, np.modf(weak(as_stand_in(x), float)))),
    cmath.phase: lambda z: weak(np.angle(as_stand_in(z))),
}


def _item(array: StandIn, *index: Any) -> Any:
    place = index[0] if len(index) == 1 else index
    return weak(array if not index else array[place] if isinstance(place, tuple) else array.ravel()[place])


def _tolist(array: Any) -> Any:
    return [*map(_tolist, array)] if array.ndim else weak(array)


def _vectorized(self: np.vectorize, *arguments: Any, **options: Any) -> Any:
    """It gives its function Python's numbers, and takes the dtype from a first call."""
    if options or self.excluded or self.signature or not arguments:
        refuse("np.vectorize with keywords, `excluded` or a `signature`", "write a loop")
    function, arrays = following().call(self.pyfunc), np.broadcast_arrays(*map(as_stand_in, arguments))
    columns = [x.ravel() for x in arrays]
    firsts = (x[0] if _PROBES_WITH_NUMPYS else weak(x[0]) for x in columns)
    dtype = self.otypes[0] if self.otypes else as_stand_in(function(*firsts)).dtype

    def one(*row: Any) -> Any:
        if isinstance(result := function(*map(weak, row)), tuple | list) or np.ndim(result):
            refuse("np.vectorize of a function with several results", "write a loop")
        return as_stand_in(result).astype(dtype)

    return following().stacked(one, *columns).reshape(arrays[0].shape)


FUNCTIONS[np.vectorize] = np.vectorize  # so that it gets the function as it is followed
FUNCTIONS[np.vectorize, "__call__"] = _vectorized
METHODS.update(on_numbers=_on_numbers, item=_item, tolist=_tolist)
