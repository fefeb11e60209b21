"""Operators that reshape, reorder, join and cut."""

from collections.abc import Callable
from typing import Any, Literal

from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.composites.base import composite
from opserve.composites.subgraphs import numbered_outputs
from opserve.dialects.mxnet.composites.numpy.common import RIGHT_GRADIENT, Ints, as_dtype, define, promoted
from opserve.dialects.mxnet.operators.shaping.reshape import decoded
from opserve.operators.kwargs import Count
from opserve.tracing.dispatch import Tensor
from opserve.tracing.stand_in import apply
from opserve.tracing.symbolic import numpy as np

_COPY = -2
_CODES = {_COPY: "copy", -3: "skip", -4: "copy the rest", -5: "merge", -6: "split"}


@composite("_np_reshape")
def reshape(a: Tensor, *, newshape: Ints, order: Literal["C"] = "C") -> Tensor:
    """Give the elements a new shape. One size may be -1, for whatever is left over."""
    return a.reshape(newshape)


@composite("_npx_reshape", aliases=["_npi_reshape"])
def reshape_by_codes(
    a: Tensor, *, newshape: Ints, reverse: bool = False, order: Literal["C"] = "C"
) -> Tensor:
    """Give the elements a new shape, which may refer to the old one.

    Codes walk along the input's dimensions (from the right, with `reverse`): -1 stands for whatever is left
    over, -2 copies one, -3 skips one of size 1, -4 copies all that remain, -5 merges two, and -6 splits one
    into the two sizes that follow.
    """
    return a.reshape(decoded(newshape, _CODES, a.shape, reverse, "newshape"))


@composite("_np_squeeze")
def squeeze(a: Tensor, *, axis: Ints | None = None) -> Tensor:
    """Remove some axes of size 1, or all of them."""
    return a.squeeze(tuple(i for i, size in enumerate(a.shape) if int(size) == 1) if axis is None else axis)


@composite("_npi_broadcast_to")
def broadcast_to(array: Tensor, *, shape: Ints = ()) -> Tensor:
    """Broadcast to a shape, in which -2 keeps the input's size."""
    own = (*[1] * (len(shape) - array.ndim), *array.shape)
    return np.broadcast_to(array, [x if size == _COPY else size for size, x in zip(shape, own, strict=False)])


@composite("_np_transpose")
def transpose(a: Tensor, *, axes: Ints | None = None) -> Tensor:
    """Put the axes in another order; by default, in reverse."""
    return a.transpose(axes)


@composite("_np_moveaxis")
def moveaxis(a: Tensor, *, source: Ints, destination: Ints) -> Tensor:
    """Move some axes to new places. The others keep their order."""
    return np.moveaxis(a, source, destination)


@composite("_npi_flip")
def flip(data: Tensor, *, axis: Ints | None) -> Tensor:
    """Reverse the elements along some axes, or along all."""
    return np.flip(data, axis)


@composite("_np_roll")
def roll(data: Tensor, *, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Shift the elements along some axes, or in the flattened data. What leaves comes back at the start."""
    return np.roll(data, shift, axis)


@composite("_npi_rot90", differs=RIGHT_GRADIENT)
def rot90(data: Tensor, *, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """Turn by `k` right angles, from the first of `axes` towards the second."""
    return np.rot90(data, k, axes)


def _named(stem: str) -> Callable[[int], list[str]]:
    return lambda num_args: [f"{stem}{index}" for index in range(num_args)]


def _at_least(rank: int) -> None:
    define(
        f"_np_atleast_{rank}d",
        f"Each input with at least {rank} dimension(s).",
        lambda *arys: [*map(getattr(np, f"atleast_{rank}d"), arys)],
        arguments=_named("ary"),
        active_outputs=lambda num_args: numbered_outputs(num_args),
    )


for _rank in 1, 2, 3:
    _at_least(_rank)


@composite("_npi_concatenate", arguments=_named("data"), outputs=["out"])
def concatenate(*data: Tensor, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis or, where that is None, once they are flattened."""
    return np.concatenate(promoted(*data), axis)


@composite("_npi_hstack", arguments=_named("data"), outputs=["out"])
def hstack(*data: Tensor, dim: int = 1) -> Tensor:
    """Join tensors along their second axis, or vectors end to end. `dim` has no effect."""
    return np.hstack(promoted(*data))


@composite("_npi_dstack", arguments=_named("data"), outputs=["out"])
def dstack(*data: Tensor, dim: int = 1) -> Tensor:
    """Join tensors along their third axis, which is added if need be. `dim` has no effect."""
    return np.dstack(promoted(*data))


@composite("_npi_vstack")
def vstack(*data: Tensor) -> Tensor:
    """Join tensors along their first axis. A vector counts as a row."""
    return np.vstack(promoted(*data))


@composite("_npi_column_stack")
def column_stack(*data: Tensor) -> Tensor:
    """Join tensors along their second axis. A vector counts as a column."""
    return np.column_stack(promoted(*data))


def _parts(indices: Ints, sections: int) -> list[str]:
    limits.check_count(sections, "sections")
    if not sections and not indices:
        raise InvalidInput("without sections, indices must give each part's start")
    return numbered_outputs(sections or len(indices))


def _split(name: str, doc: str, chosen_axis: Callable[[Tensor, int], int]) -> None:
    def forward(
        data: Tensor,
        *,
        indices: tuple[Count, ...],
        axis: int = 1,
        squeeze_axis: bool = False,
        sections: Count = 0,
    ) -> Any:
        axis = chosen_axis(data, axis)
        parts = apply("_split_v2", data, indices=indices, axis=axis, sections=sections)
        parts = parts if isinstance(parts, tuple) else [parts]
        return [part.squeeze(axis) if squeeze_axis else part for part in parts]

    define(
        name,
        f"Cut {doc} into parts that start at `indices`, or into `sections` parts.",
        forward,
        active_outputs=_parts,
    )


_split("_npi_split", "an axis", lambda data, axis: axis)
_split("_npi_hsplit", "the second axis, or a vector,", lambda data, axis: min(data.ndim - 1, 1))
_split("_npi_dsplit", "the third axis", lambda data, axis: 2)


@composite("_npi_pad", differs=RIGHT_GRADIENT)
def pad(
    data: Tensor,
    *,
    pad_width: tuple[tuple[Count, Count], ...],
    mode: Literal["constant", "edge", "reflect", "symmetric", "maximum", "minimum"] = "constant",
    constant_value: float = 0.0,
    reflect_type: Literal["even"] = "even",
) -> Tensor:
    """Add elements before and after each axis."""
    if mode == "constant":
        return np.pad(data, pad_width, constant_values=as_dtype(constant_value, data.dtype))
    return np.pad(data, pad_width, mode)


@composite("_npi_tril")
def tril(data: Tensor, *, k: int = 0) -> Tensor:
    """Zero each matrix above its diagonal `k`."""
    return np.tril(data, k)


@composite("_np_diag")
def diag(data: Tensor, *, k: int = 0) -> Tensor:
    """The diagonal `k` of a matrix, or the matrix that has a vector there."""
    return np.diag(data, k)


@composite("_np_diagflat")
def diagflat(data: Tensor, *, k: int = 0) -> Tensor:
    """The matrix that has the flattened data on its diagonal `k`."""
    return np.diag(data.ravel(), k)


@composite("_np_diagonal")
def diagonal(data: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of two axes, which becomes the last axis."""
    return np.diagonal(data, offset, axis1, axis2)


@composite("_np_trace")
def trace(data: Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum along a diagonal of two axes."""
    return np.trace(data, offset, axis1, axis2).astype(data.dtype)
