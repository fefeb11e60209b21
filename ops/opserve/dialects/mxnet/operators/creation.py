"""Tensors made from kwargs or from another tensor's shape. No gradient flows through any of them."""

import math

from opserve.base.arrays import FLOAT32, Array, DType, Namespace, is_text, placeholder
from opserve.base.errors import InvalidInput, TooLarge
from opserve.composites.derived import derived
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Count, Positive
from opserve.operators.own import Traits
from opserve.operators.shapes import Hole, Shape, normalize_axis, show
from opserve.operators.solver import PartialShape


def _given_dtype(dtype: DType) -> DType:
    return dtype


def _given_shape(*, shape: tuple[int, ...] | None) -> Shape | None:
    return tuple(Hole() if size in (0, -1) else size for size in shape) if shape else None


def _inferred(shape: PartialShape | None) -> tuple[int, ...]:
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    if shape is None or len(sizes) < len(shape):
        found = "unknown" if shape is None else show(shape)
        raise InvalidInput(f"the shape is {found}, and what is unknown could not be inferred from its use")
    return sizes


@builtin("_zeros", dtypes=_given_dtype)
def zeros(
    *, shape: tuple[int, ...] | None = (), dtype: DType = FLOAT32, output_shape: PartialShape, xp: Namespace
) -> Array:
    """Zeros. In a graph, a 0 or -1 in `shape` is inferred from how the result is used."""
    return xp.zeros(_inferred(output_shape), dtype)


@builtin("_ones", dtypes=_given_dtype)
def ones(
    *, shape: tuple[int, ...] | None = (), dtype: DType = FLOAT32, output_shape: PartialShape, xp: Namespace
) -> Array:
    """Ones. In a graph, a 0 or -1 in `shape` is inferred from how the result is used."""
    return xp.ones(_inferred(output_shape), dtype)


@builtin("_full", dtypes=_given_dtype)
def full(
    *,
    shape: tuple[int, ...] | None = None,
    dtype: DType = FLOAT32,
    value: float,
    output_shape: PartialShape,
    xp: Namespace,
) -> Array:
    """One value everywhere. In a graph, a 0 or -1 in `shape` is inferred from how the result is used."""
    return xp.full(_inferred(output_shape), value, dtype)


for _operator in zeros, ones, full:
    _operator.register_shape(_given_shape)


@derived("zeros_like", traits=Traits(shapes_only_from=0), shape="(...)->(...)", accepts="anything")
def zeros_like(data: Array, *, dtype: DType | None = None, xp: Namespace) -> Array:
    """Zeros, in the shape and dtype of the input. Some models pass `dtype`, which has no effect."""
    if is_text(data.dtype):  # the gradient of a graph's text input
        return placeholder(data.shape, data.dtype).copy()
    return xp.zeros(data.shape, data.dtype)


@derived("ones_like", traits=Traits(shapes_only_from=0), shape="(...)->(...)", accepts="anything")
def ones_like(data: Array, *, dtype: DType | None = None, xp: Namespace) -> Array:
    """Ones, in the shape and dtype of the input. Some models pass `dtype`, which has no effect."""
    return xp.ones(data.shape, data.dtype)


def _progression(count: int, start: float, step: float, repeat: int, dtype: DType, xp: Namespace) -> Array:
    if dtype.kind != "f":  # MXNet casts these first, so whole numbers stay evenly spaced
        start, step = int(start), int(step)
    steps = xp.arange(count) if repeat == 1 else xp.arange(count) // repeat
    return steps if (start, step) == (0, 1) else start + step * steps


def _interval(start: float, stop: float | None) -> tuple[float, float]:
    return (0.0, start) if stop is None else (start, stop)


@builtin(
    "_arange", dtypes=_given_dtype, differs="In float16, MXNet drops the fraction of `start` and `step`."
)
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: Positive = 1,
    infer_range: bool = False,
    dtype: DType = FLOAT32,
    output_shape: PartialShape,
    xp: Namespace,
) -> Array:
    """Values `step` apart from `start` up to `stop`, each `repeat` times.

    Without `stop` they run from 0 up to `start` or, with `infer_range`, for as long as the graph needs.
    """
    first = start if infer_range else _interval(start, stop)[0]
    return _progression(_inferred(output_shape)[0], first, step, repeat, dtype, xp)


@arange.register_shape
def _(*, start: float, stop: float | None, step: float, repeat: int, infer_range: bool) -> Shape:
    if step == 0 or not all(map(math.isfinite, (start, stop or 0, step))):
        raise InvalidInput(f"needs finite bounds and a step other than 0, got {start} to {stop} by {step}")
    if infer_range and stop is None:
        return (Hole(),)
    first, last = _interval(start, stop)
    steps = max((last - first) / step, 0)
    if steps * repeat >= 2**63:
        raise TooLarge(f"the range from {first} to {last} by {step} has too many elements")
    return (math.ceil(steps) * repeat,)


@derived("_contrib_arange_like", traits=Traits(shapes_only_from=0), accepts="numbers")
def arange_like(
    data: Array,
    *,
    start: float = 0.0,
    step: float = 1.0,
    repeat: Positive = 1,
    axis: int | None = None,
    output_shape: tuple[int, ...],
    xp: Namespace,
) -> Array:
    """Values `step` apart from `start`, each `repeat` times, in the shape of the input or of one axis."""
    return _progression(math.prod(output_shape), start, step, repeat, data.dtype, xp).reshape(output_shape)


@arange_like.register_shape
def _(data: Shape, *, axis: int | None) -> Shape:
    return data if axis is None else (data[normalize_axis(axis, len(data))],)


@builtin("_linspace", shape="->(num)", dtypes=_given_dtype)
def linspace(
    *, start: float, stop: float, num: Count, endpoint: bool = True, dtype: DType = FLOAT32, xp: Namespace
) -> Array:
    """`num` evenly spaced values from `start` to `stop`, which is the last of them if `endpoint` is set."""
    return xp.linspace(start, stop, num, endpoint=endpoint)


@builtin("_eye", dtypes=_given_dtype)
def eye(*, N: Count, M: Count = 0, k: int = 0, dtype: DType = FLOAT32, xp: Namespace) -> Array:
    """An N × M matrix (square, if M is 0) with ones on the diagonal `k` steps above the main one."""
    return xp.eye(N, M or N, k, dtype)


eye.register_shape(lambda N, M: (N, M or N))


@derived("shape_array", traits=Traits(shapes_only_from=0), accepts="anything", dtypes=lambda: "int64")
def shape_array(data: Array, *, xp: Namespace) -> Array:
    """The input's shape, as int64."""
    return xp.asarray(data.shape, "int64")


shape_array.register_shape(lambda data: (len(data),))


@derived(
    "size_array",
    traits=Traits(shapes_only_from=0),
    shape="(...)->(1)",
    accepts="anything",
    dtypes=lambda: "int64",
)
def size_array(data: Array, *, xp: Namespace) -> Array:
    """The input's number of elements, as int64 of shape (1,)."""
    return xp.full(1, data.size, "int64")


for _operator in zeros_like, ones_like, arange_like, shape_array, size_array:
    _operator.flat()
