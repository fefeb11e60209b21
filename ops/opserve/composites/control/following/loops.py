"""One turn of a loop, traced anew with fresh values for what it changes, until nothing else does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve.composites.control.following.bodies import (
    as_graph,
    from_outside,
    native_loop,
    pruned,
    spell_out_loop,
)
from opserve.composites.control.following.kinds import (
    Kind,
    are_same,
    arrays_in,
    joined,
    kind_of,
    rebuilt,
    symbol_as,
    tensors_in,
)
from opserve.composites.control.following.regions import UNSET, Region, Slot
from opserve.operators.function import as_list
from opserve.program.form import Step, Symbol
from opserve.tracing.python.placeholders import Grown
from opserve.tracing.stand_in import StandIn, apply, as_stand_in, is_stand_in
from opserve.tracing.trace import refuse

_MOST_PROBES = 8
_NUMBER = Kind((), np.dtype("int64"), True, True)


class _Carried(NamedTuple):
    """A tensor that goes from turn to turn: before the loop, as a turn gets it, and as that leaves it."""

    kind: Kind
    first: Any
    entry: StandIn
    symbol: Symbol  # the entry's, before any write
    last: Any = None


class Rolling:
    def __init__(self, frame: Any, count: Any, goes_on: Callable[[], Any], dead: Sequence[str]) -> None:
        self._frame, self._count, self._dead = frame, count, frame.slots(dead)
        self._goes_on = goes_on
        self._kinds: dict[Slot, Any] = {}
        self._lists: dict[int, Grown] = {}  # those that it only appends to

    def turns(self, items: Callable[[StandIn], Sequence[Any]]) -> Iterator[Any]:
        """The user's loop runs its body for each of the `items` of a turn's number."""
        starts = self._test()
        for _ in range(_MOST_PROBES):
            region, number = self._frame.begin(), _NUMBER.stand_in()
            carried, known_lists = self._enter(), len(self._lists)
            yield from items(number)
            goes_on, changes = self._test(), region.changes()
            lasts = self._carried_among(changes, region, {x.symbol for x in carried})
            kinds = {slot: kind_of(x) for slot, x in lasts.items()}
            if len(self._lists) == known_lists and self._are_settled(kinds):
                values = (x for slot, kind in self._kinds.items() for _, x in tensors_in(kind, lasts[slot]))
                carried = [x._replace(last=last) for x, last in zip(carried, values, strict=True)]
                tests = None if starts is True and goes_on is True else (starts, goes_on)
                self._finish(region, changes, number.symbol, carried, tests)
                return
            self._frame.end(changes)
            earlier = {slot: self._kinds.get(slot) or kind_of(slot.get()) for slot in kinds}
            self._kinds = {slot: self._frame.kind(slot, earlier[slot], kind) for slot, kind in kinds.items()}
        refuse("a loop whose variables keep changing their types", "give them one")

    def _test(self) -> Any:
        for slot in self._dead:
            slot.set(UNSET)
        control = self._frame.control
        return control.both(control.failure.code == 0, self._goes_on)

    def _enter(self) -> list[_Carried]:
        carried: list[_Carried] = []
        for slot, kind in self._kinds.items():
            fresh = [(*pair, pair[0].stand_in()) for pair in tensors_in(kind, slot.get())]
            carried += [_Carried(*row, row[-1].symbol) for row in fresh]
            slot.set(rebuilt(kind, (row[-1] for row in fresh)))
        for grown in self._lists.values():
            grown.rows, grown.is_growing = (
                as_stand_in(np.zeros((0, *grown.rows.shape[1:]), grown.rows.dtype)),
                True,
            )
        return carried

    def _carried_among(
        self, changes: dict[Slot, Any], region: Region, entries: set[Symbol]
    ) -> dict[Slot, Any]:
        """Not an array that only `_enter` has written, nor the rows of a list, which are stacked."""
        lasts = {
            slot: x for slot, x in changes.items() if not (is_stand_in(slot.holder) and x.symbol in entries)
        }
        for grown in (x for x in region.reached.values() if type(x) is Grown and not x.is_carried):
            if lasts.pop(Slot(vars(grown), "rows"), None) is not None:
                self._lists[id(grown)] = grown
            lasts.pop(Slot(vars(grown), "is_growing"), None)
        return lasts

    def _are_settled(self, kinds: dict[Slot, Any]) -> bool:
        pairs = ((x, joined(x, kinds[slot])) for slot, x in self._kinds.items())
        return kinds.keys() == self._kinds.keys() and all(are_same(*pair) for pair in pairs)

    def _finish(
        self, region: Region, changes: Any, number: Symbol, carried: list[_Carried], tests: Any
    ) -> None:
        shared = region.freeze_shared([x.last for x in carried], [x.entry for x in carried])
        written = [x.entry.symbol is not x.symbol for x in carried]
        # Where the turns append unequal numbers of rows, the loop joins their elements. Others are stacked.
        ragged = [(x, x.rows) for x in self._lists.values() if not isinstance(x.rows.shape[0], int)]
        even = [(x, x.rows) for x in self._lists.values() if isinstance(x.rows.shape[0], int)]
        pieces = [Kind((None,), rows.dtype, False, False).stand_in() for _, rows in ragged]
        entries = [
            *[Symbol((), np.dtype(bool))] * bool(tests),
            *(x.symbol for x in carried),
            *(x.symbol for x in pieces),
        ]
        outputs = [
            *([as_stand_in(tests[1]).symbol] if tests else []),
            *(symbol_as(x.kind, x.last) for x in carried),
            *(self._appended(x, rows.ravel()).symbol for x, (_, rows) in zip(pieces, ragged, strict=True)),
            *(rows.symbol for _, rows in even),
        ]
        steps = pruned(self._frame.end(changes), outputs)
        self._check_writes(region, carried, shared, written)
        firsts = [
            *([as_stand_in(tests[0]).symbol] if tests else []),
            *(symbol_as(x.kind, x.first) for x in carried),
            *(as_stand_in(np.zeros(0, x.dtype)).symbol for x in pieces),
        ]
        results = iter(
            self._record(steps, number, firsts, entries, outputs, bool(tests), len(pieces)) if outputs else ()
        )
        if tests:
            kind_of(True).stand_in(next(results))
        finals = [x.kind.stand_in(next(results)) for x in carried]
        for x, final, is_shared in zip(carried, finals, shared, strict=True):
            final.is_frozen = is_shared
            for first in arrays_in([x.first]):
                final.may_be(first, is_written=any(written))
        tensors = iter(finals)
        for slot, kind in self._kinds.items():
            slot.set(rebuilt(kind, tensors))
        turns = None if tests or is_stand_in(self._count) else self._count
        for grown, rows in *ragged, *even:
            shape = (turns, *rows.shape) if isinstance(rows.shape[0], int) else (None,)
            added = Kind(shape, rows.dtype, False, False).stand_in(next(results))
            grown.rows = np.concatenate([grown.rows, added.reshape(-1, *rows.shape[1:])])

    def _appended(self, earlier: StandIn, new: StandIn) -> Any:
        """A native loop joins its turns' pieces itself."""
        return new if self._frame.control.is_native else np.concatenate([earlier, new])

    def _check_writes(
        self, region: Region, carried: list[_Carried], shared: list[bool], written: list[bool]
    ) -> None:
        """A turn takes each variable for an array of its own, so none that is written may have two names."""
        holders, firsts = region.holders(), [x.root for x in arrays_in(x.first for x in carried)]
        outer = [slot.holder for slot in self._kinds if is_stand_in(slot.holder)]
        if (
            any(
                wrote and (is_shared or x.entry.is_frozen)
                for x, is_shared, wrote in zip(carried, shared, written, strict=True)
            )
            or any(x.is_frozen or any(x is first for first in firsts) for x in outer)
            or (any(written) and any(holders[id(x)] > 1 or x.is_frozen for x in firsts))
        ):
            refuse("a write, in a loop, into an array that may have two names", "copy it")

    def _record(
        self,
        steps: list[Step],
        number: Symbol,
        firsts: list[Symbol],
        entries: list[Symbol],
        outputs: list[Symbol],
        is_conditional: bool,
        appended: int,
    ) -> list[Symbol]:
        if self._frame.control.nests(steps):
            ends = native_loop(self._count, steps, number, firsts, entries, outputs, is_conditional, appended)
            spell_out_loop(steps, firsts, entries, outputs, ends)
            return ends
        carried = {f"carried{at}": x for at, x in enumerate(entries)}
        captured = {f"outer{at}": x for at, x in enumerate(from_outside(steps, outputs, [*entries, number]))}
        results = apply(
            "np::loop",
            self._count,
            *map(StandIn, (*firsts, *captured.values())),
            body=as_graph(steps, {**carried, **captured, "turn": number}, outputs),
            carried=tuple(carried),
            captured=tuple(captured),
            appended=tuple(carried)[len(carried) - appended :],
            counter="turn",
            is_conditional=is_conditional,
        )
        ends = [x.symbol for x in as_list(results)]
        spell_out_loop(steps, firsts, entries, outputs, ends)
        return ends
