"""What has been planned for some sizes, and how it comes to serve others.

A size gets a name once it is known to vary. What is planned with names serves every call that passes its
guards. Sizes that keep coming back then earn a plan of their own, which is made while calls go on.
"""

import contextvars
import itertools
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from opserve.base.budget import Cache, Cost
from opserve.base.errors import OpserveError, note_fallback
from opserve.base.system import collector_paused
from opserve.expr.nodes import Var
from opserve.expr.sizes import Evaluator, Sizes
from opserve.operators.shapes import Dim

MAX_PLANS = 256
_MOST_GENERAL = 16  # plans with names, of one kind
_RECENT, _OFTEN = 64, 8  # sizes keep coming back if so many of the last calls had them
_MOST_BOUND = 8
_SWITCH_INTERVAL = 1e-4  # seconds that a call may wait for the interpreter while a plan is being tuned

Numbers: TypeAlias = tuple[int, ...]

_lookups: Counter[str] = Counter()


def plan_cache_counts() -> tuple[int, int] | None:
    """Hits and misses since this was last asked, if there were any."""
    return (_lookups.pop("hit", 0), _lookups.pop("miss", 0)) if _lookups else None


class Made(Protocol):
    def cost(self) -> Cost: ...

    def at(self, sizes: Mapping[str, int]) -> Self:
        """What was made with names, for these numbers."""


T = TypeVar("T", bound=Made)


class NeedsNumbers(OpserveError):
    """A program that has names has met with what can't be planned for them. All of it must start again."""


class Forgotten(OpserveError):
    """A stage that was read from disk lacks its trace, and no plan that follows it fits."""


class General(NamedTuple):
    """Something made, and the sizes that it serves."""

    made: Any
    dims: tuple[int | str, ...]  # each size's number or name
    guards: Evaluator | None = None  # None if it has no names
    answers: tuple[bool, ...] = ()

    def fits(self, numbers: Numbers, inherited: Mapping[str, int]) -> dict[str, int] | None:
        """The names' numbers, if it serves them."""
        sizes = dict(inherited)
        for dim, number in zip(self.dims, numbers, strict=True):
            if (dim if type(dim) is int else sizes.setdefault(dim, number)) != number:  # type: ignore[arg-type]
                return None
        try:
            return sizes if not self.guards or tuple(map(bool, self.guards(sizes))) == self.answers else None
        except ZeroDivisionError:
            return None


@dataclass
class Family:
    """All that is known of one kind of request, whatever its sizes."""

    first: Numbers
    varying: set[int]  # the places of those that have differed from the first, or are expected to
    general: list[General] = field(default_factory=list)
    bound: dict[Hashable, Any] = field(default_factory=dict)  # the latest, by their numbers
    recent: deque[Hashable] = field(default_factory=lambda: deque(maxlen=_RECENT))
    needs_numbers: bool = False

    def cost(self) -> Cost:
        costs = [x.made.cost() for x in self.general]
        return Cost(1024 + 2 * sum(x.own_bytes for x in costs), [x for cost in costs for x in cost.arrays])


class Job(Generic[T]):
    """What a call needs to have planned. `make` takes its numbers, or names in place of some."""

    def __init__(self, kind: Hashable, numbers: Numbers, inherited: Mapping[str, int] = {}) -> None:
        """`inherited` has the numbers of any names that the kind comes with."""
        self.kind, self.numbers, self.inherited = kind, numbers, inherited
        self.key = (kind, numbers, *inherited.values())

    def make(self, dims: Sequence[Dim]) -> T:
        raise NotImplementedError

    def expected(self) -> Iterable[int]:
        """The places of the numbers that are known to vary."""
        return ()

    def may_tune(self, made: T) -> bool:
        return False

    def shelf(self) -> Any:
        """Where such plans are kept on disk, if they are."""


class Making(Job[T]):
    def __init__(self, make: Callable[[Sequence[Dim]], T], *job: Any) -> None:
        super().__init__(*job)
        self.make = make  # type: ignore[assignment, method-assign]


