"""MXNet's functions of two elements. One row gives the same-shape, broadcasting and scalar operators."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, namespace, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.operators.batch import broadcasting, pointwise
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
    has_reversed_form: bool = False  # with the scalar on the left

    def register(self, stem: str, short: str = "", *more: str) -> None:
        """MXNet names each form after the stem. Arithmetic has a `short` name too, which then comes first."""
        title, capitalized = stem.title(), stem.title().replace("_", "")
        same = [*[f"elemwise_{short}", f"_{short}"] * bool(short), f"_{stem}", f"_{title}", *more]
        self._add(same, "for tensors of one shape", _TENSORS, maps=pointwise).register_shape(_one_shape)
        broadcast = [f"broadcast_{short or stem}", f"broadcast_{stem}"]
        self._add(broadcast, "with broadcasting", _TENSORS, shape="(...),(...)->(...)", maps=broadcasting)
        for mark, operands in [("", _SCALAR_RIGHT), ("r", _SCALAR_LEFT)][: 1 + self.has_reversed_form]:
            names = [f"_{mark}{stem}_scalar", f"_{mark.upper()}{capitalized}Scalar"]
            self._add(names, "for each element", operands, shape="(...)->(...)", maps=pointwise)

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

    def _add(self, names: list[str], form: str, operands: Mapping[str, str], **extras: Any) -> Builtin:
        name, *aliases = dict.fromkeys(names)
        forward = self._on_tensors() if operands is _TENSORS else self._on_scalar(operands is _SCALAR_LEFT)
        forward.__doc__ = f"{_renamed(self.doc, operands)}, {form}."
        if operands is _TENSORS:
            extras["traits"] = Traits(commutative=self.row.commutative)
        else:
            forward.__doc__ += "\n\nWith integer data, `is_int` truncates the scalar; else they give float64."
            extras["dtypes"] = _result_dtype
        if operands is _SCALAR_RIGHT:
            extras["identity_when"] = lambda scalar: scalar == self.neutral
        if self.differs:
            extras["differs"] = self.differs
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


# MXNet's slopes are NaN at the origin.
_HYPOT_SLOPES = (
    lambda grad, lhs, output: grad * (finite(lhs) / finite(output)),
    lambda grad, rhs, output: grad * (finite(rhs) / finite(output)),
)

# fmt: off
Binary("`lhs + rhs`", UFUNCS["add"], neutral=0).register("plus", "add", "_grad_add")
Binary("`lhs - rhs`", UFUNCS["subtract"], neutral=0, has_reversed_form=True).register("minus", "sub")
Binary("`lhs * rhs`", UFUNCS["multiply"], neutral=1).register("mul", "mul")
Binary("`lhs / rhs`", UFUNCS["divide"], _truncated_quotient, neutral=1, has_reversed_form=True,
       differs="An integer divided by 0 gives 0, where MXNet crashes.").register("div", "div")
Binary("`lhs % rhs`, which has the divisor's sign and is 0 where the divisor is",
       replace(UFUNCS["remainder"], function=_remainder, formula=None), np.remainder,
       has_reversed_form=True).register("mod")
Binary("`lhs ** rhs`", UFUNCS["power"], _integer_power, neutral=1, has_reversed_form=True,
       differs="At a base of 0, the slopes of `x ** 0` and `0 ** y` are 0, where MXNet gives NaN.",
       ).register("power")
Binary("The larger of `lhs` and `rhs`",
       _tied_to_the_left("maximum", np.greater_equal, np.less)).register("maximum")
Binary("The smaller of `lhs` and `rhs`",
       _tied_to_the_left("minimum", np.less_equal, np.greater)).register("minimum")
Binary("`sqrt(lhs ** 2 + rhs ** 2)` without overflow", replace(UFUNCS["hypot"], gradients=_HYPOT_SLOPES),
       lambda lhs, rhs: np.hypot(lhs, rhs, dtype="float64")).register("hypot")
# fmt: on

_PREDICATES = {
    "equal": "==", "not_equal": "!=", "greater": ">", "greater_equal": ">=", "lesser": "<",
    "lesser_equal": "<=", "logical_and": "and", "logical_or": "or", "logical_xor": "xor",
}  # fmt: skip
for _name, _sign in _PREDICATES.items():
    _row = UFUNCS[_name.replace("lesser", "less")]
    Binary(f"1 where `lhs {_sign} rhs` and 0 elsewhere", _row, is_predicate=True).register(_name)
