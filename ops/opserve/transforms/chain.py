"""Transforms as values. A chain of them is a key for a plan, and says what to do with a body that is known
only at run time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, TypeAlias

from opserve.program.form import Program


@dataclass(frozen=True)
class Vjp:
    """The gradients of the inputs `wrt` follow the outputs. `seeds` names a new input for each output's."""

    wrt: tuple[str, ...]
    seeds: tuple[str | None, ...]


@dataclass(frozen=True)
class Jvp:
    """A tangent for each output follows the outputs. `tangents` names a new input for each of `wrt`."""

    wrt: tuple[str, ...]
    tangents: tuple[str, ...]


@dataclass(frozen=True)
class Map:
    """These inputs, and all results, get a leading axis of `count` rows."""

    names: tuple[str, ...]
    count: Any  # a number, or a named size
    draws_alike: bool = False  # as the rows of one Jacobian must


@dataclass(frozen=True)
class Pick:
    """Only the outputs at these places, in this order."""

    places: Sequence[int]  # a tuple or a range
    with_states: bool = False


Chain: TypeAlias = tuple[Vjp | Jvp | Map | Pick, ...]


def gradients_alone(wrt: Sequence[str], seeds: Sequence[str | None]) -> Chain:
    return Vjp(tuple(wrt), tuple(seeds)), Pick(range(len(seeds), len(seeds) + len(wrt)))


def varied_by(chain: Chain) -> tuple[str, ...]:
    """The inputs that it takes a derivative by."""
    return tuple(dict.fromkeys(name for x in chain if isinstance(x, Vjp | Jvp) for name in x.wrt))


@singledispatch
def applied(link: Any, program: Program) -> Program:
    """Transforms register here, since their rules make use of chains in turn."""
    outputs = [program.outputs[place] for place in link.places]
    return replace(program, outputs=outputs, states=program.states if link.with_states else {}).pruned()


def transformed(program: Program, chain: Chain) -> Program:
    for link in chain:
        program = applied(link, program)
    return program
