"""One element of any dtype, and NumPy's functions of elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.kernels.cpu.conversion import element_type
from opserve.kernels.cpu.elementary import per_lane
from opserve.kernels.cpu.functions import VECTOR_FUNCTIONS, vector_function
from opserve.kernels.cpu.staging import BOOL as BIT
from opserve.kernels.cpu.staging import I32, Condition, Int, Lanes, building, call
from opserve.kernels.cpu.target import LANES

BOOL, INT64 = np.dtype(bool), np.dtype("int64")
_MOST_FACTORS = 16


def _arithmetic(on_floats: str, on_integers: str, on_booleans: str = "") -> Any:
    def method(self: Number, other: Any, flags: Sequence[str] = ()) -> Number:
        name = {"f": on_floats, "b": on_booleans}.get(self.dtype.kind, on_integers)
        operands = alike(self.ir, self.like(other).ir)
        return Number(getattr(building.get(), name)(*operands, flags=flags), self.dtype)

    return method


def _comparison(sign: str) -> Any:
    def method(self: Number, other: Any) -> Number:
        on_floats = "fcmp_unordered" if sign == "!=" else "fcmp_ordered"
        name = {"f": on_floats, "i": "icmp_signed"}.get(self.dtype.kind, "icmp_unsigned")
        return Number(getattr(building.get(), name)(sign, *alike(self.ir, self.like(other).ir)), BOOL)

    return method


def alike(*values: ir.Value) -> list[ir.Value]:
    """Where one has an element for each of several rows, all get as many."""
    wide = next((x.type for x in values if isinstance(x.type, ir.VectorType)), None)
    return [x if wide is None else spread(x, wide.count) for x in values]


def spread(value: ir.Value, lanes: int) -> ir.Value:
    if isinstance(value.type, ir.VectorType):
        return value
    builder, empty = building.get(), ir.VectorType(value.type, lanes)(None)
    first = builder.insert_element(empty, value, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def in_lane(element: Any, lane: int) -> Any:
    parts = [x.ir for x in element.parts]
    own = [
        building.get().extract_element(x, I32(lane)) if isinstance(x.type, ir.VectorType) else x
        for x in parts
    ]
    return from_parts(own, element.dtype)


def from_lanes(elements: Sequence[Any]) -> Any:
    parts = [ir.VectorType(x.ir.type, len(elements))(None) for x in elements[0].parts]
    for lane, element in enumerate(elements):
        pairs = zip(parts, element.parts, strict=True)
        parts = [building.get().insert_element(whole, x.ir, I32(lane)) for whole, x in pairs]
    return from_parts(parts, elements[0].dtype)


def _resized(vector: ir.Value, lanes: int) -> ir.Value:
    order = ir.VectorType(I32, lanes)([lane % vector.type.count for lane in range(lanes)])
    return building.get().shuffle_vector(vector, vector, order)


def _as_wide(kind: ir.Type, like: ir.Value) -> ir.Type:
    return ir.VectorType(kind, like.type.count) if isinstance(like.type, ir.VectorType) else kind


def register_type(dtype: DType) -> ir.Type:
    return BIT if dtype == BOOL else element_type(dtype.char)


class Number:
    """A real number or a boolean. Python's operators take another of the same dtype, or a constant."""

    def __init__(self, value: ir.Value, dtype: DType) -> None:
        self.ir, self.dtype = value, dtype

    @property
    def parts(self) -> list[Number]:
        return [self]

    def like(self, value: Any) -> Number:
        return value if isinstance(value, Number) else constant(value, self.dtype)

    __add__ = __radd__ = _arithmetic("fadd", "add", "or_")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", "and_")
    __sub__, __truediv__ = _arithmetic("fsub", "sub"), _arithmetic("fdiv", "")
    __and__, __or__, __xor__ = (_arithmetic("", name, name) for name in ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __neg__(self) -> Any:
        return (
            Number(building.get().fneg(self.ir), self.dtype)
            if self.dtype.kind == "f"
            else self.like(0) - self
        )

    def __invert__(self) -> Number:
        return self ^ ~self.dtype.type(0)  # type: ignore[no-any-return]

    def __abs__(self) -> Number:
        if self.dtype.kind == "f":
            return _intrinsic("fabs", self)
        return where(self < 0, -self, self) if self.dtype.kind == "i" else self

    def to(self, dtype: DType) -> Any:
        builder, old, new = building.get(), self.dtype, dtype
        if old == new or new == BOOL:
            return self if old == new else self.differs(0)
        if new.kind == "c":
            return Complex(real := self.to(_part_of(new)), real.like(0))
        kind = _as_wide(register_type(new), self.ir)
        if old.kind == "f" and new.kind != "f":  # NumPy leaves what doesn't fit open; this is x86's way
            whole = builder.fptosi(
                where(abs(self) < 2.0**63, self, -(2.0**63)).ir, _as_wide(register_type(INT64), self.ir)
            )
            return Number(whole, INT64).to(new)
        if new.kind == "f" and old.kind != "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif new.itemsize < old.itemsize:
            name = "fptrunc" if new.kind == "f" else "trunc"
        else:
            name = {"f": "fpext", "i": "sext"}.get(old.kind, "zext")
        return Number(self.ir if kind == self.ir.type else getattr(builder, name)(self.ir, kind), new)

    def as_int(self) -> Int:
        return Int(self.to(INT64).ir)

    def in_all_lanes(self) -> Condition:
        truth = self.to(BOOL).ir
        is_wide = isinstance(truth.type, ir.VectorType)
        return Condition(
            call(f"llvm.vector.reduce.and.v{truth.type.count}i1", BIT, truth) if is_wide else truth
        )

    def as_condition(self) -> Condition:
        return Condition(self.to(BOOL).ir)


def _part_of(dtype: DType) -> DType:
    return {"F": FLOAT32, "D": FLOAT64}.get(dtype.char, dtype)


class Complex:
    def __init__(self, real: Number, imag: Number) -> None:
        self.real, self.imag, self.parts = real, imag, [real, imag]
        self.dtype = np.result_type(real.dtype, "complex64")

    def like(self, value: Any) -> Any:
        return value if isinstance(value, Complex) else constant(value, self.dtype)

    def __add__(self, other: Complex, flags: Sequence[str] = ()) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex, flags: Sequence[str] = ()) -> Complex:
        (a, b), (c, d) = self.parts, other.parts
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Scaled by the divisor's larger part, lest its square overflow."""
        is_flat = abs(other.real) >= abs(other.imag)
        (a, b), (c, d) = (where(is_flat, x, Complex(x.imag, -x.real)).parts for x in (self, other))
        ratio = where(d.equals(0), d, d / c)
        scale = c + d * ratio
        return Complex((a + b * ratio) / scale, (b - a * ratio) / scale)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def equals(self, other: Any) -> Number:
        return self.real.equals(self.like(other).real) & self.imag.equals(self.like(other).imag)  # type: ignore[no-any-return]

    def differs(self, other: Any) -> Number:
        return ~self.equals(other)

    def to(self, dtype: DType) -> Any:
        if dtype.kind == "c":
            return Complex(*(x.to(_part_of(dtype)) for x in self.parts))
        return self.differs(0) if dtype == BOOL else self.real.to(dtype)


