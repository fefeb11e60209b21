"""Changes of dtype."""

from collections.abc import Sequence

from opserve.base.arrays import Array, DType
from opserve.operators.batch import leading
from opserve.operators.builtin import builtin
from opserve.operators.kwargs import Positive
from opserve.operators.shapes import Shape


@builtin(
    "Cast",
    aliases=["cast"],
    shape="(...)->(...)",
    accepts="numbers",
    dtypes=lambda dtype: dtype,
    maps=leading,
)
def cast(data: Array, *, dtype: DType) -> Array:
    """Convert to `dtype`. Floats become integers by truncation."""
    return data.astype(dtype, copy=False)


def _is_adjustable(dtype: DType | None) -> bool:
    """Whether mixed precision may change this dtype."""
    return dtype is not None and dtype.name in ("float16", "float32")


def _amp_dtype(data: DType | None, dtype: DType | None) -> DType | None:
    return dtype if _is_adjustable(data) else data


@builtin("amp_cast", shape="(...)->(...)", accepts="numbers", dtypes=_amp_dtype, maps=leading)
def amp_cast(data: Array, *, dtype: DType) -> Array:
    """Convert float16 and float32 to `dtype`, for mixed precision. Other dtypes stay as they are."""
    return data.astype(_amp_dtype(data.dtype, dtype), copy=False)


@cast.register_backward
@amp_cast.register_backward
def _(grad: Array) -> Array:
    return grad


def _multicast_dtypes(*data: DType | None, cast_narrow: bool) -> list[DType | None]:
    known = [dtype for dtype in data if dtype is not None]
    common = (min if cast_narrow else max)(filter(_is_adjustable, known), default=None)
    return [_amp_dtype(dtype, common if len(known) == len(data) else None) for dtype in data]


def _multicast_outputs(num_outputs: int) -> list[str]:
    return [f"output{index}" for index in range(num_outputs)] if num_outputs > 1 else ["output"]


@builtin(
    "amp_multicast",
    arguments=lambda num_outputs: [f"data_{index}" for index in range(num_outputs)],
    counter="num_outputs",
    active_outputs=_multicast_outputs,
    accepts="numbers",
    mixed=["data"],
    dtypes=_multicast_dtypes,
    maps=leading,
    differs="A float64 input has no bearing on the others. In MXNet, it can widen float16 to float64.",
)
def amp_multicast(*data: Array, num_outputs: Positive, cast_narrow: bool = False) -> Sequence[Array]:
    """Convert a mix of float16 and float32 to the wider, or with `cast_narrow` to the narrower."""
    dtypes = _multicast_dtypes(*(x.dtype for x in data), cast_narrow=cast_narrow)
    return [x.astype(dtype, copy=False) for x, dtype in zip(data, dtypes, strict=True)]


@amp_multicast.register_shape
def _(*data: Shape | None) -> dict[str, Shape | None]:
    return dict(zip(_multicast_outputs(len(data)), data, strict=True))


@amp_multicast.register_backward
def _(grads: Sequence[Array]) -> Sequence[Array]:
    return grads
