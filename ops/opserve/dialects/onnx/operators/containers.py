"""Sequences and optionals. An optional is its content, or else a tensor of a shape that nothing else has."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opserve.base.arrays import DType
from opserve.base.errors import InvalidGraph, InvalidInput
from opserve.base.limits import limits
from opserve.composites.subgraphs import inline
from opserve.dialects.onnx.operators.control import Scope, formal_inputs
from opserve.dialects.onnx.operators.operator import element_type, onnx_op
from opserve.graph.graph import Graph
from opserve.operators.shapes import Dim, normalize_axis, require, same
from opserve.primitives.sequences import HEADER_BITS, Record, laid_out, place_of, records_in
from opserve.tracing.dispatch import Tensor
from opserve.tracing.expansion import known_number, known_values, sizes_of, values_of
from opserve.tracing.stand_in import StandIn, apply, as_stand_in
from opserve.tracing.symbolic import numpy as np
from opserve.tracing.trace import current_trace

_NOTHING = (0,) * 11


def _packed(elements: Sequence[Tensor], dtype: DType) -> Tensor:
    return apply("np::sequence", *elements, dtype=dtype) if elements else np.zeros(0, dtype)


class _Elements(Sequence[Tensor]):
    """Those of a sequence whose layout is known before it runs. They then have shapes, and cost no stop."""

    def __init__(self, sequence: Tensor, records: list[Record]) -> None:
        self._sequence, self._records = sequence, records

    @classmethod
    def of(cls, sequence: Tensor) -> "_Elements | None":
        source = as_stand_in(sequence).symbol.source
        if source is not None and source.call.operator.name == "np::sequence":
            shapes: list[Any] = [x.shape for x in source.reads]
            return None if None in shapes else cls(sequence, laid_out(shapes))
        contents = np.zeros(0) if sequence.shape == (0,) else known_values(sequence)
        return None if contents is None else cls(sequence, records_in(contents))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, place: Any) -> Tensor:
        record, source = self._records[place], as_stand_in(self._sequence).symbol.source
        if source is not None and source.call.operator.name == "np::sequence" and current_trace().has(source):
            return StandIn(source.reads[place])
        return self._sequence[record.values : record.end].reshape(record.shape)


def _selected(sequence: Tensor, position: Tensor, how: str) -> Tensor:
    return apply("np::from_sequence", sequence, position, how=how)


def _sequences(*_: Any) -> list[str]:
    return ["sequence"]


@onnx_op("SequenceEmpty", containers=_sequences)
def sequence_empty(*, dtype: int = 1) -> Tensor:
    return _packed([], element_type(dtype))


@onnx_op("SequenceConstruct", containers=_sequences)
def sequence_construct(first: Tensor, *others: Tensor) -> Tensor:
    return _packed([first, *others], first.dtype)


@onnx_op("SequenceLength", own_dtype=True)
def sequence_length(sequence: Tensor) -> Tensor:
    elements = _Elements.of(sequence)
    return apply("np::sequence_length", sequence) if elements is None else np.array(len(elements), "int64")


@onnx_op("SequenceAt", own_dtype=True)
def sequence_at(sequence: Tensor, position: Tensor) -> Tensor:
    elements, place = _Elements.of(sequence), known_number(position)
    if elements is None or place is None:
        return _selected(sequence, position, "at")
    return elements[place_of(place, len(elements))]


@onnx_op("SequenceInsert", own_dtype=True, containers=_sequences)
def sequence_insert(sequence: Tensor, tensor: Tensor, position: Tensor = None) -> Tensor:
    elements, place = _Elements.of(sequence), None if position is None else known_number(position)
    if elements is not None and (position is None or place is not None):
        listed = list(elements)
        listed.insert(len(listed) if place is None else place_of(place, len(listed), past_end=1), tensor)
        return _packed(listed, tensor.dtype)
    longer = np.concatenate([sequence.astype(tensor.dtype, copy=False), _packed([tensor], tensor.dtype)])
    return longer if position is None else _selected(longer, position, "move_last")


@onnx_op("SequenceErase", own_dtype=True, containers=_sequences)
def sequence_erase(sequence: Tensor, position: Tensor = None) -> Tensor:
    position = -1 if position is None else position
    elements, place = _Elements.of(sequence), known_number(position)
    if elements is None or place is None:
        return _selected(sequence, position, "erase")
    listed = list(elements)
    del listed[place_of(place, len(listed))]
    return _packed(listed, sequence.dtype)


@onnx_op("ConcatFromSequence", own_dtype=True)
def concat_from_sequence(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    elements, how = _Elements.of(sequence), "stack" if new_axis else "concatenate"
    return _selected(sequence, axis, how) if elements is None else getattr(np, how)(list(elements), axis)


@onnx_op("SplitToSequence", containers=_sequences)
def split_to_sequence(data: Tensor, split: Tensor = None, *, axis: int = 0, keepdims: int = 1) -> Tensor:
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if split is not None and split.ndim:
        lengths = sizes_of(split)
    else:
        whole, most = int(size), 1 if split is None else int(values_of(split))
        require(most > 0, f"split must be positive, got {most}")
        limits.check_count(whole // most, "elements of a sequence")
        lengths = [min(most, whole - at) for at in range(0, whole, most)]
    same(sum(lengths), size, "the sum of split and the size of the axis")
    # The specification ignores keepdims beside split, but PyTorch writes unbind so, and ONNX Runtime follows.
    drops_axis = not keepdims and (split is None or (not split.ndim and known_number(split) == 1))
    start: Dim = 0
    parts = []
    for length in lengths:
        require(length >= 0, f"split must not be negative, got {length}")
        key = start if drops_axis else slice(start, start + length)
        parts.append(data[(*[slice(None)] * axis, key, ...)])
        start = start + length
    return _packed(parts, data.dtype)


def _learned(sequence: Tensor) -> _Elements:
    elements = _Elements.of(sequence)
    return _Elements(sequence, records_in(values_of(sequence))) if elements is None else elements


def _rows(either: Tensor, count: int) -> Sequence[Tensor]:
    """A sequence's elements, or a tensor again and again."""
    if either.ndim == 1 and int(either.size) >= HEADER_BITS * max(count, 1):
        with suppress(InvalidInput):
            return _learned(either)
    return [either] * count


