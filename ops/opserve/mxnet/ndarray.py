"""`mx.nd`: ways to make arrays, and every built-in operator under its name."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import OpserveError
from opserve.base.files import replacing
from opserve.dialects.mxnet.files.params import read_params, write_params
from opserve.mxnet import random
from opserve.mxnet.array import NDArray, arithmetic, deliver, invoke
from opserve.mxnet.base import MXNetError
from opserve.mxnet.missing import Missing, refuse
from opserve.operators.registry import registry

__all__ = [
    "NDArray", "add", "array", "concatenate", "contrib", "divide", "empty", "equal", "full", "greater",
    "greater_equal", "lesser", "lesser_equal", "linalg", "load", "logical_and", "logical_or", "maximum",
    "minimum", "modulo", "multiply", "not_equal", "ones", "power", "random", "save", "subtract", "waitall",
    "zeros",
]  # fmt: skip

add = arithmetic("add")
subtract = arithmetic("subtract")
multiply = arithmetic("multiply")
divide = arithmetic("divide")
modulo = arithmetic("mod")
maximum = arithmetic("maximum")
minimum = arithmetic("minimum")
equal = arithmetic("equal")
not_equal = arithmetic("not_equal")
greater = arithmetic("greater")
greater_equal = arithmetic("greater_equal")
lesser = arithmetic("less")
lesser_equal = arithmetic("less_equal")
logical_and = arithmetic("logical_and")
logical_or = arithmetic("logical_or")
logical_xor = arithmetic("logical_xor")
true_divide = divide
shuffle = random.shuffle


def power(base: Any, exp: Any) -> Any:
    return arithmetic("power")(base, exp)


def sample_multinomial(
    data: NDArray,
    shape: Any = None,
    get_prob: bool = False,
    dtype: Any = None,
    out: Any = None,
    name: Any = None,
) -> Any:
    return random.multinomial(data, shape, get_prob, out, dtype or "int32")


def array(source_array: Any, ctx: Any = None, dtype: Any = None) -> NDArray:
    """A copy; float32 unless `dtype` or an NDArray says otherwise."""
    usual = source_array.dtype if isinstance(source_array, NDArray) else "float32"
    return NDArray(np.array(source_array, dtype or usual))


def from_numpy(ndarray: Array, zero_copy: bool = True) -> NDArray:
    """Unlike `array`, this keeps the dtype."""
    return NDArray(ndarray if zero_copy else ndarray.copy())


def full(shape: Any, val: float, ctx: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return deliver([np.full(shape, val, dtype or "float32")], out)


def zeros(
    shape: Any, ctx: Any = None, dtype: Any = None, stype: Any = None, out: Any = None, name: Any = None
) -> Any:
    if stype not in (None, "default"):
        refuse("mx.nd.sparse")
    return full(shape, 0, ctx, dtype, out)


def ones(shape: Any, ctx: Any = None, dtype: Any = None, out: Any = None, name: Any = None) -> Any:
    return full(shape, 1, ctx, dtype, out)


empty = zeros


def linspace(
    start: float, stop: float, num: int, endpoint: bool = True, ctx: Any = None, dtype: Any = None
) -> Any:
    return invoke("_linspace", start, stop, num, endpoint, dtype=dtype)


def concatenate(arrays: Sequence[NDArray], axis: int = 0, always_copy: bool = True) -> Any:
    return arrays[0] if len(arrays) == 1 and not always_copy else invoke("Concat", *arrays, dim=axis)


def split_v2(ary: NDArray, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
    return ary.split_v2(indices_or_sections, axis, squeeze_axis)


def moveaxis(tensor: NDArray, source: Any, destination: Any) -> NDArray:
    return NDArray(np.moveaxis(tensor.asnumpy(), source, destination))


def onehot_encode(indices: NDArray, out: NDArray) -> Any:
    return invoke("one_hot", indices, depth=out.shape[1], out=out)


def histogram(a: NDArray, bins: Any = 10, range: Any = None) -> Any:
    """The counts, and the edges of the bins."""
    has_edges = isinstance(bins, NDArray)
    counts, edges = np.histogram(a.asnumpy(), bins.asnumpy() if has_edges else bins, range)
    if range is None and not has_edges:
        return array(counts), array(edges)
    return deliver([counts.astype("int64"), edges.astype(a.dtype)])


def save(fname: str, data: NDArray | Sequence[NDArray] | Mapping[str, NDArray]) -> None:
    if isinstance(data, Mapping):
        pieces = write_params({name: x.host for name, x in data.items()})
    else:
        pieces = write_params([x.host for x in ([data] if isinstance(data, NDArray) else data)])
    with replacing(fname) as (draft,), draft.open("wb") as file:
        file.writelines(pieces)


def load(fname: str) -> list[NDArray] | dict[str, NDArray]:
    return load_frombuffer(Path(fname).read_bytes())


def load_frombuffer(buf: bytes) -> list[NDArray] | dict[str, NDArray]:
    try:
        found, names = read_params(buf)
    except OpserveError as error:
        raise MXNetError(str(error)) from error
    arrays = [NDArray(np.zeros(0, "float32") if x is None else x.copy()) for x in found]
    return dict(zip(names, arrays, strict=True)) if names else arrays


def waitall() -> None:
    pass


class _Family(ModuleType):
    """A submodule: the operators whose names start with one of the prefixes."""

    def __init__(self, name: str, *prefixes: str) -> None:
        super().__init__(f"{__name__}.{name}")
        self._prefixes = prefixes

    def __getattr__(self, name: str) -> Any:
        for prefix in self._prefixes:
            if prefix + name in registry.builtins:
                return partial(invoke, prefix + name)
        raise AttributeError(f"opserve.mxnet has no operator {self._prefixes[0] + name!r}")


def _elementwise_test(test: np.ufunc) -> Callable[[NDArray], NDArray]:
    return lambda data: NDArray(test(data.asnumpy()).astype(data.dtype))


contrib, image = _Family("contrib", "_contrib_"), _Family("image", "_image_")
linalg, op, _internal = _Family("linalg", "_linalg_"), _Family("op", "", "_"), _Family("_internal", "")
sparse = Missing("mx.nd.sparse")
vars(contrib).update({test.__name__: _elementwise_test(test) for test in (np.isfinite, np.isinf, np.isnan)})
__getattr__ = op.__getattr__

# So that they can be imported by their full names, as MXNet's can.
for _name in "contrib", "image", "linalg", "op", "_internal", "random", "sparse":
    sys.modules[f"{__name__}.{_name}"] = globals()[_name]
ndarray = sys.modules[f"{__name__}.ndarray"] = sys.modules[__name__]
