"""MXNet's functions of two elements. One row gives the same-shape, broadcasting and scalar operators."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.builtin import Builtin, builtin
from opserve.operators.own import Traits
from opserve.operators.shapes import Shape
from opserve.primitives.slopes import finite
from opserve.primitives.ufuncs import UFUNCS, Ufunc

# What each form calls a row's `lhs` and `rhs`.
_TENSORS = {"lhs": "lhs", "rhs": "rhs"}
_SCALAR_RIGHT = {"lhs": "data", "rhs": "scalar"}
_SCALAR_LEFT = {"lhs": "scalar", "rhs": "data"}
_WRAPPING = (np.add, np.subtract, np.multiply)  # these give the same bits for signed and unsigned operands


@dataclass(frozen=True)
class Binary:
    """What MXNet adds to a row. `doc` calls the operands `lhs` and `rhs`."""

    doc: str
    row: Ufunc
    on_integers: Callable[[Array, Array], Array] | None = None
    differs: str | None = None
    neutral: float | None = None  # the right operand that leaves the left one as it is
    is_predicate: bool = False

    def register(self, same: str, broadcast: str, scalar: str, reversed_scalar: str | None = None) -> None:
        """Each argument is a form's name, then its aliases."""
        self._add(same, "for tensors of one shape", _TENSORS, self._on_tensors()).register_shape(_one_shape)
        self._add(broadcast, "with broadcasting", _TENSORS, self._on_tensors(), shape="(...),(...)->(...)")
        for names, operands in (scalar, _SCALAR_RIGHT), (reversed_scalar, _SCALAR_LEFT):
            if names:
                forward = self._on_scalar(reverse=operands is _SCALAR_LEFT)
                self._add(
                    names, "for each element", operands, forward, shape="(...)->(...)", dtypes=_result_dtype
                )

    def _on_tensors(self) -> Callable[..., Array]:
        def forward(lhs: Array, rhs: Array) -> Array:
            return self._function_for(lhs.dtype)(lhs, rhs)

        return forward

    def _on_scalar(self, reverse: bool) -> Callable[..., Array]:
        def forward(data: Array, *, scalar: float = 1.0, is_int: bool = True) -> Array:
            function = self._function_for(_result_dtype(data.dtype, is_int))
            number: Any = scalar  # a Python float takes the data's precision
            if data.dtype == "uint64" and is_int:
                data, number = self._beside_uint64(data, int(scalar))
            elif data.dtype.kind != "f":
                number = (np.int64 if is_int else np.float64)(scalar)  # NumPy's own scalars widen the data
            return function(number, data) if reverse else function(data, number)

        return forward

    def _beside_uint64(self, data: Array, number: int) -> tuple[Array, Any]:
        """Operands that meet as integers. With uint64 and int64, all but predicates go through float64."""
        if number >= 0:
            return data, np.uint64(number)
        if self.is_predicate:
            return data, np.int64(number)
        signed = data.astype("int64")
        if self.row.function not in _WRAPPING and (signed < 0).any():
            raise InvalidInput(f"no integer dtype holds both the scalar {number} and data of 2**63 or more")
        return signed, np.int64(number)

    def _function_for(self, dtype: DType) -> Callable[[Array, Array], Array]:
        return self.row.function if dtype.kind == "f" else self.on_integers or self.row.function

    def _add(
        self, names: str, form: str, operands: Mapping[str, str], forward: Callable[..., Array], **extras: Any
    ) -> Builtin:
        name, *aliases = names.split()
        forward.__doc__ = f"{_renamed(self.doc, operands)}, {form}."
        if operands is not _TENSORS:
            forward.__doc__ += "\n\nWith integer data, `is_int` truncates the scalar; else they give float64."
        if self.differs:
            extras["differs"] = self.differs
        if operands is _TENSORS:
            extras["traits"] = Traits(commutative=self.row.commutative)
        elif operands is _SCALAR_RIGHT:
            extras["identity_when"] = lambda scalar: scalar == self.neutral
        formula = self.row.formula and _renamed(self.row.formula, operands)
        define = builtin(name, aliases=aliases, accepts="numbers", formula=lambda: formula, **extras)
        operator = define(forward)
        if not any(self.row.gradients):
            operator.flat()
        for side, share in zip(self.row.operands, self.row.gradients, strict=True):
            if share and operands[side] != "scalar":
                operator.gradient(operands[side])(_backward(share, operands[side], operands))
        return operator


def _renamed(text: str, operands: Mapping[str, str]) -> str:
    return re.sub(r"\b[lr]hs\b", lambda found: operands[found[0]], text)


def _backward(
    share: Callable[..., Array], argument: str, operands: Mapping[str, str]
) -> Callable[..., Array]:
    """A row's gradient, unbroadcast. Its signature declares what the row reads, in the form's own names."""

    def backward(xp: Namespace, shape: tuple[int, ...], grad: Array, *values: Array) -> Array:
        return sum_to_shape(share(grad, *(xp.asarray(x, grad.dtype) for x in values)), shape)

    names = (operands.get(name, name) for name in inspect.signature(share).parameters)
    reads = ["xp", f"{argument}_shape", *names]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in reads]
    backward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return backward


