"""Sequences of tensors, each held as one flat tensor.

Every element comes after a header, with its rank and its sizes in binary, which any dtype can hold. So a
sequence passes through plans, subgraphs and gradients like any tensor, and two join by concatenation.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from opserve.base.arrays import Array, DType, Namespace, to_host
from opserve.base.errors import InvalidInput
from opserve.base.limits import limits
from opserve.operators.builtin import builtin
from opserve.operators.shapes import Dim, Shape, product, require_rank

HEADER_BITS = 64  # of each number in a header
_MARK = 0x6A09E667F3BCC900  # added to the rank, so that no other tensor passes for a sequence

Selection: TypeAlias = Literal["at", "erase", "move_last", "concatenate", "stack"]


class Record(NamedTuple):
    """Where an element lies: its header from `start`, and its values from `values` up to `end`."""

    start: Any
    values: Any
    end: Any
    shape: Shape


def _record(start: Dim, shape: Shape) -> Record:
    values = start + HEADER_BITS * (1 + len(shape))
    return Record(start, values, values + product(shape), shape)


def laid_out(shapes: Sequence[Shape]) -> list[Record]:
    records: list[Record] = []
    for shape in shapes:
        records.append(_record(records[-1].end if records else 0, shape))
    return records


def _repeats(sequence: Array, first: Record) -> bool:
    """Whether all elements have the first one's shape. Their places then follow from its size."""
    if sequence.size % first.end:
        return False
    return bool((sequence.reshape(-1, first.end)[:, : first.values] == sequence[: first.values]).all())


def records_in(sequence: Array) -> list[Record]:
    def numbers(start: int, count: int) -> tuple[int, ...]:
        bits = sequence[start : start + HEADER_BITS * count]
        if not 0 <= count <= limits.rank or bits.shape != (HEADER_BITS * count,):
            raise InvalidInput("it needs a sequence, and got a tensor")
        return tuple(np.packbits(bits != 0).view("<u8").tolist())

    records, start = [], 0
    while start != sequence.size:
        rank = numbers(start, 1)[0] - _MARK
        records.append(_record(start, numbers(start + HEADER_BITS, rank)))
        start = records[-1].end
        if len(records) == 1 and _repeats(sequence, first := records[0]):
            return [
                Record(at, at + first.values, at + start, first.shape)
                for at in range(0, sequence.size, start)
            ]
    return records


def place_of(position: int, count: int, past_end: int = 0) -> int:
    """A position counted from the front."""
    if not -count <= position < count + past_end:
        raise InvalidInput(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


@builtin("np::sequence", accepts="anything", dtypes=lambda dtype: dtype)
def sequence(*elements: Array, dtype: DType, xp: Namespace) -> Array:
    """A sequence of these tensors."""
    parts = []
    for element in elements:
        header = np.unpackbits(np.array([_MARK + element.ndim, *element.shape], "<u8").view("uint8"))
        parts += [xp.asarray(header.astype(dtype)), element.ravel()]
    return xp.concatenate(parts)


@sequence.register_shape
def _(*elements: Any) -> Shape | None:
    return None if None in elements else (laid_out(elements)[-1].end,)


@sequence.gradient()
def _(grad: Array, *elements: Array) -> list[Array]:
    return [grad[x.values : x.end].reshape(x.shape) for x in laid_out([x.shape for x in elements])]


@builtin("np::sequence_length", shape="(n)->()", accepts="anything", dtypes=lambda: "int64")
def sequence_length(data: Array, *, xp: Namespace) -> Array:
    """The number of a sequence's elements."""
    return xp.asarray(len(records_in(to_host(data))), "int64")


def _places(data: Array, position: Array, how: Selection) -> Array:
    """For each number in the result, where the sequence has it."""
    records, where = records_in(to_host(data)), int(to_host(position).item())

    def element(record: Record) -> Array:
        return np.arange(record.values, record.end).reshape(record.shape)

    if how == "at":
        return element(records[place_of(where, len(records))])
    if how in ("concatenate", "stack"):
        return getattr(np, how)([*map(element, records)], where)
    if how == "erase":
        del records[place_of(where, len(records))]
    else:
        last = records.pop()
        records.insert(place_of(where, len(records), past_end=1), last)
    return np.concatenate([np.arange(0), *(np.arange(x.start, x.end) for x in records)])


@builtin("np::from_sequence", accepts="anything", indices=["position"])
def from_sequence(data: Array, position: Array, *, how: Selection, xp: Namespace) -> Array:
    """One element, the sequence without it or with its last in that place, or all joined along that axis."""
    return data[xp.asarray(_places(data, position, how))]


@from_sequence.register_shape
def _(data: Shape, *, how: Selection) -> Any:
    require_rank(data, "a sequence", 1)
    return {"erase": (None,), "move_last": data}.get(how)


@from_sequence.gradient("data")
def _(grad: Array, data: Array, position: Array, *, how: Selection, xp: Namespace) -> Array:
    result = xp.zeros(data.shape, data.dtype)
    result[xp.asarray(_places(data, position, how))] = grad
    return result
