"""Finding small trees of calls, among a program's steps or a graph's nodes.

Both have a `call`, `inputs` and `outputs`. What else a tree needs to know, such as constants, it asks of the
graph or the plan that is searched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Searched(Protocol):
    def all_readers(self, value: Any) -> Sequence[Any]:
        """The calls that read a value. None at all for a result, which must be kept regardless."""


class Tree(NamedTuple):
    """A call that `accepts(searched, call)`, and its leading inputs, in either order if it is commutative.

    An input is another tree, or a name for whatever is there; a name used twice must be one value.
    """

    accepts: Callable[[Any, Any], bool]
    inputs: Sequence[Tree | str] = ()
    name: str | None = None  # of its first output
    shared: bool = False  # whether calls outside the tree may read that

    @property
    def size(self) -> int:
        return 1 + sum(x.size for x in self.inputs if isinstance(x, Tree))


class Fit(NamedTuple):
    """One way in which a tree fits, as far as it has been followed."""

    named: dict[str, Any]
    calls: tuple[Any, ...] = ()  # the outermost is the first
    private: tuple[Any, ...] = ()  # the values that only those calls may read


@dataclass
class Matcher:
    searched: Searched
    source_of: Callable[[Any], Any]  # the call whose first output a value is, if any

    def fits(self, tree: Tree | str, value: Any, so_far: Fit | None = None) -> Iterator[Fit]:
        """Each way in which the tree gives the value."""
        named, calls, private = so_far or Fit({})
        if isinstance(tree, str):
            if named.get(tree, value) is value:
                yield Fit(named | {tree: value}, calls, private)
            return
        source = self.source_of(value)
        if not source or len(source.inputs) < len(tree.inputs) or not tree.accepts(self.searched, source):
            return
        start = Fit(named, (*calls, source), (*private, value) if calls and not tree.shared else private)
        is_commutative = source.call and source.call.traits.commutative
        for inputs in [source.inputs, source.inputs[::-1]] if is_commutative else [source.inputs]:
            parts = [*zip(tree.inputs, inputs, strict=False), *([(tree.name, value)] if tree.name else [])]
            found = [start]
            for part, given in parts:
                found = [longer for fit in found for longer in self.fits(part, given, fit)]
            yield from found

    def leak(self, fit: Fit) -> Any:
        """A private value that is used elsewhere too, if there is one."""
        readers = self.searched.all_readers
        return next((x for x in fit.private if not readers(x) or {*readers(x)} - {*fit.calls}), None)


def fit_from(tree: Tree, searched: Searched, first: Any) -> Fit | None:
    """A fit without a leak, for a planner, which meets a tree at its first step.

    Each of the tree's calls must be the first to read the one before, as those of a spelled-out layer are.
    """
    sources, call = {}, first
    for _ in range(tree.size):
        if not call or not call.outputs:
            return None
        sources[last := call.outputs[0]] = call
        call = next(iter(searched.all_readers(last)), None)
    matcher = Matcher(searched, sources.get)
    return next((fit for fit in matcher.fits(tree, last) if matcher.leak(fit) is None), None)
