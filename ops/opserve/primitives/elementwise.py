"""A primitive for each function of elements, with NumPy's broadcasting and promotion. And the cast."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve.base.arrays import FLOAT32, Array, DType, Namespace, is_recorded, sum_to_shape
from opserve.base.errors import InvalidInput
from opserve.expr.algebra import is_integer
from opserve.expr.nodes import PrimExpr
from opserve.operators.base import DTypes, EnvArguments, Shapes
from opserve.operators.batch import Batch, broadcasting, leading
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Kwarg, read_number
from opserve.operators.own import OwnOperator, Traits
from opserve.operators.registry import registry
from opserve.operators.shapes import broadcast_if_known
from opserve.primitives.slopes import where
from opserve.primitives.ufuncs import SPECIAL, UFUNCS, Ufunc


class Elementwise(OwnOperator):
    """An operand that is a Python number is the kwarg of its name. As in NumPy, it has no dtype."""

    trusted = True

    def __init__(self, name: str, row: Ufunc) -> None:
        self.name, self.row, self.device_arrays = f"np::{name}", row, row.on_device
        self.traits = Traits(commutative=row.commutative)
        self.__doc__ = (
            f"`{name}` of each element. An operand may be a number, given as the kwarg of its name."
        )
        self._kwargs = [Kwarg(operand, "number | None", None, read_number) for operand in row.operands]
        self._reads = {
            operand: list(inspect.signature(rule).parameters) if rule else []
            for operand, rule in zip(row.operands, row.gradients, strict=True)
        }

    def list_kwargs(self) -> Sequence[Kwarg]:
        return self._kwargs

    def list_arguments(self, env: EnvArguments) -> Sequence[str]:
        tensors = [operand for operand in self.row.operands if env.kwargs[operand] is None]
        if not tensors:
            raise InvalidInput("at least one operand must be a tensor")
        return tensors

    def operands(self, env: EnvArguments, tensors: Sequence[Any]) -> list[Any]:
        """The tensors and the numbers, in order."""
        given = iter(tensors)
        return [next(given) if env.kwargs[name] is None else env.kwargs[name] for name in self.row.operands]

    def formula_text(self, env: EnvArguments) -> str | None:
        return (
            None if any(isinstance(x, complex | PrimExpr) for x in env.kwargs.values()) else self.row.formula
        )

    def infer_shape(self, env: EnvArguments, shapes: Shapes) -> tuple[Shapes, Shapes]:
        return shapes, [broadcast_if_known(shapes)]

    def infer_type(self, env: EnvArguments, dtypes: DTypes) -> DTypes:
        if any(dtype is None for dtype in dtypes):
            return [None]
        is_special = self.name.removeprefix("np::") in SPECIAL
        if is_special and self.row.on_device and [*dtypes] == [FLOAT32] * len(self.row.operands):
            return [FLOAT32]  # a kernel will compute it, so SciPy needn't be loaded
        samples = self.operands(env, [np.ones(1, dtype) for dtype in dtypes])
        numbers = [(1 if is_integer(x) else 1.0) if isinstance(x, PrimExpr) else x for x in samples]
        with np.errstate(all="ignore"):
            return [self.row.function(*numbers).dtype]

    def forward(self, env: EnvArguments, inputs: Sequence[Array], aux: Sequence[Array]) -> Sequence[Array]:
        return [self.row.function(*self.operands(env, inputs))]

    def declare_backward_dependency(
        self, env: EnvArguments, out_grads: list[str], inputs: list[str], outputs: list[str]
    ) -> Sequence[str]:
        read = {name for operand in env.wrt for name in self._reads[operand]}
        return [*out_grads, *(name for name in inputs + outputs if name in read)]

    def backward(
        self,
        env: EnvArguments,
        out_grads: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        aux: Sequence[Array],
    ) -> Sequence[Array | None]:
        values = dict(zip(self.row.operands, self.operands(env, inputs), strict=True), output=outputs[0])
        return [
            _like(self._share(env, name, out_grads[0], values), tensor) if name in env.wrt else None
            for name, tensor in zip(self.list_arguments(env), inputs, strict=True)
        ]

    def _share(self, env: EnvArguments, operand: str, grad: Array, values: dict[str, Any]) -> Array:
        rule, xp = self.row.gradients[self.row.operands.index(operand)], env.xp
        if rule is None or grad.dtype.kind not in "fc":
            return xp.zeros(grad.shape, values[operand].dtype)
        reads = (values[name] for name in self._reads[operand][1:])
        read = [xp.asarray(x, np.result_type(getattr(x, "dtype", x), grad.dtype)) for x in reads]
        if not read or self.row.operands[0] == "condition":  # it only passes the gradient on
            return rule(grad, *read)
        if self.row.function is np.sign:  # a complex one's isn't a multiple of `grad`
            return rule(grad, *read)
        slope = rule(xp.asarray(1, grad.dtype), *read)
        return times(grad, np.conjugate(slope) if grad.dtype.kind == "c" and self.row.holomorphic else slope)

    def on_batch(self, env: EnvArguments, batch: Batch) -> Any:
        return broadcasting(batch)


def _times(lhs: Any, rhs: Any) -> Array:
    return where((lhs == 0) | (rhs == 0), 0, lhs * rhs)


# The product in which 0 × inf and 0 × NaN are 0. In `where(x > 0, log(x), 0)`, the branch that isn't taken
# then adds nothing to the gradient, and nor does the flat side of `sqrt(maximum(h, 0))`. Its own derivatives
# are those of any product, which a guard such as `where(grad == 0, 0, share)` would cut off.
_TIMES = Elementwise(
    "times",
    replace(UFUNCS["multiply"], function=_times, formula="where((lhs == 0) + (rhs == 0), 0, lhs * rhs)"),
)
registry.add_builtin(_TIMES)


def times(grad: Array, slope: Array) -> Array:
    """One step of the chain rule."""
    if not (is_recorded(grad) or is_recorded(slope)):
        return _times(grad, slope)
    is_plain_number = not is_recorded(slope) and not np.ndim(slope) and np.isfinite(slope) and slope != 0
    return grad * slope if is_plain_number else _TIMES(grad, slope)


class Rounding(Elementwise):
    """Where it quantizes, it is given `straight_through`, and passes its gradient on."""

    def list_kwargs(self) -> Sequence[Kwarg]:
        return [*self._kwargs, Kwarg.of("straight_through", bool, False)]

    def _share(self, env: EnvArguments, operand: str, grad: Array, values: dict[str, Any]) -> Array:
        return grad if env.kwargs["straight_through"] else super()._share(env, operand, grad, values)


def _like(grad: Array, tensor: Array) -> Array:
    """A gradient as its tensor has it: with broadcasting undone, and real if the tensor is."""
    return sum_to_shape(grad if tensor.dtype.kind == "c" else grad.real, tensor.shape)


for _name, _row in UFUNCS.items():
    registry.add_builtin((Rounding if _name in ("rint", "trunc") else Elementwise)(_name, _row))


@builtin("np::cast", shape="(...)->(...)", accepts="anything", maps=leading, dtypes=lambda dtype: dtype)
def cast(data: Array, *, dtype: DType) -> Array:
    """The elements as another dtype. A complex number loses its imaginary part, except to bool."""
    return (data if dtype.kind in "cb" else data.real).astype(dtype)


cast.register_backward(lambda grad: grad)


def _as_wide(data: DType | None, dtype: DType) -> DType:
    if data is not None and data.itemsize != dtype.itemsize:
        raise InvalidInput(f"{data} and {dtype} don't have the same number of bits")
    return dtype


@builtin("np::bitcast", shape="(...)->(...)", accepts="anything", maps=leading, dtypes=_as_wide)
def bitcast(data: Array, *, dtype: DType) -> Array:
    """Each element's bits, read as another dtype of the same width."""
    return data.view("uint8") != 0 if dtype.kind == "b" else data.copy().view(dtype)


bitcast.flat()


@builtin("np::frexp", outputs=["mantissa", "exponent"], maps=leading, dtypes=lambda data: [data, "int32"])
def frexp(data: Array, *, xp: Namespace) -> list[Array]:
    """Each element as `mantissa * 2**exponent`, with a mantissa from a half up to 1 in size."""
    return list(xp.frexp(data))


frexp.register_shape(lambda data: [data, data])
frexp.register_backward(lambda grads, exponent, *, xp: xp.ldexp(grads[0], -exponent))
