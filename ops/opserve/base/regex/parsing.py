"""From a pattern to its tree."""

import re
from typing import Any, NamedTuple, NoReturn

from opserve.base.errors import InvalidInput, excerpt
from opserve.base.regex import characters
from opserve.base.regex.characters import Characters, between, complement, union

_MOST_REPEATS, _DEEPEST = 1000, 100
_CONTROLS = dict(zip("aftnrv", "\a\f\t\n\r\v", strict=True))
_COUNTS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_REPEAT = r"(?:([*+?])|\{(0|[1-9][0-9]{0,7})(,(0|[1-9][0-9]{0,7})?)?\})\??"


class Part(NamedTuple):
    """A "set" of characters; a "place", as its escape spells it; or an "all", "any" or "repeat" of parts."""

    kind: str
    content: Any
    least: int = 1
    most: int | None = 1


def parse(pattern: str) -> Part:
    parser = _Parser(pattern)
    tree = parser.alternatives(0)
    if parser.at < len(pattern):
        parser.refuse("a ) that closes nothing")
    return tree


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.pattern, self.at, self.flags = pattern, 0, frozenset[str]()

    def refuse(self, what: str) -> NoReturn:
        raise InvalidInput(f"the pattern {excerpt(self.pattern)} has {what}")

    def take(self, syntax: str) -> Any:
        """The match, if the pattern goes on like this."""
        if found := re.compile(syntax, re.DOTALL).match(self.pattern, self.at):
            self.at = found.end()
        return found

    def alternatives(self, depth: int) -> Part:
        if depth > _DEEPEST:
            self.refuse(f"groups nested over {_DEEPEST} deep")
        choices = [self.sequence(depth)]
        while self.take(r"\|"):
            choices.append(self.sequence(depth))
        return Part("any", choices)

    def sequence(self, depth: int) -> Part:
        parts: list[Part] = []
        is_repeated = False
        while self.pattern[self.at : self.at + 1] not in ("", "|", ")"):
            if repeat := self.take(_REPEAT):
                if not parts or is_repeated:
                    self.refuse(f"a {repeat[0]} with nothing to repeat")
                parts[-1] = Part("repeat", parts[-1], *self.counts(*repeat.groups()))
            else:
                parts += self.atoms(depth)
            is_repeated = bool(repeat)
        return Part("all", parts)

    def counts(
        self, sign: str | None, low: str, rest: str | None, high: str | None
    ) -> tuple[int, int | None]:
        least, most = _COUNTS[sign] if sign else (int(low), int(high or low) if high or not rest else None)
        if not least <= (least if most is None else most) <= _MOST_REPEATS:
            self.refuse(f"counts of repeats that are out of order, or over {_MOST_REPEATS:,}")
        return least, most

    def atoms(self, depth: int) -> list[Part]:
        if quoted := self.take(r"\\Q(.*?)(?:\\E|\Z)"):
            return [Part("set", self.cased(between(x, x))) for x in quoted[1]]
        if place := self.take(r"[$^]|\\[AzbB]"):
            return [
                Part(
                    "place",
                    place[0] if "m" in self.flags else {"^": r"\A", "$": r"\z"}.get(place[0], place[0]),
                )
            ]
        if self.take(r"\."):
            return [Part("set", characters.ANY if "s" in self.flags else complement(between("\n", "\n")))]
        if self.take(r"\("):
            return self.group(depth)
        if self.take(r"\["):
            return [Part("set", self.brackets())]
        return [Part("set", self.escaped_class() or self.cased(between(x := self.character(), x)))]

    def group(self, depth: int) -> list[Part]:
        outer = self.flags
        if flags := self.take(r"\?([imsU]*)(?:-([imsU]+))?([:)])"):
            self.flags = self.flags.union(flags[1]).difference(flags[2] or "")
            if flags[3] == ")":
                return []
        elif not self.take(r"\?P?<\w+>") and self.take(r"\?"):
            self.refuse(f"({self.pattern[self.at - 1 : self.at + 2]}, which RE2 lacks")
        inner, self.flags = self.alternatives(depth + 1), outer
        return [inner] if self.take(r"\)") else self.refuse("a ( that isn't closed")

    def brackets(self) -> Characters:
        is_negated, parts = self.take(r"\^"), list[Characters]()
        while not (parts and self.take(r"\]")):
            if posix := self.take(r"\[:(\^?)([^:\\]*):\]"):
                parts.append(self.signed(characters.named(posix[2]), bool(posix[1]), posix[0]))
            elif found := self.escaped_class():
                parts.append(found)
            else:
                first = self.character()
                if (last := self.character() if self.take(r"-(?!\])") else first) < first:
                    self.refuse(f"the backward range {first}-{last}")
                parts.append(self.cased(between(first, last)))
        return complement(union(parts)) if is_negated else union(parts)

    def escaped_class(self) -> Characters | None:
        if perl := self.take(r"\\[dswDSW]"):
            return self.signed(characters.named(perl[0].lower()), perl[0].isupper(), perl[0])
        if unicode := self.take(r"\\([pP])(?:\{(\^?)([^}]*)\}|(.))"):
            is_negated = (unicode[1] == "P") != bool(unicode[2])
            return self.signed(characters.category(unicode[4] or unicode[3]), is_negated, unicode[0])
        return None

    def signed(self, has: Characters | None, is_negated: bool, spelling: str) -> Characters:
        if has is None:
            self.refuse(f"the class {excerpt(spelling)}, which isn't supported")
        return complement(self.cased(has)) if is_negated else self.cased(has)

    def cased(self, has: Characters) -> Characters:
        return characters.in_any_case(has) if "i" in self.flags else has

    def character(self) -> str:
        if plain := self.take(r"[^\\]|\\[\0-/:-@\[-`{-\x7f]"):
            return str(plain[0][-1])
        if control := self.take(r"\\([aftnrv])"):
            return _CONTROLS[control[1]]
        if octal := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        if code := self.take(r"(?i:\\(?-i:x)(?:([0-9a-f]{2})|\{0*((?:10|[0-9a-f])?[0-9a-f]{1,4})\}))"):
            return chr(int(code[1] or code[2], 16))
        escape = self.pattern[self.at : self.at + 2]
        return self.refuse(f"the unsupported escape {escape}" if escape else "a [ that isn't closed")
