"""An automaton that follows all ways through a pattern at once, and so never backtracks."""

import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

from opserve.base.errors import InvalidInput, excerpt
from opserve.base.regex.parsing import Part, parse

_MOST_PARTS = 100_000  # once repeats are written out
_MOST_REMEMBERED = 200_000  # nodes, in all the states that are kept
_MATCHED = 0

# The nodes that the text so far has led to, and the kind of its last character.
_State: TypeAlias = tuple[frozenset[int], str]


def _kind_of(character: str) -> str:
    """All that `_holds` asks of a character. Beyond the text's ends, it is empty."""
    if character in ("", "\n"):
        return character
    return "w" if character.isascii() and (character.isalnum() or character == "_") else " "


def _holds(place: str, before: str, after: str) -> bool:
    if place in (r"\b", r"\B"):
        return ((before == "w") != (after == "w")) == (place == r"\b")
    side = before if place in ("^", r"\A") else after
    return not side or (side == "\n" and place in "^$")


class Automaton:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._part_count = pattern, 0
        # Each has a kind, a test, and the nodes that follow it.
        self._nodes: list[tuple[str, Any, list[int]]] = [("fork", None, [])]
        self._first = frozenset([self._add(parse(pattern), _MATCHED)])
        self._moves: dict[tuple[_State, str], tuple[bool, _State]] = {}
        self._remembered = 0

    def _node(self, kind: str, test: Any, *following: int) -> int:
        self._nodes.append((kind, test, [*following]))
        return len(self._nodes) - 1

    def _add(self, part: Part, then: int) -> int:
        """The node at which a part starts, after which comes `then`."""
        self._part_count += 1
        if self._part_count > _MOST_PARTS:
            raise InvalidInput(f"the pattern {excerpt(self._pattern)} is too large")
        if part.kind == "any":
            return self._node("fork", None, *(self._add(x, then) for x in part.content))
        if part.kind == "all":
            return functools.reduce(lambda later, x: self._add(x, later), part.content[::-1], then)
        if part.kind != "repeat":
            return self._node(part.kind, part.content, then)
        start = then
        if part.most is None:
            start = self._node("fork", None, then)
            self._nodes[start][2].append(body := self._add(part.content, start))
            start = body if part.least else start
        for _ in range(part.least, part.most or 0):
            start = self._node("fork", None, then, self._add(part.content, start))
        for _ in range(part.least - (part.most is None)):
            start = self._add(part.content, start)
        return start

    def _move(self, state: _State, character: str) -> tuple[bool, _State]:
        """Whether a match may end before the character, and the state after it."""
        (nodes, before), after = state, _kind_of(character)
        pending, seen, reached = [*nodes], set(nodes), set[int]()
        while pending:
            kind, test, following = self._nodes[pending.pop()]
            if kind == "set":
                reached.update(following if character and test(character) else ())
            elif kind == "fork" or _holds(test, before, after):
                pending += set(following) - seen
                seen.update(following)
        self._remembered += 1 + len(reached)
        if self._remembered > _MOST_REMEMBERED:
            self._moves, self._remembered = {}, 0
        move = self._moves[state, character] = _MATCHED in seen, (frozenset(reached), after)
        return move

    def longest(self, text: str, start: int) -> int | None:
        """The end of the longest match that begins at `start`."""
        state, end = (self._first, _kind_of(text[start - 1] if start else "")), None
        for at in range(start, len(text) + 1):
            character = text[at : at + 1]
            has_matched, state = self._moves.get((state, character)) or self._move(state, character)
            end = at if has_matched else end
            if not state[0]:
                break
        return end

    def spans(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        """The matches of at least that length, which don't overlap, from the left."""
        start = 0
        while start < len(text):
            end = self.longest(text, start)
            if end is not None and end - start >= shortest:
                yield start, end
                start = max(start, end - 1)
            start += 1

    def split(self, text: str) -> Iterator[str]:
        """What lies between the matches. An empty one takes a character with it."""
        last = 0
        for start, end in self.spans(text, 0):
            yield text[last:start]
            last = max(end, start + 1)
        yield text[last:]


compiled = functools.lru_cache(maxsize=32)(Automaton)
