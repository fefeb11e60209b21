"""Which results without axes are arrays, which `+=` changes in place. Most are scalars, which it replaces."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

# These register what is wrapped here.
from opserve.tracing.functions import ordering, products, rounding, shaping, statistics  # noqa: F401
from opserve.tracing.stand_in import FUNCTIONS, METHODS, detached, is_stand_in

_ARRAYS = (
    np.block, np.broadcast_arrays, np.copy, np.cov, np.i0, np.isin, np.linalg.tensordot, np.pad, np.piecewise,
    np.resize, np.roll, np.select, np.tensordot, np.tile, np.where,
)  # fmt: skip
_LIKE_THEIR_INPUT = ("astype", "imag", "real", "reshape", "squeeze", "transpose")


def _giving(function: Callable[..., Any], is_scalar: bool | None) -> Callable[..., Any]:
    """With None, it gives a scalar for a scalar and an array for an array."""

    def settled(result: Any, wanted: bool) -> Any:
        if type(result) is tuple:
            return tuple(settled(x, wanted) for x in result)
        if is_stand_in(result) and result.is_scalar != wanted and result.symbol.shape == ():
            result = detached(result)
            result.is_scalar = wanted
        return result

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        if is_scalar is not None:
            return settled(result, is_scalar)
        return settled(result, arguments[0].is_scalar) if arguments and is_stand_in(arguments[0]) else result

    return call


FUNCTIONS.update({x: _giving(FUNCTIONS[x], False) for x in _ARRAYS})
FUNCTIONS[np.nan_to_num] = _giving(FUNCTIONS[np.nan_to_num], True)
for _name in _LIKE_THEIR_INPUT:
    FUNCTIONS[getattr(np, _name)] = _giving(FUNCTIONS[getattr(np, _name)], None)
    if _name in METHODS:
        METHODS[_name] = _giving(METHODS[_name], None)
