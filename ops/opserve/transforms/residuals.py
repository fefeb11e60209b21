"""How a body's backward comes by forward's values: each is saved, computed again, or read from an array
whose edits are undone.

Saving costs bytes and computing costs work. The cheapest choice is a minimum cut of forward's steps.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from opserve.program.form import Program, Step, Symbol
from opserve.program.nested import Branch, Nested, for_outputs, trimmed
from opserve.program.routines import Report
from opserve.transforms.edits import Edit, History, guessed

# For each element, against 1 for each byte that is saved. They round exactly, so they give the same again.
_WORK = {"transpose": 0} | {
    f"np::{name}": work
    for work, names in {
        0: "broadcast_to reshape expand_dims squeeze slice negative",
        1: "gather add subtract multiply square absolute maximum minimum where cast less less_equal greater "
        "greater_equal equal not_equal logical_not logical_and logical_or bitwise_and bitwise_or invert",
        6: "divide",
    }.items()
    for name in names.split()
}
_OTHER_WORK = 20  # of any other step in a branch
_PER_STACK = 2


class Undoable(NamedTuple):
    history: History
    price: float  # of having its last version, in bytes
    is_wanted: bool  # by the body around this one, whether or not this one reads it


class Division(NamedTuple):
    forward: list[Step]
    backward: list[Step]
    residuals: list[Symbol]
    undone: list[Undoable]  # backward is given the last version of each, and makes the first


class _Way(NamedTuple):
    """To make some values again."""

    reads: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...]
    cost: float


def divided(
    forward: Sequence[Step],
    backward: Program,
    changing: Sequence[Symbol],
    arrays: Sequence[Undoable],
    restored: Mapping[Symbol, Symbol],
) -> Division:
    """`changing` are the inputs that backward isn't given. For an array as an inner loop or branch finds it,
    `restored` has the same as that step's pullback gives it back."""
    logs = {edit.step: edit.undoing[:1] for x in arrays for edit in x.history.edits}
    forward = [x for step in forward for x in (*logs.get(step, ()), step)]
    lean = trimmed(backward)  # or a branch would seem to read all its inputs
    wanted = dict.fromkeys([*(x for step in lean.steps for x in step.reads), *lean.outputs])
    order = _Order(backward, [x.history for x in arrays], restored)
    prices, costs = _prices_and_costs(forward, changing, wanted, order.versions)
    costs = {step: costs[step] for step in order.in_time([*costs])}
    ways = [_Way(tuple(step.reads), tuple(step.outputs), cost) for step, cost in costs.items()]
    ways += [_Way((x.history.first,), (x.history.last,), x.price) for x in arrays]
    ways += [
        _Way(tuple(edit.undoing[1].reads), (edit.before,), edit.written)
        if edit.undoing
        else _Way((edit.after,), (edit.before,), edit.bytes_written)
        for edit in order.edits
    ]
    made = _made_again(ways, prices, wanted)
    undone = [x for x in arrays if x.is_wanted or x.history.last in made]
    made |= {edit.before for x in undone for edit in x.history.edits}
    again = [step for step, cost in costs.items() if any(x in made or x not in prices for x in step.outputs)]
    steps = order.merged(again, [edit for edit in order.edits if edit.before in made])
    whole = trimmed(Program({}, steps, [*backward.outputs, *(x.history.first for x in undone)]))
    read = {*whole.outputs, *(x for step in whole.steps for x in step.reads)}
    read -= {*(x for step in whole.steps for x in step.outputs), *(x.history.last for x in undone)}
    return Division(forward, whole.steps, [x for x in prices if x in read], undone)


def _prices_and_costs(
    forward: Sequence[Step], changing: Sequence[Symbol], wanted: Collection[Symbol], versions: set[Symbol]
) -> tuple[dict[Symbol, float], dict[Step, float]]:
    """Of saving each value that differs between turns, and of each step that may be taken again."""
    prices, costs, from_versions = {x: _price(x) for x in changing}, dict[Step, float](), set(versions)
    for step in forward:
        is_fixed = prices.keys().isdisjoint(step.reads) and not isinstance(step.call, Nested | Report)
        is_segment = getattr(step.call, "is_segment", False)
        if is_segment or step.holes or not is_fixed:
            prices |= {x: math.inf if is_segment or is_fixed else _price(x) for x in step.outputs}
        if isinstance(step.call, Branch):
            step = for_outputs(step, [x for x in step.outputs if x in wanted and x not in versions])
        if not from_versions.isdisjoint(step.reads):
            if any(x.spec.dtype.kind in "iu" for x in step.outputs) and not is_segment:
                continue  # an index must be there before any edit is undone
            from_versions.update(step.outputs)
        if (cost := 0 if is_fixed or is_segment else _work(step)) < math.inf:
            costs[step] = cost
    return prices, costs


def is_quick(step: Step) -> bool:
    """Whether a vector of its elements takes only an instruction or two."""
    return _work(step) < math.inf or step.op in ("np::arange", "np::count_to")


def _price(value: Symbol) -> float:
    return _PER_STACK + guessed(*value.shape) * int(value.spec.dtype.itemsize)