def _one_shape(lhs: Shape | None = None, rhs: Shape | None = None) -> dict[str, Shape | None]:
    return dict.fromkeys(["lhs", "rhs", "output"], rhs if lhs is None else lhs)


def _result_dtype(data: DType | None, is_int: bool) -> Any:
    """The dtype that a scalar form gives."""
    if data is None or data.kind == "f":
        return data
    if not is_int:
        return np.dtype("float64")
    return np.dtype("int64") if data.kind == "b" else data


def _truncated_quotient(lhs: Array, rhs: Array) -> Array:
    # Not by `fmod`, which CuPy computes in float64.
    return lhs // rhs + ((lhs % rhs != 0) & ((lhs < 0) ^ (rhs < 0)))


def _remainder(lhs: Array, rhs: Array) -> Array:
    """Not by `remainder`, which CuPy computes from a rounded quotient."""
    rest = np.fmod(lhs, rhs)
    xp = namespace(rest)
    rhs = xp.asarray(rhs, rest.dtype)
    rest = xp.where((rest != 0) & ((rest < 0) != (rhs < 0)), rest + rhs, rest)
    return xp.where(rhs == 0, 0, np.copysign(rest, rhs))


def _integer_power(lhs: Array, rhs: Array) -> Array:
    """A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1."""
    return np.power(lhs, abs(rhs)) * ((rhs >= 0) | (abs(lhs) == 1))


def _tied_to_the_left(name: str, wins: np.ufunc, loses: np.ufunc) -> Ufunc:
    shares = (lambda grad, lhs, rhs: grad * wins(lhs, rhs), lambda grad, lhs, rhs: grad * loses(lhs, rhs))
    return replace(UFUNCS[name], gradients=shares)


Binary("`lhs + rhs`", UFUNCS["add"], neutral=0).register(
    same="elemwise_add _add _plus _Plus _grad_add",
    broadcast="broadcast_add broadcast_plus",
    scalar="_plus_scalar _PlusScalar",
)
Binary("`lhs - rhs`", UFUNCS["subtract"], neutral=0).register(
    same="elemwise_sub _sub _minus _Minus",
    broadcast="broadcast_sub broadcast_minus",
    scalar="_minus_scalar _MinusScalar",
    reversed_scalar="_rminus_scalar _RMinusScalar",
)
Binary("`lhs * rhs`", UFUNCS["multiply"], neutral=1).register(
    "elemwise_mul _mul _Mul", "broadcast_mul", "_mul_scalar _MulScalar"
)
Binary(
    "`lhs / rhs`",
    UFUNCS["divide"],
    neutral=1,
    on_integers=_truncated_quotient,
    differs="An integer divided by 0 gives 0, where MXNet crashes.",
).register("elemwise_div _div _Div", "broadcast_div", "_div_scalar _DivScalar", "_rdiv_scalar _RDivScalar")
Binary(
    "`lhs % rhs`, which has the divisor's sign and is 0 where the divisor is",
    replace(UFUNCS["remainder"], function=_remainder, formula=None),
    on_integers=np.remainder,
).register("_mod _Mod", "broadcast_mod", "_mod_scalar _ModScalar", "_rmod_scalar _RModScalar")
Binary(
    "`lhs ** rhs`",
    UFUNCS["power"],
    neutral=1,
    on_integers=_integer_power,
    differs="At a base of 0, the slopes of `x ** 0` and `0 ** y` are 0, where MXNet gives NaN.",
).register("_power _Power", "broadcast_power", "_power_scalar _PowerScalar", "_rpower_scalar _RPowerScalar")
Binary("The larger of `lhs` and `rhs`", _tied_to_the_left("maximum", np.greater_equal, np.less)).register(
    "_maximum _Maximum", "broadcast_maximum", "_maximum_scalar _MaximumScalar"
)
Binary("The smaller of `lhs` and `rhs`", _tied_to_the_left("minimum", np.less_equal, np.greater)).register(
    "_minimum _Minimum", "broadcast_minimum", "_minimum_scalar _MinimumScalar"
)
Binary(
    "`sqrt(lhs ** 2 + rhs ** 2)` without overflow",
    replace(  # MXNet's slopes are NaN at the origin
        UFUNCS["hypot"],
        gradients=(
            lambda grad, lhs, output: grad * (finite(lhs) / finite(output)),
            lambda grad, rhs, output: grad * (finite(rhs) / finite(output)),
        ),
    ),
    on_integers=lambda lhs, rhs: np.hypot(lhs, rhs, dtype="float64"),
).register("_hypot _Hypot", "broadcast_hypot", "_hypot_scalar _HypotScalar")

_PREDICATES = {
    "equal": "==", "not_equal": "!=", "greater": ">", "greater_equal": ">=", "lesser": "<",
    "lesser_equal": "<=", "logical_and": "and", "logical_or": "or", "logical_xor": "xor",
}  # fmt: skip
for _name, _sign in _PREDICATES.items():
    _row, _title = UFUNCS[_name.replace("lesser", "less")], _name.title()
    Binary(f"1 where `lhs {_sign} rhs` and 0 elsewhere", _row, is_predicate=True).register(
        f"_{_name} _{_title}", f"broadcast_{_name}", f"_{_name}_scalar _{_title.replace('_', '')}Scalar"
    )
