"""What an operator returns, held to what it promised."""

from typing import Any

import numpy as np

from opserve.base.arrays import DTYPES, Array, DType, Namespace, is_text, shown
from opserve.base.errors import InvalidInput, PluginFailed
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count, fits
from opserve.base.text import as_text, first_item
from opserve.operators.shapes import show


def conformed(name: str, result: Any, spec: Spec, xp: Namespace, is_trusted: bool) -> Array:
    """A result as the array that was promised."""
    if not isinstance(result, xp.ndarray) or result.dtype.kind not in "fiubc":
        result = _as_result(name, result, xp)
    if spec.dtype is None:
        if not is_text(result.dtype):
            result = result.astype(_numeric_dtype(name, result), copy=False)
    elif result.dtype != spec.dtype:
        kinds = result.dtype.kind + spec.dtype.kind
        # An empty list has no dtype to speak of, and NumPy makes it float64.
        if not is_trusted and kinds not in ("ff", "fc", "cc", "ii") and result.size:
            raise PluginFailed(
                f"{name} must be {shown(spec.dtype)}, got {shown(result.dtype)}; dtypes= declares another"
            )
        converted = (result.real if kinds == "cf" else result).astype(spec.dtype)
        if not is_trusted and kinds == "ii" and (converted != result).any():
            raise PluginFailed(f"{name} has values that don't fit {spec.dtype}; dtypes= declares another")
        result = converted
    if spec.shape != result.shape and not fits(result.shape, spec.shape):
        raise PluginFailed(f"{name} must have shape {show(spec.shape)}, got {show(result.shape)}")
    return result


def _as_result(name: str, result: Any, xp: Namespace) -> Array:
    """What an operator has returned, as a tensor. Text stays on the host, and counts by its length."""
    host = result if isinstance(first_item(result), str | bytes) else np.asarray(result)
    if isinstance(host, np.ndarray) and host.dtype.kind not in "USTO":
        return xp.asarray(host, _numeric_dtype(name, host))
    limits.check_memory(host.nbytes if isinstance(host, np.ndarray) else 0)  # before its items are listed
    try:
        text = as_text(host)
    except InvalidInput as error:
        raise PluginFailed(
            f"{name} must be an array of numbers, strings or bytes, got {type(result).__name__}: {error}"
        ) from None
    limits.check_memory(byte_count([text]))
    return text


def _numeric_dtype(name: str, result: Array) -> DType:
    """The result's dtype, in native byte order."""
    if result.dtype.name not in DTYPES:
        raise PluginFailed(f"{name} has the unsupported dtype {result.dtype}")
    return DTYPES[result.dtype.name]
