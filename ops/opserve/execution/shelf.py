"""A model's forward plans, kept on disk for other workers and for the next start."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opserve.base import keeping
from opserve.execution.plan_cache import Forgotten, General, Numbers
from opserve.execution.stages import Stage
from opserve.operators.base import Operator
from opserve.operators.registry import registry
from opserve.program.form import Program, Symbol


@dataclass(eq=False)
class _KeptStage:
    """All that a run asks of a stage."""

    identity: str
    names: list[str]
    handed_on: dict[str, Symbol]
    wanted: list[bool]
    is_last: bool
    whole: Program
    arrays: list[Any] = field(default_factory=list)

    def after(self, results: Any) -> NoReturn:
        raise Forgotten


class _KeptOrigin(NamedTuple):
    op: str
    place: str
    row: dict[str, Any]

    def __hash__(self) -> int:
        return id(self)

    def timing(self, kind: str, seconds: float) -> dict[str, Any]:
        return self.row | {"kind": kind, "seconds": seconds}


def _builtin(name: str) -> Operator:
    return registry.builtins[name]


def _reduced(thing: Any) -> Any:
    """Without the trace and the graph that it was made from."""
    if type(thing) is Symbol:
        return Symbol, thing.spec
    if thing is np:
        return importlib.import_module, ("numpy",)
    if isinstance(thing, Stage):
        ends = Program({}, [], thing.whole.outputs, thing.whole.states)
        return _KeptStage, (thing.identity, thing.names, thing.handed_on, thing.wanted, thing.is_last, ends)
    if isinstance(thing, Operator) and registry.builtins.get(thing.name) is thing:
        return _builtin, (thing.name,)
    if hasattr(type(thing), "timing") and type(thing) is not _KeptOrigin:
        return _KeptOrigin, (thing.op, thing.place, thing.timing("", 0))
    return NotImplemented


class Shelf:
    """The plans of one kind of request: a file for each. `key` tells all else that they depend on."""

    def __init__(self, key: Any, may_read: bool) -> None:
        self._key, self._folder, self._may_read = key, keeping.path_of("plans", key), may_read

    def find(self, numbers: Numbers) -> list[General]:
        """Any for just these sizes, and else those that have names."""
        if not (self._folder and self._may_read):
            return []
        if exact := keeping.load(self._path(numbers, None)):
            return [exact]
        return [*filter(None, map(keeping.load, sorted(self._folder.glob("named-*"))))]

    def add(self, general: General) -> None:
        if self._folder:
            path = self._path(general.dims, general.guards and (general.guards, general.answers))
            general.made.stage.identity = f"{self._folder.name} {path.name}"
            keeping.save(path, general, _reduced)

    def _path(self, dims: Any, guards: Any) -> Path:
        assert self._folder is not None
        return self._folder / f"{'named' if guards else 'exact'}-{keeping.content_digest((dims, guards))}"