@onnx_op("SequenceMap", own_dtype=True, containers=lambda kwargs, _: ["sequence"] * kwargs["output_count"])
def sequence_map(first: Tensor, *others: Tensor, body: Graph, scope: Scope) -> list[Tensor]:
    """Its other inputs may be tensors, which every step gets whole."""
    leader = _learned(first)
    inputs = [leader, *(_rows(other, len(leader)) for other in others)]
    steps = [inline(body, {**scope, **dict(formal_inputs(body, row))}) for row in zip(*inputs, strict=True)]
    columns = [[step[place] for step in steps] for place in range(len(body.outputs))]
    return [_packed(column, (column or [first])[0].dtype) for column in columns]


@onnx_op("Optional", containers=lambda _, kinds: [" ".join(["optional", *kinds]).strip()])
def optional(content: Tensor = None, *, type: str | None = None) -> Tensor:
    """`type` is ONNX's message, as text."""
    return np.zeros(_NOTHING, bool) if content is None else content


@onnx_op("OptionalHasElement", own_dtype=True)
def optional_has_element(optional: Tensor = None) -> Tensor:
    return np.array(optional is not None and optional.shape != _NOTHING)


@onnx_op("OptionalGetElement", containers=lambda _, kinds: [kinds[0].removeprefix("optional").strip()])
def optional_get_element(optional: Tensor) -> Tensor:
    if optional.shape == _NOTHING:
        raise InvalidGraph("its optional is empty")
    return optional
