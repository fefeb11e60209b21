"""Stored formula operators."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any

import msgspec

from opserve.base.errors import Conflict, InvalidInput, NotFound, StoreFailed, unknown_name
from opserve.composites.formulas import DefinedOperator
from opserve.graph.interface import listed
from opserve.operators.registry import registry
from opserve_service.store.folder import Folder, check_name
from opserve_service.store.graphs import Graphs

_KIND = "ops"


class Definition(msgspec.Struct, frozen=True):
    arguments: tuple[str, ...]
    formula: str
    kwargs: tuple[tuple[str, float | None], ...]


@lru_cache(maxsize=256)
def _operator(name: str, definition: Definition) -> DefinedOperator:
    return DefinedOperator(name, definition.arguments, definition.formula, dict(definition.kwargs))


class Formulas(Mapping[str, DefinedOperator]):
    """Each look-up reads the store, so that what another server has changed is seen at once."""

    def __init__(self, folder: Folder, graphs: Graphs) -> None:
        self._folder, self._graphs = folder, graphs

    @cached_property
    def _shadowing(self) -> set[str]:
        """Formulas that were stored before a built-in of their name appeared. No new one can be."""
        return registry.builtins.keys() & self

    def get(self, name: str, default: Any = None) -> Any:
        if name in registry.builtins and name not in self._shadowing:
            return default
        definition = self._folder.read(_KIND, name, Definition)
        return default if definition is None else _operator(name, definition)

    def __getitem__(self, name: str) -> DefinedOperator:
        operator: DefinedOperator | None = self.get(name)
        if operator is None:
            raise KeyError(name)
        return operator

    def __iter__(self) -> Iterator[str]:
        return iter(self._folder.names(_KIND))

    def __len__(self) -> int:
        return len(self._folder.names(_KIND))

    def put(self, name: str, definition: Definition) -> DefinedOperator:
        check_name(name)
        operator = _operator(name, definition)
        with self._folder.writing():
            try:
                if self[name].version != operator.version:
                    self._require_unused(name)
            except (KeyError, StoreFailed):
                self._require_fit(name, operator)
            self._folder.write(_KIND, name, definition)
        return operator

    def delete(self, name: str) -> None:
        with self._folder.writing():
            if name not in self._folder.names(_KIND):  # unread, so that a damaged one can be deleted
                raise NotFound(unknown_name("formula operator", name, self))
            self._require_unused(name)
            self._folder.delete(_KIND, name)

    def _require_fit(self, name: str, operator: DefinedOperator) -> None:
        """Stored graphs that lack this operator must load with it, since it can't change while they exist."""
        stored, registry.formulas = registry.formulas, ChainMap({name: operator}, self)  # type: ignore[arg-type]
        try:
            for user in self._graphs.users(name):
                try:
                    self._graphs.load(user)
                except InvalidInput as error:
                    raise Conflict(
                        f"the stored graph {user!r} uses {name!r} in another way: {error}"
                    ) from None
        finally:
            registry.formulas = stored

    def _require_unused(self, name: str) -> None:
        if users := self._graphs.users(name):
            raise Conflict(f"the formula {name!r} can't change while stored graphs use it: {listed(users)}")
