"""The inputs on which two graphs are compared: a user's samples, and random ones aimed at likely damage."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from opserve.base.arrays import Array
from opserve.base.errors import InvalidInput, OpserveError
from opserve.base.specs import Spec
from opserve.graph.graph import Graph
from opserve.graph.interface import required_inputs
from opserve.graph.nodes import with_inner
from opserve.passes.inputs import Layout, SizeChooser, Style, drawn, layout_of
from opserve.passes.known import defaults

_STYLES = (
    Style(flag=True),
    Style(2, 1, flag=False),
    Style(2, -1, flag=True),
    Style(at_thresholds=True, flag=False),
    Style(1e-3, flag=True),
    Style(30, flag=False),
    Style(255, 1, flag=True),
    Style(1e4, flag=False),
)
_ROUNDS_IF_SMALL = 4
_SMALL_NODES, _SMALL_WORK = 100, 1 << 20
_AFFORDABLE_WORK = 1 << 28
_MOST_SUSPECTS = 6


class Trial(NamedTuple):
    inputs: Mapping[str, Array]
    fallback: Mapping[str, Array] | None  # milder ones, if the graph refuses these. None for a user's sample.
    kind: object  # outputs are measured against the largest of their kind of trial
    is_extreme: bool = False


def trials(
    before: Graph, after: Graph, shapes: Mapping[str, Any], samples: Sequence[Mapping[str, Array]]
) -> Iterator[Trial]:
    yield from (Trial(sample, None, "sample") for sample in samples)
    # A sample's sizes are sure to suit the graph, and it tells the dtypes that nothing else does.
    specs = {name: Spec(x.shape, x.dtype) for name, x in samples[0].items()} if samples else {}
    layouts = [layout_of(before, {name: specs[name] for name in required_inputs(before)})] if samples else []
    sweeps = []
    try:
        sizing = SizeChooser(before, shapes, {name: spec.dtype for name, spec in specs.items()})
        layouts.append(usual := sizing.first())
    except InvalidInput:
        if not samples:
            raise
    else:
        if whole := _with_room_for_tables(sizing, usual):
            rng = np.random.default_rng(0)
            sweeps = [Trial(drawn(whole, Style(), rng), drawn(whole, Style(is_tame=True), rng), False)]
        layouts += [x for x in sizing.others() if x.work <= max(4 * usual.work, _AFFORDABLE_WORK)]
    yield from _varied(before, after, [*{tuple(x.specs.values()): x for x in layouts}.values()])
    yield from sweeps


def _varied(before: Graph, after: Graph, layouts: Sequence[Layout]) -> Iterator[Trial]:
    first = layouts[0]
    is_small = first.work <= _SMALL_WORK and len([*with_inner(before.nodes)]) <= _SMALL_NODES
    suspects, rng = _suspects(first, after), np.random.default_rng(0)
    for turn in range(_ROUNDS_IF_SMALL if is_small else 1):
        for place, style in enumerate(_STYLES):
            layout = layouts[(place + turn) % len(layouts)]
            style = style._replace(flag=None) if turn else style
            # Where an input has room for one index only, each has its turn.
            indices = {name: [*np.roll(rows, -place)] for name, rows in suspects.items() if turn % 2 == 0}
            inputs = drawn(layout, style, rng, indices) | (_overrides(before, rng) if place % 3 == 1 else {})
            fallback = drawn(first, style._replace(is_tame=True), rng, indices)
            is_extreme = style.scale > 2
            yield Trial(inputs, fallback, style.scale if is_extreme else style.at_thresholds, is_extreme)


def _suspects(layout: Layout, after: Graph) -> dict[str, list[int]]:
    """For each input that is an index, the rows of its tables that changed most, and then both ends."""
    theirs = {}
    with suppress(OpserveError):  # running it will tell what is wrong
        theirs = layout_of(after, layout.specs).uses
    found = {}
    for name, use in layout.uses.items():
        if use.valid:
            pairs = zip(use.tables, theirs[name].tables if name in theirs else (), strict=False)
            changed = [row for old, new in pairs for row in _most_changed(old, new)]
            found[name] = [*changed[:_MOST_SUSPECTS], use.valid[-1], use.valid[0]]
    return found


def _most_changed(old: Array, new: Array) -> list[int]:
    if old.shape != new.shape or not old.size or old.dtype.kind not in "fiu" or np.may_share_memory(old, new):
        return []
    with np.errstate(all="ignore"):
        gaps = np.where(old == new, 0, np.abs(np.subtract(old, new, dtype="float32")))
    worst = np.nan_to_num(gaps.reshape(len(old), -1).max(axis=1), nan=np.inf)
    return [row for row in np.argsort(-worst)[:_MOST_SUSPECTS].tolist() if worst[row]]


def _with_room_for_tables(sizing: SizeChooser, first: Layout) -> Layout | None:
    """So many rows that every index occurs, unless that is too much work."""
    needs = [
        (math.ceil(len(valid) / math.prod(shape[1:])), shape[0])
        for name, (shape, _) in first.specs.items()
        if (valid := first.uses[name].valid) and shape and 0 < math.prod(shape) < len(valid)
    ]
    if needs and first.work * max(rows / had for rows, had in needs) <= _AFFORDABLE_WORK:
        with suppress(InvalidInput):
            layout = sizing.first(max(needs)[0])
            return layout if layout.work <= _AFFORDABLE_WORK else None
    return None


def _overrides(graph: Graph, rng: np.random.Generator) -> dict[str, Array]:
    """Other values for the inputs that have defaults."""

    def other(x: Array) -> Any:
        if x.dtype.kind == "f":
            return x * rng.uniform(0.5, 1.5, x.shape) + rng.uniform(0, 0.1, x.shape)
        return ~x if x.dtype.kind == "b" else np.where(x > 0, x - 1, x + 1) if x.dtype.kind in "iu" else x

    return {name: np.asarray(other(x), x.dtype) for name, x in defaults(graph).items()}