class PlanCache(Cache[Any], Generic[T]):
    def __init__(self, takes_names: bool = True) -> None:
        super().__init__(lambda value: value.cost(), MAX_PLANS)
        self.takes_names = takes_names
        self._planning = threading.RLock()  # it may take seconds, and calls whose plans are ready don't wait
        self._tuning: threading.Thread | None = None

    def find(self, job: Job[T]) -> T:
        if (made := self.get(job.key)) is None:
            family = self.get((job.kind,))
            if (made := family and self._general(family, job)) is None:
                with self._planning, collector_paused():
                    return self.get(job.key) or self._planned(job)  # by another thread, perhaps
            if job.may_tune(made):
                self._tune(family, job)  # type: ignore[arg-type]
        _lookups["hit"] += 1
        return made  # type: ignore[no-any-return]

    def plans(self) -> list[T]:
        """The most recently used is last."""
        groups = (
            [x.made for x in entry.general] if type(entry) is Family else [entry] for entry in self.values()
        )
        return [made for group in groups for made in group]

    def _general(self, family: Family, job: Job[T]) -> Any:
        if (made := family.bound.get(job.key)) is not None:
            return made
        for general in family.general:
            if (sizes := general.fits(job.numbers, job.inherited)) is not None:
                if len(family.bound) >= _MOST_BOUND:
                    family.bound = {}
                return family.bound.setdefault(job.key, general.made.at(sizes))
        return None

    def _planned(self, job: Job[T]) -> T:
        shelf, numbers = job.shelf(), job.numbers
        family = self.get((job.kind,)) or self.put((job.kind,), Family(numbers, {*job.expected()}))
        family.varying |= {at for at, x in enumerate(numbers) if x != family.first[at]}
        if (made := self._general(family, job)) is not None:
            return made  # type: ignore[no-any-return]
        kept = [
            x for x in (shelf.find(numbers) if shelf else ()) if x.fits(numbers, job.inherited) is not None
        ]
        _lookups["hit" if kept else "miss"] += 1
        general = kept[0] if kept else self._made(family, job)
        if shelf and not kept:
            shelf.add(general)
        if general.guards is None:
            return self.put(job.key, general.made)  # type: ignore[no-any-return]
        family.general = [general, *family.general[: _MOST_GENERAL - 1]]
        return self._general(self.put((job.kind,), family), job)  # type: ignore[no-any-return]

    def _made(self, family: Family, job: Job[T]) -> General:
        problem = None
        try:
            places = family.varying if self.takes_names and not family.needs_numbers else set()
            if general := _with_names(job.numbers, places, job.make, job.inherited):
                return general
        except Forgotten:
            raise
        except Exception as error:  # the numbers will do, or tell what is wrong
            if job.inherited:
                raise NeedsNumbers(str(error)) from error
            problem = f"{type(error).__name__}: {error}"
        with Sizes({}):
            general = General(job.make(job.numbers), job.numbers)
        if problem:
            family.needs_numbers = True
            note_fallback("it is planned again for each size", problem)
        return general

    def _tune(self, family: Family, job: Job[T]) -> None:
        family.recent.append(key := job.key)
        if family.recent.count(key) < _OFTEN or (self._tuning and self._tuning.is_alive()):
            return

        def tune() -> None:
            interval = sys.getswitchinterval()
            sys.setswitchinterval(min(interval, _SWITCH_INTERVAL))
            try:
                made = self.put(key, job.make(job.numbers))
                if shelf := job.shelf():
                    shelf.add(General(made, job.numbers))
            except OpserveError as error:
                note_fallback("a size that keeps coming has no plan of its own", str(error))
            finally:
                if interval > _SWITCH_INTERVAL * 1.01:  # else another thread is tuning, and puts it back
                    sys.setswitchinterval(interval)

        family.recent.clear()
        self._tuning = threading.Thread(target=contextvars.Context().run, args=[tune], name="opserve-tuning")
        self._tuning.start()


def _with_names(
    numbers: Numbers,
    places: Collection[int],
    make: Callable[[Sequence[Dim]], Any],
    inherited: Mapping[str, int],
) -> General | None:
    """Equal sizes share a name. 0 and 1 get none, since they broadcast or leave nothing to do."""
    names: dict[int, str] = {}
    free = (name for count in itertools.count() if (name := f"size{count}") not in inherited)
    for number in dict.fromkeys(numbers[at] for at in sorted(places) if numbers[at] > 1):
        names[number] = next(free)
    while names or inherited:
        dims = tuple(names.get(x, x) if at in places else x for at, x in enumerate(numbers))
        with Sizes({**inherited, **{name: x for x, name in names.items()}}, inherited) as sizes:
            try:
                made = make([x if type(x) is int else Var(x) for x in dims])  # type: ignore[arg-type]
            except Exception:
                if not sizes.equal and not (sizes.needed and (inherited or {*names.values()} - sizes.needed)):
                    raise
            else:
                if not sizes.equal:  # or code has caught that, and gone a slower way
                    guards = Evaluator(tuple(sizes.guards), sizes.parts)
                    return General(made, dims, guards, tuple(sizes.guards.values()))
        better = sizes.equal or dict.fromkeys(sizes.needed)
        names = {x: new for x, name in names.items() if (new := better.get(name, name))}
    return None
