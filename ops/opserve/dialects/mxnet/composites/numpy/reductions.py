"""Sums, extremes and statistics. Without `axis` they take all elements, and give a 0-d tensor."""

from typing import Any, Literal

from opserve.base.arrays import FLOAT32, FLOAT64, DType
from opserve.composites.base import composite
from opserve.dialects.mxnet.composites.numpy.common import Ints, define, floating, integral, numbered
from opserve.operators.kwargs import Count
from opserve.operators.shapes import normalize_axis
from opserve.tracing.dispatch import Tensor
from opserve.tracing.functions.reductions import count_of
from opserve.tracing.symbolic import numpy as np


def _starting_from(initial: float | None) -> dict[str, float]:
    return {} if initial is None else {"initial": initial}


def _accumulation(name: str, doc: str, aliases: list[str]) -> None:
    def forward(
        a: Tensor,
        *,
        axis: Ints | None = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: float | None = None,
    ) -> Tensor:
        dtype = dtype or (np.dtype("int64") if a.dtype == bool else a.dtype)
        a = a.astype(np.promote_types(a.dtype, dtype), copy=False)  # MXNet converts only the total
        return getattr(np, name)(a, axis, keepdims=keepdims, **_starting_from(initial)).astype(dtype)

    define(f"_np_{name}", f"{doc} Integers keep their dtype.", forward, aliases=aliases)


def _extreme(name: str, doc: str) -> None:
    def forward(
        a: Tensor, *, axis: Ints | None = None, keepdims: bool = False, initial: float | None = None
    ) -> Tensor:
        return getattr(np, name)(a, axis, keepdims=keepdims, **_starting_from(initial))

    def position(data: Tensor, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
        return getattr(np, f"arg{name}")(data, axis, keepdims=keepdims)

    define(f"_np_{name}", f"The {doc} element along some axes.", forward, aliases=[f"_np_a{name}"])
    define(f"_npi_arg{name}", f"The position of the first {doc} element, as int64.", position)


def _logical(name: str, doc: str, aliases: list[str]) -> None:
    def forward(data: Tensor, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
        return getattr(np, name)(data, axis, keepdims=keepdims)

    define(f"_np_{name}", doc, forward, aliases=aliases)


def _spread(name: str, doc: str) -> None:
    def forward(
        a: Tensor,
        *,
        axis: Ints | None = None,
        dtype: DType | None = None,
        ddof: int = 0,
        keepdims: bool = False,
    ) -> Tensor:
        spread = getattr(np, name)(floating(a, FLOAT64), axis, ddof=ddof, keepdims=keepdims)
        return spread.astype(dtype or a.dtype)

    define(
        f"_npi_{name}", f"The {doc} along some axes, over their count less `ddof`.", forward, outputs=[name]
    )


_accumulation("sum", "The sum along some axes.", [])
_accumulation("prod", "The product along some axes.", ["_np_product"])
_extreme("max", "largest")
_extreme("min", "smallest")
_logical("all", "Whether no element along some axes is 0.", [])
_logical("any", "Whether some element along some axes isn't 0.", ["_np_sometrue"])
_spread("var", "variance")
_spread("std", "standard deviation")


@composite("_npi_mean")
def mean(
    a: Tensor,
    *,
    axis: Ints | None = None,
    dtype: DType | None = None,
    keepdims: bool = False,
    initial: Literal["None"] = "None",
) -> Tensor:
    """The mean along some axes. That of integers is float32."""
    return a.mean(axis, keepdims=keepdims).astype(dtype or floating(a).dtype)


@composite(
    "_npi_average",
    arguments=lambda weighted: ["a", "weights"][: 1 + weighted],
    active_outputs=lambda returned: numbered(1 + returned),
)
def average(
    a: Tensor, weights: Tensor, *, axis: Ints | None = None, returned: bool = False, weighted: bool = True
) -> Any:
    """The weighted mean along some axes and, with `returned`, the sum of the weights."""
    mean, total = np.average(a, axis, weights, returned=True)
    if not weighted or weights.ndim != a.ndim:  # one sum for all, which MXNet doesn't broadcast
        total = weights.sum() if weighted else np.asarray(count_of(a, axis, False))
    return [x.astype(a.dtype) for x in (mean, total)[: 1 + returned]]


@composite("_npi_percentile", arguments=lambda q_scalar: ["a", "q"] if q_scalar is None else ["a"])
def percentile(
    a: Tensor,
    q: Tensor,
    *,
    axis: Ints | None = None,
    interpolation: Literal["linear", "lower", "higher", "midpoint", "nearest"] = "linear",
    keepdims: bool = False,
    q_scalar: float | None = None,
) -> Tensor:
    """The values below which `q` percent of the elements lie."""
    q = q_scalar if q is None else q.astype(FLOAT64)
    if interpolation == "nearest":  # a tie goes up, and not to the even rank
        last = np.asarray(count_of(a, axis, keepdims) - 1)
        q = np.floor(q / 100 * last + 0.5) * 100 / np.maximum(last, 1)
    found = np.percentile(a, q, axis, method=interpolation, keepdims=keepdims)
    return found.astype(FLOAT64 if a.dtype == FLOAT64 else FLOAT32)


@composite("_npi_bincount", arguments=lambda has_weights: ["data", "weights"][: 1 + has_weights])
def bincount(data: Tensor, weights: Tensor, *, minlength: Count = 0, has_weights: bool = False) -> Tensor:
    """How often each integer occurs, or the sum of its weights."""
    return np.bincount(integral(data), weights, minlength).astype((weights if has_weights else data).dtype)


@composite("_npi_diff")
def diff(a: Tensor, *, n: Count = 1, axis: int = -1) -> Tensor:
    """The differences of neighbours along an axis, taken `n` times."""
    length = a.shape[normalize_axis(axis, a.ndim)]
    return np.diff(a, min(n, length) if isinstance(length, int) else n, axis)


@composite(
    "_npi_ediff1d",
    arguments=lambda to_begin_arr_given, to_end_arr_given: ["input1", "input2", "input3"][
        : 1 + to_begin_arr_given + to_end_arr_given
    ],
)
def flat_diff(
    input1: Tensor,
    input2: Tensor,
    input3: Tensor,
    *,
    to_begin_arr_given: bool = False,
    to_end_arr_given: bool = False,
    to_begin_scalar: float | None = None,
    to_end_scalar: float | None = None,
) -> Tensor:
    """The differences of neighbours in the flattened data, between an optional beginning and end."""
    begin = input2 if to_begin_arr_given else to_begin_scalar
    end = (input3 if to_begin_arr_given else input2) if to_end_arr_given else to_end_scalar
    parts = [x for x in (begin, np.diff(input1.ravel()), end) if x is not None]
    return np.concatenate([np.asarray(x, input1.dtype).ravel() for x in parts])


@composite("_npi_polyval")
def polyval(p: Tensor, x: Tensor) -> Tensor:
    """A polynomial at `x`. Its coefficients start with that of the highest power."""
    return np.polyval(p, x)