def _work(step: Step, otherwise: float = math.inf) -> float:
    if isinstance(step.call, Branch) and not step.call.has_effect:
        return sum(_work(x, _OTHER_WORK) for body in step.call.bodies for x in body.steps) / 2
    if isinstance(step.call, Nested | Report):
        return math.inf
    if step.op == "np::gather" and not step.reads[0].is_given:  # the whole may be any number of times larger
        return otherwise
    op = "np::square" if step.op == "np::power" and step.call.kwargs["rhs"] == 2 else step.op
    return _WORK.get(op, otherwise) * max(guessed(*step.outputs[0].shape), 1)


def _made_again(
    ways: Iterable[_Way], prices: Mapping[Symbol, float], wanted: Iterable[Symbol]
) -> set[Symbol]:
    """The cost of each wanted value flows back to where it is paid. What it can't get past is the cut."""
    room = defaultdict[Any, defaultdict[Any, float]](lambda: defaultdict(float))
    for x, price in prices.items():
        room["having", x][x], room[x][None] = price, math.inf
    for way in ways:
        room[way].update({None: way.cost} | {("having", x): math.inf for x in way.reads if x in prices})
        room.update({x: defaultdict(float, {way: math.inf}) for x in way.outputs})
    stuck = set[Any]()
    for start in (("having", x) for x in wanted if x in prices):
        while start not in stuck:
            earlier, queue = {start: start}, [start]
            for node in queue:
                found = [x for x, left in room[node].items() if left and x not in earlier and x not in stuck]
                earlier |= dict.fromkeys(found, node)
                queue += found
                if None in earlier:
                    break
            else:
                stuck.update(queue)
                break
            path: list[Any] = [None]
            while path[-1] != start:
                path.append(earlier[path[-1]])
            flow = min(room[x][y] for y, x in pairwise(path))
            for y, x in pairwise(path):
                room[x][y], room[y][x] = room[x][y] - flow, room[y][x] + flow
    return stuck & prices.keys()


class _Order:
    """An array has one version at a time, lest it be copied. A time is a place among backward's steps."""

    def __init__(
        self, backward: Program, histories: Sequence[History], restored: Mapping[Symbol, Symbol]
    ) -> None:
        self._restored = restored
        whole = (
            trimmed(replace(backward, outputs=[*backward.outputs, *restored.values()]))
            if restored
            else backward
        )
        self._steps = whole.steps
        made_at = {x: at for at, step in enumerate(self._steps) for x in step.outputs}
        reads = [(x, at) for at, step in enumerate(self._steps) for x in step.reads]
        self._first_need, last_need = dict[Symbol, float](reversed(reads)), dict(reads)
        self._first_need = dict.fromkeys(backward.outputs, len(self._steps)) | self._first_need
        self.versions = {x for history in histories for x in history.versions}
        self.edits, self._ready = (
            list[Edit](),
            dict[Symbol, float](),
        )  # that can be undone in time, and from when
        for edit in (edit for history in histories for edit in history.edits):
            if edit.undoing:
                ready = max(self._ready.get(edit.after, -1), last_need.get(edit.after, -1))
            else:
                ready = made_at.get(restored.get(edit.before), math.inf)  # type: ignore[arg-type]
            if self._need(edit.before) > ready:
                self.edits.append(edit)
                self._ready[edit.before] = ready

    def _need(self, *values: Symbol) -> float:
        return min((self._first_need.get(x, math.inf) for x in values), default=math.inf)

    def in_time(self, steps: Sequence[Step]) -> list[Step]:
        """Those of the steps whose results aren't needed before the versions that they read are back."""
        kept = []
        for step in reversed(steps):
            need = self._need(*step.outputs)
            if all(need > self._ready.get(x, -1) for x in step.reads):
                kept.append(step)
                self._first_need.update((x, min(need, self._need(x))) for x in step.reads)
        for edit in reversed(self.edits):
            self._first_need[edit.after] = self._need(edit.after, *[edit.before] * bool(edit.undoing))
        return kept[::-1]

    def merged(self, again: Sequence[Step], edits: Sequence[Edit]) -> list[Step]:
        """A write is undone as late as it can be, and any other step is taken again as early."""
        names = {self._restored[x.before]: x.before for x in edits if not x.undoing}
        timed: list[tuple[tuple[float, int], Step]] = [
            ((at, 0), replace(step, outputs=[names.get(x, x) for x in step.outputs]))
            if not names.keys().isdisjoint(step.outputs)
            else ((at, 0), step)
            for at, step in enumerate(self._steps)
        ]
        timed += [((self._need(x.before) - 0.5, at), x.undoing[1]) for at, x in enumerate(edits) if x.undoing]
        times: dict[Symbol, Any] = {x: time for time, step in timed for x in step.outputs}
        for step in again:
            timed.append((time := max((times.get(x, (-1, 0)) for x in step.reads), default=(-1, 0)), step))
            times |= dict.fromkeys(step.outputs, time)
        return [step for _, step in sorted(timed, key=lambda pair: pair[0])]
