"""Random inputs that a graph accepts, varied enough to reach all that it does."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from opserve.base.arrays import BYTES, Array, DType, is_text
from opserve.base.errors import InvalidInput, ShapeMismatch
from opserve.base.limits import limits
from opserve.base.specs import Spec, byte_count
from opserve.graph.graph import Graph
from opserve.graph.inference import infer
from opserve.graph.interface import infer_shapes, listed, required_inputs
from opserve.graph.sizing import sized, suitable_sizes, uneven_sizes, with_names
from opserve.passes.known import enforced_specs
from opserve.passes.uses import Use, uses

_SIZES_TO_TRY = (8, 32, 64, 224, 2)  # not every limit on a size is known as a constraint
_LARGE = 160  # where five halvings leave more than 1
_PHRASES = ("one two", "Three", "4 FIVE six, seven.", " na\u00efve  caf\u00e9 ", "a", "the quick brown fox")
_WIDEST_COUNT = 100  # an integer of unknown use may be a size, or a number of steps


class Style(NamedTuple):
    """How values are drawn. Indices are spread over their tables in every style."""

    scale: float = 1
    sign: Literal[-1, 0, 1] = 0  # 0 for both
    flag: bool | None = None  # every lone boolean; None draws each
    at_thresholds: bool = False  # whether half of the elements are 0, or near what they are compared with
    is_tame: bool = False  # whether integers of unknown use are all 1


class Layout(NamedTuple):
    """The inputs at one choice of sizes."""

    specs: dict[str, Spec]
    uses: dict[str, Use]
    work: int  # the bytes of all that a run computes, as far as those are known


def random_inputs(
    graph: Graph, shapes: Mapping[str, Any] | None = None, *, rows: int | None = None, seed: int = 0
) -> dict[str, Array]:
    """An array for each input that a call must supply. Raises InvalidInput if it finds no shapes for them.

    `rows` is the size of each first axis that may vary. No other size depends on it or on `seed`, so
    calls that differ only in those can be joined.
    """
    return drawn(SizeChooser(graph, shapes or {}).first(rows), Style(), np.random.default_rng(seed))


class SizeChooser:
    """Chooses sizes for the dimensions of a graph's inputs that are names, or unknown."""

    def __init__(
        self, graph: Graph, shapes: Mapping[str, Any], dtypes: Mapping[str, DType] | None = None
    ) -> None:
        self._graph = graph
        self._dtypes = {name: (dtypes or {}).get(name, x.dtype) for name, x in required_inputs(graph).items()}
        try:
            self._shapes, self._constraints = self._named(shapes)
        except ShapeMismatch:  # a file may have one name for axes that must differ
            enforced = {name: x.shape for name, x in enforced_specs(graph).items() if name in self._dtypes}
            self._shapes, self._constraints = self._named(enforced | dict(shapes))
        # Nothing holds a call to the graph's own names. Those in `shapes` are the user's promise.
        self._apart = {
            name: [x if isinstance(x, int) or name in shapes else None for x in shape]
            for name, shape in self._shapes.items()
        }

    def first(self, rows: int | None = None, is_large: bool = False) -> Layout:
        for usual in (_LARGE, *_SIZES_TO_TRY)[not is_large :]:
            sizes = suitable_sizes(self._shapes.values(), self._constraints, usual)
            try:
                return self._layout(self._shapes, sizes, rows)
            except ShapeMismatch as error:
                refusal = error
        raise InvalidInput(
            f"found no sizes for the named dimensions, so give numbers; it tried {sizes}: {refusal}"
        )

    def others(self) -> Iterator[Layout]:
        """Those of these that fit: odd sizes, one row, long axes, and unequal axes that share a name."""
        own = self._shapes, self._constraints
        for (shapes, constraints), usual, rows, is_uneven in [
            (own, 12, None, True),
            (own, 1, 1, False),
            (own, 64, 1, False),
            (self._named(self._apart), 8, None, True),
        ]:
            sizes = suitable_sizes(shapes.values(), constraints, usual)
            try:
                yield self._layout(shapes, uneven_sizes(sizes, constraints) if is_uneven else sizes, rows)
            except ShapeMismatch:
                continue

    def _named(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The inputs' shapes, with a name for each unknown size, and the constraints on the names."""
        inferred = infer_shapes(self._graph, given)
        shapes = {name: (inferred.arguments | inferred.aux).get(name) for name in self._dtypes}
        if unknown := [name for name, shape in shapes.items() if shape is None]:
            raise InvalidInput(f"random inputs need `shapes` for {listed(unknown)}")
        if any(None in (shape or ()) for shape in shapes.values()):
            return self._named(with_names(shapes))
        return shapes, inferred.constraints

    def _layout(self, shapes: Mapping[str, Any], sizes: Mapping[str, int], rows: int | None) -> Layout:
        specs = {}
        for name, shape in shapes.items():
            has_rows = rows is not None and shape and not isinstance(shape[0], int)
            numbers = sized(shape, sizes)
            specs[name] = Spec((rows, *numbers[1:]) if has_rows else numbers, self._dtypes[name])
        return layout_of(self._graph, specs)


def layout_of(graph: Graph, specs: dict[str, Spec]) -> Layout:
    """Raises ShapeMismatch if the graph doesn't take inputs of these shapes."""
    given = {name: Spec(spec.shape, None) for name, spec in specs.items()}
    inferred = infer(graph.nodes, {**graph.parameters(), **given}).specs
    work = byte_count([spec for value, spec in inferred.items() if graph.constant(value) is None])
    return Layout(specs, uses(graph, inferred), work)


def drawn(
    layout: Layout,
    style: Style,
    rng: np.random.Generator,
    indices: Mapping[str, Sequence[int]] | None = None,
) -> dict[str, Array]:
    """An array for each input. `indices` has, by input, the rows of its tables to reach before others."""
    limits.check_memory(byte_count(list(layout.specs.values())))
    arrays = {}
    for name, (shape, dtype) in layout.specs.items():
        use, count = layout.uses[name], math.prod(shape)
        if is_text(dtype):
            phrases = [x.encode() if dtype == BYTES else x for x in _PHRASES]
            values = np.array(phrases, dtype)[rng.integers(len(phrases), size=count)]
        elif use.valid:
            values = _indices(use.valid, (indices or {}).get(name, ()), count, rng)
        elif dtype.kind == "b" or ("mask" in name.lower() and (dtype.kind != "f" or style.scale <= 2)):
            values = _flags(shape, style, rng)
        else:
            values = (_integers if dtype.kind in "iu" else _floats)(count, dtype, style, rng)
            is_switch = count == 1 and dtype.kind in "iu" and use.thresholds and rng.random() < 0.75
            if (style.at_thresholds or is_switch) and not style.is_tame:
                values = _at_thresholds(values, use.thresholds, dtype, rng)
        arrays[name] = values.reshape(shape).astype(dtype)
    return arrays


def _indices(valid: range, first: Sequence[int], count: int, rng: np.random.Generator) -> Array:
    """One from each equal part of the range, so that enough of them are the whole range."""
    wanted = [x for x in first if x in valid][: (count + 1) // 2] if count < len(valid) else []
    parts = count - len(wanted)
    spread = valid.start + (np.arange(parts) * len(valid) + rng.integers(len(valid))) // max(parts, 1)
    return rng.permutation(np.array([*wanted, *spread], "int64"))


def _flags(shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Array:
    flags = np.array(rng.random(shape) < 0.5)
    if flags.size == 1 and style.flag is not None:
        flags[...] = style.flag
    elif flags.ndim > 1 and flags.shape[-1] > 1:
        flags[..., 0] = True  # a mask that hides a whole row leaves nothing to attend to
    return flags


def _integers(count: int, dtype: DType, style: Style, rng: np.random.Generator) -> Array:
    if style.is_tame:
        return np.ones(count, dtype)
    info = np.iinfo(dtype)
    if dtype.itemsize <= 2:  # pixels, sound or quantized values
        return rng.integers(info.min, info.max, count, endpoint=True)
    top = 1 if style.scale == 1 and not style.sign else min(math.ceil(8 * style.scale), _WIDEST_COUNT)
    is_signed = info.min < 0 and top > 1 and style.sign <= 0
    return rng.integers(-top if is_signed else 0, top, count, endpoint=True)


def _floats(count: int, dtype: DType, style: Style, rng: np.random.Generator) -> Array:
    values = style.sign * rng.uniform(0, 1, count) if style.sign else rng.normal(size=count)
    if dtype.kind == "c":
        values = values * np.exp(2j * np.pi * rng.random(count))
    return values * min(style.scale, math.sqrt(np.finfo(dtype).max))


def _at_thresholds(
    values: Array, thresholds: Sequence[float], dtype: DType, rng: np.random.Generator
) -> Array:
    near = np.array([x + step for x in thresholds or [0] for step in (0, 0, -1, 1)])
    info = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    near = near[(info.min <= near) & (near <= info.max)]
    is_chosen = (rng.random(len(values)) < 0.5) | (len(values) == 1)
    return np.where(is_chosen, rng.choice(near, len(values)), values) if near.size else values