def from_parts(parts: Sequence[ir.Value], dtype: DType) -> Any:
    numbers = [Number(x, _part_of(dtype)) for x in parts]
    return Complex(*numbers) if dtype.kind == "c" else numbers[0]


def constant(value: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        number = np.array(value).astype(dtype).item()
    parts = [number.real, number.imag] if dtype.kind == "c" else [number]
    return from_parts(
        [register_type(_part_of(dtype))(x if dtype.kind in "fc" else int(x)) for x in parts], dtype
    )


def where(condition: Number, yes: Any, no: Any) -> Any:
    yes, no = (yes, yes.like(no)) if isinstance(yes, Number | Complex) else (no.like(yes), no)
    pairs = zip(yes.parts, no.parts, strict=True)
    return from_parts([building.get().select(*alike(condition.ir, x.ir, y.ir)) for x, y in pairs], yes.dtype)


def _intrinsic(name: str, *operands: Number) -> Number:
    values = alike(*(x.ir for x in operands))
    kind = values[0].type
    suffix = (
        f"v{kind.count}{kind.element.intrinsic_name}"
        if isinstance(kind, ir.VectorType)
        else kind.intrinsic_name
    )
    return Number(call(f"llvm.{name}.{suffix}", kind, *values), operands[0].dtype)


def _from_libm(name: str, *operands: Number) -> Number:
    values, dtype = alike(*(x.ir for x in operands)), operands[0].dtype
    if isinstance(values[0].type, ir.VectorType):
        return Number(on_lanes(name, values), dtype)
    result = call(name + "f" * (dtype == FLOAT32), values[0].type, *values)
    result.callee.attributes |= {"readnone", "nounwind"}  # nobody reads errno
    return Number(result, dtype)


def on_lanes(name: str, values: Sequence[ir.Value]) -> ir.Value:
    vectors = [Lanes.holding(_resized(x, LANES)) for x in values]
    known = {"pow": "**", "atan2": "arctan2"}.get(name, name)
    function = vector_function(known, type(vectors[0])) if known in VECTOR_FUNCTIONS else per_lane(name)
    return _resized(function(*vectors).ir, values[0].type.count)


def _divided(x: Number, y: Number) -> tuple[Number, Number]:
    """`divmod`. An integer that is divided by 0 gives 0, and nothing traps."""
    builder, zero = building.get(), x.like(0)
    if x.dtype.kind == "f":
        rest = _from_libm("fmod", x, y)
        is_off = rest.differs(0) & (rest < 0).differs(y < 0)
        whole = _intrinsic("rint", (x - rest) / y - is_off.to(x.dtype))
        rest = where(rest.equals(0), _intrinsic("copysign", zero, y), where(is_off, rest + y, rest))
        return where(
            y.equals(0), x / y, where(whole.equals(0), _intrinsic("copysign", zero, x / y), whole)
        ), rest
    is_signed = x.dtype.kind == "i"
    is_odd = y.equals(0) | y.equals(-1) if is_signed else y.equals(0)
    divisor = where(is_odd, 1, y)
    whole = Number((builder.sdiv if is_signed else builder.udiv)(*alike(x.ir, divisor.ir)), x.dtype)
    rest = x - whole * divisor
    is_off = rest.differs(0) & (rest < 0).differs(y < 0)
    whole = where(is_odd, where(y.equals(0), zero, -x), whole - is_off.to(x.dtype))
    return whole, where(is_off, rest + y, rest)


def _shifted(x: Number, count: Number, is_left: bool) -> Number:
    """By its width or more, all bits are shifted out."""
    builder, is_within = building.get(), (count >= 0) & (count < 8 * x.dtype.itemsize)
    shift = builder.shl if is_left else builder.ashr if x.dtype.kind == "i" else builder.lshr
    result = Number(shift(*alike(x.ir, where(is_within, count, 0).ir)), x.dtype)
    return where(is_within, result, 0 if is_left else -(x < 0).to(x.dtype))  # type: ignore[no-any-return]


def _logaddexp(x: Number, y: Number) -> Number:
    sum_of_both = maximum(x, y) + _from_libm("log1p", _from_libm("exp", -abs(x - y)))
    return where(x.equals(y), x + math.log(2), sum_of_both)  # type: ignore[no-any-return]


def _complex_exp(z: Complex) -> Complex:
    length = _from_libm("exp", z.real)
    return Complex(
        length * _from_libm("cos", z.imag),
        where(z.imag.equals(0), z.imag, length * _from_libm("sin", z.imag)),
    )


def _from_complex_libm(name: str, *operands: Complex) -> Any:
    """In double precision, where C passes and returns the parts as it does two numbers."""
    if lanes := max(getattr(x.ir.type, "count", 0) for z in operands for x in z.parts):
        return from_lanes(
            [_from_complex_libm(name, *(in_lane(z, at) for z in operands)) for at in range(lanes)]
        )
    parts = [x.to(FLOAT64).ir for z in operands for x in z.parts]
    pair = call("c" + name, ir.LiteralStructType([parts[0].type] * 2), *parts)
    pair.callee.attributes |= {"readnone", "nounwind"}
    return Complex(*(Number(building.get().extract_value(pair, at), FLOAT64) for at in (0, 1))).to(
        operands[0].dtype
    )


def _complex_power(base: Complex, exponent: Complex) -> Any:
    of_zero = where(exponent.real > 0, base.like(0), complex(math.nan, math.nan))
    return where(
        exponent.equals(0), 1, where(base.equals(0), of_zero, _from_complex_libm("pow", base, exponent))
    )


def maximum(x: Number, y: Number) -> Any:
    return where(x.differs(x), x, where(x > y, x, y))


def minimum(x: Number, y: Number) -> Any:
    return where(x.differs(x), x, where(x < y, x, y))


def small_power(exponent: Any, dtype: DType) -> Callable[[Any], Any] | None:
    """For a constant exponent, where a few products or a root do."""
    if exponent == 0.5 and dtype.kind == "f":
        return partial(_intrinsic, "sqrt")
    if (
        isinstance(exponent, complex)
        or exponent % 1
        or not (-_MOST_FACTORS * (dtype.kind in "fc") <= exponent <= _MOST_FACTORS)
    ):
        return None

    def power(x: Any, count: int = abs(int(exponent))) -> Any:
        if count < 2:
            return x if count else x.like(1)
        half = power(x, count // 2)
        return half * half * x if count % 2 else half * half

    return power if exponent >= 0 else lambda x: power(x.like(1) / x)


_LIBM = "exp exp2 expm1 log log1p log2 log10 erf erfc sin cos tan sinh cosh tanh cbrt hypot fmod nextafter"
# Those that cost far less on whole vectors than an element at a time, with their names in C.
COSTLY = {
    **{name: name for name in _LIBM.split()},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **dict.fromkeys(("power", "float_power"), "pow"),
}
_ON_ALL: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "equal": lambda x, y: x.equals(y),
    "not_equal": lambda x, y: x.differs(y),
    "isnan": lambda x: x.differs(x),
    "where": lambda condition, x, y: where(condition, x, y),
    "times": lambda x, y: where(x.equals(0) | y.equals(0), 0, x * y),
    "real": lambda x: x.parts[0],
    "imag": lambda x: x.parts[-1] if x.parts[1:] else x.like(0),
    "conjugate": lambda x: Complex(x.real, -x.imag) if x.parts[1:] else x,
    "logical_not": lambda x: x.equals(0),
    **{
        f"logical_{name}": (lambda x, y, name=name: getattr(x.to(BOOL), f"__{name}__")(y.to(BOOL)))
        for name in ("and", "or", "xor")
    },
}
_ON_REALS: dict[str, Callable[..., Any]] = _ON_ALL | {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda x, y: where(y.differs(y), x, where(x > y, x, y)),
    "fmin": lambda x, y: where(y.differs(y), x, where(x < y, x, y)),
    "absolute": abs,
    "sign": lambda x: where(x.differs(x), x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "floor_divide": lambda x, y: _divided(x, y)[0],
    "remainder": lambda x, y: _divided(x, y)[1],
}
_ON_INTEGERS = _ON_REALS | {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
    "left_shift": partial(_shifted, is_left=True),
    "right_shift": partial(_shifted, is_left=False),
    "isinf": lambda x: x.differs(x),
    "isfinite": lambda x: x.equals(x),
}
_DIVIDING = {"divide": operator.truediv, "reciprocal": lambda x: x.like(1) / x}
_ON_FLOATS: dict[str, Any] = _ON_REALS | _DIVIDING | {
    "fabs": abs,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "signbit": lambda x: _intrinsic("copysign", x.like(1), x) < 0,
    "logaddexp": _logaddexp,
    "heaviside": lambda x, y: where(x.equals(0), y, where(x.differs(x), x, (x > 0).to(x.dtype))),
    "sinc": lambda x: where(x.equals(0), 1, _from_libm("sin", x * math.pi) / (x * math.pi)),
    "expit": lambda x: x.like(1) / (1 + _from_libm("exp", -x)),
    "ndtr": lambda x: 0.5 * _from_libm("erfc", x * -math.sqrt(0.5)),
    **dict.fromkeys(("degrees", "rad2deg"), lambda x: x * (180 / math.pi)),
    **dict.fromkeys(("radians", "deg2rad"), lambda x: x * (math.pi / 180)),
    **{name: partial(_intrinsic, name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")},
    **{name: partial(_from_libm, in_c) for name, in_c in COSTLY.items()},
}  # fmt: skip
_ON_COMPLEX: dict[str, Any] = _ON_ALL | _DIVIDING | {
    "absolute": lambda z: _from_libm("hypot", *z.parts),
    "exp": _complex_exp,
    "power": _complex_power,
    **{
        name: partial(_from_complex_libm, COSTLY.get(name, name))
        for name in ("sqrt", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan")
    },
    "sign": lambda z: where(z.equals(0), z, z / _from_libm("hypot", *z.parts).to(z.dtype)),
    "isinf": lambda z: reduce(operator.or_, map(_ON_FLOATS["isinf"], z.parts)),
    "isfinite": lambda z: reduce(operator.and_, map(_ON_FLOATS["isfinite"], z.parts)),
}  # fmt: skip


def function_of(name: str, dtype: DType) -> Callable[..., Any] | None:
    """A ufunc, on operands of the dtype that it computes in."""
    return {"f": _ON_FLOATS, "c": _ON_COMPLEX}.get(dtype.kind, _ON_INTEGERS).get(name)
