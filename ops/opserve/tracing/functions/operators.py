"""Python's operators on stand-ins, as the ufuncs that they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opserve.tracing.dispatch import call_ufunc
from opserve.tracing.stand_in import METHODS, StandIn, is_number, is_stand_in


def _add_operator(name: str, function: Any, has_variants: bool = True) -> None:
    def in_place(self: StandIn, other: Any) -> Any:
        return function(self, other) if self.is_scalar else function(self, other, out=self)

    # Not NumPy's own dispatch, which a symbolic size on the other side would turn down.
    setattr(StandIn, f"__{name}__", lambda self, *other: function(self, *other))
    if has_variants:
        setattr(StandIn, f"__r{name}__", lambda self, other: function(other, self))
        setattr(StandIn, f"__i{name}__", in_place)


def _by_ufunc(ufunc: np.ufunc) -> Callable[..., Any]:
    function = partial(call_ufunc, ufunc, "__call__")

    def operate(*inputs: Any, **options: Any) -> Any:
        if all(x.is_weak if is_stand_in(x) else is_number(x) for x in inputs):
            return METHODS["on_numbers"](ufunc, function, *inputs)
        return function(*inputs, **options)

    return operate


_ARITHMETIC = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "divmod": np.divmod, "matmul": np.matmul, "and": np.bitwise_and,
    "or": np.bitwise_or, "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_OTHERS = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip
for _name, _ufunc in (_ARITHMETIC | _OTHERS).items():
    _add_operator(_name, _by_ufunc(_ufunc), _name in _ARITHMETIC)


def _power(base: Any, exponent: Any, **options: Any) -> Any:
    """An array's `** 2` may be `np.square`, which gives booleans another dtype than `np.power` does."""
    is_mask = is_stand_in(base) and not base.is_scalar and base.symbol.dtype == "bool"
    if is_mask and type(exponent) is int and exponent == 2 and (np.ones(1, bool) ** 2).dtype == "int8":
        return np.square(base, **options)
    return _by_ufunc(np.power)(base, exponent, **options)


_add_operator("pow", _power)
